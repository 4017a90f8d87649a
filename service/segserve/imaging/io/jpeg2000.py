"""A JPEG 2000's codestream: its size, and the records that OpenJPEG keeps of its parts.

A few bytes can divide a small image into millions of code-blocks. The layouts are those of
annexes A and I of ISO 15444-1.
"""

import struct
from collections.abc import Iterator
from dataclasses import dataclass

from segserve.geometry import Size
from segserve.imaging.io.metered import MOST_READS

_START = b"\xff\x4f\xff\x51"
_COD, _COC, _SOT, _SOD, _EOC = 0xFF52, 0xFF53, 0xFF90, 0xFF93, 0xFFD9
_TILE_BYTES, _PRECINCT_BYTES, _BLOCK_BYTES, _PACKET_BYTES = 16_384, 256, 450, 2
_PIECE_BYTES = 64  # A code-block has a piece for each layer, or for each pass that ends by itself.
_MOST_PASSES = 64
_SEPARATE_PASSES = 0b101
_MOST_STYLES = 1000


@dataclass(frozen=True)
class Codestream:
    """What the headers of a codestream say."""

    start: int
    size: Size
    components: int
    depth: int
    """Of the first component. It is over 128 if the samples are signed."""
    record_bytes: int
    """What the decoder holds beside the samples."""


def read_codestream(data: bytes) -> Codestream:
    start = _start(data)
    right, bottom, left, top, width, height, _, _, components, depth = struct.unpack_from(
        ">8IHB", data, start + 8
    )
    size, tiles = Size(right - left, bottom - top), -(-right // width) * -(-bottom // height)
    tile = Size(min(width, size.width), min(height, size.height))
    layers, styles = 1, set()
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
    return Codestream(start, size, components, depth + 1, _TILE_BYTES * tiles + components * most)


def palette_columns(data: bytes, start: int) -> int:
    """The decoder makes a whole band of each."""
    place, most = data.find(b"pclr", 0, start), 0
    while place >= 0:
        most, place = max(most, data[place + 6]), data.find(b"pclr", place + 4, start)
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
        shrunk, across, down = levels - resolution, sides & 15, sides >> 4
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
    return ((tile.width - 2 >> across) + 2) * ((tile.height - 2 >> down) + 2)
