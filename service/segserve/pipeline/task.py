"""The one way in, for every protocol and command: plan, decode, segment, encode."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from time import perf_counter
from typing import Generic, TypeVar

import cv2
import numpy as np

from segserve.context import RequestContext, run_inline
from segserve.errors import OverLimit
from segserve.formats.writer import Writer
from segserve.geometry import Size
from segserve.imaging import arrays, tiling
from segserve.imaging.arrays import Array
from segserve.imaging.io.sources import Image, Source, open_source
from segserve.imaging.postprocess.prediction import Prediction, ResultSpec
from segserve.imaging.scores import ScoreRegion
from segserve.imaging.tiling import RawOutput
from segserve.models.model import Model
from segserve.options import Options
from segserve.pipeline.plan import Plan, make_plan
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


@dataclass(frozen=True)
class Outcome(Generic[T]):
    """A finished request. It holds neither the image nor the model."""

    value: T
    media_type: str
    headers: dict[str, str]
    tiled: bool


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
        self._planned: tuple[Source, Plan, Writer[T], float] | None = None

    @property
    def job(self) -> Job:
        return self._context.job

    def plan(self) -> int:
        """Apply every limit, having read only the image's header. Returns the peak of `run`."""
        context = self._context
        with context.timed("decode"):
            request = self._read()
            source = open_source(request.image, context)
            plan = make_plan(request.model, source.size, request.options, self._settings)
            writer = request.choose_writer(plan.spec)
        pixels = plan.spec.size.pixels
        self._check_reply(writer.reply_bytes * pixels, "would be about")
        context.keep_only(source.stored_bytes)
        self._planned = source, plan, writer, perf_counter()
        # A grey model's photo is decoded a second time, in colour, beside the grey pixels.
        decoding = source.decoding_bytes + source.size.pixels * writer.needs_photo
        working = 4 * source.size.pixels + plan.memory + int(writer.memory_bytes * pixels)
        return max(decoding, working)

    def run(self) -> Outcome[T]:
        assert self._planned
        (source, plan, writer, queued), self._planned, context = self._planned, None, self._context
        context.seconds["queue"] += perf_counter() - queued
        with context.timed("decode"):
            least = None if writer.needs_photo else plan.least_decoded
            pixels = source.read(plan.model.preprocessor.channels == 1, least)
            photo = _photo(source, pixels, plan) if writer.needs_photo else None
        with context.timed("preprocess"):
            ops = plan.ops
            if least:
                ops = (replace(ops[0], before=Size(*pixels.shape[1::-1])), *ops[1:])
            canvas = plan.model.preprocessor.apply(pixels, ops)
        regions = _segment(plan, canvas, context)
        # This frees a large image as soon as the network is done with it.
        del source, pixels, canvas
        value = writer(Prediction(plan.spec, regions, photo, context))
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


def run_request(request: SegmentRequest[T], settings: Settings, scheduler: Scheduler) -> T:
    """Run a request on the caller's thread."""
    return run_inline(
        scheduler,
        lambda context: scheduler.run(SegmentTask(lambda: request, settings, context)).value,
    )


def _photo(source: Source, pixels: Array, plan: Plan) -> Array:
    photo = pixels if pixels.shape[2] == 3 else source.read(grey=False)
    size = plan.spec.size
    return photo if size == source.size else cv2.resize(photo, size, interpolation=cv2.INTER_AREA)


def _segment(plan: Plan, canvas: Array, context: RequestContext) -> Iterator[ScoreRegion]:
    network, normalize = plan.model.network, plan.model.preprocessor.normalize
    many_runs = tiling.count_runs(plan.augmentations) > 1

    gain = plan.model.preprocessor.gain(canvas)
    # Stretching each tile to its own range would leave seams.
    min_max = plan.model.manifest.config.postprocess.min_max and not plan.tiled

    def run(planes: Array) -> RawOutput:
        if many_runs:
            context.yield_slot()
        with context.timed("preprocess"):
            tensor = network.input.tensor(
                planes if gain == 1 else planes * np.float32(gain), normalize
            )
        with context.timed("infer"):
            output = network.run(tensor, context)
        return RawOutput(arrays.min_max(output.values)) if min_max else output

    return tiling.sliding_window(canvas, plan.augmentations, plan.undo, run, plan.way_back)
