"""Segment everything: which of a grid's candidates are kept, as in SAM's automatic mask generator.

That generator resizes every candidate to the photo's size, and measures it there. Here the same
measures come from the decoder's small plane, and only the masks that are kept are ever resized.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import cv2
import numpy as np

from segserve.context import RequestContext
from segserve.geometry import Size
from segserve.imaging.arrays import Array
from segserve.imaging.resampler import Resampler1D
from segserve.options import Options
from segserve.predictors.instances.frame import Frame, Tables, positive, size_of
from segserve.predictors.prompted.prompts import OBJECT
from segserve.results.instances import OBJECT_BYTES, Instance

_MIN_SCORE = 0.88
_MIN_STABILITY = 0.95
_IOU = 0.7
_STABILITY_OFFSET = 1
_PIXELS_AT_ONCE = 1 << 20


def cell_centres(count: int, size: Size) -> Array:
    """The x and y of each cell of a grid over a photo, row by row."""
    shares = (np.arange(count) + 0.5) / count
    centres: Array = np.stack(np.meshgrid(shares, shares), axis=-1).reshape(-1, 2) * size
    return centres


def cells_with_data(count: int, size: Size, valid: Array | None) -> list[int]:
    """A click on nodata finds the blank area, whose rim on the data would pass for an object."""
    if valid is None:
        return list(range(count * count))
    x, y = cell_centres(count, size).astype(int).T
    cells: list[int] = np.flatnonzero(valid[y, x]).tolist()
    return cells


class _Runs:
    """A resize's pixels along one axis, in runs that are computed from the same cells."""

    def __init__(self, table: Resampler1D) -> None:
        first, self.starts, self.lengths = np.unique(
            table.first, return_index=True, return_counts=True
        )
        self.first = first
        self.cells = first[:, None] + np.arange(table.taps)
        # Short runs are filled up with weights of 0. Those pixels are never above 0.
        self.weights = np.zeros((len(first), self.lengths.max(), table.taps), np.float32)
        self.weights[np.arange(self.lengths.max()) < self.lengths[:, None]] = table.weights


