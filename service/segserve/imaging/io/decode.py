"""Image files to upright 8-bit pixels, the same that PaddleSeg's cv2.imread gives."""

import io

import cv2
import numpy as np
import simplejpeg
from PIL import Image

from segserve.geometry import Size
from segserve.imaging.arrays import Array
from segserve.imaging.io.header import Header, decoding, open_image
from segserve.imaging.io.metered import damaged

_FLIPS = {2: 1, 3: -1, 4: 0, 6: 1, 7: -1, 8: 0}  # EXIF orientation to cv2.flip's code


# These are the bytes for each pixel, in one pass and in several, in each format's worst case.
_DECODING_BYTES = {"JPEG": (7, 15), "PNG": (8, 36), "BMP": (7, 7)}
_OTHER_FORMATS = 26
_TILE_BYTES = 16


def decoding_bytes(header: Header, file_bytes: int) -> int:
    """The most memory that `decode` holds at once, which may include two copies of the file."""
    per_pixel = _DECODING_BYTES.get(header.format, (_OTHER_FORMATS,) * 2)[header.multipass]
    copies = 0 if header.format == "JPEG" else 2 * file_bytes
    return per_pixel * header.stored.pixels + _TILE_BYTES * header.block_pixels + copies


def decode(data: bytes, header: Header, grey: bool, least: Size | None) -> Array:
    """(height, width, 3) in RGB, or (height, width, 1). A JPEG may be shrunk, but not below `least`."""
    orientation = header.orientation
    if header.spans:
        data = b"".join(memoryview(data)[span] for span in header.spans)
    # OpenCV multiplies a TIFF's colours by its alpha, and lacks the newer formats in some builds.
    plain_tiff = header.format == "TIFF" and not header.mode.endswith(("A", "a", "X"))
    plain_tiff &= header.compression not in ("zstd", "lzma", "webp")
    if header.format == "JPEG" and header.mode != "CMYK":
        pixels = _jpeg(data, header, grey, least)
    elif header.format in ("JPEG", "PNG", "BMP") or plain_tiff:
        pixels = _with_opencv(data, header, grey)
    else:
        pixels = _with_pillow(data, header, grey)
    if orientation > 4:
        pixels = cv2.transpose(pixels)
    if orientation in _FLIPS:
        pixels = cv2.flip(pixels, _FLIPS[orientation], pixels)
    return pixels.reshape(*pixels.shape[:2], -1)


def _jpeg(data: bytes, header: Header, grey: bool, least: Size | None) -> Array:
    """simplejpeg gives the same pixels as OpenCV, and is faster."""
    smaller = {}
    # libjpeg can also shrink by other eighths, but those are slower than a whole decode.
    for factor in (2, 4, 8) if least else ():
        if least and least.fits(Size(*(side // factor for side in header.size))):
            width, height = (-(-side // factor) for side in header.stored)
            smaller = {"min_width": width, "min_height": height}
    try:
        pixels: Array = simplejpeg.decode_jpeg(data, "GRAY" if grey else "RGB", **smaller)
    except ValueError as error:
        if "premature end" in str(error).lower():
            raise damaged("JPEG", error) from None
        # simplejpeg also refuses harmless flaws that cameras write, and rare chroma layouts.
        return _with_opencv(data, header, grey)
    return pixels


def _with_opencv(data: bytes, header: Header, grey: bool) -> Array:
    flags = (cv2.IMREAD_GRAYSCALE if grey else cv2.IMREAD_COLOR) | cv2.IMREAD_IGNORE_ORIENTATION
    try:
        pixels = cv2.imdecode(np.frombuffer(data, np.uint8), flags)
    except cv2.error as error:
        raise damaged(header.format, error.err) from None
    if pixels is None or pixels.shape[:2] != header.stored.shape:
        raise damaged(header.format, "its pixels cannot be decoded")
    return pixels if grey else cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB, pixels)


def _with_pillow(data: bytes, header: Header, grey: bool) -> Array:
    with decoding(header.format):
        image = open_image(io.BytesIO(data), header.format)
        if image.mode.startswith("I;16"):  # convert() would clip 16-bit samples.
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        image = image.convert("RGB")  # Rebinding frees the decoder and its copies of the pixels.
        pixels = np.array(image)
    return cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY) if grey else pixels
