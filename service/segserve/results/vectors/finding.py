"""A prediction's regions, whole and in the image's own pixels, however many blocks it comes in."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain

import numpy as np

from segserve.geometry import Window
from segserve.imaging.classes import Class
from segserve.results import Prediction, semantic
from segserve.results.instances import BLOCK, Instance, Instances, Mask
from segserve.results.semantic import CERTAIN, Block, Layer
from segserve.results.spec import InstanceSpec, SemanticSpec, Spec
from segserve.results.vectors.contours import trace
from segserve.results.vectors.regions import Regions
from segserve.results.vectors.stitching import Stitcher
from segserve.work import Work


def layers_for(spec: Spec, scored: bool) -> tuple[Layer, ...]:
    """What `find_regions` needs in each block: labels, their scores, and the labels before the sieve."""
    if isinstance(spec, InstanceSpec):
        return ()
    labels = semantic.labels(spec)
    if not (scored and spec.has_scores):
        return (labels,)
    if not spec.filtered or spec.multilabel:
        return labels, semantic.label_scores(spec)
    return labels, semantic.label_scores(spec), semantic.unfiltered_labels(spec)


def find_regions(prediction: Prediction, context: Work) -> Iterator[Regions]:
    """Each connected component of each class; or each instance, in however many parts it lies."""
    if isinstance(prediction, Instances):
        visible = (instance for instance in prediction.items if instance.mask.pixels)
        return (_of_instance(instance, prediction.spec, context) for instance in visible)
    return _components(prediction.blocks, prediction.spec, context)


def _of_instance(instance: Instance, spec: InstanceSpec, context: Work) -> Regions:
    of, mask = instance.class_in(spec), instance.mask
    parts = list(_outlines(of, mask, context))
    rings, polygons = (
        np.cumsum([0, *np.concatenate([np.diff(part.offsets[level]) for part in parts])])
        for level in (0, 1)
    )
    points = np.concatenate([part.points for part in parts]) + mask.bounds.moved(*spec.origin)[:2]
    pixels = np.array([mask.pixels])
    offsets = rings, polygons, np.array([0, len(polygons) - 1])
    return Regions(of, points, offsets, pixels, instance.score * pixels, True, instance)


def _outlines(of: Class, mask: Mask, context: Work) -> Iterator[Regions]:
    """In the coordinates of the mask's bounds. A mask that may span a raster is traced by block."""
    size = mask.bounds.size
    if size.pixels <= BLOCK.pixels:
        yield from trace(of, mask.crop(), None, (0, 0), 4, context)
        return
    stitcher = Stitcher(size, 4, context)
    for window in Window.whole(size).split(BLOCK):
        plane = mask.over(window.moved(*mask.bounds[:2]))
        traced = trace(of, plane, None, window[:2], 4, context)
        inner = (stitcher.add(found, window) for found in traced)
        yield from filter(len, chain(inner, stitcher.finish(window)))


def _components(blocks: Iterable[Block], spec: SemanticSpec, context: Work) -> Iterator[Regions]:
    stitcher = Stitcher(spec.size, spec.options.connectivity, context)
    for block in blocks:
        inner = (stitcher.add(found, block.window) for found in _of_block(block, spec, context))
        for regions in chain(inner, stitcher.finish(block.window)):
            if len(regions):
                moved = regions.with_points(regions.points + spec.origin)
                is_unknown = spec.has_unknown and regions.of is spec.classes[-1]
                has_scores = spec.has_scores and not is_unknown
                yield replace(moved, scores=regions.scores / CERTAIN, has_scores=has_scores)


def _of_block(block: Block, spec: SemanticSpec, context: Work) -> Iterator[Regions]:
    labels = block.arrays[semantic.labels(spec)]
    scores = block.arrays.get(semantic.label_scores(spec))
    unfiltered = block.arrays.get(semantic.unfiltered_labels(spec))
    if scores is not None and unfiltered is not None:
        # A filter gave these pixels a new class, whose probability was not kept. They get its upper
        # bound: 1 minus the old class's.
        np.subtract(CERTAIN, scores, out=scores, where=labels != unfiltered)
    for of, plane in semantic.class_planes(labels, spec, context):
        own = scores[spec.ids.index(of.id)] if scores is not None and scores.ndim == 3 else scores
        inside = plane if block.valid is None else plane & block.valid
        yield from trace(of, inside, own, block.window[:2], spec.options.connectivity, context)
