"""A prompted model with one image's prompts from a file. On a large raster, each gets a window."""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import cv2
import numpy as np

from segserve.context import RequestContext
from segserve.errors import BadOption, OverLimit, quoted
from segserve.geometry import Size, Window
from segserve.imaging.arrays import Array
from segserve.imaging.io.reader import ImageReader
from segserve.predictors import planning
from segserve.predictors.instances.predictor import OneRun, instance_spec, run_network
from segserve.predictors.predictor import Decoded, Plan, Request
from segserve.predictors.prompted.predictor import PromptedPredictor, best_of_each
from segserve.predictors.prompted.prompts import Prompt
from segserve.results.instances import BLOCK, Instance, Instances
from segserve.results.semantic import Layer

log = logging.getLogger(__name__)
_USUAL_SIDE = 1024
Read = Callable[[Window], tuple[Array, Array | None]]
"""Gives a window's pixels, and where it has data."""


@dataclass(frozen=True)
class Listed:
    """One object of a file of prompts, in the image's pixels."""

    index: int
    id: int | str | None
    class_id: int
    points: tuple[tuple[float, float], ...]
    """Clicks on the object, or the top left and bottom right corners of its box."""
    is_box: bool

    def __str__(self) -> str:
        """Its name in a message."""
        return f"the index {self.index}" if self.id is None else f"the id {quoted(self.id)}"

    def on_data(self, size: Size, has_data: Callable[[Window], bool]) -> "Listed | None":
        """Without its clicks on nodata. None if that leaves none, or if its box holds no data."""
        if self.is_box:
            return self if has_data(_pixels_under(self.points, size)) else None
        points = tuple(point for point in self.points if has_data(_pixels_under([point], size)))
        return replace(self, points=points) if points else None

    def prompt(self, run: OneRun) -> Prompt:
        placed = run.frame.to_input(np.subtract(self.points, run.window[:2]))
        if self.is_box:
            return Prompt(np.zeros((0, 2)), np.zeros(0), placed)
        return Prompt(placed, np.ones(len(placed)), None)


def _pixels_under(points: Sequence[tuple[float, float]], size: Size) -> Window:
    low = np.clip(np.floor(np.min(points, axis=0)), 0, np.subtract(size, 1)).astype(int)
    high = np.clip(np.ceil(np.max(points, axis=0)), low + 1, size).astype(int)
    return Window(*low.tolist(), *(high - low).tolist())


def _needed(listed: Listed, side: int, size: Size) -> Array:
    """The corners of what a window must show. A click says nothing of its object's size."""
    low, high = np.min(listed.points, axis=0), np.max(listed.points, axis=0)
    margin = np.maximum(side / 16, (high - low) / 4) if listed.is_box else side / 4
    corners: Array = np.clip([low - margin, high + margin], 0, size)
    return corners


def shared_windows(
    prompts: list[Listed], side: int, size: Size
) -> tuple[list[tuple[Window, list[Listed]]], list[Listed]]:
    """Square windows from the top down, each with its prompts; and the prompts that need larger ones."""
    if max(size) <= side:
        return [(Window.whole(size), prompts)] if prompts else [], []
    needs = np.reshape([_needed(listed, side, size) for listed in prompts], (-1, 2, 2))
    lows, highs = needs[:, 0], needs[:, 1]
    waiting = (highs - lows <= side).all(axis=1)
    too_large = [prompts[index] for index in np.flatnonzero(~waiting)]
    windows = []
    for seed in np.lexsort(lows.T):
        if not waiting[seed]:
            continue
        low, high = needs[seed]
        spans = (np.maximum(highs, high) - np.minimum(lows, low)).max(axis=1)
        near = np.flatnonzero(waiting & (spans <= side))
        members = []
        for index in near[np.argsort(spans[near], kind="stable")]:
            wider = np.minimum(low, lows[index]), np.maximum(high, highs[index])
            if (wider[1] - wider[0]).max() <= side:
                low, high = wider
                members.append(index)
        waiting[members] = False
        sides = np.minimum(side, size)
        corner = np.clip(np.round((low + high - sides) / 2), 0, size - sides).astype(int)
        window = Window(*corner.tolist(), *sides.tolist())
        windows.append((window, [prompts[index] for index in sorted(members)]))
    return windows, too_large


