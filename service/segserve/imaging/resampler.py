"""Crops, flips and resizes along one axis, as tables that compose exactly.

Two bilinear resizes in a row are not one bilinear resize, but they are one table: each pixel
is a weighted sum of a few neighbouring cells, which are the samples of the source.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np

from segserve.imaging.arrays import Array
from segserve.system.cache import cached

Alignment = Literal["half_pixel", "align_corners", "asymmetric"]


@dataclass(frozen=True, eq=False)
class Resampler1D:
    """Pixel i is the sum over t of weights[i, t] * cell[first[i] + t]."""

    first: Array
    weights: Array
    cells: int

    @staticmethod
    def pick(indices: Array, cells: int) -> "Resampler1D":
        return Resampler1D(indices, np.ones((len(indices), 1), np.float32), cells)

    @staticmethod
    def identity(cells: int) -> "Resampler1D":
        return Resampler1D.pick(np.arange(cells), cells)

    @staticmethod
    def nearest(cells: int, pixels: int) -> "Resampler1D":
        # This is Paddle's rule, float32 included; neither of OpenCV's two rules matches it.
        position = np.float32(cells / pixels) * np.arange(pixels, dtype=np.float32)
        return Resampler1D.pick(np.minimum(position.astype(np.intp), cells - 1), cells)

    @staticmethod
    @cached(lambda table: table.nbytes)
    def linear(
        cells: int, pixels: int, alignment: Alignment = "half_pixel", scale: float | None = None
    ) -> "Resampler1D":
        """`scale` is for a resize given by its factor, which need not equal pixels / cells."""
        step = 1 / scale if scale else cells / pixels
        index = np.arange(pixels)
        if alignment == "half_pixel":
            position: Array = (index + 0.5) * step - 0.5
        elif alignment == "align_corners":
            position = index * (cells - 1) / max(1, pixels - 1)
        else:
            position = index * step
        # OpenCV, Paddle and onnxruntime all hold positions in float32.
        rounded = np.clip(position.astype(np.float32), 0, cells - 1)
        low = rounded.astype(np.intp)
        part = rounded - low
        return _table(np.stack([low, low + 1], 1), np.stack([1 - part, part], 1), cells)

    @staticmethod
    def box(cells: int, pixels: int) -> "Resampler1D":
        """Each pixel is the mean of the cells that it covers. An enlargement is linear."""
        if pixels >= cells:
            return Resampler1D.linear(cells, pixels)
        edges = np.arange(pixels + 1)[:, None] * cells / pixels
        indices = edges[:-1].astype(np.intp) + np.arange(math.ceil(cells / pixels) + 1)
        covered = np.minimum(indices + 1, edges[1:]) - np.maximum(indices, edges[:-1])
        return _table(indices, np.maximum(covered, 0) * pixels / cells, cells)

    def __len__(self) -> int:
        return len(self.first)

    def __getitem__(self, part: slice) -> "Resampler1D":
        if part.indices(len(self)) == (0, len(self), 1):
            return self
        return Resampler1D(self.first[part], self.weights[part], self.cells)

    @property
    def nbytes(self) -> int:
        return self.first.nbytes + self.weights.nbytes

    @property
    def taps(self) -> int:
        return int(self.weights.shape[1])

    @property
    def indices(self) -> Array:
        return self.first[:, None] + np.arange(self.taps)

    @cached_property
    def as_slice(self) -> slice | None:
        """The same thing as a slice, where the table is only a crop."""
        if self.taps == 1 and (self.weights == 1).all() and (np.diff(self.first) == 1).all():
            return slice(int(self.first[0]), int(self.first[-1]) + 1)
        return None

    @cached_property
    def is_plain_enlargement(self) -> bool:
        """Whether it is one bilinear enlargement of all the cells, as cv2.resize makes it."""
        if self.taps != 2 or len(self) <= self.cells:
            return False
        plain = Resampler1D.linear(self.cells, len(self))
        return np.array_equal(self.first, plain.first) and np.array_equal(
            self.weights, plain.weights
        )

    @cached_property
    def reach(self) -> slice:
        """The cells that are read."""
        return slice(int(self.first.min()), int(self.first.max()) + self.taps)

    def trimmed(self) -> "Resampler1D":
        """The same table, over the cells in `reach` alone."""
        start, stop = self.reach.start, self.reach.stop
        if stop - start == self.cells:
            return self
        return Resampler1D(self.first - start, self.weights, stop - start)

    def after(self, inner: "Resampler1D") -> "Resampler1D":
        """The one table that does `inner`, then this."""
        middle = self.indices
        indices = inner.first[middle][:, :, None] + np.arange(inner.taps)
        weights = self.weights[:, :, None].astype(np.float64) * inner.weights[middle]
        return _table(indices.reshape(len(self), -1), weights.reshape(len(self), -1), inner.cells)


def _table(indices: Array, weights: Array, cells: int) -> Resampler1D:
    """Sum (cell, weight) pairs into the narrowest window that holds every pixel's cells."""
    used = weights != 0
    low = np.where(used, indices, cells).min(axis=1)
    taps = max(1, int((np.where(used, indices, 0).max(axis=1) - low).max()) + 1)
    first = np.minimum(np.where(used.any(axis=1), low, indices[:, 0]), cells - taps)
    slots = (np.arange(len(first)) * taps - first)[:, None] + indices
    summed = np.bincount(slots[used], weights[used], minlength=len(first) * taps)
    return Resampler1D(first, summed.reshape(-1, taps).astype(np.float32), cells)
