"""The one way in, for every protocol and command: plan, admit, decode, predict, write."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Generic, TypeVar

import numpy as np

from segserve.context import RequestContext, run_inline
from segserve.errors import OverLimit
from segserve.formats.writer import Writer
from segserve.imaging.io.opening import Image, open_source
from segserve.imaging.io.source import Source
from segserve.options import Options
from segserve.pipeline import decoding
from segserve.pipeline.decoding import Decoding
from segserve.predictors.frame_state import Carried, FrameState
from segserve.predictors.planning import is_large, over_limit
from segserve.predictors.predictor import Plan, Predictor, Progress, Request, Streaming
from segserve.results.spec import Spec
from segserve.scheduling.job import Job
from segserve.scheduling.scheduler import Scheduler
from segserve.settings import Settings
from segserve.system.limits import MB

T = TypeVar("T")


@dataclass(frozen=True)
class SegmentRequest(Generic[T]):
    """What to segment, with which model and options, and how to write the result."""

    predictor: Predictor
    image: Image
    options: Options
    choose_writer: Callable[[Spec], Writer[T]]
    may_stream: bool = False
    """Whether the writer saves blocks to a file, so that a raster may be larger than memory."""
    progress: Progress = lambda done, total: None
    state: FrameState | None = None
    """The state of the video or the stream, if the image is one of its frames."""
    plan: Plan | None = None
    """That of an earlier frame of the same shape, where frames leave no state for each other."""


@dataclass(frozen=True)
class Outcome(Generic[T]):
    """A finished request. It holds neither the image nor the model."""

    value: T
    media_type: str
    headers: dict[str, str]


@dataclass(frozen=True)
class _Planned(Generic[T]):
    plan: Plan
    decoding: Decoding
    writer: Writer[T]
    progress: Progress
    state: FrameState | None
    carried: Carried | None

    @property
    def peak_bytes(self) -> int:
        plan = self.plan
        decoding = self.decoding
        if plan.streamed:
            return plan.peak_bytes
        writing = self.writer.memory_bytes * plan.spec.size.pixels
        return int(max(decoding.peak_bytes, decoding.kept_bytes + plan.peak_bytes + writing))


class SegmentTask(Generic[T]):
    """One request. The scheduler calls `plan`, waits for its memory and a core, and calls `run`."""

    def __init__(
        self,
        read: Callable[[], SegmentRequest[T]],
        settings: Settings,
        context: RequestContext,
        max_reply_mb: float | None = None,
    ) -> None:
        """`read` is called as the task is planned, since parsing a body must stay off the event loop."""
        self._read = read
        self._settings = settings
        self._context = context
        self._max_reply_mb = max_reply_mb
        self._planned: _Planned[T] | None = None

    @property
    def job(self) -> Job:
        return self._context.job

    def plan(self) -> int:
        """Apply every limit, having read only the image's header. Returns the peak of `run`."""
        context = self._context
        with context.timed("decode"):
            request = self._read()
            self.job.advice = request.predictor.memory_advice
            planned = self._plan(request)
        self._check_reply(
            planned.writer.reply_bytes * planned.plan.spec.size.pixels, "would be about"
        )
        if planned.state:
            planned.state.claim(planned.plan.state_bytes)
        context.keep_only(planned.decoding.stored_bytes)
        self._planned = planned
        return planned.peak_bytes

    def _plan(self, request: SegmentRequest[T]) -> _Planned[T]:
        context = self._context
        settings = self._settings
        predictor = request.predictor
        image = request.image
        options = request.options
        source = open_for(image, options, settings, context, request.may_stream)
        backdrop = decoding.open_backdrop(options, settings, context)
        state = request.state
        carried = state.for_frame(source.size) if state else None
        streaming = self._streaming(request) if request.may_stream and not state else None

        def with_steps(plan: Plan) -> _Planned[T]:
            writer = request.choose_writer(plan.spec)
            steps = Decoding(predictor.input, plan, source, backdrop, writer.needs_photo)
            return _Planned(plan, steps, writer, request.progress, state, carried)

        def fits(plan: Plan) -> bool:
            planned = with_steps(plan)
            needed = planned.decoding.stored_bytes + planned.peak_bytes
            return needed + predictor.resident_bytes <= context.scheduler.memory.ceiling

        if request.plan:
            return with_steps(request.plan)
        digest = partial(_digest, image)
        return with_steps(
            predictor.plan(Request(source, options, settings, streaming, digest, fits, carried))
        )

    def run(self) -> Outcome[T]:
        assert self._planned
        planned = self._planned
        self._planned = None
        context = self._context
        plan = planned.plan
        writer = planned.writer
        progress = planned.progress
        state = planned.state
        carried = planned.carried

        with context.timed("decode"):
            image, photo = planned.decoding.run(context)
        del planned  # This frees a large file before the network runs.
        prediction = plan.predict(image, writer.layers, context)
        value = writer(replace(prediction, photo=photo), context)

        if not plan.streamed:
            progress(plan.spec.size.pixels, plan.spec.size.pixels)
        if isinstance(value, bytes):
            self._check_reply(len(value), "is")
            context.keep_only(len(value))
        if state and carried and carried.arrays:
            context.check_cancelled()  # After a timeout, the next frame may be under way.
            state.keep(carried, context.scheduler.memory)
        return Outcome(value, writer.media_type, plan.headers | writer.headers())

    def _streaming(self, request: SegmentRequest[T]) -> Streaming:
        def writer_bytes(spec: Spec) -> tuple[float, float]:
            writer = request.choose_writer(spec)
            return writer.array_bytes, writer.scratch_bytes

        return Streaming(writer_bytes, self._context.scheduler.capacity, request.progress)

    def _check_reply(self, size: float, verb: str) -> None:
        limit = self._max_reply_mb
        if limit and size > limit * MB:
            raise OverLimit(
                "reply_too_large",
                f"the reply {verb} {size / MB:.4g} MB, over the limit of {limit:g} MB "
                "(max_response_mb); ask for fewer classes, size=model or a PNG",
            )


def open_for(
    image: Image,
    options: Options,
    settings: Settings,
    context: RequestContext,
    may_stream: bool = False,
) -> Source:
    windowed = isinstance(image, Path) and (may_stream or options.roi)
    large = is_large if windowed else over_limit
    return open_source(image, context, options.page, lambda size: large(size, settings))


def _digest(image: Image) -> bytes:
    if isinstance(image, Path):
        with image.open("rb") as file:
            return hashlib.file_digest(file, "sha256").digest()
    if isinstance(image, bytes):
        return hashlib.sha256(image).digest()
    return (
        hashlib.sha256(np.ascontiguousarray(image).data).digest()
        + f"{image.dtype}{image.shape}".encode()
    )


def run_request(request: SegmentRequest[T], settings: Settings, scheduler: Scheduler) -> Outcome[T]:
    """Run a request on the caller's thread."""
    return run_inline(
        scheduler, lambda context: scheduler.run(SegmentTask(lambda: request, settings, context))
    )
