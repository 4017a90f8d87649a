"""The sliding window, for any task: which tiles and strides are allowed, and where tiles lie."""

from segserve.errors import BadOption
from segserve.geometry import Size

_MIN_TILE = 8
_MAX_OVERLAP = 8  # This many windows may cover one pixel, along one side.


def checked_stride(tile: Size, stride: Size | None) -> Size:
    """Return the stride, which is 3/4 of the tile by default. Refuse a pair that cannot work."""
    if min(tile) < _MIN_TILE:
        raise BadOption(
            f"tile {tile} is too small to be worth a run; use at least {_MIN_TILE} a side"
        )
    stride = stride or Size(tile.width * 3 // 4, tile.height * 3 // 4)
    if not stride.fits(tile):
        raise BadOption(f"stride {stride} is larger than tile {tile}, and would skip pixels")
    least = Size(tile.width // _MAX_OVERLAP, tile.height // _MAX_OVERLAP)
    if not least.fits(stride):
        raise BadOption(
            f"stride {stride} would repeat too much work; for tile {tile} use at least {least}"
        )
    return stride


def window_starts(length: int, window: int, stride: int) -> list[int]:
    """Where each window begins along one side. The last is moved back to end at the edge."""
    last = max(0, length - window)
    return [*range(0, last, stride), last]
