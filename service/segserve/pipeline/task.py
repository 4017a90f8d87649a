"""The one way in, for every protocol and command: plan, decode, segment, encode."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter
from typing import Generic, TypeVar

from segserve.context import RequestContext, run_inline
from segserve.errors import OverLimit
from segserve.formats.writer import Writer
from segserve.imaging.io.reader import ImageReader
from segserve.imaging.io.source import Source
from segserve.imaging.io.sources import Image, open_source
from segserve.imaging.postprocess import sieve
from segserve.imaging.postprocess.prediction import ResultSpec
from segserve.models.model import Model
from segserve.options import Options
from segserve.pipeline import predict
from segserve.pipeline.plan import Plan, is_large, make_plan, over_limit
from segserve.pipeline.predict import Progress
from segserve.pipeline.sample_scale import check_samples
from segserve.pipeline.strips import Strips, cut_into_strips
from segserve.scheduling.scheduler import Job, Scheduler
from segserve.settings import Settings
from segserve.system.limits import MB

T = TypeVar("T")


@dataclass(frozen=True)
class SegmentRequest(Generic[T]):
    """What to segment, with which model and options, and how to write the result."""

    model: Model
    image: Image
    options: Options
    choose_writer: Callable[[ResultSpec], Writer[T]]
    may_stream: bool = False
    """Whether the writer saves blocks to a file, so that a raster may be larger than memory."""
    progress: Progress = lambda done, total: None


@dataclass(frozen=True)
class Outcome(Generic[T]):
    """A finished request. It holds neither the image nor the model."""

    value: T
    media_type: str
    headers: dict[str, str]
    tiled: bool


@dataclass(frozen=True)
class _Planned(Generic[T]):
    source: Source
    plan: Plan
    strips: Strips | None
    writer: Writer[T]
    progress: Progress
    since: float


class SegmentTask(Generic[T]):
    """One request, as the scheduler runs it. `read` is called while it is planned."""

    def __init__(
        self,
        read: Callable[[], SegmentRequest[T]],
        settings: Settings,
        context: RequestContext,
        max_reply_mb: float | None = None,
    ) -> None:
        self._read, self._settings, self._context = read, settings, context
        self._max_reply_mb = max_reply_mb
        self._planned: _Planned[T] | None = None

    @property
    def job(self) -> Job:
        return self._context.job

    def plan(self) -> int:
        """Apply every limit, having read only the image's header. Returns the peak of `run`."""
        context, settings = self._context, self._settings
        with context.timed("decode"):
            request = self._read()
            source = open_for(request.image, request.options, settings, context, request.may_stream)
            plan = make_plan(request.model, source, request.options, settings, request.may_stream)
            writer = request.choose_writer(plan.spec)
        self._check_reply(writer.reply_bytes * plan.spec.size.pixels, "would be about")
        context.keep_only(source.stored_bytes)
        if plan.streamed:
            fixed = plan.memory + source.decoding_bytes(samples=True)
            strips = cut_into_strips(
                plan,
                source.block_height or 1,
                writer.array_bytes,
                writer.scratch_bytes + sieve.BYTES_PER_PIXEL * plan.spec.filtered,
                context.scheduler.capacity - fixed,
            )
            peak = fixed + strips.memory
        else:
            strips, peak = None, _peak_in_memory(source, plan, writer)
        self._planned = _Planned(source, plan, strips, writer, request.progress, perf_counter())
        return peak

    def run(self) -> Outcome[T]:
        assert self._planned
        planned, self._planned, context = self._planned, None, self._context
        context.seconds["queue"] += perf_counter() - planned.since
        plan, writer, progress = planned.plan, planned.writer, planned.progress
        reader = ImageReader(planned.source, plan.selection)
        with context.timed("decode"):
            check_samples(plan, planned.source, reader, context)
        if planned.strips:
            value = writer(predict.by_window(plan, reader, planned.strips, progress, context))
        else:
            prediction = predict.in_memory(plan, reader, writer.needs_photo, context)
            del planned, reader  # This frees a large file before the network runs.
            value = writer(prediction)
            progress(plan.spec.size.pixels, plan.spec.size.pixels)
        if isinstance(value, bytes):
            self._check_reply(len(value), "is")
            context.keep_only(len(value))
        return Outcome(value, writer.media_type, writer.headers, plan.tiled)

    def _check_reply(self, size: float, verb: str) -> None:
        if (limit := self._max_reply_mb) and size > limit * MB:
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


def _peak_in_memory(source: Source, plan: Plan, writer: Writer[T]) -> int:
    selection, spec, pixels = plan.selection, plan.spec, plan.window.size.pixels
    deep, masked = source.bands.white != 255, spec.has_nodata
    alpha = source.bands.alpha is not None and (masked or writer.needs_photo)
    kept = max(4, selection.pixel_bytes) + 2 * masked + 4 * (writer.needs_photo and deep) + alpha
    # A grey model's photo is decoded a second time, in colour, beside the grey pixels.
    again = kept if alpha or deep or masked else writer.needs_photo
    viewing = 32 * (writer.needs_photo and deep)
    decoding = source.decoding_bytes(samples=alpha or deep or not selection.as_picture)
    decoding += (selection.converting_bytes + again + viewing) * pixels
    result = writer.memory_bytes + sieve.BYTES_PER_PIXEL * spec.filtered
    return int(max(decoding, kept * pixels + plan.memory + result * spec.size.pixels))


def run_request(request: SegmentRequest[T], settings: Settings, scheduler: Scheduler) -> Outcome[T]:
    """Run a request on the caller's thread."""
    return run_inline(
        scheduler, lambda context: scheduler.run(SegmentTask(lambda: request, settings, context))
    )
