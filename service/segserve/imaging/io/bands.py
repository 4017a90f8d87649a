"""An image's bands: what they hold, which of them a model gets, and on what scale."""

from dataclasses import dataclass
from typing import Any, Literal

import cv2
import numpy as np

from segserve.errors import BadOption, UnsupportedImage
from segserve.imaging.arrays import Array

SampleRange = tuple[float, float] | Literal["raw"]
"""The samples that become 0 and 255. With `raw`, samples are neither scaled nor clipped."""
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)


@dataclass(frozen=True)
class Bands:
    """What an image's samples are."""

    count: int
    dtype: np.dtype[Any]
    white: int | None
    """The greatest value that the file's type allows. Floats and signed samples have none."""
    colors: tuple[int, ...] = ()
    """The red, green and blue bands, or the grey one, where the file says which they are."""
    alpha: int | None = None
    picture: bool = False
    """Whether the source can also give the bytes that cv2.imread gives."""
    nodata: float | None = None
    stored_bytes: int = 0
    """For each pixel, the bytes of other samples from which these are worked out."""
    unassociated_alpha: bool = False
    """Whether it is a TIFF of four bytes whose colours OpenCV would multiply by the fourth."""

    @staticmethod
    def of_picture(grey: bool, alpha: bool, white: int = 255) -> "Bands":
        colors = (0,) if grey else (0, 1, 2)
        dtype = np.dtype("u1" if white < 256 else "u2")
        # OpenCV would take a file of another depth, such as 12 bits, for a dark one of 16.
        usual = white in (255, 65535)
        if alpha:
            return Bands(len(colors) + 1, dtype, white, colors, len(colors), usual)
        return Bands(len(colors), dtype, white, colors, None, usual)


@dataclass(frozen=True)
class BandSelection:
    """How an image's samples become a model's channels, in pixel units of 0 to 255."""

    bands: Bands
    indexes: tuple[int, ...]
    """The bands to read, from 0. One may fill three channels, and three may be mixed into one."""
    channels: int
    range: SampleRange | None
    """None is the type's whole range."""
    as_picture: bool
    """Whether the source's own bytes are used, so that a photo is read as PaddleSeg reads it."""
    equalized: bool = False
    """Whether each band's histogram is equalised to bytes, in place of a range."""
    multiplies_alpha: bool = False
    """Whether the first three bands are multiplied by the fourth, for a model that was trained so."""

    @property
    def gives_floats(self) -> bool:
        if self.as_picture or self.equalized:
            return False
        unscaled = self.range in (None, "raw", (0, 255)) and self.bands.white == 255
        return not (unscaled and self.bands.dtype == np.uint8)

    @property
    def pixel_bytes(self) -> int:
        return self.channels * (4 if self.gives_floats else 1)

    @property
    def converting_bytes(self) -> int:
        """The bytes for each pixel that the samples and `convert` hold at once."""
        if self.as_picture:
            return 0
        each = self.bands.dtype.itemsize + 1 + (6 if self.gives_floats else 0)
        total = len(self.indexes) * each + self.pixel_bytes + self.bands.stored_bytes
        if self.equalized:
            total += 32  # Ranking a band holds four planes of float64.
        if self.multiplies_alpha:
            total += 13  # The colours, their alpha and the product are each copied.
        return total

    def convert(self, samples: Array) -> Array:
        """From (height, width, len(indexes)) to (height, width, channels)."""
        if self.multiplies_alpha:
            alpha = samples[..., 3:]
            colors = cv2.multiply(samples[..., :3], alpha.repeat(3, axis=2), scale=1 / 255)
            samples = np.dstack([colors, alpha])
        if self.equalized:
            samples = np.dstack([_equalized(plane) for plane in samples.transpose(2, 0, 1)])
        pixels = self._scaled(samples) if self.gives_floats else samples
        if len(self.indexes) < self.channels:
            return np.repeat(pixels, self.channels, axis=2)
        if len(self.indexes) > self.channels:
            grey: Array = (
                pixels @ _LUMA if self.gives_floats else cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY)
            )
            return grey[..., None]
        return pixels

    def _scaled(self, samples: Array) -> Array:
        with np.errstate(over="ignore", invalid="ignore"):
            if self.range == "raw":
                pixels = samples.astype(np.float32)
                # A marker such as -3.4e38 would spoil the result of every pixel near it.
                pixels[~np.isfinite(pixels) | (samples == self.bands.nodata)] = 0
                return pixels
            low, high = self.range or (0, self.bands.white or 1)
            pixels = np.empty_like(samples, np.float32)
            # Wide samples are subtracted before they are rounded to float32.
            np.subtract(samples, low, out=pixels, dtype=np.result_type(samples.dtype, np.float32))
            pixels *= np.float32(255 / (high - low))
        # Unlike clip, fmax also turns NaN into 0.
        return np.minimum(np.fmax(pixels, 0, out=pixels), 255, out=pixels)


