"""Regions as polygons along pixel edges, so that they rasterise back to the mask.

cv2.findContours follows pixel centres, and the libraries that follow edges bring GDAL with them.
"""

from array import array
from collections.abc import Iterator
from dataclasses import replace

import cv2
import numpy as np

from segserve.imaging.arrays import Array, row_bands
from segserve.imaging.classes import Class
from segserve.results.vectors.regions import Regions, gathered
from segserve.work import Work

BYTES_PER_PIXEL = 10
_BYTES_PER_CORNER = 320
_STEP = 1 << 16  # Loops in Python check for cancellation after this many corners.
_BATCH = 4096  # This many regions are passed on at once.
# The four pixels around a grid point, as bits.
_NW, _NE, _SW, _SE = 1, 2, 4, 8
_CORNERS = np.zeros(256, np.uint8)
_CORNERS[[1, 2, 4, 8, 7, 11, 13, 14]] = 1
_CORNERS[[_NW | _SE, _NE | _SW]] = 2  # Two pixels touch only at this point.


def trace(
    of: Class,
    plane: Array,
    scores: Array | None,
    origin: tuple[int, int],
    connectivity: int,
    context: Work,
) -> Iterator[Regions]:
    """The regions of a plane of 0 and 1, from the top, a batch at a time.

    Parts that touch only at a corner are polygons of their own, since one ring would be invalid.
    """
    left, top, width, height = cv2.boundingRect(plane)
    if not width:
        return
    box = np.s_[top : top + height, left : left + width]
    inside = np.pad(plane[box], 1)
    codes = cv2.filter2D(inside, -1, np.array([[_NW, _NE], [_SW, _SE]]), anchor=(0, 0))[:-1, :-1]
    counts: Array = cv2.LUT(codes, _CORNERS)
    with context.reserving(_BYTES_PER_CORNER * int(counts.sum())):
        numbers: Array = cv2.connectedComponents(inside, connectivity=4)[1]
        points, following, parts = _corners(numbers, codes, counts)
        del codes, counts
        order, ring_starts = _rings(following, context)
        firsts = order[ring_starts[:-1]]
        if connectivity == 8:
            cv2.connectedComponents(inside, numbers, connectivity=8)
        # A polygon's first ring is its outline, and that starts at the top left of one of its pixels.
        rings, polygons = _grouped(parts[firsts])
        x, y = points[firsts[rings[polygons[:-1]]]].T
        owners = numbers[y + 1, x + 1]
        by_region, regions = _grouped(owners)
        sums = np.zeros(len(regions))
        if scores is not None:
            inner = numbers[1:-1, 1:-1]
            for rows in row_bands(inner):
                np.add.at(sums, inner[rows].ravel(), scores[box][rows].ravel().astype(float))

        polygons, listed = gathered(polygons, by_region)
        closed = np.insert(order, ring_starts[1:], firsts)
        ring_starts, corners = gathered(ring_starts + np.arange(len(ring_starts)), rings[listed])
        points = points[closed[corners]] + np.add(origin, (left, top))
        sums = sums[owners[by_region[regions[:-1]]]]
        found = Regions(of, points, (ring_starts, polygons, regions), sums, sums)
        areas = found.edge_sums(points[:-1, 0] * np.diff(points[:, 1]))
        found = replace(found, pixels=areas)
        for start in range(0, len(found), _BATCH):
            context.check_cancelled()
            yield found.take(np.arange(start, min(start + _BATCH, len(found))))


def _grouped(keys: Array) -> tuple[Array, Array]:
    """Groups equal keys, in the order of their first use. Returns the order, and each group's start."""
    _, firsts, owners = np.unique(keys, return_index=True, return_inverse=True)
    order = np.argsort(firsts[owners], kind="stable")
    return order, np.flatnonzero(np.diff(owners[order], prepend=-1, append=-1))


def _corners(region: Array, codes: Array, counts: Array) -> tuple[Array, Array, Array]:
    """Returns each corner's x and y, the index of the next corner on its ring, and its region's number."""
    y, x = np.nonzero(counts)
    y, x = np.repeat(y, counts[y, x]), np.repeat(x, counts[y, x])
    code = codes[y, x]

    nw, ne, sw, se = region[y, x], region[y, x + 1], region[y + 1, x], region[y + 1, x + 1]
    # Along a row, corners pair off into edges: each even one looks east, and each odd one west.
    east = np.arange(len(x)) % 2 == 0
    # Where two pixels touch at a point, the rings go round each of them; but if they are one
    # region, round the two gaps instead, or a ring would touch itself and be invalid.
    falling, rising = code == _NW | _SE, code == _NE | _SW
    south = np.where(
        falling | rising, east == np.where(falling, nw != se, ne == sw), (sw > 0) != (se > 0)
    )
    # Along a column they pair off in the same way.
    by_column = np.lexsort((south, y, x)).reshape(-1, 2)
    vertical = np.empty(len(x), np.intp)
    vertical[by_column] = by_column[:, ::-1]
    # A ring runs east along the top of its region and west along the bottom.
    above, below = np.where(east, ne, nw), np.where(east, se, sw)
    following = np.where((below > 0) == east, np.arange(len(x)) ^ 1, vertical)
    return np.stack([x, y], axis=1), following, np.maximum(above, below)


def _rings(following: Array, context: Work) -> tuple[Array, Array]:
    """Follows each corner to the next. Returns the corners ring by ring, and where each ring starts."""
    after = following.copy().data  # A corner that has been visited gets -1.
    order = array("q")
    starts = array("q", [0])
    for corner in range(len(after)):
        if after[corner] >= 0:
            while after[corner] >= 0:
                if not len(order) % _STEP:
                    context.check_cancelled()
                order.append(corner)
                next_corner = after[corner]
                after[corner] = -1
                corner = next_corner
            starts.append(len(order))
    return np.asarray(order), np.asarray(starts)
