"""A source's pixels as a model takes them, with where it has data and how it looks."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import reduce
from itertools import product

import cv2
import numpy as np

from segserve.geometry import Size, Window
from segserve.imaging.arrays import Array
from segserve.imaging.io.bands import BandSelection, select_bands
from segserve.imaging.io.source import Source

_DIM = 64  # A deep image with no brighter pixel is brightened under an overlay.
_VIEWING_BYTES = 32  # Making a deep image fit to look at takes this much for each pixel.
_SURVEYED_ROWS = 256
SURVEYED_PIXELS = 1 << 20


@dataclass(frozen=True)
class Photo:
    """An image as people see it."""

    rgb: Array
    alpha: Array | None = None
    profile: bytes | None = None
    """The ICC profile of `rgb`."""
    background: "Photo | None" = None
    """The picture to put behind a cut-out, at the same size."""


class ImageReader:
    """Reads windows of one source with one selection of bands."""

    def __init__(self, source: Source, selection: BandSelection) -> None:
        self._source = source
        self._selection = selection
        self._bands = source.bands
        self._is_deep = source.bands.white != 255
        self._unscaled = not selection.range and (self._bands.white or 0) >= 65535

    def kept_bytes(self, window: Window, with_mask: bool, with_photo: bool) -> int:
        """The memory of the pixels that `read` gives, and of their mask and photo if asked for."""
        return self._kept_pixel_bytes(with_mask, with_photo) * window.size.pixels

    def peak_bytes(self, window: Window, with_mask: bool, with_photo: bool) -> int:
        """The most memory that is held at once while those are made."""
        selection = self._selection
        needs_samples = self._is_deep or self._reads_alpha(with_mask, with_photo)
        pixel_bytes = selection.converting_bytes
        if needs_samples or with_mask:
            # The image is decoded a second time, while the first result is held.
            pixel_bytes += self._kept_pixel_bytes(with_mask, with_photo)
            if selection.as_picture:
                pixel_bytes += self._bands.stored_bytes
        elif with_photo:
            pixel_bytes += 1  # A model's grey pixels are held while the colours are decoded.
        if with_photo and self._is_deep:
            pixel_bytes += _VIEWING_BYTES
        decoder = self._source.decoding_bytes(samples=needs_samples or not selection.as_picture)
        return decoder + pixel_bytes * window.size.pixels

    def _kept_pixel_bytes(self, with_mask: bool, with_photo: bool) -> int:
        total = max(4, self._selection.pixel_bytes)
        if with_mask:
            total += 2
        if with_photo and self._is_deep:
            total += 4
        if self._reads_alpha(with_mask, with_photo):
            total += 1
        return total

    def _reads_alpha(self, with_mask: bool, with_photo: bool) -> bool:
        return self._bands.alpha is not None and (with_mask or with_photo)

    def read(self, window: Window, least: Size | None = None) -> Array:
        """(height, width, channels), in pixel units. A whole JPEG may be shrunk towards `least`."""
        selection = self._selection
        if not selection.as_picture:
            return selection.convert(self._samples(window))
        whole = window.size == self._source.size
        pixels = self._source.picture(selection.channels == 1, least if whole else None)
        return pixels if whole else pixels[window.slices].copy()

    def read_with_mask(
        self, window: Window, least: Size | None = None
    ) -> tuple[Array, Array | None]:
        """The pixels, and `valid`, with the samples decoded once."""
        if self._selection.as_picture:
            return self.read(window, least), self.valid(window)
        samples = self._samples(window)
        return self._selection.convert(samples), self.valid(window, samples)

    def valid(self, window: Window, samples: Array | None = None) -> Array | None:
        """Where the image has data; None if that is everywhere. One band with data is enough."""
        masks = [self._source.mask(window)]
        alpha = self._alpha(window)
        if alpha is not None:
            masks.append(alpha > 0)
        if self._bands.nodata is not None or self._bands.dtype.kind == "f":
            samples = self._samples(window) if samples is None else samples
            planes = (self._has_data(plane) for plane in samples.transpose(2, 0, 1))
            masks.append(reduce(np.logical_or, planes))
        given = [mask for mask in masks if mask is not None]
        valid: Array | None = reduce(np.logical_and, given) if given else None
        return None if valid is None or valid.all() else valid

    def levels(self, window: Window) -> Iterator[Array]:
        """The samples, with nodata masked. A raster's come a part at a time."""
        rows, columns = window.height, window.width
        if self._source.block_height:
            blocks = max(1, _SURVEYED_ROWS // self._source.block_height)
            rows = min(_SURVEYED_ROWS, blocks * self._source.block_height)
            columns = SURVEYED_PIXELS // rows
        for top, left in product(range(0, window.height, rows), range(0, window.width, columns)):
            part = Window(left, top, columns, rows).moved(*window[:2]).overlap(window)
            assert part
            samples = self._samples(part)
            valid = self.valid(part, samples)
            counted = self._has_data(samples)
            if valid is not None:
                counted &= valid[..., None]
            yield np.ma.masked_array(samples, ~counted)

    def photo(self, pixels: Array, window: Window, size: Size, is_cutout: bool) -> Photo:
        """`pixels` are what `read` gave for this window.

        A cut-out is the picture itself, with its own colours and alpha. An overlay only helps to
        judge a mask, so a dark image is brightened for it.
        """
        selection, bands = self._selection, self._bands
        in_color = bool(bands.colors) and set(bands.colors) <= set(selection.indexes)
        shown = replace(selection, as_picture=False, multiplies_alpha=False)
        if selection.channels == 1 and len(selection.indexes) == 3:
            shown = replace(shown, channels=3)
        if is_cutout and bands.white and (selection.range == "raw" or selection.equalized):
            shown = replace(shown, range=None, equalized=False)
        dim = self._unscaled and not is_cutout and pixels.max() < _DIM
        if selection.as_picture and not dim:
            if selection.channels == 1:
                pixels = self._source.picture(grey=False)[window.slices]
        elif shown != selection:
            pixels = shown.convert(self._samples(window))
        rgb = self._viewable(pixels, stretch=dim or shown.range == "raw")
        alpha = self._alpha(window) if is_cutout else None
        if alpha is not None and bands.white != 255:
            alpha = cv2.convertScaleAbs(alpha.astype(np.float32), alpha=255 / (bands.white or 1))
        if size != window.size:
            how = cv2.INTER_AREA if size.pixels < window.size.pixels else cv2.INTER_LINEAR
            rgb = cv2.resize(rgb, size, interpolation=how)
            alpha = None if alpha is None else cv2.resize(alpha, size, interpolation=how)
        profile = self._source.profile
        if not (in_color and profile and profile[16:20] == b"RGB "):
            profile = None
        return Photo(rgb, alpha, profile)

    def _viewable(self, pixels: Array, stretch: bool) -> Array:
        """The red, green and blue bands, or else the first three, as bytes."""
        indexes, colors = self._selection.indexes, self._bands.colors
        if len(colors) == 3 and set(colors) <= set(indexes) and indexes != colors:
            pixels = pixels[..., [indexes.index(color) for color in colors]]
        elif pixels.shape[2] != 3:
            pixels = pixels[..., [0, 1, 2] if pixels.shape[2] > 3 else [0, 0, 0]]
        if pixels.dtype == np.uint8:
            return np.ascontiguousarray(pixels)
        greatest = float(pixels.max())
        pixels = np.maximum(pixels, 0, order="C")
        return cv2.convertScaleAbs(pixels, alpha=255 / greatest if stretch and greatest > 0 else 1)

    def _samples(self, window: Window) -> Array:
        return self._source.samples(self._selection.indexes, window)

    def _has_data(self, plane: Array) -> Array:
        found: Array = np.isfinite(plane) if plane.dtype.kind == "f" else np.ones(plane.shape, bool)
        nodata = self._bands.nodata
        if nodata is not None:
            found &= plane != (plane.dtype.type(nodata) if plane.dtype.kind == "f" else nodata)
        return found

    def _alpha(self, window: Window) -> Array | None:
        """A band that the model takes is data, whatever the file calls it."""
        alpha = self._bands.alpha
        if alpha is None or alpha in self._selection.indexes:
            return None
        return self._source.samples((alpha,), window)[..., 0]


def covering(source: Source, size: Size) -> Photo:
    """The middle of a picture, at the least scale that fills this size."""
    scale = min(own / side for own, side in zip(source.size, size, strict=True))
    width, height = size.scaled(scale)
    left = (source.size.width - width) // 2
    top = (source.size.height - height) // 2
    window = Window(left, top, width, height)
    reader = ImageReader(source, select_bands(source.bands, 3, False, None, None))
    return reader.photo(reader.read(window), window, size, is_cutout=True)


def covering_bytes(source: Source, size: Size) -> int:
    """The most memory that `covering` holds at once."""
    pixel_bytes = 8 if source.bands.white == 255 else 16 + _VIEWING_BYTES
    pixel_bytes += source.bands.stored_bytes
    return source.decoding_bytes(samples=True) + pixel_bytes * source.size.pixels + 4 * size.pixels
