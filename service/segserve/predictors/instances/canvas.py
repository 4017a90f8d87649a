"""An image at the model's resolution: its pixels on the way there, and its masks on the way back."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from segserve.geometry import Size, Window
from segserve.imaging.arrays import Array
from segserve.imaging.resampler import Resampler1D
from segserve.imaging.scores import LazyResize, ScoreRegion
from segserve.predictors import decision
from segserve.results.instances import Instance, Mask
from segserve.work import Work

PIECE = Size(1024, 1024)
"""A mask is resized, and cut to the data, in pieces of this size."""


@dataclass(frozen=True)
class Pixels:
    """The image, in memory or on disk. Windows are in the result's coordinates."""

    read: Callable[[Window], tuple[Array, Array | None]]
    """Gives (height, width, channels), and `valid`."""
    valid: Callable[[Window], Array | None]
    """Gives where the image has data, or None for everywhere."""

    @staticmethod
    def in_memory(pixels: Array, valid: Array | None) -> "Pixels":
        def valid_in(window: Window) -> Array | None:
            return None if valid is None else valid[window.slices]

        return Pixels(lambda window: (pixels[window.slices], valid_in(window)), valid_in)


class Canvas:
    """The image, resampled to `size`. It is read `band_rows` of its own rows at a time."""

    def __init__(self, image: Pixels, source: Size, size: Size, band_rows: int) -> None:
        self._image = image
        self._source = source
        self._size = size
        self._step = max(1, band_rows * size.height // source.height)
        self._across, self._down = map(Resampler1D.box, source, size)
        self._back_across, self._back_down = map(Resampler1D.box, size, source)

    def read(self, window: Window, work: Work) -> tuple[Array, Array, Array]:
        """The pixels, where they come from some data, and where they come from some nodata."""
        pixels: Array | None = None
        data, nodata = np.ones(window.size.shape, bool), np.zeros(window.size.shape, bool)
        across = self._across[window.slices[1]]
        for band in window.split(Size(window.width, self._step)):
            work.check_cancelled()
            down = self._down[band.slices[0]]
            read, valid = self._image.read(Window.of(down.reach, across.reach))
            tables = down.trimmed(), across.trimmed()
            planes = LazyResize(read.transpose(2, 0, 1), *tables).values()
            if pixels is None:
                dtype = read.dtype if self._size == self._source else np.float32
                pixels = np.empty((*window.size.shape, len(planes)), dtype)
            place = band.within(window)
            pixels[place] = planes.transpose(1, 2, 0)
            if valid is not None:
                data[place] = LazyResize(valid[None], *tables).values()[0] > 0
                nodata[place] = LazyResize(~valid[None], *tables).values()[0] > 0
        assert pixels is not None
        return pixels, data, nodata

    def to_source(self, instance: Instance, near_nodata: bool, work: Work) -> Instance:
        """The instance on the image's own grid, with no nodata in its mask."""
        if self._size == self._source:
            return instance
        across, down = (own / seen for own, seen in zip(self._source, self._size, strict=True))
        around = instance.mask.bounds.grown(1)
        rows = slice(int(around.top * down), math.ceil(around.bottom * down))
        columns = slice(int(around.left * across), math.ceil(around.right * across))
        bounds = Window.of(rows, columns).overlap(Window.whole(self._source))
        assert bounds
        pieces = []
        with work.reserving(bounds.size.pixels // 4):
            for piece in bounds.split(PIECE):
                work.check_cancelled()
                pieces.append(self._resized(instance.mask, piece, near_nodata))
            mask = Mask.union(pieces)
        if not instance.box:
            return replace(instance, mask=mask)
        left, top, width, height = instance.box
        box = left * across, top * down, width * across, height * down
        return replace(instance, mask=mask, box=box)

    def _resized(self, mask: Mask, piece: Window, near_nodata: bool) -> Mask:
        rows, columns = piece.slices
        down, across = self._back_down[rows], self._back_across[columns]
        cells = mask.over(Window.of(down.reach, across.reach))
        if not cells.any():
            return Mask.of(cells[:0])
        resized = LazyResize(cells[None].astype(np.float32), down.trimmed(), across.trimmed())
        inside = decision.above(ScoreRegion((resized,)), 0.5)
        valid = self._image.valid(piece) if near_nodata else None
        return Mask.of(inside if valid is None else inside & valid, piece.left, piece.top)
