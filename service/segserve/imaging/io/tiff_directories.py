"""A TIFF's directories: one for each page, overview and mask. EXIF takes the same form."""

import io
import struct
from collections import Counter
from mmap import mmap
from typing import Any, Literal, NamedTuple

from PIL import ExifTags
from PIL.TiffImagePlugin import ImageFileDirectory_v2

from segserve.geometry import Size
from segserve.system.limits import MB
from segserve.work import Work

_Tag = ExifTags.Base
_NUMBER_BYTES = {3: 2, 4: 4, 5: 8, 8: 2, 9: 4, 10: 8, 11: 4, 12: 8, 13: 4, 16: 8, 17: 8, 18: 8}
_BYTES_PER_NUMBER = 200  # Pillow makes Python objects of each number, and a tile of each offset.
_MOST_TAGS = 65_535
_GEO_TEXT = 34737
_SIZING = (
    *(_Tag.ImageWidth, _Tag.ImageLength, _Tag.TileWidth, _Tag.TileLength, _Tag.RowsPerStrip),
    *(_Tag.SamplesPerPixel, _Tag.BitsPerSample),
)
_REDUCED, MASK = 1, 4
_MOST_DIRECTORIES = 100_000
_LONG = 4


class Directory(NamedTuple):
    """Where a directory lies, and the size and the kind of its image."""

    offset: int
    size: Size
    block: Size
    flags: int


def is_tiff(data: bytes | mmap) -> bool:
    return data[:4] in (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+", b"MM*\0", b"II\0*")


def _formats(data: bytes | mmap) -> tuple[struct.Struct, ...]:
    """How this file writes an offset, a count of tags, and a tag."""
    order = "<" if data[:2] == b"II" else ">"
    big = 43 in data[2:4]  # A BigTIFF has this version number.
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
    entries = []
    for tag, kind, count, value in entry.iter_unpack(data[start : start + tags * entry.size]):
        length = _NUMBER_BYTES.get(kind) if count == 1 else None
        entries.append((tag, kind, count, int.from_bytes(value[:length], order)))
    return entries


def read_directories(data: bytes | mmap, context: Work) -> list[Directory]:
    pointer, counter, entry = _formats(data)
    found: dict[int, Directory] = {}
    offset = _first_offset(data)
    read = 0
    while offset and offset not in found:
        context.check_cancelled()
        entries = _entries(data, offset)
        # The libraries differ on which of two such tags counts, so our checks would not hold.
        if any(n > 1 for n in Counter(tag for tag, *_ in entries if tag in _SIZING).values()):
            raise ValueError("it gives its size twice")
        read += len(entries) + 1
        if read > 20 * _MOST_DIRECTORIES:
            raise ValueError("it has too many pages")
        values = {tag: value for tag, _, _, value in entries}
        size = Size(values.get(_Tag.ImageWidth, 0), values.get(_Tag.ImageLength, 0))
        flags = values.get(_Tag.NewSubfileType, 0)
        if values.get(_Tag.SubfileType) == 2:  # This older tag also marks a reduced image.
            flags |= _REDUCED
        rows = min(values.get(_Tag.RowsPerStrip) or size.height, size.height)
        block = Size(values.get(_Tag.TileWidth, size.width), values.get(_Tag.TileLength, rows))
        found[offset] = Directory(offset, size, block, flags)
        end = offset + counter.size + len(entries) * entry.size
        offset = pointer.unpack_from(data, end)[0] if end + pointer.size <= len(data) else 0
    return list(found.values())


def pages_among(directories: list[Directory]) -> list[Directory]:
    """Not every writer marks its overviews and thumbnails, so small copies of a page count as such."""
    images = [d for d in directories if not d.flags & (_REDUCED | MASK)] or directories[:1]
    width, height = max((d.size for d in images), key=lambda size: size.pixels)
    half = Size((width + 1) // 2, (height + 1) // 2)
    counts = Counter(d.size for d in images)

    def is_copy(size: Size) -> bool:
        same_shape = abs(size.width * height - size.height * width) <= width + height
        one_each = counts[size] in (1, counts[Size(width, height)])
        return size.fits(half) and same_shape and one_each and size != (width, height)

    return [d for d in images if not is_copy(d.size)]


def with_tags(data: bytes, start: int | None, changes: dict[int, int | None]) -> bytes:
    """A file of only this directory's page, with these tags set, or removed if they are None."""
    pointer, counter, entry = _formats(data)
    start = start or _first_offset(data)
    first = start + counter.size
    count = len(_entries(data, start))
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
        size = count * _NUMBER_BYTES.get(kind, 1)
        if tag == _GEO_TEXT and size > 8:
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
