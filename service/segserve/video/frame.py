"""One frame of a video, before it is segmented."""

from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction

from segserve.imaging.arrays import Array


@dataclass(frozen=True)
class Frame:
    """A decoded frame. Its pixels are made on demand, so that many cores can share that work."""

    shape: tuple[int, int, int]
    pixels: Callable[[], Array]
    time: Fraction
    """When it is shown, in seconds."""
    duration: Fraction
