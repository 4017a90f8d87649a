"""Regions as GeoJSON polygons along pixel edges, so that they rasterise back to the mask.

cv2.findContours follows pixel centres, and the libraries that follow edges bring GDAL with them.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import cv2
import numpy as np
import orjson

from segserve.context import RequestContext
from segserve.imaging.arrays import Array
from segserve.imaging.classes import Class
from segserve.imaging.postprocess.prediction import ResultSpec, planes

_BYTES_PER_CORNER = 400
# The four pixels around a grid point, as bits.
_NW, _NE, _SW, _SE = 1, 2, 4, 8
_CORNERS = np.zeros(256, np.uint8)
_CORNERS[[1, 2, 4, 8, 7, 11, 13, 14]] = 1
_CORNERS[[_NW | _SE, _NE | _SW]] = 2  # Two pixels touch only at this point.


def feature_collection(mask: Array, spec: ResultSpec, context: RequestContext) -> bytes:
    features: list[bytes] = []
    for of, plane in planes(mask, spec, context):
        features += map(orjson.dumps, _features(plane, of, context))
    return orjson.dumps(
        {
            "type": "FeatureCollection",
            "model": spec.model,
            "width": spec.size.width,
            "height": spec.size.height,
            "units": "pixels, from the top left corner",
            "features": [orjson.Fragment(feature) for feature in features],
        }
    )


def _features(plane: Array, of: Class, context: RequestContext) -> Iterator[dict[str, Any]]:
    left, top, width, height = cv2.boundingRect(plane)
    inside = np.pad(plane[top : top + height, left : left + width], 1)
    points, following, regions = _corners(inside, context)
    points += (left, top)
    order, starts = _rings(following.tolist())
    # The shoelace formula, for every ring at once: outlines are positive and holes negative.
    cross = points[:, 0] * points[following, 1] - points[following, 0] * points[:, 1]
    areas = (np.add.reduceat(cross[order], starts[:-1]) // 2).tolist()
    path = points[order].tolist()

    rings_of: dict[int, list[int]] = defaultdict(list)
    for ring, region in enumerate(regions[order[starts[:-1]]].tolist()):
        rings_of[region].append(ring)  # Rings are found from the top, so outlines come first.
    for rings in rings_of.values():
        context.check_cancelled()
        coordinates = [[*path[starts[r] : starts[r + 1]], path[starts[r]]] for r in rings]
        pixels = sum(areas[ring] for ring in rings)
        yield {
            "type": "Feature",
            "geometry": {"type": "Polygon", "coordinates": coordinates},
            "properties": {"id": of.id, "name": of.name, "color": of.color, "pixels": pixels},
        }


def _corners(inside: Array, context: RequestContext) -> tuple[Array, Array, Array]:
    """Every corner of a padded 0/1 image: its x and y, the next one on its ring, and its region."""
    codes = cv2.filter2D(inside, -1, np.array([[_NW, _NE], [_SW, _SE]]), anchor=(0, 0))[:-1, :-1]
    counts: Array = cv2.LUT(codes, _CORNERS)
    context.claim(_BYTES_PER_CORNER * int(counts.sum()))
    y, x = np.nonzero(counts)
    y, x = np.repeat(y, counts[y, x]), np.repeat(x, counts[y, x])
    code = codes[y, x]

    _, region = cv2.connectedComponents(inside, connectivity=4)
    nw, ne, sw, se = region[y, x], region[y, x + 1], region[y + 1, x], region[y + 1, x + 1]
    # Along a row, corners pair off into edges: each even one looks east, and each odd one west.
    east = np.arange(len(x)) % 2 == 0
    # Where two pixels touch at a point, the rings go round each of them; but if they are one
    # region, round the two gaps instead, or a ring would touch itself and be invalid.
    falling, rising = code == _NW | _SE, code == _NE | _SW
    south = np.where(
        falling | rising,
        east == np.where(falling, nw != se, ne == sw),
        (sw > 0) != (se > 0),
    )
    # Along a column they pair off in the same way.
    by_column = np.lexsort((south, y, x)).reshape(-1, 2)
    vertical = np.empty(len(x), np.intp)
    vertical[by_column] = by_column[:, ::-1]
    # A ring runs east along the top of its region and west along the bottom.
    above, below = np.where(east, ne, nw), np.where(east, se, sw)
    following = np.where((below > 0) == east, np.arange(len(x)) ^ 1, vertical)
    return np.stack([x, y], axis=1), following, np.maximum(above, below)


def _rings(following: list[int]) -> tuple[Array, list[int]]:
    """The cycles of a permutation, end to end, and where each starts."""
    order: list[int] = []
    starts = [0]
    for corner in range(len(following)):
        if following[corner] >= 0:
            while following[corner] >= 0:
                order.append(corner)
                following[corner], corner = -1, following[corner]
            starts.append(len(order))
    return np.array(order), starts
