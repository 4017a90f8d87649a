"""A TIFF's directories: one for each page, overview and mask. EXIF takes the same form."""

import io
import re
import struct
from collections import Counter
from dataclasses import dataclass
from mmap import mmap
from operator import add
from typing import Any, Literal, NamedTuple

from PIL import ExifTags
from PIL.TiffImagePlugin import ImageFileDirectory_v2

from segserve.errors import BadOption, UnsupportedImage
from segserve.geometry import Size
from segserve.imaging.io import jpeg_scans, print_size, tiff_meaning
from segserve.imaging.io.bands import Bands
from segserve.imaging.io.meaning import Meaning
from segserve.imaging.io.metered import decoding
from segserve.imaging.io.print_size import Dpi
from segserve.imaging.io.tiff_meaning import GDAL_METADATA, numbers
from segserve.system.limits import MB
from segserve.work import Work

_Tag = ExifTags.Base
_NUMBER_BYTES = {3: 2, 4: 4, 5: 8, 8: 2, 9: 4, 10: 8, 11: 4, 12: 8, 13: 4, 16: 8, 17: 8, 18: 8}
_BYTES_PER_NUMBER = 200  # Pillow makes Python objects of each number, and a tile of each offset.
_MOST_TAGS = 65_535
_GEO_TEXT = 34737
_GEO_TAGS = {33922, 34264, 50844}  # These are tie points, a transform and RPCs.
_SIZING = (
    *(_Tag.ImageWidth, _Tag.ImageLength, _Tag.TileWidth, _Tag.TileLength, _Tag.RowsPerStrip),
    *(_Tag.SamplesPerPixel, _Tag.BitsPerSample),
)
_REDUCED, _MASK = 1, 4
_MOST_DIRECTORIES = 100_000
_BLOCKS = ((_Tag.StripOffsets, _Tag.StripByteCounts), (_Tag.TileOffsets, _Tag.TileByteCounts))
_LONG = 4
_JPEG = 7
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

    stored: Size
    orientation: int
    meaning: Meaning
    photometric: int
    obstacle: str | None
    """What keeps OpenCV and Pillow from reading it."""
    compression: str | None
    """Its name, unless every build of libtiff has it."""
    needs_pillow: bool
    block: Size
    """A strip or a tile. A tile may be far larger than its image."""
    block_bytes: int
    """The most that a codec holds of one block, beside its pixels."""
    mask_block: Size | None
    """The block of the directory that says where there is data, if there is one."""
    georeferenced: bool
    profile: bytes | None
    dpi: Dpi | None
    offset: int | None
    """Where the page's directory lies, unless it is the file's first."""
    has_nodata_color: bool
    """Whether GDAL's metadata gives a nodata value for each band."""

    @property
    def size(self) -> Size:
        """The size once it is turned upright."""
        return Size(*self.stored.shape) if self.orientation > 4 else self.stored

    @property
    def bands(self) -> Bands:
        """As they are stored."""
        return self.meaning.stored


class _Directory(NamedTuple):
    offset: int
    size: Size
    block: Size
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
        rows = min(values.get(_Tag.RowsPerStrip) or size.height, size.height)
        block = Size(values.get(_Tag.TileWidth, size.width), values.get(_Tag.TileLength, rows))
        found[offset] = _Directory(offset, size, block, flags)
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


