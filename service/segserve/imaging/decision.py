"""From a patch of scores to labels and probabilities. This is always the last step."""

from collections.abc import Callable

import numpy as np

from segserve.imaging import borders
from segserve.imaging.arrays import Array, argmax, id_type, sigmoid, softmax
from segserve.imaging.legend import Kind
from segserve.imaging.patch import Blend, Patch


def probabilities(patch: Patch, kind: Kind) -> Array:
    """(classes, height, width). Dense, so for one of `Patch.pieces`."""
    values = patch.values()
    if kind is Kind.LOGITS:
        return softmax(values)
    if kind is Kind.MULTILABEL:
        return sigmoid(values)
    front = sigmoid(values) if kind is Kind.LOGIT else np.clip(values, 0, 1)
    return np.concatenate([1 - front, front])


def labels(patch: Patch, kind: Kind, threshold: float | None) -> Array:
    if kind is Kind.LABELS:
        return _looked_up(patch)
    if kind is not Kind.LOGITS:
        return foreground(patch, kind, threshold)
    count = len(patch.blends[0].cells)
    if threshold is not None:

        def unsure_or_winner(values: Array) -> Array:
            return np.where(
                softmax(values).max(axis=0) < threshold, np.uint16(count), argmax(values)
            )

        return _dense(patch, unsure_or_winner, count + 1)
    if len(patch.blends) == 1 and borders.worthwhile(patch.blends[0]):
        return borders.winners(patch.blends[0])
    return _dense(patch, argmax, count)


def foreground(patch: Patch, kind: Kind, threshold: float | None) -> Array:
    """1 where the only channel reaches the threshold; with none, a tie is background."""
    level = 0.5 if threshold is None else threshold
    if level == 0:
        return np.ones(patch.size.shape, np.uint8)
    if kind is not Kind.PROBABILITY:
        # Beyond these odds a float32 probability is 1.
        level = float(np.log(level / max(1 - level, 6e-8)))
    # The weights of a pixel sum to 1, so the level can be taken off the cells. A plateau at
    # exactly the level then stays exactly on it.
    trimmed = (blend.trimmed() for blend in patch.blends)
    blends = tuple(Blend(b.cells - np.float32(level), b.rows, b.columns) for b in trimmed)
    if len(blends) == 1 and borders.worthwhile(blends[0]):
        return borders.positive(blends[0], or_zero=threshold is not None)
    test = np.greater if threshold is None else np.greater_equal
    return _dense(Patch(blends), lambda values: test(values[0], 0), 2)


def _dense(patch: Patch, decide: Callable[[Array], Array], count: int) -> Array:
    result = np.empty(patch.size.shape, id_type(count))
    for place, piece in patch.pieces():
        result[place] = decide(piece.values())
    return result


def _looked_up(patch: Patch) -> Array:
    """Ids cannot be blended: where windows overlap, the one with the most weight decides."""
    first, *others = patch.blends

    def ids(blend: Blend) -> Array:
        plane: Array = blend.cells[0]
        return plane.take(blend.columns.first, axis=1).take(blend.rows.first, axis=0)

    result = ids(first)
    if others:
        best = first.rows.weights * first.columns.weights.T
        for blend in others:
            weight = blend.rows.weights * blend.columns.weights.T
            result, best = np.where(weight > best, ids(blend), result), np.maximum(weight, best)
    return result
