"""One validated request, shared by HTTP, the command line, Python and every protocol."""

import re
from collections.abc import Iterable
from typing import Annotated, Any, Literal

from PIL import ImageColor
from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    field_validator,
)

from segserve.errors import BadOption, explain, quoted
from segserve.geometry import Size, Window, parse_size

Output = Literal["mask", "probabilities", "confidence", "overlay", "cutout", "polygons", "regions"]
Format = Literal["png", "json", "npy", "tiff", "jpeg", "webp"]
Scale = Annotated[float, Field(gt=0, le=2)]
_LISTS = ("classes", "scales", "bands", "range", "roi")
_ALIASES = {"jpg": "jpeg", "tif": "tiff", "pixel": "pixels"}


def _items(value: object) -> list[str]:
    items = value if isinstance(value, list | tuple) else str(value).split(",")
    return [str(item).strip() for item in items]


def _range(value: object) -> tuple[float, float] | str:
    if [item.lower() for item in _items(value)] == ["raw"]:
        return "raw"
    try:
        low, high = map(float, _items(value))
    except ValueError:
        raise ValueError("give two numbers, such as 0,4095, or raw") from None
    if not -1e30 < low < high < 1e30 or high - low < 1e-30:
        raise ValueError("give the lower number first, such as 0,4095")
    return low, high


def _roi(value: object) -> Window:
    items = _items(value)
    if len(items) != 4 or not all(re.fullmatch(r"[0-9]{1,9}(\.0*)?", item) for item in items):
        raise ValueError("give x,y,width,height as whole pixels from the top left corner")
    if not (window := Window(*(int(float(item)) for item in items))).size.pixels:
        raise ValueError("its width and height must be at least 1")
    return window


def _background(value: object) -> object:
    return "blur" if str(value).strip().lower() == "blur" else parse_color(value)


def parse_color(value: object) -> tuple[int, int, int]:
    """Read a CSS colour, or red, green and blue from 0 to 255."""
    text = str(value).strip().lower()
    if isinstance(value, list | tuple):
        text = f"rgb({','.join(item.removesuffix('.0') for item in _items(value))})"
    # A # starts a URL's fragment, so it may be left out. CSS also allows spaces for commas.
    text = re.sub(r"(?<=[\d%])\s+(?=\d)", ",", re.sub("^(?=[0-9a-f]+$)", "#", text[:100]))
    try:
        red, green, blue, *alpha = ImageColor.getrgb(text)
    except ValueError:
        raise ValueError("give a CSS colour, such as white or #00ff00, or blur") from None
    if alpha not in ([], [255]) or max(red, green, blue) > 255:
        raise ValueError("give an opaque colour, or leave it out for a transparent background")
    return red, green, blue


BandNumbers = Annotated[
    tuple[Annotated[int, Field(ge=1, le=65_535)], ...], BeforeValidator(_items), Field(min_length=1)
]
Range = Annotated[tuple[float, float] | Literal["raw"], BeforeValidator(_range)]


