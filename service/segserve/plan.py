"""Every size and cost of a request, from the image's header and the options alone."""

import math
from dataclasses import dataclass

from segserve.errors import NO_SCORES, BadOption, OverLimit
from segserve.geometry import MAX_SIDE, Size
from segserve.imaging import windows
from segserve.imaging.legend import Kind, select, with_unknown
from segserve.imaging.moves import Move, padding_only, size_after
from segserve.imaging.prediction import Outline
from segserve.imaging.windows import Tiling, View
from segserve.models.model import Model
from segserve.options import Options
from segserve.resources import MB
from segserve.settings import Settings

AUTO_TILE = 1024
MIN_TILE = 8
MAX_OVERLAP = 8  # windows over one pixel, along one side
MAX_RUNS = 20_000
_SCRATCH = 24 * MB  # the way back works in pieces of a fixed size


@dataclass(frozen=True)
class Plan:
    model: Model
    source: Size
    moves: tuple[Move, ...]
    views: tuple[View, ...]
    undo: tuple[Move, ...]
    tiled: bool
    outline: Outline

    @property
    def memory(self) -> int:
        """Bytes, from the decoded image to the finished patches."""
        footprint, channels = self.model.network.footprint, self.model.recipe.channels
        fed = max((Size(x.fed, y.fed) for x, y in self.views), key=lambda size: size.pixels)
        floats = 2 * max((move.floats_held for move in self.moves), default=0) + 3 * fed.pixels
        cells = footprint.cells * fed.pixels * windows.windows_held(self.views)
        scratch = min(_SCRATCH, 16 * len(self.outline.classes) * self.outline.size.pixels)
        return int(4 * channels * floats + footprint.peak(fed) + cells + scratch)


def make_plan(model: Model, source: Size, options: Options, settings: Settings) -> Plan:
    _check_size(f"the image is {source}", source, settings)
    recipe, kind = model.recipe, model.network.reader.kind
    averaged = options.flip != "none" or options.scales != (1.0,)
    if kind is Kind.LABELS and (averaged or options.threshold is not None):
        raise BadOption(f"{'flip or scales' if averaged else 'threshold'} {NO_SCORES}")

    tiling = _tiling(model, source, options, settings)
    if any(recipe.fixed) and options.scales != (1.0,) and not tiling:
        raise BadOption(
            "scales changes the input's size, which this graph fixes; add tile, or use flip"
        )
    moves = () if tiling else recipe.moves(source)
    canvas = size_after(source, moves)
    views = windows.make_views(canvas, options.scales, options.flip, tiling, recipe.fixed)
    _check_network(views, bool(tiling), settings)
    for move in moves:
        _check_size(f"the model's transforms make this image {move.after}", move.after, settings)

    undo = (padding_only(source, moves),) if options.size == "model" else moves
    outline = _outline(model, undo[0].before if undo else source, options)
    return Plan(model, source, moves, views, undo, bool(tiling), outline)


def _check_size(subject: str, size: Size, settings: Settings) -> None:
    if size.pixels > settings.max_megapixels * 1e6 or max(size) > MAX_SIDE:
        raise OverLimit(
            "image_too_large",
            f"{subject}, over the limit of {settings.max_megapixels:g} megapixels (max_megapixels) "
            f"and {MAX_SIDE} pixels a side; send a smaller one",
        )


def _tiling(model: Model, source: Size, options: Options, settings: Settings) -> Tiling | None:
    serve, recipe = model.manifest.serve, model.recipe
    tile = serve.tile if options.tile is None else options.tile
    stride = options.stride or (serve.stride if options.tile is None else None)
    if isinstance(tile, Size):
        return _checked(tile, stride, options.blend == "smooth")
    automatic = tile is None and not any(recipe.fixed) and not recipe.resizes
    if options.stride or (options.blend == "smooth" and not automatic):
        raise BadOption(
            f"{'stride' if options.stride else 'blend'} applies only with tile; add a tile size"
        )
    limit = settings.max_network_megapixels * 1e6
    if automatic and recipe.network_size(source).pixels * max(options.scales) ** 2 > limit:
        side = max(32, min(AUTO_TILE, math.isqrt(int(limit)) // 32 * 32))
        return _checked(Size(side, side), None, options.blend != "mean")
    return None


def _checked(tile: Size, stride: Size | None, smooth: bool) -> Tiling:
    if min(tile) < MIN_TILE:
        raise BadOption(
            f"tile {tile} is too small to be worth a run; use at least {MIN_TILE} a side"
        )
    stride = stride or Size(*(side * 3 // 4 for side in tile))
    if not stride.fits(tile):
        raise BadOption(f"stride {stride} is larger than tile {tile}, and would skip pixels")
    least = Size(*(side // MAX_OVERLAP for side in tile))
    if not least.fits(stride):
        raise BadOption(
            f"stride {stride} would repeat too much work; for tile {tile} use at least {least}"
        )
    return Tiling(tile, stride, smooth)


def _check_network(views: tuple[View, ...], tiled: bool, settings: Settings) -> None:
    limit = settings.max_network_megapixels
    for across, down in views:
        if (fed := Size(across.fed, down.fed)).pixels > limit * 1e6:
            raise OverLimit(
                "network_too_large",
                f"the network's input would be {fed}, over the limit of {limit:g} megapixels "
                f"(max_network_megapixels); use {'a smaller tile' if tiled else 'tile=512'}",
            )
    if (runs := windows.count_runs(views)) > MAX_RUNS:
        raise BadOption(
            f"this tile and stride mean {runs} runs of the network, and the most is {MAX_RUNS}; "
            "use larger ones"
        )


def _outline(model: Model, size: Size, options: Options) -> Outline:
    kind, classes = model.network.reader.kind, model.classes
    if kind is Kind.LOGITS and options.threshold is not None:
        classes = with_unknown(classes)
    chosen = select(classes, options.classes) if options.classes else None
    if options.output == "cutout" and not chosen:
        chosen = tuple(range(1, len(model.classes)))
    return Outline(model.name, size, kind, classes, chosen, options.threshold)
