"""The two things that transforms do to geometry, each with its own inverse."""

import platform
from dataclasses import dataclass

import cv2
import numpy as np
from PIL import Image

from segserve.geometry import Size
from segserve.imaging.arrays import Array
from segserve.imaging.preprocess import spline
from segserve.imaging.resampler import Alignment, Resampler1D
from segserve.imaging.scores import PIECE, LazyResize
from segserve.system.cache import cached

_MOST_GATHERED = 1 << 17  # For a larger result, the table of places costs more than it saves.
_IS_ARM = platform.machine().lower() in ("aarch64", "arm64")
_PLAIN_CHANNELS = 5  # OpenCV has no special kernel for an image with this many.
# Pillow widens its filter as it shrinks, which no mode of OpenCV's does. These are its numbers.
PILLOW_FILTERS = {
    "PILLOW_NEAREST": 0,
    "PILLOW_LANCZOS": 1,
    "PILLOW_BILINEAR": 2,
    "PILLOW_BICUBIC": 3,
    "PILLOW_BOX": 4,
    "PILLOW_HAMMING": 5,
}


@dataclass(frozen=True)
class Stretch:
    """A resize of the whole image."""

    before: Size
    after: Size
    filter: str = "LINEAR"
    """One of OpenCV's without its INTER_, one of `PILLOW_FILTERS`, `Resampler1D`'s BOX, or SPLINE."""
    on_bytes: bool = False
    alignment: Alignment = "half_pixel"
    """How scores are resized back."""

    @property
    def _in_bands(self) -> bool:
        return self.filter == "LINEAR" and self.after.height < self.before.height

    @property
    def _avoids_arm_kernel(self) -> bool:
        """On ARM, OpenCV rounds many bytes differently from x86, where most models are trained.

        That can change 1% of a mask. A bilinear halving is a plain mean, and the same on both.
        """
        is_halving = self.before == (2 * self.after.width, 2 * self.after.height)
        differs = self.filter == "CUBIC" or (self.filter == "LINEAR" and not is_halving)
        return _IS_ARM and self.on_bytes and differs

    @property
    def _reads_few_pixels(self) -> bool:
        # cv2.remap takes its places as 16-bit numbers.
        small = (
            self.after.pixels <= _MOST_GATHERED and max(*self.before, 4 * self.after.width) < 32767
        )
        return small and self.before.width >= 3 * self.after.width

    @property
    def floats_held(self) -> int:
        """How many floats `apply` holds at once, for each channel."""
        if self._in_bands and self._reads_few_pixels:
            return 8 * self.after.pixels
        first_pass = self.before.height * self.after.width
        if self.filter == "BOX":
            return self.after.pixels + 2 * first_pass
        if self.filter == "SPLINE":
            return 4 * self.after.pixels + 2 * self.before.pixels + 3 * first_pass
        if self.filter in PILLOW_FILTERS:  # Pillow holds a copy, and the result of its first pass.
            values_per_float = 4 if self.on_bytes else 1
            return self.after.pixels + (self.before.pixels + first_pass) // values_per_float
        if self._avoids_arm_kernel:  # Even a single channel is padded to five bytes for each pixel.
            return self.after.pixels + 5 * (self.before.pixels + self.after.pixels) // 4
        whole = not (self.on_bytes or self._in_bands)
        return self.after.pixels + (self.before.pixels if whole else 0)

    def apply(self, image: Array) -> Array:
        channels = image.shape[2]
        if self.filter == "BOX":
            across, down = map(Resampler1D.box, self.before, self.after)
            return LazyResize(image.transpose(2, 0, 1), down, across).values().transpose(1, 2, 0)
        if self.filter == "SPLINE":
            return spline.resize(image, self.after, self.on_bytes)
        most = 4  # Not all of OpenCV's filters take more channels.
        if self.filter in PILLOW_FILTERS:  # Pillow resizes RGB bytes, or a single channel.
            most = 3 if self.on_bytes and channels == 3 else 1
        if channels > most:
            parts = (image[..., start : start + most] for start in range(0, channels, most))
            return np.concatenate(list(map(self.apply, parts)), axis=2)
        if self.filter in PILLOW_FILTERS:
            pixels = image.astype(np.uint8 if self.on_bytes else np.float32, copy=False)
            picture = Image.fromarray(pixels if channels > 1 else pixels[..., 0])
            picture = picture.resize(self.after, PILLOW_FILTERS[self.filter])
            return np.asarray(picture).reshape(*self.after.shape, -1)
        if self._in_bands and not self.on_bytes:
            return self._gather(image) if self._reads_few_pixels else self._shrink(image)
        if self._avoids_arm_kernel:
            return self._resize_as_on_x86(image.astype(np.uint8, copy=False))
        image = image.astype(np.uint8 if self.on_bytes else np.float32, copy=False)
        resized = cv2.resize(image, self.after, interpolation=getattr(cv2, f"INTER_{self.filter}"))
        return resized.reshape(*self.after.shape, -1)

    def _resize_as_on_x86(self, image: Array) -> Array:
        channels = image.shape[2]
        if self.filter == "CUBIC":  # There, Intel's library computes this in floats.
            values = cv2.resize(image.astype(np.float32), self.after, interpolation=cv2.INTER_CUBIC)
            np.rint(values.clip(0, 255, out=values), out=values)
            return values.astype(np.uint8).reshape(*self.after.shape, channels)
        padded = np.zeros((*image.shape[:2], _PLAIN_CHANNELS), np.uint8)
        padded[..., :channels] = image
        return np.ascontiguousarray(cv2.resize(padded, self.after)[..., :channels])

    def _gather(self, image: Array) -> Array:
        """cv2.resize on float32, casting only the pixels that it would read."""
        places, across, down = _corners(self.before, self.after, image.shape[2])
        corners = cv2.remap(image, places, None, cv2.INTER_NEAREST)
        values = corners.reshape(*down.shape, *across.shape).astype(np.float32, copy=False)
        result: Array = down[:, None] @ np.einsum("habw,bw->haw", values, across)
        return result.reshape(*self.after.shape, -1)

    def _shrink(self, image: Array) -> Array:
        """cv2.resize on float32, casting only the rows that it would read, a few at a time."""
        rows = Resampler1D.linear(self.before.height, self.after.height)
        channels = image.shape[2]
        result = np.empty((self.after.height, self.after.width * channels), np.float32)
        step = max(1, PIECE // (2 * rows.taps * self.before.width * channels))
        indices = rows.indices
        for top in range(0, len(rows), step):
            band = slice(top, top + step)
            picked = image.take(indices[band].ravel(), axis=0).astype(np.float32, copy=False)
            narrow = cv2.resize(picked, (self.after.width, len(picked)))
            pairs = narrow.reshape(-1, rows.taps, result.shape[1])
            np.matmul(rows.weights[band, None], pairs, out=result[band, None])
        return result.reshape(*self.after.shape, channels)

    def undo(self, side: int, nearest: bool) -> Resampler1D:
        if nearest:
            return Resampler1D.nearest(self.after[side], self.before[side])
        return Resampler1D.linear(self.after[side], self.before[side], self.alignment)

    def carry(self, position: float, side: int) -> float:
        return position * self.after[side] / self.before[side]


@cached(lambda arrays: sum(array.nbytes for array in arrays))
def _corners(before: Size, after: Size, channels: int) -> tuple[Array, Array, Array]:
    """The places that a bilinear resize reads, and their weights along a row and along a column."""
    columns, rows = (Resampler1D.linear(*sides) for sides in zip(before, after, strict=True))
    places = np.empty((after.height, rows.taps, columns.taps, after.width, 2), np.int16)
    places[..., 0], places[..., 1] = columns.indices.T, rows.indices[..., None, None]
    across = np.repeat(columns.weights.T, channels, axis=1)
    return places.reshape(after.height, -1, 2), across, rows.weights


@dataclass(frozen=True)
class Pad:
    """Places the image on a larger canvas of one colour."""

    before: Size
    after: Size
    fill: tuple[float, ...] = (0,)
    offset: tuple[int, int] = (0, 0)  # left, top
    on_bytes: bool = False

    @property
    def floats_held(self) -> int:
        return self.after.pixels

    def apply(self, image: Array) -> Array:
        fill = np.clip(np.rint(self.fill), 0, 255) if self.on_bytes else np.array(self.fill)
        shape = (*self.after.shape, image.shape[2])
        padded = np.empty(shape, np.uint8 if self.on_bytes else np.float32)
        padded[0] = fill
        padded[1:] = padded[0]
        left, top = self.offset
        padded[top : top + self.before.height, left : left + self.before.width] = image
        return padded

    def undo(self, side: int, nearest: bool) -> Resampler1D:
        return Resampler1D.pick(np.arange(self.before[side]) + self.offset[side], self.after[side])

    def carry(self, position: float, side: int) -> float:
        return position + self.offset[side]


GeometryOp = Stretch | Pad
"""Images are (height, width, channels). `side` indexes a Size: 0 is the width."""


def size_after(source: Size, ops: tuple[GeometryOp, ...]) -> Size:
    return ops[-1].after if ops else source


def padding_only(source: Size, ops: tuple[GeometryOp, ...]) -> Pad:
    """Where the image lies in the network's input: undoing this alone gives `size=model`."""
    after = size_after(source, ops)
    starts, lengths = [], []
    for side in (0, 1):
        start, stop = 0.0, float(source[side])
        for op in ops:
            start, stop = op.carry(start, side), op.carry(stop, side)
        starts.append(min(round(start), after[side] - 1))
        lengths.append(max(1, round(stop) - starts[-1]))
    return Pad(Size(*lengths), after, offset=(starts[0], starts[1]))
