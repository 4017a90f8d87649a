"""A JPEG's scans: how many there are, and whether a file with no end marker has them all."""

import re
import struct
from collections.abc import Iterator
from mmap import mmap

from segserve.errors import UnsupportedImage

END = b"\xff\xd9"
_MOST_SEGMENTS = 250  # Each scan visits every pixel, however short it is. Encoders write about 20.
_SEGMENT = re.compile(rb"\xff[\xc0-\xcf\xd9-\xfe]")  # The other markers have no length.
_COEFFICIENTS = 64
_FRAME_MARKERS = set(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}


def scan_headers(data: bytes, first_scan: int) -> Iterator[bytes]:
    """The body of each scan's header. `first_scan` is where the first scan's data starts."""
    place = max(0, data.rfind(b"\xff\xda", 0, first_scan))
    for _ in range(_MOST_SEGMENTS):
        found = _SEGMENT.search(data, place)
        if not found or found[0] == END:
            return
        place = found.end() + int.from_bytes(data[found.end() : found.end() + 2])
        if found[0] == b"\xff\xda":
            yield data[found.end() + 2 : place]
    raise UnsupportedImage(
        f"the JPEG has over {_MOST_SEGMENTS} scans and tables, which no encoder writes; save it again"
    )


def coefficient_bytes(data: bytes | mmap, start: int, end: int) -> int:
    """What libjpeg holds of the JPEG in this part of a file, if it comes in several scans."""
    for _ in range(_MOST_SEGMENTS):
        found = _SEGMENT.search(data, start, end)
        if not found:
            return 0
        if found[0][1] in _FRAME_MARKERS:
            height, width, components = struct.unpack_from(">HHB", data, found.end() + 3)
            return int(2 * height * width * components)
        start = found.end() + int.from_bytes(data[found.end() : found.end() + 2])
    raise ValueError("a JPEG in it has too many tables")


def cover_everything(headers: list[bytes], components: int) -> bool:
    """Whether the scans give the last bit of every coefficient of every component."""
    finished = {
        (component, coefficient)
        for header in headers
        if len(header) >= 6 and not header[-1] & 0x0F
        for component in header[1:-3:2]
        for coefficient in range(header[-3], min(header[-2] + 1, _COEFFICIENTS))
    }
    return len(finished) >= components * _COEFFICIENTS


def with_end_marker(data: bytes) -> Iterator[bytes]:
    """Zeros would decode as pixels, so those that pad the file go. The first may be the scan's."""
    end = len(data.rstrip(b"\0"))
    yield data[:end] + END
    if end < len(data):
        yield data[: end + 1] + END
