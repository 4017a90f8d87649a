"""What a predictor hands to a writer."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass

import numpy as np

from segserve.geometry import Window
from segserve.imaging.arrays import Array
from segserve.imaging.io.reader import Photo
from segserve.results.block_store import BlockStore
from segserve.results.blocks import Block, OutputArray, Strip
from segserve.results.instances import Instance
from segserve.results.median import median_filter
from segserve.results.sieve import sieve
from segserve.results.spec import ResultSpec
from segserve.work import Work


@dataclass(frozen=True)
class Prediction:
    """The arrays that the writer asked for, and the instances of a model that finds them."""

    spec: ResultSpec
    blocks: Iterable[Block]
    """One finished block. For a raster that is read by window, the network runs as they are read."""
    context: Work
    photo: Photo | None = None
    """At the result's size, for the outputs that show it."""
    instances: Sequence[Instance] = ()

    @property
    def arrays(self) -> list[Array]:
        """For a writer that needs the whole result at once."""
        (block,) = self.blocks
        return block.arrays


def dense_blocks(
    spec: ResultSpec,
    strips: Iterable[Strip],
    wanted: Sequence[OutputArray],
    spill: bool,
    context: Work,
) -> Iterator[Block]:
    """Each strip from the top down, filtered. With `spill`, the blocks are never in memory together."""
    blocks: Iterator[Block] = (b for strip in strips for b in strip.blocks(wanted, context))
    if spec.filtered and any(is_labels := [array.is_labels for array in wanted]):
        blocks = _filtered(spec, BlockStore(blocks, spill=spill), is_labels, context)
    for block in blocks:
        yield _finished(block, wanted, context)


def instance_block(
    spec: ResultSpec,
    instances: Sequence[Instance],
    valid: Array | None,
    wanted: Sequence[OutputArray],
    context: Work,
) -> Block:
    with context.timed("postprocess"):
        block = Block(Window.whole(spec.size), [array.paint(instances) for array in wanted], valid)
    return _finished(block, wanted, context)


def _finished(block: Block, wanted: Sequence[OutputArray], context: Work) -> Block:
    with context.timed("postprocess"):
        pairs = zip(wanted, block.arrays, strict=True)
        block.arrays[:] = [x.finish(array) if x.finish else array for x, array in pairs]
        if block.valid is not None:
            for x, array in zip(wanted, block.arrays, strict=True):
                np.copyto(array, x.nodata, "unsafe", ~block.valid)
    return block


def _filtered(
    spec: ResultSpec, store: BlockStore, is_labels: list[bool], context: Work
) -> Iterator[Block]:
    with closing(store):
        with context.timed("postprocess"):
            for plane in store.planes(is_labels):
                if spec.median:
                    median_filter(plane, spec.median, context)
                if spec.sieved:
                    sieve(plane, spec.options.min_area or 0, spec.options.connectivity, context)
        yield from store.blocks()
