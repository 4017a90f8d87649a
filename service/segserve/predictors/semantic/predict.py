"""From a plan and its image to a prediction, whose network runs as the result is read."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from itertools import product
from operator import sub
from typing import TYPE_CHECKING

import cv2
import numpy as np

from segserve.context import RequestContext
from segserve.errors import UnsupportedSize
from segserve.geometry import Size, Window
from segserve.imaging import arrays
from segserve.imaging.arrays import Array
from segserve.imaging.io.reader import ImageReader
from segserve.imaging.preprocess.geometry_ops import Stretch
from segserve.imaging.resampler import Resampler1D
from segserve.imaging.scores import LazyResize, RawOutput, ScoreRegion
from segserve.predictors.frame_state import Carried
from segserve.predictors.predictor import Decoded, Progress
from segserve.predictors.semantic import blending, tiling
from segserve.predictors.semantic.blocks import Strip, finished_blocks
from segserve.predictors.semantic.canvas import Canvas, StripCanvas, WholeCanvas
from segserve.predictors.semantic.layers import LayerReader, needs_probabilities
from segserve.predictors.semantic.plan import SemanticPlan
from segserve.predictors.semantic.smoothing import smoothed
from segserve.predictors.semantic.strips import BLOCK_HEIGHT, Strips
from segserve.results.semantic import Layer, SemanticResult
from segserve.results.spec import SemanticSpec
from segserve.system.limits import MB

if TYPE_CHECKING:  # The predictor imports this module.
    from segserve.predictors.semantic.predictor import SemanticPredictor

# Scores that a device resizes to the photo may take this much, which even WebGPU can bind.
_MOST_RESIZED_BYTES = 120 * MB


def in_memory(
    plan: SemanticPlan,
    carried: Carried | None,
    image: Decoded,
    wanted: Sequence[Layer],
    context: RequestContext,
) -> SemanticResult:
    spec = plan.spec
    valid = image.valid
    if valid is not None and spec.size != plan.window.size:
        valid = (
            cv2.resize(valid.view(np.uint8), spec.size, interpolation=cv2.INTER_NEAREST_EXACT) > 0
        )
    whole = Window.whole(spec.size)
    # Only the regions refer to the canvas, so it is freed as soon as the network is done with it.
    if _device_can_decide(plan, wanted):
        regions = _labels_from_device(plan, _canvas(plan, image, context), context)
    else:
        regions = _regions(plan, _canvas(plan, image, context), whole, context)
    return whole_result(spec, regions, plan.reader, valid, carried, wanted, context)


def whole_result(
    spec: SemanticSpec,
    regions: Iterable[ScoreRegion],
    reader: LayerReader,
    valid: Array | None,
    carried: Carried | None,
    wanted: Sequence[Layer],
    context: RequestContext,
) -> SemanticResult:
    """The result in one block, from scores that cover all of it."""
    if carried and spec.options.smooth:
        regions, reader = smoothed(spec, regions, reader, carried, context)
    strip = Strip(Window.whole(spec.size), spec.size.height, regions, lambda _: valid)
    return SemanticResult(spec, list(finished_blocks(spec, [strip], wanted, reader, context)))


def _canvas(plan: SemanticPlan, image: Decoded, context: RequestContext) -> WholeCanvas:
    with context.timed("preprocess"):
        preprocessor = plan.model.input.preprocessor
        ops = plan.ops
        pixels = image.take()
        decoded = Size(pixels.shape[1], pixels.shape[0])
        if decoded != plan.window.size:  # The decoder has already shrunk the image.
            ops = (replace(ops[0], before=decoded), *ops[1:])
        planes = preprocessor.apply(pixels, ops)
        return WholeCanvas(planes, preprocessor.adjustment(planes), image.valid)


def by_window(
    plan: SemanticPlan,
    reader: ImageReader,
    strips: Strips,
    progress: Progress,
    wanted: Sequence[Layer],
    context: RequestContext,
) -> SemanticResult:
    """Segment a raster strip by strip. The network runs as the result's blocks are read."""
    spec = plan.spec
    size = spec.size

    def valid(window: Window) -> Array | None:
        return reader.valid(window.moved(*plan.window[:2])) if spec.has_nodata else None

    def report(block: Window) -> None:
        progress(block.left * size.height + block.width * block.bottom, size.pixels)

    def strip(window: Window) -> Strip:
        columns = blending.canvas_columns(
            plan.augmentations, plan.undo, plan.inverse, window.slices[1]
        )
        canvas = StripCanvas(reader, plan, columns, strips, context)
        return Strip(window, BLOCK_HEIGHT, _regions(plan, canvas, window, context), valid, report)

    progress(0, size.pixels)
    each_strip = map(strip, strips.windows)
    blocks = finished_blocks(spec, each_strip, wanted, plan.reader, context, spill=True)
    return SemanticResult(spec, blocks)


