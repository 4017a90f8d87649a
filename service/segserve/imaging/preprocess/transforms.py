"""The transforms that deploy.yaml may name. Each plans geometry ops; none touches pixels."""

import math
from typing import Annotated, Any, Literal

import cv2
from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PositiveFloat,
    field_validator,
)

from segserve.geometry import MAX_SIDE, Size, parse_size
from segserve.imaging.preprocess.geometry_ops import GeometryOp, Pad, Stretch


def _per_channel(value: object) -> object:
    values = value if isinstance(value, list | tuple) else [value]
    if len(values) not in (1, 3):
        raise ValueError("give one value, or three")
    return values


Sides = Annotated[Size, BeforeValidator(parse_size)]
Side = Annotated[int, Field(gt=0, le=MAX_SIDE)]
PerChannel = Annotated[tuple[float, ...], BeforeValidator(_per_channel)]
TRANSFORMS: dict[str, type["Transform"]] = {}


class Transform(BaseModel):
    """A subclass's name is its `type` in deploy.yaml, and its fields are its arguments."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @classmethod
    def __pydantic_init_subclass__(cls, **kwargs: Any) -> None:
        TRANSFORMS[cls.__name__] = cls

    def plan(self, size: Size) -> list[GeometryOp]:
        return []

    def describe(self) -> dict[str, Any]:
        return {"type": type(self).__name__, **self.model_dump(mode="json", exclude_none=True)}


class LoadImages(Transform):
    """The first transform of every Matting export, which marks it as one."""

    to_rgb: bool = True


class AddMultiLabelAuxiliaryCategory(Transform):
    """Changes only training labels, but marks a multilabel model."""


class Normalize(Transform):
    """Computes (pixel / 255 - mean) / std."""

    mean: PerChannel = (0.5,)
    std: PerChannel = (0.5,)

    @field_validator("std")
    @classmethod
    def _not_zero(cls, std: tuple[float, ...]) -> tuple[float, ...]:
        if min(map(abs, std)) < 1e-12:
            raise ValueError("pixels are divided by it, so it cannot be zero; use training's std")
        return std


class Resize(Transform):
    """Resizes to `target_size`, or with `keep_ratio` to fit inside it."""

    target_size: Sides | Literal[-1] = Size(512, 512)
    """-1 is PaddleX's way to say that nothing is resized."""
    keep_ratio: bool = False
    size_divisor: Side | None = None
    interp: Literal["LINEAR", "NEAREST", "CUBIC", "AREA", "LANCZOS4", "RANDOM"] = "LINEAR"
    random_interp: bool = Field(False, exclude=True)

    def plan(self, size: Size) -> list[GeometryOp]:
        if (target := self.target_size) == -1:
            return []
        if self.keep_ratio:
            target = size.scaled(min(max(target) / max(size), min(target) / min(size)))
        if unit := self.size_divisor:
            target = Size(*(math.ceil(side / unit) * unit for side in target))
        # One photo must always give one mask, so RANDOM is taken as LINEAR.
        interp = "LINEAR" if self.interp == "RANDOM" else self.interp
        return [Stretch(size, target, getattr(cv2, f"INTER_{interp}"))]


class ResizeByLong(Transform):
    """Scales the longer side to `long_size`."""

    long_size: Side

    def plan(self, size: Size) -> list[GeometryOp]:
        return [Stretch(size, size.scaled(self.long_size / max(size)))]


class ResizeByShort(Transform):
    """Scales the shorter side to `short_size`, unless the longer would pass `max_size`."""

    short_size: Side
    max_size: PositiveFloat = 1e10

    @field_validator("short_size", mode="before")
    @classmethod
    def _one_of_a_list(cls, value: object) -> object:
        # PaddleSeg picks one at random when it starts; the middle one is a repeatable pick.
        return value[len(value) // 2] if isinstance(value, list) and value else value

    def plan(self, size: Size) -> list[GeometryOp]:
        short = self.short_size
        if short / min(size) * max(size) > self.max_size:
            short = int(self.max_size / max(size) * min(size))
        # On a thin strip, `short` can truncate to zero.
        return [Stretch(size, size.scaled(short / min(size) or self.max_size / max(size)))]


def _limited(size: Size, side: int, least: int | None, most: int | None) -> list[GeometryOp]:
    wanted = most if most and side > most else max(side, least or 0)
    return [Stretch(size, size.scaled(wanted / side))]


class LimitLong(Transform):
    """Scales the image only if its longer side is outside the bounds."""

    max_long: Side | None = None
    min_long: Side | None = None

    def plan(self, size: Size) -> list[GeometryOp]:
        return _limited(size, max(size), self.min_long, self.max_long)


class LimitShort(Transform):
    """Scales the image only if its shorter side is outside the bounds."""

    max_short: Side | None = None
    min_short: Side | None = None

    def plan(self, size: Size) -> list[GeometryOp]:
        return _limited(size, min(size), self.min_short, self.max_short)


class ResizeToIntMult(Transform):
    """Shrinks each side to a multiple of `mult_int`."""

    mult_int: Side = 32

    def plan(self, size: Size) -> list[GeometryOp]:
        unit = self.mult_int
        return [Stretch(size, Size(*(max(1, side // unit) * unit for side in size)))]


class Padding(Transform):
    """Pads the right and the bottom up to `target_size`."""

    target_size: Sides
    im_padding_value: PerChannel = (127.5,)
    label_padding_value: Any = Field(None, exclude=True)

    def plan(self, size: Size) -> list[GeometryOp]:
        return [Pad(size, self.target_size, self.im_padding_value)]


class PaddingByAspectRatio(Transform):
    """Pads the right or the bottom until width / height is `aspect_ratio`."""

    aspect_ratio: float = Field(1, ge=1 / MAX_SIDE, le=MAX_SIDE)
    im_padding_value: PerChannel = (127.5,)
    label_padding_value: Any = Field(None, exclude=True)

    def plan(self, size: Size) -> list[GeometryOp]:
        width, height = size
        if width / height > self.aspect_ratio:
            height = max(height, int(width / self.aspect_ratio))
        else:
            width = max(width, int(height * self.aspect_ratio))
        return [Pad(size, Size(width, height), self.im_padding_value)]


class ScalePadding(Transform):
    """Centres the image on a square, then resizes its bytes to `target_size`."""

    target_size: Sides = Size(512, 512)
    im_padding_value: PerChannel = (127.5,)
    label_padding_value: Any = Field(None, exclude=True)

    def plan(self, size: Size) -> list[GeometryOp]:
        square = Size(max(size), max(size))
        centre = ((square.width - size.width) // 2, (square.height - size.height) // 2)
        fill = tuple(float(int(value)) for value in self.im_padding_value)
        return [
            Pad(size, square, fill, centre, on_bytes=True),
            Stretch(square, self.target_size, cv2.INTER_CUBIC, on_bytes=True),
        ]
