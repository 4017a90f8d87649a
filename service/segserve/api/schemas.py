"""The shapes of our own JSON replies, for the API reference."""

from typing import Any, Literal

from pydantic import BaseModel, Field

from segserve.imaging.classes import Color
from segserve.options import Output, Task
from segserve.settings import Precision, ProviderName

_PROMPT = "For a prompted model: the index of the box that it answers, from 0."
_ACCURACY = "With crs=wgs84: that of the datum shift, in metres."


class NamedClass(BaseModel):
    """A class by its id and name."""

    id: int
    name: str


class ColoredClass(NamedClass):
    """A class with its colour in masks and overlays."""

    color: Color


class ModelInput(BaseModel):
    """The tensor that a model's graph takes."""

    name: str
    layout: Literal["NCHW", "NHWC"]
    dtype: str
    channels: int
    channel_order: Literal["rgb", "bgr"]
    width: int | None = Field(description="Null where the graph takes any.")
    height: int | None
    multiple: int = Field(description="A free side is padded to a multiple of this.")


class ModelInfo(BaseModel):
    """A model in the store, and how it is served."""

    name: str
    state: Literal["idle", "loading", "ready", "failed"] = Field(
        description="An idle model is loaded when a request names it. Little is known of it until then."
    )
    error: str | None = Field(description="Why the last load failed; an older copy may be ready.")
    version: int | None = Field(None, description="The one that is described.")
    versions: list[int] = []
    task: Task | None = None
    fingerprint: str | None = Field(
        None, description="A hash of the graph, its weights and its configs."
    )
    provider: ProviderName | None = Field(None, description="The one in use.")
    precision: Precision | None = None
    provider_options: dict[str, str] = {}
    cpu_nodes: int | None = Field(None, description="Nodes that an accelerator left to the CPU.")
    sha256: str | None = Field(None, description="Of the ONNX file.")
    ambiguity: str | None = Field(
        None, description="What the folder leaves open. Requests are refused until it is settled."
    )
    config: str | None = Field(None, description="The file that gave the preprocessing.")
    input: ModelInput | None = None
    classes: list[ColoredClass] = []
    transforms: list[dict[str, Any]] = []
    tile: tuple[int, int] | None = None
    pad_to: list[tuple[int, int]] = Field(
        [], description="The widths and heights that inputs are padded to."
    )
    bands: list[int] | None = Field(None, description="The default of the option bands.")
    range: tuple[float, float] | Literal["raw"] | None = Field(
        None, description="The default of the option range. With raw, samples are not scaled."
    )
    resolution: float | None = Field(
        None, description="Ground metres a pixel, which a georeferenced raster is resampled to."
    )
    min_score: float | None = Field(None, description="The default of the option min_score.")
    outputs: list[Output] = Field([], description="With the default first.")
    options: list[str] = Field([], description="Those of /segment that it takes.")
    scores: str | None = Field(None, description="What the network's output holds.")
    cut: list[str] = Field([], description="Operators taken off the end of the graph.")
    rewrites: list[str] = Field([], description="What the optimiser did, and in how many places.")
    jpeg_decode: Literal["exact", "reduced"] | None = None
    notes: list[str] = []
    description: str | None = None
    license: str | None = None


class ModelList(BaseModel):
    """Every model in the store."""

    models: list[ModelInfo]
    default: str | None = Field(description="The model that answers a request which names none.")


class Rle(BaseModel):
    """COCO's compressed run-length encoding."""

    size: tuple[int, int] = Field(description="Height and width.")
    counts: str


class PresentClass(ColoredClass):
    """A class that the mask holds, and where."""

    pixels: int
    bbox: tuple[int, int, int, int] = Field(description="x, y, width and height.")
    rle: Rle | None = Field(None, description="Unless encoding=array.")


