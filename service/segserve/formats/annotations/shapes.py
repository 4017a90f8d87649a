"""An image's regions as every annotation format wants them: few corners, and the largest first."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from segserve.context import RequestContext
from segserve.imaging.arrays import Array
from segserve.imaging.classes import Class
from segserve.imaging.postprocess.blocks import Block
from segserve.imaging.postprocess.prediction import ResultSpec
from segserve.imaging.vectors.finding import find_regions
from segserve.imaging.vectors.keyhole import as_one_ring
from segserve.imaging.vectors.simplify import simplified

_BYTES_PER_POINT, _BYTES_PER_SHAPE = 250, 2000  # They are held as arrays, as lists and as text.


@dataclass(frozen=True)
class Shape:
    """One region."""

    of: Class
    polygons: list[list[Array]]
    """Each of its polygons, simplified: the outline and then the holes, as closed rings."""
    rings: list[Array]
    """Every ring, holes included, along pixel edges."""
    pixels: int
    score: float

    @property
    def holes(self) -> int:
        return len(self.rings) - len(self.polygons)

    def outlines(self, context: RequestContext) -> Iterator[Array]:
        """Each polygon as one ring, without the closing point."""
        return (as_one_ring(rings, context)[:-1] for rings in self.polygons)

    @property
    def bbox(self) -> list[int]:
        points = np.concatenate(self.rings)
        return [*points.min(axis=0).tolist(), *np.ptp(points, axis=0).tolist()]


def shapes_of(blocks: Iterable[Block], spec: ResultSpec, context: RequestContext) -> list[Shape]:
    """What lies in a hole comes after the shape round it, so it is drawn on top."""
    return sorted(_shapes(blocks, spec, context), key=lambda shape: -math.prod(shape.bbox[2:]))


def _shapes(blocks: Iterable[Block], spec: ResultSpec, context: RequestContext) -> Iterator[Shape]:
    for regions in find_regions(blocks, spec, context):
        context.reserve(_BYTES_PER_POINT * len(regions.points) + _BYTES_PER_SHAPE * len(regions))
        fewer = (
            simplified(regions, spec.options.simplify, context)
            if spec.options.simplify
            else regions
        )
        rows = regions.nested(), fewer.nested(), regions.pixels.tolist(), regions.scores.tolist()
        for exact, simple, pixels, total in zip(*rows, strict=True):
            rings = [ring for polygon in exact for ring in polygon]
            yield Shape(regions.of, simple, rings, pixels, total / pixels)
