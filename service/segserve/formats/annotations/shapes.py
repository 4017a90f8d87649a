"""An image's regions as every annotation format wants them: few corners, and the largest first."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from segserve.imaging.arrays import Array
from segserve.imaging.classes import Class
from segserve.results import Prediction
from segserve.results.vectors.finding import find_regions
from segserve.results.vectors.keyhole import as_one_ring, joined
from segserve.results.vectors.simplify import simplified
from segserve.work import Work

_BYTES_PER_POINT, _BYTES_PER_SHAPE = 250, 2000  # They are held as arrays, as lists and as text.


@dataclass(frozen=True)
class Category(Class):
    """A class from a file of prompts. Annotations keep its id, even if that is 0."""


@dataclass(frozen=True)
class Shape:
    """One region."""

    of: Class
    polygons: list[list[Array]]
    """Each of its polygons, simplified: the outline and then the holes, as closed rings."""
    rings: list[Array]
    """Every ring, holes included, along pixel edges."""
    pixels: int
    score: float | None
    is_instance: bool
    prompt_id: int | str | None = None

    @property
    def holes(self) -> int:
        return len(self.rings) - len(self.polygons)

    def outlines(self, context: Work) -> Iterator[Array]:
        """Each polygon as one ring, without the closing point."""
        return (as_one_ring(rings, context)[:-1] for rings in self.polygons)

    def entries(self, context: Work) -> Iterator[Array]:
        """For a format with one ring in each entry, where an instance must stay one entry."""
        if not self.is_instance:
            return self.outlines(context)
        return iter([joined([as_one_ring(rings, context) for rings in self.polygons])[:-1]])

    @property
    def bbox(self) -> list[int]:
        points = np.concatenate(self.rings)
        return [*points.min(axis=0).tolist(), *np.ptp(points, axis=0).tolist()]


def shapes_of(prediction: Prediction, context: Work) -> list[Shape]:
    """What lies in a hole comes after the shape round it, so it is drawn on top."""
    return sorted(_shapes(prediction, context), key=lambda shape: -math.prod(shape.bbox[2:]))


def _shapes(prediction: Prediction, context: Work) -> Iterator[Shape]:
    spec = prediction.spec
    for regions in find_regions(prediction, context):
        context.reserve(_BYTES_PER_POINT * len(regions.points) + _BYTES_PER_SHAPE * len(regions))
        fewer = (
            simplified(regions, spec.options.simplify, context)
            if spec.options.simplify
            else regions
        )
        rows = regions.nested(), fewer.nested(), regions.pixels.tolist(), regions.scores.tolist()
        for exact, simple, pixels, total in zip(*rows, strict=True):
            rings = [ring for polygon in exact for ring in polygon]
            score = total / pixels if regions.has_scores else None
            instance = regions.instance
            prompt_id = instance.prompt_id if instance else None
            yield Shape(regions.of, simple, rings, pixels, score, bool(instance), prompt_id)
