"""One validated request, shared by HTTP, the command line, Python and every protocol."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated, Any, Literal, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, field_validator

from segserve.errors import BadOption, explain, quoted
from segserve.geometry import Size, Window, parse_size
from segserve.option_values import (
    Background,
    BandNumbers,
    Coordinates,
    Range,
    coordinates,
    items_of,
    parse_picture,
    parse_roi,
    rows_of,
)

Output = Literal[
    "mask", "probabilities", "confidence", "overlay", "cutout", "polygons", "regions", "instances"
]
Task = Literal["semantic", "instance", "prompted"]
VideoFormat = Literal["mp4", "webm", "mov", "mkv", "jsonl"]
Format = Literal["png", "json", "npy", "tiff", "jpeg", "webp", VideoFormat]
Scale = Annotated[float, Field(gt=0, le=2)]
_ALIASES = {"jpg": "jpeg", "tif": "tiff", "pixel": "pixels"}


@dataclass(frozen=True)
class Scope:
    """Where an option applies. Every list of options is derived from these."""

    tasks: tuple[Task, ...] = get_args(Task)
    outputs: tuple[Output, ...] = get_args(Output)
    decides: bool = False
    """Whether it changes what is found, and not how that is written. Every protocol takes these."""
    is_list: bool = False


_DECIDES = Scope(decides=True)
_SEMANTIC = Scope(("semantic",), decides=True)
_TILED = Scope(("semantic", "instance"), decides=True)
_PROMPTED = Scope(("prompted",), decides=True)
_DECIDING_LIST = Scope(decides=True, is_list=True)
_PROMPT = Scope(("prompted",), decides=True, is_list=True)
_CUTOUT = Scope(outputs=("cutout",))


class Options(BaseModel):
    """The options of one request, validated."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    model: str | None = Field(
        None, description="Model name, or NAME@VERSION; else the default or only model."
    )
    output: Output = Field(
        "mask", description="What to compute; else mask, or a model's instances."
    )
    format: Format | None = Field(
        None,
        description="Else follows Accept; else json for instances, png wherever a PNG can hold the answer, "
        "and for a video mkv (masks), mp4, or webm (transparent).",
    )
    encoding: Literal["compact", "array"] = Field(
        "compact", description="For JSON: RLE and base64, or nested numbers."
    )
    classes: Annotated[tuple[str, ...] | None, Scope(is_list=True)] = Field(
        None, min_length=1, description="Class names or ids, comma-separated. A number is an id."
    )
    palette: bool = Field(True, description="False gives a mask PNG of grey ids.")
    threshold: Annotated[float | None, Scope(("semantic",))] = Field(
        None, ge=0, le=1, description="The probability that a class must reach."
    )
    min_score: Annotated[float | None, Scope(("instance", "prompted"), decides=True)] = Field(
        None,
        ge=0,
        le=1,
        description="The score that an instance must pass; else the model's usual.",
    )
    iou: Annotated[float | None, Scope(("instance", "prompted"), decides=True)] = Field(
        None, ge=0, le=1, description="The overlap above which the worse of two boxes is dropped."
    )
    points: Annotated[Coordinates | None, coordinates("x", "y"), _PROMPT] = Field(
        None, description="x,y,x,y,...: points on the object."
    )
    negative_points: Annotated[Coordinates | None, coordinates("x", "y"), _PROMPT] = Field(
        None, description="x,y,x,y,...: points that are not on it."
    )
    boxes: Annotated[Coordinates | None, coordinates("x", "y", "width", "height"), _PROMPT] = Field(
        None, description="x,y,width,height,...: one instance for each box."
    )
    grid: Annotated[int | None, _PROMPTED] = Field(
        None, ge=1, le=64, description="Segment everything: click the centres of N by N cells."
    )
    min_stability: Annotated[float | None, _PROMPTED] = Field(
        None, ge=0, le=1, description="With grid: the stability that a mask must pass; else 0.95."
    )
    size: Annotated[Literal["source", "model"], _SEMANTIC] = Field(
        "source", description="The image's size, or the network's input size less padding."
    )
    tile: Annotated[Size | Literal["none"] | None, _TILED] = Field(
        None, description="Sliding windows of 512 or WxH pixels; none forbids them."
    )
    stride: Annotated[Size | None, _TILED] = Field(
        None, description="Step between windows; else 3/4 of the tile."
    )
    blend: Annotated[Literal["mean", "smooth"] | None, _SEMANTIC] = Field(
        None, description="How windows mix: mean (PaddleSeg's), or smooth (favours tile centres)."
    )
    flip: Annotated[Literal["none", "horizontal", "vertical", "both"], _SEMANTIC] = Field(
        "none", description="Average with mirrored copies."
    )
    scales: Annotated[tuple[Scale, ...], Scope(("semantic",), decides=True, is_list=True)] = Field(
        (1.0,),
        min_length=1,
        max_length=5,
        description="Average over up to 5 factors, each up to 2.",
    )
    smooth: Annotated[float, _SEMANTIC] = Field(
        0, ge=0, lt=1, description="For video: the weight of the last frame's probabilities."
    )
    downsample_ratio: Annotated[float | None, _SEMANTIC] = Field(
        None, gt=0, le=1, description="For recurrent matting; else min(1, 512 / the long side)."
    )
    bands: Annotated[BandNumbers | None, _DECIDING_LIST] = Field(
        None, description="Band numbers from 1, in the model's order; else RGB, grey, or all."
    )
    range: Annotated[Range | None, _DECIDING_LIST] = Field(
        None,
        description="LOW,HIGH: the samples that become 0 and 255; or raw; else the type's range.",
    )
    page: Annotated[int | None, _DECIDES] = Field(
        None, ge=1, description="For a TIFF of several pages: which, from 1."
    )
    pixel_size: Annotated[float | None, _TILED] = Field(
        None, ge=1e-9, le=1e6, description="Metres a pixel, for a model with a resolution."
    )
    roi: Annotated[Annotated[Window, BeforeValidator(parse_roi)] | None, _DECIDING_LIST] = Field(
        None, description="x,y,width,height: segment only this part of the image."
    )
    min_area: Annotated[int | None, _DECIDES] = Field(
        None,
        ge=0,
        le=2**31 - 1,
        description="A smaller region takes its largest neighbour's class; an instance is dropped.",
    )
    connectivity: Annotated[Literal[4, 8], _DECIDES] = Field(
        4, description="With 8, pixels that touch at a corner are one region."
    )
    simplify: Annotated[float, Scope(outputs=("polygons",))] = Field(
        0, ge=0, le=10_000, description="Pixels that a polygon may stray."
    )
    crs: Annotated[
        Literal["pixels", "pixel", "source", "wgs84"] | None, Scope(outputs=("polygons", "regions"))
    ] = Field(
        None,
        description="Coordinates of polygons and regions; else source for a raster's polygons.",
    )
    background: Annotated[Background | None, _CUTOUT] = Field(
        None, description="Behind a cut-out: a CSS colour, blur, or transparent (the default)."
    )
    background_image: Annotated[Any, BeforeValidator(parse_picture), _CUTOUT] = Field(
        None, description="A picture behind a cut-out, scaled to cover it.", exclude=True
    )
    defringe: Annotated[bool, _CUTOUT] = Field(
        False, description="Take the old background's colour out of a cut-out's soft edge."
    )
    opacity: Annotated[float, Scope(outputs=("overlay",))] = Field(
        0.4, ge=0, le=1, description="The colour's share of an overlay."
    )

    @field_validator("output", "format", "encoding", "size", "blend", "flip", "crs", mode="before")
    @classmethod
    def _any_case(cls, value: object) -> object:
        if not isinstance(value, str):
            return value
        word = value.strip().lower()
        return _ALIASES.get(word, word)

    @field_validator("connectivity", mode="before")
    @classmethod
    def _number(cls, value: object) -> object:
        return {"4": 4, "8": 8}.get(str(value).strip(), value)

    @field_validator("classes", "scales", mode="before")
    @classmethod
    def _commas(cls, value: object) -> object:
        return items_of(value)

    @field_validator("tile", mode="before")
    @classmethod
    def _tile(cls, value: object) -> object:
        return "none" if str(value).lower() == "none" else parse_size(value)

    @field_validator("stride", mode="before")
    @classmethod
    def _stride(cls, value: object) -> Size:
        return parse_size(value)

    @property
    def on_ground(self) -> bool:
        """Whether polygons and regions are in the coordinates of a map."""
        return self.crs in ("source", "wgs84")

    @property
    def changed(self) -> list[str]:
        """The options that are not at their defaults."""
        return [
            name
            for name in sorted(self.model_fields_set)
            if not _is_default(getattr(self, name), Options.model_fields[name].default)
        ]

    def check_output(self, output: Output, with_mask: bool = False) -> None:
        """Refuse the options that would change nothing in this output, nor in a mask beside it."""
        if output in ("probabilities", "confidence") and not with_mask:
            for name in ("threshold", "min_area"):
                if getattr(self, name) is not None:
                    raise BadOption(
                        f"{name} decides a mask, and output={output} has none; leave it out"
                    )
        has_regions = output in ("polygons", "regions") or self.min_area is not None
        if self.connectivity != 4 and not has_regions:
            raise BadOption(
                "connectivity applies only to polygons, regions and min_area; leave it out"
            )
        crs_is_implied = self.crs == "pixels" or (self.crs == "source" and self.format == "tiff")
        for name in self.changed:
            own = USES[name].outputs
            if output not in own and not (name == "crs" and crs_is_implied):
                raise BadOption(f"{name} applies only to output={' or '.join(own)}; leave it out")

    def check_format(self, honoured: tuple[str, ...]) -> None:
        """Refuse the options that only other formats have."""
        if not self.palette and "palette" not in honoured:
            raise BadOption(
                "palette applies only to output=mask with format=png or tiff; leave it out"
            )
        if self.encoding == "array" and "encoding" not in honoured:
            raise BadOption(
                "encoding applies only to masks, probabilities and confidence with format=json"
            )

    def require_arrays(self) -> None:
        """Refuse the options that choose a model or a file format, for callers that take arrays."""
        given = self.model_fields_set & {"model", "format", "encoding", "palette"}
        if given:
            raise BadOption(
                f"{min(given)} does not apply here, where the model is given and results are arrays"
            )

    @classmethod
    def read(cls, pairs: Iterable[tuple[str, Any]]) -> "Options":
        """Validate names and values as a user gave them. An empty value is no value."""
        given: dict[str, Any] = {}
        for name, value in pairs:
            if name in cls.model_fields and _is_absent(name, value):
                continue
            given[name] = _joined(name, given[name], value) if name in given else value
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            raise BadOption(explain(error, cls.model_fields, "option")) from None


