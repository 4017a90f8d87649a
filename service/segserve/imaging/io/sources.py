"""An image to segment: its size and its cost first, and its pixels when there is room for them."""

from collections.abc import Callable
from contextlib import ExitStack
from mmap import ACCESS_READ, mmap
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

import cv2
import numpy as np

from segserve.context import RequestContext
from segserve.errors import UnsupportedImage
from segserve.geometry import Size, Window
from segserve.imaging.arrays import Array
from segserve.imaging.geo.extra import INSTALL, has_geo
from segserve.imaging.io.bands import Bands
from segserve.imaging.io.decode import decode, decode_samples, decoding_bytes
from segserve.imaging.io.header import Header, read_header, tiff_header
from segserve.imaging.io.tiff_tags import TiffTags, is_tiff, read_tags

if TYPE_CHECKING:
    from segserve.imaging.geo.georeference import Georeference

Image = bytes | Path | Array
"""A file's bytes, its path, or upright pixels."""


class Source(Protocol):
    """What the pipeline needs of an image. The defaults are those of a photo."""

    size: Size
    bands: Bands
    stored_bytes: int = 0
    """The memory that the source holds by itself."""
    profile: bytes | None = None
    """The ICC profile."""
    has_geo_tags: bool = False
    georeference: "Georeference | None" = None
    """Only GDAL reads this."""
    block_height: int | None = None
    """For a source that reads a window without the rest: the rows that it decodes at once."""
    on_disk: bool = False
    """Whether it reads those windows from a file, which may be larger than memory."""

    def decoding_bytes(self, samples: bool) -> int:
        """The most memory that `picture` or `samples` holds at once, beside a raster's window."""

    def picture(self, grey: bool, least: Size | None = None) -> Array:
        """Upright bytes, as (height, width, 3) in RGB or (height, width, 1), if `bands.picture`.

        Given `least`, they may be shrunk towards that size, where that saves time.
        """

    def samples(self, indexes: tuple[int, ...], window: Window) -> Array:
        """These bands at their own depth, as (height, width, bands)."""

    def mask(self, window: Window) -> Array | None:
        """Where there is data, for a file that says so apart from its bands."""
        return None


def open_source(
    image: Image, context: RequestContext, wants_gdal: Callable[[TiffTags], bool] = lambda _: False
) -> Source:
    """GDAL opens the TIFFs that the caller wants it for, and those that nothing else reads."""
    if isinstance(image, np.ndarray):
        return ArraySource(image)
    if not (tags := _tiff_tags(image, context)):
        data = _bytes_of(image, context)
        return _Photo(data, read_header(data, context))
    # GDAL does not turn an image upright, and not every build of OpenCV reads WebP in a TIFF.
    wanted = (wants_gdal(tags) or tags.compression == "WebP") and (
        tags.georeferenced or not tags.turned
    )
    try:
        if tags.obstacle:
            raise UnsupportedImage(f"the TIFF has {tags.obstacle}")
        if not (wanted and has_geo()):
            data = _bytes_of(image, context)
            return _Photo(data, tiff_header(data, tags, context))
    except UnsupportedImage as error:
        if not has_geo():
            raise UnsupportedImage(
                f"{error}, which only the geo extra reads; install it: {INSTALL}"
            ) from None
    from segserve.imaging.geo.raster import Raster

    return Raster(image, tags, context)


def _bytes_of(image: bytes | Path, context: RequestContext) -> bytes:
    if isinstance(image, bytes):
        return image
    context.reserve(image.stat().st_size)
    return image.read_bytes()


def _tiff_tags(image: bytes | Path, context: RequestContext) -> TiffTags | None:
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
        return read_tags(data, context) if is_tiff(data) else None


class _Photo(Source):
    def __init__(self, data: bytes, header: Header) -> None:
        self.data, self.header, self.stored_bytes = data, header, len(data)
        self.size, self.bands, self.profile = header.size, header.bands, header.profile
        self.has_geo_tags = bool(header.tiff and header.tiff.georeferenced)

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
