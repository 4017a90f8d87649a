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
_ROWS, _COLUMNS = 32, 64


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
    if columns.taps > 1 and len(columns) > columns.cells:
        return _widened(cells, columns)
    total: Array = cells.take(columns.first, axis=2) * columns.weights[:, 0]
    for tap in range(1, columns.taps):
        total += cells.take(columns.first + tap, axis=2) * columns.weights[:, tap]
    return total


def _widened(cells: Array, columns: Resampler1D) -> Array:
    """Where many pixels read the same few cells, matrices are several times as fast as lookups."""
    lines = np.ascontiguousarray(cells, np.float32).reshape(-1, columns.cells)
    total = np.empty((len(lines), len(columns)), np.float32)
    for band, reach, matrix in _matrices(columns, _COLUMNS):
        np.matmul(lines[:, reach], matrix.T, out=total[:, band])
    return total.reshape(*cells.shape[:2], -1)


def _down(cells: Array, rows: Resampler1D) -> Array:
    if rows.as_slice:
        return cells[:, rows.as_slice]
    if rows.taps == 1:
        picked: Array = cells[:, rows.first] * rows.weights
        return picked
    total = np.empty((len(cells), len(rows), cells.shape[2]), np.float32)
    for band, reach, matrix in _matrices(rows, _ROWS):
        np.matmul(matrix, cells[:, reach], out=total[:, band])
    return total


def _matrices(table: Resampler1D, step: int) -> Iterator[tuple[slice, slice, Array]]:
    """Each band of `step` pixels, the cells that it reads, and the matrix from those to the pixels."""
    starts = np.arange(0, len(table), step)
    lows = np.minimum.reduceat(table.first, starts)
    highs = np.maximum.reduceat(table.first, starts) + table.taps
    matrices = np.zeros((len(table), (highs - lows).max()), np.float32)
    places = table.indices - lows.repeat(step)[: len(table), None]
    np.put_along_axis(matrices, places, table.weights, axis=1)
    for start, low, high in zip(starts.tolist(), lows.tolist(), highs.tolist(), strict=True):
        band = slice(start, start + step)
        yield band, slice(low, high), matrices[band, : high - low]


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
