"""Scores at full size, held as the network's small output and resized a piece at a time."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from segserve.geometry import Size, Window
from segserve.imaging.arrays import Array
from segserve.imaging.resampler import Alignment, Resampler1D

PIECE = 1 << 19  # This many values are computed at once, so that they stay in the CPU's cache.
PIECE_BYTES = 12 * PIECE * np.dtype(np.float32).itemsize
"""What the work on one piece holds: at most a dozen arrays of its size."""
_ROWS = 32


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
        _, height, width = self.values.shape
        sides = zip(self.upsample, (width, height), strict=True)
        return Size(*(step.pixels if step else side for step, side in sides))


@dataclass(frozen=True)
class LazyResize:
    """An array of cells (channels, height, width), and the resampling still to be done on it."""

    cells: Array
    rows: Resampler1D
    columns: Resampler1D

    @property
    def size(self) -> Size:
        return Size(len(self.columns), len(self.rows))

    def trimmed(self) -> "LazyResize":
        """The same resize, without the cells that no pixel reads."""
        cells = self.cells[:, self.rows.reach, self.columns.reach]
        return LazyResize(cells, self.rows.trimmed(), self.columns.trimmed())

    def values(self) -> Array:
        """Every pixel of every channel. A plain crop is a view."""
        own = self.trimmed()
        return _down(_across(own.cells, own.columns), own.rows)


def _across(cells: Array, columns: Resampler1D) -> Array:
    if columns.as_slice:
        return cells[:, :, columns.as_slice]
    total: Array = cells.take(columns.first, axis=2) * columns.weights[:, 0]
    for tap in range(1, columns.taps):
        total += cells.take(columns.first + tap, axis=2) * columns.weights[:, tap]
    return total


def _down(cells: Array, rows: Resampler1D) -> Array:
    if rows.as_slice:
        return cells[:, rows.as_slice]
    if rows.taps == 1:
        picked: Array = cells[:, rows.first] * rows.weights
        return picked
    total = np.empty((len(cells), len(rows), cells.shape[2]), np.float32)
    # Each band of rows is one small matrix, over the cells from its `low` to its `high`.
    tops = np.arange(0, len(rows), _ROWS)
    lows = np.minimum.reduceat(rows.first, tops)
    highs = np.maximum.reduceat(rows.first, tops) + rows.taps
    matrices = np.zeros((len(rows), (highs - lows).max()), np.float32)
    places = rows.indices - lows.repeat(_ROWS)[: len(rows), None]
    np.put_along_axis(matrices, places, rows.weights, axis=1)
    for top, low, high in zip(tops.tolist(), lows.tolist(), highs.tolist(), strict=True):
        band = slice(top, top + _ROWS)
        np.matmul(matrices[band, : high - low], cells[:, low:high], out=total[:, band])
    return total


@dataclass(frozen=True)
class ScoreRegion:
    """A rectangle of the result's scores: a sum with a term for each network run that covers it."""

    terms: tuple[LazyResize, ...]
    top: int = 0
    left: int = 0

    @property
    def size(self) -> Size:
        return self.terms[0].size

    @property
    def window(self) -> Window:
        return Window(self.left, self.top, *self.size)

    def crop(self, window: Window) -> "ScoreRegion":
        rows, columns = window.within(self.window)
        terms = (LazyResize(b.cells, b.rows[rows], b.columns[columns]) for b in self.terms)
        return ScoreRegion(tuple(terms), window.top, window.left)

    def values(self) -> Array:
        total = self.terms[0].values()
        for term in self.terms[1:]:
            total = total + term.values()
        return total

    def channel(self, index: int) -> "ScoreRegion":
        terms = (LazyResize(b.cells[index : index + 1], b.rows, b.columns) for b in self.terms)
        return ScoreRegion(tuple(terms), self.top, self.left)

    def split(self, most: Size) -> Iterator[tuple[tuple[slice, slice], "ScoreRegion"]]:
        """Rectangles no larger than `most`, each with its place inside this one."""
        for top in range(0, self.size.height, most.height):
            rows = slice(top, min(top + most.height, self.size.height))
            for left in range(0, self.size.width, most.width):
                columns = slice(left, min(left + most.width, self.size.width))
                yield (
                    (rows, columns),
                    self.crop(Window.of(rows, columns).moved(self.left, self.top)),
                )

    def pieces(self) -> Iterator[tuple[tuple[slice, slice], "ScoreRegion"]]:
        """Rectangles whose `values` are cheap to hold."""
        channels = len(self.terms[0].cells)
        width = min(self.size.width, max(16, PIECE // (channels * _ROWS)))
        return self.split(Size(width, max(_ROWS, PIECE // (channels * width))))
