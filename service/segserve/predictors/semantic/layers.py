"""Computing each layer of a semantic result from a region of scores."""

from dataclasses import dataclass

import cv2
import numpy as np

from segserve.imaging.arrays import Array, argmax, sigmoid, softmax, to_byte
from segserve.imaging.scores import PIECE, LazyResize, ScoreRegion
from segserve.predictors import decision
from segserve.predictors.semantic.graph.output_spec import Kind
from segserve.results.semantic import CERTAIN, Layer

_LEAST_COMPLEMENT = 6e-8  # A float32 probability that is nearer to 1 than this is 1.
_MOST_ENLARGED = 4 * PIECE  # A matte holds three arrays of its size, where a piece may hold twelve.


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

    def reads_whole(self, layer: Layer, region: ScoreRegion) -> bool:
        """Whether `read` needs no more memory for this region than for one of its pieces."""
        return not needs_probabilities(layer) or (self._is_matte(layer) and _is_enlarged(region))

    def read(self, layer: Layer, region: ScoreRegion) -> Array:
        """Pass one of `ScoreRegion.pieces`, unless it `reads_whole` the region."""
        if not needs_probabilities(layer):
            return self._labels(layer, region)
        if self._is_matte(layer):
            return self._matte(region)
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

    def _is_matte(self, layer: Layer) -> bool:
        has_one_channel = self.kind in (Kind.PROBABILITY, Kind.BINARY_LOGIT)
        return has_one_channel and layer.name in ("alpha", "grey") and layer.classes == (1,)

    def _matte(self, region: ScoreRegion) -> Array:
        """The only channel's probability in a byte, without the other class's plane."""
        cells = region.terms[0].cells[0]
        if not _is_enlarged(region):
            scores: Array = region.values()[0]
        elif self.kind is Kind.PROBABILITY and cells.min() >= 0 and cells.max() <= 1:
            # Sixteen bits are enlarged in half the time, and err by under a hundredth of a level.
            enlarged: Array = cv2.resize((cells * CERTAIN + 0.5).astype(np.uint16), region.size)
            return cv2.convertScaleAbs(enlarged, alpha=255 / CERTAIN)
        else:
            scores = cv2.resize(cells, region.size)
        if self.kind is Kind.PROBABILITY:
            # Unlike convertScaleAbs, this makes 0 of what is negative.
            return cv2.addWeighted(scores, 255, scores, 0, 0, dtype=cv2.CV_8U)
        # The sigmoid of x is (1 + tanh(x / 2)) / 2, which takes under half the time.
        halves = scores / 2
        return cv2.convertScaleAbs(np.tanh(halves, out=halves), alpha=127.5, beta=127.5)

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


def _is_enlarged(region: ScoreRegion) -> bool:
    """Whether one call of cv2.resize gives the scores, in a third of the time that tables take."""
    term, *others = region.terms
    if others or region.size.pixels > _MOST_ENLARGED:
        return False
    return term.rows.is_plain_enlargement and term.columns.is_plain_enlargement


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