class Mask(BaseModel):
    """The reply to output=mask with format=json."""

    model: str
    width: int
    height: int
    classes: list[PresentClass]
    mask: list[Any] | None = Field(None, description="Rows of ids, with encoding=array.")


class Scores(BaseModel):
    """The reply to output=probabilities or confidence with format=json."""

    model: str
    width: int
    height: int
    classes: list[NamedClass]
    shape: list[int]
    dtype: Literal["float32"]
    data: str | list[Any] = Field(
        description="Base64, little-endian, row-major; or nested numbers."
    )


class Instance(BaseModel):
    """One object."""

    class_id: int
    name: str
    score: float
    bbox: tuple[float, float, float, float] = Field(description="x, y, width and height.")
    pixels: int
    prompt: int | None = Field(None, description=_PROMPT)
    rle: Rle


class Instances(BaseModel):
    """The reply to output=instances."""

    model: str
    width: int
    height: int
    instances: list[Instance]


class NamedCrs(BaseModel):
    """A coordinate reference system, as GDAL reads it from GeoJSON."""

    type: Literal["name"]
    properties: dict[Literal["name"], str]


class Region(BaseModel):
    """One connected region of one class, measured."""

    class_id: int
    name: str
    prompt: int | None = Field(None, description=_PROMPT)
    pixels: int
    bbox: tuple[float, float, float, float] = Field(
        description="The least x and y, then width and height; in pixels, or in the crs."
    )
    centroid: tuple[float, float] = Field(
        description="The mean column and row of its pixels, or its centre in the crs."
    )
    length: float = Field(
        description="The longer side of its smallest rotated rectangle, in pixels."
    )
    width: float = Field(description="The shorter side of that box, in pixels.")
    score: float | None = Field(None, description="Its mean probability, if the graph has scores.")
    area_m2: float | None = Field(None, description="With crs=source or wgs84.")
    length_m: float | None = Field(None, description="With crs=source or wgs84.")
    width_m: float | None = Field(None, description="With crs=source or wgs84.")


class Regions(BaseModel):
    """The reply to output=regions."""

    model: str
    width: int
    height: int
    units: str | None = Field(None, description="Of bbox and centroid, with crs=source or wgs84.")
    crs: NamedCrs | None = Field(None, description="With crs=source.")
    accuracy: float | None = Field(None, description=_ACCURACY)
    regions: list[Region]


class FeatureProperties(BaseModel):
    """A polygon's class and area."""

    class_id: int
    name: str
    color: Color
    prompt: int | None = Field(None, description=_PROMPT)
    pixels: int
    score: float | None = Field(None, description="Of an instance.")
    area_m2: float | None = Field(None, description="With crs=source or wgs84.")


class Polygon(BaseModel):
    """A GeoJSON polygon: its outline, then its holes."""

    type: Literal["Polygon"]
    coordinates: list[list[tuple[float, float]]]


class MultiPolygon(BaseModel):
    """A region whose parts touch only at corners, or that the antimeridian cuts."""

    type: Literal["MultiPolygon"]
    coordinates: list[list[list[tuple[float, float]]]]


class Feature(BaseModel):
    """One connected region of one class."""

    type: Literal["Feature"]
    id: int = Field(description="Unique in the reply, from 1.")
    geometry: Polygon | MultiPolygon
    properties: FeatureProperties


class Polygons(BaseModel):
    """The reply to output=polygons: a GeoJSON feature collection."""

    type: Literal["FeatureCollection"]
    model: str
    width: int
    height: int
    units: str
    crs: NamedCrs | None = Field(None, description="With crs=source.")
    accuracy: float | None = Field(None, description=_ACCURACY)
    features: list[Feature]


class Health(BaseModel):
    """The reply to a probe that passes."""

    status: Literal["ok"]


class Problem(BaseModel):
    """RFC 9457."""

    type: str
    title: str
    status: int
    code: str = Field(description="Stable, for programs.")
    detail: str = Field(description="The cause and the fix, for people.")
    request_id: str
