"""A TIFF's first directory, which is also the form that EXIF takes."""

import io
import struct
from collections.abc import Iterator
from dataclasses import dataclass, replace
from mmap import mmap
from operator import add
from typing import Any

from PIL import ExifTags
from PIL.TiffImagePlugin import ImageFileDirectory_v2

from segserve.context import RequestContext
from segserve.geometry import Size
from segserve.imaging.io.bands import Bands
from segserve.imaging.io.metered import decoding
from segserve.system.limits import MB

_Tag = ExifTags.Base
_NUMBER_BYTES = {3: 2, 4: 4, 5: 8, 8: 2, 9: 4, 10: 8, 11: 4, 12: 8, 13: 4, 16: 8, 17: 8, 18: 8}
_BYTES_PER_NUMBER = 200  # Pillow makes Python objects of each number, and a tile of each offset.
_MOST_TAGS = 65_535
_GEO_KEYS, _GEO_TEXT = 34735, 34737
_BLOCKS = ((_Tag.StripOffsets, _Tag.StripByteCounts), (_Tag.TileOffsets, _Tag.TileByteCounts))
_WHITE_IS_ZERO, _GREY, _RGB, _PALETTE, _CMYK, _YCBCR, _LAB = 0, 1, 2, 3, 5, 6, 8
_USUAL_COMPRESSIONS = {1, 2, 3, 4, 5, 6, 7, 8, 32771, 32773, 32809, 32946}
_COMPRESSIONS = {
    34712: "JPEG 2000",
    34887: "LERC",
    34925: "LZMA",
    50000: "Zstandard",
    50001: "WebP",
    50002: "JPEG XL",
    52546: "JPEG XL",
}


@dataclass(frozen=True)
class TiffTags:
    """What a TIFF says of its first image."""

    size: Size
    """The size once it is turned upright."""
    turned: bool
    bands: Bands
    """As a decoder of photos sees them."""
    obstacle: str | None
    """What keeps OpenCV and Pillow from reading it."""
    compression: str | None
    """Its name, unless every build of libtiff has it."""
    needs_pillow: bool
    by_band: bool
    block_pixels: int
    georeferenced: bool
    profile: bytes | None
    software: object


