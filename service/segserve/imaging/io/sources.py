"""Opening an image: which reader it gets, and the sources that need no GDAL."""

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
from segserve.imaging.io.bands import Bands
from segserve.imaging.io.decode import decode, decode_samples, decoding_bytes
from segserve.imaging.io.header import Header, read_header, tiff_header
from segserve.imaging.io.source import Source
from segserve.imaging.io.tiff_tags import TiffTags, check_page, is_tiff, read_tags, with_page_first
from segserve.work import Work

Image = bytes | Path | Array
"""A file's bytes, its path, or upright pixels."""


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
    if tags := tiff_tags_of(image, page, context):
        return _open_tiff(image, tags, by_window(tags.size), context)
    check_page(page, 1)
    data = _bytes_of(image, context)
    photo = _Photo(data, read_header(data, context))
    if sidecars.places(image) or sidecars.has_geo_box(data, photo.header.format):
        photo.place(image, context)
    return photo


def _open_tiff(image: bytes | Path, tags: TiffTags, by_window: bool, context: Work) -> Source:
    """GDAL reads what only it can, and else gives the pixels that OpenCV and Pillow give."""
    placed = tags.georeferenced or sidecars.places(image)
    masked = tags.has_mask or sidecars.masks(image)
    obstacle = tags.obstacle or ("a mask of its own" if masked else None)
    # Not every build of OpenCV reads WebP in a TIFF, or every layout of 16 bits.
    suits = placed or by_window or tags.compression == "WebP" or not tags.bands.picture
    # GDAL does not turn an image upright, and neither does a GIS.
    alike = tags.in_rgb and (placed or not tags.turned)
    if not obstacle and not (suits and alike and has_geo()):
        try:
            data = with_page_first(_bytes_of(image, context), tags)
            photo = _Photo(data, tiff_header(data, tags, context))
        except UnsupportedImage:
            obstacle = "a rare layout of samples"
        else:
            if placed:
                photo.place(image, context)
            return photo
    if not has_geo():
        raise UnsupportedImage(
            f"the TIFF has {obstacle}, which only the geo extra reads; install it: {INSTALL}"
        )
    if not alike:
        raise UnsupportedImage(
            f"the TIFF has {obstacle}, which is read only in an upright image of RGB or grey, with "
            "no premultiplied alpha; save it so"
        )
    from segserve.imaging.geo.raster import Raster

    return Raster(image, tags, context)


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


class _Photo(Source):
    def __init__(self, data: bytes, header: Header) -> None:
        self.data, self.header, self.stored_bytes = data, header, len(data)
        self.size, self.bands, self.profile = header.size, header.bands, header.profile
        self.dpi, self.is_tiff = header.dpi, bool(header.tiff)

    def place(self, image: bytes | Path, context: Work) -> None:
        """Read the georeference that the file is known to have."""
        if not has_geo():
            self.unread_georeference = f"only the geo extra reads it; install that: {INSTALL}"
        elif self.header.orientation != 1 or self.header.format not in sidecars.DRIVERS:
            self.unread_georeference = (
                "it is not read beside this format, or EXIF's orientation; convert the image "
                "to a GeoTIFF"
            )
        elif self.header.tiff:
            from segserve.imaging.geo.raster import Raster

            self.georeference = Raster(image, self.header.tiff, context).georeference
        elif isinstance(image, bytes):  # GDAL would follow the files and URLs that it names.
            self.unread_georeference = (
                "that of an upload is read only from a GeoTIFF; convert it, or use segserve segment"
            )
        else:
            from segserve.imaging.geo.raster import read_sidecars

            self.georeference, nodata = read_sidecars(image, self.header.format, context)
            self.bands = replace(self.bands, nodata=nodata)

    def decoding_bytes(self, samples: bool) -> int:
        return decoding_bytes(self.header, len(self.data), samples)

    def picture(self, grey: bool, least: Size | None = None) -> Array:
        return decode(self.data, self.header, grey, least)

    def samples(self, indexes: tuple[int, ...], window: Window) -> Array:
        return decode_samples(self.data, self.header, indexes)[window.slices]


class ArraySource(Source):
    """The caller's own array. Three or four channels are RGB or RGBA."""

    def __init__(self, array: Array) -> None:
        if not array.size or array.ndim not in (2, 3) or array.dtype.kind not in "uif":
            raise UnsupportedImage(
                f"the array is {array.dtype} {array.shape}; pass numbers as (height, width, bands), "
                "such as uint8 RGB"
            )
        self._array, self.size = np.atleast_3d(array), Size(*array.shape[1::-1])
        count, dtype = self._array.shape[2], array.dtype
        colors = {1: (0,), 3: (0, 1, 2), 4: (0, 1, 2)}.get(count, ())
        white = np.iinfo(dtype).max if dtype.kind == "u" else None
        alpha = 3 if count == 4 and white else None
        self.bands = Bands(count, dtype, white, colors, alpha, bool(colors) and white == 255)

    def decoding_bytes(self, samples: bool) -> int:
        return 4 * self.size.pixels

    def picture(self, grey: bool, least: Size | None = None) -> Array:
        if self.bands.count == 1:
            rgb = cv2.cvtColor(self._array, cv2.COLOR_GRAY2RGB)
        else:
            rgb = np.ascontiguousarray(self._array[..., :3])
        return cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY)[..., None] if grey else rgb

    def samples(self, indexes: tuple[int, ...], window: Window) -> Array:
        return self._array[window.slices][..., list(indexes)]
