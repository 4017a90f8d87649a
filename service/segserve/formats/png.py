"""A PNG writer on ISA-L's deflate, which is about ten times faster on masks than libpng's."""

import struct
from collections.abc import Iterator, Sequence

import numpy as np
from isal import isal_zlib

from segserve.formats.signature import SIGNATURE
from segserve.imaging.arrays import Array
from segserve.imaging.classes import Color
from segserve.imaging.io.print_size import Dpi

_COLOR_TYPES = {1: 0, 3: 2, 4: 6}  # The keys are channel counts.
_PALETTE, _FILTER_UP = 3, 2
_INCH = 0.0254
_BAND = 1 << 18  # A band of this many bytes stays in the CPU's cache between filter and deflate.


def encode(
    image: Array,
    palette: Sequence[Color] = (),
    profile: bytes | None = None,
    dpi: Dpi | None = None,
    clear: int | None = None,
) -> Iterator[bytes]:
    """Grey of 8 or 16 bits, RGB, RGBA, or indices into `palette`, of which `clear` is transparent."""
    height, width = image.shape[:2]
    color_type = _PALETTE if palette else _COLOR_TYPES[image.shape[2] if image.ndim == 3 else 1]
    header = struct.pack(">IIBBxxx", width, height, 8 * image.itemsize, color_type)
    software = _chunk(b"tEXt", f"Software\0{SIGNATURE}".encode())
    yield b"\x89PNG\r\n\x1a\n" + _chunk(b"IHDR", header) + software
    if profile:
        yield _chunk(b"iCCP", b"ICC profile\0\0" + isal_zlib.compress(profile))
    if dpi:
        yield _chunk(b"pHYs", struct.pack(">IIB", *(round(dots / _INCH) for dots in dpi), 1))
    if palette and clear is not None:
        colors = np.array(palette, np.uint8).tobytes().ljust(3 * (clear + 1), b"\0")
        yield _chunk(b"PLTE", colors) + _chunk(b"tRNS", b"\xff" * clear + b"\0")
    elif palette:
        yield _chunk(b"PLTE", np.array(palette, np.uint8).tobytes())
    row_bytes = image[0].nbytes
    step = max(1, _BAND // row_bytes)
    filtered = np.full((min(step, height), row_bytes + 1), _FILTER_UP, np.uint8)
    deflate = isal_zlib.compressobj(1)
    above = np.zeros(row_bytes, np.uint8)
    for top in range(0, height, step):
        big_endian = np.ascontiguousarray(image[top : top + step], image.dtype.newbyteorder(">"))
        band = big_endian.reshape(len(big_endian), -1).view(np.uint8)
        np.subtract(band[0], above, out=filtered[0, 1:])
        np.subtract(band[1:], band[:-1], out=filtered[1 : len(band), 1:])
        above = band[-1]
        data = deflate.compress(filtered[: len(band)].data)
        if data:
            yield _chunk(b"IDAT", data)
    yield _chunk(b"IDAT", deflate.flush()) + _chunk(b"IEND", b"")


def _chunk(name: bytes, data: bytes) -> bytes:
    checksum = isal_zlib.crc32(data, isal_zlib.crc32(name))
    return b"".join([struct.pack(">I4s", len(data), name), data, struct.pack(">I", checksum)])
