"""Where a photo lies in the network's input, and how masks and boxes get back to it."""

from dataclasses import dataclass

import numpy as np

from segserve.geometry import Size, Window
from segserve.imaging.arrays import Array
from segserve.imaging.preprocess.geometry_ops import GeometryOp, Pad, size_after
from segserve.imaging.resampler import Resampler1D
from segserve.imaging.scores import LazyResize, ScoreRegion
from segserve.predictors import decision
from segserve.results.instances import Box, Mask

Tables = tuple[Resampler1D, Resampler1D]
"""The resize of the width, and then that of the height."""


@dataclass(frozen=True)
class Frame:
    """A photo's size, and what its transforms did to it."""

    size: Size
    ops: tuple[GeometryOp, ...]

    @property
    def fed(self) -> Size:
        return size_after(self.size, self.ops)

    def to_input(self, points: Array) -> Array:
        """Moves points from the photo to the network's input. Their last axis is x and y."""
        start, end = self.corners
        moved: Array = start + points * (end - start) / self.size
        return moved

    def to_photo(self, points: Array) -> Array:
        start, end = self.corners
        moved: Array = (points - start) * self.size / (end - start)
        return moved

    @property
    def corners(self) -> Array:
        """The photo's top left and bottom right corners in the input."""
        corners = np.array([(0, 0), self.size], float)
        for op in self.ops:
            corners = np.array(
                [[op.carry(value, side) for side, value in enumerate(row)] for row in corners]
            )
        return corners

    def tables(self, cells: Size, nearest: bool = False) -> Tables:
        """The resizes from a grid over the input to the photo, with any padding cropped off."""
        resize = Resampler1D.nearest if nearest else Resampler1D.linear

        def table(side: int) -> Resampler1D:
            if not any(isinstance(op, Pad) for op in self.ops):
                return resize(cells[side], self.size[side])
            whole = resize(cells[side], self.fed[side])
            for op in reversed(self.ops):
                whole = op.undo(side, nearest).after(whole)
            return whole

        return table(0), table(1)


def positive(logits: Array, tables: Tables, within: Window | None = None) -> Mask:
    """Where a plane is above 0 once it is resized. Only the part that can be is computed."""
    area = within or Window(0, 0, len(tables[0]), len(tables[1]))
    above = logits > 0
    columns = _reached(np.flatnonzero(above.any(axis=0)), tables[0], area.left, area.right)
    rows = _reached(np.flatnonzero(above.any(axis=1)), tables[1], area.top, area.bottom)
    if columns is None or rows is None:
        return Mask.of(np.zeros((0, 0), np.uint8))
    region = ScoreRegion((LazyResize(logits[None], tables[1][rows], tables[0][columns]),))
    return Mask.of(decision.above(region, 0), columns.start, rows.start)


def _reached(cells: Array, table: Resampler1D, start: int, stop: int) -> slice | None:
    """The pixels from `start` to `stop` that a resize computes from any of these sorted cells."""
    if not cells.size:
        return None
    start = max(start, int(np.searchsorted(table.first, cells[0] - table.taps + 1)))
    stop = min(stop, int(np.searchsorted(table.first, cells[-1], "right")))
    return slice(start, stop) if start < stop else None


def box_of(corners: Array) -> Box:
    left, top, right, bottom = corners.ravel().tolist()
    return left, top, right - left, bottom - top


def size_of(planes: Array) -> Size:
    return Size(planes.shape[-1], planes.shape[-2])