def _device_can_decide(plan: SemanticPlan, wanted: Sequence[Layer]) -> bool:
    """Whether the labels are the argmax of one run, after at most one plain resize."""
    network = plan.model.network
    spec = plan.spec
    if not network.gives_labels or tiling.count_runs(plan.augmentations) > 1:
        return False
    across, down = plan.augmentations[0]
    plain = not any(x.length != x.canvas or x.trim or x.lead or x.mirrored for x in (across, down))
    decided = (
        spec.options.threshold is None
        and not spec.has_nodata
        and not spec.options.smooth
        and not any(map(needs_probabilities, wanted))
    )
    if not (plain and decided):
        return False
    stretched = any(x.fed != x.window and not x.padded for x in (across, down))
    if not plan.undo:
        return not stretched
    first, *others = plan.undo
    fed = Size(across.fed, down.fed)
    small = 4 * len(spec.classes) * spec.size.pixels <= _MOST_RESIZED_BYTES
    one_resize = isinstance(first, Stretch) and first.alignment == "half_pixel" and not others
    return network.resizes_labels and one_resize and fed == plan.canvas and small


def _labels_from_device(
    plan: SemanticPlan, canvas: Canvas, context: RequestContext
) -> Iterator[ScoreRegion]:
    across, down = plan.augmentations[0]
    width, height = plan.spec.size
    with context.timed("preprocess"):
        tensor = network_input(plan, canvas, down.read(0), across.read(0))
    assert tensor is not None
    with context.timed("infer"):
        labels = plan.model.network.labels(tensor, plan.spec.size if plan.undo else None, context)
    if labels is None:
        yield from _regions(plan, canvas, Window.whole(plan.spec.size), context)
        return
    cells = plan.model.output.checked_labels(labels)[:, :height, :width]
    yield ScoreRegion(
        (LazyResize(cells, Resampler1D.identity(height), Resampler1D.identity(width)),)
    )


def _run(model: "SemanticPredictor", tensor: Array, context: RequestContext) -> RawOutput:
    output = model.output.read(model.network.run(tensor, context))
    rule = model.input.spec.sizes
    size = model.input.spec.size_of(tensor)
    if rule.pixel_for_pixel and tuple(map(sub, size, output.size)) != rule.margins.trim:
        raise UnsupportedSize(
            f"for an input of {size} the network rounds its output to {output.size}, which "
            f"would not line up; use tile={model.network.known_size}, or add a Resize to deploy.yaml"
        )
    return output


def network_input(
    plan: SemanticPlan, canvas: Canvas, rows: Resampler1D, columns: Resampler1D
) -> Array | None:
    """The tensor for one window, unless that holds only nodata."""
    part = canvas.read(Window.of(rows.reach, columns.reach))
    if part is None:
        return None
    planes = LazyResize(part, rows.trimmed(), columns.trimmed()).values()
    scaled = canvas.adjustment(planes) if canvas.adjustment else planes
    return plan.model.network.tensor(scaled)


def _regions(
    plan: SemanticPlan, canvas: Canvas, strip: Window, context: RequestContext
) -> Iterator[ScoreRegion]:
    model = plan.model
    many_runs = tiling.count_runs(plan.augmentations) > 1
    tiled = any(len(axis.starts) > 1 for axis in plan.augmentations[0])

    def infer(rows: Resampler1D, columns: Resampler1D) -> RawOutput | None:
        if many_runs:
            context.yield_slot()
        with context.timed("preprocess"):
            tensor = network_input(plan, canvas, rows, columns)
        if tensor is None:
            return None
        with context.timed("infer"):
            return _run(model, tensor, context)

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
        output = infer(rows, columns)
        if not output:
            return model.output.blank()
        if model.min_max:
            return RawOutput(arrays.min_max(output.values, extremes() if tiled else output.values))
        return output

    return blending.sliding_window(
        plan.augmentations, plan.undo, plan.inverse, strip.slices[1], run
    )
