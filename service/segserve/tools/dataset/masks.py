"""Reads true masks as they are stored: as numbers, as colours, or as numbers with a palette."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image

from segserve.context import RequestContext
from segserve.errors import DamagedImage, UnsupportedImage
from segserve.geometry import Size, Window
from segserve.imaging.arrays import Array
from segserve.imaging.classes import Color
from segserve.imaging.geo.extra import has_geo
from segserve.imaging.io import heif_plugin  # noqa: F401  Image.open then reads HEIC too.
from segserve.imaging.io.opening import open_source, tiff_tags_of
from segserve.imaging.io.tiff_tags import TiffTags
from segserve.scheduling.memory import MemoryBudget
from segserve.scheduling.scheduler import Scheduler

GREY = 0x010101
"""A grey level times this is its colour."""
BLANK = -(2**31)
"""Stands for NaN, and for a nodata value that is no such number."""

_UNLIMITED = Scheduler(1, MemoryBudget(math.inf, 0))
_MOST_COLORS = 4096
_BAND = 1 << 18


@dataclass(frozen=True)
class Shade:
    """What some pixels of a mask hold. A colour has no number, and a 16-bit number no colour."""

    number: int | None
    color: int | None


def pack(color: Color) -> int:
    """A colour as the number 0xRRGGBB."""
    return int.from_bytes(bytes(color))


def is_jpeg(path: Path) -> bool:
    return path.suffix.lower() in (".jpg", ".jpeg")


def shades_in(path: Path) -> frozenset[Shade]:
    with _opened(path) as image:
        if image.mode == "P":
            palette = _palette(image)
            return frozenset(Shade(i, int(palette[i])) for i in _present(image))
        if image.mode == "L":
            return frozenset(Shade(level, level * GREY) for level in _present(image))
        if image.mode != "RGB":
            return frozenset(Shade(n, None) for n in np.unique(_numbers(image)).tolist())
        counted = image.getcolors(_MOST_COLORS)
        if not counted:
            raise UnsupportedImage(
                f"the mask {path} has over {_MOST_COLORS} colours, like a photo; "
                "give the images first, and then their masks"
            )
        colors = [pack(color) for _, color in counted]  # type: ignore[arg-type]
        return frozenset(Shade(None if c % GREY else c // GREY, c) for c in colors)


def read_truth(path: Path, classes: dict[int, int], by_color: bool) -> Array:
    """A mask's class ids. `classes` has the id for each of its numbers, or of its colours."""
    values, ids = np.array(sorted(classes.items())).T
    with _opened(path) as image:
        truth = np.empty((image.height, image.width), np.int32)
        step = max(1, _BAND // image.width)
        for top in range(0, image.height, step):  # searchsorted widens each value to 8 bytes.
            band = image.crop((0, top, image.width, min(top + step, image.height)))
            stored = _colors(band) if by_color else _numbers(band)
            truth[top : top + step] = ids.take(values.searchsorted(stored), mode="clip")
    return truth


def check_size(mask: Path, size: Size) -> None:
    with _readable(mask), _any_image(mask, decode=False) as image:
        found = Size(*image.size)
    if found != size:
        raise UnsupportedImage(
            f"it is {size} upright, and its mask {mask} is {found}; give masks of their images' sizes"
        )


def likely_size(photo: Path) -> Size | None:
    """The upright size of a JPEG or PNG, at little cost. Other photos are checked as they run."""
    with suppress(Exception), Image.open(photo, formats=("JPEG", "PNG")) as image:
        if "Raw profile type exif" not in image.info:
            # The PNG plugin's own getexif decodes the whole image.
            turned = Image.Image.getexif(image).get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
            return Size(image.height, image.width) if turned else Size(image.width, image.height)
    return None


@contextmanager
def _readable(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise DamagedImage(f"the mask {path} cannot be read ({error})") from None


def declared_nodata(path: Path) -> int | None:
    """The value that a raster says is no label."""
    with _readable(path):
        tags = _tiff_tags(path)
    nodata = tags.bands.nodata if tags else None
    if nodata is None:
        return None
    return int(nodata) if abs(nodata) < 2**31 and nodata % 1 == 0 else BLANK


def _context() -> RequestContext:
    """Masks are read outside any request, and what they take is counted with their images."""
    return RequestContext(_UNLIMITED)


def _tiff_tags(path: Path) -> TiffTags | None:
    try:
        return tiff_tags_of(path, None, _context())
    except UnsupportedImage:
        raise UnsupportedImage(f"the mask {path} has several pages; save each as a file") from None


def _any_image(path: Path, decode: bool = True) -> Image.Image:
    """A GIS writes whole numbers in types that Pillow lacks, such as float64."""
    tags = _tiff_tags(path)
    if not (tags and tags.obstacle):
        return Image.open(path)
    if not decode:
        return Image.new("1", tags.size)
    if not has_geo() and tags.bands.count == 1:
        numbers, nodata = np.asarray(Image.open(path)), tags.bands.nodata
    else:
        source = open_source(path, _context())
        if source.bands.count > 1:
            raise UnsupportedImage(
                f"the mask {path} has {tags.obstacle}; save one band of class ids"
            )
        numbers = source.stored_samples((0,), Window.whole(source.size))[..., 0]
        nodata = source.meaning.stored.nodata
    blank = np.isnan(numbers) | ((numbers == nodata) & (declared_nodata(path) == BLANK))
    numbers = np.where(blank, 0, numbers)
    if np.abs(numbers).max() >= 2**31 or (numbers.dtype.kind == "f" and (numbers % 1).any()):
        raise UnsupportedImage(
            f"the mask {path} holds floats that are not class ids; save whole numbers"
        )
    return Image.fromarray(np.where(blank, BLANK, numbers.astype(np.int32)).astype(np.int32))


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    """The mask without its alpha, in a mode that has one number or one colour for each pixel."""
    with _readable(path), _any_image(path) as file:
        image: Image.Image = file
        # Pillow keeps only the high byte of such samples, which is 0 for every small id.
        deep = len(file.getbands()) > 1 and any(
            ";16" in str(tile.args) for tile in getattr(file, "tile", ())
        )
        if deep or file.mode in ("F", "CMYK", "LAB", "HSV", "YCbCr", "PA"):
            what = "16-bit colours" if deep else {"F": "floats"}.get(file.mode, file.mode)
            raise UnsupportedImage(
                f"the mask {path} holds {what}; save class ids, as palette or grey"
            )
        if file.mode in ("LA", "RGBA"):
            image = file.convert(file.mode[:-1])
            if image.getcolors(1) and not file.getchannel("A").getcolors(1):
                raise UnsupportedImage(
                    f"the mask {path} is drawn in its alpha alone; save that channel as grey"
                )
        yield image


def _present(image: Image.Image) -> list[int]:
    return [value for value, pixels in enumerate(image.histogram()) if pixels]


def _palette(image: Image.Image) -> Array:
    entries = [*(image.getpalette() or ()), *[0] * 768][:768]
    return _packed(np.reshape(entries, (256, 3)))


def _numbers(image: Image.Image) -> Array:
    numbers = np.asarray(image)
    if image.mode == "1":
        return np.where(numbers, 1, 0)
    return numbers[..., 0] if numbers.ndim == 3 else numbers


def _colors(image: Image.Image) -> Array:
    if image.mode == "P":
        return _palette(image).take(np.asarray(image))
    return _packed(np.asarray(image.convert("RGB")))


def _packed(colors: Array) -> Array:
    red, green, blue = np.moveaxis(colors.astype(np.int32), -1, 0)
    packed: Array = red << 16 | green << 8 | blue
    return packed
