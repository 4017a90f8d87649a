"""What an image file says of itself, read before any pixel is decoded."""

import io
from dataclasses import dataclass
from pathlib import Path

import pi_heif
from PIL import ExifTags, Image
from PIL.TiffImagePlugin import ImageFileDirectory_v2

from segserve.errors import DamagedImage, NotAnImage, OverLimit, UnsupportedImage
from segserve.geometry import Size

FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "HEIF", "TIFF", "BMP", "GIF")
_Tag = ExifTags.Base

Image.init()
pi_heif.register_heif_opener(thumbnails=False, depth_images=False, aux_images=False)


@dataclass(frozen=True)
class Header:
    """An image file's format, size and orientation."""

    format: str
    mode: str
    stored: Size
    orientation: int
    progressive: bool
    compression: str | None

    @property
    def size(self) -> Size:
        """The size once the image is turned upright."""
        return Size(*self.stored.shape) if self.orientation > 4 else self.stored


def read_header(data: bytes) -> Header:
    name = _format_of(data)
    if name == "TIFF":
        _check_samples(data)
    if name == "HEIF":
        _check_length(data)
    image = open_image(data, name)
    # Both TIFF readers turn the image themselves, and Pillow reports the turned size.
    orientation = 1 if name == "TIFF" else orientation_of(image)
    return Header(
        name,
        image.mode,
        Size(*image.size),
        orientation,
        "progressive" in image.info,
        image.info.get("compression"),
    )


def looks_like_image(path: Path) -> bool:
    if Image.EXTENSION.get(path.suffix.lower()) in (*FORMATS, "MPO"):
        return True  # A damaged image must be reported, not skipped.
    try:
        with path.open("rb") as file:
            return bool(_format_of(file.read(48)))
    except (NotAnImage, OSError):
        return False


def _format_of(data: bytes) -> str:
    # AVIF shares its generic brands with HEIF, and "BM" starts many a text, so both need more.
    unconfirmed = {"AVIF": b"avi" not in data[8:48], "BMP": data[15:18] != bytes(3)}
    for name in FORMATS:
        accepts = Image.OPEN[name][1]
        if accepts and accepts(data[:16]) is True and not unconfirmed.get(name):
            return name
    what = "the file is not an image that segserve reads" if data else "the file is empty"
    raise NotAnImage(f"{what}; send a JPEG, PNG, WebP, AVIF, HEIC, TIFF, BMP or GIF")


def open_image(data: bytes, name: str) -> Image.Image:
    # Image.open would call a cut file "not an image", and apply Pillow's pixel limit for ours.
    try:
        return Image.OPEN[name][0](io.BytesIO(data), "")
    except Image.DecompressionBombError as error:
        raise OverLimit("image_too_large", f"{error} Send a smaller image.") from None
    except Exception as error:  # Pillow's plugins raise a dozen types.
        raise damaged(name, error) from None


def damaged(name: str, cause: object) -> DamagedImage:
    return DamagedImage(f"the {name} file is damaged or cut short ({cause}); send the whole file")


def orientation_of(image: Image.Image) -> int:
    try:
        # The PNG plugin's own getexif decodes the whole image.
        read = Image.Image.getexif if image.format == "PNG" else type(image).getexif
        value = read(image).get(_Tag.Orientation)
    except Exception:  # Broken metadata does not spoil the pixels.
        return 1
    return int(value) if value and value in range(1, 9) else 1


def _check_length(data: bytes) -> None:
    """libheif paints the missing tiles of a cut iPhone photo green, and reports nothing."""
    start = 0
    for _ in range(64):
        size, box = int.from_bytes(data[start : start + 4]), data[start + 4 : start + 8]
        start += int.from_bytes(data[start + 8 : start + 16]) if size == 1 else size
        if box == b"mdat" and start > len(data):
            raise damaged("HEIF", f"it has {len(data)} of {start} bytes")


def _check_samples(data: bytes) -> None:
    """Refuse the TIFFs that decoders read as something else without a word."""
    try:
        big = data[2] == 43  # BigTIFF has a longer header.
        tags, file = ImageFileDirectory_v2(data[: 16 if big else 8]), io.BytesIO(data)
        file.seek(tags.next)
        tags.load(file)
        bands, colors = (
            int(tags.get(_Tag.SamplesPerPixel, 1)),
            tags.get(_Tag.PhotometricInterpretation),
        )
        bits, formats, extra = (
            set(value) if isinstance(value := tags.get(tag, default), tuple) else {value}
            for tag, default in (
                (_Tag.BitsPerSample, 1),
                (_Tag.SampleFormat, 1),
                (_Tag.ExtraSamples, 0),
            )
        )
    except Exception as error:
        raise damaged("TIFF", error) from None
    cure = "convert it to RGB or grey with 8 or 16 unsigned bits"
    if formats != {1} or not bits <= {1, 2, 4, 8, 16}:
        kind = "floating-point" if 3 in formats else "signed" if 2 in formats else "unsigned"
        raise UnsupportedImage(f"the TIFF has {max(bits)}-bit {kind} samples; {cure}")
    grey, has_alpha = colors in (0, 1), extra <= {1, 2}
    if bands > (1 if grey else 4 if colors == 5 else 3) + has_alpha and (grey or bands > 4):
        raise UnsupportedImage(f"the TIFF has {bands} bands that are not RGB or grey; {cure}")
