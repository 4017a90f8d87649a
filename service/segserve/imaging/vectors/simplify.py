"""`simplify`: fewer corners, in polygons that stay valid."""

import numpy as np
import shapely

from segserve.context import RequestContext
from segserve.imaging.vectors.regions import SHAPELY_BYTES_PER_POINT, Regions


def simplified(regions: Regions, tolerance: float, context: RequestContext) -> Regions:
    with context.reserving(SHAPELY_BYTES_PER_POINT * len(regions.points)):
        exact = regions.geometries()
        fewer = shapely.simplify(exact, tolerance)
        result = regions.with_geometries(np.where(shapely.is_valid(fewer), fewer, exact))
    return result.with_points(result.points.astype(np.intp))
