"""The size of the frames that an AVIF or HEIC file really holds.

Its header states a size, but the decoder allocates what each AV1 stream's own sequence header says,
or what a HEIC is cropped from.
The layouts are those of ISO 14496-12, and of section 5.5 of the AV1 specification.
"""

import re
import struct
from collections.abc import Iterator
from itertools import chain

from segserve.geometry import Size
from segserve.imaging.io import tiff_tags
from segserve.imaging.io.metered import MOST_READS
from segserve.work import Work

_SEQUENCE_HEADER = 1
_CANVAS_AT = {b"grid": 4, b"iovl": 10}  # Where these items give the size that they fill.
_TILES_AT_ONCE = 4  # libheif decodes on this many threads.


class _Bits:
    """Reads big-endian numbers of any width."""

    def __init__(self, data: memoryview) -> None:
        self._data, self._place = data, 0

    def __call__(self, count: int) -> int:
        start, end = self._place, self._place + count
        if end > 8 * len(self._data):
            raise ValueError("a header is cut short")
        self._place = end
        return int.from_bytes(self._data[start // 8 : -(-end // 8)]) >> -end % 8 & (1 << count) - 1


def largest_frame(data: bytes, context: Work) -> Size:
    """This also reserves what it takes to parse the file's EXIF."""
    largest, file = Size(0, 0), memoryview(data)
    for kind, content in chain(_items(file), _first_samples(file)):
        context.check_cancelled()
        if kind == b"Exif" and (found := re.search(rb"II\*\0|MM\0\*", content[:256])):
            tiff_tags.reserve_directory(bytes(content[found.start() :]), context)
        elif kind == b"av01":
            largest = max([largest, *_frame_sizes(content)], key=lambda size: size.pixels)
    return largest


def heic_hidden_pixels(data: bytes, shown: Size) -> int:
    """The most pixels that libheif decodes at once and then crops away.

    It refuses by itself a stream that is larger than its `ispe` property says.
    """
    file, pixels, at_once = memoryview(data), [shown.pixels], 1
    for meta in _boxes(file, b"meta"):
        for extent in _boxes(meta[4:], b"iprp", b"ipco", b"ispe"):
            pixels.append(Size(*struct.unpack_from(">II", extent, 4)).pixels)
    for kind, content in _items(file):
        if kind in _CANVAS_AT:
            sides = ">II" if content[1] & 1 else ">HH"
            pixels.append(Size(*struct.unpack_from(sides, content, _CANVAS_AT[kind])).pixels)
            at_once = _TILES_AT_ONCE
    return at_once * (max(pixels) - shown.pixels)


def _boxes(data: memoryview, *path: bytes) -> Iterator[memoryview]:
    """The content of each box at the end of a path."""
    for _ in range(MOST_READS):
        if len(data) < 8:
            return
        size, start = int.from_bytes(data[:4]) or len(data), 8
        if size == 1:
            size, start = int.from_bytes(data[8:16]), 16
        if data[4:8] == path[0]:
            yield from _boxes(data[start:size], *path[1:]) if path[1:] else [data[start:size]]
        data = data[max(size, 8) :]
    raise ValueError("it has too many boxes")


def _items(file: memoryview) -> Iterator[tuple[bytes, memoryview]]:
    """Each item's type and content."""
    for meta in (box[4:] for box in _boxes(file, b"meta")):
        kinds = {}
        for listing in _boxes(meta, b"iinf"):
            for entry in _boxes(listing[8 if listing[0] else 6 :], b"infe"):
                end = 8 if entry[0] == 3 else 6
                kinds[int.from_bytes(entry[4:end])] = bytes(entry[end + 2 : end + 6])
        inline, total = next(_boxes(meta, b"idat"), file[:0]), 0
        for item, method, extents in (
            row for box in _boxes(meta, b"iloc") for row in _locations(box)
        ):
            parts = [
                (inline if method else file)[start:][: size or None] for start, size in extents
            ]
            if (total := total + sum(map(len, parts))) > 4 * len(file):
                raise ValueError("its items claim far more than it holds")
            yield kinds.get(item, b""), parts[0] if len(parts) == 1 else memoryview(b"".join(parts))


def _locations(box: memoryview) -> Iterator[tuple[int, int, list[tuple[int, int]]]]:
    """Each item's id, whether it lies in the idat box, and the start and the size of its parts."""
    read, total = _Bits(box), 0
    version, _ = read(8), read(24)
    offset, length, base, index = (8 * read(4) for _ in range(4))
    for _ in range(read(32 if version == 2 else 16)):
        item, method = read(32 if version == 2 else 16), read(16) & 15 if version else 0
        _, start, count = read(16), read(base), read(16)
        if (total := total + count + 1) > MOST_READS:
            raise ValueError("it has too many items")
        rows = [(read(index if version else 0), read(offset), read(length)) for _ in range(count)]
        yield item, method, [(start + place, size) for _, place, size in rows]


def _first_samples(file: memoryview) -> Iterator[tuple[bytes, memoryview]]:
    """An animation is decoded from its tracks, and not from its items."""
    for table in _boxes(file, b"moov", b"trak", b"mdia", b"minf", b"stbl"):
        starts = [int.from_bytes(box[8:12]) for box in _boxes(table, b"stco")]
        starts += [int.from_bytes(box[8:16]) for box in _boxes(table, b"co64")]
        sizes = [int.from_bytes(b[4:8]) or int.from_bytes(b[12:16]) for b in _boxes(table, b"stsz")]
        if any(bytes(box[12:16]) == b"av01" for box in _boxes(table, b"stsd")):
            yield from ((b"av01", file[start:][:size]) for start in starts for size in sizes[:1])


def _frame_sizes(stream: memoryview) -> Iterator[Size]:
    for _ in range(MOST_READS):
        if not stream:
            return
        kind, extended, sized = stream[0] >> 3 & 15, stream[0] >> 2 & 1, stream[0] >> 1 & 1
        start, size = 1 + extended, 0 if sized else len(stream)
        for place, byte in enumerate(stream[start : start + 8 * sized]):
            size, start = size | (byte & 127) << 7 * place, start + 1
            if byte < 128:
                break
        if kind == _SEQUENCE_HEADER:
            yield _largest_in_sequence(_Bits(stream[start : start + size]))
        stream = stream[start + size :]
    raise ValueError("its AV1 stream has too many parts")


def _largest_in_sequence(read: _Bits) -> Size:
    read(4)  # These are the profile and whether it is a still picture.
    if read(1):  # A reduced header has only a level before the size.
        read(5)
    else:
        _skip_operating_points(read)
    across, down = read(4) + 1, read(4) + 1
    return Size(read(across) + 1, read(down) + 1)


def _skip_operating_points(read: _Bits) -> None:
    delay_bits = 0
    if read(1):  # It has timing information.
        read(64)
        if read(1):
            read(next((zeros for zeros in range(32) if read(1)), 0))
        if read(1):
            delay_bits, _ = read(5) + 1, read(42)
    has_display_delay = read(1)
    for _ in range(read(5) + 1):
        _, level = read(12), read(5)
        read(level > 7)
        if delay_bits and read(1):
            read(2 * delay_bits + 1)
        if has_display_delay and read(1):
            read(4)
