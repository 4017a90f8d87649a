"""Encoding the pictures of a video's result, into a file or a stream of bytes."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from fractions import Fraction
from functools import cache
from pathlib import Path
from typing import Protocol

import av
import cv2
import numpy as np
from av.video.reformatter import (
    ColorPrimaries,
    ColorRange,
    Colorspace,
    ColorTrc,
)

from segserve.errors import BadOption, UnsupportedImage
from segserve.formats.signature import SIGNATURE
from segserve.geometry import Size
from segserve.imaging.arrays import Array
from segserve.video import color
from segserve.video.formats import VideoFormat
from segserve.video.reading import VideoReader
from segserve.video.sound import Sound

_MOST_THREADS = 4
_LONGEST_SIDE = 16_384
_SD_ROWS = 576
# These are ITU-T H.273's numbers for a matrix.
_RGB, _BT709, _UNSPECIFIED = 0, 1, 2
_LUMA_SHARES = {Colorspace.ITU601: (0.299, 0.114), Colorspace.ITU709: (0.2126, 0.0722)}
"""Red's and blue's."""
_MUXING = {"fflags": "+bitexact", "max_interleave_delta": "500000"}
_STREAMING = {
    "mp4": {"movflags": "frag_keyframe+delay_moov+default_base_moof", "frag_duration": "250000"},
    "webm": {"cluster_time_limit": "250"},
    "matroska": {"cluster_time_limit": "250"},
}


class Sink(Protocol):
    """A file that cannot seek."""

    def write(self, data: bytes) -> int: ...


class Pictures:
    """How the pictures of one result are stored. `convert` may be called on any thread."""

    def __init__(self, form: VideoFormat, size: Size, channels: int, source: av.VideoFrame) -> None:
        if max(size) > _LONGEST_SIDE:
            raise BadOption(f"a video holds at most {_LONGEST_SIDE} pixels a side, not {size}")
        self.form = form
        self.size = size
        self._channels = channels
        self._is_yuv = form.codec != "ffv1"
        self.primaries: int = source.color_primaries
        self.transfer: int = source.color_trc
        if color.is_hdr(source):
            self.primaries = ColorPrimaries.BT709
            self.transfer = ColorTrc.BT709
        # Players differ on the matrix of HD that names none. It is read as BT.601 and written so
        # again, with no name, so that each player shows the result as it shows the source.
        self._is_unnamed = source.colorspace == _UNSPECIFIED and source.height > _SD_ROWS

    def convert(self, picture: Array) -> av.VideoFrame:
        if self._channels == 1:
            grey = "gray" if picture.dtype == np.uint8 else "gray16le"
            frame = av.VideoFrame.from_ndarray(picture, grey)
            frame.color_range = ColorRange.JPEG
            return frame
        pixel_format = self.form.pixel_formats[self._channels]
        is_even = self.size.width % 2 == 0 and self.size.height % 2 == 0
        if self.form.codec == "libx264" and not is_even:
            pixel_format = "yuv444p"  # H.264 halves the colours only of even sides.
        matrix = Colorspace.ITU601 if self._is_unnamed else Colorspace.ITU709
        levels = ColorRange.MPEG if self._is_yuv else ColorRange.JPEG
        if pixel_format == "yuv420p" and is_even:
            frame = _yuv420(picture, matrix)
        else:
            layout = "rgba" if self._channels == 4 else "rgb24"
            frame = av.VideoFrame.from_numpy_buffer(np.ascontiguousarray(picture), layout).reformat(
                format=pixel_format, dst_colorspace=matrix, dst_color_range=levels, threads=1
            )
        frame.color_range = levels
        if not self._is_yuv:
            frame.colorspace = _RGB
        else:
            frame.colorspace = _UNSPECIFIED if self._is_unnamed else _BT709
        frame.color_primaries = self.primaries
        frame.color_trc = self.transfer
        return frame

    def encoder_bytes(self, threads: int) -> int:
        further = min(threads, _MOST_THREADS) - 1
        return self.size.pixels * (self.form.encoder_bytes + further * self.form.thread_bytes)


@cache
def _to_yuv(matrix: Colorspace) -> Array:
    """The weights and offsets that turn RGB into YUV of the limited range."""
    red, blue = _LUMA_SHARES[matrix]
    luma = np.array([red, 1 - red - blue, blue])
    blueness = (np.array([0, 0, 1]) - luma) / (2 - 2 * blue)
    redness = (np.array([1, 0, 0]) - luma) / (2 - 2 * red)
    weights = np.array([219 * luma, 224 * blueness, 224 * redness]) / 255
    return np.column_stack([weights, [16, 128, 128]])


def _yuv420(rgb: Array, matrix: Colorspace) -> av.VideoFrame:
    """The usual format. FFmpeg takes over twice as long to make it."""
    yuv = cv2.transform(rgb, _to_yuv(matrix))
    height, width = rgb.shape[:2]
    planes = np.empty((height * 3 // 2, width), np.uint8)
    whole_colors = np.empty((2, height, width), np.uint8)
    cv2.split(yuv, [planes[:height], *whole_colors])
    # The two planes are halved as one picture, of twice the height.
    halved = planes[height:].reshape(height, width // 2)
    cv2.resize(whole_colors.reshape(-1, width), (width // 2, height), halved)
    return av.VideoFrame.from_numpy_buffer(planes, "yuv420p")


@contextmanager
def _encoding_errors() -> Iterator[None]:
    try:
        yield
    except av.FFmpegError as error:
        if isinstance(error, OSError):  # A full disk, for one, is reported as for any file.
            raise OSError(error.errno, error.strerror) from None
        raise UnsupportedImage(
            f"this format cannot hold the video's frames or its sound ({error.strerror}); choose "
            "another format, or export the video again"
        ) from None


class VideoWriter:
    """Encodes frames in order, with the source's sound between them.

    Its methods yield after each small step, so that the caller can pass bytes on and share the core.
    """

    def __init__(
        self, target: Path | Sink, form: VideoFormat, reader: VideoReader, threads: int
    ) -> None:
        if isinstance(target, Path):
            options = {"movflags": "faststart"} if form.container == "mp4" else {}
            name: str | Sink = str(target.absolute())
        else:
            options = _STREAMING[form.container] | {"flush_packets": "1"}
            name = target
        self._container = av.open(name, "w", form.container, container_options=_MUXING | options)
        self._container.metadata["comment"] = SIGNATURE
        if form.container in ("matroska", "webm") and not isinstance(target, Path):
            # A stream cannot go back to write its length, without which players cannot seek.
            self._container.metadata["DURATION"] = f"{reader.seconds:.3f}"
        self._time_base = reader.time_base
        stream = self._container.add_stream(form.codec, reader.rate, dict(form.codec_options))
        assert isinstance(stream, av.VideoStream)
        stream.time_base = stream.codec_context.time_base = reader.time_base
        stream.thread_type = "AUTO"
        stream.thread_count = min(threads, _MOST_THREADS)
        self._stream = stream
        self._sound = Sound(reader, self._container, form)

    def write(self, frame: av.VideoFrame, time: Fraction, duration: Fraction) -> Iterator[None]:
        encoder = self._stream.codec_context
        if not encoder.is_open:
            encoder.width = frame.width
            encoder.height = frame.height
            encoder.pix_fmt = frame.format.name
            for tag in ("colorspace", "color_range", "color_primaries", "color_trc"):
                setattr(encoder, tag, getattr(frame, tag))
        frame.time_base = self._time_base
        frame.pts = round(time / self._time_base)
        frame.duration = round(duration / self._time_base)
        with _encoding_errors():
            self._container.mux(self._stream.encode(frame))
            yield from self._write_sound(time)

    def finish(self) -> Iterator[None]:
        with _encoding_errors():
            self._container.mux(self._stream.encode(None))
            yield from self._write_sound(math.inf)
            self._container.close()

    def close(self) -> None:
        """After a failure, the result is thrown away whatever closing it gives."""
        with suppress(av.FFmpegError):
            self._container.close()

    def _write_sound(self, until: Fraction | float) -> Iterator[None]:
        count = 0
        while self._sound.write_next(until):
            count += 1
            if count % 100 == 0:
                yield
