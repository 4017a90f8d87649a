"""How a raster that is larger than memory is cut into strips, so that nothing grows with its area.

A strip is some columns at the raster's whole height. Windows on the border between two strips run
for both, so the result is that of one pass.
"""

import math
from dataclasses import dataclass

from segserve.geometry import Window
from segserve.predictors.semantic.plan import SemanticPlan
from segserve.system.limits import MB

BLOCK_HEIGHT = 512
_ALIGNMENT = 256  # A strip then holds whole tiles of the GeoTIFF that is written.
_USUAL_BYTES = 256 * MB
_LEAST_WINDOWS = 8  # A narrower strip would repeat over an eighth of its work.
_CHUNK_ROWS = 256


@dataclass(frozen=True)
class Strips:
    """The strips of a result, and how their canvas is read."""

    windows: list[Window]
    chunk_rows: int
    """The rows of the canvas that are read at once."""
    chunks_kept: int
    memory: int
    """The bytes that a strip needs, beside the plan's own."""


def cut_into_strips(
    plan: SemanticPlan,
    source_block: int,
    array_bytes: float,
    scratch_bytes: float,
    available: float,
) -> Strips:
    """Choose strips that fit the available memory, from the bytes that one column needs.

    `source_block` is the rows that the source decodes at once. `array_bytes` and `scratch_bytes`
    are what the writer needs for each pixel.
    """
    size, canvas, selection = plan.spec.size, plan.canvas, plan.selection
    across, down = size.width / canvas.width, size.height / canvas.height
    source_rows = min(
        4 * _CHUNK_ROWS, max(source_block, _CHUNK_ROWS // source_block * source_block)
    )
    chunk_rows = max(1, round(source_rows / down))
    # The last two rows of windows run side by side, and each scale has its own height.
    rows_in_use = max(
        ((y.fed if y.padded else y.window) + y.stride) * y.canvas / y.length
        for _, y in plan.augmentations
    )
    chunks_kept = math.ceil(rows_in_use / chunk_rows) + 1

    mask_bytes = 1 if plan.spec.has_nodata else 0
    pixel_bytes = 4 * selection.channels if plan.ops else selection.pixel_bytes
    kept = (chunks_kept + 1) * chunk_rows * (pixel_bytes / across + mask_bytes * down)
    reading = max(source_rows, 2 * down, BLOCK_HEIGHT * mask_bytes) * (
        selection.converting_bytes + (8 * selection.channels / across if plan.ops else 0)
    )
    blocks = (rows_in_use * down + BLOCK_HEIGHT) * (array_bytes + mask_bytes)
    scores = plan.held_bytes / size.width
    per_column = kept + reading + scores + blocks + BLOCK_HEIGHT * scratch_bytes

    overhang = 2 * max(x.window * x.canvas / x.length for x, _ in plan.augmentations) * across
    wanted = max(_USUAL_BYTES / per_column, _LEAST_WINDOWS * overhang / 2)
    widest = max(_ALIGNMENT, min(wanted, available / 2 / per_column - overhang))
    count = math.ceil(size.width / widest)
    width = math.ceil(size.width / count / _ALIGNMENT) * _ALIGNMENT
    windows = [
        Window(left, 0, min(width, size.width - left), size.height)
        for left in range(0, size.width, width)
    ]
    return Strips(
        windows, chunk_rows, chunks_kept, int(per_column * min(size.width, width + overhang))
    )
