"""A TIFF's directories: one for each page, overview and mask. EXIF takes the same form."""

import io
import re
import struct
from collections import Counter
from dataclasses import dataclass, replace
from mmap import mmap
from operator import add
from typing import Any, Literal, NamedTuple

from PIL import ExifTags
from PIL.TiffImagePlugin import ImageFileDirectory_v2

from segserve.errors import BadOption, UnsupportedImage
from segserve.geometry import Size
from segserve.imaging.io import print_size
from segserve.imaging.io.bands import Bands
from segserve.imaging.io.metered import decoding
from segserve.imaging.io.print_size import Dpi
from segserve.system.limits import MB
from segserve.work import Work

_Tag = ExifTags.Base
_NUMBER_BYTES = {3: 2, 4: 4, 5: 8, 8: 2, 9: 4, 10: 8, 11: 4, 12: 8, 13: 4, 16: 8, 17: 8, 18: 8}
_BYTES_PER_NUMBER = 200  # Pillow makes Python objects of each number, and a tile of each offset.
_MOST_TAGS = 65_535
_GEO_TEXT, _NODATA = 34737, 42113
_GEO_TAGS = {33922, 34264, 34735, 50844}  # These are tie points, a transform, a CRS and RPCs.
_SIZING = (_Tag.ImageWidth, _Tag.ImageLength, _Tag.TileWidth, _Tag.TileLength, _Tag.SamplesPerPixel)
_REDUCED, _MASK = 1, 4
_MOST_DIRECTORIES = 100_000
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
    """What a TIFF says of one of its pages."""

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
    block_pixels: int
    georeferenced: bool
    profile: bytes | None
    dpi: Dpi | None
    in_rgb: bool
    """Whether its colours are grey, RGB or a palette, which GDAL reads as OpenCV does."""
    has_mask: bool = False
    """Whether a directory of its own says where there is data."""
    offset: int | None = None
    """Where the page's directory lies, unless it is the file's first."""


class _Directory(NamedTuple):
    offset: int
    size: Size
    flags: int


