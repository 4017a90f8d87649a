"""serve.yaml: what a user says of a model, which overrides what its exporter wrote."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from segserve.configs.config import Scores, listed_by_id, validated
from segserve.errors import BadOption, ModelError, quoted, suggest
from segserve.imaging.preprocess.transforms import Sides
from segserve.imaging.tiles import checked_stride
from segserve.option_values import BandNumbers, Range, parse_color
from segserve.runtime.providers import PROVIDERS
from segserve.settings import Precision

FILES = ("serve.yaml", "serve.yml")
VERSION_KEY = "version"
"""It chooses among a model's versions, and so is no part of any one of them."""
TEXT_KEYS = (VERSION_KEY, "labels", "graph_output", "description", "license")
"""YAML must not read their values as numbers, dates or truth values."""

Byte = Annotated[int, Field(ge=0, le=255)]
Margin = Annotated[int, Field(ge=-65_535, le=65_535)]


class Serve(BaseModel):
    """The keys of serve.yaml."""

    model_config = ConfigDict(frozen=True, extra="forbid", coerce_numbers_to_str=True)

    task: Literal["semantic", "instance", "panoptic"] | None = None
    preset: Literal["sam", "medsam", "sam2"] | None = None
    precision: Precision | None = None
    labels: tuple[str, ...] = ()
    colors: tuple[tuple[Byte, Byte, Byte], ...] = ()
    channel_order: Literal["rgb", "bgr"] | None = None
    graph_output: str | None = None
    scores: Scores | None = None
    output_margins: tuple[Margin, Margin, Margin, Margin] | None = None
    tile: Sides | None = None
    stride: Sides | None = None
    bands: BandNumbers | None = None
    range: Range | None = None
    resolution: float | None = Field(None, ge=1e-9, le=1e6)
    downsample_ratio: float | None = Field(None, gt=0, le=1)
    pad_to: tuple[Sides, ...] = Field((), max_length=16)
    jpeg_decode: Literal["exact", "reduced"] = "exact"
    provider_options: dict[str, dict[str, bool | int | str]] = {}
    description: str | None = None
    license: str | None = None

    @field_validator(
        "task", "preset", "precision", "channel_order", "scores", "jpeg_decode", mode="before"
    )
    @classmethod
    def _any_case(cls, value: object) -> object:
        return value.lower() if isinstance(value, str) else value

    @field_validator("labels", mode="before")
    @classmethod
    def _names(cls, value: object) -> object:
        if isinstance(value, str) and "," in value:
            return [name.strip() for name in value.split(",")]
        names = listed_by_id(value)
        if not isinstance(names, list | tuple):
            raise ValueError("give a list, such as [background, road]")
        return names

    @field_validator("colors", mode="before")
    @classmethod
    def _colors(cls, value: object) -> object:
        try:
            colors = [parse_color(color) for color in listed_by_id(value)]
        except (ValueError, TypeError):
            raise ValueError(
                'give a list with [r, g, b] or a CSS colour for each class, and put "#rrggbb" in quotes'
            ) from None
        return colors

    @field_validator("output_margins", mode="before")
    @classmethod
    def _four_sides(cls, value: object) -> object:
        sides = value if isinstance(value, list | tuple) else [value] * 4
        if len(sides) != 4:
            raise ValueError("give one number, or [left, top, right, bottom]")
        return None if value is None else sides

    @field_validator("provider_options")
    @classmethod
    def _known_providers(cls, value: dict[str, Any]) -> dict[str, Any]:
        names = {n.lower(): p.name for p in PROVIDERS.values() for n in (p.name, p.ort_name)}
        for name in value:
            if name.lower() not in names:
                raise ValueError(f"unknown provider {quoted(name)}; {suggest(name, PROVIDERS)}")
        return {names[name.lower()]: options for name, options in value.items()}

    @model_validator(mode="after")
    def _usable_tiles(self) -> "Serve":
        if self.stride and not self.tile:
            raise ValueError("stride needs a tile at least as large, or pixels would be skipped")
        if self.tile:
            try:
                checked_stride(self.tile, self.stride)
            except BadOption as error:
                raise ValueError(str(error)) from None
        return self

    def over(self, defaults: Mapping[str, Any]) -> "Serve":
        """With an exporter's values for the keys that are not set. A stride belongs to its tile."""
        left_out = {"stride"} if self.tile else set()
        usable = {key: value for key, value in defaults.items() if key not in left_out}
        return parse_serve(usable | self.model_dump(exclude_defaults=True)) if usable else self


def parse_serve(content: Any) -> Serve:
    if not isinstance(content, dict | None):
        raise ModelError('must hold keys and values, such as "labels: [background, road]"')
    given = {
        k: v for k, v in (content or {}).items() if v is not None or k not in Serve.model_fields
    }
    given.pop(VERSION_KEY, None)
    return validated(Serve, given)