class Planes:
    """Measures what a plane of logits would be at the photo's size, without resizing it.

    A block of pixels is computed from the same few cells. If those are all on one side of a level,
    so is the block. So only the blocks along a mask's border need their pixels computed.
    """

    def __init__(self, tables: Tables) -> None:
        self.tables = tables
        self._across = _Runs(tables[0])
        self._down = _Runs(tables[1])

    def count_above(self, logits: Array, level: float) -> int:
        shifted = logits - np.float32(level)
        full, mixed = self._blocks(shifted)
        count = int(self._down.lengths @ full @ self._across.lengths)
        for _, _, above in self._pixels(shifted, mixed):
            count += int(np.count_nonzero(above))
        return count

    def corners(self, logits: Array) -> tuple[int, int, int, int] | None:
        """The first column and row above 0, and the last ones. None if there are none."""
        across, down = self._across, self._down
        full, mixed = self._blocks(logits)
        xs = [np.flatnonzero(np.repeat(full.any(axis=0), across.lengths))]
        ys = [np.flatnonzero(np.repeat(full.any(axis=1), down.lengths))]
        for rows, columns, above in self._pixels(logits, mixed):
            blocks, offsets = np.nonzero(above.any(axis=1))
            xs.append(across.starts[columns[blocks]] + offsets)
            blocks, offsets = np.nonzero(above.any(axis=2))
            ys.append(down.starts[rows[blocks]] + offsets)
        x, y = np.concatenate(xs), np.concatenate(ys)
        if not len(x):
            return None
        return x.min(), y.min(), x.max(), y.max()

    def is_stable(self, logits: Array, least: float) -> bool:
        """Stability is the share of the mask at a lower threshold that stays at a higher one."""
        inner = self.count_above(logits, _STABILITY_OFFSET)
        return inner > least * self.count_above(logits, -_STABILITY_OFFSET)

    def packed(self, logits: Array) -> tuple[Array, Array]:
        """All that decides the mask: a bit for each cell's sign, and the values along the border."""
        signs = (logits > 0).view(np.uint8)
        return np.packbits(signs, axis=1), logits[self._border(signs)]

    def unpacked(self, bits: Array, values: Array) -> Array:
        signs = np.unpackbits(bits, axis=1, count=self.tables[0].cells)
        logits = np.where(signs, np.float32(1), np.float32(-1))
        logits[self._border(signs)] = values
        return logits

    def _border(self, signs: Array) -> Array:
        across, down = self.tables
        reach = np.ones((2 * down.taps - 1, 2 * across.taps - 1), np.uint8)
        return cv2.morphologyEx(signs, cv2.MORPH_GRADIENT, reach).view(bool)

    def _blocks(self, logits: Array) -> tuple[Array, Array]:
        """Which blocks have all their cells above 0, and which have only some."""
        across, down = self.tables
        signs = (logits > 0).view(np.uint8)
        taps = np.ones((down.taps, across.taps), np.uint8)
        every = cv2.erode(signs, taps, anchor=(0, 0))[self._down.first][:, self._across.first]
        some = cv2.dilate(signs, taps, anchor=(0, 0))[self._down.first][:, self._across.first]
        return every.view(bool), some > every

    def _pixels(self, logits: Array, chosen: Array) -> Iterator[tuple[Array, Array, Array]]:
        """The rows and the columns of these blocks, and which of their pixels are above 0."""
        across, down = self._across, self._down
        all_rows, all_columns = np.nonzero(chosen)
        step = max(1, _PIXELS_AT_ONCE // (across.weights[0].size * down.weights[0].size))
        for start in range(0, len(all_rows), step):
            rows, columns = all_rows[start : start + step], all_columns[start : start + step]
            cells = logits[down.cells[rows, :, None], across.cells[columns, None, :]]
            values = down.weights[rows] @ cells @ across.weights[columns].transpose(0, 2, 1)
            yield rows, columns, values > 0


@dataclass(frozen=True)
class _Candidate:
    prompt: int
    score: float
    corners: tuple[int, int, int, int]
    packed: tuple[Array, Array]


def everything(
    answers: Iterable[tuple[int, tuple[Array, Array]]],
    frame: Frame,
    options: Options,
    context: RequestContext,
) -> Iterator[Instance]:
    """The instances, best first. `answers` has each cell, with its candidates' scores and logits."""
    min_score = _MIN_SCORE if options.min_score is None else options.min_score
    min_stability = _MIN_STABILITY if options.min_stability is None else options.min_stability
    planes = None
    candidates = []
    for prompt, (scores, masks) in answers:
        planes = planes or Planes(frame.tables(size_of(masks)))
        for score, logits in zip(scores.tolist(), masks, strict=True):
            if min_score and score <= min_score:
                continue
            if min_stability and not planes.is_stable(logits, min_stability):
                continue
            corners = planes.corners(logits)
            if corners:
                bits, values = planes.packed(logits)
                context.reserve(bits.nbytes + values.nbytes + OBJECT_BYTES)
                candidates.append(_Candidate(prompt, score, corners, (bits, values)))
    if not planes:
        return
    for kept in _suppress(candidates, _IOU if options.iou is None else options.iou):
        mask = positive(planes.unpacked(*kept.packed), planes.tables)
        yield Instance(OBJECT, kept.score, mask, prompt=kept.prompt)
        context.yield_slot()


def _suppress(candidates: list[_Candidate], most_iou: float) -> Iterator[_Candidate]:
    """Non-maximum suppression. As in SAM, a box ends at its last pixel, and not after it."""
    candidates = sorted(candidates, key=lambda candidate: -candidate.score)
    corners = np.reshape([candidate.corners for candidate in candidates], (-1, 4))
    areas = (corners[:, 2:] - corners[:, :2]).prod(axis=1)
    dropped = np.zeros(len(candidates), bool)
    for index, candidate in enumerate(candidates):
        if dropped[index]:
            continue
        yield candidate
        low = np.maximum(corners[:, :2], corners[index, :2])
        high = np.minimum(corners[:, 2:], corners[index, 2:])
        shared = np.maximum(high - low, 0).prod(axis=1)
        dropped |= shared > most_iou * (areas + areas[index] - shared)
