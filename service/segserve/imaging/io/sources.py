"""An image to segment: its size and its cost first, and its pixels when there is room for them."""

from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import cv2
import numpy as np

from segserve.context import RequestContext
from segserve.errors import UnsupportedImage
from segserve.geometry import Size
from segserve.imaging.arrays import Array
from segserve.imaging.io.decode import decode, decoding_bytes
from segserve.imaging.io.header import Header, read_header

Image = bytes | Path | Array
"""A file's bytes, its path, or upright pixels."""


class Source(Protocol):
    """What the pipeline needs of an image."""

    @property
    def size(self) -> Size: ...

    @property
    def stored_bytes(self) -> int:
        """The memory that the source holds by itself."""

    @property
    def decoding_bytes(self) -> int:
        """The most memory that `read` holds at once."""

    def read(self, grey: bool, least: Size | None = None) -> Array:
        """The upright pixels, as (height, width, 3) in RGB or as (height, width, 1).

        Given `least`, they may be shrunk towards that size, where that saves time.
        """


def open_source(image: Image, context: RequestContext) -> Source:
    if isinstance(image, np.ndarray):
        return _Pixels(image)
    if isinstance(image, Path):
        context.reserve(image.stat().st_size)
        image = image.read_bytes()
    return _File(image, read_header(image, context))


@dataclass(frozen=True)
class _File:
    data: bytes
    header: Header

    @property
    def size(self) -> Size:
        return self.header.size

    @property
    def stored_bytes(self) -> int:
        return len(self.data)

    @property
    def decoding_bytes(self) -> int:
        return decoding_bytes(self.header, len(self.data))

    def read(self, grey: bool, least: Size | None = None) -> Array:
        return decode(self.data, self.header, grey, least)


@dataclass(frozen=True)
class _Pixels:
    array: Array
    stored_bytes = 0  # The array is the caller's.

    def __post_init__(self) -> None:
        array = self.array
        shaped = array.size and array.ndim >= 2 and array.shape[2:] in ((), (1,), (3,), (4,))
        if array.dtype != np.uint8 or not shaped:
            raise UnsupportedImage(
                f"the array is {array.dtype} {array.shape}; pass uint8 RGB as (height, width, 3)"
            )

    @property
    def size(self) -> Size:
        return Size(*self.array.shape[1::-1])

    @property
    def decoding_bytes(self) -> int:
        return 4 * self.size.pixels

    def read(self, grey: bool, least: Size | None = None) -> Array:
        if self.array.shape[2:] in ((), (1,)):
            rgb = cv2.cvtColor(self.array, cv2.COLOR_GRAY2RGB)
        else:
            rgb = np.ascontiguousarray(self.array[..., :3])
        return cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY)[..., None] if grey else rgb
