"""Whether an image is run whole or in tiles, and in which."""

import math
from dataclasses import replace
from typing import TYPE_CHECKING

from segserve.errors import BadOption
from segserve.geometry import Size
from segserve.imaging.preprocess.geometry_ops import size_after
from segserve.options import Options
from segserve.predictors import placement
from segserve.predictors.planning import window_of
from segserve.predictors.predictor import Request
from segserve.predictors.semantic.tiling import Tiling

if TYPE_CHECKING:  # The predictor imports this module.
    from segserve.predictors.semantic.predictor import SemanticPredictor

_UNASKED_TILES = (1024, 512)


def grids_for(model: "SemanticPredictor", request: Request) -> list[Tiling | None]:
    """The ways to cover the image, best first. None is one pass, as the model's framework runs it.

    There are several only for a graph of free size whose transforms leave the image's size alone.
    """
    source, options = request.source, request.options
    preprocessor = model.input.preprocessor
    tile = model.tile if options.tile is None else options.tile
    if tile is None and model.resolution:  # A resize of the whole image would undo the resampling.
        tile = preprocessor.usual_size
    if isinstance(tile, Size):
        return [_of_tile(model, tile, options)]
    free = not any(preprocessor.fixed)
    automatic = tile is None and free and (model.resolution or not preprocessor.resizes)
    if options.stride:
        raise BadOption("stride applies only with tile; add a tile size")
    if options.blend == "smooth" and not automatic:
        raise BadOption("blend applies only with tile; add a tile size")
    if not automatic:
        return [None]

    size = window_of(source.size, options).size
    size = size_after(
        size, placement.resampling(source, size, model.resolution, options.pixel_size)
    )
    fed = model.input.spec.fed(preprocessor.network_size(size).scaled(max(options.scales)))
    pad_to = model.input.spec.sizes.preferred
    smooth = options.blend != "mean"
    if pad_to and fed not in pad_to:
        return [Tiling.checked(max(pad_to, key=lambda each: each.pixels), None, smooth)]
    longest = math.isqrt(int(request.settings.max_network_megapixels * 1e6)) // 32 * 32
    sides = dict.fromkeys(max(32, min(side, longest)) for side in _UNASKED_TILES)
    grids = [Tiling.checked(Size(side, side), None, smooth) for side in sides]
    if preprocessor.resizes:
        return [*grids]
    return [None, *(grid for grid in grids if not fed.fits(grid.tile))]


def _of_tile(model: "SemanticPredictor", tile: Size, options: Options) -> Tiling:
    fixed = tile.fitted(model.input.preprocessor.fixed)
    if any(model.input.spec.sizes.margins) and tile != fixed:
        raise BadOption(
            "this graph crops or pads its output, so a tile cannot be resized for it; use "
            f"tile={fixed}"
        )
    stride = options.stride
    if not stride and options.tile is None:  # The model's stride belongs to the model's tile.
        stride = model.stride
    grid = Tiling.checked(tile, stride, options.blend == "smooth")
    return replace(grid, keeps_scale=bool(model.resolution))