def is_tiff(data: bytes | mmap) -> bool:
    return data[:4] in (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+", b"MM*\0", b"II\0*")


def _formats(data: bytes | mmap) -> tuple[struct.Struct, ...]:
    """How this file writes an offset, a count of tags, and a tag."""
    order, big = "<" if data[:2] == b"II" else ">", 43 in data[2:4]
    codes = ("Q", "Q", "HHQ8s") if big else ("I", "H", "HHI4s")
    return tuple(struct.Struct(order + code) for code in codes)


def _first_offset(data: bytes | mmap) -> int:
    pointer = _formats(data)[0]
    return int(pointer.unpack_from(data, pointer.size)[0])


def _entries(data: bytes | mmap, start: int | None = None) -> list[tuple[int, int, int, int]]:
    """Each tag of a directory, with its type, its count, and its offset or its one number."""
    _, counter, entry = _formats(data)
    start = start or _first_offset(data)
    (tags,) = counter.unpack_from(data, start)
    start += counter.size
    tags = min(tags, (len(data) - start) // entry.size)
    if tags > _MOST_TAGS:
        raise ValueError(f"it claims {tags} tags")
    order: Literal["little", "big"] = "little" if data[:2] == b"II" else "big"
    return [
        (
            tag,
            kind,
            count,
            int.from_bytes(value[: _NUMBER_BYTES.get(kind) if count == 1 else None], order),
        )
        for tag, kind, count, value in entry.iter_unpack(data[start : start + tags * entry.size])
    ]


def _directories(data: bytes | mmap, context: Work) -> list[_Directory]:
    pointer, counter, entry = _formats(data)
    found: dict[int, _Directory] = {}
    offset, read = _first_offset(data), 0
    while offset and offset not in found:
        context.check_cancelled()
        entries = _entries(data, offset)
        # The libraries differ on which of two such tags counts, so our checks would not hold.
        if any(n > 1 for n in Counter(tag for tag, *_ in entries if tag in _SIZING).values()):
            raise ValueError("it gives its size twice")
        if (read := read + len(entries) + 1) > 20 * _MOST_DIRECTORIES:
            raise ValueError("it has too many pages")
        values = {tag: value for tag, _, _, value in entries}
        size = Size(values.get(_Tag.ImageWidth, 0), values.get(_Tag.ImageLength, 0))
        flags = values.get(_Tag.NewSubfileType, 0) | _REDUCED * (values.get(_Tag.SubfileType) == 2)
        found[offset] = _Directory(offset, size, flags)
        end = offset + counter.size + len(entries) * entry.size
        offset = pointer.unpack_from(data, end)[0] if end + pointer.size <= len(data) else 0
    return list(found.values())


def _pages(directories: list[_Directory]) -> list[_Directory]:
    """Not every writer marks its overviews and thumbnails, so small copies of a page count as such."""
    images = [d for d in directories if not d.flags & (_REDUCED | _MASK)] or directories[:1]
    width, height = max((d.size for d in images), key=lambda size: size.pixels)
    half, counts = Size((width + 1) // 2, (height + 1) // 2), Counter(d.size for d in images)

    def is_copy(size: Size) -> bool:
        same_shape = abs(size.width * height - size.height * width) <= width + height
        one_each = counts[size] in (1, counts[Size(width, height)])
        return size.fits(half) and same_shape and one_each and size != (width, height)

    return [d for d in images if not is_copy(d.size)]


def with_page_first(data: bytes, tags: TiffTags) -> bytes:
    """OpenCV and Pillow read the directory that the file's header points to."""
    if not tags.offset:
        return data
    pointer = _formats(data)[0]
    return b"".join(
        [data[: pointer.size], pointer.pack(tags.offset), memoryview(data)[2 * pointer.size :]]
    )


def crs_text(data: bytes, start: int | None) -> str:
    """GeoTIFF's citations as libtiff takes them: the first such tag, in integers of any width."""
    for tag, kind, count, offset in _entries(data, start):
        if tag == _GEO_TEXT and (size := count * _NUMBER_BYTES.get(kind, 1)) > 8:
            return data[offset : offset + size].replace(b"\0", b"").decode("latin-1")
    return ""


def reserve_directory(data: bytes | mmap, context: Work, start: int | None = None) -> None:
    """Reserve what Pillow needs for a directory, whose tags may all claim the whole file."""
    total = 0
    for _, kind, count, _ in _entries(data, start):
        size = count * _NUMBER_BYTES.get(kind, 1)
        numbers = count if kind in _NUMBER_BYTES and size <= len(data) else 0
        total += 2 * min(size, len(data)) + _BYTES_PER_NUMBER * numbers
    if total > 4 * len(data) + 256 * MB:
        raise ValueError("its tags claim far more than it holds")
    if total > MB // 4:
        context.reserve(total)


def directory(data: bytes | mmap, offset: int | None = None) -> ImageFileDirectory_v2:
    # Pillow knows a BigTIFF only by its little-endian signature.
    start = b"II+\0" + data[4:16] if 43 in data[2:4] else data[:8]
    tags = ImageFileDirectory_v2(start, prefix=data[:2])
    file: Any = io.BytesIO(data) if isinstance(data, bytes) else data
    file.seek(offset or tags.next)
    tags.load(file)
    return tags


def read_tags(data: bytes | mmap, page: int | None, context: Work) -> TiffTags:
    with decoding("TIFF"):
        directories = _directories(data, context)
        pages = _pages(directories)
        check_page(page, len(pages))
        chosen = pages[(page or 1) - 1]
        reserve_directory(data, context, chosen.offset)
        tags = directory(data, chosen.offset)
        _check_stack(str(tags.get(_Tag.ImageDescription, "")), page, len(pages))
        if not (tags.get(_Tag.ImageWidth) and tags.get(_Tag.ImageLength)):
            raise ValueError("it gives no size")
        # OpenCV leaves the missing part of a cut file black, if its bands are stored apart.
        for offsets, counts in _BLOCKS:
            end = max(map(add, tags.get(offsets, ()), tags.get(counts, ())), default=0)
            if end > len(data):
                raise ValueError(f"it has {len(data)} of {end} bytes")
        return replace(
            _described(tags),
            has_mask=any(d.flags == _MASK and d.size == chosen.size for d in directories),
            offset=None if chosen is directories[0] else chosen.offset,
        )


def check_page(page: int | None, count: int) -> None:
    if count > 1 and not page:
        raise UnsupportedImage(
            f"the TIFF has {count} pages; choose one with page, from page=1 to page={count}. If "
            "they are the channels of one picture, save them as the bands of one page"
        )
    if page and page > count:
        raise BadOption(f"page={page} is not there, since the image has {count}")


def _check_stack(description: str, page: int | None, count: int) -> None:
    """ImageJ writes a very large stack with one directory for all its slices."""
    stated = re.match(r"ImageJ=.*?\bimages=(\d{1,9})", description, re.DOTALL)
    if stated and int(stated[1]) > count == 1 and not page:
        raise UnsupportedImage(
            f"the TIFF is an ImageJ stack of {stated[1]} slices, and only page=1 can be read; save "
            "the slices as files"
        )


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

    by_band = count > 1 and tags.get(_Tag.PlanarConfiguration) == 2
    premultiplied = values(_Tag.ExtraSamples, 2) == {1}
    tile_pixels = int(tags.get(_Tag.TileWidth, 0)) * int(tags.get(_Tag.TileLength, 0))

    obstacle = None
    if formats != {1} or not bits <= {1, 2, 4, 8, 16}:
        kind = "floating-point" if 3 in formats else "signed" if 2 in formats else "unsigned"
        obstacle = f"{max(bits)}-bit {kind} samples"
    elif count > color_count + alpha and (grey or count > 4):
        obstacle = f"{count} bands that are not RGB or grey"
    elif by_band and (bits == {16} or grey or premultiplied):  # OpenCV and Pillow misread these.
        obstacle = "samples that are stored band by band"
    elif compression not in (None, "LZMA", "Zstandard", "WebP"):
        obstacle = f"{compression} compression"
    elif colors not in (None, _WHITE_IS_ZERO, _GREY, _RGB, _PALETTE, _CMYK, _YCBCR, _LAB):
        obstacle = f"colours of photometric kind {colors}"

    deep = bits == {16} and (grey or colors == _RGB)
    bands = Bands.of_picture(grey, alpha, 65535 if deep else 255)
    # OpenCV multiplies colours by their alpha, and lacks the rarer depths and compressions.
    needs_pillow = alpha or colors is None or compression in ("LZMA", "Zstandard")
    needs_pillow |= bits <= {2, 4} or (bits == {16} and not deep)
    needs_pillow |= number == 1 and tile_pixels % 1024 > 0  # OpenCV fails on such raw tiles.
    size = Size(int(tags[_Tag.ImageWidth]), int(tags[_Tag.ImageLength]))
    orientation, profile = tags.get(_Tag.Orientation, 1), tags.get(_Tag.InterColorProfile)
    return TiffTags(
        Size(*size.shape) if orientation in (5, 6, 7, 8) else size,
        orientation in range(2, 9),
        # The two readers would round deep samples to bytes in different ways, so neither does.
        replace(
            bands,
            inverted=colors == _WHITE_IS_ZERO and (deep or bool(obstacle)),
            picture=not deep,
            nodata=float(tags[_NODATA]) if _NODATA in tags else None,
        ),
        obstacle,
        compression,
        needs_pillow,
        tile_pixels,
        not _GEO_TAGS.isdisjoint(tags),
        profile if isinstance(profile, bytes) else None,
        print_size.from_tags(tags, turned=orientation in (5, 6, 7, 8)),
        colors not in (_CMYK, _LAB) and not premultiplied,
    )
