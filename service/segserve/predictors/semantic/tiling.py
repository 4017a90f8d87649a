"""Which runs of the network an image needs.

An augmentation is a scaled or mirrored copy of the network's input, covered by a grid of
windows. The ordinary request has one, with one window.
"""

from dataclasses import dataclass
from itertools import product

import numpy as np

from segserve.geometry import Size, SizeRule
from segserve.imaging.arrays import Array
from segserve.imaging.resampler import Resampler1D
from segserve.imaging.tiles import checked_stride, window_starts
from segserve.system.cache import cached


@dataclass(frozen=True)
class Tiling:
    """The size of the sliding window, its step, and whether overlaps favour tile centres."""

    tile: Size
    stride: Size
    smooth: bool
    keeps_scale: bool = False
    """Whether an image smaller than the tile is padded up to a fixed graph, and not stretched."""

    @staticmethod
    def checked(tile: Size, stride: Size | None, smooth: bool = False) -> "Tiling":
        return Tiling(tile, checked_stride(tile, stride), smooth)


@dataclass(frozen=True)
class AxisWindows:
    """The sliding windows along one axis of one augmentation."""

    canvas: int
    length: int
    mirrored: bool
    window: int
    stride: int
    smooth: bool
    fed: int
    """The side that the network is given."""
    padded: bool
    """Whether a window reaches `fed` by mirroring its end. For a fixed side it is stretched."""
    trim: int = 0
    """How much shorter than `fed` the network's output is, in the input's pixels."""
    lead: int = 0
    """Where the output begins in the input. A padded output begins before it."""

    @property
    def is_plain(self) -> bool:
        """Whether each window is a mere crop of the canvas."""
        moved = self.mirrored or self.trim or self.lead
        return self.length == self.canvas and self.fed == self.window and not moved

    @property
    def starts(self) -> list[int]:
        return window_starts(self.length, self.window, self.stride)

    @property
    @cached(lambda weights: weights.nbytes)
    def _profile(self) -> Array:
        if not self.smooth:
            return np.ones(self.window)
        # The weight falls steeply at the rim, where a network lacks context, but never to zero.
        return np.sin(np.pi * (np.arange(self.window) + 0.5) / self.window) ** 4

    @property
    @cached(lambda weights: weights.nbytes)
    def _coverage(self) -> Array:
        total = np.zeros(self.length)
        profile = self._profile
        for start in self.starts:
            total[start : start + self.window] += profile
        return total

    @property
    def _from_canvas(self) -> Resampler1D:
        return self.flipped(Resampler1D.linear(self.canvas, self.length))

    def flipped(self, table: Resampler1D) -> Resampler1D:
        """The table in reverse order, if this axis is mirrored."""
        return table[:: -1 if self.mirrored else 1]

    def read(self, start: int) -> Resampler1D:
        """From the canvas to the network's input."""
        if self.trim or self.lead:
            # The network gets the window's real neighbours, mirrored where there are none.
            period = max(1, 2 * self.length - 2)
            places = (np.arange(self.fed) + start - max(0, self.lead)) % period
            mirrored = np.minimum(places, period - places)
            return Resampler1D.pick(mirrored, self.length).after(self._from_canvas)
        window = self._from_canvas[start : start + self.window]
        if self.fed == self.window:
            return window
        if self.padded:
            mirrored = np.pad(np.arange(self.window), (0, self.fed - self.window), "reflect")
            return Resampler1D.pick(mirrored, self.window).after(window)
        return Resampler1D.linear(self.window, self.fed).after(window)

    def to_canvas(self) -> Resampler1D:
        mirror = self.flipped(Resampler1D.identity(self.length))
        return Resampler1D.linear(self.length, self.canvas).after(mirror)

    def share(self, start: int, reach: slice, part: float) -> Resampler1D:
        """From one window to a span of the augmented image, with that window's share as weights."""
        place = np.arange(reach.start, reach.stop)
        inside = np.clip(place - start, 0, self.window - 1)
        weights = (
            np.where(inside == place - start, self._profile[inside], 0) / self._coverage[place]
        )
        return Resampler1D(inside, (part * weights[:, None]).astype(np.float32), self.window)


Augmentation = tuple[AxisWindows, AxisWindows]  # across, down


def make_augmentations(
    canvas: Size, scales: tuple[float, ...], flip: str, tiling: Tiling | None,
    fixed: tuple[int | None, int | None], rule: SizeRule,
) -> tuple[Augmentation, ...]:  # fmt: skip
    """One augmentation for each scale and each flip. `fixed` and `rule` are the graph's."""
    flips_across = (False, True) if flip in ("horizontal", "both") else (False,)
    flips_down = (False, True) if flip in ("vertical", "both") else (False,)

    def windows(axis: int, size: Size, mirrored: bool) -> AxisWindows:
        grid = tiling or Tiling(size, size, smooth=False)
        tile = Size(*map(min, size, grid.tile))
        fed = rule.covering(tile).fitted(fixed)[axis]
        window = tile[axis]
        stride = grid.stride[axis]
        trim = rule.margins.trim[axis]
        lead = rule.margins.lead[axis]
        if trim or lead:
            # A fixed graph that crops its output needs several runs to cover its own input size.
            window = min(window, fed - rule.margins.uncovered[axis])
            stride = min(stride, window)
            padded = True
        elif fixed[axis]:
            padded = fed > window and grid.keeps_scale and fixed[axis] == grid.tile[axis]
        else:
            padded = fed > window
        return AxisWindows(
            canvas[axis], size[axis], mirrored, window, stride, grid.smooth, fed, padded, trim, lead
        )

    augmentations = []
    for scale, across, down in product(scales, flips_across, flips_down):
        size = Size(*(max(1, int(side * scale + 0.5)) for side in canvas))
        augmentations.append((windows(0, size, across), windows(1, size, down)))
    return tuple(augmentations)


def count_runs(augmentations: tuple[Augmentation, ...]) -> int:
    return sum(len(across.starts) * len(down.starts) for across, down in augmentations)


def pixels_held(augmentations: tuple[Augmentation, ...]) -> float:
    """The input pixels whose outputs are held at once, waiting for the windows that overlap them."""

    def waiting(own: AxisWindows, first: AxisWindows) -> float:
        """How many windows' worth wait along one axis."""
        overlap = sum(range(own.window - own.stride, 0, -own.stride)) / own.window
        if len(augmentations) == 1:
            return overlap
        # A part of the result is finished only as a whole, and is as large as a window of the first
        # augmentation. At a larger scale, several windows lie in that.
        part = max(own.window, first.window * own.length / first.length)
        return overlap + 1 + (part - own.window) / own.stride

    first_across, first_down = augmentations[0]
    held = 0.0
    for across, down in augmentations:
        columns, rows = len(across.starts), len(down.starts)
        whole_rows = 0 if rows == 1 else waiting(down, first_down)
        windows = columns * whole_rows + max(3, 1 + waiting(across, first_across))
        held += min(windows, columns * rows) * across.fed * down.fed
    return held
