"""The one way in, for every protocol and command: plan, decode, segment, encode."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Generic, TypeVar

import cv2
import numpy as np
import simplejpeg

from segserve.errors import OverLimit, SegserveError
from segserve.formats import outputs
from segserve.formats.writer import Writer
from segserve.geometry import Size
from segserve.imaging import windows
from segserve.imaging.arrays import Array
from segserve.imaging.decode import decode, decoding_bytes
from segserve.imaging.header import read_header
from segserve.imaging.legend import Kind
from segserve.imaging.patch import Patch
from segserve.imaging.prediction import Outline, Prediction
from segserve.imaging.windows import Cells
from segserve.models.model import Model
from segserve.options import Options
from segserve.plan import Plan, make_plan
from segserve.progress import Progress
from segserve.resources import MB
from segserve.settings import Settings

T = TypeVar("T")


@dataclass(frozen=True)
class Order(Generic[T]):
    model: Model
    image: bytes | Array
    """A file, or upright RGB pixels."""
    options: Options
    choose_writer: Callable[[Outline], Writer[T]]


class Task(Generic[T]):
    """An order that is within the limits. Making one reads only the image's header."""

    def __init__(self, order: Order[T], settings: Settings) -> None:
        self._order, self._settings = order, settings
        image = order.image
        self._header = read_header(image) if isinstance(image, bytes) else None
        self._prepare(self._header.size if self._header else Size(*image.shape[1::-1]))  # type: ignore[union-attr]

    def _prepare(self, source: Size) -> None:
        order = self._order
        self.plan = make_plan(order.model, source, order.options, self._settings)
        self.writer = order.choose_writer(self.plan.outline)

    @property
    def reply_bytes(self) -> int:
        return int(self.writer.reply_bytes * self.plan.outline.size.pixels)

    def memory_within(self, available: float) -> int:
        """The most bytes held at once. More than is available is refused."""
        plan = self.plan
        written = int(self.writer.memory_bytes * plan.outline.size.pixels)
        working = 4 * plan.source.pixels + plan.memory + written
        needed = max(working, decoding_bytes(self._header) if self._header else 0)
        if needed > available:
            raise memory_refusal(needed, available)
        return needed

    def run(self, progress: Progress) -> T:
        with progress.stage("decode"):
            pixels = self._pixels(grey=self.plan.model.recipe.channels == 1)
            if pixels.shape[:2] != self.plan.source.shape:  # a PNG turned by trailing metadata
                self._prepare(Size(*pixels.shape[1::-1]))
            photo = self._photo(pixels) if self.writer.needs_photo else None
        with progress.stage("preprocess"):
            canvas = self.plan.model.recipe.apply(pixels, self.plan.moves)
        patches = _segment(self.plan, canvas, progress)
        del pixels, canvas  # a large image goes as soon as the network is done with it
        return self.writer(Prediction(self.plan.outline, patches, photo, progress))

    def _pixels(self, grey: bool) -> Array:
        image = self._order.image
        if isinstance(image, bytes):
            assert self._header
            return decode(image, self._header, grey)
        return cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)[..., None] if grey else image

    def _photo(self, pixels: Array) -> Array:
        photo = pixels if pixels.shape[2] == 3 else self._pixels(grey=False)
        size = self.plan.outline.size
        return (
            photo
            if size == self.plan.source
            else cv2.resize(photo, size, interpolation=cv2.INTER_AREA)
        )


def _segment(plan: Plan, canvas: Array, progress: Progress) -> Iterator[Patch]:
    network, normalize = plan.model.network, plan.model.recipe.normalize
    many_runs = windows.count_runs(plan.views) > 1

    def run(planes: Array) -> Cells:
        if many_runs:
            progress.give_way()
        with progress.stage("preprocess"):
            tensor = network.port.tensor(planes, normalize)
        with progress.stage("infer"):
            return network.run(tensor, progress)

    return windows.sweep(
        canvas, plan.views, plan.undo, run, nearest=plan.outline.kind is Kind.LABELS
    )


def memory_refusal(needed: float, available: float) -> OverLimit:
    return OverLimit(
        "memory_limit",
        f"this needs about {needed / MB:.0f} MB of memory, and {max(0, available) / MB:.0f} MB is the "
        "most that max_memory_mb leaves for it; send a smaller image, or use tile, size=model or "
        "fewer classes",
    )


def rehearse(model: Model, settings: Settings) -> None:
    """Run a made-up photo, so that the first real one finds its code and its memory ready."""
    if model.network.provider.is_device:
        return  # another input size would be compiled or planned, and kept
    fixed_cost = model.recipe.usual_size and not model.manifest.serve.tile
    photo = simplejpeg.encode_jpeg(
        np.zeros((1080, 1920, 3) if fixed_cost else (128, 192, 3), np.uint8)
    )
    with suppress(SegserveError):  # the limits, or the network, may refuse this size
        order = Order(model, photo, Options(), lambda outline: outputs.choose(outline, Options()))
        Task(order, settings).run(Progress())
