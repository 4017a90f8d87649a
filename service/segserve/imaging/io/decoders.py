"""Calling Pillow and OpenCV on a file that may be damaged, within bounds of time and memory."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import cv2
import numpy as np
from PIL import GifImagePlugin, Image, JpegImagePlugin

from segserve.errors import DamagedImage, OverLimit, SegserveError, UnsupportedImage
from segserve.geometry import Size
from segserve.imaging.arrays import Array
from segserve.imaging.geo.extra import INSTALL
from segserve.imaging.io.formats import plugin
from segserve.work import Work

MOST_READS = 300_000
"""No parser here reads more parts of one header than this."""
_FLIPS = {2: 1, 3: -1, 4: 0, 6: 1, 7: -1, 8: 0}  # The code of cv2.flip for each EXIF orientation.


def damaged(name: str, cause: object) -> DamagedImage:
    return DamagedImage(f"the {name} file is damaged or cut short ({cause}); send the whole file")


def needs_gdal(cause: str) -> UnsupportedImage:
    return UnsupportedImage(f"the image has {cause}; as a TIFF, the geo extra reads it: {INSTALL}")


@contextmanager
def decoding(name: str) -> Iterator[None]:
    """Report whatever a library raises about a file's bytes as damage to the file."""
    try:
        yield
    except (SegserveError, MemoryError):
        raise
    except Image.DecompressionBombError as error:
        raise OverLimit("image_too_large", f"{error} Send a smaller image.") from None
    except Exception as error:  # Pillow's plugins raise a dozen types.
        raise damaged(name, error.__cause__ or error) from None


class MeteredFile(io.BytesIO):
    """A file for Pillow's header parsers, which would search any amount of junk a byte at a time."""

    def __init__(self, data: bytes, name: str, context: Work) -> None:
        super().__init__(data)
        self._format, self._context = name, context
        self._reads = 0

    def read(self, size: int | None = -1) -> bytes:
        data = super().read(size)
        self._reads += 1
        if self._reads > MOST_READS:
            raise damaged(self._format, f"no picture starts in its first {self.tell()} bytes")
        # Pillow keeps up to three copies of what it reads, and an object for each read.
        self._context.reserve(3 * len(data) + 64)
        return data


class _FirstGifFrame(GifImagePlugin.GifImageFile):
    """Pillow would allocate a canvas for the second frame while it reads the header."""

    disposal_method: Any = property(lambda _: 0, lambda *_: None)


class _LazyJpeg(JpegImagePlugin.JpegImageFile):
    """Pillow would parse the EXIF as it opens the file, before its cost has been checked."""

    def getexif(self) -> Image.Exif:
        return Image.Exif()


_OPENERS: dict[str, Any] = {"GIF": _FirstGifFrame, "JPEG": _LazyJpeg}


def open_image(file: io.BytesIO, name: str) -> Image.Image:
    # Image.open would call a cut file "not an image", and apply Pillow's pixel limit for ours.
    with decoding(name):
        image: Image.Image = _OPENERS.get(name, plugin(name)[0])(file, "")
    return image


def with_opencv(data: bytes, name: str, stored: Size, flags: int) -> Array:
    try:
        pixels = cv2.imdecode(np.frombuffer(data, np.uint8), flags)
    except cv2.error as error:
        raise damaged(name, error.err) from None
    if pixels is None or pixels.shape[:2] != stored.shape:
        raise damaged(name, "its pixels cannot be decoded")
    return pixels


def with_pillow(data: bytes, name: str, mode: str) -> Array:
    with decoding(name):
        image = open_image(io.BytesIO(data), name)
        if image.mode.startswith("I;16"):  # convert() would clip 16-bit samples.
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        if image.mode.endswith("a"):  # Its colours are premultiplied.
            image = image.convert(image.mode.upper())
        image = image.convert(mode)  # Rebinding frees the decoder and its copies of the pixels.
        return np.array(image)


def upright(pixels: Array, orientation: int) -> Array:
    """Undo an EXIF orientation. The result is (height, width, bands)."""
    if orientation > 4:
        pixels = cv2.transpose(pixels)
    if orientation in _FLIPS:
        pixels = cv2.flip(pixels, _FLIPS[orientation], pixels)
    return pixels.reshape(*pixels.shape[:2], -1)


def upright_size(stored: Size, orientation: int) -> Size:
    return Size(stored.height, stored.width) if orientation > 4 else stored
