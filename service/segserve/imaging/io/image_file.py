"""What all formats but TIFF share: Pillow reads the header, and the pixels are decoded whole.

A format is a subclass of `ImageFile`, a name in `formats.FORMATS` and a row in `opening.py`.
"""

import re
from typing import Any, ClassVar

import cv2
import numpy as np
from PIL import ExifTags, Image

from segserve.geometry import Size, Window
from segserve.imaging.arrays import Array
from segserve.imaging.io import print_size
from segserve.imaging.io.bands import Bands
from segserve.imaging.io.decoders import (
    MeteredFile,
    needs_gdal,
    open_image,
    upright,
    upright_size,
    with_opencv,
    with_pillow,
)
from segserve.imaging.io.meaning import Meaning
from segserve.imaging.io.source import Source
from segserve.imaging.io.tiff_directories import reserve_directory
from segserve.work import Work

_EXIF_TAGS = [
    ExifTags.Base[name] for name in ("Orientation", "XResolution", "YResolution", "ResolutionUnit")
]


class ImageFile(Source):
    """A file whose header has been read. Its picture is what PaddleSeg's cv2.imread gives."""

    format: ClassVar[str]
    """Pillow's name for the format."""
    by_opencv: ClassVar[bool] = False
    """Whether OpenCV decodes the picture. Otherwise Pillow does."""
    decoder_pixel_bytes = 26
    """The most that the decoder holds for each pixel. The default suits those of Pillow."""
    decoder_extra_bytes = 0
    """What the decoder holds for tiles, frames and tables, which the image's size does not tell."""
    file_copies = 2
    """How many copies of the file are made while it is decoded."""
    spans: tuple[slice, ...] = ()
    """The parts of the file to decode, where others must be left out."""

    def __init__(self, data: bytes, context: Work) -> None:
        """Read the header. This reserves the memory that it takes, and can be cancelled."""
        self.data = data
        self.stored_bytes = len(data)
        self._read_header(context)
        self.size = upright_size(self.stored, self.orientation)

    def _read_header(self, context: Work) -> None:
        """A format extends this with its guards, and with what Pillow does not tell."""
        self._read_with_pillow(MeteredFile(self.data, self.format, context), context)

    def _read_with_pillow(self, file: MeteredFile, context: Work) -> Image.Image:
        image = open_image(file, self.format)
        self.mode = image.mode
        self.stored = Size(*image.size)
        self.profile = image.info.get("icc_profile")

        grey = image.mode.startswith(("1", "L", "I"))
        alpha = image.mode.endswith(("A", "a")) or "transparency" in image.info
        self.meaning = Meaning(Bands.of_picture(grey, alpha))

        exif = _exif(image, context)
        orientation = exif.get(ExifTags.Base.Orientation, 1)
        self.orientation = int(orientation) if orientation in range(1, 9) else 1
        turned = self.orientation > 4
        self.dpi = print_size.checked(self._stated_dpi(image), turned)
        if not self.dpi:
            self.dpi = print_size.from_tags(exif, turned)
        return image

    def _stated_dpi(self, image: Image.Image) -> Any:
        return image.info.get("dpi")

    def decoding_bytes(self, samples: bool) -> int:
        pixel_bytes = self.decoder_pixel_bytes
        if samples:
            pixel_bytes += 16  # These are two copies of four bands of 16 bits.
        copies = self.file_copies * len(self.data)
        return pixel_bytes * self.stored.pixels + self.decoder_extra_bytes + copies

    def picture(self, grey: bool, least: Size | None = None) -> Array:
        return upright(self._decode(self._decodable(), grey, least), self.orientation)

    def _decode(self, data: bytes, grey: bool, least: Size | None) -> Array:
        """The picture as it is stored, before it is turned upright."""
        if self.by_opencv:
            flags = cv2.IMREAD_GRAYSCALE if grey else cv2.IMREAD_COLOR
            flags |= cv2.IMREAD_IGNORE_ORIENTATION
            pixels = with_opencv(data, self.format, self.stored, flags)
            return pixels if grey else cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB, pixels)
        pixels = with_pillow(data, self.format, "RGB")
        return cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY) if grey else pixels

    def stored_samples(self, indexes: tuple[int, ...], window: Window) -> Array:
        if self.meaning.stored.white == 255:
            return self._byte_samples(indexes)[window.slices]
        return self._deep_samples(indexes)[window.slices]

    def _byte_samples(self, indexes: tuple[int, ...]) -> Array:
        bands = self.meaning.stored
        if indexes == (bands.alpha,):
            return self._alpha()
        parts = [self.picture(grey=len(bands.colors) == 1)]
        if bands.alpha in indexes:
            parts.append(self._alpha())
        return np.concatenate(parts, axis=2)[..., list(indexes)]

    def _alpha(self) -> Array:
        rgba = with_pillow(self._decodable(), self.format, "RGBA")
        return upright(rgba[..., 3].copy(), self.orientation)

    def _deep_samples(self, indexes: tuple[int, ...]) -> Array:
        bands = self.meaning.stored
        whole = with_opencv(self._decodable(), self.format, self.stored, cv2.IMREAD_UNCHANGED)
        whole = upright(whole, self.orientation)
        if whole.shape[2] < bands.count or whole.dtype != bands.dtype:
            raise needs_gdal("a rare layout of samples")
        # OpenCV gives the colours as BGR, and alpha last.
        order = (0, -1) if len(bands.colors) == 1 else (2, 1, 0, -1)
        return whole[..., [order[index] for index in indexes]]

    def _decodable(self) -> bytes:
        if not self.spans:
            return self.data
        return b"".join(memoryview(self.data)[span] for span in self.spans)


def _exif(image: Image.Image, context: Work) -> dict[int, Any]:
    try:
        # ImageMagick writes a PNG's EXIF as text: three lines of heading, then hexadecimal.
        profile = image.info.get("Raw profile type exif", "").split("\n", 3)[-1]
        exif = image.info.get("exif") or bytes.fromhex(profile)
        if exif:
            reserve_directory(re.sub(rb"^(Exif\0\0)+", b"", exif), context)
        # The PNG plugin's own getexif decodes the whole image.
        tags = Image.Image.getexif(image)
        return {tag: tags[tag] for tag in _EXIF_TAGS if tag in tags}
    except Exception:  # Broken metadata does not spoil the pixels.
        context.check_cancelled()
        return {}