def _equalized(plane: Array) -> Array:
    """Each sample's rank among all, from 0 to 255, as scikit-image's equalize_hist finds it."""
    if plane.dtype.kind == "f":
        plane = np.nan_to_num(plane, posinf=0, neginf=0)
        counts, edges = np.histogram(plane, 256)
        levels = (edges[:-1] + edges[1:]) / 2
    else:
        levels, counts = np.unique(plane, return_counts=True)
    ranks: Array = np.interp(plane, levels, np.cumsum(counts) / plane.size)
    return (ranks * 255).astype(np.uint8)


def select_bands(
    bands: Bands,
    channels: int,
    bgr: bool,
    numbers: tuple[int, ...] | None,
    sample_range: SampleRange | None,
    equalize: bool = False,
) -> BandSelection:
    """`numbers` are the option's: from 1, and in the model's order."""
    if numbers:
        check_count(numbers, channels)
        if max(numbers) > bands.count:
            raise BadOption(
                f"bands names band {max(numbers)}, but the image has {_counted(bands.count)}; "
                f"the model takes {channels}, numbered from 1"
            )
        # The preprocessor takes RGB, and swaps it for a model that wants BGR.
        in_rgb_order = reversed(numbers) if bgr else numbers
        indexes = tuple(number - 1 for number in in_rgb_order)
    else:
        indexes = _usual_indexes(bands, channels)
    if equalize and bands.white != 255 and not sample_range:
        return BandSelection(bands, indexes, channels, None, as_picture=False, equalized=True)
    if bands.white is None and not sample_range:
        kind = "floating-point" if bands.dtype.kind == "f" else "signed"
        raise UnsupportedImage(
            f"the image has {8 * bands.dtype.itemsize}-bit {kind} samples, which have no usual "
            "scale; give range=LOW,HIGH, the values that were 0 and 255 in training"
        )
    unscaled = not sample_range or (bands.white == 255 and sample_range in ("raw", (0, 255)))
    as_picture = bands.picture and unscaled and not numbers and channels in (1, 3)
    return BandSelection(bands, indexes, channels, sample_range, as_picture)


def check_count(numbers: tuple[int, ...], channels: int) -> None:
    if len(numbers) != channels:
        raise BadOption(
            f"bands names {_counted(len(numbers))}, but the model takes {channels}; give one number "
            "for each of its channels"
        )


def _usual_indexes(bands: Bands, channels: int) -> tuple[int, ...]:
    if bands.colors and channels in (1, 3):
        return bands.colors
    # Near-infrared is often stored as if it were alpha.
    for left_out in (None, bands.alpha):
        indexes = tuple(i for i in range(bands.count) if i != left_out)
        if len(indexes) == channels:
            return indexes
    example = ",".join(map(str, range(1, min(channels, 4) + 1)))
    if channels > 4:
        example += ",..."
    fix = (
        f"choose them with bands, such as bands={example}"
        if bands.count > channels
        else "send an image with the bands of training, or repeat some with bands"
    )
    raise UnsupportedImage(
        f"the image has {_counted(bands.count)}, but the model takes {channels}; {fix}"
    )


def _counted(count: int) -> str:
    return "1 band" if count == 1 else f"{count} bands"
