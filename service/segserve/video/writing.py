"""Encoding the pictures of a video's result, into a file or a stream of bytes."""

import math
from collections.abc import Iterator
from contextlib import suppress
from fractions import Fraction
from pathlib import Path
from typing import Protocol

import av
import numpy as np
from av.video.reformatter import (
    ColorPrimaries,
    ColorRange,
    Colorspace,
    ColorTrc,
    Interpolation,
    VideoReformatter,
)

from segserve.errors import BadOption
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
        if self.form.codec == "libx264" and (self.size.width % 2 or self.size.height % 2):
            pixel_format = "yuv444p"  # H.264 halves the colours only of even sides.
        rgb = np.ascontiguousarray(picture)
        frame = VideoReformatter().reformat(
            av.VideoFrame.from_numpy_buffer(rgb, "rgba" if self._channels == 4 else "rgb24"),
            format=pixel_format,
            dst_colorspace=Colorspace.ITU601 if self._is_unnamed else Colorspace.ITU709,
            dst_color_range=ColorRange.MPEG if self._is_yuv else ColorRange.JPEG,
            interpolation=Interpolation.BILINEAR,
            threads=1,
        )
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
        self._container.mux(self._stream.encode(frame))
        yield from self._write_sound(time)

    def finish(self) -> Iterator[None]:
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