class Options(BaseModel):
    """The options of one request, validated."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    model: str | None = Field(
        None, description="Model name, or NAME@VERSION; else the default or only model."
    )
    output: Output = Field("mask", description="What to compute.")
    format: Format | None = Field(
        None, description="Else follows Accept; else png, or json where no PNG can hold the answer."
    )
    encoding: Literal["compact", "array"] = Field(
        "compact", description="For JSON: RLE and base64, or nested numbers."
    )
    classes: tuple[str, ...] | None = Field(
        None, min_length=1, description="Class names or ids, comma-separated. A number is an id."
    )
    palette: bool = Field(True, description="False gives a mask PNG of grey ids.")
    threshold: float | None = Field(
        None, ge=0, le=1, description="The probability that a class must reach."
    )
    size: Literal["source", "model"] = Field(
        "source", description="The image's size, or the network's input size less padding."
    )
    tile: Size | Literal["none"] | None = Field(
        None, description="Sliding windows of 512 or WxH pixels; none forbids them."
    )
    stride: Size | None = Field(None, description="Step between windows; else 3/4 of the tile.")
    blend: Literal["mean", "smooth"] | None = Field(
        None, description="How windows mix: mean (PaddleSeg's), or smooth (favours tile centres)."
    )
    flip: Literal["none", "horizontal", "vertical", "both"] = Field(
        "none", description="Average with mirrored copies."
    )
    scales: tuple[Scale, ...] = Field(
        (1.0,),
        min_length=1,
        max_length=5,
        description="Average over up to 5 factors, each up to 2.",
    )
    bands: BandNumbers | None = Field(
        None, description="Band numbers from 1, in the model's order; else RGB, grey, or all."
    )
    range: Range | None = Field(
        None,
        description="LOW,HIGH: the samples that become 0 and 255; or raw; else the type's range.",
    )
    page: int | None = Field(None, ge=1, description="For a TIFF of several pages: which, from 1.")
    pixel_size: float | None = Field(
        None, ge=1e-9, le=1e6, description="Metres a pixel, for a model with a resolution."
    )
    roi: Annotated[Window, BeforeValidator(_roi)] | None = Field(
        None, description="x,y,width,height: segment only this part of the image."
    )
    min_area: int | None = Field(
        None,
        ge=0,
        le=2**31 - 1,
        description="A region of fewer pixels takes the class of its largest neighbour.",
    )
    connectivity: Literal[4, 8] = Field(
        4, description="With 8, pixels that touch at a corner are one region."
    )
    simplify: float = Field(0, ge=0, le=10_000, description="Pixels that a polygon may stray.")
    crs: Literal["pixels", "pixel", "source", "wgs84"] | None = Field(
        None,
        description="Coordinates of polygons and regions; else source for a raster's polygons.",
    )
    background: (
        Annotated[tuple[int, int, int] | Literal["blur"], BeforeValidator(_background)] | None
    ) = Field(None, description="Behind a cut-out: a CSS colour, or blur.")
    opacity: float = Field(0.4, ge=0, le=1, description="The colour's share of an overlay.")

    @field_validator("output", "format", "encoding", "size", "blend", "flip", "crs", mode="before")
    @classmethod
    def _any_case(cls, value: object) -> object:
        if not isinstance(value, str):
            return value
        return _ALIASES.get(word := value.strip().lower(), word)

    @field_validator("connectivity", mode="before")
    @classmethod
    def _number(cls, value: object) -> object:
        return {"4": 4, "8": 8}.get(str(value).strip(), value)

    @field_validator("classes", "scales", mode="before")
    @classmethod
    def _commas(cls, value: object) -> object:
        return _items(value)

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

    def require_arrays(self) -> None:
        """Refuse the options that choose a model or a file format, for callers that take arrays."""
        for name in self.model_fields_set & {"model", "format", "encoding", "palette"}:
            raise BadOption(
                f"{name} does not apply here, where the model is given and results are arrays"
            )

    @classmethod
    def read(cls, pairs: Iterable[tuple[str, Any]]) -> "Options":
        """Validate names and values as a user gave them. An empty value is no value."""
        given: dict[str, Any] = {}
        for name, value in pairs:
            if name in cls.model_fields and (value is None or value == ""):
                continue
            earlier = given.get(name, value)
            if name in _LISTS:
                before, now = _items(earlier) if name in given else [], _items(value)
                # A list may be repeated whole, but the numbers of a roi, say, may also be equal.
                repeated = before == now and (len(now) > 1 or name not in ("bands", "roi"))
                value = now if repeated else before + now
            elif earlier != value and str(earlier) != str(value):
                raise BadOption(
                    f"{quoted(name)} is given as both {quoted(earlier)} and {quoted(value)}; "
                    "give it once"
                )
            given[name] = value
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            raise BadOption(explain(error, cls.model_fields, "option")) from None
