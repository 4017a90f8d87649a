"""The predictor of semantic models, under its former name."""

from segserve.predictors.semantic.predictor import SemanticPredictor

SemanticModel = SemanticPredictor