def _is_cut(listed: Listed, instance: Instance, window: Window, size: Size) -> bool:
    """Whether a clicked object runs on past its window. Stray pieces of its mask do not count."""
    mask = instance.mask
    if listed.is_box or not mask.pixels:
        return False
    _, pieces, stats, _ = cv2.connectedComponentsWithStats(mask.crop())
    bounds = mask.bounds.moved(*window[:2])
    clicks = np.subtract(listed.points, bounds[:2]).astype(int).clip(0, np.subtract(bounds.size, 1))
    clicked = set(pieces[clicks[:, 1], clicks[:, 0]].tolist()) - {0}
    largest = 1 + stats[1:, cv2.CC_STAT_AREA].argmax()
    for number in clicked or {largest}:
        piece = Window(*stats[number, :4].tolist()).moved(*bounds[:2])
        if 0 < window.left == piece.left or piece.right == window.right < size.width:
            return True
        if 0 < window.top == piece.top or piece.bottom == window.bottom < size.height:
            return True
    return False


@dataclass(frozen=True, kw_only=True)
class ListedPredictor(PromptedPredictor):
    """Gives an instance for each of its prompts. Its classes are those of their file."""

    memory_advice = "use --output polygons or --format tiff, which read a TIFF by window"
    prompts: tuple[Listed, ...] = ()
    size: Size | None = None
    """The size of the image that the prompts were drawn on, where their file states it."""

    @property
    def options(self) -> frozenset[str]:
        others = {"points", "negative_points", "boxes", "grid", "min_stability", "iou", "roi"}
        return super().options - others

    def _why_not(self, option: str) -> str:
        return "a run with --prompts"

    def example_options(self, size: Size) -> dict[str, object]:
        return {}

    def _plan(self, request: Request) -> Plan:
        source = request.source
        self._check_prompts(source.size)
        whole = Window.whole(source.size)
        spec = instance_spec(self, request, whole)
        selection = self.input.select(source, request.options)
        is_large = source.on_disk and planning.is_large(source.size, request.settings)
        streaming = request.streaming if is_large else None
        if not streaming:
            planning.check_size("the image is", source.size, request.settings, self.memory_advice)
        # A photo is seen whole, as the model was trained to see it.
        side = max(source.size)
        if source.is_placed or (source.is_tiff and source.size.pixels > planning.STREAMED_PIXELS):
            side = max(self.input.preprocessor.usual_size or (_USUAL_SIDE,))
        reader = ImageReader(source, selection) if streaming else None
        windows = _Windows(self, request, reader, side)
        peak = windows.planned_bytes
        if streaming:
            peak += int(BLOCK.pixels * sum(streaming.writer_bytes(spec)))

        def predict(image: Decoded, wanted: Sequence[Layer], context: RequestContext) -> Instances:
            if not reader:
                found = windows.instances(partial(_part_of, image), context)
                return Instances(spec, sorted(found, key=lambda i: i.prompt or 0), image.valid)

            def read(window: Window) -> tuple[Array, Array | None]:
                if spec.has_nodata:
                    return reader.read_with_mask(window)
                return reader.read(window), None

            def read_valid(window: Window) -> Array | None:
                with context.reserving(reader.peak_bytes(window, True, False)):
                    return reader.valid(window) if spec.has_nodata else None

            return Instances(spec, windows.instances(read, context), read_valid=read_valid)

        return Plan(spec, whole, selection, peak, predict, streamed=bool(streaming))

    def _check_prompts(self, size: Size) -> None:
        if self.size and self.size != size:
            turned = "; its boxes may ignore the EXIF rotation" if self.size == size.shape else ""
            raise BadOption(
                f"it is {size} when upright, but its prompts were drawn on {self.size}{turned}; "
                "give the same photo, or move the boxes and mend its width and height"
            )
        for listed in self.prompts:
            if not listed.is_box:
                continue
            if not self.decoder.takes_boxes:
                raise BadOption(
                    "this model's decoder takes no boxes; give points, or export it with "
                    "python -m segserve.tools.export_sam"
                )
            low, high = np.divide(listed.points, size)
            if (low >= high).any():
                raise BadOption(f"its box with {listed} has no area; correct it, or remove it")
            # A box may overhang the photo, but by no more than the photo's own size.
            if low.max() >= 1 or high.min() <= 0 or low.min() < -1 or high.max() > 2:
                raise BadOption(
                    f"its box with {listed} lies outside its {size} pixels; correct it, or remove it"
                )


