"""Opening an image: which reader it gets, and what its sidecars add."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from mmap import ACCESS_READ, mmap
from pathlib import Path

import cv2
import numpy as np

from segserve.errors import UnsupportedImage
from segserve.geometry import Size, Window
from segserve.imaging.arrays import Array
from segserve.imaging.geo import sidecars
from segserve.imaging.geo.extra import INSTALL, has_geo
from segserve.imaging.geo.sidecars import Sidecars
from segserve.imaging.io import tiff_meaning
from segserve.imaging.io.bands import Bands
from segserve.imaging.io.formats import format_of
from segserve.imaging.io.heif import Avif, Heic
from segserve.imaging.io.image_file import ImageFile
from segserve.imaging.io.jpeg import Jpeg
from segserve.imaging.io.jpeg2000 import Jpeg2000
from segserve.imaging.io.meaning import Meaning
from segserve.imaging.io.png import Png
from segserve.imaging.io.simple_formats import Bmp, Gif, Netpbm
from segserve.imaging.io.source import Source
from segserve.imaging.io.tiff_directories import is_tiff
from segserve.imaging.io.tiff_tags import Tiff, TiffTags, check_page, read_tags
from segserve.imaging.io.webp import WebP
from segserve.work import Work

Image = bytes | Path | Array
"""A file's bytes, its path, or upright pixels."""

_READERS = {
    reader.format: reader for reader in (Jpeg, Png, WebP, Avif, Heic, Bmp, Gif, Netpbm, Jpeg2000)
}
_NO_GEO = f"only the geo extra reads it; install that: {INSTALL}"


def open_source(
    image: Image,
    context: Work,
    page: int | None = None,
    by_window: Callable[[Size], bool] = lambda size: False,
) -> Source:
    """`by_window` says of a TIFF's size whether the caller would rather not decode all of it."""
    if isinstance(image, np.ndarray):
        check_page(page, 1)
        return ArraySource(image)
    tags = tiff_tags_of(image, page, context)
    if tags:
        return _open_tiff(image, tags, by_window(tags.size), context)
    check_page(page, 1)
    data = _bytes_of(image, context)
    file = _READERS[format_of(data)](data, context)
    beside = Sidecars.of(image)
    _add_nodata(file, beside)
    if beside.places or sidecars.has_geo_box(data, file.format):
        _add_place(file, image, beside, context)
    return file


def _open_tiff(image: bytes | Path, tags: TiffTags, by_window: bool, context: Work) -> Source:
    """Choose the library that can give the samples. The tags alone say what the samples mean."""
    beside = Sidecars.of(image)
    meaning = tiff_meaning.with_roles(tags.meaning, beside.auxiliary.roles)
    tags = replace(tags, meaning=meaning.with_nodata(beside.auxiliary.nodata))
    placed = tags.georeferenced or beside.places
    if placed:  # A georeference is that of the stored rows, so a GIS does not turn them.
        tags = replace(tags, orientation=1)
    masked = tags.mask_block or tags.has_nodata_color or beside.masks
    obstacle = tags.obstacle or ("a mask of its own" if masked else None)
    if obstacle and not has_geo():
        raise UnsupportedImage(
            f"the TIFF has {obstacle}, which only the geo extra reads; install it: {INSTALL}"
        )
    if obstacle and tags.orientation != 1:
        raise UnsupportedImage(
            f"the TIFF has {obstacle}, which is read only in an upright image; save it so"
        )
    # Not every build of OpenCV reads WebP in a TIFF, or every layout of 16 bits.
    suits_gdal = placed or by_window or tags.compression == "WebP" or tags.bands.white == 65535
    if obstacle or (suits_gdal and tags.orientation == 1 and has_geo()):
        from segserve.imaging.geo.raster import Raster

        return Raster(image, tags, beside, context)
    tiff = Tiff(_bytes_of(image, context), tags, context)
    tiff.unread_georeference = _NO_GEO if placed else None
    return tiff


def _bytes_of(image: bytes | Path, context: Work) -> bytes:
    if isinstance(image, bytes):
        return image
    context.reserve(image.stat().st_size)
    return image.read_bytes()


def tiff_tags_of(image: bytes | Path, page: int | None, context: Work) -> TiffTags | None:
    """A file is mapped and not read, since it may be larger than memory."""
    with ExitStack() as stack:
        data: bytes | mmap
        if isinstance(image, bytes):
            data = image
        elif image.is_file() and image.stat().st_size:
            file = stack.enter_context(image.open("rb"))
            if not is_tiff(file.read(4)):
                return None
            data = stack.enter_context(mmap(file.fileno(), 0, access=ACCESS_READ))
        else:
            return None
        return read_tags(data, page, context) if is_tiff(data) else None


def _add_nodata(file: ImageFile, beside: Sidecars) -> None:
    auxiliary = beside.auxiliary
    # The decoders give a palette's colours, and a nodata value is one of its indexes.
    by_index = auxiliary.nodata is not None and file.mode == "P"
    unread = beside.mask
    if (auxiliary.masks or by_index) and file.bands.alpha is None:
        unread = auxiliary.path
    if unread:
        raise UnsupportedImage(
            f"{unread.name} says where the image has data in a way that is read only beside a "
            "TIFF; convert the image, as with gdal_translate"
        )
    if not by_index:
        file.meaning = file.meaning.with_nodata(auxiliary.nodata)


def _add_place(file: ImageFile, image: bytes | Path, beside: Sidecars, context: Work) -> None:
    """Read the georeference that the file is known to have."""
    if not has_geo():
        file.unread_georeference = _NO_GEO
    elif file.orientation != 1 or file.format not in sidecars.DRIVERS:
        file.unread_georeference = (
            "it is not read beside this format, or EXIF's orientation; convert the image "
            "to a GeoTIFF"
        )
    elif isinstance(image, bytes):  # GDAL would follow the files and URLs that it names.
        file.unread_georeference = (
            "that of an upload is read only from a GeoTIFF; convert it, or use segserve segment"
        )
    else:
        from segserve.imaging.geo.raster import read_place

        place = read_place(image, file.format, beside, context)
        file.georeference, file.unread_georeference = place


class ArraySource(Source):
    """The caller's own array. Three or four channels are RGB or RGBA."""

    def __init__(self, array: Array) -> None:
        if not array.size or array.ndim not in (2, 3) or array.dtype.kind not in "uif":
            raise UnsupportedImage(
                f"the array is {array.dtype} {array.shape}; pass numbers as (height, width, bands), "
                "such as uint8 RGB"
            )
        self._array = np.atleast_3d(array)
        self.size = Size(array.shape[1], array.shape[0])
        count, dtype = self._array.shape[2], array.dtype
        colors = {1: (0,), 3: (0, 1, 2), 4: (0, 1, 2)}.get(count, ())
        white = np.iinfo(dtype).max if dtype.kind == "u" else None
        alpha = 3 if count == 4 and white else None
        is_picture = bool(colors) and white == 255
        self.meaning = Meaning(Bands(count, dtype, white, colors, alpha, is_picture))

    def decoding_bytes(self, samples: bool) -> int:
        return 4 * self.size.pixels

    def picture(self, grey: bool, least: Size | None = None) -> Array:
        if self.bands.count == 1:
            rgb = cv2.cvtColor(self._array, cv2.COLOR_GRAY2RGB)
        else:
            rgb = np.ascontiguousarray(self._array[..., :3])
        return cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY)[..., None] if grey else rgb

    def stored_samples(self, indexes: tuple[int, ...], window: Window) -> Array:
        return self._array[window.slices][..., list(indexes)]
