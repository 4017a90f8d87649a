"""The points and boxes of a GeoJSON layer as prompts, placed on each raster that they lie on."""

import re
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, Literal

import numpy as np
from pyproj import CRS, Transformer
from pyproj.exceptions import CRSError, ProjError

from segserve.cli.segmenting.prompt_file import (
    ImagePrompts,
    Placer,
    PromptFile,
    class_ids,
)
from segserve.errors import SegserveError, SetupError, quoted
from segserve.imaging.arrays import Array
from segserve.imaging.io.source import Source
from segserve.predictors.prompted.listed import Listed
from segserve.tools.dataset.json_file import Entry, validated

_CLASS_KEYS = ("class", "class_name", "label", "category", "name")
_CLASS_ID_KEYS = ("class_id", "category_id")
_DEPTHS = {"Point": 0, "MultiPoint": 1, "Polygon": 2, "MultiPolygon": 3}
_LONGITUDE_LATITUDE = "OGC:CRS84"


class _Geometry(Entry):
    type: Literal["Point", "MultiPoint", "Polygon", "MultiPolygon"]
    coordinates: list[Any]


class _Feature(Entry):
    id: int | str | None = None
    geometry: _Geometry | None
    properties: dict[str, Any] | None = None

    def value(self, *keys: str) -> int | str | None:
        """The first of these properties that it has. A shapefile's are often in capitals."""
        known = {key.lower(): value for key, value in (self.properties or {}).items()}
        found = next((known[key] for key in keys if known.get(key) not in (None, "")), None)
        if isinstance(found, float) and found.is_integer():
            return int(found)  # pandas and shapefiles write 7 as 7.0.
        return found if found is None or type(found) is int else str(found)

    def number(self, *keys: str) -> int | str | None:
        """As `value`, but text such as "7" is a number too."""
        found = self.value(*keys)
        if isinstance(found, str) and re.fullmatch(r"[0-9]{1,9}", found):
            return int(found)
        return found


class _Layer(Entry):
    features: list[_Feature]
    crs: dict[str, Any] | None = None


def read_features(
    content: dict[str, Any],
    images: Iterable[Path],
    prompts_on: Callable[[Path, Placer], tuple[Listed, ...]],
) -> PromptFile:
    """`prompts_on` opens a raster, and gives those of the placed prompts that lie on its data."""
    if content["type"] == "Feature":
        content = {"features": [content], "crs": content.get("crs")}
    layer = validated(_Layer, content)
    if not layer.features:
        raise SetupError("it has no features; save the layer with its points or boxes")
    names = _class_names(layer.features)
    ids = _class_ids(layer.features, names)
    prompts = [
        _on_map(feature, index, ids[name])
        for index, (feature, name) in enumerate(zip(layer.features, names, strict=True))
    ]
    shapes = _Shapes(prompts, _crs_of(layer))

    file = PromptFile({class_id: name for name, class_id in ids.items()})
    for image in images:
        try:
            file.images[image] = ImagePrompts(prompts_on(image, shapes.placed_on))
        except (SegserveError, OSError) as error:
            file.images[image] = error
    return replace(file, strays=_strays(prompts, file))


def _class_names(features: list[_Feature]) -> list[str]:
    """One property names every feature's class, since another may name the feature itself."""
    for key in (*_CLASS_KEYS, *_CLASS_ID_KEYS):
        values = [feature.value(key) for feature in features]
        if any(value is not None for value in values):
            return ["object" if value is None else str(value) for value in values]
    return ["object"] * len(features)


def _class_ids(features: list[_Feature], names: list[str]) -> dict[str, int]:
    """Each name keeps its class_id, or the number that it is. Otherwise names count in order."""
    stated = (feature.number(*_CLASS_ID_KEYS, *_CLASS_KEYS) for feature in features)
    pairs = set(zip(names, stated, strict=True))
    own = dict(pairs) if len(pairs) == len(set(names)) else dict.fromkeys(names)
    ordered = sorted(own)
    return dict(zip(ordered, class_ids([own[name] for name in ordered]), strict=True))


