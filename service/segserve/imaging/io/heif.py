"""AVIF and HEIC: the size of the frames that they really hold.

The header states a size, but the decoder allocates what each AV1 stream's own sequence header says,
or what a HEIC is cropped from.
The layouts are those of ISO 14496-12, and of section 5.5 of the AV1 specification.
"""

import re
import struct
from collections.abc import Iterator
from itertools import chain

from segserve.geometry import Size
from segserve.imaging.io.decoders import MOST_READS, damaged, decoding
from segserve.imaging.io.image_file import ImageFile
from segserve.imaging.io.tiff_directories import (
    reserve_directory,
)
from segserve.work import Work

_SEQUENCE_HEADER = 1
_CANVAS_AT = {b"grid": 4, b"iovl": 10}  # Where these items give the size that they fill.
_TILES_AT_ONCE = 4  # libheif decodes on this many threads.
_AVIF_TILE = 1024 * 1024
_AV1_BLOCK = 128  # A frame is allocated in whole blocks.


class Avif(ImageFile):
    """An AVIF, or the first frame of an animated one."""

    format = "AVIF"

    def _read_header(self, context: Work) -> None:
        with decoding(self.format):
            frame = _largest_frame(self.data, context)
        super()._read_header(context)
        # A tile of a grid may be larger than a small image.
        if frame.pixels > 2 * self.stored.pixels + _AVIF_TILE:
            cause = f"it says that it is {self.stored}, and holds a frame of {frame}"
            raise damaged(self.format, cause)
        padded = Size(frame.width + _AV1_BLOCK, frame.height + _AV1_BLOCK)
        hidden = max(0, padded.pixels - self.stored.pixels)
        self.decoder_extra_bytes = self.decoder_pixel_bytes * hidden


class Heic(ImageFile):
    """The main image of a HEIC."""

    format = "HEIF"

    def _read_header(self, context: Work) -> None:
        _check_length(self.data)
        super()._read_header(context)
        with decoding(self.format):
            hidden = _heic_hidden_pixels(self.data, self.stored)
        self.decoder_extra_bytes = self.decoder_pixel_bytes * hidden


def _check_length(data: bytes) -> None:
    """libheif paints the missing tiles of a cut iPhone photo green, and reports nothing."""
    start = 0
    for _ in range(64):
        size, box = int.from_bytes(data[start : start + 4]), data[start + 4 : start + 8]
        start += int.from_bytes(data[start + 8 : start + 16]) if size == 1 else size
        if box == b"mdat" and start > len(data):
            raise damaged("HEIF", f"it has {len(data)} of {start} bytes")


class _Bits:
    """Reads big-endian numbers of any width."""

    def __init__(self, data: memoryview) -> None:
        self._data, self._place = data, 0

    def __call__(self, count: int) -> int:
        start, end = self._place, self._place + count
        if end > 8 * len(self._data):
            raise ValueError("a header is cut short")
        self._place = end
        stop = (end + 7) // 8
        spare_bits = 8 * stop - end
        return (int.from_bytes(self._data[start // 8 : stop]) >> spare_bits) % (1 << count)


def _largest_frame(data: bytes, context: Work) -> Size:
    """The largest AV1 frame. This also reserves what it takes to parse the file's EXIF."""
    file = memoryview(data)
    largest = Size(0, 0)
    for kind, content in chain(_items(file), _first_samples(file)):
        context.check_cancelled()
        if kind == b"Exif":
            found = re.search(rb"II\*\0|MM\0\*", content[:256])
            if found:
                reserve_directory(bytes(content[found.start() :]), context)
        elif kind == b"av01":
            largest = max([largest, *_frame_sizes(content)], key=lambda size: size.pixels)
    return largest


def _heic_hidden_pixels(data: bytes, shown: Size) -> int:
    """The most pixels that libheif decodes at once and then crops away.

    It refuses by itself a stream that is larger than its `ispe` property says.
    """
    file = memoryview(data)
    pixels = [shown.pixels]
    at_once = 1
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
            if len(path) == 1:
                yield data[start:size]
            else:
                yield from _boxes(data[start:size], *path[1:])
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
        inline = next(_boxes(meta, b"idat"), file[:0])
        total = 0
        for item, method, extents in chain.from_iterable(map(_locations, _boxes(meta, b"iloc"))):
            holder = inline if method else file
            # A size of 0 means all the rest.
            parts = [holder[start:][: size or None] for start, size in extents]
            total += sum(map(len, parts))
            if total > 4 * len(file):
                raise ValueError("its items claim far more than it holds")
            yield kinds.get(item, b""), parts[0] if len(parts) == 1 else memoryview(b"".join(parts))


def _locations(box: memoryview) -> Iterator[tuple[int, int, list[tuple[int, int]]]]:
    """Each item's id, whether it lies in the idat box, and the start and the size of its parts."""
    read = _Bits(box)
    version = read(8)
    read(24)  # These are flags.
    id_bits = 32 if version == 2 else 16
    total = 0
    offset, length, base, index = (8 * read(4) for _ in range(4))
    for _ in range(read(id_bits)):
        item = read(id_bits)
        method = read(16) & 15 if version else 0
        read(16)  # This is the index of a data reference.
        start = read(base)
        count = read(16)
        total += count + 1
        if total > MOST_READS:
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
        kind = (stream[0] >> 3) & 15
        has_extension = stream[0] & 4
        has_size = stream[0] & 2
        start = 2 if has_extension else 1
        size = len(stream)
        if has_size:  # Each byte gives seven bits of it, and says whether another follows.
            size = 0
            for place, byte in enumerate(stream[start : start + 8]):
                size |= (byte & 127) << (7 * place)
                start += 1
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
            delay_bits = read(5) + 1
            read(42)
    has_display_delay = read(1)
    for _ in range(read(5) + 1):
        read(12)
        if read(5) > 7:  # A high level is followed by its tier.
            read(1)
        if delay_bits and read(1):
            read(2 * delay_bits + 1)
        if has_display_delay and read(1):
            read(4)
