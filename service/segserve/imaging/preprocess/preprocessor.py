"""A model's transforms as a whole, fitted to its graph.

Normalize is affine and every resize is a weighted mean, so the two commute. Geometry is
therefore done in pixel units, and Normalize once at the end, on the host or in the graph.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import cv2
import numpy as np

from segserve.errors import ModelError
from segserve.geometry import Size
from segserve.imaging.arrays import Array, row_bands
from segserve.imaging.preprocess.geometry_ops import GeometryOp, Pad, Stretch, size_after
from segserve.imaging.preprocess.transforms import (
    DecodeRaster,
    DivideByMax,
    LoadImages,
    MinMaxScale,
    Normalize,
    Standardize,
    Transform,
)
from segserve.imaging.resampler import Alignment


@dataclass(frozen=True, eq=False)
class Affine:
    """value = pixel * scale + offset, for each channel."""

    scale: Array
    offset: Array

    @staticmethod
    def of(steps: tuple[Transform, ...], channels: int) -> "Affine":
        scale, offset = np.ones(channels), np.zeros(channels)
        for step in steps:
            # A grey model's config often keeps the three equal values of a colour one.
            allowed = {1, 3} if channels == 1 else {1, channels}
            wrong = step.value_counts - allowed
            if wrong:
                raise ModelError(
                    f"{type(step).__name__} has {min(wrong)} values, but the graph takes {channels} "
                    "channels; give one value, or one for each channel"
                )
            if isinstance(step, Normalize):
                mean, std = np.array(step.mean[:channels]), np.array(step.std[:channels])
                divisor = step.divisor or 255
                scale, offset = scale / divisor / std, (offset / divisor - mean) / std
        return Affine(scale, offset)

    def __call__(self, planes: Array) -> Array:
        """(channels, height, width), as a new array of float32."""
        values = planes.astype(np.float32, order="C")
        # Frameworks divide by 255, and its rounded inverse would change the last bit.
        with np.errstate(divide="ignore"):
            values /= (1 / self.scale).astype(np.float32)[:, None, None]
        values += self.offset.astype(np.float32)[:, None, None]
        return values

    def to_pixels(self, values: tuple[float, ...]) -> tuple[float, ...]:
        return tuple(((np.array(values[: len(self.scale)]) - self.offset) / self.scale).tolist())


@dataclass(frozen=True)
class Preprocessor:
    """A model's transforms, with the channels and the fixed sides of its graph."""

    steps: tuple[Transform, ...]
    channels: int = 3
    bgr: bool = False
    fixed: tuple[int | None, int | None] = (None, None)
    """The width and the height that the graph insists on."""
    alignment: Alignment = "half_pixel"

    @cached_property
    def normalize(self) -> Affine:
        return Affine.of(self.steps, self.channels)

    @cached_property
    def standardizes(self) -> bool:
        return any(isinstance(step, Standardize) for step in self.steps)

    @cached_property
    def decoding(self) -> DecodeRaster:
        return next((s for s in self.steps if isinstance(s, DecodeRaster)), DecodeRaster())

    @cached_property
    def whole_image_step(self) -> str | None:
        """The name of a transform that needs statistics of the whole image, if there is one."""
        found = (s for s in self.steps if isinstance(s, Standardize | DivideByMax | MinMaxScale))
        return next((type(step).__name__ for step in found), None)

    @cached_property
    def resizes(self) -> bool:
        return any(isinstance(m, Stretch) for step in self.steps for m in step.plan(Size(64, 64)))

    @cached_property
    def usual_size(self) -> Size | None:
        """The network's input size, where no image changes it."""
        sizes = {self.network_size(size) for size in (Size(3, 2), Size(700, 9000), Size(9000, 700))}
        return sizes.pop() if len(sizes) == 1 else None

    def network_size(self, source: Size) -> Size:
        return size_after(source, self.ops(source))

    def ops(self, size: Size, floats: bool = False) -> tuple[GeometryOp, ...]:
        """Everything that happens to an image of this size on its way to the network.

        An image that comes as `floats` is never rounded to bytes, whatever the transforms say.
        """
        ops: list[GeometryOp] = []
        on_bytes = False
        for index, step in enumerate(self.steps):
            if isinstance(step, LoadImages | Normalize):
                on_bytes = isinstance(step, LoadImages)
            for planned in step.plan(size):
                fitted = self._fit(planned, index) if isinstance(planned, Pad) else [planned]
                for op in fitted:
                    ops.append(replace(op, on_bytes=True) if on_bytes else op)
                    size = op.after
        ops.append(Stretch(size, size.fitted(self.fixed), on_bytes=on_bytes))
        needed = (
            replace(op, on_bytes=False) if floats else op for op in ops if op.before != op.after
        )
        return tuple(
            replace(op, alignment=self.alignment) if isinstance(op, Stretch) else op
            for op in needed
        )

    def _fit(self, pad: Pad, index: int) -> list[GeometryOp]:
        pad = replace(pad, fill=Affine.of(self.steps[:index], self.channels).to_pixels(pad.fill))
        if pad.before.fits(pad.after):
            return [pad]
        if not any(self.fixed):
            return []
        shrunk = pad.before.scaled(min(a / b for a, b in zip(pad.after, pad.before, strict=True)))
        return [Stretch(pad.before, shrunk), replace(pad, before=shrunk)]

    def apply(self, image: Array, ops: tuple[GeometryOp, ...]) -> Array:
        """An image to (channels, height, width) in the model's order, in pixel units. Colour is RGB."""
        swap = slice(None, None, -1 if self.bgr else 1)
        for op in ops:
            in_rgb = replace(op, fill=op.fill[swap]) if isinstance(op, Pad) else op
            image = in_rgb.apply(image)
        return image.transpose(2, 0, 1)[swap]

    def adjustment(self, planes: Array) -> Affine | None:
        """What this image's own statistics do to the result of `apply`, before Normalize."""
        if not self.whole_image_step:
            return None
        if self.whole_image_step == MinMaxScale.__name__:
            least = float(planes.min())
            factor = 255 / max(1e-8, float(planes.max()) - least)
            return Affine(np.full(len(planes), factor), np.array([-least * factor]))
        if not self.standardizes:
            return Affine(np.full(len(planes), 255 / max(1.0, float(planes.max()))), np.zeros(1))
        bands = row_bands(planes[0])
        moments = [[cv2.meanStdDev(plane[rows]) for plane in planes] for rows in bands]
        table: Array = np.reshape(moments, (-1, len(planes), 2))
        means, deviations = table[..., 0].T, table[..., 1].T
        weights = [len(planes[0, rows]) for rows in row_bands(planes[0])]
        mean = np.average(means, 1, weights)
        variance = np.average(deviations**2 + (means - mean[:, None]) ** 2, 1, weights)
        # A flat channel becomes 0.
        scale = 1 / np.where(variance > 1e-12, np.sqrt(variance), np.inf)
        return Affine(scale, -mean * scale)
