"""A decoded frame's colours as 8-bit RGB, with HDR brought down to SDR."""

import cv2
import numpy as np
from av import VideoFrame
from av.video.reformatter import ColorTrc, Interpolation, VideoReformatter

from segserve.imaging.arrays import Array, row_bands

_HDR_NITS = 1000
_SDR_NITS = 100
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
    """ITU-R BT.2100's PQ EOTF, as a share of 1,000 nits."""
    power = signal ** (1 / 78.84375)
    ratio = np.maximum(power - 0.8359375, 0) / (18.8515625 - 18.6875 * power)
    light: Array = np.minimum(ratio ** (1 / 0.1593017578125) * (10_000 / _HDR_NITS), 1)
    return light


def _hlg_light(signal: Array) -> Array:
    """ITU-R BT.2100's HLG EOTF for a display of 1,000 nits, as a share of those."""
    bright = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
    scene = np.where(signal <= 0.5, signal * signal / 3, bright)
    light: Array = scene * cv2.transform(scene, _LUMA)[..., None] ** 0.2
    return light


def _tone_mapped(light: Array) -> Array:
    """ITU-R BT.2446's method A, and then BT.709's primaries."""
    hdr = light ** (1 / _GAMMA)
    hdr_luma = np.maximum(cv2.transform(hdr, _LUMA), _LEAST)
    rho_hdr = 1 + 32 * (_HDR_NITS / 10_000) ** (1 / _GAMMA)
    rho_sdr = 1 + 32 * (_SDR_NITS / 10_000) ** (1 / _GAMMA)
    perceived = np.log1p((rho_hdr - 1) * hdr_luma) / np.float32(np.log(rho_hdr))
    compressed = np.select(
        [perceived <= 0.7399, perceived < 0.9909],
        [1.0770 * perceived, -1.1510 * perceived**2 + 2.7811 * perceived - 0.6302],
        0.5 * perceived + 0.5,
    )
    sdr_luma = (np.float32(rho_sdr) ** compressed - 1) / (rho_sdr - 1)
    differences = (hdr - hdr_luma[..., None]) * (sdr_luma / (1.1 * hdr_luma))[..., None]
    sdr_luma -= np.maximum(0.1 * differences[..., 0] / 1.4746, 0)
    sdr = np.clip(sdr_luma[..., None] + differences, 0, 1)
    narrowed = np.clip(cv2.transform(sdr**_GAMMA, _BT2020_TO_BT709), 0, 1)
    return cv2.convertScaleAbs(narrowed ** (1 / _GAMMA), alpha=255)
