"""Many regions of one class, in flat arrays, so that a noisy mask costs no Python for each corner."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
import shapely

from segserve.imaging.arrays import Array
from segserve.imaging.classes import Class
from segserve.results.instances import Instance

SHAPELY_BYTES_PER_POINT = 500
"""A small component's five points take this much each, as shapely's objects and their copies."""


@dataclass(frozen=True)
class Regions:
    """Each region is one or more polygons, and each polygon is its outline and then its holes.

    Rings are closed. An outline's area is positive by the shoelace formula, and a hole's negative.
    """

    of: Class
    points: Array
    """(points, 2) as x and y."""
    offsets: tuple[Array, Array, Array]
    """Where each ring starts among points, each polygon among rings, and each region among polygons."""
    pixels: Array
    scores: Array
    """Each region's summed probability, or zero where none was asked for."""
    has_scores: bool = False
    instance: Instance | None = None
    """The instance that the one region is the shape of."""

    def __len__(self) -> int:
        return len(self.pixels)

    @property
    def starts(self) -> Array:
        """Where each region starts among the points, and where the last one ends."""
        rings, polygons, regions = self.offsets
        starts: Array = rings[polygons[regions]]
        return starts

    def with_points(self, points: Array) -> "Regions":
        return replace(self, points=points)

    def take(self, chosen: Array) -> "Regions":
        """The regions with these indexes."""
        indexes, offsets = chosen, []
        for level in reversed(self.offsets):
            own, indexes = gathered(level, indexes)
            offsets.append(own)
        regions, polygons, rings = offsets
        return replace(
            self,
            points=self.points[indexes],
            offsets=(rings, polygons, regions),
            pixels=self.pixels[chosen],
            scores=self.scores[chosen],
        )

    def edge_sums(self, values: Array) -> Array:
        """For each region, the sum of a value for each edge from one point to the next."""
        padded = np.append(values, 0)
        padded[self.offsets[0][1:] - 1] = 0  # No edge joins one ring to the next.
        return np.add.reduceat(padded, self.starts[:-1])

    def nested(self) -> Iterator[list[list[Array]]]:
        """Each region, as a list of rings for each of its polygons."""
        # Indexing `data` gives Python's integers, without a list of them all.
        points, (rings, polygons, regions) = self.points, (level.data for level in self.offsets)
        for first, last in pairwise(regions):
            yield [
                [points[rings[i] : rings[i + 1]] for i in range(polygons[part], polygons[part + 1])]
                for part in range(first, last)
            ]

    def from_top_left(self) -> "Regions":
        """Drops the points that are not corners, and starts each ring at its top left, as tracing does."""
        rings, *others = self.offsets
        points = np.delete(self.points, rings[1:] - 1, axis=0)
        starts = rings - np.arange(len(rings))
        owner = np.repeat(np.arange(len(rings) - 1), np.diff(starts))
        place, lengths = np.arange(len(points)) - starts[owner], np.diff(starts)[owner]
        before, after = (points[starts[owner] + (place + step) % lengths] for step in (-1, 1))
        corner = (before != after).all(axis=1)
        points, owner = points[corner], owner[corner]
        starts = np.append(0, np.cumsum(np.bincount(owner)))
        firsts = np.lexsort((*points.T, owner))[starts[:-1]] - starts[:-1]
        rings, steps = ranges(firsts, firsts + np.diff(starts) + 1)
        owner = np.repeat(np.arange(len(firsts)), np.diff(rings))
        points = points[starts[owner] + steps % np.diff(starts)[owner]]
        return replace(self, points=points, offsets=(rings, others[0], others[1]))

    def geometries(self) -> Array:
        kind = shapely.GeometryType.MULTIPOLYGON
        found: Array = shapely.from_ragged_array(kind, self.points.astype(float), self.offsets)
        return found

    def with_geometries(self, geometries: Array) -> "Regions":
        """The same regions, with other shapes."""
        _, points, offsets = shapely.to_ragged_array(shapely.orient_polygons(geometries))
        rings, polygons, *more = (level.astype(np.intp) for level in offsets)
        regions = more[0] if more else np.arange(len(polygons))
        return replace(self, points=points, offsets=(rings, polygons, regions))


def gathered(offsets: Array, chosen: Array) -> tuple[Array, Array]:
    """Picks some lists from a flat array of lists, which start at `offsets`.

    Returns the offsets that the chosen lists have once they are joined, and their items' indexes.
    """
    return ranges(offsets[chosen], offsets[chosen + 1])


def ranges(starts: Array, stops: Array) -> tuple[Array, Array]:
    """Joins many ranges of numbers. Returns where each range starts in the result, and the result."""
    own = np.append(0, np.cumsum(stops - starts))
    return own, np.repeat(starts - own[:-1], stops - starts) + np.arange(own[-1])
