"""Every size and cost of a request, from the image's header and the options alone."""

import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from segserve.errors import NO_SCORES, BadOption, ModelError
from segserve.geometry import Size, Window
from segserve.imaging.classes import with_unknown
from segserve.imaging.io.bands import BandSelection
from segserve.imaging.preprocess.geometry_ops import (
    GeometryOp,
    Pad,
    Stretch,
    padding_only,
    size_after,
)
from segserve.imaging.scores import PIECE_BYTES
from segserve.imaging.tiles import MAX_RUNS, check_runs
from segserve.options import Options
from segserve.predictors import placement
from segserve.predictors.planning import (
    BY_WINDOW,
    check_network,
    check_size,
    is_large,
    result_spec,
    window_of,
)
from segserve.predictors.predictor import Request
from segserve.predictors.semantic import tiling
from segserve.predictors.semantic.blending import Inverse
from segserve.predictors.semantic.layers import LayerReader
from segserve.predictors.semantic.tiling import Augmentation, AxisWindows, Tiling
from segserve.results.spec import SemanticSpec

if TYPE_CHECKING:  # The predictor imports this module.
    from segserve.predictors.semantic.predictor import SemanticPredictor

_LONGEST_MEDIAN = 255  # OpenCV takes no larger one.
_CONVERTING_COPIES = 3  # Turning probabilities into logits holds this many arrays of their size.


