"""The shift from a raster's datum to WGS 84. rasterio cannot say which one it uses; pyproj can."""

import warnings

import numpy as np
from pyproj import CRS, Transformer
from pyproj.exceptions import ProjError
from pyproj.transformer import AreaOfInterest, TransformerGroup

from segserve.errors import BadOption
from segserve.imaging.arrays import Array

_WGS84 = "EPSG:4326"

# The accuracy that we give is that of the best shift whose grids are installed.
warnings.filterwarnings("ignore", "Best transformation is not available")


class DatumShift:
    """The best way that PROJ knows from a CRS to longitude and latitude, for one image."""

    def __init__(self, wkt: str, centre: tuple[float, float], corners: Array) -> None:
        """`centre` and `corners` are the image's rough longitudes and latitudes."""
        crs = CRS.from_wkt(wkt).to_2d()
        longitude, latitude = (centre[0] + 180) % 360 - 180, centre[1]
        place = AreaOfInterest(longitude, latitude, longitude, latitude)
        known = _transformers(crs, place)
        if not known:
            # A projection is exact outside its own zone too, unless it comes with a shift.
            known = [way for way in _transformers(crs, None) if _accuracy(way) == 0]
        if not known:
            raise BadOption(
                f"no shift to WGS 84 is known here for the image's datum ({_datum(crs)}), so "
                "longitudes could be hundreds of metres off; use crs=source, or give the image a "
                "CRS whose datum has a known shift, or one that states it as TOWGS84"
            )
        covering = [way for way in known if _covers(way, corners)]
        self._transformer = (covering or known)[0]

    @property
    def accuracy(self) -> float | None:
        """In metres. A shift that the file itself gives, as TOWGS84, states none."""
        return _accuracy(self._transformer)

    def apply(self, points: Array) -> Array:
        """A point outside the projection becomes infinite."""
        return np.column_stack(self._transformer.transform(points[:, 0], points[:, 1]))


def _transformers(crs: CRS, place: AreaOfInterest | None) -> list[Transformer]:
    """The best comes first. A "ballpark" would treat the two datums as the same."""
    try:
        group = TransformerGroup(
            crs, _WGS84, always_xy=True, area_of_interest=place, allow_ballpark=False
        )
    except (ProjError, IndexError):
        return []
    return list(group.transformers)


def _accuracy(transformer: Transformer) -> float | None:
    """A chain of conversions is exact, though PROJ 9.8 states no accuracy for one."""
    steps = transformer.operations
    if steps and all(step.type_name == "Conversion" for step in steps):
        return 0.0
    return transformer.accuracy if transformer.accuracy >= 0 else None


def _covers(transformer: Transformer, points: Array) -> bool:
    area = transformer.area_of_use
    if not area:
        return True
    longitudes, latitudes = points.T
    # Measuring eastwards from its western edge also suits an area that crosses the antimeridian.
    width = (area.east - area.west) % 360 or 360
    across = (longitudes - area.west) % 360 <= width
    return bool((across & (area.south <= latitudes) & (latitudes <= area.north)).all())


def _datum(crs: CRS) -> str:
    return crs.datum.name[:100] if crs.datum else "unnamed"
