"""A PNG writer on ISA-L's deflate, which is about ten times faster on masks than libpng's."""

import struct
from collections.abc import Sequence

import numpy as np
from isal import isal_zlib

from segserve.imaging.arrays import Array
from segserve.imaging.classes import Color

_COLOR_TYPES = {1: 0, 3: 2, 4: 6}  # The keys are channel counts.
_PALETTE, _FILTER_UP = 3, 2
_BAND = 1 << 20


def encode(image: Array, palette: Sequence[Color] = ()) -> bytes:
    """Grey of 8 or 16 bits, RGB, RGBA, or indices into `palette`."""
    height, width = image.shape[:2]
    color_type = _PALETTE if palette else _COLOR_TYPES[image.shape[2] if image.ndim == 3 else 1]
    header = struct.pack(">IIBBxxx", width, height, 8 * image.itemsize, color_type)
    parts = [b"\x89PNG\r\n\x1a\n", *_chunk(b"IHDR", header)]
    if palette:
        parts += _chunk(b"PLTE", np.array(palette, np.uint8).tobytes())

    big_endian = np.ascontiguousarray(image, image.dtype.newbyteorder(">"))
    rows = big_endian.reshape(height, -1).view(np.uint8)
    step = max(1, _BAND // rows.shape[1])
    filtered = np.full((min(step, height), rows.shape[1] + 1), _FILTER_UP, np.uint8)
    deflate = isal_zlib.compressobj(1)
    for top in range(0, height, step):
        band = rows[top : top + step]
        np.subtract(band[0], rows[top - 1] if top else 0, out=filtered[0, 1:])
        np.subtract(band[1:], band[:-1], out=filtered[1 : len(band), 1:])
        if data := deflate.compress(filtered[: len(band)].data):
            parts += _chunk(b"IDAT", data)
    return b"".join([*parts, *_chunk(b"IDAT", deflate.flush()), *_chunk(b"IEND", b"")])


def _chunk(name: bytes, data: bytes) -> list[bytes]:
    checksum = isal_zlib.crc32(data, isal_zlib.crc32(name))
    return [struct.pack(">I4s", len(data), name), data, struct.pack(">I", checksum)]
