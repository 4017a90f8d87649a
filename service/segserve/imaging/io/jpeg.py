"""JPEG: its scans, its decoder, and whether a file with no end marker is whole."""

import math
import re
import struct
from collections.abc import Iterator
from mmap import mmap
from typing import Any

import simplejpeg
from PIL import Image

from segserve.errors import UnsupportedImage
from segserve.geometry import Size
from segserve.imaging.arrays import Array
from segserve.imaging.io.decoders import MeteredFile, damaged
from segserve.imaging.io.image_file import ImageFile
from segserve.work import Work

_END = b"\xff\xd9"
_RESTARTS = b"\xff\xdd"  # A JPEG with this marker has restart markers in its scans.
_MOST_SEGMENTS = 250  # Each scan visits every pixel, however short it is. Encoders write about 20.
_SEGMENT = re.compile(rb"\xff[\xc0-\xcf\xd9-\xfe]")  # The other markers have no length.
_COEFFICIENTS = 64
_FRAME_MARKERS = set(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}


class Jpeg(ImageFile):
    """simplejpeg decodes it where it can, since it gives OpenCV's pixels in less time."""

    format = "JPEG"
    by_opencv = True
    decoder_pixel_bytes = 7
    file_copies = 0
    _has_every_scan = True

    def _read_header(self, context: Work) -> None:
        file = MeteredFile(self.data, self.format, context)
        image = self._read_with_pillow(file, context)
        components = len(image.getbands())
        scans = _scan_headers(self.data, file.tell())
        first = next(scans, b"")
        if "progressive" in image.info or int.from_bytes(first[:1]) < components:
            self.decoder_pixel_bytes = 15  # With several scans, libjpeg keeps every coefficient.
            self._has_every_scan = _cover_everything([first, *scans], components)

    def _stated_dpi(self, image: Image.Image) -> Any:
        # Pillow makes up a resolution for a JPEG whose JFIF header has none.
        return image.info.get("dpi") if image.info.get("jfif_unit") in (1, 2) else None

    def _decode(self, data: bytes, grey: bool, least: Size | None) -> Array:
        smaller = self._shrinking(least) if least else {}
        try:
            pixels: Array = simplejpeg.decode_jpeg(data, "GRAY" if grey else "RGB", **smaller)
            if self.mode != "CMYK":  # For CMYK, simplejpeg only shows that the file is whole.
                return pixels
            del pixels
        except ValueError as error:
            if "premature end" in str(error).lower():
                data = self._completed(error)
        # simplejpeg also refuses harmless flaws that cameras write, and rare chroma layouts.
        return super()._decode(data, grey, least)

    def _shrinking(self, least: Size) -> dict[str, int]:
        """simplejpeg's arguments for the smallest picture that is no smaller than `least`."""
        # libjpeg can also shrink by other eighths, but those are slower than a whole decode.
        for factor in (8, 4, 2):
            if least.fits(Size(self.size.width // factor, self.size.height // factor)):
                width, height = (math.ceil(side / factor) for side in self.stored)
                return {"min_width": width, "min_height": height}
        return {}

    def _completed(self, error: ValueError) -> bytes:
        """Add the end marker to a file that lacks only that. If it lacks more, this raises."""
        if not self._has_every_scan:
            raise damaged(self.format, error) from None
        for ended in _with_end_marker(self.data):
            try:
                simplejpeg.decode_jpeg(ended, "RGB", min_factor=8, min_width=1, min_height=1)
                return ended
            except ValueError as again:
                # Only the first flaw is reported, and this one also comes before a missing restart.
                has_spare_bytes = "extraneous bytes before marker 0xd9" in str(again)
                if has_spare_bytes and _RESTARTS not in self.data:
                    return ended
        raise damaged(self.format, error) from None


def _scan_headers(data: bytes, first_scan: int) -> Iterator[bytes]:
    """The body of each scan's header. `first_scan` is where the first scan's data starts."""
    place = max(0, data.rfind(b"\xff\xda", 0, first_scan))
    for _ in range(_MOST_SEGMENTS):
        found = _SEGMENT.search(data, place)
        if not found or found[0] == _END:
            return
        place = found.end() + int.from_bytes(data[found.end() : found.end() + 2])
        if found[0] == b"\xff\xda":
            yield data[found.end() + 2 : place]
    raise UnsupportedImage(
        f"the JPEG has over {_MOST_SEGMENTS} scans and tables, which no encoder writes; save it again"
    )


def _cover_everything(headers: list[bytes], components: int) -> bool:
    """Whether the scans give the last bit of every coefficient of every component."""
    finished = {
        (component, coefficient)
        for header in headers
        if len(header) >= 6 and not header[-1] & 0x0F
        for component in header[1:-3:2]
        for coefficient in range(header[-3], min(header[-2] + 1, _COEFFICIENTS))
    }
    return len(finished) >= components * _COEFFICIENTS


def _with_end_marker(data: bytes) -> Iterator[bytes]:
    """The file without the zeros that pad it, and then with one, which may belong to the scan."""
    end = len(data.rstrip(b"\0"))
    yield data[:end] + _END
    if end < len(data):
        yield data[: end + 1] + _END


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
