"""The two kinds of result as plain values, and the pictures and regions that are made from them."""

from segserve.results.instances import Instances
from segserve.results.semantic import SemanticResult

Prediction = SemanticResult | Instances
"""What a predictor hands to a writer."""
