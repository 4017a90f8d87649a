"""A prediction's regions, whole and in the image's own pixels, however many blocks it comes in."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain

import numpy as np

from segserve.imaging.arrays import Array
from segserve.imaging.classes import Kind
from segserve.results import output_arrays
from segserve.results.blocks import Block, OutputArray
from segserve.results.instances import Instance
from segserve.results.output_arrays import CERTAIN
from segserve.results.prediction import Prediction
from segserve.results.spec import ResultSpec
from segserve.results.vectors.contours import trace
from segserve.results.vectors.regions import Regions
from segserve.results.vectors.stitching import Stitcher
from segserve.work import Work


def arrays_for(spec: ResultSpec, scored: bool) -> tuple[OutputArray, ...]:
    """What `find_regions` needs in each block: labels, their scores, and the labels before the sieve."""
    if spec.per_instance:
        return ()
    labels = output_arrays.mask(spec)
    if not scored or spec.kind is Kind.LABELS:
        return (labels,)
    if not spec.filtered or spec.kind is Kind.MULTILABEL:
        return labels, output_arrays.label_scores(spec)
    return labels, output_arrays.label_scores(spec), replace(labels, is_labels=False)


def find_regions(prediction: Prediction) -> Iterator[Regions]:
    """Each connected component of each class; or each instance, in however many parts it lies."""
    spec, context = prediction.spec, prediction.context
    if spec.per_instance:
        return (_of_instance(i, spec, context) for i in prediction.instances if i.mask.pixels)
    return _components(prediction.blocks, spec, context)


def _of_instance(instance: Instance, spec: ResultSpec, context: Work) -> Regions:
    of, mask = spec.classes[instance.class_id], instance.mask
    parts = list(trace(of, mask.crop(), None, mask.bounds.moved(*spec.origin)[:2], 4, context))
    rings, polygons = (
        np.cumsum([0, *np.concatenate([np.diff(part.offsets[level]) for part in parts])])
        for level in (0, 1)
    )
    points, pixels = np.concatenate([part.points for part in parts]), np.array([mask.pixels])
    offsets = rings, polygons, np.array([0, len(polygons) - 1])
    return Regions(of, points, offsets, pixels, instance.score * pixels, instance.prompt)


def _components(blocks: Iterable[Block], spec: ResultSpec, context: Work) -> Iterator[Regions]:
    stitcher = Stitcher(spec.size, spec.options.connectivity, context)
    for block in blocks:
        inner = (stitcher.add(found, block.window) for found in _of_block(block, spec, context))
        for regions in chain(inner, stitcher.finish(block.window)):
            if len(regions):
                moved = regions.with_points(regions.points + spec.origin)
                yield replace(moved, scores=regions.scores / CERTAIN)


def _of_block(block: Block, spec: ResultSpec, context: Work) -> Iterator[Regions]:
    labels, *more = block.arrays
    scores: Array | None = more[0] if more else None
    if len(more) == 2:
        # A filter gave these pixels a new class, whose probability was not kept. They get its upper
        # bound: 1 minus the old class's.
        np.subtract(CERTAIN, more[0], out=more[0], where=labels != more[1])
    for of, plane in output_arrays.planes(labels, spec, context):
        own = scores[spec.ids.index(of.id)] if scores is not None and scores.ndim == 3 else scores
        inside = plane if block.valid is None else plane & block.valid
        yield from trace(of, inside, own, block.window[:2], spec.options.connectivity, context)
