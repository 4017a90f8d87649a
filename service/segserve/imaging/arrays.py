"""Array types and the arithmetic on class scores. Classes are always the first axis."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
_BAND = 1 << 18


def id_type(count: int) -> np.dtype[Any]:
    return np.dtype(np.uint8 if count <= 256 else np.uint16)


def row_bands(image: Array) -> Iterator[slice]:
    """A few rows at a time, so that what is computed from them stays small."""
    step = max(1, _BAND // image.shape[1])
    return (slice(top, top + step) for top in range(0, len(image), step))


def argmax(scores: Array) -> Array:
    """The lowest class that holds the maximum.

    np.argmax would first transpose the array; these whole-plane passes are several times faster.
    """
    last = len(scores) - 1
    countdown = np.arange(last, -1, -1, dtype=id_type(len(scores)))[:, None, None]
    winners: Array = countdown[0] - ((scores == scores.max(axis=0)) * countdown).max(axis=0)
    return winners


def softmax(logits: Array) -> Array:
    values: Array = logits - logits.max(axis=0)
    # exp() is very slow where its result would be subnormal.
    np.exp(np.maximum(values, -60, out=values), out=values)
    values /= values.sum(axis=0)
    return values


def sigmoid(logits: Array) -> Array:
    values: Array = 1 / (1 + np.exp(-np.clip(logits, -60, 60)))
    return values


def clipped_log(probabilities: Array) -> Array:
    values: Array = np.log(np.maximum(probabilities, 1e-30))
    return values


def logit(probabilities: Array) -> Array:
    values: Array = clipped_log(probabilities) - np.log(np.maximum(1 - probabilities, 3e-8))
    return values


def min_max(values: Array, among: Array) -> Array:
    """The least of `among` becomes 0 and its greatest 1, unless they are equal."""
    low, high = among.min(), among.max()
    return (values - low) / (high - low) if high > low else values


def to_byte(fractions: Array) -> Array:
    values: Array = (fractions * 255 + 0.5).astype(np.uint8)
    return values
