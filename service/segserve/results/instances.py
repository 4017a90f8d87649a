"""Instances, whose masks are cropped and packed so that memory follows their sizes."""

import colorsys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np

from segserve.geometry import Size, Window
from segserve.imaging.arrays import Array
from segserve.imaging.classes import Color

Box = tuple[float, float, float, float]
"""x, y, width and height."""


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
        if not (crop.size and (pixels := cv2.countNonZero(crop))):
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


def painted(
    instances: Sequence[Instance],
    values: Sequence[int],
    size: Size,
    dtype: np.dtype[Any],
    rest: int,
) -> Array:
    """Each instance's value, with the better score on top."""
    result = np.full(size.shape, rest, dtype)
    for index in np.argsort([-instance.score for instance in instances], kind="stable")[::-1]:
        mask = instances[index].mask
        np.copyto(result[mask.bounds.slices], values[index], "unsafe", mask.crop().view(bool))
    return result


def colors(count: int) -> list[Color]:
    """Hues a golden angle apart, so that instances that are near in the list look different."""
    shares = (colorsys.hsv_to_rgb(index * 0.381966 % 1, 0.8, 1) for index in range(count))
    return [(round(255 * r), round(255 * g), round(255 * b)) for r, g, b in shares]
