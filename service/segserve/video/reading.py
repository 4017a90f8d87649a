"""A video's frames as a player shows them: upright, with square pixels, each at its own time."""

import io
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from fractions import Fraction
from functools import partial
from itertools import chain
from pathlib import Path
from typing import BinaryIO

import av
import cv2
import numpy as np
from av.container import InputContainer
from av.stream import Disposition

from segserve.context import RequestContext
from segserve.errors import NotAnImage, OverLimit, UnsupportedImage
from segserve.geometry import Size
from segserve.imaging.arrays import Array
from segserve.imaging.io.formats import HEADER_BYTES, container_of
from segserve.predictors.planning import check_size
from segserve.settings import Settings
from segserve.video import color
from segserve.video.containers import check_whole, damaged, is_piped_avi
from segserve.video.frame import Frame

_DECODER_FRAMES = 20  # H.264 and HEVC may keep 16 frames to predict from, and a few to reorder.
_INTRA_FRAMES = 4  # A codec such as ProRes keeps none.
_HIGHEST_RATE = 240
_FULL_HD = 1920 * 1088
_ULTRA_HD = 4096 * 2304  # An MPEG-TS has no header, and its frames may be this large.
_MISSING_SECONDS = 1  # A header's length may be this much more than its packets cover.
_ALPHA_DECODERS = {"vp8": "libvpx", "vp9": "libvpx-vp9"}


@dataclass(frozen=True)
class _View:
    """How the stored pixels become those that are shown."""

    stretched: Size
    transposed: bool
    flips_x: bool
    flips_y: bool
    has_alpha: bool

    @property
    def shape(self) -> tuple[int, int, int]:
        width, height = self.stretched[::-1] if self.transposed else self.stretched
        return height, width, 4 if self.has_alpha else 3

    def pixels(self, frame: av.VideoFrame) -> Array:
        try:
            pixels = color.to_rgb(frame, self.has_alpha)
        except av.FFmpegError:
            raise UnsupportedImage(
                "the video's colour space is not one that segserve reads; export it as BT.709"
            ) from None
        if self.stretched != (frame.width, frame.height):
            pixels = cv2.resize(pixels, self.stretched, interpolation=cv2.INTER_CUBIC)
        if self.transposed:
            pixels = cv2.transpose(pixels)
        if self.flips_x:
            pixels = cv2.flip(pixels, 1)
        if self.flips_y:
            pixels = cv2.flip(pixels, 0)
        return pixels


