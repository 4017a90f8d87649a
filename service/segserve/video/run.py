"""A video through a model. Each frame is a task of its own, so other work runs between frames."""

import math
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Generic, TypeVar

import numpy as np

from segserve.context import RequestContext
from segserve.errors import Busy, Cancelled
from segserve.formats import tensors
from segserve.formats.writer import Writer
from segserve.imaging.arrays import Array
from segserve.imaging.io.opening import ArraySource
from segserve.imaging.io.reader import covering, covering_bytes
from segserve.options import Format, Options
from segserve.pipeline.decoding import open_backdrop
from segserve.pipeline.task import Outcome, SegmentRequest, SegmentTask
from segserve.predictors.frame_state import FrameState
from segserve.predictors.predictor import Plan, Predictor, Progress
from segserve.results import paint
from segserve.results.spec import Spec
from segserve.settings import Settings
from segserve.system.limits import MB
from segserve.video import formats
from segserve.video.containers import require_extra
from segserve.video.frame import Frame

T = TypeVar("T")
_LIBRARY_BYTES = 40 * MB  # FFmpeg's code takes this much, once it has been used.
_LEAST_BYTES = 16 * MB  # The codecs' tables and the file's index take this, for frames of any size.
_PICTURE_BYTES = 8  # A result waits for the encoder at up to this much a pixel.


@dataclass(frozen=True)
class VideoRequest:
    """Which video to segment, with which model and options."""

    predictor: Predictor
    video: bytes | Path
    options: Options
    accepted: Sequence[Format] = ()
    """The client's formats, most wanted first."""
    progress: Progress = lambda done, total: None
    """Takes the number of frames that are done, and the total."""
    is_upload: bool = False
    """Whether the limits on a client's request apply."""


class _FrameTask(SegmentTask[T]):
    """A frame as a photo. Its pixels are made only once it has a core, since a plan needs none."""

    def __init__(
        self,
        frame: Frame,
        request_for: Callable[[Array], SegmentRequest[T]],
        settings: Settings,
        context: RequestContext,
        max_reply_mb: float | None,
    ) -> None:
        blank = np.broadcast_to(np.uint8(0), frame.shape)
        super().__init__(lambda: request_for(blank), settings, context, max_reply_mb)
        self._frame = frame

    def plan(self) -> int:
        peak = super().plan()
        assert self._planned
        self.made_plan = self._planned.plan
        return peak + 3 * math.prod(self._frame.shape)  # Turning it upright takes two copies.

    def run(self) -> Outcome[T]:
        assert self._planned
        decoding = replace(self._planned.decoding, source=ArraySource(self._frame.pixels()))
        self._planned = replace(self._planned, decoding=decoding)
        return super().run()


@dataclass
class _Running(Generic[T]):
    frame: Frame
    context: RequestContext
    result: Future[Outcome[T]]


