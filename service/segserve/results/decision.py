"""From a region's scores to labels and probabilities. This is always the last step."""

from collections.abc import Callable

import numpy as np

from segserve.imaging.arrays import Array, argmax, id_type, sigmoid, softmax
from segserve.imaging.classes import Kind
from segserve.imaging.scores import LazyResize, ScoreRegion
from segserve.results import borders


def probabilities(region: ScoreRegion, kind: Kind) -> Array:
    """(classes, height, width). Every value is computed, so pass one of `ScoreRegion.pieces`."""
    return _probabilities(region.values(), kind)


def _probabilities(values: Array, kind: Kind) -> Array:
    if kind is Kind.CLASS_WEIGHTS:
        weights: Array = np.maximum(values, 1e-30)
        weights /= weights.sum(axis=0)
        return weights
    if kind is Kind.CLASS_LOGITS:
        return softmax(values)
    if kind is Kind.MULTILABEL:
        return sigmoid(values)
    front = sigmoid(values) if kind is Kind.BINARY_LOGIT else np.clip(values, 0, 1)
    return np.concatenate([1 - front, front])


def labels(region: ScoreRegion, kind: Kind, threshold: float | None, usual: float) -> Array:
    """`threshold` is the request's, and `usual` is the model's own for one channel."""
    if region.terms[0].cells.dtype.kind != "f":  # The graph, or the device, has decided.
        return _looked_up(region)
    if not kind.has_winner:
        return foreground(region, kind, threshold, usual)
    count = len(region.terms[0].cells)
    if threshold is not None:

        def unsure_or_winner(values: Array) -> Array:
            return np.where(
                _probabilities(values, kind).max(axis=0) < threshold,
                np.uint16(count),
                argmax(values),
            )

        return _dense(region, unsure_or_winner, count + 1)
    if len(region.terms) == 1 and borders.worthwhile(region.terms[0]):
        return borders.winners(region.terms[0])
    return _dense(region, argmax, count)


def foreground(
    region: ScoreRegion, kind: Kind, threshold: float | None, usual: float = 0.5
) -> Array:
    """1 where the only channel reaches the threshold; with none, a tie is background."""
    level = usual if threshold is None else threshold
    if level == 0:
        return np.ones(region.size.shape, np.uint8)
    if kind is not Kind.PROBABILITY:
        # Beyond these odds a float32 probability is 1.
        level = float(np.log(level / max(1 - level, 6e-8)))
    # The weights of a pixel sum to 1, so the level can be taken off the cells. A plateau at
    # exactly the level then stays exactly on it.
    trimmed = (term.trimmed() for term in region.terms)
    terms = tuple(LazyResize(b.cells - np.float32(level), b.rows, b.columns) for b in trimmed)
    if len(terms) == 1 and borders.worthwhile(terms[0]):
        return borders.positive(terms[0], or_zero=threshold is not None)
    test = np.greater if threshold is None else np.greater_equal
    return _dense(ScoreRegion(terms), lambda values: test(values[0], 0), 2)


def _dense(region: ScoreRegion, decide: Callable[[Array], Array], count: int) -> Array:
    result = np.empty(region.size.shape, id_type(count))
    for place, piece in region.pieces():
        result[place] = decide(piece.values())
    return result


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
            result, best = np.where(weight > best, ids(term), result), np.maximum(weight, best)
    return result
