"""Exact labels at full size, with scores computed only near class borders.

Pixels that read the same window of cells form a block. Where one class wins every cell of the
window it wins the whole block, which is then a lookup. In a mixed block, a class that another
beats in every cell cannot win; the few that remain are blended. One of those may win no cell at
all: [5, 0, 4] and [0, 5, 4] blend to class 2.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import cv2
import numpy as np

from segserve.imaging.arrays import Array, argmax, id_type
from segserve.imaging.resampler import Resampler1D
from segserve.imaging.scores import PIECE, LazyResize
from segserve.system.cache import cached

_LONGEST_RUN = 64
_CROWD = 24
_MANY_CLASSES = 32  # With fewer, finding the classes that can win costs more than it saves.


def worthwhile(blend: LazyResize) -> bool:
    """Whether the blocks are large enough to save time. Blocks of a pixel or two are not."""
    return blend.size.pixels >= 4 * int(blend.trimmed().cells[0].size)


def winners(blend: LazyResize) -> Array:
    """The argmax of `blend.values()`."""
    blend = blend.trimmed()
    count = len(blend.cells)
    ids = _possible_winners(blend) if count >= _MANY_CLASSES else np.arange(count)
    if len(ids) < count:
        blend = replace(blend, cells=blend.cells[ids])
    blocks = _Blocks(blend, argmax(blend.cells))
    for batch in blocks.mixed():
        blocks.paint(batch, _contest(batch))
    if len(ids) == count:
        return blocks.labels
    table = np.resize(ids, max(256, len(ids))).astype(id_type(count))
    return cv2.LUT(blocks.labels, table) if len(ids) <= 256 else table[blocks.labels]


def _possible_winners(blend: LazyResize) -> Array:
    """The classes that could win any pixel, which are usually few.

    A class can win only near a cell where it scores at least as much as some nearby cell's winner.
    """
    cells = blend.cells
    leads = cells == cells.max(axis=0)
    present = np.flatnonzero(leads.any(axis=(1, 2)))
    if 2 * len(present) > len(cells):
        return np.arange(len(cells))
    reach = np.ones((2 * blend.rows.taps - 1, 2 * blend.columns.taps - 1), np.uint8)
    least = np.full(cells.shape[1:], np.inf, np.float32)
    for index in present:
        nearby = cv2.dilate(leads[index].view(np.uint8), reach).view(bool)
        np.minimum(least, cells[index], out=least, where=nearby)
    return np.flatnonzero((cells >= least).any(axis=(1, 2)))


def positive(blend: LazyResize, or_zero: bool) -> Array:
    """1 where the only channel of `blend.values()` is positive, else 0."""
    blend = blend.trimmed()
    test = np.greater_equal if or_zero else np.greater
    blocks = _Blocks(blend, test(blend.cells[0], 0).view(np.uint8))
    for batch in blocks.mixed():
        blocks.paint(batch, test(batch.blend(batch.cells[0].T), 0).view(np.uint8))
    return blocks.labels


@dataclass(frozen=True)
class _AxisRuns:
    """An axis cut into runs of pixels that read the same cells.

    Short runs repeat their last pixel, so that all have one length and blend as one batch.
    """

    first: Array
    pixels: Array  # (runs, length)
    weights: Array  # (runs, length, taps)


@cached(lambda runs: 2 * (runs.pixels.nbytes + runs.weights.nbytes))  # The key is as large again.
def _runs(axis: Resampler1D) -> _AxisRuns:
    starts = np.flatnonzero(np.diff(axis.first, prepend=-1))
    lengths = np.diff(starts, append=len(axis))
    # The runs at the two ends are longer than the rest: cut them rather than pad all.
    length = min(_LONGEST_RUN, int(lengths[1:-1].max() if len(starts) > 2 else lengths.max()))
    starts = np.flatnonzero((np.arange(len(axis)) - np.repeat(starts, lengths)) % length == 0)
    last = np.append(starts[1:], len(axis)) - 1
    pixels = np.minimum(starts[:, None] + np.arange(length), last[:, None])
    return _AxisRuns(axis.first[starts], pixels, axis.weights[pixels])


@dataclass(frozen=True)
class _Batch:
    """Some mixed blocks."""

    row: Array
    column: Array
    cells: Array  # (channels, cells of the window, blocks)
    rivals: tuple[Array, Array]  # Each of these two classes wins a cell of the window.
    down: Array  # (blocks, height, taps)
    across: Array  # (blocks, taps, width)

    def blend(self, windows: Array, which: Array | slice = slice(None)) -> Array:
        """(blocks, cells of the window) to (blocks, height, width)."""
        down, across = self.down[which], self.across[which]
        grid = np.ascontiguousarray(windows).reshape(-1, down.shape[2], across.shape[1])
        scores: Array = down @ (grid @ across)
        return scores


class _Blocks:
    """Labels that start as a lookup of each block's first cell; mixed blocks are then repainted."""

    def __init__(self, blend: LazyResize, cell_labels: Array) -> None:
        self._blend, self._cell_labels = blend, np.ascontiguousarray(cell_labels)
        self._rows, self._columns = _runs(blend.rows), _runs(blend.columns)
        self.labels = cell_labels.take(blend.columns.first, axis=1).take(blend.rows.first, axis=0)

    def mixed(self) -> Iterator[_Batch]:
        blend, rows, columns = self._blend, self._rows, self._columns
        window = np.ones((blend.rows.taps, blend.columns.taps), np.uint8)
        low = cv2.erode(self._cell_labels, window, anchor=(0, 0))
        high = cv2.dilate(self._cell_labels, window, anchor=(0, 0))
        differ = (low != high).take(rows.first, axis=0).take(columns.first, axis=1)
        found = np.flatnonzero(differ)

        channels, _, width = blend.cells.shape
        cells = blend.cells.reshape(channels, -1)
        offsets = (np.arange(window.shape[0])[:, None] * width + np.arange(window.shape[1])).ravel()
        area = rows.pixels.shape[1] * columns.pixels.shape[1]
        step = max(1, PIECE // max(2 * area, channels * window.size))
        for start in range(0, len(found), step):
            row, column = np.divmod(found[start : start + step], differ.shape[1])
            corner = rows.first[row] * width + columns.first[column]
            yield _Batch(
                row,
                column,
                cells.take(offsets[:, None] + corner, axis=1),
                (low.take(corner), high.take(corner)),
                rows.weights[row],
                np.ascontiguousarray(columns.weights[column].transpose(0, 2, 1)),
            )

    def paint(self, batch: _Batch, labels: Array) -> None:
        """Each row of a block is copied as one item, which is several times faster than its pixels."""
        columns, whole = self._columns.pixels[batch.column], self.labels
        starts = self._rows.pixels[batch.row] * whole.shape[1] + columns[:, :1]
        widths = columns[:, -1] - columns[:, 0] + 1
        for width in np.flatnonzero(np.bincount(widths)).tolist():
            item, own = np.dtype((np.void, width * whole.itemsize)), widths == width
            strips: Array = np.ndarray(whole.size - width + 1, item, whole, strides=whole.itemsize)
            strips[starts[own].ravel()] = (
                np.ascontiguousarray(labels[own, :, :width]).view(item).ravel()
            )


def _contest(batch: _Batch) -> Array:
    """The winner of each pixel. Round n takes the nth contender of every block that has one."""
    blocks = np.arange(len(batch.row))
    contends = np.ones((len(batch.cells), len(blocks)), bool)
    for rival in batch.rivals:
        # A class that a rival beats in every cell of the window cannot win a pixel.
        contends &= ~(batch.cells < batch.cells[rival, :, blocks].T.copy()).all(axis=1)
    counts = contends.sum(axis=0)
    contenders = np.nonzero(contends.T)[1].astype(batch.rivals[0].dtype)
    starts = np.cumsum(counts) - counts
    # A block with many contenders is computed by itself, since each would cost a round of the loop.
    crowded = np.flatnonzero(counts > _CROWD)
    counts[crowded] = 1
    order = np.argsort(-counts, kind="stable")
    ids = contenders[starts[order]]
    best = batch.blend(batch.cells[ids, :, order], order)
    labels = np.repeat(ids, best[0].size).reshape(best.shape)
    for rank in range(1, counts.max()):
        still = order[: np.count_nonzero(counts > rank)]
        ids = contenders[starts[still] + rank]
        scores = batch.blend(batch.cells[ids, :, still], still)
        lead, leader = best[: len(still)], labels[: len(still)]
        # Contenders come in rising order, so the later winner is the larger id.
        np.maximum(leader, (scores > lead) * ids[:, None, None], out=leader)
        np.maximum(lead, scores, out=lead)
    labels = labels[np.argsort(order)]
    for block in crowded.tolist():
        labels[block] = _alone(batch, block, np.flatnonzero(contends[:, block]))
    return labels


def _alone(batch: _Batch, block: int, ids: Array) -> Array:
    """The winner of each pixel of one block, among these classes."""
    down, across, windows = batch.down[block], batch.across[block], batch.cells[ids, :, block]
    grid = windows.T.reshape(down.shape[1], len(across), -1)
    rows = (across.T @ grid).reshape(len(grid), -1)
    step = max(1, PIECE // rows.shape[1])
    pieces = (down[start : start + step] @ rows for start in range(0, len(down), step))
    found = [piece.reshape(len(piece), -1, len(ids)).argmax(axis=2) for piece in pieces]
    labels: Array = ids[np.concatenate(found)]
    return labels