class VideoReader:
    """One open video. Opening it reads all of its packets, so that most damage shows before any work."""

    def __init__(
        self,
        video: bytes | Path,
        settings: Settings,
        context: RequestContext,
        max_frames: int | None = None,
    ) -> None:
        self._video = video
        self._settings = settings
        self._context = context
        self._max_frames = max_frames
        self._opened = ExitStack()
        self.frame_bytes = 0
        """The memory of one decoded frame."""
        try:
            self._open()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._opened.close()

    def _open(self) -> None:
        with self._file() as file:
            header = file.read(HEADER_BYTES)
            name = container_of(header)
            if not name:
                raise NotAnImage(
                    "the file is not a video that segserve reads; send an MP4, MOV, WebM, MKV, AVI "
                    "or MPEG-TS"
                )
            check_whole(file, name, self._context.check_cancelled)
        self._container_name = name
        self._states_length = not is_piped_avi(header)
        with _decoding_errors("its header cannot be read"):
            # FFmpeg decodes a few frames as it opens a file, so the header is first read alone.
            with self._open_with({"codec_whitelist": "none"}) as unprobed:
                self._admit(_video_stream(unprobed))
            container = self.open_container()
            stream = _video_stream(container)
            self._admit(stream)
            assert stream.time_base
            self.time_base: Fraction = stream.time_base
            self.start = Fraction(0)
            """The time in the file that counts as 0. A broadcast's clock starts anywhere."""
            if name == "mpegts":
                self.start = Fraction(container.start_time or 0, av.time_base)
            with self.open_container() as surveyed:
                self.count, end = self._survey(surveyed, stream.index)
        self.seconds = max(0.0, end - self.start)
        self.rate: Fraction = stream.guessed_rate or stream.average_rate or Fraction(25)
        if self.rate > _HIGHEST_RATE:  # A browser's recording states only the rate of its clock.
            self.rate = Fraction(max(1, round(self.count / max(self.seconds, 1))))
        decoded = self._decode(container, stream)
        first = next(decoded, None)
        if first is None:
            raise damaged("none of its frames can be decoded")
        self.first = first
        self._view = _view_of(first, stream.sample_aspect_ratio)
        self.shape = self._view.shape
        check_size("the video's frames are shown at", self._view.stretched, self._settings)
        self._decoded = chain([first], decoded)

    def _admit(self, stream: av.VideoStream) -> None:
        """Apply the limits to what is known of the frames so far, and hold the decoder's memory."""
        size = Size(stream.width, stream.height)
        check_size("the video's frames are", size, self._settings)
        if self._states_length:
            self._check_count(stream.frames)
        frame_bytes = max(self.frame_bytes, size.pixels * _pixel_bytes(stream))
        kept = _INTRA_FRAMES if stream.codec_context.codec.intra_only else _DECODER_FRAMES
        self._context.reserve(kept * (frame_bytes - self.frame_bytes))
        self.frame_bytes = frame_bytes
        # There is room to see a change of size and name it, but not for a frame that is far larger.
        self._most_pixels = max(2 * size.pixels, _FULL_HD) if size.pixels else _ULTRA_HD

    def _file(self) -> BinaryIO:
        video = self._video
        return io.BytesIO(video) if isinstance(video, bytes) else video.open("rb")

    def open_container(self) -> InputContainer:
        """The file from its start."""
        return self._open_with({"max_pixels": str(self._most_pixels)})

    def _open_with(self, options: dict[str, str]) -> InputContainer:
        """FFmpeg is told the file's format, and may open nothing by itself."""
        container = av.open(
            self._opened.enter_context(self._file()),
            "r",
            format=self._container_name,
            options={"protocol_whitelist": "none", **options},
            metadata_errors="replace",
        )
        return self._opened.enter_context(container)

    def _survey(self, container: InputContainer, index: int) -> tuple[int, float]:
        """Return the number of frames and when they and the sound end, if nothing is missing."""
        listed = len(container.streams[index].index_entries)
        packets = 0
        shown = 0
        ends = {index: 0.0}
        for packet in container.demux():
            self._context.check_cancelled()
            if not packet.size:
                continue
            if packet.is_corrupt:
                raise damaged("a part of it is missing")
            ticks = packet.dts if packet.pts is None else packet.pts
            if ticks is not None and packet.time_base:
                end = float((ticks + (packet.duration or 0)) * packet.time_base)
                ends[packet.stream_index] = max(end, ends.get(packet.stream_index, 0))
            if packet.stream_index == index:
                packets += 1
                if not packet.is_discard:
                    shown += 1
                self._check_count(shown)
        if self._container_name == "mp4" and packets < listed:
            raise damaged(f"its header lists {listed} frames, and it holds {packets}")
        end = max(ends.values())
        stated = (container.duration or 0) / av.time_base
        # The last frame may be shown for as long as any other, though no packet says so.
        allowed = _MISSING_SECONDS + end / max(shown, 1)
        if self._states_length and shown and stated > end + allowed:
            raise damaged(f"its header says {stated:.1f} s, and it ends after {end:.1f} s")
        kept = [index, *(track.index for track in container.streams.audio)]
        return shown, max(ends.get(track, 0) for track in kept)

    def _check_count(self, count: int) -> None:
        limit = self._max_frames
        if limit and count > limit:
            raise OverLimit(
                "too_many_frames",
                f"the video has over {limit} frames (max_frames); send it in shorter parts",
            )

    def _decode(self, container: InputContainer, stream: av.VideoStream) -> Iterator[av.VideoFrame]:
        decoder = _decoder_of(stream)
        decoder.thread_count = 1  # With more, FFmpeg loses some errors.
        decoder.options = {"err_detect": "crccheck+explode", "max_pixels": str(self._most_pixels)}
        size = None
        count = 0
        with _decoding_errors("a frame cannot be decoded, or is not of the size in its header"):
            for packet in container.demux(stream):
                self._context.check_cancelled()
                for frame in decoder.decode(packet):
                    size = size or Size(frame.width, frame.height)
                    if size != (frame.width, frame.height):
                        raise UnsupportedImage(
                            f"the video's size changes from {size} to {frame.width}x{frame.height} "
                            f"at frame {count}; split it there, or scale it to one size"
                        )
                    if frame.is_corrupt:
                        raise damaged(f"frame {count} cannot be decoded")
                    count += 1
                    self._check_count(count)
                    yield frame

    def frames(self) -> Iterator[Frame]:
        """Each frame, later than the one before it even where the file's clock jumps back."""
        usual = max(1, round(1 / (self.rate * self.time_base)))
        offset = -round(self.start / self.time_base)
        last: int | None = None
        for frame in self._decoded:
            # An AVI has times only in the order of decoding.
            stated = frame.dts if self._container_name == "avi" else frame.pts
            if last is None:
                if self._container_name == "avi":
                    offset = -(stated or 0)
                ticks = offset + stated if stated is not None else 0
            elif stated is None or stated + offset < last:
                ticks = last + usual
            else:
                ticks = max(stated + offset, last + 1)
            last = ticks
            convert: Callable[[], Array] = partial(self._view.pixels, frame)
            duration = frame.duration or usual
            yield Frame(self.shape, convert, ticks * self.time_base, duration * self.time_base)


