"""A prediction's regions, whole and in the image's own pixels, however many blocks it comes in."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain

import numpy as np

from segserve.context import RequestContext
from segserve.imaging.arrays import Array
from segserve.imaging.classes import Kind
from segserve.imaging.postprocess import prediction
from segserve.imaging.postprocess.blocks import Block, OutputArray
from segserve.imaging.postprocess.prediction import CERTAIN, ResultSpec
from segserve.imaging.vectors.regions import Regions
from segserve.imaging.vectors.stitching import Stitcher
from segserve.imaging.vectors.tracing import trace


def arrays_for(spec: ResultSpec, scored: bool) -> tuple[OutputArray, ...]:
    """What `find_regions` needs in each block: labels, their scores, and the labels before the sieve."""
    labels = prediction.mask(spec)
    if not scored or spec.kind is Kind.LABELS:
        return (labels,)
    if not spec.filtered or spec.kind is Kind.MULTILABEL:
        return labels, prediction.label_scores(spec)
    return labels, prediction.label_scores(spec), replace(labels, is_labels=False)


def find_regions(
    blocks: Iterable[Block], spec: ResultSpec, context: RequestContext
) -> Iterator[Regions]:
    stitcher = Stitcher(spec.size, spec.options.connectivity, context)
    for block in blocks:
        inner = (stitcher.add(found, block.window) for found in _of_block(block, spec, context))
        for regions in chain(inner, stitcher.finish(block.window)):
            if len(regions):
                moved = regions.with_points(regions.points + spec.origin)
                yield replace(moved, scores=regions.scores / CERTAIN)


def _of_block(block: Block, spec: ResultSpec, context: RequestContext) -> Iterator[Regions]:
    labels, *more = block.arrays
    scores: Array | None = more[0] if more else None
    if len(more) == 2:
        # A filter gave these pixels a new class, whose probability was not kept. They get its upper
        # bound: 1 minus the old class's.
        np.subtract(CERTAIN, more[0], out=more[0], where=labels != more[1])
    for of, plane in prediction.planes(labels, spec, context):
        own = scores[spec.ids.index(of.id)] if scores is not None and scores.ndim == 3 else scores
        inside = plane if block.valid is None else plane & block.valid
        yield from trace(of, inside, own, block.window[:2], spec.options.connectivity, context)
