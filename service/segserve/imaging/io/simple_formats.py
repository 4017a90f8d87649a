"""The formats that need few guards: BMP, GIF and Netpbm."""

from segserve.imaging.io.bands import Bands
from segserve.imaging.io.formats import NETPBM
from segserve.imaging.io.image_file import ImageFile
from segserve.imaging.io.meaning import Meaning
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
