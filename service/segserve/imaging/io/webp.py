"""WebP, and the memory of libwebp's Huffman tables, which the image's size does not tell.

A lossless stream (RFC 9649) has up to 65,536 groups of codes, and libwebp builds the tables of all
of them before the first pixel. The entropy image, which follows the transforms, names the groups.
"""

import math
from contextlib import suppress

from segserve.geometry import Size
from segserve.imaging.io.decoders import MOST_READS, damaged
from segserve.imaging.io.image_file import ImageFile
from segserve.system.limits import MB
from segserve.work import Work

_GROUP_BYTES = 21_000  # The tables of one group take at most this much.
_ANIMATED = 2  # This is a flag of the VP8X chunk.
_PREDICTOR, _COLOR, _PALETTE = 0, 1, 3
_LENGTH_ORDER = (17, 18, 0, 1, 2, 3, 4, 5, 16, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15)
# These code lengths stand for repeats. Each has its count of extra bits, and its least repeat.
_REPEATS = {16: (2, 3), 17: (3, 3), 18: (7, 11)}

Code = list[tuple[int, int]]
"""For each value of the next bits, the symbol that they start with and its length."""


class WebP(ImageFile):
    """A WebP, or the first frame of an animated one."""

    format = "WEBP"

    def _read_header(self, context: Work) -> None:
        # libwebp allocates two canvases as it opens a file. Larger ones than this stay untouched.
        context.reserve(32 * MB)
        super()._read_header(context)
        self.decoder_extra_bytes = table_bytes(self.data, small=8 * MB)


def table_bytes(webp: bytes, small: int) -> int:
    """The most that the first frame's tables take. A loose bound is kept if it is `small`."""
    if webp[:4] != b"RIFF" or webp[12:15] != b"VP8":  # In a TIFF, it may be a bare stream.
        return _loose_bytes(len(webp), blocks=65_536)
    *before, (name, pixels) = _first_frame(webp)
    if len(before) > 1 or (before and name != b"VP8 "):
        return _loose_bytes(len(webp), blocks=65_536)
    if name == b"VP8L":
        sides = int.from_bytes(pixels[1:5], "little")
        size = Size((sides & 0x3FFF) + 1, (sides >> 14 & 0x3FFF) + 1)
        stream = pixels[5:]
    elif before:  # A lossy frame's alpha is a lossless stream, unless its first byte says raw.
        sides = int.from_bytes(pixels[6:10], "little")
        size = Size(sides & 0x3FFF, sides >> 16 & 0x3FFF)
        alpha = before[0][1]
        if not alpha or alpha[0] & 3 == 0:
            return 0
        stream = alpha[1:]
    else:
        return 0
    loose = _loose_bytes(len(stream), _blocks(size, bits=2))
    if loose > small:
        with suppress(ValueError):
            return min(loose, _GROUP_BYTES * _Stream(stream).count_groups(size))
    return loose


def _loose_bytes(stream_bytes: int, blocks: int) -> int:
    """libwebp keeps up to a thousand groups, and of more only those that a block uses.

    The shortest group, of 20 bits, takes 2.4 KB for each of its bytes.
    """
    groups = min(max(1000, blocks), 65_536)
    return min(_GROUP_BYTES * groups, 2400 * stream_bytes)


def _blocks(size: Size, bits: int) -> int:
    side = 1 << bits
    return math.ceil(size.width / side) * math.ceil(size.height / side)


def _first_frame(webp: bytes) -> list[tuple[bytes, memoryview]]:
    """The names and contents of the first frame's chunks of alpha, and last of its pixels."""
    found: list[tuple[bytes, memoryview]] = []
    start = 12
    for _ in range(MOST_READS):
        name = webp[start : start + 4]
        length = int.from_bytes(webp[start + 4 : start + 8], "little")
        if name in (b"VP8L", b"VP8 ", b""):  # libwebp may read on past the stated length.
            return [*found, (name, memoryview(webp)[start + 8 :])]
        if name == b"ALPH" and len(found) < 2:
            found.append((name, memoryview(webp)[start + 8 : start + 8 + length]))
        if name == b"ANMF" and webp[20] & _ANIMATED:  # A frame's own chunks follow its heading.
            start += 24
        else:
            start += 8 + length + length % 2
    raise damaged("WEBP", f"it has over {MOST_READS} chunks")


