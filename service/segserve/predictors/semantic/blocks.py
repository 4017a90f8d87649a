"""Score regions, which finish in no fixed order, gathered into finished blocks of the result."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass

import numpy as np

from segserve.geometry import Size, Window
from segserve.imaging.arrays import Array
from segserve.imaging.scores import ScoreRegion
from segserve.predictors.semantic.block_store import BlockStore
from segserve.predictors.semantic.filters import median_filter, sieve
from segserve.predictors.semantic.layers import LayerReader
from segserve.results.semantic import Block, Layer
from segserve.results.spec import SemanticSpec
from segserve.work import Work

_BAND = 1 << 22  # Cancellation is checked after this many pixels.
_CELLS = 1 << 22  # This many scores are compared at once.


@dataclass(frozen=True)
class Strip:
    """Some columns of the result, at its whole height."""

    window: Window
    block_height: int
    regions: Iterable[ScoreRegion]
    valid: Callable[[Window], Array | None]
    on_block: Callable[[Window], None] = lambda window: None

    def blocks(self, layers: Sequence[Layer], reader: LayerReader, work: Work) -> Iterator[Block]:
        """Yield the strip's blocks from the top down, each as soon as it is whole."""
        strip = self.window
        step = self.block_height
        windows = [
            strip._replace(top=top, height=min(step, strip.bottom - top))
            for top in range(0, strip.bottom, step)
        ]
        missing = [window.size.pixels for window in windows]
        begun: dict[int, Block] = {}
        done = 0
        for region in _timed(self.regions, work):
            for index in range(region.top // step, (region.window.bottom - 1) // step + 1):
                part = region.window.overlap(windows[index])
                if not part:
                    continue
                if index not in begun:
                    begun[index] = self._empty(windows[index], layers, work)
                with work.timed("postprocess"):
                    _fill(begun[index], reader, region.crop(part), work)
                missing[index] -= part.size.pixels
            del region  # Otherwise its scores would stay alive through the next run.
            while done < len(windows) and not missing[done]:
                yield begun.pop(done)
                self.on_block(windows[done])
                done += 1
        assert done == len(windows)

    def _empty(self, window: Window, layers: Sequence[Layer], work: Work) -> Block:
        with work.timed("decode"):
            valid = self.valid(window)
        new = np.empty if valid is None else np.zeros
        arrays = {layer: new(layer.depth + window.size.shape, layer.dtype) for layer in layers}
        return Block(window, arrays, valid)


def _timed(regions: Iterable[ScoreRegion], work: Work) -> Iterator[ScoreRegion]:
    remaining = iter(regions)

    def next_region() -> ScoreRegion | None:
        with work.timed("postprocess"):
            return next(remaining, None)

    return iter(next_region, None)


def _fill(block: Block, reader: LayerReader, region: ScoreRegion, work: Work) -> None:
    if block.valid is not None and not block.valid[region.window.within(block.window)].any():
        return
    width, height = region.size
    bands = max(region.size.pixels // _BAND, region.terms[0].cells.size // _CELLS) + 1
    for layer in block.arrays:
        if not reader.reads_whole(layer, region):
            parts = region.pieces()
        elif bands > 1 or region.window != block.window:
            parts = region.split(Size(width, math.ceil(height / bands)))
        else:  # The region is the whole block, so its values need not be copied.
            block.arrays[layer] = np.ascontiguousarray(reader.read(layer, region), layer.dtype)
            continue
        for _, part in parts:
            work.check_cancelled()
            block.arrays[layer][(..., *part.window.within(block.window))] = reader.read(layer, part)


def finished_blocks(
    spec: SemanticSpec,
    strips: Iterable[Strip],
    layers: Sequence[Layer],
    reader: LayerReader,
    work: Work,
    spill: bool = False,
) -> Iterator[Block]:
    """Yield each strip's filtered blocks. With `spill`, they wait for the filters in a file."""
    blocks: Iterator[Block]
    blocks = (block for strip in strips for block in strip.blocks(layers, reader, work))
    labels = [layer for layer in layers if layer.name == "labels"]
    if spec.filtered and labels:
        blocks = _filtered(spec, BlockStore(blocks, spill=spill), labels, work)
    for block in blocks:
        if block.valid is not None:
            with work.timed("postprocess"):
                for layer, array in block.arrays.items():
                    np.copyto(array, layer.nodata, "unsafe", ~block.valid)
        yield block


def _filtered(
    spec: SemanticSpec, store: BlockStore, labels: list[Layer], work: Work
) -> Iterator[Block]:
    with closing(store):
        with work.timed("postprocess"):
            for plane in store.planes(labels):
                if spec.median:
                    median_filter(plane, spec.median, work)
                if spec.sieved:
                    sieve(plane, spec.min_area, spec.options.connectivity, work)
        yield from store.blocks()
