"""Image files to upright pixels: the bytes that PaddleSeg's cv2.imread gives, or the samples."""

import io

import cv2
import numpy as np
import simplejpeg
from PIL import ExifTags, Image

from segserve.errors import DamagedImage, UnsupportedImage
from segserve.geometry import Size
from segserve.imaging.arrays import Array
from segserve.imaging.geo.extra import INSTALL
from segserve.imaging.io import jpeg_scans, tiff_meaning
from segserve.imaging.io.header import Header, open_image
from segserve.imaging.io.metered import damaged, decoding
from segserve.imaging.io.tiff_tags import TiffTags, with_tags

_Tag = ExifTags.Base
_FLIPS = {2: 1, 3: -1, 4: 0, 6: 1, 7: -1, 8: 0}  # EXIF orientation to cv2.flip's code
_RESTARTS = b"\xff\xdd"  # A JPEG with this marker has restart markers in its scans.
# Before 4.12, OpenCV writes into other memory when a JPEG 2000's header is damaged (CVE-2025-53644).
OPENCV_READS_JPEG2000 = tuple(map(int, cv2.__version__.split(".")[:2])) >= (4, 12)
_BY_OPENCV = ("JPEG", "PNG", "BMP", "PPM", *["JPEG2000"] * OPENCV_READS_JPEG2000)
# These are the bytes for each pixel, in one pass and in several, in each format's worst case.
_DECODING_BYTES = {"JPEG": (7, 15), "PNG": (8, 36), "BMP": (7, 7), "JPEG2000": (44, 44)}
_OTHER_FORMATS = 26
_SAMPLE_BYTES = 16  # Reading the samples takes this much more for each pixel.


def decoding_bytes(header: Header, file_bytes: int, samples: bool) -> int:
    """The most memory that decoding holds at once, which may include two copies of the file."""
    per_pixel = _DECODING_BYTES.get(header.format, (_OTHER_FORMATS,) * 2)[header.multipass]
    copies = 0 if header.format == "JPEG" else 2 * file_bytes
    return (
        (per_pixel + _SAMPLE_BYTES * samples) * header.stored.pixels + header.extra_bytes + copies
    )


def decode(data: bytes, header: Header, grey: bool, least: Size | None = None) -> Array:
    """(height, width, 3) in RGB, or (height, width, 1). A JPEG may be shrunk, but not below `least`."""
    data = _without_text(data, header)
    if header.format == "JPEG":
        pixels = _jpeg(data, header, grey, least)
    elif header.format in _BY_OPENCV:
        pixels = _bytes_with_opencv(data, header, grey)
    else:
        pixels = _with_pillow(data, header, "RGB")
        pixels = cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY) if grey else pixels
    return _upright(pixels, header.orientation)


def decode_samples(data: bytes, header: Header, indexes: tuple[int, ...]) -> Array:
    """These stored bands, as (height, width, bands)."""
    bands = header.meaning.stored
    if bands.white != 255:
        if header.format == "JPEG2000" and not OPENCV_READS_JPEG2000:
            raise UnsupportedImage(
                "a JPEG 2000 of over 8 bits needs OpenCV 4.12 or later; convert it to a PNG or a TIFF"
            )
        whole = _with_opencv(_without_text(data, header), header, cv2.IMREAD_UNCHANGED)
        whole = _upright(whole, header.orientation)
        if whole.shape[2] < bands.count or whole.dtype != bands.dtype:
            raise _needs_gdal("a rare layout of samples")
        order = (0, -1) if len(bands.colors) == 1 else (2, 1, 0, -1)
        return whole[..., [order[index] for index in indexes]]
    parts = [decode(data, header, len(bands.colors) == 1)] if indexes != (bands.alpha,) else []
    if bands.alpha in indexes:
        with_alpha = _with_pillow(_without_text(data, header), header, "RGBA")
        parts.append(_upright(with_alpha[..., 3].copy(), header.orientation))
    if indexes == (bands.alpha,):
        return parts[0]
    return np.concatenate(parts, axis=2)[..., list(indexes)]


def tiff_decoding_bytes(tags: TiffTags, file_bytes: int) -> int:
    """The most memory that `decode_tiff` holds at once."""
    count, size = tags.bands.count, tags.bands.dtype.itemsize
    # Pillow holds two images of four bytes a pixel, and OpenCV widens a block to four bands.
    per_pixel = 8 + 3 * count if tags.needs_pillow else 2 * count * size
    block = 9 * size * tags.block.pixels + tags.block_bytes
    return per_pixel * tags.stored.pixels + block + 2 * file_bytes


