"""The one way in, for every protocol and command: plan, decode, segment, encode."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Generic, TypeVar

import cv2
import numpy as np
import simplejpeg

from segserve.context import RequestContext
from segserve.errors import OverLimit, SegserveError
from segserve.formats import outputs
from segserve.formats.writer import Writer
from segserve.geometry import Size
from segserve.imaging import tiling
from segserve.imaging.arrays import Array
from segserve.imaging.classes import Kind
from segserve.imaging.io.decode import decode, decoding_bytes
from segserve.imaging.io.header import read_header
from segserve.imaging.postprocess.prediction import Prediction, ResultSpec
from segserve.imaging.scores import ScoreRegion
from segserve.imaging.tiling import RawOutput
from segserve.models.model import Model
from segserve.options import Options
from segserve.pipeline.plan import Plan, make_plan
from segserve.settings import Settings
from segserve.system.limits import MB

T = TypeVar("T")


@dataclass(frozen=True)
class SegmentRequest(Generic[T]):
    """What to segment, with which model and options, and how to write the result."""

    model: Model
    image: bytes | Array
    """A file, or upright RGB pixels."""
    options: Options
    choose_writer: Callable[[ResultSpec], Writer[T]]


class Task(Generic[T]):
    """A request that has been planned and is within the limits."""

    def __init__(self, request: SegmentRequest[T], settings: Settings) -> None:
        self._request, self._settings = request, settings
        image = request.image
        self._header = read_header(image) if isinstance(image, bytes) else None
        self._prepare(self._header.size if self._header else Size(*image.shape[1::-1]))  # type: ignore[union-attr]

    def _prepare(self, source: Size) -> None:
        request = self._request
        self.plan = make_plan(request.model, source, request.options, self._settings)
        self.writer = request.choose_writer(self.plan.spec)

    @property
    def reply_bytes(self) -> int:
        return int(self.writer.reply_bytes * self.plan.spec.size.pixels)

    def memory_within(self, available: float) -> int:
        """The most bytes held at once. More than is available is refused."""
        plan = self.plan
        written = int(self.writer.memory_bytes * plan.spec.size.pixels)
        working = 4 * plan.source.pixels + plan.memory + written
        needed = max(working, decoding_bytes(self._header) if self._header else 0)
        if needed > available:
            raise memory_refusal(needed, available)
        return needed

    def run(self, context: RequestContext) -> T:
        with context.timed("decode"):
            pixels = self._pixels(grey=self.plan.model.preprocessor.channels == 1)
            if (
                pixels.shape[:2] != self.plan.source.shape
            ):  # A PNG's orientation may follow its pixels.
                self._prepare(Size(*pixels.shape[1::-1]))
            photo = self._photo(pixels) if self.writer.needs_photo else None
        with context.timed("preprocess"):
            canvas = self.plan.model.preprocessor.apply(pixels, self.plan.ops)
        regions = _segment(self.plan, canvas, context)
        del pixels, canvas  # This frees a large image as soon as the network is done with it.
        return self.writer(Prediction(self.plan.spec, regions, photo, context))

    def _pixels(self, grey: bool) -> Array:
        image = self._request.image
        if isinstance(image, bytes):
            assert self._header
            return decode(image, self._header, grey)
        return cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)[..., None] if grey else image

    def _photo(self, pixels: Array) -> Array:
        photo = pixels if pixels.shape[2] == 3 else self._pixels(grey=False)
        size = self.plan.spec.size
        return (
            photo
            if size == self.plan.source
            else cv2.resize(photo, size, interpolation=cv2.INTER_AREA)
        )


def _segment(plan: Plan, canvas: Array, context: RequestContext) -> Iterator[ScoreRegion]:
    network, normalize = plan.model.network, plan.model.preprocessor.normalize
    many_runs = tiling.count_runs(plan.augmentations) > 1

    def run(planes: Array) -> RawOutput:
        if many_runs:
            context.yield_slot()
        with context.timed("preprocess"):
            tensor = network.input.tensor(planes, normalize)
        with context.timed("infer"):
            return network.run(tensor, context)

    return tiling.sliding_window(
        canvas, plan.augmentations, plan.undo, run, nearest=plan.spec.kind is Kind.LABELS
    )


def memory_refusal(needed: float, available: float) -> OverLimit:
    return OverLimit(
        "memory_limit",
        f"this needs about {needed / MB:.0f} MB of memory, and {max(0, available) / MB:.0f} MB is the "
        "most that max_memory_mb leaves for it; send a smaller image, or use tile, size=model or "
        "fewer classes",
    )


def warm_up(model: Model, settings: Settings) -> None:
    """Run a made-up photo, so that the first real one finds its code and its memory ready."""
    if model.network.provider.is_device:
        return  # another input size would be compiled or planned, and kept
    fixed_cost = model.preprocessor.usual_size and not model.manifest.serve.tile
    photo = simplejpeg.encode_jpeg(
        np.zeros((1080, 1920, 3) if fixed_cost else (128, 192, 3), np.uint8)
    )
    with suppress(SegserveError):  # the limits, or the network, may refuse this size
        request = SegmentRequest(
            model, photo, Options(), lambda spec: outputs.choose(spec, Options())
        )
        Task(request, settings).run(RequestContext())
