"""Which runs of the network an image needs, and how their outputs add up to one result.

An augmentation is a scaled or mirrored copy of the network's input, covered by a grid of
windows. The ordinary request has one, with one window. Weights are separable, so all of it
folds into the resampling tables, and a region of the result is yielded, and then forgotten,
as soon as the last window over it has run.
"""

import math
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise, product
from typing import Literal

import numpy as np

from segserve.errors import BadOption
from segserve.geometry import Size, SizeRule
from segserve.imaging.arrays import Array
from segserve.imaging.preprocess.geometry_ops import GeometryOp
from segserve.imaging.resampler import Alignment, Resampler1D
from segserve.imaging.scores import LazyResize, ScoreRegion
from segserve.system.cache import cached

_MIN_TILE = 8
_MAX_OVERLAP = 8  # This many windows may cover one pixel, along one side.


@dataclass(frozen=True)
class Upsample:
    """One axis of the network's own last Resize, which postprocessing takes over."""

    pixels: int
    alignment: Alignment
    scale: float | None = None


@dataclass(frozen=True)
class RawOutput:
    """What one run gives: (channels, height, width), and the Resize that was cut, for each axis."""

    values: Array
    upsample: tuple[Upsample, Upsample] | tuple[None, None] = (None, None)

    @property
    def size(self) -> Size:
        """The size that the uncut graph would give."""
        sides = zip(self.upsample, self.values.shape[:0:-1], strict=True)
        return Size(*(step.pixels if step else side for step, side in sides))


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
        """The rules for a tile and its stride, wherever they are given."""
        if min(tile) < _MIN_TILE:
            raise BadOption(
                f"tile {tile} is too small to be worth a run; use at least {_MIN_TILE} a side"
            )
        stride = stride or Size(*(side * 3 // 4 for side in tile))
        if not stride.fits(tile):
            raise BadOption(f"stride {stride} is larger than tile {tile}, and would skip pixels")
        least = Size(*(side // _MAX_OVERLAP for side in tile))
        if not least.fits(stride):
            raise BadOption(
                f"stride {stride} would repeat too much work; for tile {tile} use at least {least}"
            )
        return Tiling(tile, stride, smooth)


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
    """How much of `fed` the network's output does not cover."""
    lead: int = 0
    """The part of that which comes before the output."""

    @property
    def starts(self) -> list[int]:
        return [*range(0, self.length - self.window, self.stride), self.length - self.window]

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
        total, profile = np.zeros(self.length), self._profile
        for start in self.starts:
            total[start : start + self.window] += profile
        return total

    @property
    def _from_canvas(self) -> Resampler1D:
        return Resampler1D.linear(self.canvas, self.length)[:: -1 if self.mirrored else 1]

    def read(self, start: int) -> Resampler1D:
        """From the canvas to the network's input."""
        if (
            self.trim
        ):  # The network gets the window's real neighbours, mirrored where there are none.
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
        mirror = Resampler1D.identity(self.length)[:: -1 if self.mirrored else 1]
        return Resampler1D.linear(self.length, self.canvas).after(mirror)

    def share(self, start: int, reach: slice, part: float) -> Resampler1D:
        """From one window to a span of the augmented image, with that window's share as weights."""
        place = np.arange(reach.start, reach.stop)
        inside = np.clip(place - start, 0, self.window - 1)
        weights = (inside == place - start) * self._profile[inside] / self._coverage[place]
        return Resampler1D(inside, (part * weights[:, None]).astype(np.float32), self.window)


Inverse = Literal["stepwise", "nearest", "single"]
"""How an output reaches the result's size: each op undone bilinearly or by nearest, or, where there
is one window and no padding, by a single bilinear resize."""
Position = tuple[AxisWindows, int]  # One window of an axis, by where it starts.
Augmentation = tuple[AxisWindows, AxisWindows]  # across, down


def make_augmentations(
    canvas: Size, scales: tuple[float, ...], flip: str, tiling: Tiling | None,
    fixed: tuple[int | None, int | None], rule: SizeRule,
) -> tuple[Augmentation, ...]:  # fmt: skip
    across = (False, True) if flip in ("horizontal", "both") else (False,)
    down = (False, True) if flip in ("vertical", "both") else (False,)
    augmentations = []
    for scale, *mirrored in product(scales, across, down):
        size = Size(*(max(1, int(side * scale + 0.5)) for side in canvas))
        grid = tiling or Tiling(size, size, smooth=False)
        window = Size(*map(min, size, grid.tile))
        fed = rule.covering(window).fitted(fixed)
        # A fixed graph that crops its output needs several runs to cover its own input size.
        window = Size(
            *(min(window[s], fed[s] - rule.trim[s]) if rule.trim[s] else window[s] for s in (0, 1))
        )
        x, y = (
            AxisWindows(
                canvas[s],
                size[s],
                bool(mirrored[s]),
                window[s],
                min(grid.stride[s], window[s]) if rule.trim[s] else grid.stride[s],
                grid.smooth,
                fed[s],
                padded=bool(rule.trim[s])
                or (
                    fed[s] > window[s]
                    and (not fixed[s] or (grid.keeps_scale and fixed[s] == grid.tile[s]))
                ),
                trim=rule.trim[s],
                lead=rule.lead[s],
            )
            for s in (0, 1)
        )
        augmentations.append((x, y))
    return tuple(augmentations)


class _Side:
    """One axis of the result, cut into spans where the first augmentation's windows end."""

    def __init__(
        self, axes: tuple[AxisWindows, ...], ops: tuple[GeometryOp, ...], side: int, way: Inverse
    ) -> None:
        nearest = way == "nearest"
        self._nearest, self._single_resize = nearest, way == "single"
        # The weights of the rows also take the mean over the augmentations.
        self._part = 1 / len(axes) if side else 1
        self._undo: dict[AxisWindows, Resampler1D] = {}
        for windows in axes:
            undo = windows.to_canvas()
            for op in reversed(ops):
                undo = op.undo(side, nearest).after(undo)
            self._undo[windows] = undo
        extents = {(t, start): self._extent(t, start) for t in self._undo for start in t.starts}
        cuts = {end for start in axes[0].starts for end in extents[axes[0], start]}
        self.spans = [slice(*pair) for pair in pairwise(sorted(cuts))]
        begins, ends = np.array([(span.start, span.stop) for span in self.spans]).T
        self.covered = {
            window: np.flatnonzero((begins < stop) & (ends > start)).tolist()
            for window, (start, stop) in extents.items()
        }
        self.position = {window: start for window, (start, _) in extents.items()}
        self.depth = Counter((t, span) for (t, _), spans in self.covered.items() for span in spans)

    @property
    def nbytes(self) -> int:
        return sum(table.nbytes for table in self._undo.values()) + 1024 * len(self.covered)

    def windows_over(self, part: slice) -> tuple[set[int], list[Position]]:
        """The spans that lie in a part of the result, and the windows that cover them."""
        spans = {i for i, s in enumerate(self.spans) if s.start < part.stop and s.stop > part.start}
        return spans, [window for window, own in self.covered.items() if spans.intersection(own)]

    def tables(
        self, window: Position, cells: int, upsample: Upsample | None
    ) -> dict[int, Resampler1D]:
        """From a run's cells to each span that it covers."""
        # The reference is weak, so that a cached table does not keep a dropped side alive.
        return _cached_tables(weakref.ref(self), window, cells, upsample)

    def _extent(self, windows: AxisWindows, start: int) -> tuple[int, int]:
        undo = self._undo[windows]
        hit = np.flatnonzero(
            (undo.first + undo.taps > start) & (undo.first < start + windows.window)
        )
        return (int(hit[0]), int(hit[-1]) + 1) if len(hit) else (0, 0)

    def build_tables(
        self, window: Position, cells: int, upsample: Upsample | None
    ) -> dict[int, Resampler1D]:
        windows, start = window
        resize = Resampler1D.nearest if self._nearest else Resampler1D.linear
        inner = Resampler1D.identity(cells)
        if upsample:
            inner = Resampler1D.linear(cells, upsample.pixels, upsample.alignment, upsample.scale)
        if self._single_resize and not windows.padded:
            upright = inner[:: -1 if windows.mirrored else 1]
            whole = Resampler1D.linear(len(inner), self.spans[0].stop).after(upright)
            return {0: Resampler1D(whole.first, whole.weights * np.float32(self._part), cells)}
        if (covered := windows.fed - windows.trim) != len(inner):
            inner = resize(len(inner), covered).after(inner)
        if windows.padded:
            inner = inner[max(0, -windows.lead) :][: windows.window]
        elif windows.window != len(inner):
            inner = resize(len(inner), windows.window).after(inner)
        tables = {}
        for span in self.covered[window]:
            undo = self._undo[windows][self.spans[span]]
            share = windows.share(start, undo.reach, self._part)
            tables[span] = undo.trimmed().after(share).after(inner)
        return tables


# Cameras repeat their sizes, and building tables costs as much as using them.
@cached(lambda side: side.nbytes)
def _cached_side(
    axes: tuple[AxisWindows, ...], ops: tuple[GeometryOp, ...], side: int, way: Inverse
) -> _Side:
    return _Side(axes, ops, side, way)


@cached(lambda tables: sum(table.nbytes + 1024 for table in tables.values()))
def _cached_tables(
    side: weakref.ref[_Side], window: Position, cells: int, upsample: Upsample | None
) -> dict[int, Resampler1D]:
    alive = side()
    assert alive
    return alive.build_tables(window, cells, upsample)


def count_runs(augmentations: tuple[Augmentation, ...]) -> int:
    return sum(len(across.starts) * len(down.starts) for across, down in augmentations)


def windows_held(augmentations: tuple[Augmentation, ...]) -> float:
    """About how many runs' outputs are held at once, waiting for the windows that overlap them."""
    held = 0.0
    for across, down in augmentations:
        overlap = sum(range(down.window - down.stride, 0, -down.stride)) / down.window
        rows = 0 if len(down.starts) == 1 else overlap + (len(augmentations) > 1)
        held += len(across.starts) * rows + min(3, math.prod(len(t.starts) for t in (across, down)))
    return held


def canvas_columns(
    augmentations: tuple[Augmentation, ...], ops: tuple[GeometryOp, ...], way: Inverse, strip: slice
) -> slice:
    """The columns of the canvas that `sliding_window` reads for a strip of the result."""
    xs = _cached_side(tuple(augmentation[0] for augmentation in augmentations), ops, 0, way)
    reaches = [windows.read(start).reach for windows, start in xs.windows_over(strip)[1]]
    return slice(min(reach.start for reach in reaches), max(reach.stop for reach in reaches))


def sliding_window(
    augmentations: tuple[Augmentation, ...],
    ops: tuple[GeometryOp, ...],
    way: Inverse,
    strip: slice,
    network: Callable[[Resampler1D, Resampler1D], RawOutput],
) -> Iterator[ScoreRegion]:
    """Run the windows over a strip of the result's columns, and yield its scores, with `ops` undone.

    `network` is given the rows and the columns of the canvas that make its input.
    """
    xs = _cached_side(tuple(augmentation[0] for augmentation in augmentations), ops, 0, way)
    ys = _cached_side(tuple(augmentation[1] for augmentation in augmentations), ops, 1, way)
    spans, over = xs.windows_over(strip)
    runs = [
        (across, (y, top))
        for x, y in augmentations
        for top in y.starts
        for across in over
        if across[0] == x
    ]
    # The last row can overlap the one before almost wholly, so the two run side by side.
    last_rows = max(ys.position.values()) - augmentations[0][1].stride
    runs.sort(key=lambda run: (min(ys.position[run[1]], last_rows), xs.position[run[0]]))

    waiting: dict[tuple[int, int], list[LazyResize]] = defaultdict(list)

    def run(across: Position, down: Position) -> Iterator[ScoreRegion]:
        cells = network(down[0].read(down[1]), across[0].read(across[1]))
        values = cells.values
        rows = ys.tables(down, values.shape[1], cells.upsample[1])
        columns = xs.tables(across, values.shape[2], cells.upsample[0])
        for row, column in product(rows, filter(spans.__contains__, columns)):
            terms = waiting[row, column]
            term = LazyResize(values, rows[row], columns[column])
            if len(terms) + 1 == sum(
                xs.depth[x, column] * ys.depth[y, row] for x, y in augmentations
            ):
                del waiting[row, column]
                yield ScoreRegion((*terms, term), ys.spans[row].start, xs.spans[column].start)
            else:
                part = term.trimmed()
                terms.append(LazyResize(part.cells.copy(), part.rows, part.columns))

    for across, down in runs:
        yield from run(across, down)