def is_tiff(data: bytes | mmap) -> bool:
    return data[:4] in (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+", b"MM*\0", b"II\0*")


def _entries(data: bytes | mmap) -> Iterator[tuple[int, int, int, int]]:
    """Each tag of the first directory, with its type, its count, and its offset or short value."""
    order, big = "<" if data[:2] == b"II" else ">", 43 in data[2:4]
    pointer, counter, entry = ("8xQ", "Q", "HHQQ") if big else ("4xI", "H", "HHII")
    (start,) = struct.unpack_from(order + pointer, data)
    (tags,) = struct.unpack_from(order + counter, data, start)
    start, width = start + struct.calcsize(counter), struct.calcsize(order + entry)
    tags = min(tags, (len(data) - start) // width)
    if tags > _MOST_TAGS:
        raise ValueError(f"it claims {tags} tags")
    return struct.iter_unpack(order + entry, data[start : start + tags * width])


def crs_text(data: bytes) -> str:
    """GeoTIFF's citations as libtiff takes them: the first such tag, in integers of any width."""
    for tag, kind, count, offset in _entries(data):
        if tag == _GEO_TEXT and (size := count * _NUMBER_BYTES.get(kind, 1)) > 8:
            return data[offset : offset + size].replace(b"\0", b"").decode("latin-1")
    return ""


def reserve_directory(data: bytes | mmap, context: RequestContext) -> None:
    """Reserve what Pillow needs for the first directory, whose tags may all claim the whole file."""
    total = 0
    for _, kind, count, _ in _entries(data):
        size = count * _NUMBER_BYTES.get(kind, 1)
        numbers = count if kind in _NUMBER_BYTES and size <= len(data) else 0
        total += 2 * min(size, len(data)) + _BYTES_PER_NUMBER * numbers
    if total > 4 * len(data) + 256 * MB:
        raise ValueError("its tags claim far more than it holds")
    if total > MB // 4:
        context.reserve(total)


def directory(data: bytes | mmap) -> ImageFileDirectory_v2:
    # Pillow knows a BigTIFF only by its little-endian signature.
    start = b"II+\0" + data[4:16] if 43 in data[2:4] else data[:8]
    tags = ImageFileDirectory_v2(start, prefix=data[:2])
    file: Any = io.BytesIO(data) if isinstance(data, bytes) else data
    file.seek(tags.next)
    tags.load(file)
    return tags


def read_tags(data: bytes | mmap, context: RequestContext) -> TiffTags:
    with decoding("TIFF"):
        reserve_directory(data, context)
        tags = directory(data)
        if not (tags.get(_Tag.ImageWidth) and tags.get(_Tag.ImageLength)):
            raise ValueError("it gives no size")
        # OpenCV leaves the missing part of a cut file black, if its bands are stored apart.
        for offsets, counts in _BLOCKS:
            if (end := max(map(add, tags.get(offsets, ()), tags.get(counts, ())), default=0)) > len(
                data
            ):
                raise ValueError(f"it has {len(data)} of {end} bytes")
        return _described(tags)


def _described(tags: ImageFileDirectory_v2) -> TiffTags:
    def values(tag: int, default: int) -> set[int]:
        return set(value) if isinstance(value := tags.get(tag, default), tuple) else {value}

    count, colors = int(tags.get(_Tag.SamplesPerPixel, 1)), tags.get(_Tag.PhotometricInterpretation)
    bits, formats = values(_Tag.BitsPerSample, 1), values(_Tag.SampleFormat, 1)
    grey = colors in (_WHITE_IS_ZERO, _GREY) or (colors is None and count < 3)
    color_count = 1 if grey or colors == _PALETTE else 4 if colors == _CMYK else 3
    # OpenCV writes RGBA without saying that the last band is alpha.
    alpha = count > color_count and values(_Tag.ExtraSamples, 2) <= {1, 2}
    number = tags.get(_Tag.Compression, 1)
    compression = (
        None if number in _USUAL_COMPRESSIONS else _COMPRESSIONS.get(number, f"no. {number}")
    )

    obstacle = None
    if formats != {1} or not bits <= {1, 2, 4, 8, 16}:
        kind = "floating-point" if 3 in formats else "signed" if 2 in formats else "unsigned"
        obstacle = f"{max(bits)}-bit {kind} samples"
    elif count > color_count + alpha and (grey or count > 4):
        obstacle = f"{count} bands that are not RGB or grey"
    elif compression not in (None, "LZMA", "Zstandard", "WebP"):
        obstacle = f"{compression} compression"
    elif colors not in (None, _WHITE_IS_ZERO, _GREY, _RGB, _PALETTE, _CMYK, _YCBCR, _LAB):
        obstacle = f"colours of photometric kind {colors}"

    deep = bits == {16} and (grey or colors == _RGB)
    bands = Bands.of_picture(grey, alpha, 65535 if deep else 255)
    # OpenCV multiplies colours by their alpha, and lacks the rarer depths and compressions.
    needs_pillow = alpha or colors is None or compression in ("LZMA", "Zstandard")
    needs_pillow |= bits <= {2, 4} or (bits == {16} and not deep)
    size = Size(int(tags[_Tag.ImageWidth]), int(tags[_Tag.ImageLength]))
    orientation, profile = tags.get(_Tag.Orientation, 1), tags.get(_Tag.InterColorProfile)
    return TiffTags(
        Size(*size.shape) if orientation in (5, 6, 7, 8) else size,
        orientation in range(2, 9),
        replace(bands, inverted=deep and colors == _WHITE_IS_ZERO),
        obstacle,
        compression,
        needs_pillow,
        count > 1 and tags.get(_Tag.PlanarConfiguration) == 2,
        int(tags.get(_Tag.TileWidth, 0)) * int(tags.get(_Tag.TileLength, 0)),
        _GEO_KEYS in tags,
        profile if isinstance(profile, bytes) else None,
        tags.get(_Tag.Software),
    )
