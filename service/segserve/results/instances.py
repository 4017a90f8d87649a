"""A result of instances, whose masks are cropped and packed so that memory follows their sizes."""

import colorsys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np

from segserve.geometry import Size, Window
from segserve.imaging.arrays import Array
from segserve.imaging.classes import Color
from segserve.imaging.io.reader import Photo
from segserve.results import semantic
from segserve.results.semantic import Block, SemanticResult
from segserve.results.spec import InstanceSpec

Box = tuple[float, float, float, float]
"""x, y, width and height."""
NUMBER_DTYPE = np.dtype(np.uint16)


@dataclass(frozen=True)
class Mask:
    """A binary mask, as one bit for each pixel within its bounds."""

    bounds: Window
    bits: Array
    pixels: int

    @staticmethod
    def of(crop: Array, left: int = 0, top: int = 0) -> "Mask":
        """`crop` holds 0 and 1, and has its top left corner at this place in the image."""
        crop = np.ascontiguousarray(crop).view(np.uint8)
        pixels = cv2.countNonZero(crop) if crop.size else 0
        if not pixels:
            return Mask(Window(0, 0, 0, 0), np.zeros((0, 0), np.uint8), 0)
        bounds = Window(*cv2.boundingRect(crop))
        return Mask(bounds.moved(left, top), np.packbits(crop[bounds.slices], axis=1), pixels)

    def crop(self) -> Array:
        return np.unpackbits(self.bits, axis=1, count=self.bounds.width)

    def whole(self, size: Size) -> Array:
        mask = np.zeros(size.shape, np.uint8)
        mask[self.bounds.slices] = self.crop()
        return mask

    def within(self, valid: Array) -> "Mask":
        return Mask.of(self.crop() & valid[self.bounds.slices], *self.bounds[:2])


@dataclass(frozen=True)
class Instance:
    """One object. Its coordinates are the result's own."""

    class_id: int
    score: float
    mask: Mask
    box: Box | None = None
    """The detector's box, where it gives one."""
    prompt: int | None = None
    """For a prompted model, the index of the box that it answers."""


@dataclass(frozen=True)
class Instances:
    """The objects that a model found."""

    spec: InstanceSpec
    items: Sequence[Instance]
    valid: Array | None = None
    """Where the image has data, unless that is everywhere."""
    photo: Photo | None = None
    """At the result's size, for the outputs that show it."""

    def numbers(self) -> Array:
        """0 for no instance, and else 1 more than the index of the best one there."""
        numbers = range(1, len(self.items) + 1)
        return self._painted(numbers, NUMBER_DTYPE, 0, np.iinfo(NUMBER_DTYPE).max)

    def as_semantic(self) -> SemanticResult:
        """Each pixel with the class of the best instance there."""
        spec = self.spec.as_semantic()
        ids = [instance.class_id for instance in self.items]
        labels = self._painted(ids, spec.id_dtype, self.spec.background_id, spec.nodata_id)
        block = Block(Window.whole(spec.size), {semantic.labels(spec): labels}, self.valid)
        return SemanticResult(spec, [block], self.photo)

    def _painted(
        self, values: Sequence[int], dtype: np.dtype[Any], rest: int, nodata: int
    ) -> Array:
        """Each instance's value, with the better score on top."""
        image = np.full(self.spec.size.shape, rest, dtype)
        best_first = np.argsort([-instance.score for instance in self.items], kind="stable")
        for index in best_first[::-1]:
            mask = self.items[index].mask
            np.copyto(image[mask.bounds.slices], values[index], "unsafe", mask.crop().view(bool))
        if self.valid is not None:
            np.copyto(image, nodata, "unsafe", ~self.valid)
        return image


def colors(count: int) -> list[Color]:
    """Hues a golden angle apart, so that instances that are near in the list look different."""
    shares = (colorsys.hsv_to_rgb(index * 0.381966 % 1, 0.8, 1) for index in range(count))
    return [(round(255 * r), round(255 * g), round(255 * b)) for r, g, b in shares]
