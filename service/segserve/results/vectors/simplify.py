"""`simplify`: fewer corners, in polygons that stay valid.

GEOS can keep a whole polygon valid, but takes time in the square of its holes. Here it simplifies
each ring alone. A shortcut is taken only if the convex hull of the corners that it spans holds no
other corner of the region, since it can then cross nothing (Saalfeld, 1999).
"""

from dataclasses import replace

import numpy as np
import shapely

from segserve.imaging.arrays import Array
from segserve.results.vectors.regions import SHAPELY_BYTES_PER_POINT, Regions, ranges
from segserve.work import Work

_LEAST_TOLERANCE = 0.4  # Below this, no corner of a pixel can be cut.
_PIXELS_AT_ONCE = 100_000  # Hulls may overlap, so together they can hold each corner many times.


def simplified(regions: Regions, tolerance: float, context: Work) -> Regions:
    rings, *others = regions.offsets
    kept = np.ones(len(regions.points), bool)
    with context.reserving(2 * SHAPELY_BYTES_PER_POINT * len(regions.points)):
        corners = _Corners(regions)
        spans = np.stack([rings[:-1], rings[1:] - 1])
        while spans.size and tolerance >= _LEAST_TOLERANCE:
            spans = _shortcuts(regions.points, spans, tolerance)
            blocked = corners.block(spans, context)
            kept[ranges(spans[0, ~blocked] + 1, spans[1, ~blocked])[1]] = False
            spans = spans[:, blocked]
            tolerance /= 2
    offsets = (np.append(0, np.cumsum(kept))[rings], others[0], others[1])
    return replace(regions, points=regions.points[kept], offsets=offsets)


def _lines(points: Array, spans: Array) -> Array:
    offsets, indexes = ranges(spans[0], spans[1] + 1)
    # Each point carries its index as a third coordinate, which GEOS ignores and keeps.
    numbered = np.column_stack([points[indexes], indexes]).astype(float)
    lines: Array = shapely.from_ragged_array(shapely.GeometryType.LINESTRING, numbered, (offsets,))
    return lines


def _shortcuts(points: Array, spans: Array, tolerance: float) -> Array:
    """The first and the last point of each new edge that Douglas and Peucker's method makes."""
    fewer = shapely.simplify(_lines(points, spans), tolerance)
    placed, lines = shapely.get_coordinates(fewer, include_z=True, return_index=True)
    indexes = placed[:, 2].astype(np.intp)
    skips = (np.diff(lines) == 0) & (np.diff(indexes) > 1)
    return np.stack([indexes[:-1][skips], indexes[1:][skips]])


class _Corners:
    """Every corner of some regions, indexed by place."""

    def __init__(self, regions: Regions) -> None:
        rings, self._points = regions.offsets[0], regions.points
        self._tree = shapely.STRtree(shapely.points(regions.points))
        self._region = np.repeat(np.arange(len(regions)), np.diff(regions.starts))
        self._same = np.arange(len(regions.points))
        self._same[rings[1:] - 1] = rings[:-1]  # A ring ends with its first corner.

    def block(self, spans: Array, context: Work) -> Array:
        """Whether each span's hull holds another corner of its region."""
        hulls = shapely.convex_hull(_lines(self._points, spans))
        blocked = np.zeros(spans.shape[1], bool)
        batches = np.cumsum(shapely.area(hulls) + shapely.length(hulls)) // _PIXELS_AT_ONCE
        for batch in np.split(np.arange(len(hulls)), np.flatnonzero(np.diff(batches)) + 1):
            context.check_cancelled()
            within, corner = self._tree.query(hulls[batch], "intersects")
            span = batch[within]
            first, last = spans[:, span]
            own = (first <= corner) & (corner <= last)
            own |= (self._same[corner] == first) | (corner == self._same[last])
            blocked[span[~own & (self._region[corner] == self._region[first])]] = True
        return blocked
