"""Which runs of the network an image needs, and how their outputs add up to one result.

A view is a scaled or mirrored copy of the network's input; each is covered by a grid of
windows. The ordinary request is one view with one window. Weights are separable, so all of it
folds into the tables of the way back, and a part of the result is complete, and is forgotten,
as soon as the last window over it has run.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import pairwise, product

import numpy as np

from segserve.geometry import Size
from segserve.imaging.arrays import Array
from segserve.imaging.axis import Alignment, Axis
from segserve.imaging.moves import Move
from segserve.imaging.patch import Blend, Patch


@dataclass(frozen=True)
class Upsample:
    """One axis of the network's own last Resize, which the way back takes over."""

    pixels: int
    alignment: Alignment
    scale: float | None = None


@dataclass(frozen=True)
class Cells:
    """What one run gives: (channels, height, width), and the Resize still owed on each side."""

    values: Array
    upsample: tuple[Upsample, Upsample] | tuple[None, None] = (None, None)


@dataclass(frozen=True)
class Tiling:
    tile: Size
    stride: Size
    smooth: bool


@dataclass(frozen=True)
class Track:
    """One side of one view, with its windows."""

    canvas: int
    length: int
    mirrored: bool
    window: int
    stride: int
    smooth: bool
    fed: int
    """The side that the network is given: the window's, unless the graph is fixed."""

    @cached_property
    def starts(self) -> list[int]:
        return [*range(0, self.length - self.window, self.stride), self.length - self.window]

    @cached_property
    def _profile(self) -> Array:
        if not self.smooth:
            return np.ones(self.window)
        # Steep at the rim, where a network lacks context, yet never zero.
        return np.sin(np.pi * (np.arange(self.window) + 0.5) / self.window) ** 4

    @cached_property
    def _coverage(self) -> Array:
        total = np.zeros(self.length)
        for start in self.starts:
            total[start : start + self.window] += self._profile
        return total

    @cached_property
    def _from_canvas(self) -> Axis:
        return Axis.linear(self.canvas, self.length)[:: -1 if self.mirrored else 1]

    def read(self, start: int) -> Axis:
        """From the canvas to the network's input."""
        window = self._from_canvas[start : start + self.window]
        return (
            window if self.fed == self.window else Axis.linear(self.window, self.fed).after(window)
        )

    def to_canvas(self) -> Axis:
        mirror = Axis.identity(self.length)[:: -1 if self.mirrored else 1]
        return Axis.linear(self.length, self.canvas).after(mirror)

    def share(self, start: int, reach: slice, part: float) -> Axis:
        """From one window to a stretch of the view, weighted by that window's part in it."""
        place = np.arange(reach.start, reach.stop)
        inside = np.clip(place - start, 0, self.window - 1)
        weights = (inside == place - start) * self._profile[inside] / self._coverage[place]
        return Axis(inside, (part * weights[:, None]).astype(np.float32), self.window)


Window = tuple[Track, int]
View = tuple[Track, Track]  # across, down


def make_views(
    canvas: Size, scales: tuple[float, ...], flip: str, tiling: Tiling | None,
    fixed: tuple[int | None, int | None],
) -> tuple[View, ...]:  # fmt: skip
    across = (False, True) if flip in ("horizontal", "both") else (False,)
    down = (False, True) if flip in ("vertical", "both") else (False,)
    views = []
    for scale, *mirrored in product(scales, across, down):
        size = Size(*(max(1, int(side * scale + 0.5)) for side in canvas))
        grid = tiling or Tiling(size, size, smooth=False)
        window = Size(*map(min, size, grid.tile))
        fed = window.fitted(fixed)
        x, y = (
            Track(
                canvas[s],
                size[s],
                bool(mirrored[s]),
                window[s],
                grid.stride[s],
                grid.smooth,
                fed[s],
            )
            for s in (0, 1)
        )
        views.append((x, y))
    return tuple(views)


