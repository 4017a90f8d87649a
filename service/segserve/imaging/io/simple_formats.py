"""The formats that need few guards: BMP, GIF, Netpbm and WebP."""

from segserve.geometry import Size
from segserve.imaging.io.bands import Bands
from segserve.imaging.io.decoders import MOST_READS, damaged
from segserve.imaging.io.formats import NETPBM
from segserve.imaging.io.image_file import ImageFile
from segserve.imaging.io.meaning import Meaning
from segserve.system.limits import MB
from segserve.work import Work


class Bmp(ImageFile):
    """A Windows bitmap."""

    format = "BMP"
    by_opencv = True
    decoder_pixel_bytes = 7


class Gif(ImageFile):
    """The first frame of a GIF."""

    format = "GIF"


class Netpbm(ImageFile):
    """A PBM, PGM or PPM."""

    format = "PPM"
    by_opencv = True

    def _read_header(self, context: Work) -> None:
        super()._read_header(context)
        found = NETPBM.match(self.data)
        white = int(found[1]) if found and found[1] else 255
        if self.data[1:2] in b"23" and white < 256:
            white = 255  # OpenCV scales such samples by itself, where they are written as text.
        self.meaning = Meaning(Bands.of_picture(self.mode != "RGB", False, white))


class WebP(ImageFile):
    """A WebP, or the first frame of an animated one."""

    format = "WEBP"

    def _read_header(self, context: Work) -> None:
        # libwebp allocates two canvases as it opens a file. Larger ones than this stay untouched.
        context.reserve(32 * MB)
        super()._read_header(context)
        self.decoder_extra_bytes = webp_table_bytes(_lossless_bytes(self.data), self.stored)


def webp_table_bytes(stream_bytes: int, size: Size) -> int:
    """The most that libwebp's Huffman tables take for a lossless stream of this length.

    The stream has groups of codes, and only decoding it would tell how many. libwebp keeps the
    first thousand, and beyond those one for each block of 4 by 4 pixels at most. A group's tables
    take up to 21 KB, and the shortest group, of 20 bits, takes 2.4 KB for each of its bytes.
    """
    blocks = (size.width // 4 + 1) * (size.height // 4 + 1)
    groups = min(1000 + blocks, 65_536)
    return min(21_000 * groups, 2400 * stream_bytes)


def _lossless_bytes(webp: bytes) -> int:
    """The length of the first frame's lossless chunk, which holds its pixels or only its alpha."""
    start = 12
    longest = 0
    for _ in range(MOST_READS):
        name = webp[start : start + 4]
        length = int.from_bytes(webp[start + 4 : start + 8], "little")
        if name in (b"VP8L", b"ALPH"):
            longest = max(longest, length)
        if name in (b"VP8L", b"VP8 ", b""):
            return longest
        if name == b"ANMF":  # A frame's own chunks follow its heading.
            start += 24
        else:
            start += 8 + length + length % 2
    raise damaged("WEBP", f"it has over {MOST_READS} chunks")
