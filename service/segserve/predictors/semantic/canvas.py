"""The pixels from which the network's inputs are cut: all in memory, or read as they are needed."""

import math
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from cachetools import LRUCache

from segserve.context import RequestContext
from segserve.geometry import Window
from segserve.imaging.arrays import Array
from segserve.imaging.io.reader import ImageReader
from segserve.imaging.preprocess.preprocessor import Affine
from segserve.imaging.resampler import Resampler1D
from segserve.imaging.scores import LazyResize
from segserve.predictors.semantic.plan import SemanticPlan
from segserve.predictors.semantic.strips import Strips


class Canvas(Protocol):
    """An image after its transforms, in pixel units."""

    @property
    def adjustment(self) -> Affine | None: ...

    def read(self, window: Window) -> Array | None:
        """(channels, height, width), or None if the window holds only nodata."""


@dataclass(frozen=True)
class WholeCanvas:
    """A canvas in memory."""

    planes: Array
    adjustment: Affine | None
    """What the whole image's statistics do to each window."""
    valid: Array | None
    """Where the image has data. This has the size that it had before its transforms."""

    def read(self, window: Window) -> Array | None:
        if self.valid is not None:
            rows, columns = map(_covered, window.slices, self.planes.shape[1:], self.valid.shape)
            if not self.valid[rows, columns].any():
                return None
        return self.planes[(..., *window.slices)]


def _covered(part: slice, side: int, source: int) -> slice:
    """The span of the source image whose results depend on this part of the canvas."""
    margin = 0 if side == source else 1
    factor = source / side
    return slice(
        max(0, int((part.start - margin) * factor)), math.ceil((part.stop + margin) * factor)
    )


class StripCanvas:
    """Some columns of a raster's canvas. It keeps the rows that the next windows will need.

    A TIFF is often stored in rows of its whole width, so reading each window would decode it many times.
    """

    adjustment = None  # A model that needs the whole image's statistics is never read by window.

    def __init__(
        self,
        reader: ImageReader,
        plan: SemanticPlan,
        columns: slice,
        strips: Strips,
        context: RequestContext,
    ) -> None:
        self._reader = reader
        self._plan = plan
        self._columns = columns
        self._context = context
        self._across = Resampler1D.box(plan.window.width, plan.canvas.width)[columns]
        self._down = Resampler1D.box(plan.window.height, plan.canvas.height)
        self._step = strips.chunk_rows
        self._chunks = LRUCache[int, WholeCanvas](strips.chunks_kept)

    def read(self, window: Window) -> Array | None:
        step = self._step
        parts = []
        for index in range(window.top // step, (window.bottom - 1) // step + 1):
            if index not in self._chunks:
                self._chunks[index] = self._chunk(slice(index * step, (index + 1) * step))
            chunk = self._chunks[index]
            _, height, width = chunk.planes.shape
            place = Window(self._columns.start, index * step, width, height)
            inside = window.overlap(place)
            assert inside
            parts.append((chunk, inside.moved(-place.left, -place.top)))
        if all(chunk.read(part) is None for chunk, part in parts):
            return None
        return np.concatenate([chunk.planes[(..., *part.slices)] for chunk, part in parts], axis=1)

    def _chunk(self, rows: slice) -> WholeCanvas:
        plan = self._plan
        down, across = self._down[rows], self._across
        with self._context.timed("decode"):
            window = Window.of(down.reach, across.reach).moved(*plan.window[:2])
            if plan.spec.has_nodata:
                pixels, valid = self._reader.read_with_mask(window)
            else:
                pixels, valid = self._reader.read(window), None
        planes = plan.model.input.preprocessor.apply(pixels, ())
        resampled = LazyResize(planes, down.trimmed(), across.trimmed()).values()
        return WholeCanvas(resampled, None, valid)