def decode_tiff(data: bytes, tags: TiffTags, indexes: tuple[int, ...]) -> Array:
    """These stored bands, upright, of a TIFF that has no obstacle."""
    bands, data = tags.bands, _as_plain_tiff(data, tags)
    header = Header("TIFF", "", tags.stored, tags.meaning)
    if tags.needs_pillow:
        whole = _with_pillow(data, header, ("L", "LA", "RGB", "RGBA")[bands.count - 1])
    else:
        try:
            whole = np.atleast_3d(_with_opencv(data, header, cv2.IMREAD_UNCHANGED))
        except DamagedImage:
            if tags.compression:
                raise _needs_gdal(f"{tags.compression} compression") from None
            raise
        if whole.shape[2] != bands.count or whole.dtype != bands.dtype:
            raise _needs_gdal("a rare layout of samples")
        if bands.count > 1:
            swap = cv2.COLOR_BGR2RGB if bands.count == 3 else cv2.COLOR_BGRA2RGBA
            whole = cv2.cvtColor(whole, swap, whole)
    if bands.white and bands.white < 255:  # Both libraries widen packed samples to bytes.
        whole //= 255 // bands.white
    whole = _upright(whole, tags.orientation)
    return whole if indexes == tuple(range(bands.count)) else whole.take(indexes, axis=2)


def _as_plain_tiff(data: bytes, tags: TiffTags) -> bytes:
    """The page, labelled as upright grey or RGB, so that no library interprets its samples."""
    count = tags.bands.count
    changes: dict[int, int | None] = {
        _Tag.Orientation: None,
        _Tag.XMLPacket: None,  # Pillow also finds an orientation here.
        _Tag.ColorMap: None,
        _Tag.ExtraSamples: tiff_meaning.STRAIGHT_ALPHA if count in (2, 4) else None,
    }
    if tags.photometric not in (tiff_meaning.YCBCR, tiff_meaning.LAB):
        plain = tiff_meaning.GREY if count < 3 else tiff_meaning.RGB
        changes[_Tag.PhotometricInterpretation] = plain
    if tags.block == tags.stored:  # The file may claim far more rows, which would be allocated.
        changes[_Tag.RowsPerStrip] = None
    return with_tags(data, tags.offset, changes)


def _needs_gdal(cause: str) -> UnsupportedImage:
    return UnsupportedImage(f"the image has {cause}; as a TIFF, the geo extra reads it: {INSTALL}")


def _without_text(data: bytes, header: Header) -> bytes:
    return b"".join(memoryview(data)[span] for span in header.spans) if header.spans else data


def _upright(pixels: Array, orientation: int) -> Array:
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
        if header.mode != "CMYK":  # For those it only shows that the file is whole.
            return pixels
        del pixels
    except ValueError as error:
        if "premature end" in str(error).lower():
            data = _completed(data, header, error)
    # simplejpeg also refuses harmless flaws that cameras write, and rare chroma layouts.
    return _bytes_with_opencv(data, header, grey)


def _completed(data: bytes, header: Header, error: ValueError) -> bytes:
    """A JPEG that lacks only its end marker, with one. If it lacks more, this raises."""
    for ended in jpeg_scans.with_end_marker(data) if header.all_scans else ():
        try:
            simplejpeg.decode_jpeg(ended, "RGB", min_factor=8, min_width=1, min_height=1)
            return ended
        except ValueError as again:
            # Only the first flaw is reported, and this one also comes before a missing restart.
            if "extraneous bytes before marker 0xd9" in str(again) and _RESTARTS not in data:
                return ended
    raise damaged("JPEG", error) from None


def _bytes_with_opencv(data: bytes, header: Header, grey: bool) -> Array:
    if header.format == "JPEG2000" and len(header.meaning.stored.colors) == 1 and not grey:
        # OpenCV cannot make colours of a grey codestream that has no boxes around it.
        return cv2.cvtColor(_bytes_with_opencv(data, header, grey=True), cv2.COLOR_GRAY2RGB)
    flags = (cv2.IMREAD_GRAYSCALE if grey else cv2.IMREAD_COLOR) | cv2.IMREAD_IGNORE_ORIENTATION
    pixels = _with_opencv(data, header, flags)
    return pixels if grey else cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB, pixels)


def _with_opencv(data: bytes, header: Header, flags: int) -> Array:
    try:
        pixels = cv2.imdecode(np.frombuffer(data, np.uint8), flags)
    except cv2.error as error:
        raise damaged(header.format, error.err) from None
    if pixels is None or pixels.shape[:2] != header.stored.shape:
        raise damaged(header.format, "its pixels cannot be decoded")
    return pixels


def _with_pillow(data: bytes, header: Header, mode: str) -> Array:
    with decoding(header.format):
        image = open_image(io.BytesIO(data), header.format)
        if image.mode.startswith("I;16"):  # convert() would clip 16-bit samples.
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        if image.mode.endswith("a"):  # Its colours are premultiplied.
            image = image.convert(image.mode.upper())
        image = image.convert(mode)  # Rebinding frees the decoder and its copies of the pixels.
        return np.array(image)
