"""Computing each layer of a semantic result from a region of scores."""

from dataclasses import dataclass

import cv2
import numpy as np

from segserve.imaging.arrays import Array, argmax, sigmoid, softmax, to_byte
from segserve.imaging.scores import LazyResize, ScoreRegion
from segserve.predictors import decision
from segserve.predictors.semantic.graph.output_spec import Kind
from segserve.results.semantic import CERTAIN, Layer

_LEAST_COMPLEMENT = 6e-8  # A float32 probability that is nearer to 1 than this is 1.


def needs_probabilities(layer: Layer) -> bool:
    """Labels need scores only near their borders. The other layers need every score."""
    return layer.name not in ("labels", "unfiltered_labels")


@dataclass(frozen=True)
class LayerReader:
    """What a model's scores mean, and the thresholds that decide their labels."""

    kind: Kind
    threshold: float | None
    """The request's."""
    usual_threshold: float
    """The model's own, for a graph of one channel."""

    def read(self, layer: Layer, region: ScoreRegion) -> Array:
        """For a layer that needs probabilities, pass one of `ScoreRegion.pieces`."""
        if not needs_probabilities(layer):
            return self._labels(layer, region)
        is_byte = layer.name in ("alpha", "grey")
        if is_byte and layer.classes == (1,) and self.kind in (Kind.PROBABILITY, Kind.BINARY_LOGIT):
            return self._matte(region.values()[0])
        every_class = self.probabilities(region.values())
        chosen = every_class[list(layer.classes)] if layer.classes else every_class
        values: Array
        match layer.name:
            case "confidence":
                values = chosen.max(axis=0)
            case "grey":
                values = to_byte(chosen.max(axis=0))
            case "alpha":
                values = to_byte(np.minimum(chosen.sum(axis=0), 1))
            case "label_scores":
                own = chosen if layer.depth else self._of_label(layer, region, every_class)
                values = (own * CERTAIN + 0.5).astype(np.uint16)
            case _:
                values = chosen
        return values

    def _matte(self, scores: Array) -> Array:
        """The only channel's probability in a byte, without the other class's plane."""
        if self.kind is Kind.PROBABILITY:
            return cv2.convertScaleAbs(np.clip(scores, 0, 1), alpha=255)
        # The sigmoid of x is (1 + tanh(x / 2)) / 2, which takes under half the time.
        return cv2.convertScaleAbs(np.tanh(scores / 2), alpha=127.5, beta=127.5)

    def probabilities(self, scores: Array) -> Array:
        """A plane for each class."""
        if self.kind is Kind.CLASS_WEIGHTS:
            weights: Array = np.maximum(scores, 1e-30)
            weights /= weights.sum(axis=0)
            return weights
        if self.kind is Kind.CLASS_LOGITS:
            return softmax(scores)
        if self.kind is Kind.MULTILABEL:
            return sigmoid(scores)
        front = sigmoid(scores) if self.kind is Kind.BINARY_LOGIT else np.clip(scores, 0, 1)
        return np.concatenate([1 - front, front])

    def _of_label(self, layer: Layer, region: ScoreRegion, probabilities: Array) -> Array:
        if self.kind.has_winner:
            highest: Array = probabilities.max(axis=0)
            return highest
        own: Array = np.where(self._labels(layer, region), probabilities[1], probabilities[0])
        return own

    def _labels(self, layer: Layer, region: ScoreRegion) -> Array:
        cells = region.terms[0].cells
        if self.kind is Kind.MULTILABEL:
            ids = layer.classes or range(len(cells))
            return np.stack([self._foreground(region.channel(index), 0.5) for index in ids])
        if cells.dtype.kind != "f":  # The graph, or the device, has decided.
            return _looked_up(region)
        if not self.kind.has_winner:
            return self._foreground(region, self.usual_threshold)
        threshold = self.threshold
        if threshold is None:
            return decision.winners(region)
        unknown = np.uint16(len(cells))

        def winner_or_unknown(scores: Array) -> Array:
            is_unsure = self.probabilities(scores).max(axis=0) < threshold
            return np.where(is_unsure, unknown, argmax(scores))

        return decision.at_every_pixel(region, winner_or_unknown, len(cells) + 1)

    def _foreground(self, region: ScoreRegion, usual: float) -> Array:
        """1 where the only channel reaches the threshold. With none, a tie is background."""
        level = usual if self.threshold is None else self.threshold
        if level == 0:
            return np.ones(region.size.shape, np.uint8)
        if self.kind is not Kind.PROBABILITY:
            level = float(np.log(level / max(1 - level, _LEAST_COMPLEMENT)))
        return decision.above(region, level, or_equal=self.threshold is not None)


def _looked_up(region: ScoreRegion) -> Array:
    """Ids cannot be blended: where windows overlap, the one with the most weight decides."""
    first, *others = region.terms

    def ids(term: LazyResize) -> Array:
        plane: Array = term.cells[0]
        return plane.take(term.columns.first, axis=1).take(term.rows.first, axis=0)

    result = ids(first)
    if others:
        best = first.rows.weights * first.columns.weights.T
        for term in others:
            weight = term.rows.weights * term.columns.weights.T
            result = np.where(weight > best, ids(term), result)
            best = np.maximum(weight, best)
    return result
