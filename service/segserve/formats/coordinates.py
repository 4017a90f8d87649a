"""`crs`: regions in pixels, in the raster's own CRS, or in longitude and latitude."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import shapely
from shapely import affinity
from shapely.geometry import mapping, shape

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
        grid, in_degrees = self._grid, self._crs == "wgs84"
        regions = self._densified(regions) if in_degrees else regions
        placed = regions.with_points(self.place(regions.points))
        x, y = (
            placed.points
            - np.repeat(placed.points[placed.starts[:-1]], np.diff(placed.starts), axis=0)
        ).T
        # A grid or a CRS may be mirrored, so the direction is known only now.
        clockwise = placed.edge_sums((x[:-1] + x[1:]) * np.diff(y)) < 0
        longitudes = placed.points[:, 0]
        # A region that jumps from 180 to -180 would otherwise be drawn round the rest of the world.
        jumps = placed.edge_sums(np.abs(np.diff(longitudes)) > 180) * in_degrees
        beyond = placed.edge_sums(np.abs(longitudes[1:]) > 180) * in_degrees
        for index, polygons in enumerate(placed.nested()):
            if grid and jumps[index]:
                own = regions.take(np.array([index]))
                (polygons,) = own.with_points(grid.to_source(own.points - self._origin)).nested()
                cut = grid.cut_at_antimeridian({"type": "MultiPolygon", "coordinates": polygons})
                yield mapping(shapely.orient_polygons(shape(cut)))
            elif beyond[index]:
                yield _wrapped(placed.take(np.array([index])).geometries()[0])
            else:
                if clockwise[index]:
                    polygons = [[ring[::-1].copy() for ring in rings] for rings in polygons]
                if len(polygons) == 1:
                    yield {"type": "Polygon", "coordinates": polygons[0]}
                else:
                    yield {"type": "MultiPolygon", "coordinates": polygons}

    def _densified(self, regions: Regions) -> Regions:
        assert self._grid
        most = min(_STRAIGHT_PIXELS, max(1, _STRAIGHT_METRES / max(self._grid.pixel_metres)))
        lengths = np.hypot(*np.diff(regions.points, axis=0).T)
        if not (added := int(regions.edge_sums(np.ceil(lengths / most) - 1).sum())):
            return regions
        with self._context.reserving(SHAPELY_BYTES_PER_POINT * (len(regions.points) + added)):
            return regions.with_geometries(shapely.segmentize(regions.geometries(), most))


def _wrapped(geometry: Any) -> dict[str, Any]:
    """A raster in degrees may run past 180. Those parts are cut off, and moved round the world."""
    west, south, east, north = geometry.bounds
    parts = []
    for turn in range(int((west + 180) // 360), int((east + 180) // 360) + 1):
        world = shapely.box(360 * turn - 180, south, 360 * turn + 180, north)
        inside = shapely.get_parts(affinity.translate(geometry & world, -360 * turn))
        parts += [part for part in inside if part.area]
    whole = parts[0] if len(parts) == 1 else shapely.union_all(parts)
    return dict(mapping(shapely.orient_polygons(whole)))