def _part_of(image: Decoded, window: Window) -> tuple[Array, Array | None]:
    assert image.pixels is not None
    valid = None if image.valid is None else image.valid[window.slices]
    return image.pixels[window.slices].copy(), valid


class _Windows:
    """Answers one image's prompts. Those that their window cuts go again, with one twice as wide."""

    def __init__(
        self, model: ListedPredictor, request: Request, reader: ImageReader | None, side: int
    ) -> None:
        self._model = model
        self._request = request
        self._reader = reader
        self._size = request.source.size
        self._side = side
        first = Window(0, 0, min(side, self._size.width), min(side, self._size.height))
        self.planned_bytes = self._bytes(self._run_on(first))

    def _run_on(self, window: Window) -> OneRun:
        options = self._request.options.model_copy(update={"roi": window})
        run = OneRun.of(self._model, replace(self._request, options=options))
        planning.check_network(run.frame.fed, self._request.settings, "raise that limit")
        return run

    def _bytes(self, run: OneRun) -> int:
        model = self._model
        pixels = run.selection.pixel_bytes * run.window.size.pixels
        if self._reader:
            pixels = self._reader.peak_bytes(run.window, run.spec.has_nodata, False)
        decoding = model.batch_size * model.decoder_bytes + run.mask_bytes
        return pixels + model.embeddings.each_bytes + max(run.network_bytes, decoding)

    def instances(self, read: Read, context: RequestContext) -> Iterator[Instance]:
        chosen = set(instance_spec(self._model, self._request, Window.whole(self._size)).ids)
        waiting = [listed for listed in self._model.prompts if listed.class_id in chosen]
        total = len(waiting)
        done = 0
        side = self._side
        while waiting:
            windows, waiting = shared_windows(waiting, side, self._size)
            for window, members in windows:
                run = self._affordable_run(window, members[0], context)
                with context.reserving(max(0, self._bytes(run) - self.planned_bytes)):
                    found, cut = self._answer(run, members, read, context)
                waiting += cut
                yield from (instance.moved(*window[:2]) for instance in found)
                done += len(members) - len(cut)
                if self._reader and self._request.streaming:
                    context.mark_unused(sum(instance.mask.bits.nbytes for instance in found))
                    pixels = self._size.pixels
                    self._request.streaming.progress(pixels * done // total, pixels)
            side *= 2

    def _affordable_run(self, window: Window, listed: Listed, context: RequestContext) -> OneRun:
        if not planning.over_limit(window.size, self._request.settings):
            run = self._run_on(window)
            if self._bytes(run) - self.planned_bytes <= max(0, context.reservable):
                return run
        other = "give a smaller box" if listed.is_box else "move its point, or give a box instead"
        raise OverLimit(
            "image_too_large",
            f"the object of the prompt with {listed} needs a window of {window.size}, which "
            f"--max-megapixels or --max-memory-mb does not allow; raise them, or {other}",
        )

    def _refuse_nodata(self, members: list[Listed], window: Window, valid: Array) -> None:
        for listed in members:
            if not listed.on_data(self._size, lambda part: bool(valid[part.within(window)].any())):
                raise BadOption(f"its prompt with {listed} lies on nodata; move it, or remove it")

    def _answer(
        self, run: OneRun, members: list[Listed], read: Read, context: RequestContext
    ) -> tuple[list[Instance], list[Listed]]:
        """A window's instances, and the prompts whose objects it cuts."""
        model = self._model
        prompts = [listed.prompt(run) for listed in members]
        for prompt in prompts:
            model.decoder.check(prompt)
        with context.timed("decode"):
            pixels, valid = read(run.window)
        if valid is not None:
            self._refuse_nodata(members, run.window, valid)
        image = Decoded(pixels)
        del pixels
        embeddings = run_network(model, image.take, run.frame, context)
        answers = model.decode(prompts, run.frame, embeddings, context)
        found = []
        cut = []
        for instance in best_of_each(answers, run.frame, run.spec.options.min_score):
            listed = members[instance.prompt or 0]
            if valid is not None:
                instance = replace(instance, mask=instance.mask.within(valid))
            if _is_cut(listed, instance, run.window, self._size):
                cut.append(listed)
                continue
            if not instance.mask.pixels:
                log.warning("the prompt with %s has an empty mask", listed)
            named = replace(
                instance, class_id=listed.class_id, prompt=listed.index, prompt_id=listed.id
            )
            found += run.kept([named], None, context)
        return found, cut
