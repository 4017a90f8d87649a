"""Every size and cost of a request, from the image's header and the options alone."""

import math
from dataclasses import dataclass, replace

import numpy as np

from segserve.errors import NO_SCORES, AmbiguousModel, BadOption, ModelError, OverLimit, quoted
from segserve.geometry import MAX_SIDE, Size, Window
from segserve.imaging import tiling
from segserve.imaging.classes import Kind, select, with_unknown
from segserve.imaging.geo.extra import require_geo
from segserve.imaging.io.bands import BandSelection, check_count, select_bands
from segserve.imaging.io.source import Source
from segserve.imaging.io.sources import ArraySource
from segserve.imaging.postprocess.prediction import ResultSpec
from segserve.imaging.preprocess.geometry_ops import (
    GeometryOp,
    Pad,
    Stretch,
    padding_only,
    size_after,
)
from segserve.imaging.tiling import Augmentation, Tiling, WayBack
from segserve.models.model import Model
from segserve.options import Options
from segserve.pipeline import placement
from segserve.settings import Settings
from segserve.system.limits import MB

AUTO_TILE = 1024
MAX_RUNS = 20_000
STREAMED_PIXELS = 1 << 24  # A larger raster is read by window wherever that can be done.
_LONGEST_MEDIAN = 255  # OpenCV takes no larger one.
_SCRATCH = 24 * MB  # Postprocessing works in pieces of a fixed size.
_BY_WINDOW = (
    "send a smaller one. With the geo extra, segserve segment takes a TIFF of any size, given a "
    "tile and format=tiff, output=polygons or output=regions"
)


@dataclass(frozen=True)
class Plan:
    """The sizes and steps of one request, fixed before any pixel is decoded."""

    model: Model
    window: Window
    """The part of the image that is segmented."""
    selection: BandSelection
    ops: tuple[GeometryOp, ...]
    augmentations: tuple[Augmentation, ...]
    undo: tuple[GeometryOp, ...]
    way_back: WayBack
    tiled: bool
    streamed: bool
    """Whether the image is read, and the result written, a window at a time."""
    spec: ResultSpec

    @property
    def canvas(self) -> Size:
        return size_after(self.window.size, self.ops)

    @property
    def least_decoded(self) -> Size | None:
        """The size to which the decoder may shrink the image, if serve.yaml allows that."""
        allowed = self.model.manifest.serve.jpeg_decode == "reduced"
        return (
            self.ops[0].after if allowed and self.ops and isinstance(self.ops[0], Stretch) else None
        )

    @property
    def _fed(self) -> Size:
        return max(
            (Size(x.fed, y.fed) for x, y in self.augmentations), key=lambda size: size.pixels
        )

    @property
    def held_bytes(self) -> float:
        """The bytes of the network's outputs that wait for the windows that overlap them."""
        return (
            self.model.network.footprint.cells
            * self._fed.pixels
            * tiling.windows_held(self.augmentations)
        )

    @property
    def memory(self) -> int:
        """The bytes that preprocessing, the network and postprocessing need."""
        footprint, channels = self.model.network.footprint, self.model.preprocessor.channels
        fed, padded = self._fed, any(x.padded or y.padded for x, y in self.augmentations)
        floats = (3 + 2 * padded) * fed.pixels
        if self.streamed:  # The rest depends on the width of a strip.
            cells = 3 * footprint.cells * fed.pixels * len(self.augmentations)
        else:
            floats += 2 * max((op.floats_held for op in self.ops), default=0)
            cells = self.held_bytes
        scratch = min(_SCRATCH, 16 * len(self.spec.classes) * self.spec.size.pixels)
        return int(4 * channels * floats + footprint.peak(fed) + cells + scratch)


