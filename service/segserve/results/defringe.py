"""The subject's own colours in a cut-out's soft edge.

This is blur fusion, from Forte and Pitié, "Approximate Fast Foreground Colour Estimation" (2021).
Its blurred colours are smooth, so they are found on a small copy, and only soft pixels are corrected.
"""

import cv2
import numpy as np

from segserve.imaging.arrays import Array, row_bands

_SMALL_SIDE = 384
_BLURS = (45, 15, 5)  # The side of each pass's box filter, in the small copy's pixels.
_COLUMNS = 256


def foreground_colors(rgb: Array, alpha: Array) -> Array:
    """The photo, with the background's share taken out of each pixel that is partly transparent."""
    height, width = alpha.shape
    step = max(1, min(width, height, round(max(width, height) / _SMALL_SIDE)))
    # Every nth pixel is taken, since a mean of pixels would not keep to the compositing equation.
    few = np.s_[step // 2 :: step, step // 2 :: step]
    front, back = _blurred_colors(rgb[few], alpha[few])
    down, across = np.divide(front.shape[:2], alpha.shape)
    result = rgb.copy()
    for rows in row_bands(rgb):
        for left in range(0, width, _COLUMNS):
            place = rows, slice(left, left + _COLUMNS)
            soft = cv2.inRange(alpha[place], np.array(1), np.array(254))
            x, y, *size = cv2.boundingRect(soft)
            if not size[0]:
                continue
            inner = np.s_[y : y + size[1], x : x + size[0]]
            start = (left + x + 0.5) * across - 0.5, (rows.start + y + 0.5) * down - 0.5
            matrix = np.array([[across, 0, start[0]], [0, down, start[1]]])
            near = (_sampled(colors, matrix, size) for colors in (front, back))
            own = _corrected(
                rgb[place][inner].astype(np.float32), _shares(alpha[place][inner]), *near
            )
            cv2.copyTo(cv2.convertScaleAbs(own), soft[inner], result[place][inner])
    return result


def _sampled(colors: Array, matrix: Array, size: list[int]) -> Array:
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    return cv2.warpAffine(colors, matrix, size, flags=flags, borderMode=cv2.BORDER_REPLICATE)


def _shares(alpha: Array) -> Array:
    return cv2.cvtColor(alpha * np.float32(1 / 255), cv2.COLOR_GRAY2RGB)


def _blurred_colors(rgb: Array, alpha: Array) -> tuple[Array, Array]:
    image, share = rgb.astype(np.float32), _shares(alpha)
    own = behind = front = back = image
    for side in _BLURS:
        weight = cv2.blur(share, (side, side))
        # Where a box holds none of one layer, the wider pass's colour stays.
        front = (cv2.blur(own * share, (side, side)) + 1e-3 * front) / (weight + 1e-3)
        back = (cv2.blur(behind * (1 - share), (side, side)) + 1e-3 * back) / (1.001 - weight)
        own = _corrected(image, share, front, back)
        behind = _corrected(image, 1 - share, back, front)
    return front, back


def _corrected(image: Array, share: Array, front: Array, back: Array) -> Array:
    own: Array = image - back - share * (front - back)
    own *= share
    own += front
    return np.clip(own, 0, 255, out=own)
