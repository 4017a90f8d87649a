"""Every size and cost of a request, from the image's header and the options alone."""

import math
from dataclasses import dataclass

from segserve.errors import NO_SCORES, BadOption, OverLimit
from segserve.geometry import MAX_SIDE, Size
from segserve.imaging import tiling
from segserve.imaging.classes import Kind, select, with_unknown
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
from segserve.settings import Settings
from segserve.system.limits import MB

AUTO_TILE = 1024
MAX_RUNS = 20_000
_SCRATCH = 24 * MB  # Postprocessing works in pieces of a fixed size.


@dataclass(frozen=True)
class Plan:
    """The sizes and steps of one request, fixed before any pixel is decoded."""

    model: Model
    source: Size
    ops: tuple[GeometryOp, ...]
    augmentations: tuple[Augmentation, ...]
    undo: tuple[GeometryOp, ...]
    way_back: WayBack
    tiled: bool
    spec: ResultSpec

    @property
    def least_decoded(self) -> Size | None:
        """The size to which the decoder may shrink the image, if serve.yaml allows that."""
        allowed = self.model.manifest.serve.jpeg_decode == "reduced"
        return (
            self.ops[0].after if allowed and self.ops and isinstance(self.ops[0], Stretch) else None
        )

    @property
    def memory(self) -> int:
        """The bytes that preprocessing, the network and postprocessing need."""
        footprint, channels = self.model.network.footprint, self.model.preprocessor.channels
        fed = max((Size(x.fed, y.fed) for x, y in self.augmentations), key=lambda size: size.pixels)
        padded = any(x.padded or y.padded for x, y in self.augmentations)
        floats = (
            2 * max((op.floats_held for op in self.ops), default=0) + (3 + 2 * padded) * fed.pixels
        )
        cells = footprint.cells * fed.pixels * tiling.windows_held(self.augmentations)
        scratch = min(_SCRATCH, 16 * len(self.spec.classes) * self.spec.size.pixels)
        return int(4 * channels * floats + footprint.peak(fed) + cells + scratch)


def make_plan(model: Model, source: Size, options: Options, settings: Settings) -> Plan:
    _check_size(f"the image is {source}", source, settings)
    preprocessor, kind = model.preprocessor, model.network.output.kind
    averaged = options.flip != "none" or options.scales != (1.0,)
    if kind is Kind.LABELS and (averaged or options.threshold is not None):
        raise BadOption(f"{'flip or scales' if averaged else 'threshold'} {NO_SCORES}")

    grid = _tiling(model, source, options, settings)
    if any(preprocessor.fixed) and options.scales != (1.0,) and not grid:
        raise BadOption(
            "scales changes the input's size, which this graph fixes; add tile, or use flip"
        )
    ops = () if grid else preprocessor.ops(source)
    canvas = size_after(source, ops)
    augmentations = tiling.make_augmentations(
        canvas, options.scales, options.flip, grid, preprocessor.fixed, model.network.input.sizes
    )
    _check_network(augmentations, bool(grid), settings)
    for op in ops:
        _check_size(f"the model's transforms make this image {op.after}", op.after, settings)

    undo = (padding_only(source, ops),) if options.size == "model" else ops
    spec = _result_spec(model, undo[0].before if undo else source, options)
    only_resized = not grid and not any(isinstance(op, Pad) for op in undo)
    single = only_resized and model.manifest.config.postprocess.single_resize
    way_back: WayBack = "nearest" if kind is Kind.LABELS else "single" if single else "stepwise"
    return Plan(model, source, ops, augmentations, undo, way_back, bool(grid), spec)


def _check_size(subject: str, size: Size, settings: Settings) -> None:
    if size.pixels > settings.max_megapixels * 1e6 or max(size) > MAX_SIDE:
        raise OverLimit(
            "image_too_large",
            f"{subject}, over the limit of {settings.max_megapixels:g} megapixels (max_megapixels) "
            f"and {MAX_SIDE} pixels a side; send a smaller one",
        )


def _tiling(model: Model, source: Size, options: Options, settings: Settings) -> Tiling | None:
    serve, preprocessor = model.manifest.serve, model.preprocessor
    tile = serve.tile if options.tile is None else options.tile
    stride = options.stride or (serve.stride if options.tile is None else None)
    if isinstance(tile, Size):
        return Tiling.checked(tile, stride, options.blend == "smooth")
    automatic = tile is None and not any(preprocessor.fixed) and not preprocessor.resizes
    if options.stride or (options.blend == "smooth" and not automatic):
        raise BadOption(
            f"{'stride' if options.stride else 'blend'} applies only with tile; add a tile size"
        )
    limit = settings.max_network_megapixels * 1e6
    if (
        automatic
        and model.network.input.fed(
            preprocessor.network_size(source).scaled(max(options.scales))
        ).pixels
        > limit
    ):
        side = max(32, min(AUTO_TILE, math.isqrt(int(limit)) // 32 * 32))
        return Tiling.checked(Size(side, side), None, options.blend != "mean")
    return None


def _check_network(
    augmentations: tuple[Augmentation, ...], tiled: bool, settings: Settings
) -> None:
    limit = settings.max_network_megapixels
    for across, down in augmentations:
        if (fed := Size(across.fed, down.fed)).pixels > limit * 1e6:
            raise OverLimit(
                "network_too_large",
                f"the network's input would be {fed}, over the limit of {limit:g} megapixels "
                f"(max_network_megapixels); use {'a smaller tile' if tiled else 'tile=512'}",
            )
    if (runs := tiling.count_runs(augmentations)) > MAX_RUNS:
        raise BadOption(
            f"this tile and stride mean {runs} runs of the network, and the most is {MAX_RUNS}; "
            "use larger ones"
        )


def _result_spec(model: Model, size: Size, options: Options) -> ResultSpec:
    kind, classes = model.network.output.kind, model.classes
    if kind.has_winner and options.threshold is not None:
        classes = with_unknown(classes)
    chosen = select(classes, options.classes) if options.classes else None
    if options.output == "cutout" and not chosen:
        chosen = tuple(range(1, len(model.classes)))
    return ResultSpec(
        model.name, size, kind, classes, chosen, options.threshold, model.network.output.threshold
    )
