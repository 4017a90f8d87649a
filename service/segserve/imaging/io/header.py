"""What an image file says of itself, read before any pixel is decoded."""

import io
import re
import struct
from dataclasses import dataclass, replace
from typing import Any

from PIL import ExifTags, GifImagePlugin, Image, JpegImagePlugin

from segserve.errors import UnsupportedImage
from segserve.geometry import Size
from segserve.imaging.io import heif_boxes, jpeg2000, jpeg_scans, png_chunks, print_size, tiff_tags
from segserve.imaging.io.bands import Bands
from segserve.imaging.io.formats import NETPBM, format_of
from segserve.imaging.io.meaning import Meaning
from segserve.imaging.io.metered import MeteredFile, damaged, decoding
from segserve.imaging.io.print_size import Dpi
from segserve.system.limits import MB
from segserve.work import Work

_WEBP_CANVASES = 32 * MB  # libwebp allocates two as it opens a file; larger ones stay untouched.
_AVIF_TILE = 1024 * 1024
_JPEG2000_GREY = b"colr\1\0\0\0\0\0\x11"
_FRAME_BYTES = 26  # For each pixel that is decoded, and is not in the image.
_AV1_BLOCK = 128  # A frame is allocated in whole blocks.


@dataclass(frozen=True)
class Header:
    """An image file's format, size and orientation, and what decides the cost of decoding it."""

    format: str
    mode: str
    stored: Size
    meaning: Meaning
    orientation: int = 1
    profile: bytes | None = None
    """The ICC profile."""
    multipass: bool = False
    """Whether the decoder keeps more than one copy: for a JPEG's scans, or a PNG's animation."""
    all_scans: bool = True
    """Whether a JPEG's last scan has at least begun."""
    extra_bytes: int = 0
    """What the decoder holds for tiles, frames and records, which the image's size does not tell."""
    spans: tuple[slice, ...] = ()
    """The parts of the file to decode, where others must be left out."""
    dpi: Dpi | None = None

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


_EXIF_TAGS = [
    ExifTags.Base[name] for name in ("Orientation", "XResolution", "YResolution", "ResolutionUnit")
]
_OPENERS: dict[str, Any] = {"GIF": _FirstGifFrame, "JPEG": _LazyJpeg}


def read_header(data: bytes, context: Work) -> Header:
    """This reserves the memory that it takes, and stops if the work is cancelled."""
    name = format_of(data)
    if name == "PNG":
        return _png_header(data, context)
    if name == "HEIF":
        _check_length(data)
    elif name == "WEBP":
        context.reserve(_WEBP_CANVASES)
    elif name == "AVIF":
        with decoding(name):
            frame = heif_boxes.largest_frame(data, context)
    image = open_image(file := MeteredFile(data, name, context), name)
    header = _from_pillow(name, image, context)
    if name == "AVIF":
        # A tile of a grid may be larger than a small image.
        if frame.pixels > 2 * header.stored.pixels + _AVIF_TILE:
            raise damaged(name, f"it says that it is {header.stored}, and holds a frame of {frame}")
        padded = Size(frame.width + _AV1_BLOCK, frame.height + _AV1_BLOCK)
        hidden = max(0, padded.pixels - header.stored.pixels)
        return replace(header, extra_bytes=_FRAME_BYTES * hidden)
    if name == "HEIF":
        with decoding(name):
            hidden = heif_boxes.heic_hidden_pixels(data, header.stored)
        return replace(header, extra_bytes=_FRAME_BYTES * hidden)
    if name == "JPEG":
        return _with_scans(header, data, file.tell(), image)
    if name == "PPM":
        return _with_netpbm_depth(header, data)
    if name == "JPEG2000":
        with decoding(name):
            return _with_codestream(header, data)
    return header


def _from_pillow(name: str, image: Image.Image, context: Work) -> Header:
    grey = image.mode.startswith(("1", "L", "I"))
    bands = Bands.of_picture(grey, image.mode.endswith(("A", "a")) or "transparency" in image.info)
    exif, profile = _exif(image, context), image.info.get("icc_profile")
    value = exif.get(ExifTags.Base.Orientation)
    orientation = int(value) if value and value in range(1, 9) else 1
    # Pillow makes up a resolution for a JPEG whose JFIF header has none.
    stated = name != "JPEG" or image.info.get("jfif_unit") in (1, 2)
    dpi = print_size.checked(image.info.get("dpi"), orientation > 4) if stated else None
    dpi = dpi or print_size.from_tags(exif, orientation > 4)
    return Header(
        name, image.mode, Size(*image.size), Meaning(bands), orientation, profile, dpi=dpi
    )


