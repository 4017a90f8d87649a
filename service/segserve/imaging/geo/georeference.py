"""Where a raster's pixels lie on the ground, and how large they are there."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from affine import Affine
from rasterio import warp
from rasterio.control import GroundControlPoint
from rasterio.crs import CRS
from rasterio.errors import CRSError
from rasterio.rpc import RPC

from segserve.errors import BadOption
from segserve.geometry import Size, Window
from segserve.imaging.arrays import Array
from segserve.imaging.geo import gdal, sidecars
from segserve.imaging.geo.sidecars import Sidecars, UnreadSidecar

if TYPE_CHECKING:
    from segserve.imaging.geo.datum import DatumShift

_WGS84, _GEOCENTRIC = "EPSG:4326", "EPSG:4978"
_CORNERS = ((0, 0), (1, 0), (0, 1), (1, 1))
# UTM and national grids are true to scale within this, and a GIS takes their units as true.
_TRUE_TO_SCALE = 0.01


@dataclass(frozen=True)
class Georeference:
    """An image's grid: its size, its affine transform and its CRS."""

    size: Size
    transform: Affine
    crs: CRS | None
    points: tuple[Sequence[GroundControlPoint], CRS | None] | None = None
    """Control points and their CRS, for an image that has them in place of a transform."""
    rpcs: RPC | None = None
    """A satellite's model of its camera, likewise."""

    @staticmethod
    def of(dataset: gdal.Dataset, beside: Sidecars) -> "Georeference | None":
        """As in a GIS, an image's own grid comes before a world file's, and its CRS before a .prj."""
        size, transform = Size(dataset.width, dataset.height), dataset.transform
        has_grid = not transform.is_identity and 0 < abs(transform.determinant) < np.inf
        # Only the first two drivers can be told to leave a world file alone, and not misread it.
        prefers_auxiliary = dataset.driver in ("JPEG", "WEBP") and beside.auxiliary.places
        is_own = dataset.driver in ("GTiff", "JP2OpenJPEG") or prefers_auxiliary
        if beside.world and not (has_grid and is_own):
            transform, has_grid = Affine(*sidecars.read_world_file(beside.world)), True
        # Without a usable transform, a CRS does not say where the pixels are.
        if has_grid:
            return Georeference(size, transform, dataset.crs or _crs_beside(beside))
        if dataset.gcps[0] or dataset.rpcs:
            points = dataset.gcps if dataset.gcps[0] else None
            return Georeference(size, Affine.identity(), None, points, dataset.rpcs)
        unread = beside.auxiliary.path if beside.auxiliary.places else beside.other_place
        if unread:
            raise UnreadSidecar(f"GDAL finds no place in {unread.name}; mend or remove it")
        return None

    @property
    def has_control_points(self) -> bool:
        return bool(self.points or self.rpcs)

    def part(self, window: Window, size: Size) -> "Georeference":
        """The grid of a window, resized to `size`."""
        scale = Affine.scale(window.width / size.width, window.height / size.height)
        moved = self.transform @ Affine.translation(window.left, window.top)
        return replace(self, size=size, transform=moved @ scale)

    def profile(self) -> dict[str, Any]:
        """What rasterio takes to give a new file this place."""
        if not self.has_control_points:
            return {"crs": self.crs, "transform": self.transform}
        # The transform then leads from this grid's pixels to those of the whole image.
        inverse = ~self.transform
        found: dict[str, Any] = {}
        if self.points:
            found["crs"] = self.points[1] or CRS()
            found["gcps"] = []
            for point in self.points[0]:
                column, row = inverse @ (point.col, point.row)
                found["gcps"].append(GroundControlPoint(row, column, point.x, point.y, point.z))
        rpcs = self.rpcs
        if rpcs:
            # These count from the centre of the first pixel.
            column, row = inverse @ (rpcs.samp_off + 0.5, rpcs.line_off + 0.5)
            offsets = {"samp_off": column - 0.5, "line_off": row - 0.5}
            scales = {
                "samp_scale": rpcs.samp_scale * inverse.a,
                "line_scale": rpcs.line_scale * inverse.e,
            }
            found["rpcs"] = RPC(**rpcs.to_dict() | offsets | scales)
        return found

    @property
    def on_earth(self) -> bool:
        """A survey's local grid has units, but no longitude and latitude."""
        return bool(self.crs and (self.crs.is_projected or self.crs.is_geographic))

    @property
    def name(self) -> str:
        """The CRS as GeoJSON's `crs` member gives it. GDAL also reads WKT there."""
        assert self.crs
        code = self.crs.to_authority(confidence_threshold=100)
        return "urn:ogc:def:crs:{}::{}".format(*code) if code else str(self.crs.to_wkt())

    @property
    def units(self) -> str:
        assert self.crs
        return str(self.crs.units_factor[0])

    def to_source(self, points: Array) -> Array:
        """From (points, 2) in pixels to the CRS."""
        matrix = np.reshape(tuple(self.transform)[:6], (2, 3))
        placed: Array = points @ matrix[:, :2].T + matrix[:, 2]
        return placed

    def to_wgs84(self, points: Array) -> Array:
        degrees = self.datum_shift.apply(self.to_source(points))
        if not np.isfinite(degrees).all():
            raise _off_earth("a point lies outside the projection")
        return degrees

    @cached_property
    def datum_shift(self) -> "DatumShift":
        """This refuses a datum from which no shift to WGS 84 is known."""
        from segserve.imaging.geo.datum import DatumShift

        assert self.crs
        ((longitude, latitude),) = self._projected(np.divide([self.size], 2), _WGS84)
        try:
            corners = self._projected(np.multiply(_CORNERS, self.size), _WGS84)
        except BadOption:  # The corners of a map of the world may lie outside it.
            corners = np.array([[longitude, latitude]])
        return DatumShift(self.crs.to_wkt(version="WKT2_2019"), (longitude, latitude), corners)

    @cached_property
    def _ground_steps(self) -> Array:
        """How far a column and a row reach at the centre, as two vectors in metres."""
        points = np.add(np.divide(self.size, 2), [[-0.5, 0], [0.5, 0], [0, -0.5], [0, 0.5]])
        ends = self._projected(points, _GEOCENTRIC)
        return ends[1::2] - ends[::2]

    @cached_property
    def true_to_scale(self) -> bool:
        """Whether the CRS's units are lengths on the ground here. Web Mercator's seldom are."""
        if not self.on_earth or not self.crs or not self.crs.is_projected:
            return not self.on_earth
        ground = np.linalg.norm(np.cross(*self._ground_steps))
        mapped = abs(self.transform.determinant) * self.crs.units_factor[1] ** 2
        return bool(abs(mapped / ground - 1) < _TRUE_TO_SCALE)

    @property
    def pixel_metres(self) -> tuple[float, float]:
        """The width and the height of a pixel on the ground."""
        if self.true_to_scale:
            origin, *ends = self.to_metres(np.array([[0, 0], [1, 0], [0, 1]]))
            width, height = np.linalg.norm(np.subtract(ends, origin), axis=1)
        else:
            width, height = np.linalg.norm(self._ground_steps, axis=1)
        return float(width), float(height)

    def to_metres(self, points: Array) -> Array:
        """From pixels to a plane in metres, on which areas are those on the ground."""
        assert self.crs
        if self.true_to_scale:
            metres: Array = self.to_source(points) * self.crs.units_factor[1]
            return metres
        return self._projected(points, self._equal_area)

    @cached_property
    def _equal_area(self) -> CRS:
        ((longitude, latitude),) = self._projected(np.divide([self.size], 2), _WGS84)
        # A map of the whole world would reach the azimuthal projection's antipode.
        wide = self.size.width * self.pixel_metres[0] > 1e7
        kind = "cea" if wide else f"laea +lat_0={latitude}"
        return CRS.from_proj4(f"+proj={kind} +lon_0={longitude} +datum=WGS84")

    def _projected(self, points: Array, crs: CRS | str) -> Array:
        x, y = self.to_source(points).T
        heights = np.zeros(len(x)) if crs is _GEOCENTRIC else None
        try:
            with gdal.environment():
                result = np.column_stack(warp.transform(self.crs, crs, x, y, heights))
            if not np.isfinite(result).all():
                raise ValueError("a point lies outside the projection")
        except Exception as error:  # GDAL's errors share no public base class.
            raise _off_earth(str(error)) from None
        return result


def _off_earth(cause: str) -> BadOption:
    return BadOption(
        f"the image cannot be placed on the Earth ({cause[:200]}); mend its CRS and transform, or "
        "use crs=pixels"
    )


def _crs_beside(beside: Sidecars) -> CRS | None:
    """For an image in which GDAL found no CRS."""
    if beside.auxiliary.has_crs and beside.auxiliary.path:
        raise UnreadSidecar(f"GDAL cannot read the CRS in {beside.auxiliary.path.name}; mend it")
    if not beside.projection:
        return None
    try:
        return CRS.from_wkt(sidecars.read_text(beside.projection).strip())
    except CRSError:
        raise UnreadSidecar(
            f"{beside.projection.name} does not hold a CRS as WKT; mend or remove it"
        ) from None