USES = {
    name: next((use for use in field.metadata if isinstance(use, Scope)), Scope())
    for name, field in Options.model_fields.items()
}
DECIDING = tuple(name for name, use in USES.items() if use.decides)


def _is_default(value: object, default: object) -> bool:
    if default is None:
        return value is None or (isinstance(value, tuple) and not value)
    return value == default


def _is_absent(name: str, value: object) -> bool:
    # A detector that finds nothing gives a list of no boxes, which a query can spell in no other way.
    if name == "boxes":
        return value is None
    if name == "background" and str(value).strip().lower() == "transparent":
        return True
    return value is None or (isinstance(value, str | bytes) and not value)


def _joined(name: str, earlier: object, later: object) -> object:
    """The value of an option that is given twice."""
    use = USES.get(name, Scope())
    if use is _PROMPT:
        return rows_of(earlier) + rows_of(later)
    if use.is_list:
        before, now = items_of(earlier), items_of(later)
        # A list may be repeated whole, but the numbers of a roi, say, may also be equal.
        repeated = before == now and (len(now) > 1 or name in ("classes", "scales", "range"))
        return now if repeated else before + now
    if str(earlier) != str(later) and earlier != later:
        raise BadOption(
            f"{quoted(name)} is given as both {quoted(earlier)} and {quoted(later)}; give it once"
        )
    return later


def options_of(task: Task) -> frozenset[str]:
    return frozenset(name for name, use in USES.items() if task in use.tasks)
