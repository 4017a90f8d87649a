"""From a plan and its image to a prediction, whose network runs as the result is read."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache
from itertools import product

import cv2
import numpy as np

from segserve.context import RequestContext
from segserve.geometry import Size, Window
from segserve.imaging import arrays, tiling
from segserve.imaging.arrays import Array
from segserve.imaging.io.reader import ImageReader
from segserve.imaging.postprocess.blocks import Strip
from segserve.imaging.postprocess.prediction import Prediction
from segserve.imaging.resampler import Resampler1D
from segserve.imaging.scores import LazyResize, ScoreRegion
from segserve.imaging.tiling import RawOutput
from segserve.pipeline.canvas import Canvas, StripCanvas, WholeCanvas
from segserve.pipeline.plan import Plan
from segserve.pipeline.strips import BLOCK_HEIGHT, Strips

Progress = Callable[[int, int], None]
"""Is told the pixels that are done, and how many there are."""


def in_memory(
    plan: Plan, reader: ImageReader, with_photo: bool, context: RequestContext
) -> Prediction:
    spec, window, preprocessor = plan.spec, plan.window, plan.model.preprocessor
    with context.timed("decode"):
        if spec.has_nodata:
            pixels, valid = reader.read_with_mask(window)
        else:
            pixels, valid = reader.read(window, None if with_photo else plan.least_decoded), None
        with_alpha = spec.options.output == "cutout"
        photo = reader.photo(pixels, window, spec.size, with_alpha) if with_photo else None
    with context.timed("preprocess"):
        ops = plan.ops
        if (decoded := Size(*pixels.shape[1::-1])) != window.size:
            ops = (replace(ops[0], before=decoded), *ops[1:])
        planes = preprocessor.apply(pixels, ops)
        canvas = WholeCanvas(planes, preprocessor.adjustment(planes), valid)
    if valid is not None and spec.size != window.size:
        valid = (
            cv2.resize(valid.view(np.uint8), spec.size, interpolation=cv2.INTER_NEAREST_EXACT) > 0
        )
    whole = Window.whole(spec.size)
    # Only the regions refer to the canvas, so it is freed as soon as the network is done with it.
    strip = Strip(whole, whole.height, _regions(plan, canvas, whole, context), lambda _: valid)
    return Prediction(spec, [strip], False, photo, context)


def by_window(
    plan: Plan, reader: ImageReader, strips: Strips, progress: Progress, context: RequestContext
) -> Prediction:
    size, masked = plan.spec.size, plan.spec.has_nodata

    def valid(window: Window) -> Array | None:
        return reader.valid(window.moved(*plan.window[:2])) if masked else None

    def report(block: Window) -> None:
        progress(block.left * size.height + block.width * block.bottom, size.pixels)

    def strip(window: Window) -> Strip:
        columns = tiling.canvas_columns(
            plan.augmentations, plan.undo, plan.way_back, window.slices[1]
        )
        canvas = StripCanvas(reader, plan, columns, strips, context)
        return Strip(window, BLOCK_HEIGHT, _regions(plan, canvas, window, context), valid, report)

    progress(0, size.pixels)
    return Prediction(plan.spec, map(strip, strips.windows), True, None, context)


def network_input(
    plan: Plan, canvas: Canvas, rows: Resampler1D, columns: Resampler1D
) -> Array | None:
    """The tensor for one window, unless that holds only nodata."""
    if (part := canvas.read(Window.of(rows.reach, columns.reach))) is None:
        return None
    planes = LazyResize(part, rows.trimmed(), columns.trimmed()).values()
    scaled = canvas.adjustment(planes) if canvas.adjustment else planes
    return plan.model.network.input.tensor(scaled, plan.model.preprocessor.normalize)


def _regions(
    plan: Plan, canvas: Canvas, strip: Window, context: RequestContext
) -> Iterator[ScoreRegion]:
    network, many_runs = plan.model.network, tiling.count_runs(plan.augmentations) > 1
    min_max = plan.model.manifest.config.postprocess.min_max
    tiled = any(len(axis.starts) > 1 for axis in plan.augmentations[0])

    def infer(rows: Resampler1D, columns: Resampler1D) -> RawOutput | None:
        if many_runs:
            context.yield_slot()
        with context.timed("preprocess"):
            tensor = network_input(plan, canvas, rows, columns)
        if tensor is None:
            return None
        with context.timed("infer"):
            return network.run(tensor, context)

    @cache
    def extremes() -> Array:
        """Stretching each tile to its own range would leave seams, so all are run once beforehand."""
        outputs = (
            infer(down.read(top), across.read(left))
            for across, down in plan.augmentations
            for top, left in product(down.starts, across.starts)
        )
        return np.array([(each.values.min(), each.values.max()) for each in outputs if each])

    def run(rows: Resampler1D, columns: Resampler1D) -> RawOutput:
        if not (output := infer(rows, columns)):
            return network.output.blank()
        if min_max:
            return RawOutput(arrays.min_max(output.values, extremes() if tiled else output.values))
        return output

    return tiling.sliding_window(plan.augmentations, plan.undo, plan.way_back, strip.slices[1], run)
