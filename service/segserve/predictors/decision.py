"""The two ways in which scores become labels: the highest channel, or one channel against a level."""

from collections.abc import Callable

import numpy as np

from segserve.imaging.arrays import Array, argmax, id_type
from segserve.imaging.scores import LazyResize, ScoreRegion
from segserve.predictors import borders


def winners(region: ScoreRegion) -> Array:
    """The index of each pixel's highest channel."""
    first = region.terms[0]
    if len(region.terms) == 1 and borders.worthwhile(first):
        return borders.winners(first)
    return at_every_pixel(region, argmax, len(first.cells))


def above(region: ScoreRegion, level: float, or_equal: bool = False) -> Array:
    """1 where the only channel is above the level, else 0."""
    # The weights of a pixel sum to 1, so the level can be taken off the cells. A plateau at
    # exactly the level then stays exactly on it.
    trimmed = (term.trimmed() for term in region.terms)
    terms = tuple(LazyResize(t.cells - np.float32(level), t.rows, t.columns) for t in trimmed)
    if len(terms) == 1 and borders.worthwhile(terms[0]):
        return borders.positive(terms[0], or_zero=or_equal)
    test = np.greater_equal if or_equal else np.greater
    return at_every_pixel(ScoreRegion(terms), lambda values: test(values[0], 0), 2)


def at_every_pixel(region: ScoreRegion, decide: Callable[[Array], Array], count: int) -> Array:
    """Computes every score, a piece at a time. `decide` gives ids below `count`."""
    result = np.empty(region.size.shape, id_type(count))
    for place, piece in region.pieces():
        result[place] = decide(piece.values())
    return result
