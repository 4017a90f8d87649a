"""One validated request, shared by HTTP, the command line, Python and every protocol."""

from collections.abc import Iterable
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from segserve.errors import BadOption, explain, quoted
from segserve.geometry import Size, parse_size

Output = Literal["mask", "probabilities", "confidence", "overlay", "cutout", "polygons"]
Format = Literal["png", "json", "npy"]
Scale = Annotated[float, Field(gt=0, le=2)]
_LISTS = ("classes", "scales")


def _items(value: object) -> list[str]:
    items = value if isinstance(value, list | tuple) else str(value).split(",")
    return [str(item).strip() for item in items]


class Options(BaseModel):
    """The options of one request, validated."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    model: str | None = Field(None, description="Model name; else the default or only model.")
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

    @field_validator("output", "format", "encoding", "size", "blend", "flip", mode="before")
    @classmethod
    def _any_case(cls, value: object) -> object:
        return value.strip().lower() if isinstance(value, str) else value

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
                before, now = _items(earlier), _items(value)
                value = now if before == now else before + now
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
