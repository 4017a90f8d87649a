"""A decoded frame's colours as 8-bit RGB, with HDR brought down to SDR."""

import cv2
import numpy as np
from av import VideoFrame
from av.video.reformatter import ColorTrc, Interpolation, VideoReformatter

from segserve.imaging.arrays import Array, row_bands

_PEAK_NITS = 1000
_WHITE_NITS = 203
# These are PQ's constants.
_M1, _M2 = 0.1593017578125, 78.84375
_C1, _C2, _C3 = 0.8359375, 18.8515625, 18.6875
_GAMMA = 2.4
_LUMA = np.array([[0.2627, 0.6780, 0.0593]], np.float32)
# This is ITU-R BT.2087's matrix, inverted.
_BT2020_TO_BT709 = np.array(
    [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]], np.float32
)
_LEAST = np.float32(1e-6)


def is_hdr(frame: VideoFrame) -> bool:
    return frame.color_trc in (ColorTrc.ARIB_STD_B67, ColorTrc.SMPTE2084)


def has_alpha(frame: VideoFrame) -> bool:
    return any(component.is_alpha for component in frame.format.components)


def to_rgb(frame: VideoFrame, with_alpha: bool) -> Array:
    """RGB or RGBA, by the frame's own matrix and range."""
    if not is_hdr(frame):
        return _converted(frame, "rgba" if with_alpha else "rgb24")
    deep = _converted(frame, "rgba64le" if with_alpha else "rgb48le")
    result = (deep >> 8).astype(np.uint8)
    to_light = _pq_light if frame.color_trc == ColorTrc.SMPTE2084 else _hlg_light
    for rows in row_bands(deep):
        signal = deep[rows, :, :3] / np.float32(65535)
        result[rows, :, :3] = _tone_mapped(to_light(signal))
    return result


def _converted(frame: VideoFrame, pixel_format: str) -> Array:
    converted = VideoReformatter().reformat(
        frame,
        format=pixel_format,
        interpolation=Interpolation.BILINEAR,
        src_color_range=frame.color_range,
        threads=1,
    )
    return converted.to_ndarray()


def _pq_light(signal: Array) -> Array:
    """ITU-R BT.2100's PQ EOTF, in nits."""
    power = signal ** (1 / _M2)
    ratio = np.maximum(power - _C1, 0) / (_C2 - _C3 * power)
    nits: Array = 10_000 * ratio ** (1 / _M1)
    return nits


def _pq_signal(nits: Array) -> Array:
    power = (nits / 10_000) ** _M1
    signal: Array = ((_C1 + _C2 * power) / (1 + _C3 * power)) ** _M2
    return signal


def _hlg_light(signal: Array) -> Array:
    """ITU-R BT.2100's HLG EOTF for a display of 1,000 nits, in nits."""
    bright = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
    scene = np.where(signal <= 0.5, signal * signal / 3, bright)
    nits: Array = _PEAK_NITS * scene * cv2.transform(scene, _LUMA)[..., None] ** 0.2
    return nits


def _tone_mapped(nits: Array) -> Array:
    """Each pixel is dimmed by its brightest channel, which keeps its hue."""
    red, green, blue = cv2.split(nits)
    brightest = np.maximum(np.maximum(red, green), np.maximum(blue, _LEAST))
    light = nits * (_rolled_off(brightest) / brightest / _WHITE_NITS)[..., None]
    narrowed = np.clip(cv2.transform(light, _BT2020_TO_BT709), 0, 1)
    return cv2.convertScaleAbs(narrowed ** (1 / _GAMMA), alpha=255)


def _rolled_off(nits: Array) -> Array:
    """ITU-R BT.2390's EETF: the shades below a knee stay, and the peak becomes HDR's reference white."""
    peak, white = _pq_signal(np.array([_PEAK_NITS, _WHITE_NITS])).tolist()
    highest = white / peak
    knee = 1.5 * highest - 0.5
    signal = np.minimum(_pq_signal(nits) / peak, 1)
    t = np.maximum(signal - knee, 0) / (1 - knee)
    square = t * t
    cube = square * t
    spline = (
        (2 * cube - 3 * square + 1) * knee
        + (cube - 2 * square + t) * (1 - knee)
        + (3 * square - 2 * cube) * highest
    )
    return np.where(signal < knee, nits, _pq_light(spline * peak))
