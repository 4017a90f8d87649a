"""The sliding window, for any task: which tiles and strides are allowed, and where tiles lie."""

from bisect import bisect_left, bisect_right
from itertools import pairwise, product
from typing import NamedTuple

from segserve.errors import BadOption
from segserve.geometry import Size, Window

MAX_RUNS = 20_000
"""The most runs of the network for an image that is not read by window."""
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


def check_runs(runs: int) -> None:
    if runs > MAX_RUNS:
        raise BadOption(
            f"this tile and stride mean {runs} runs of the network, and the most is {MAX_RUNS}; "
            "use larger ones"
        )


class Tile(NamedTuple):
    """One window of a grid."""

    window: Window
    core: Window
    """The part that lies deeper in this tile than in any other. The cores fill the image."""


class Grid:
    """The tiles that cover an image. They are cut short only where the image is smaller than one."""

    def __init__(self, size: Size, tile: Size, stride: Size) -> None:
        self.size = size
        self.tile = tile
        self.lefts, self.tops = map(window_starts, size, tile, stride)
        self._seen = Size(*map(min, size, tile))
        self._core_columns, self._core_rows = map(_cores, (self.lefts, self.tops), tile, size)

    def __len__(self) -> int:
        return len(self.lefts) * len(self.tops)

    def at(self, row: int, column: int) -> Tile:
        window = Window(self.lefts[column], self.tops[row], *self._seen)
        return Tile(window, Window.of(self._core_rows[row], self._core_columns[column]))

    def tiles_over(self, window: Window) -> list[Tile]:
        """The tiles that share a pixel with this window."""
        rows = _reaching(self.tops, self._seen.height, window.top, window.bottom)
        columns = _reaching(self.lefts, self._seen.width, window.left, window.right)
        return [self.at(row, column) for row, column in product(rows, columns)]


def _cores(starts: list[int], window: int, length: int) -> list[slice]:
    middles = [(before + window + after) // 2 for before, after in pairwise(starts)]
    return [slice(start, stop) for start, stop in pairwise([0, *middles, length])]


def _reaching(starts: list[int], window: int, start: int, stop: int) -> range:
    return range(bisect_right(starts, start - window), bisect_left(starts, stop))
