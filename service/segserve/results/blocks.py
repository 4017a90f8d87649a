"""Score regions, which finish in no fixed order, gathered into blocks of the result."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from segserve.geometry import Size, Window
from segserve.imaging.arrays import Array
from segserve.imaging.scores import ScoreRegion
from segserve.results.instances import Instance
from segserve.work import Work

_BAND = 1 << 22  # Cancellation is checked after this many pixels.
_CELLS = 1 << 22  # This many scores are examined at once.


def _not_offered(_: object) -> Array:
    raise AssertionError("`outputs.check` refuses the outputs that a model cannot give")


@dataclass(frozen=True)
class OutputArray:
    """An array of the result's size, and how to compute it."""

    depth: tuple[int, ...]
    dtype: np.dtype[Any]
    read: Callable[[ScoreRegion], Array] = _not_offered
    """Gives a part of it from scores."""
    dense: bool = False
    is_labels: bool = False
    """Whether `min_area` and a median filter apply to it."""
    finish: Callable[[Array], Array] | None = None
    """A step that must come after `min_area`."""
    nodata: float = 0
    """Its value where the image has no data."""
    paint: Callable[[Sequence[Instance]], Array] = _not_offered
    """Gives all of it from instances."""
    is_mask: bool = False
    """Whether it is what Python's `Result.mask` holds."""

    @property
    def planes(self) -> int:
        return self.depth[0] if self.depth else 1

    @property
    def pixel_bytes(self) -> int:
        return self.dtype.itemsize * self.planes


@dataclass
class Block:
    """A finished rectangle of the result. A result that fits in memory is one block."""

    window: Window
    arrays: list[Array]
    valid: Array | None
    """Where the image has data, unless that is everywhere."""


@dataclass(frozen=True)
class Strip:
    """Some columns of the result, at its whole height."""

    window: Window
    block_height: int
    regions: Iterable[ScoreRegion]
    valid: Callable[[Window], Array | None]
    on_block: Callable[[Window], None] = lambda window: None

    def blocks(self, wanted: Sequence[OutputArray], context: Work) -> Iterator[Block]:
        """From the top down, each as soon as it is whole."""
        strip, step = self.window, self.block_height
        windows = [
            strip._replace(top=top, height=min(step, strip.bottom - top))
            for top in range(0, strip.bottom, step)
        ]
        missing, begun, done = [window.size.pixels for window in windows], dict[int, Block](), 0
        regions = iter(self.regions)
        while region := _next_region(regions, context):
            for index in range(region.top // step, (region.window.bottom - 1) // step + 1):
                if not (part := region.window.overlap(windows[index])):
                    continue
                if index not in begun:
                    begun[index] = self._empty(windows[index], wanted, context)
                with context.timed("postprocess"):
                    _fill(begun[index], wanted, region.crop(part), context)
                missing[index] -= part.size.pixels
            del region  # Otherwise its scores would stay alive through the next run.
            while done < len(windows) and not missing[done]:
                yield begun.pop(done)
                self.on_block(windows[done])
                done += 1
        assert done == len(windows)

    def _empty(self, window: Window, wanted: Sequence[OutputArray], context: Work) -> Block:
        with context.timed("decode"):
            valid = self.valid(window)
        new = np.empty if valid is None else np.zeros
        return Block(window, [new(x.depth + window.size.shape, x.dtype) for x in wanted], valid)


def _next_region(regions: Iterator[ScoreRegion], context: Work) -> ScoreRegion | None:
    with context.timed("postprocess"):
        return next(regions, None)


def _fill(block: Block, wanted: Sequence[OutputArray], region: ScoreRegion, context: Work) -> None:
    if block.valid is not None and not block.valid[region.window.within(block.window)].any():
        return
    width, height = region.size
    bands = max(region.size.pixels // _BAND, region.terms[0].cells.size // _CELLS) + 1
    for index, output in enumerate(wanted):
        if bands == 1 and region.window == block.window and not output.dense:
            # This saves a copy.
            block.arrays[index] = np.ascontiguousarray(output.read(region), output.dtype)
            continue
        parts = region.pieces() if output.dense else region.split(Size(width, -(-height // bands)))
        for _, part in parts:
            context.check_cancelled()
            block.arrays[index][(..., *part.window.within(block.window))] = output.read(part)