def with_tags(data: bytes, start: int | None, changes: dict[int, int | None]) -> bytes:
    """A file of only this directory's page, with these tags set, or removed if they are None."""
    pointer, counter, entry = _formats(data)
    start = start or _first_offset(data)
    first, count = start + counter.size, len(_entries(data, start))
    rows = entry.iter_unpack(data[first : first + count * entry.size])
    kept = [row for row in rows if row[0] not in changes]
    for tag, value in changes.items():
        if value is not None:
            kept.append((tag, _LONG, 1, struct.pack(pointer.format[0] + "I", value)))
    kept.sort(key=lambda row: row[0])
    body = memoryview(data)[2 * pointer.size :]
    added = [counter.pack(len(kept)), *(entry.pack(*row) for row in kept), pointer.pack(0)]
    return b"".join([data[: pointer.size], pointer.pack(len(data)), body, *added])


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
        objects = count if kind in _NUMBER_BYTES and size <= len(data) else 0
        total += 2 * min(size, len(data)) + _BYTES_PER_NUMBER * objects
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
        masks = [d.block for d in directories if d.flags == _MASK and d.size == chosen.size]
        orientation, profile = tags.get(_Tag.Orientation, 1), tags.get(_Tag.InterColorProfile)
        orientation = int(orientation) if orientation in range(1, 9) else 1
        meaning, number = tiff_meaning.meaning_of(tags), tags.get(_Tag.Compression, 1)
        usual = number in _USUAL_COMPRESSIONS
        compression = None if usual else _COMPRESSIONS.get(number, f"no. {number}")
        needs_pillow = _needs_pillow(tags, meaning.stored, compression)
        obstacle = _obstacle(tags, meaning.stored, compression)
        if needs_pillow and data[:4] == b"MM\0+":  # Pillow reads no big-endian BigTIFF.
            obstacle = obstacle or "a rare layout of samples"
        return TiffTags(
            chosen.size,
            orientation,
            meaning,
            tiff_meaning.photometric(tags),
            obstacle,
            compression,
            needs_pillow,
            chosen.block,
            block_bytes=_block_bytes(data, tags),
            mask_block=max(masks, key=lambda block: block.pixels, default=None),
            georeferenced=not _GEO_TAGS.isdisjoint(tags),
            profile=profile if isinstance(profile, bytes) else None,
            dpi=print_size.from_tags(tags, turned=orientation > 4),
            offset=None if chosen is directories[0] else chosen.offset,
            has_nodata_color='"NODATA_VALUES"' in str(tags.get(GDAL_METADATA, "")),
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


def _block_bytes(data: bytes | mmap, tags: ImageFileDirectory_v2) -> int:
    stored = max(max(numbers(tags, counts, 0)) for _, counts in _BLOCKS)
    if tags.get(_Tag.Compression) != _JPEG:
        return stored
    # libtiff lets the last strip of each band hold a JPEG of any height.
    starts, sizes = numbers(tags, _Tag.StripOffsets, 0), numbers(tags, _Tag.StripByteCounts, 0)
    planes = tags.get(_Tag.SamplesPerPixel, 1) if tags.get(_Tag.PlanarConfiguration) == 2 else 1
    last = list(zip(starts, sizes, strict=False))[:: -max(1, len(starts) // planes)]
    return stored + max(jpeg_scans.coefficient_bytes(data, at, at + size) for at, size in last)


def _needs_pillow(tags: ImageFileDirectory_v2, bands: Bands, compression: str | None) -> bool:
    """OpenCV multiplies bytes by a fourth band, and lacks the rarer depths and compressions."""
    if bands.white == 65535:
        return False
    tile_pixels = int(tags.get(_Tag.TileWidth, 0)) * int(tags.get(_Tag.TileLength, 0))
    odd_raw_tiles = tags.get(_Tag.Compression, 1) == 1 and tile_pixels % 1024 > 0
    rare = bands.white in (3, 15) or compression in ("LZMA", "Zstandard")
    return bands.count in (2, 4) or rare or odd_raw_tiles


def _obstacle(tags: ImageFileDirectory_v2, bands: Bands, compression: str | None) -> str | None:
    """What keeps OpenCV and Pillow from giving the stored samples."""
    bits = set(numbers(tags, _Tag.BitsPerSample, 1))
    by_band = bands.count > 1 and tags.get(_Tag.PlanarConfiguration) == 2
    if bands.white is None or bits not in ({1}, {2}, {4}, {8}, {16}):
        kind = {"f": "floating-point", "i": "signed", "u": "unsigned"}[bands.dtype.kind]
        return f"{max(bits)}-bit {kind} samples"
    if bands.count > 4 or not bands.colors:
        return f"{bands.count} bands that are not RGB or grey"
    if by_band and (bits == {16} or bands.count == 2):  # OpenCV and Pillow misread these.
        return "samples that are stored band by band"
    if compression not in (None, "LZMA", "Zstandard", "WebP"):
        return f"{compression} compression"
    if bands.count > 1 and (max(bits) < 8 or tags.get(_Tag.FillOrder) == 2):
        return "a rare layout of samples"
    if bands.count == 2 and bits == {16}:
        return "16-bit grey with alpha"
    return None
