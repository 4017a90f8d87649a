"""How the outputs of an image's runs add up to one result.

The windows' weights are separable, so they fold into the resampling tables. A region of the result
is yielded, and then forgotten, as soon as the last window over it has run.
"""

import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from itertools import pairwise, product
from typing import Literal

import numpy as np

from segserve.imaging.preprocess.geometry_ops import GeometryOp
from segserve.imaging.resampler import Resampler1D
from segserve.imaging.scores import LazyResize, RawOutput, ScoreRegion, Upsample
from segserve.predictors.semantic.tiling import Augmentation, AxisWindows
from segserve.system.cache import cached

Inverse = Literal["stepwise", "nearest", "single"]
"""How an output reaches the result's size: each op undone bilinearly or by nearest, or, where there
is one window and no padding, by a single bilinear resize."""
Position = tuple[AxisWindows, int]  # One window of an axis, by where it starts.


class _Side:
    """One axis of the result, cut into spans where the first augmentation's windows end."""

    def __init__(
        self, axes: tuple[AxisWindows, ...], ops: tuple[GeometryOp, ...], side: int, way: Inverse
    ) -> None:
        nearest = way == "nearest"
        self._nearest = nearest
        self._single_resize = way == "single"
        # The result is the mean over the augmentations, so one axis divides by their number.
        self._part = 1 / len(axes) if side else 1
        self._undo: dict[AxisWindows, Resampler1D] = {}
        for windows in axes:
            undo = windows.to_canvas()
            for op in reversed(ops):
                undo = op.undo(side, nearest).after(undo)
            self._undo[windows] = undo
        extents = {
            (axis, start): self._extent(axis, start) for axis in self._undo for start in axis.starts
        }
        cuts = {end for start in axes[0].starts for end in extents[axes[0], start]}
        self.spans = [slice(*pair) for pair in pairwise(sorted(cuts))]
        begins, ends = np.array([(span.start, span.stop) for span in self.spans]).T
        self.covered = {
            window: np.flatnonzero((begins < stop) & (ends > start)).tolist()
            for window, (start, stop) in extents.items()
        }
        self.position = {window: start for window, (start, _) in extents.items()}
        self.depth = Counter(
            (axis, span) for (axis, _), spans in self.covered.items() for span in spans
        )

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
            upright = windows.flipped(inner)
            whole = Resampler1D.linear(len(inner), self.spans[0].stop).after(upright)
            return {0: Resampler1D(whole.first, whole.weights * np.float32(self._part), cells)}
        covered = windows.fed - windows.trim
        if covered != len(inner):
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
            expected = sum(xs.depth[x, column] * ys.depth[y, row] for x, y in augmentations)
            if len(terms) + 1 == expected:
                del waiting[row, column]
                yield ScoreRegion((*terms, term), ys.spans[row].start, xs.spans[column].start)
            else:
                part = term.trimmed()
                terms.append(LazyResize(part.cells.copy(), part.rows, part.columns))

    for across, down in runs:
        yield from run(across, down)
