"""JPEG 2000: its codestream, and the records that OpenJPEG keeps of its parts.

A few bytes can divide a small image into millions of code-blocks. The layouts are those of
annexes A and I of ISO 15444-1.
"""

import math
import struct
from collections.abc import Iterator
from dataclasses import dataclass

import cv2

from segserve.errors import UnsupportedImage
from segserve.geometry import Size
from segserve.imaging.arrays import Array
from segserve.imaging.io.bands import Bands
from segserve.imaging.io.decoders import (
    MOST_READS,
    decoding,
)
from segserve.imaging.io.image_file import ImageFile
from segserve.imaging.io.meaning import Meaning
from segserve.work import Work

# Before 4.12, OpenCV writes into other memory when a JPEG 2000's header is damaged (CVE-2025-53644).
OPENCV_READS_JPEG2000 = tuple(map(int, cv2.__version__.split(".")[:2])) >= (4, 12)
_GREY = b"colr\1\0\0\0\0\0\x11"
_START = b"\xff\x4f\xff\x51"
_COD, _COC, _SOT, _SOD, _EOC = 0xFF52, 0xFF53, 0xFF90, 0xFF93, 0xFFD9
_TILE_BYTES, _PRECINCT_BYTES, _BLOCK_BYTES, _PACKET_BYTES = 16_384, 256, 450, 2
_PIECE_BYTES = 64  # A code-block has a piece for each layer, or for each pass that ends by itself.
_MOST_PASSES = 64
_SEPARATE_PASSES = 0b101
_MOST_STYLES = 1000


class Jpeg2000(ImageFile):
    """A JP2 file, or a bare codestream."""

    format = "JPEG2000"
    by_opencv = OPENCV_READS_JPEG2000
    decoder_pixel_bytes = 44

    def _read_header(self, context: Work) -> None:
        super()._read_header(context)
        # The decoder goes by the codestream, and Pillow by the boxes around it.
        with decoding(self.format):
            stream = _read_codestream(self.data)
            most_bands = max(stream.components, _palette_columns(self.data, stream.start))
        count = stream.components
        boxes = self.data[: stream.start]
        # GDAL calls any bands grey unless it knows them for colours. OpenCV then reads only one.
        only_bands = count > 1 and _GREY in boxes and b"cdef" not in boxes
        if not 8 <= stream.depth <= 16 or most_bands > 4 or (only_bands and count != 3):
            raise UnsupportedImage(
                "the JPEG 2000 has bands that are not RGB or grey, or samples that are signed or "
                "not of 8 to 16 bits; convert it to a TIFF"
            )
        if self.mode == "CMYK":
            raise UnsupportedImage("the JPEG 2000 is in CMYK; convert it to RGB, or to a TIFF")
        has_palette = self.mode.startswith("P")
        white = 255 if has_palette else 2**stream.depth - 1
        grey = count < 3 and not has_palette
        self.meaning = Meaning(Bands.of_picture(grey, count in (2, 4), white))
        self.stored = stream.size
        self.decoder_extra_bytes = stream.record_bytes
        if only_bands:
            self.spans = (slice(stream.start, None),)

    def _decode(self, data: bytes, grey: bool, least: Size | None) -> Array:
        if self.by_opencv and len(self.meaning.stored.colors) == 1 and not grey:
            # OpenCV cannot make colours of a grey codestream that has no boxes around it.
            return cv2.cvtColor(super()._decode(data, True, least), cv2.COLOR_GRAY2RGB)
        return super()._decode(data, grey, least)

    def _deep_samples(self, indexes: tuple[int, ...]) -> Array:
        if not self.by_opencv:
            raise UnsupportedImage(
                "a JPEG 2000 of over 8 bits needs OpenCV 4.12 or later; convert it to a PNG or a TIFF"
            )
        return super()._deep_samples(indexes)


@dataclass(frozen=True)
class _Codestream:
    """What the headers of a codestream say."""

    start: int
    size: Size
    components: int
    depth: int
    """Of the first component. It is over 128 if the samples are signed."""
    record_bytes: int
    """What the decoder holds beside the samples."""