def _png_header(data: bytes, context: Work) -> Header:
    layout = png_chunks.scan(data, context)
    image = open_image(MeteredFile(layout.metadata, "PNG", context), "PNG")
    depth, kind = layout.metadata[24:26]
    clear = data[layout.transparent_color] if layout.transparent_color else b""
    # The decoders look a palette's colours and alpha up by themselves.
    alpha = kind in (4, 6) or (kind == 3 and bool(clear))
    bands = Bands.of_picture(kind in (0, 4), alpha, 65535 if depth == 16 else 255)
    transparent = None
    if not alpha and len(clear) == 2 * bands.count:
        widening = 255 // (2**depth - 1) if depth < 8 else 1
        transparent = tuple(widening * value for (value,) in struct.iter_unpack(">H", clear))
    return replace(
        _from_pillow("PNG", image, context),
        meaning=Meaning(bands, transparent=transparent),
        profile=png_chunks.inflated_profile(data[layout.profile]) if layout.profile else None,
        multipass=layout.animated,
        spans=layout.spans,
    )


def _with_scans(header: Header, data: bytes, first_scan: int, image: Image.Image) -> Header:
    scans, components = jpeg_scans.scan_headers(data, first_scan), len(image.getbands())
    first = next(scans, b"")
    if "progressive" not in image.info and int.from_bytes(first[:1]) >= components:
        return header
    whole = jpeg_scans.cover_everything([first, *scans], components)
    return replace(header, multipass=True, all_scans=whole)


def _with_netpbm_depth(header: Header, data: bytes) -> Header:
    found = NETPBM.match(data)
    white = int(found[1]) if found and found[1] else 255
    if data[1:2] in b"23" and white < 256:
        white = 255  # OpenCV scales such samples by itself, where they are written as text.
    return replace(header, meaning=Meaning(Bands.of_picture(header.mode != "RGB", False, white)))


def _with_codestream(header: Header, data: bytes) -> Header:
    """The decoder goes by a JPEG 2000's codestream, and Pillow by the box around it."""
    stream = jpeg2000.read_codestream(data)
    start, count = stream.start, stream.components
    # GDAL calls any bands grey unless it knows them for colours, and OpenCV then reads only the first.
    only_bands = count > 1 and _JPEG2000_GREY in data[:start] and b"cdef" not in data[:start]
    most_bands = max(count, jpeg2000.palette_columns(data, start))
    if not 8 <= stream.depth <= 16 or most_bands > 4 or (only_bands and count != 3):
        raise UnsupportedImage(
            "the JPEG 2000 has bands that are not RGB or grey, or samples that are signed or not "
            "of 8 to 16 bits; convert it to a TIFF"
        )
    if header.mode == "CMYK":
        raise UnsupportedImage("the JPEG 2000 is in CMYK; convert it to RGB, or to a TIFF")
    white = 255 if header.mode.startswith("P") else 2**stream.depth - 1
    grey = count < 3 and not header.mode.startswith("P")
    return replace(
        header,
        stored=stream.size,
        meaning=Meaning(Bands.of_picture(grey, count in (2, 4), white)),
        extra_bytes=stream.record_bytes,
        spans=(slice(start, None),) if only_bands else (),
    )


def open_image(file: io.BytesIO, name: str) -> Image.Image:
    # Image.open would call a cut file "not an image", and apply Pillow's pixel limit for ours.
    with decoding(name):
        image: Image.Image = _OPENERS.get(name, Image.OPEN[name][0])(file, "")
    return image


def _exif(image: Image.Image, context: Work) -> dict[int, Any]:
    try:
        # ImageMagick writes a PNG's EXIF as text: three lines of heading, then hexadecimal.
        profile = image.info.get("Raw profile type exif", "").split("\n", 3)[-1]
        exif = image.info.get("exif") or bytes.fromhex(profile)
        if exif:
            tiff_tags.reserve_directory(re.sub(rb"^(Exif\0\0)+", b"", exif), context)
        # The PNG plugin's own getexif decodes the whole image.
        tags = Image.Image.getexif(image)
        return {tag: tags[tag] for tag in _EXIF_TAGS if tag in tags}
    except Exception:  # Broken metadata does not spoil the pixels.
        context.check_cancelled()
        return {}


def _check_length(data: bytes) -> None:
    """libheif paints the missing tiles of a cut iPhone photo green, and reports nothing."""
    start = 0
    for _ in range(64):
        size, box = int.from_bytes(data[start : start + 4]), data[start + 4 : start + 8]
        start += int.from_bytes(data[start + 8 : start + 16]) if size == 1 else size
        if box == b"mdat" and start > len(data):
            raise damaged("HEIF", f"it has {len(data)} of {start} bytes")
