"""What a family of instance models has to say for itself."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from segserve.imaging.arrays import Array
from segserve.predictors.instances.frame import Frame
from segserve.results.instances import Instance


@dataclass(frozen=True)
class Thresholds:
    """A request's `min_score` and `iou`, or the family's own."""

    min_score: float
    iou: float


Decode = Callable[[list[Array], Frame, Thresholds], Iterator[Instance]]
"""Is given the graph's outputs in the family's order, as float32."""


@dataclass(frozen=True)
class Family:
    """The function that reads a graph's outputs, with its framework's defaults."""

    decode: Decode
    min_score: float = 0.5
    iou: float | None = None
    """None where the graph needs no non-maximum suppression from us."""
    resizes_inside: bool = False
    """Whether the graph shrinks its input itself, so that the limit on networks does not apply."""