def _read_codestream(data: bytes) -> _Codestream:
    start = _start(data)
    right, bottom, left, top, width, height, _, _, components, depth = struct.unpack_from(
        ">8IHB", data, start + 8
    )
    size = Size(right - left, bottom - top)
    tiles = math.ceil(right / width) * math.ceil(bottom / height)
    tile = Size(min(width, size.width), min(height, size.height))
    layers = 1
    styles = set()
    for marker, body in _segments(data, start):
        if marker == _COD:
            layers = max(layers, int.from_bytes(body[2:4]))
            styles.add(body[5:] if body[0] & 1 else body[5:10])
        elif marker == _COC:
            styles.add(body[2:] if body[1] & 1 else body[2:7])
    if not 0 < len(styles) <= _MOST_STYLES:
        raise ValueError(f"it has {len(styles)} coding styles")
    # The decoder takes one tile at a time, and uses its records again for the next.
    most = max(_component_bytes(tile, style, layers) for style in styles)
    return _Codestream(start, size, components, depth + 1, _TILE_BYTES * tiles + components * most)


def _palette_columns(data: bytes, start: int) -> int:
    """The most columns of any palette. The decoder makes a whole band of each."""
    most = 0
    place = data.find(b"pclr", 0, start)
    while place >= 0:
        most = max(most, data[place + 6])
        place = data.find(b"pclr", place + 4, start)
    return most


def _start(data: bytes) -> int:
    """The codestream is the whole file, or its first jp2c box. Others may hold a thumbnail's."""
    place = 0
    for _ in range(MOST_READS):
        if data.startswith(_START, place):
            return place
        size, name = struct.unpack_from(">I4s", data, place)
        heading = 8
        if size == 1:
            size, heading = int.from_bytes(data[place + 8 : place + 16]), 16
        place += heading if name == b"jp2c" else max(size, heading)
    raise ValueError("it has no codestream")


def _segments(data: bytes, start: int) -> Iterator[tuple[int, bytes]]:
    """Each marker of the main header and of the tiles' headers, with its body."""
    place, part_end = start + 2, 0
    for _ in range(MOST_READS):
        if place + 4 > len(data):
            return
        marker, length = struct.unpack_from(">HH", data, place)
        if marker == _EOC or (marker == _SOD and part_end <= place):
            return
        if marker == _SOD:
            place = part_end
            continue
        if marker < 0xFF00:
            raise ValueError(f"there is no marker at byte {place}")
        body = data[place + 4 : place + 2 + length]
        if marker == _SOT:
            part_end = place + int.from_bytes(body[2:6])
        yield marker, body
        place += 2 + length
    raise ValueError("it has too many parts")


def _component_bytes(tile: Size, style: bytes, layers: int) -> int:
    """`style` is the end of a COD or a COC. Lengths in it are powers of two."""
    levels, block_width, block_height, flags = style[:4]
    pieces = _MOST_PASSES if flags & _SEPARATE_PASSES else min(layers, _MOST_PASSES)
    total = most_precincts = 0
    for resolution, sides in enumerate(style[5 : 6 + levels].ljust(levels + 1, b"\xff")):
        # The lowest resolution is one band. Each of the others is three, of half its size.
        bands, halved = (3, 1) if resolution else (1, 0)
        shrunk = levels - resolution
        down, across = divmod(sides, 16)
        precincts = _cells(tile, shrunk + across, shrunk + down)
        blocks = _cells(
            tile,
            shrunk + min(halved + block_width + 2, across),
            shrunk + min(halved + block_height + 2, down),
        )
        total += bands * precincts * _PRECINCT_BYTES
        total += bands * blocks * (_BLOCK_BYTES + pieces * _PIECE_BYTES)
        most_precincts = max(most_precincts, precincts)
    return total + _PACKET_BYTES * (layers + 1) * (levels + 1) * most_precincts


def _cells(tile: Size, across: int, down: int) -> int:
    """The most cells, of 2**across by 2**down pixels, that a tile can touch wherever it lies."""
    return (((tile.width - 2) >> across) + 2) * (((tile.height - 2) >> down) + 2)
