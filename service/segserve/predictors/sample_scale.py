"""Refuses an image whose samples are plainly not on the scale that the model would take them for."""

from collections.abc import Iterable

import numpy as np

from segserve.context import RequestContext
from segserve.errors import UnsupportedImage
from segserve.geometry import Window
from segserve.imaging.arrays import Array
from segserve.imaging.io.reader import SURVEYED_PIXELS, ImageReader
from segserve.imaging.io.source import Source
from segserve.predictors.image_input import ImageInput
from segserve.predictors.predictor import Plan

_UNUSED_BITS = 4  # Samples of 12 bits in a type of 16 leave this many.
_WHITE = 255
_FAR = 8  # No training set has an image whose every band is this many deviations from its mean.


def check_samples(
    input: ImageInput, plan: Plan, source: Source, reader: ImageReader, context: RequestContext
) -> None:
    """Raise if the scale is plainly wrong. A request that gives `range` is taken at its word."""
    selection = plan.selection
    if plan.spec.options.range or selection.equalized or input.preprocessor.standardizes:
        return
    part_bytes = SURVEYED_PIXELS * (source.bands.dtype.itemsize + 4) * len(selection.indexes)
    white = selection.bands.white or 0
    if selection.range == "raw":
        with context.reserving(0 if white == _WHITE else part_bytes):
            _check_raw(input, plan, reader)
    elif not selection.range and white >= 65_535:
        with context.reserving(part_bytes):
            # A dark roi says nothing of the image, so the rest is read if it must be.
            windows = dict.fromkeys((plan.window, Window.whole(source.size)))
            _check_depth((part for window in windows for part in reader.levels(window)), white)


def _check_depth(parts: Iterable[Array], white: int) -> None:
    greatest = 0
    for part in parts:
        greatest = max(greatest, int(np.ma.filled(part.max(), 0)))
        if greatest > white >> _UNUSED_BITS:
            return
    if greatest:
        raise UnsupportedImage(
            f"the image's samples reach only {greatest} of {white}, so the model would see it as "
            f"nearly black; give range, the samples that are black and white, such as "
            f"range=0,{_likely_white(greatest)}. For an image that is really that dark, give "
            f"range=0,{white}"
        )


def _check_raw(input: ImageInput, plan: Plan, reader: ImageReader) -> None:
    normalize = input.preprocessor.normalize
    channels = plan.selection.channels
    takes_bytes = input.spec.takes_pixels
    dtype = plan.selection.bands.dtype
    mean, deviation = -normalize.offset / normalize.scale, np.abs(1 / normalize.scale)
    trained_deep = not takes_bytes and (mean.max() > _WHITE or deviation.max() > 2 * _WHITE)
    # Dividing by 255, or by nothing, shows only that a model of photos was trained on bytes.
    unknown = not mean.any() and (channels > 3 or (deviation == 1).all()) and not takes_bytes
    if dtype == np.uint8:
        if trained_deep and mean.min() > _WHITE:
            raise UnsupportedImage(
                f"the image has 8-bit samples, and the model's training data average {mean.mean():.5g}; "
                "send the sensor's own samples, or mend mean and std, which are divided by 255. To "
                "use these as they are, give range=raw"
            )
        return
    if unknown and not trained_deep:
        return
    greatest = 0.0
    sums = np.zeros(channels)
    counts = np.zeros(channels)
    for part in reader.levels(plan.window):
        greatest = max(greatest, float(np.ma.filled(part.max(), 0)))
        sums += np.ma.filled(part.sum(axis=(0, 1), dtype=float), 0)
        counts += np.ma.count(part, axis=(0, 1))
    if not greatest:
        return
    average = sums / np.maximum(1, counts)
    if trained_deep and (np.abs(average - mean) > _FAR * deviation).all():
        raise UnsupportedImage(
            f"the image's samples average {np.mean(average):.5g}, far from the {mean.mean():.5g} of "
            "the model's training data; send samples in the units of training. To use these as they "
            "are, give range=raw"
        )
    too_bright = greatest > _WHITE * (1 if takes_bytes else 2)
    if not trained_deep and (too_bright or (dtype.kind == "f" and greatest < 2 < deviation.min())):
        raise UnsupportedImage(
            f"the image's samples reach {greatest:g}, and the model takes them unscaled, as if they "
            f"ran to 255; give range, such as range=0,{_likely_white(greatest)}. If it was trained "
            "on such samples as they are, give range=raw"
        )


def _likely_white(greatest: float) -> int:
    usual = (white for white in (1, 255, 4095, 65_535) if greatest < white + 1)
    return next(usual, 2 ** int(greatest).bit_length() - 1)