class VideoRun:
    """One video, from `open` to `close`. Its context holds the codecs' memory, and can cancel it.

    The caller's thread decodes and encodes. On a server, or with one thread, it does so in a CPU
    slot that it gives up between frames.
    """

    def __init__(self, request: VideoRequest, settings: Settings, context: RequestContext) -> None:
        request.predictor.check_takes_frames()
        require_extra()
        self._request = request
        self._settings = settings
        self._context = context
        self._state = FrameState()
        self._plan: Plan | None = None
        """Every frame's, unless each has its own state."""
        self._opened = ExitStack()
        in_order = request.predictor.needs_order(request.options)
        # One frame more than the cores waits, so that a core that is done has the next at hand.
        self._ahead = 1 if in_order or settings.threads == 1 else settings.threads + 1
        self.headers: dict[str, str] = {}
        """What a protocol would say of each frame."""

    def close(self) -> None:
        self._opened.close()

    def results(self, choose_writer: Callable[[Spec], Writer[T]]) -> Generator[T, None, None]:
        """Yield what the writer makes of each frame."""
        with closing(self):
            self.open(choose_writer)
            self._reserve(0)
            for _, value in self._each(choose_writer):
                yield value

    def open(self, choose_writer: Callable[[Spec], Writer[Any]] | None = None) -> None:
        """Check the file and apply every limit, before any frame runs."""
        from segserve.video.reading import VideoReader

        request = self._request
        self._context.job.advice = "send a video with smaller frames"
        max_frames = self._settings.max_frames if request.is_upload else None
        self._context.count_once("av", _LIBRARY_BYTES)
        self._context.reserve(_LEAST_BYTES)
        with self._on_core():
            reader = VideoReader(request.video, self._settings, self._context, max_frames)
        self._reader = self._opened.enter_context(closing(reader))

        def noting(spec: Spec) -> Writer[Any]:
            self._spec = spec
            if choose_writer:
                self._writer = choose_writer(spec)
            else:
                self.format = formats.choose(spec, request.accepted)
                self._writer = formats.frame_writer(spec, self.format)
            return self._writer

        blank = Frame(reader.shape, lambda: np.empty(0), reader.start, reader.start)
        with RequestContext(self._context.scheduler) as context:
            task = self._task(blank, noting, context)
            self._frame_peak = task.plan()
        self.headers = task.made_plan.headers
        if not request.predictor.needs_order(request.options):
            self._plan = task.made_plan
        if request.options.background_image is not None:
            self._scale_backdrop()

    def _scale_backdrop(self) -> None:
        """Decode and scale the backdrop once, and not for each frame."""
        context = self._context
        options = self._request.options
        size = self._spec.size
        source = open_backdrop(options, self._settings, context)
        assert source
        context.reserve(3 * size.pixels)
        with context.reserving(covering_bytes(source, size)), self._on_core():
            picture = paint.backdrop(covering(source, size), None)
        picture.flags.writeable = False  # Each frame is then painted on a copy.
        scaled = options.model_copy(update={"background_image": picture})
        self._request = replace(self._request, options=scaled)

    def save(self, path: Path) -> None:
        """Write the whole result to a file."""
        if self.format == "jsonl":
            with path.open("wb") as file:
                file.writelines(self._lines())
        else:
            for _ in self._encode(path):
                pass

    def chunks(self) -> Generator[bytes, None, None]:
        """Yield the result as it is made: once for each frame at least, though that may be empty."""
        if self.format == "jsonl":
            yield from self._lines()
            return
        sink = _Sink()
        with closing(self._encode(sink)) as steps:
            for _ in steps:
                yield sink.take()
        yield sink.take()

    def _lines(self) -> Iterator[bytes]:
        self._reserve(0)
        documents = self._each(lambda spec: formats.frame_writer(spec, "jsonl"))
        for number, (frame, document) in enumerate(documents):
            when = tensors.dumps({"frame": number, "time": round(float(frame.time), 6)})
            yield b"%b,%b\n" % (when[:-1], document[1:].replace(b"\n", b""))

    def _encode(self, target: "Path | _Sink") -> Generator[None, None, None]:
        from segserve.video.writing import Pictures, VideoWriter

        form = formats.FORMATS[self.format]
        spec = self._spec
        threads = self._settings.threads
        pictures = Pictures(form, spec.size, formats.channels_of(spec), self._reader.first)
        self._reserve(pictures.encoder_bytes(threads))

        def converting(spec: Spec) -> Writer[Any]:
            writer = formats.frame_writer(spec, self.format)
            return replace(writer, write=lambda *given: pictures.convert(writer.write(*given)))

        with (
            closing(VideoWriter(target, form, self._reader, threads)) as writer,
            closing(self._each(converting)) as results,
        ):
            for frame, picture in results:
                yield from self._in_steps(writer.write(picture, frame.time, frame.duration))
            yield from self._in_steps(writer.finish())

    def _in_steps(self, steps: Iterator[None]) -> Iterator[None]:
        """Take each step on a core. None is held in between, when a slow client may be waited for."""
        is_done = False
        while not is_done:
            with self._on_core():
                is_done = next(steps, StopIteration) is StopIteration
            yield

    def _reserve(self, encoder_bytes: int) -> None:
        """Hold memory for the encoder, and for the frames that wait before or after their tasks.

        The video starts only if one frame's task fits too, so videos cannot all wait for each other.
        """
        context = self._context
        pixel_bytes = _PICTURE_BYTES + self._writer.array_bytes + self._writer.reply_bytes
        waiting = self._reader.frame_bytes + int(pixel_bytes * self._spec.size.pixels)
        least = encoder_bytes + 2 * waiting + self._frame_peak
        affordable = int(max(0, context.reservable - least) // waiting) + 1
        self._ahead = min(self._ahead, affordable)
        context.reserve(encoder_bytes + (self._ahead + 1) * waiting + self._frame_peak)
        context.keep_only(context.job.held - self._frame_peak)

    def _each(
        self, choose_writer: Callable[[Spec], Writer[T]]
    ) -> Generator[tuple[Frame, T], None, None]:
        """Yield each frame with its result, in order, while the next frames are under way."""
        running: deque[_Running[T]] = deque()
        frames = self._decoded(self._reader.frames())
        done = 0
        try:
            upcoming = next(frames, None)
            while upcoming or running:
                if upcoming and len(running) < self._ahead:
                    running.append(self._start(upcoming, choose_writer))
                    upcoming = next(frames, None)
                    continue
                value = self._wait_for(running, choose_writer)
                finished = running.popleft().frame
                if upcoming:  # This frame runs while the finished one is encoded.
                    running.append(self._start(upcoming, choose_writer))
                yield finished, value
                done += 1
                self._request.progress(done, max(done, self._reader.count))
                upcoming = next(frames, None)
        finally:
            for item in running:
                item.context.cancel(Cancelled("its video was stopped"))

    def _decoded(self, frames: Iterable[Frame]) -> Iterator[Frame]:
        remaining = iter(frames)
        while True:
            with self._on_core():
                frame = next(remaining, None)
            if frame is None:
                return
            yield frame

    def _start(self, frame: Frame, choose_writer: Callable[[Spec], Writer[T]]) -> _Running[T]:
        scheduler = self._context.scheduler
        context = RequestContext(scheduler)
        context.job.model = self._context.job.model
        result = scheduler.submit(self._task(frame, choose_writer, context))
        result.add_done_callback(lambda _: context.close())
        return _Running(frame, context, result)

    def _wait_for(
        self, running: deque[_Running[T]], choose_writer: Callable[[Spec], Writer[T]]
    ) -> T:
        """Return the oldest frame's result. One that gave way to other work is queued again."""
        for _ in range(Busy.retries):
            if not isinstance(self._error_of(running[0]), Busy):
                break
            running[0] = self._start(running[0].frame, choose_writer)
        self._error_of(running[0])
        return running[0].result.result().value

    def _error_of(self, item: _Running[T]) -> BaseException | None:
        """Wait for a frame's task, which is cancelled if the video is."""
        with self._context.interruptible(
            lambda: item.context.cancel(Cancelled("its video was stopped"))
        ):
            error = item.result.exception()
        self._context.check_cancelled()
        return error

    def _task(
        self, frame: Frame, choose_writer: Callable[[Spec], Writer[T]], context: RequestContext
    ) -> _FrameTask[T]:
        request = self._request
        state = self._state
        plan = self._plan

        def request_for(pixels: Array) -> SegmentRequest[T]:
            return SegmentRequest(
                request.predictor, pixels, request.options, choose_writer, state=state, plan=plan
            )

        max_reply_mb = self._settings.max_response_mb if request.is_upload else None
        return _FrameTask(frame, request_for, self._settings, context, max_reply_mb)

    @contextmanager
    def _on_core(self) -> Iterator[None]:
        scheduler = self._context.scheduler
        job = self._context.job
        try:
            # This thread mostly waits for the encoder's own, so its slot would leave a core idle.
            # A server pays that price, since its other requests must get their share.
            if self._request.is_upload or self._settings.threads == 1:
                scheduler.return_to_core(job).result()
            self._context.check_cancelled()
            yield
        finally:
            if scheduler.has_slot(job):
                scheduler.acquire(job, 0, slot=False).result()


class _Sink:
    """A file that cannot seek, whose bytes are taken away as they come."""

    def __init__(self) -> None:
        self._parts: list[bytes] = []

    def write(self, data: bytes) -> int:
        self._parts.append(bytes(data))
        return len(data)

    def take(self) -> bytes:
        data = b"".join(self._parts)
        self._parts.clear()
        return data