@dataclass(frozen=True)
class SemanticPlan:
    """The sizes and steps of one request, fixed before any pixel is decoded."""

    model: "SemanticPredictor"
    window: Window
    """The part of the image that is segmented."""
    selection: BandSelection
    ops: tuple[GeometryOp, ...]
    augmentations: tuple[Augmentation, ...]
    undo: tuple[GeometryOp, ...]
    inverse: Inverse
    tiled: bool
    streamed: bool
    """Whether the image is read, and the result written, a window at a time."""
    spec: SemanticSpec

    @property
    def canvas(self) -> Size:
        return size_after(self.window.size, self.ops)

    @property
    def reader(self) -> LayerReader:
        output = self.model.output
        return LayerReader(output.kind, self.spec.options.threshold, output.threshold)

    @property
    def least_decoded(self) -> Size | None:
        """The size to which the decoder may shrink the image, if serve.yaml allows that."""
        if self.model.reduces_jpegs and self.ops and isinstance(self.ops[0], Stretch):
            return self.ops[0].after
        return None

    @property
    def fed(self) -> Size:
        """The network's largest input."""
        return max(
            (Size(x.fed, y.fed) for x, y in self.augmentations), key=lambda size: size.pixels
        )

    @property
    def padded(self) -> Size:
        """The network's largest input, with the padding that the graph adds to its output."""
        spec = self.model.input.spec
        left, top, right, bottom = (max(0, -side) for side in spec.sizes.margins)
        return spec.fitted(Size(self.fed.width + left + right, self.fed.height + top + bottom))

    @property
    def held_bytes(self) -> float:
        """The bytes of the network's outputs that wait for the windows that overlap them."""
        return self.model.network.footprint.cells * tiling.pixels_held(self.augmentations)

    def _floats_for_a_run(self, across: AxisWindows, down: AxisWindows) -> float:
        """For each channel, the floats that are held while one input of the network is made."""
        spec = self.model.input.spec
        # Normalising makes one copy, and the tensor is another, for each image of a fixed batch.
        copies = 1 + (spec.batch or 1) * max(1, spec.dtype.itemsize // 4)
        if (
            not (across.is_plain and down.is_plain)
            or self.model.input.preprocessor.whole_image_step
        ):
            copies += 2
        # Columns are resampled first, so a window that shrinks still has all of its rows by then.
        extra_rows = max(0, down.window * down.canvas / down.length - down.fed)
        return across.fed * (copies * down.fed + 3 * extra_rows)

    @property
    def memory(self) -> int:
        """The bytes that preprocessing, the network and postprocessing need."""
        footprint = self.model.network.footprint
        fed = self.padded
        floats = max(self._floats_for_a_run(*augmentation) for augmentation in self.augmentations)
        cells = 0.0
        if self.model.output.convert:
            cells += _CONVERTING_COPIES * footprint.cells * fed.pixels
        if self.streamed:  # The rest depends on the width of a strip.
            cells += 3 * footprint.cells * fed.pixels * len(self.augmentations)
        else:
            floats += 2 * max((op.floats_held for op in self.ops), default=0)
            cells += self.held_bytes
        channels = self.model.input.preprocessor.channels
        scratch = min(PIECE_BYTES, 16 * len(self.spec.classes) * self.spec.size.pixels)
        return int(4 * channels * floats + footprint.peak(fed) + cells + scratch)


def make_plan(model: "SemanticPredictor", request: Request, grid: Tiling | None) -> SemanticPlan:
    """Plan a request for one tiling, or for one pass. Raises if that breaks a rule or a limit."""
    source, options, settings = request.source, request.options, request.settings
    preprocessor = model.input.preprocessor
    output = model.output
    window = window_of(source.size, options)
    selection = model.input.select(source, options)
    whole = _whole_image_step(model, selection)
    size = window.size
    may_stream = request.streaming and source.on_disk and options.size == "source" and not whole
    if not may_stream:
        fix = BY_WINDOW
        if whole:
            fix = f"send a smaller one, since this model's {whole} needs all of it"
        check_size("the image is", size if source.on_disk else source.size, settings, fix)
    averaged = options.flip != "none" or options.scales != (1.0,)
    if not output.has_scores and (averaged or options.threshold is not None):
        raise BadOption(f"{'flip or scales' if averaged else 'threshold'} {NO_SCORES}")
    if options.smooth and not output.has_scores:
        raise BadOption(f"smooth {NO_SCORES}")
    resampling = placement.resampling(source, size, model.resolution, options.pixel_size)
    scaled = size_after(size, resampling)
    if any(preprocessor.fixed) and options.scales != (1.0,) and not grid:
        raise BadOption(
            "scales changes the input's size, which this graph fixes; add tile, or use flip"
        )
    floats = selection.gives_floats or bool(resampling)
    ops = resampling if grid else (*resampling, *preprocessor.ops(scaled, floats))
    canvas = size_after(size, ops)
    augmentations = tiling.make_augmentations(
        canvas, options.scales, options.flip, grid, preprocessor.fixed, model.input.spec.sizes
    )
    large = is_large(size, settings) or is_large(canvas, settings)
    streamed = bool(may_stream and grid and (large or tiling.count_runs(augmentations) > MAX_RUNS))
    for across, down in augmentations:
        check_network(Size(across.fed, down.fed), settings, _smaller_input(model, options, grid))
    if not streamed:
        check_runs(tiling.count_runs(augmentations))
        check_size("the image is", size, settings, BY_WINDOW)
        for op in ops:
            cause = "resolution makes" if op in resampling else "transforms make"
            check_size(f"the model's {cause} this image", op.after, settings, "send a smaller one")

    undo = (padding_only(size, ops),) if options.size == "model" else ops
    unknown = output.kind.has_winner and options.threshold is not None
    classes = with_unknown(model.classes) if unknown else model.classes
    # Where classes overlap, class 0 is usually one of the things to keep.
    first_foreground = 0 if output.multilabel and not model.has_background else 1
    foreground = range(first_foreground, len(model.classes))
    result_size = undo[0].before if undo else size
    common = result_spec(model.name, request, window, result_size, classes, foreground)
    spec = SemanticSpec(
        **common.common_fields(),
        has_scores=output.has_scores,
        multilabel=model.multilabel,
        has_unknown=unknown,
        min_area=options.min_area or 0,
    )
    spec = replace(spec, median=_median(model, spec, padding_only(size, ops).before))
    inverse = _inverse(model, undo, bool(grid))
    return SemanticPlan(
        model, window, selection, ops, augmentations, undo, inverse, bool(grid), streamed, spec
    )


def _inverse(model: "SemanticPredictor", undo: tuple[GeometryOp, ...], tiled: bool) -> Inverse:
    if not model.output.has_scores:
        return "nearest"
    padded = any(model.input.spec.sizes.margins) or any(isinstance(op, Pad) for op in undo)
    if model.single_resize and not tiled and not padded:
        return "single"
    return "stepwise"


def _whole_image_step(model: "SemanticPredictor", selection: BandSelection) -> str | None:
    """The name of a step that needs all of the image at once, if there is one."""
    if model.input.preprocessor.whole_image_step:
        return model.input.preprocessor.whole_image_step
    if model.min_max:
        return "min_max"
    return "equalising" if selection.equalized else None


def _median(model: "SemanticPredictor", spec: SemanticSpec, seen: Size) -> int | None:
    """The median filter's side in the result's pixels. `seen` is the image's size as it is run."""
    if not model.median:
        return None
    side = int(model.median * math.sqrt(spec.size.pixels / seen.pixels))
    if side % 2 == 0:
        side += 1
    if side > _LONGEST_MEDIAN:
        raise BadOption(
            f"the model's median filter would be {side} pixels wide here; use size=model"
        )
    if len(spec.classes) > 255:
        raise ModelError("a median filter takes at most 255 classes; remove it from the config")
    return side if side > 1 else None


def _smaller_input(model: "SemanticPredictor", options: Options, grid: Tiling | None) -> str:
    """How a request can bring the network's input within the limit."""
    if all(model.input.preprocessor.fixed):
        return "this graph takes no other size, so raise that limit"
    if grid:
        return "use a smaller tile"
    return "use smaller scales, or tile=512" if max(options.scales) > 1 else "use tile=512"
