"""Checks of a TIFF directory, which is also the form that EXIF takes."""

import io
import struct

from PIL import ExifTags
from PIL.TiffImagePlugin import ImageFileDirectory_v2

from segserve.context import RequestContext
from segserve.errors import UnsupportedImage
from segserve.system.limits import MB

_Tag = ExifTags.Base
_NUMBER_BYTES = {3: 2, 4: 4, 5: 8, 8: 2, 9: 4, 10: 8, 11: 4, 12: 8, 13: 4, 16: 8, 17: 8, 18: 8}
_BYTES_PER_NUMBER = 200  # Pillow makes Python objects of each number, and a tile of each offset.
_MOST_TAGS = 65_535


def reserve_directory(data: bytes, context: RequestContext) -> None:
    """Reserve what Pillow needs for the first directory, whose tags may all claim the whole file."""
    order, big = "<" if data[:2] == b"II" else ">", 43 in data[2:4]
    pointer, counter, entry = ("8xQ", "Q", "HHQ8x") if big else ("4xI", "H", "HHI4x")
    (start,) = struct.unpack_from(order + pointer, data)
    (tags,) = struct.unpack_from(order + counter, data, start)
    start, width = start + struct.calcsize(counter), struct.calcsize(order + entry)
    tags, total = min(tags, (len(data) - start) // width), 0
    if tags > _MOST_TAGS:
        raise ValueError(f"it claims {tags} tags")
    for _, kind, count in struct.iter_unpack(order + entry, data[start : start + tags * width]):
        size = count * _NUMBER_BYTES.get(kind, 1)
        numbers = count if kind in _NUMBER_BYTES and size <= len(data) else 0
        total += 2 * min(size, len(data)) + _BYTES_PER_NUMBER * numbers
    if total > 4 * len(data) + 256 * MB:
        raise ValueError("its tags claim far more than it holds")
    if total > MB // 4:
        context.reserve(total)


def check(data: bytes, context: RequestContext) -> int:
    """Refuse the TIFFs that decoders read as something else. Returns the pixels in one tile."""
    reserve_directory(data, context)
    big = data[2] == 43  # BigTIFF has a longer header.
    tags, file = ImageFileDirectory_v2(data[: 16 if big else 8]), io.BytesIO(data)
    file.seek(tags.next)
    tags.load(file)
    bands, colors = int(tags.get(_Tag.SamplesPerPixel, 1)), tags.get(_Tag.PhotometricInterpretation)
    bits, formats, extra = (
        set(value) if isinstance(value := tags.get(tag, default), tuple) else {value}
        for tag, default in (
            (_Tag.BitsPerSample, 1),
            (_Tag.SampleFormat, 1),
            (_Tag.ExtraSamples, 0),
        )
    )
    cure = "convert it to RGB or grey with 8 or 16 unsigned bits"
    if formats != {1} or not bits <= {1, 2, 4, 8, 16}:
        kind = "floating-point" if 3 in formats else "signed" if 2 in formats else "unsigned"
        raise UnsupportedImage(f"the TIFF has {max(bits)}-bit {kind} samples; {cure}")
    grey, has_alpha = colors in (0, 1), extra <= {1, 2}
    if bands > (1 if grey else 4 if colors == 5 else 3) + has_alpha and (grey or bands > 4):
        raise UnsupportedImage(f"the TIFF has {bands} bands that are not RGB or grey; {cure}")
    return int(tags.get(_Tag.TileWidth, 0)) * int(tags.get(_Tag.TileLength, 0))