def make_plan(
    model: Model, source: Source, options: Options, settings: Settings, may_stream: bool = False
) -> Plan:
    """`may_stream` says that the result goes to a file, in a form that is written by block."""
    preprocessor, kind, serve = model.preprocessor, model.network.output.kind, model.manifest.serve
    if model.ambiguity:
        raise AmbiguousModel(f"model {quoted(model.name)}: {model.ambiguity}")
    options = placement.with_crs(options, source)
    window, selection = _window(source.size, options), _selection(model, source, options)
    whole = preprocessor.whole_image_step or (
        "min_max"
        if model.manifest.config.postprocess.min_max
        else "equalising" * selection.equalized
    )
    size = window.size
    may_stream = may_stream and source.on_disk and options.size == "source" and not whole
    if not may_stream:
        cure = (
            f"send a smaller one, since this model's {whole} needs all of it"
            if whole
            else _BY_WINDOW
        )
        _check_size("the image is", size if source.on_disk else source.size, settings, cure)
    averaged = options.flip != "none" or options.scales != (1.0,)
    if kind is Kind.LABELS and (averaged or options.threshold is not None):
        raise BadOption(f"{'flip or scales' if averaged else 'threshold'} {NO_SCORES}")
    resampling = placement.resampling(source, size, serve.resolution, options.pixel_size)
    scaled = size_after(size, resampling)
    grid = _tiling(model, scaled, options, settings)
    if any(preprocessor.fixed) and options.scales != (1.0,) and not grid:
        raise BadOption(
            "scales changes the input's size, which this graph fixes; add tile, or use flip"
        )
    floats = selection.gives_floats or bool(resampling)
    ops = resampling if grid else (*resampling, *preprocessor.ops(scaled, floats))
    canvas = size_after(size, ops)
    augmentations = tiling.make_augmentations(
        canvas, options.scales, options.flip, grid, preprocessor.fixed, model.network.input.sizes
    )
    large = is_large(size, settings) or is_large(canvas, settings)
    streamed = bool(may_stream and grid and (large or tiling.count_runs(augmentations) > MAX_RUNS))
    _check_network(augmentations, bool(grid), streamed, settings)
    if not streamed:
        _check_size("the image is", size, settings, _BY_WINDOW)
        for op in ops:
            cause = "resolution makes" if op in resampling else "transforms make"
            _check_size(f"the model's {cause} this image", op.after, settings, "send a smaller one")

    undo = (padding_only(size, ops),) if options.size == "model" else ops
    spec = _result_spec(model, source, window, undo[0].before if undo else size, options)
    spec = replace(spec, median=_median(model, spec, padding_only(size, ops).before))
    padded = any(model.network.input.sizes.trim) or any(isinstance(op, Pad) for op in undo)
    only_resized = not grid and not padded
    single = only_resized and model.manifest.config.postprocess.single_resize
    way_back: WayBack = "nearest" if kind is Kind.LABELS else "single" if single else "stepwise"
    return Plan(
        model, window, selection, ops, augmentations, undo, way_back, bool(grid), streamed, spec
    )


def stand_in_spec(model: Model, options: Options, settings: Settings) -> ResultSpec:
    """The result of a made-up image, so that a bad option is reported once and not for each file."""
    channels = model.preprocessor.channels
    if options.bands:
        check_count(options.bands, channels)
    if options.on_ground:
        require_geo("crs")
    resolution = model.manifest.serve.resolution
    about_image = {"roi": None, "crs": None, "bands": (1,) * channels}
    suited = options.model_copy(
        update=about_image | {"pixel_size": resolution or options.pixel_size}
    )
    plan = make_plan(model, ArraySource(np.zeros((64, 64), np.uint8)), suited, settings)
    return replace(plan.spec, options=options)


def is_large(size: Size, settings: Settings) -> bool:
    return size.pixels > STREAMED_PIXELS or over_limit(size, settings)


def over_limit(size: Size, settings: Settings) -> bool:
    return size.pixels > settings.max_megapixels * 1e6 or max(size) > MAX_SIDE


def _check_size(subject: str, size: Size, settings: Settings, cure: str) -> None:
    if over_limit(size, settings):
        raise OverLimit(
            "image_too_large",
            f"{subject} {size}, over the limit of {settings.max_megapixels:g} megapixels "
            f"(max_megapixels) and {MAX_SIDE} pixels a side; {cure}",
        )


def _window(size: Size, options: Options) -> Window:
    if not (roi := options.roi):
        return Window.whole(size)
    if options.size == "model":
        raise BadOption("roi keeps the image's coordinates, and size=model has others; use one")
    if roi.right > size.width or roi.bottom > size.height:
        raise BadOption(
            f"roi reaches to x={roi.right}, y={roi.bottom}, but the image is {size} when upright; "
            "give x,y,width,height inside it"
        )
    return roi