def _on_map(feature: _Feature, index: int, class_id: int) -> Listed:
    """A prompt whose points are still the geometry's own."""
    geometry = feature.geometry
    if not geometry:
        raise SetupError(f"features[{index}] has no geometry; draw it, or remove it")
    positions = [geometry.coordinates]
    try:
        for _ in range(_DEPTHS[geometry.type]):
            positions = [inner for outer in positions for inner in outer]
        points = tuple((float(x), float(y)) for x, y, *_ in positions)
    except (TypeError, ValueError, OverflowError):
        points = ()
    if not points or not np.isfinite(points).all():
        raise SetupError(
            f"the coordinates of features[{index}] are not those of a {geometry.type}; correct them"
        )
    own_id = feature.value("id", "prompt_id", "fid") if feature.id is None else feature.id
    return Listed(index, own_id, class_id, points, geometry.type.endswith("Polygon"))


def _crs_of(layer: _Layer) -> CRS | None:
    if not layer.crs:
        return None
    try:
        properties = layer.crs["properties"]
        return CRS.from_user_input(properties.get("name") or properties["code"])
    except (KeyError, AttributeError, CRSError):
        raise SetupError(
            f"its crs, {quoted(layer.crs.get('properties'))}, is unknown; save the layer in WGS 84, "
            "or name a CRS such as EPSG:32633"
        ) from None


class _Shapes:
    """All the prompts' vertices in one array, so that placing them on a raster is one step."""

    def __init__(self, prompts: list[Listed], crs: CRS | None) -> None:
        self._prompts = prompts
        self._points = np.concatenate([listed.points for listed in prompts])
        self._starts = np.cumsum([0, *(len(listed.points) for listed in prompts)])
        # GeoJSON with no crs is in degrees. Numbers that cannot be degrees are the raster's own.
        if not crs and (np.abs(self._points) <= (360, 90)).all():
            crs = CRS.from_user_input(_LONGITUDE_LATITUDE)
        self._crs = crs

    def placed_on(self, source: Source) -> tuple[Listed, ...]:
        pixels = self._pixels(source)
        lows = np.minimum.reduceat(pixels, self._starts[:-1])
        highs = np.maximum.reduceat(pixels, self._starts[:-1])
        placed = []
        for index in np.flatnonzero(((lows <= source.size) & (highs >= 0)).all(axis=1)):
            listed = self._prompts[index]
            points = pixels[self._starts[index] : self._starts[index + 1]]
            if listed.is_box:
                points = np.clip([lows[index], highs[index]], 0, source.size)
                # A box that only touches the raster belongs to its neighbour.
                is_inside = (points[0] + 0.5 < source.size).all() and (points[1] > 0.5).all()
            else:
                points = points[((points >= 0) & (points <= source.size)).all(axis=1)]
                is_inside = len(points) > 0
            if is_inside:
                placed.append(replace(listed, points=tuple(map(tuple, points.round(3).tolist()))))
        return tuple(placed)

    def _pixels(self, source: Source) -> Array:
        """A point that the raster's projection cannot hold is not a number."""
        grid = source.georeference
        if not grid or grid.has_control_points:
            cause = (
                source.unread_georeference or "give it one, as with gdalwarp, or use a COCO file"
            )
            raise SetupError(f"the prompts are on a map, and it has no grid that is read: {cause}")
        points = self._points
        if self._crs:
            if not grid.crs:
                raise SetupError("the prompts have a CRS, and it has none; put a .prj beside it")
            to_raster = _transformer(self._crs, grid.crs.to_wkt(version="WKT2_2019"))
            points = np.column_stack(to_raster.transform(points[:, 0], points[:, 1]))
            points[~np.isfinite(points)] = np.nan
        return np.column_stack(~grid.transform @ (points[:, 0], points[:, 1]))


@cache
def _transformer(crs: CRS, wkt: str) -> Transformer:
    try:
        return Transformer.from_crs(crs, CRS.from_wkt(wkt), always_xy=True, allow_ballpark=False)
    except ProjError:
        raise SetupError(
            f"no shift is known from the prompts' CRS ({crs.name}) to its own, so they could be "
            "hundreds of metres off; save the layer in the raster's CRS"
        ) from None


def _strays(prompts: list[Listed], file: PromptFile) -> tuple[Listed, ...]:
    """A layer may cover many rasters, so a prompt is astray only if it lies on none of them."""
    if not any(isinstance(own, ImagePrompts) for own in file.images):
        return ()
    placed = (own for own in file.images if isinstance(own, ImagePrompts))
    used = {listed.index for own in placed for listed in own.prompts}
    if not used:
        x, y = prompts[0].points[0]
        raise SetupError(
            f"all its prompts lie outside the images or on nodata, the first at {x:.10g}, {y:.10g}; "
            "check its crs, and that x or the longitude comes first"
        )
    return tuple(listed for listed in prompts if listed.index not in used)