@contextmanager
def _decoding_errors(cause: str) -> Iterator[None]:
    try:
        yield
    except av.FFmpegError:
        raise damaged(cause) from None


def _video_stream(container: InputContainer) -> av.VideoStream:
    """The main video. An album's cover is stored as one too."""
    streams = [s for s in container.streams.video if not s.disposition & Disposition.attached_pic]
    if not streams:
        raise NotAnImage("the file has no video in it; send one that has pictures")
    stream = max(streams, key=lambda stream: bool(stream.disposition & Disposition.default))
    if stream.codec_context is None:
        raise UnsupportedImage(
            "the video's codec is not one that segserve reads; export it as H.264"
        )
    return stream


def _decoder_of(stream: av.VideoStream) -> av.VideoCodecContext:
    """FFmpeg's own decoders for WebM drop its alpha."""
    tags = {name.lower(): value for name, value in stream.metadata.items()}
    name = _ALPHA_DECODERS.get(stream.codec_context.name)
    if name and tags.get("alpha_mode") == "1":
        decoder = av.CodecContext.create(name, "r")
        assert isinstance(decoder, av.VideoCodecContext)
        for tag in ("colorspace", "color_range", "color_primaries", "color_trc"):
            setattr(decoder, tag, getattr(stream.codec_context, tag))
        return decoder
    return stream.codec_context


def _pixel_bytes(stream: av.VideoStream) -> int:
    stored = stream.codec_context.format
    return stored.padded_bits_per_pixel // 8 + 1 if stored else 2


def _view_of(frame: av.VideoFrame, pixel_aspect: Fraction | None) -> _View:
    """Pixels that are not square are stretched along their longer side, so that none is lost."""
    width, height = frame.width, frame.height
    if pixel_aspect and pixel_aspect > 1:
        width = 2 * round(width * pixel_aspect / 2)
    elif pixel_aspect and pixel_aspect < 1:
        height = 2 * round(height / pixel_aspect / 2)
    # The display matrix takes (x, y) to (ax + cy, bx + dy).
    matrix = frame.side_data.get("DISPLAYMATRIX")
    a, b, _, c, d = (
        np.frombuffer(bytes(matrix), np.int32)[:5].tolist() if matrix else (1, 0, 0, 0, 1)
    )
    if min(abs(a), abs(b)) > max(abs(a), abs(b)) / 100:
        raise UnsupportedImage(
            f"the video is to be shown turned by {frame.rotation} degrees; export it upright"
        )
    stretched = Size(width, height)
    if abs(b) > abs(a):
        return _View(stretched, True, c < 0, b < 0, color.has_alpha(frame))
    return _View(stretched, False, a < 0, d < 0, color.has_alpha(frame))