class _Side:
    """One side of the result, cut into spans at the ends of the first view's windows."""

    def __init__(
        self, tracks: tuple[Track, ...], moves: tuple[Move, ...], side: int, nearest: bool
    ) -> None:
        self._nearest = nearest
        # The mean over views is taken by the weights of the rows.
        self._part = 1 / len(tracks) if side else 1
        self._undo: dict[Track, Axis] = {}
        for track in tracks:
            undo = track.to_canvas()
            for move in reversed(moves):
                undo = move.undo(side, nearest).after(undo)
            self._undo[track] = undo
        extents = {(t, start): self._extent(t, start) for t in self._undo for start in t.starts}
        cuts = {end for start in tracks[0].starts for end in extents[tracks[0], start]}
        self.spans = [slice(*pair) for pair in pairwise(sorted(cuts))]
        begins, ends = np.array([(span.start, span.stop) for span in self.spans]).T
        self.covered = {
            window: np.flatnonzero((begins < stop) & (ends > start)).tolist()
            for window, (start, stop) in extents.items()
        }
        self.position = {window: start for window, (start, _) in extents.items()}
        self.depth = Counter((t, span) for (t, _), spans in self.covered.items() for span in spans)
        self.tables = lru_cache(maxsize=256)(self._tables)

    def _extent(self, track: Track, start: int) -> tuple[int, int]:
        undo = self._undo[track]
        hit = np.flatnonzero((undo.first + undo.taps > start) & (undo.first < start + track.window))
        return (int(hit[0]), int(hit[-1]) + 1) if len(hit) else (0, 0)

    def _tables(self, window: Window, cells: int, upsample: Upsample | None) -> dict[int, Axis]:
        """From a run's cells to each span that it covers."""
        track, start = window
        resize = Axis.nearest if self._nearest else Axis.linear
        inner = Axis.identity(cells)
        if upsample:
            inner = Axis.linear(cells, upsample.pixels, upsample.alignment, upsample.scale)
        for length in (track.fed, track.window):
            if length != len(inner):
                inner = resize(len(inner), length).after(inner)
        tables = {}
        for span in self.covered[window]:
            undo = self._undo[track][self.spans[span]]
            share = track.share(start, undo.reach, self._part)
            tables[span] = undo.trimmed().after(share).after(inner)
        return tables


# Cameras repeat their sizes, and building tables costs as much as using them.
_cached_side = lru_cache(maxsize=16)(_Side)


def count_runs(views: tuple[View, ...]) -> int:
    return sum(len(across.starts) * len(down.starts) for across, down in views)


def windows_held(views: tuple[View, ...]) -> float:
    """About how many runs' cells wait at once for their neighbours."""
    held = 0.0
    for across, down in views:
        overlap = sum(range(down.window - down.stride, 0, -down.stride)) / down.window
        rows = 0 if len(down.starts) == 1 else overlap + (len(views) > 1)
        held += len(across.starts) * rows + min(3, math.prod(len(t.starts) for t in (across, down)))
    return held


def sweep(
    canvas: Array,
    views: tuple[View, ...],
    moves: tuple[Move, ...],
    network: Callable[[Array], Cells],
    nearest: bool,
) -> Iterator[Patch]:
    """Run every window, and yield the result in patches with `moves` undone."""
    xs = _cached_side(tuple(view[0] for view in views), moves, 0, nearest)
    ys = _cached_side(tuple(view[1] for view in views), moves, 1, nearest)
    runs = [((x, left), (y, top)) for x, y in views for top in y.starts for left in x.starts]
    # The last row can overlap the one before almost wholly, so the two run side by side.
    last_rows = max(ys.position.values()) - views[0][1].stride
    runs.sort(key=lambda run: (min(ys.position[run[1]], last_rows), xs.position[run[0]]))

    waiting: dict[tuple[int, int], list[Blend]] = defaultdict(list)

    def run(across: Window, down: Window) -> Iterator[Patch]:
        planes = Blend(canvas, down[0].read(down[1]), across[0].read(across[1])).values()
        cells = network(planes)
        values = cells.values
        rows = ys.tables(down, values.shape[1], cells.upsample[1])
        columns = xs.tables(across, values.shape[2], cells.upsample[0])
        for row, column in product(rows, columns):
            blends = waiting[row, column]
            blend = Blend(values, rows[row], columns[column])
            if len(blends) + 1 == sum(xs.depth[x, column] * ys.depth[y, row] for x, y in views):
                del waiting[row, column]
                yield Patch((*blends, blend), ys.spans[row].start, xs.spans[column].start)
            else:
                part = blend.trimmed()
                blends.append(Blend(part.cells.copy(), part.rows, part.columns))

    for across, down in runs:
        yield from run(across, down)
