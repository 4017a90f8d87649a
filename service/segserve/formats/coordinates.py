"""`crs`: regions in pixels, in the raster's own CRS, or in longitude and latitude."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
import shapely
from shapely import affinity
from shapely.geometry import mapping

from segserve.imaging.arrays import Array
from segserve.results.spec import ResultSpec
from segserve.results.vectors.regions import SHAPELY_BYTES_PER_POINT, Regions
from segserve.work import Work

# An edge that is straight in one CRS is curved in another, so a long one gets more points.
_STRAIGHT_PIXELS, _STRAIGHT_METRES = 64, 10_000


class Coordinates:
    """Turns the source's pixels into the coordinates that a request asked for."""

    def __init__(self, spec: ResultSpec, context: Work) -> None:
        self._crs, self._origin, self._context = spec.options.crs, spec.origin, context
        self._grid = spec.georeference if spec.options.on_ground else None

    @property
    def on_ground(self) -> bool:
        return self._grid is not None

    @property
    def heading(self) -> dict[str, Any]:
        """GeoJSON is in longitude and latitude unless it has a `crs` member."""
        if not self._grid:
            return {"units": "pixels, from the top left corner"}
        if self._crs == "wgs84":
            return {"units": "degree", "accuracy": self._grid.datum_shift.accuracy}
        crs = {"type": "name", "properties": {"name": self._grid.name}}
        return {"units": self._grid.units, "crs": crs}

    def place(self, points: Array) -> Array:
        if not self._grid:
            return points
        own = points - self._origin
        return self._grid.to_wgs84(own) if self._crs == "wgs84" else self._grid.to_source(own)

    def metres(self, points: Array) -> Array:
        assert self._grid
        return self._grid.to_metres(points - self._origin)

    def areas(self, regions: Regions) -> Array:
        """In square metres."""
        assert self._grid
        regions = regions if self._grid.true_to_scale else self._densified(regions)
        points = self.metres(regions.points)
        # Measuring from each region's own corner keeps the precision that large coordinates lose.
        x, y = (points - np.repeat(points[regions.starts[:-1]], np.diff(regions.starts), axis=0)).T
        areas: Array = np.abs(regions.edge_sums((x[:-1] + x[1:]) / 2 * np.diff(y)))
        return areas

    def geometries(self, regions: Regions) -> Iterator[dict[str, Any]]:
        """GeoJSON geometries whose rings are arrays. Outlines run anticlockwise on a map."""
        if self._crs == "wgs84":
            regions = self._densified(regions)
        placed = regions.with_points(self.place(regions.points))
        x, y = (
            placed.points
            - np.repeat(placed.points[placed.starts[:-1]], np.diff(placed.starts), axis=0)
        ).T
        # A grid or a CRS may be mirrored, so the direction is known only now.
        clockwise = placed.edge_sums((x[:-1] + x[1:]) * np.diff(y)) < 0
        crosses = np.zeros(len(clockwise), bool)
        if self._crs == "wgs84":
            # A region that jumps from 180 to -180 would be drawn round the rest of the world.
            longitudes = placed.points[:, 0]
            jumps = np.abs(np.diff(longitudes)) > 180
            beyond = np.abs(longitudes[1:]) > 180
            crosses = placed.edge_sums(jumps | beyond) > 0
        for index, polygons in enumerate(placed.nested()):
            if crosses[index]:
                yield _cut_at_antimeridian(polygons, self._nearer_pole)
            else:
                if clockwise[index]:
                    polygons = [[ring[::-1].copy() for ring in rings] for rings in polygons]
                if len(polygons) == 1:
                    yield {"type": "Polygon", "coordinates": polygons[0]}
                else:
                    yield {"type": "MultiPolygon", "coordinates": polygons}

    @cached_property
    def _nearer_pole(self) -> float:
        """The latitude of the pole that the image may hold."""
        assert self._grid
        ((_, latitude),) = self._grid.to_wgs84(np.divide([self._grid.size], 2))
        return 90 if latitude > 0 else -90

    def _densified(self, regions: Regions) -> Regions:
        assert self._grid
        most = min(_STRAIGHT_PIXELS, max(1, _STRAIGHT_METRES / max(self._grid.pixel_metres)))
        lengths = np.hypot(*np.diff(regions.points, axis=0).T)
        added = int(regions.edge_sums(np.ceil(lengths / most) - 1).sum())
        if not added:
            return regions
        with self._context.reserving(SHAPELY_BYTES_PER_POINT * (len(regions.points) + added)):
            return regions.with_geometries(shapely.segmentize(regions.geometries(), most))


def _cut_at_antimeridian(polygons: list[list[Array]], pole: float) -> dict[str, Any]:
    """One GeoJSON geometry, from the rings of a region in degrees that crosses longitude 180."""
    parts = []
    for outline, *holes in polygons:
        cut_holes = shapely.union_all([_enclosed(hole, pole) for hole in holes])
        parts.append(_enclosed(outline, pole) - cut_holes)
    return dict(mapping(shapely.orient_polygons(shapely.union_all(parts))))


def _enclosed(ring: Array, pole: float) -> Any:
    """The area inside a ring, in parts that lie between -180 and 180."""
    # The ring starts nearest to the pole, so that a line from there to the pole does not cross it.
    start = int(np.abs(ring[:-1, 1] - pole).argmin())
    ring = np.concatenate([ring[start:-1], ring[: start + 1]])
    turns = np.cumsum(np.rint(np.diff(ring[:, 0], prepend=ring[0, 0]) / 360))
    ring[:, 0] -= 360 * turns
    if turns[-1]:
        # It goes round the pole. It is repeated to both sides, so that no seam lies in the world.
        laps = [ring[:-1] - (360 * turns[-1] * lap, 0) for lap in range(-2, 3)]
        ring = np.concatenate([*laps, [(laps[-1][-1, 0], pole), (laps[0][0, 0], pole)]])
    area = shapely.make_valid(shapely.Polygon(ring))

    west, _, east, _ = area.bounds
    worlds = [0] if turns[-1] else range(int((west + 180) // 360), int((east + 180) // 360) + 1)
    parts = []
    for world in worlds:
        inside = affinity.translate(area, -360 * world) & shapely.box(-180, -91, 180, 91)
        parts += [part for part in shapely.get_parts(inside) if part.area]
    return shapely.union_all(parts)