class _Stream:
    """Reads the start of a lossless stream. It raises ValueError if that is damaged or too long.

    It need not notice all damage, since libwebp stops there before it builds the groups.
    """

    def __init__(self, data: memoryview) -> None:
        self._data = data
        self._position = 0
        self._reads = 0

    def count_groups(self, size: Size) -> int:
        seen = set()
        while self._bits(1):
            transform = self._bits(2)
            if transform in seen:
                raise ValueError("a transform is repeated")
            seen.add(transform)
            if transform in (_PREDICTOR, _COLOR):
                self._read_image(_blocks(size, self._bits(3) + 2))
            elif transform == _PALETTE:
                colors = self._bits(8) + 1
                self._read_image(colors)
                # With few colours, several pixels are packed into one.
                packed = next(n for n in (8, 4, 2, 1) if colors <= 2 ** (8 // n))
                size = Size(math.ceil(size.width / packed), size.height)
        self._cache_size()
        if not self._bits(1):
            return 1
        return self._read_image(_blocks(size, self._bits(3) + 2)) + 1

    def _read_image(self, pixels: int) -> int:
        """Pass over a sub-image. Returns the highest number that a pixel's red and green make."""
        alphabets = (280 + self._cache_size(), 256, 256, 256, 40)
        green, red, blue, alpha, distance = (self._code(alphabet) for alphabet in alphabets)
        highest = 0
        while pixels > 0:
            self._reads += 1
            if self._reads > MOST_READS:
                raise ValueError("the sub-images are too large to read quickly")
            symbol = self._symbol(green)
            if symbol < 256:
                highest = max(highest, self._symbol(red) << 8 | symbol)
                self._symbol(blue)
                self._symbol(alpha)
                pixels -= 1
            elif symbol < 280:  # These and the cache's symbols only repeat earlier pixels.
                pixels -= self._number(symbol - 256)
                self._number(self._symbol(distance))
            else:
                pixels -= 1
        return highest

    def _cache_size(self) -> int:
        return 1 << self._bits(4) if self._bits(1) else 0

    def _number(self, prefix: int) -> int:
        """A length or a distance."""
        if prefix < 4:
            return prefix + 1
        extra = (prefix - 2) // 2
        return ((2 + prefix % 2) << extra) + self._bits(extra) + 1

    def _code(self, alphabet: int) -> Code:
        if self._bits(1):  # A simple code lists its one or two symbols.
            has_two = self._bits(1)
            symbols = [self._bits(8 if self._bits(1) else 1)]
            if has_two:
                symbols.append(self._bits(8))
            return _canonical({symbol: 1 for symbol in symbols if symbol < alphabet})
        of_lengths = _canonical({n: self._bits(3) for n in _LENGTH_ORDER[: self._bits(4) + 4]})
        stated = 2 + self._bits(2 + 2 * self._bits(3)) if self._bits(1) else alphabet
        lengths: list[int] = []
        previous = 8
        while stated and len(lengths) < alphabet:
            stated -= 1
            length = self._symbol(of_lengths)
            if length in _REPEATS:
                extra, least = _REPEATS[length]
                lengths += [previous if length == 16 else 0] * (least + self._bits(extra))
            else:
                lengths.append(length)
                previous = length or previous
        return _canonical(dict(enumerate(lengths[:alphabet])))

    def _symbol(self, code: Code) -> int:
        if len(code) == 1:
            return code[0][0]
        symbol, length = code[self._peek() % len(code)]
        self._position += length
        return symbol

    def _bits(self, count: int) -> int:
        value = self._peek() % (1 << count)
        self._position += count
        return value

    def _peek(self) -> int:
        """The next 25 bits or more, with the first as the lowest."""
        start = self._position >> 3
        if start >= len(self._data):
            raise ValueError("the stream is cut short")
        return int.from_bytes(self._data[start : start + 4], "little") >> (self._position & 7)


def _canonical(lengths: dict[int, int]) -> Code:
    """The canonical Huffman code with these lengths. A code's only symbol takes no bits."""
    used = sorted((length, symbol) for symbol, length in lengths.items() if length)
    if not used:
        raise ValueError("a code has no symbols")
    if len(used) == 1:
        return [(used[0][1], 0)]
    longest = used[-1][0]
    code = [(0, 0)] * 2**longest
    start = 0
    for length, symbol in used:
        count = 2 ** (longest - length)
        backwards = int(f"{start:0{longest}b}"[::-1], 2)
        code[backwards :: 2**length] = [(symbol, length)] * count
        start += count
    return code
