"""What an image file says of itself, read before any pixel is decoded."""

import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pi_heif
from PIL import ExifTags, GifImagePlugin, Image, JpegImagePlugin

from segserve.context import RequestContext
from segserve.errors import NotAnImage, OverLimit, SegserveError, UnsupportedImage
from segserve.geometry import Size
from segserve.imaging.io import png_chunks, tiff_tags
from segserve.imaging.io.metered import MeteredFile, damaged
from segserve.system.limits import MB

FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "HEIF", "TIFF", "BMP", "GIF")
_MOST_SEGMENTS = 250  # Each scan visits every pixel, however short it is. Encoders write about 20.
_WEBP_CANVASES = 32 * MB  # libwebp allocates two as it opens a file; larger ones stay untouched.

_SEGMENT = re.compile(rb"\xff[\xc0-\xcf\xd9-\xfe]")  # The other markers have no length.

Image.init()
pi_heif.register_heif_opener(thumbnails=False, depth_images=False, aux_images=False)


@dataclass(frozen=True)
class Header:
    """An image file's format, size and orientation, and what decides the cost of decoding it."""

    format: str
    mode: str
    stored: Size
    orientation: int
    compression: str | None
    multipass: bool = False
    """Whether the decoder keeps more than one copy: for a JPEG's scans, or a PNG's animation."""
    block_pixels: int = 0
    """The pixels in a TIFF's tile, which may be far larger than its image."""
    spans: tuple[slice, ...] = ()
    """The parts of the file to decode, where others must be left out."""

    @property
    def size(self) -> Size:
        """The size once the image is turned upright."""
        return Size(*self.stored.shape) if self.orientation > 4 else self.stored


class _FirstGifFrame(GifImagePlugin.GifImageFile):
    """Pillow would allocate a canvas for the second frame while it reads the header."""

    disposal_method: Any = property(lambda _: 0, lambda *_: None)


class _LazyJpeg(JpegImagePlugin.JpegImageFile):
    """Pillow would parse the EXIF as it opens the file, before its cost has been checked."""

    def getexif(self) -> Image.Exif:
        return Image.Exif()


_OPENERS: dict[str, Any] = {"GIF": _FirstGifFrame, "JPEG": _LazyJpeg}


def read_header(data: bytes, context: RequestContext) -> Header:
    """This reserves the memory that it takes, and stops if the work is cancelled."""
    name, details = _format_of(data), dict[str, Any]()
    if name == "PNG":
        layout = png_chunks.scan(data, context)
        data, details = layout.metadata, {"multipass": layout.animated, "spans": layout.spans}
    elif name == "TIFF":
        with decoding(name):
            details = {"block_pixels": tiff_tags.check(data, context)}
    elif name == "HEIF":
        _check_length(data)
    elif name == "WEBP":
        context.reserve(_WEBP_CANVASES)
    image = open_image(file := MeteredFile(data, name, context), name)
    if name == "JPEG":
        details = {"multipass": _has_several_scans(data, file.tell(), image)}
    # Both TIFF readers turn the image themselves, and Pillow reports the turned size.
    orientation = 1 if name == "TIFF" else _orientation(image, context)
    size, compression = Size(*image.size), image.info.get("compression")
    return Header(name, image.mode, size, orientation, compression, **details)


def looks_like_image(path: Path) -> bool:
    if Image.EXTENSION.get(path.suffix.lower()) in (*FORMATS, "MPO"):
        return True  # A damaged image must be reported, not skipped.
    try:
        with path.open("rb") as file:
            return bool(_format_of(file.read(48)))
    except (NotAnImage, OSError):
        return False


def _format_of(data: bytes) -> str:
    # AVIF shares its generic brands with HEIF, and "BM" starts many a text, so both need more.
    unconfirmed = {"AVIF": b"avi" not in data[8:48], "BMP": data[15:18] != bytes(3)}
    for name in FORMATS:
        accepts = Image.OPEN[name][1]
        if accepts and accepts(data[:16]) is True and not unconfirmed.get(name):
            return name
    what = "the file is not an image that segserve reads" if data else "the file is empty"
    raise NotAnImage(f"{what}; send a JPEG, PNG, WebP, AVIF, HEIC, TIFF, BMP or GIF")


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
        raise damaged(name, error) from None


def open_image(file: io.BytesIO, name: str) -> Image.Image:
    # Image.open would call a cut file "not an image", and apply Pillow's pixel limit for ours.
    with decoding(name):
        image: Image.Image = _OPENERS.get(name, Image.OPEN[name][0])(file, "")
    return image


def _orientation(image: Image.Image, context: RequestContext) -> int:
    try:
        # ImageMagick writes a PNG's EXIF as text: three lines of heading, then hexadecimal.
        profile = image.info.get("Raw profile type exif", "").split("\n", 3)[-1]
        exif = image.info.get("exif") or bytes.fromhex(profile)
        if exif:
            tiff_tags.reserve_directory(re.sub(rb"^(Exif\0\0)+", b"", exif), context)
        # The PNG plugin's own getexif decodes the whole image.
        value = Image.Image.getexif(image).get(ExifTags.Base.Orientation)
    except Exception:  # Broken metadata does not spoil the pixels.
        context.check_cancelled()
        return 1
    return int(value) if value and value in range(1, 9) else 1


def _has_several_scans(data: bytes, first_scan: int, image: Image.Image) -> bool:
    """`first_scan` is where the first scan's data starts."""
    marker = data.rfind(b"\xff\xda", 0, first_scan)
    components = int.from_bytes(data[marker + 4 : marker + 5])
    if "progressive" not in image.info and components >= len(image.getbands()):
        return False
    place = first_scan
    for _ in range(_MOST_SEGMENTS):
        found = _SEGMENT.search(data, place)
        if not found or found[0] == b"\xff\xd9":
            return True
        place = found.end() + int.from_bytes(data[found.end() : found.end() + 2])
    raise UnsupportedImage(
        f"the JPEG has over {_MOST_SEGMENTS} scans and tables, which no encoder writes; save it again"
    )


def _check_length(data: bytes) -> None:
    """libheif paints the missing tiles of a cut iPhone photo green, and reports nothing."""
    start = 0
    for _ in range(64):
        size, box = int.from_bytes(data[start : start + 4]), data[start + 4 : start + 8]
        start += int.from_bytes(data[start + 8 : start + 16]) if size == 1 else size
        if box == b"mdat" and start > len(data):
            raise damaged("HEIF", f"it has {len(data)} of {start} bytes")
