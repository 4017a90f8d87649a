"""Where one tensor of a graph lies on an earlier one, found by moving a mark from one to the other.

A mark is a square of values on a blank tensor. The middle of all that it changes is where it lands.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from segserve.geometry import Size
from segserve.imaging.arrays import Array

# A crop may remove a mark, so these shares of each side are tried in turn.
_PLACES = (0.375, 0.625, 0.25, 0.75, 0.125, 0.5)
_LARGEST_MARK = 32


@dataclass(frozen=True)
class Picture:
    """A tensor that has rows and columns."""

    name: str
    shape: tuple[int, ...]
    rows_axis: int
    """The columns are the next axis."""

    @property
    def size(self) -> Size:
        return Size(self.shape[self.rows_axis + 1], self.shape[self.rows_axis])


class Marker:
    """Marks the picture `before`. `run` computes the picture `after` from it."""

    def __init__(
        self, before: Picture, after: Picture, blank: Array, run: Callable[[Array], Array]
    ) -> None:
        self._before = before
        self._after = after
        self._blank = blank
        self._run = run
        self._unmarked = run(blank)

    def margins(self) -> Array | None:
        """The pixels of `before` that `after` leaves out, as [[left, top], [right, bottom]].

        None if the marks do not show that.
        """
        sides, cells = np.array(self._before.size), np.array(self._after.size)
        # Marks of this side, at multiples of it, all meet a usual stride in the same way.
        side = np.clip(2 ** np.floor(np.log2(sides / 8)), 1, _LARGEST_MARK).astype(int)
        starts, landings = [], []
        for share in _PLACES:
            start = (share * sides).astype(int) // side * side
            landing = self._landing(start, side)
            if landing is not None:
                starts.append(start)
                landings.append(landing)
            if len(landings) == 2:
                break
        else:
            return None

        moved, followed = starts[1] - starts[0], landings[1] - landings[0]
        if (moved * followed <= 0).any():
            return None
        stride = np.array([_whole_ratio(ratio) for ratio in moved / followed])
        middles = np.array(starts) + side / 2
        if (np.abs(followed * stride - moved) >= np.maximum(stride, 0.5)).any():
            stretched = np.abs(middles * cells / sides - landings).max() <= 1
            return np.zeros((2, 2)) if stretched else None
        lead = middles[0] - landings[0] * stride
        if (stride > 1).any():
            lead = self._strided_lead(starts[0], stride)
        if lead is None:
            return None
        return np.array([lead, sides - lead - cells * stride])

    def _strided_lead(self, near: Array, stride: Array) -> Array | None:
        """A stride rounds a mark's place, so one mark is put on its grid, and one between."""
        step = np.ceil(stride).astype(int)
        leads = []
        for start in (near // step * step, near // step * step + step // 2):
            landing = self._landing(start, 2 * step)
            if landing is None:
                return None
            leads.append(start + step - landing * stride)
        # A padded convolution of stride 2 begins half a pixel early, which every network ignores.
        lead: Array = np.array(leads).mean(axis=0)
        return np.where(stride > 1, np.ceil(lead), lead)

    def _landing(self, start: Array, side: Array) -> Array | None:
        """The middle of what a mark changes, unless that is nothing or reaches an edge."""
        left, top = start
        right, bottom = start + side
        marked = self._blank.copy()
        leading = (slice(None),) * self._before.rows_axis
        mark = marked[(*leading, slice(top, bottom), slice(left, right))]
        mark[...] = np.random.default_rng(0).integers(32, 128, mark.shape)
        changed = self._run(marked) != self._unmarked

        middle = []
        for axis in (self._after.rows_axis + 1, self._after.rows_axis):
            others = tuple(other for other in range(changed.ndim) if other != axis)
            places = np.flatnonzero(changed.any(axis=others))
            if not len(places) or places[0] == 0 or places[-1] == changed.shape[axis] - 1:
                return None
            middle.append((places[0] + places[-1] + 1) / 2)
        return np.array(middle)


def _whole_ratio(ratio: float) -> float:
    """The nearest whole number, or below 1, the nearest of 1/2, 1/3 and so on."""
    return math.floor(ratio + 0.5) if ratio >= 1 else 1 / math.floor(1 / ratio + 0.5)
