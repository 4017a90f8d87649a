"""scikit-image's `resize` with `order=3` and antialiasing, which MedSAM uses."""

import cv2
import numpy as np

from segserve.geometry import Size
from segserve.imaging.arrays import Array

# Filtering samples by this gives the coefficients of the cubic B-spline that passes through them.
_TO_COEFFICIENTS = 3**0.5 * (3**0.5 - 2) ** np.abs(np.arange(-14, 15))
_ROUNDING_NOISE = 1e-3


def resize(image: Array, size: Size, on_bytes: bool) -> Array:
    """The image is (height, width, channels). The result stays within its range of values."""
    height, width, channels = image.shape
    across, down = _kernel(width, size.width), _kernel(height, size.height)
    result = np.empty((*size.shape, channels), np.float32)
    for channel in range(channels):
        plane: Array = image[..., channel].astype(np.float32)
        plane = cv2.sepFilter2D(plane, -1, across, down, borderType=cv2.BORDER_REFLECT_101)
        result[..., channel] = _sampled(_sampled(plane, size.width).T, size.height).T
    np.clip(result, image.min(), image.max(), out=result)
    if not on_bytes:
        return result
    result += _ROUNDING_NOISE  # Bytes are truncated, and a flat area must keep its level.
    return result.astype(np.uint8)


def _kernel(before: int, after: int) -> Array:
    """A side that shrinks is blurred first."""
    if after >= before:
        return _TO_COEFFICIENTS
    sigma = (before / after - 1) / 2
    blur = cv2.getGaussianKernel(2 * int(4 * sigma + 0.5) + 1, sigma)
    return np.convolve(_TO_COEFFICIENTS, blur.ravel())


def _sampled(coefficients: Array, length: int) -> Array:
    """The spline of each row, at the centres of `length` pixels."""
    count = coefficients.shape[1]
    places = (np.arange(length) + 0.5) * count / length - 0.5
    mirrored = np.pad(np.arange(count), 2, mode="reflect")
    result = np.zeros((len(coefficients), length), np.float32)
    for tap in (-1, 0, 1, 2):
        knots = np.floor(places).astype(int) + tap
        distance = np.abs(places - knots)
        weights = ((2 - distance) ** 3 - 4 * np.maximum(0, 1 - distance) ** 3) / 6
        result += coefficients[:, mirrored[knots + 2]] * weights.astype(np.float32)
    return result
