"""PNG: the chunks that describe its pixels, and those that no decoder should see.

A few kilobytes of compressed text can inflate to gigabytes, in Pillow and in libpng alike.
"""

import struct
import zlib
from dataclasses import dataclass

from segserve.imaging.io.bands import Bands
from segserve.imaging.io.decoders import MOST_READS, MeteredFile, damaged
from segserve.imaging.io.image_file import ImageFile
from segserve.imaging.io.meaning import Meaning
from segserve.system.limits import MB
from segserve.work import Work

_SIGNATURE = 8
_TEXT = (b"tEXt", b"zTXt", b"iTXt")
_EXIF_KEYWORDS = (b"Raw profile type exif\0", b"XML:com.adobe.xmp\0", b"exif\0")
_INFLATED_TEXT = 8 * MB  # Pillow stops at a megabyte, and holds it as bytes and as wide text.
_EMPTY_IDAT = bytes(4) + b"IDAT" + zlib.crc32(b"IDAT").to_bytes(4)
_MOST_SPANS = 1000
_PHYS_BYTES = 21


class Png(ImageFile):
    """A PNG, or the first frame of an animated one."""

    format = "PNG"
    by_opencv = True
    decoder_pixel_bytes = 8

    def _read_header(self, context: Work) -> None:
        chunks = _read_chunks(self.data, context)
        self._read_with_pillow(MeteredFile(chunks.metadata, self.format, context), context)
        self.spans = chunks.spans
        self.profile = _inflated_profile(self.data[chunks.profile]) if chunks.profile else None
        if chunks.animated:
            self.decoder_pixel_bytes = 36  # OpenCV then keeps several frames.

        depth, color_type = chunks.metadata[24:26]
        clear = self.data[chunks.transparent_color] if chunks.transparent_color else b""
        # The decoders look a palette's colours and alpha up by themselves.
        alpha = color_type in (4, 6) or (color_type == 3 and bool(clear))
        bands = Bands.of_picture(color_type in (0, 4), alpha, 65535 if depth == 16 else 255)
        transparent = None
        if not alpha and len(clear) == 2 * bands.count:
            widening = 255 // (2**depth - 1) if depth < 8 else 1
            transparent = tuple(widening * value for (value,) in struct.iter_unpack(">H", clear))
        self.meaning = Meaning(bands, transparent=transparent)


@dataclass(frozen=True)
class _Chunks:
    """Where a PNG keeps what we need of it."""

    metadata: bytes
    """A PNG with no pixels, but with the size and the orientation, wherever the file had them."""
    spans: tuple[slice, ...]
    """The file without its text; empty if it has none."""
    animated: bool
    transparent_color: slice | None
    """The body of the tRNS chunk."""
    profile: slice | None
    """The body of the iCCP chunk."""


def _read_chunks(data: bytes, context: Work) -> _Chunks:
    metadata: dict[bytes, slice] = {}
    spans: list[slice] = []
    others: dict[bytes, slice] = {}
    start, kept_from = _SIGNATURE, 0
    for count in range(MOST_READS):
        name = data[start + 4 : start + 8]
        end = start + 12 + int.from_bytes(data[start : start + 4])
        if end > len(data) or name == b"IEND":
            break
        if not name.isalpha() or len(spans) > _MOST_SPANS:
            raise damaged("PNG", f"there is no valid chunk at byte {start}")
        if name in _TEXT:
            if kept_from < start:
                spans.append(slice(kept_from, start))
            kept_from = end
            for keyword in _EXIF_KEYWORDS:
                if data.startswith(keyword, start + 8):
                    metadata[keyword] = slice(start, end)
        elif name in (b"IHDR", b"eXIf") or (name == b"pHYs" and end - start == _PHYS_BYTES):
            metadata.setdefault(name, slice(start, end))
        elif name in (b"acTL", b"tRNS", b"iCCP"):
            others[name] = slice(start + 8, end - 4)
        if count % 4096 == 4095:
            context.check_cancelled()
        start = end
    else:
        raise damaged("PNG", f"it has over {MOST_READS} chunks")
    if len(metadata.keys() - {b"pHYs"}) > 1:
        context.reserve(sum(_INFLATED_TEXT + 2 * (s.stop - s.start) for s in metadata.values()))
    return _Chunks(
        b"".join([data[:_SIGNATURE], *(data[part] for part in metadata.values()), _EMPTY_IDAT]),
        (*spans, slice(kept_from, None)) if spans else (),
        b"acTL" in others,
        others.get(b"tRNS"),
        others.get(b"iCCP"),
    )


def _inflated_profile(chunk: bytes) -> bytes | None:
    """The ICC profile in an iCCP chunk, unless it is broken or absurdly large."""
    inflater = zlib.decompressobj()
    try:
        profile = inflater.decompress(chunk.partition(b"\0")[2][1:], MB)
    except zlib.error:
        return None
    return profile if inflater.eof else None