def _selection(model: Model, source: Source, options: Options) -> BandSelection:
    preprocessor, serve = model.preprocessor, model.manifest.serve
    numbers, samples = options.bands or serve.bands, options.range or serve.range
    swapped = preprocessor.decoding.reverse_tiff_bands and not serve.channel_order
    if swapped and source.is_tiff and source.bands.count == preprocessor.channels == 3:
        numbers = numbers or (3, 2, 1)
    if preprocessor.standardizes:  # A z-score is the same on any scale.
        samples = samples or "raw"
    selection = select_bands(
        source.bands,
        preprocessor.channels,
        preprocessor.bgr,
        numbers,
        samples,
        preprocessor.decoding.equalize,
    )
    if options.range == "raw" and selection.gives_floats and model.network.input.takes_pixels:
        raise BadOption(
            "the network is fed bytes, which cannot hold raw samples; give range=LOW,HIGH"
        )
    return selection


def _median(model: Model, spec: ResultSpec, seen: Size) -> int | None:
    """The side of the model's median filter, in the result's pixels. The network saw it as `seen`."""
    if not (side := model.manifest.config.postprocess.median):
        return None
    side = int(side * math.sqrt(spec.size.pixels / seen.pixels)) | 1
    if side > _LONGEST_MEDIAN:
        raise BadOption(
            f"the model's median filter would be {side} pixels wide here; use size=model"
        )
    if len(spec.classes) > 255:
        raise ModelError("a median filter takes at most 255 classes; remove it from the config")
    return side if side > 1 else None


def _tiling(model: Model, source: Size, options: Options, settings: Settings) -> Tiling | None:
    serve, preprocessor = model.manifest.serve, model.preprocessor
    tile = serve.tile if options.tile is None else options.tile
    stride = options.stride or (serve.stride if options.tile is None else None)
    if tile is None and serve.resolution:  # A resize of the whole image would undo the resampling.
        tile = preprocessor.usual_size
    if isinstance(tile, Size):
        if any(model.network.input.sizes.trim) and tile != (
            fixed := tile.fitted(preprocessor.fixed)
        ):
            raise BadOption(
                f"this graph crops its output, so a tile cannot be resized for it; use tile={fixed}"
            )
        grid = Tiling.checked(tile, stride, options.blend == "smooth")
        return replace(grid, keeps_scale=bool(serve.resolution))
    free = not any(preprocessor.fixed)
    automatic = tile is None and free and not (preprocessor.resizes and not serve.resolution)
    if options.stride or (options.blend == "smooth" and not automatic):
        raise BadOption(
            f"{'stride' if options.stride else 'blend'} applies only with tile; add a tile size"
        )
    if not automatic:
        return None
    limit, smooth = settings.max_network_megapixels * 1e6, options.blend != "mean"
    fed = model.network.input.fed(preprocessor.network_size(source).scaled(max(options.scales)))
    if serve.pad_to and fed not in serve.pad_to:
        return Tiling.checked(max(serve.pad_to, key=lambda size: size.pixels), None, smooth)
    if fed.pixels > limit or preprocessor.resizes:
        side = max(32, min(AUTO_TILE, math.isqrt(int(limit)) // 32 * 32))
        return Tiling.checked(Size(side, side), None, smooth)
    return None


def _check_network(
    augmentations: tuple[Augmentation, ...], tiled: bool, streamed: bool, settings: Settings
) -> None:
    limit = settings.max_network_megapixels
    for across, down in augmentations:
        if (fed := Size(across.fed, down.fed)).pixels > limit * 1e6:
            raise OverLimit(
                "network_too_large",
                f"the network's input would be {fed}, over the limit of {limit:g} megapixels "
                f"(max_network_megapixels); use {'a smaller tile' if tiled else 'tile=512'}",
            )
    if (runs := tiling.count_runs(augmentations)) > MAX_RUNS and not streamed:
        raise BadOption(
            f"this tile and stride mean {runs} runs of the network, and the most is {MAX_RUNS}; "
            "use larger ones"
        )


def _result_spec(
    model: Model, source: Source, window: Window, size: Size, options: Options
) -> ResultSpec:
    kind, classes = model.network.output.kind, model.classes
    if kind.has_winner and options.threshold is not None:
        classes = with_unknown(classes)
    chosen = select(classes, options.classes) if options.classes else None
    if options.output == "cutout" and not chosen:
        # Where classes overlap, class 0 is usually one of the things to keep.
        first = int(kind is not Kind.MULTILABEL or model.has_background)
        chosen = tuple(range(first, len(model.classes)))
    across, down = size.width / window.width, size.height / window.height
    return ResultSpec(
        model.name,
        size,
        kind,
        classes,
        chosen,
        options,
        model.network.output.threshold,
        source.size,
        source.georeference and source.georeference.part(window, size),
        placement.has_nodata(source, options),
        source.dpi and (source.dpi[0] * across, source.dpi[1] * down),
    )
