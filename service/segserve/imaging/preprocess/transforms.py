"""The transforms that deploy.yaml may name. Each plans geometry ops; none touches pixels."""

import inspect
import math
from abc import abstractmethod
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PositiveFloat, field_validator

from segserve.geometry import MAX_SIDE, Size, parse_size
from segserve.imaging.preprocess.geometry_ops import PILLOW_FILTERS, GeometryOp, Pad, Stretch


def _per_channel(value: object) -> object:
    values = value if isinstance(value, list | tuple) else [value]
    if not values:
        raise ValueError("give one value, or one for each channel")
    return values


Sides = Annotated[Size, BeforeValidator(parse_size)]
Side = Annotated[int, Field(gt=0, le=MAX_SIDE)]
PerChannel = Annotated[tuple[float, ...], BeforeValidator(_per_channel)]
OpenCvFilter = Literal["LINEAR", "NEAREST", "CUBIC", "AREA", "LANCZOS4", "RANDOM"]
PillowFilter = Literal[
    "PILLOW_NEAREST",
    "PILLOW_LANCZOS",
    "PILLOW_BILINEAR",
    "PILLOW_BICUBIC",
    "PILLOW_BOX",
    "PILLOW_HAMMING",
]
TRANSFORMS: dict[str, type["Transform"]] = {}


class Transform(BaseModel):
    """A subclass's name is its `type` in deploy.yaml, and its fields are its arguments."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    @classmethod
    def __pydantic_init_subclass__(cls, **kwargs: Any) -> None:
        if not inspect.isabstract(cls):
            TRANSFORMS[cls.__name__] = cls

    def plan(self, size: Size) -> list[GeometryOp]:
        return []

    @property
    def value_counts(self) -> set[int]:
        """The lengths of its arguments that have a value for each channel."""
        return {len(value) for name, value in self if name in ("mean", "std", "im_padding_value")}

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
    divisor: PositiveFloat | None = None
    """Takes the place of 255. Given this, a mean and std on any scale are taken as they stand."""

    @property
    def beyond_unit_scale(self) -> bool:
        """Whether no samples from 0 to 1 could have this mean and std."""
        return max(map(abs, self.mean)) > 1 or max(self.std) > 2

    @field_validator("std")
    @classmethod
    def _not_zero(cls, std: tuple[float, ...]) -> tuple[float, ...]:
        if min(map(abs, std)) < 1e-12:
            raise ValueError("pixels are divided by it, so it cannot be zero; use training's std")
        return std


class Standardize(Transform):
    """Gives each channel of the image a mean of 0 and a standard deviation of 1."""


class DecodeRaster(Transform):
    """What PaddleRS does to an image as it reads it."""

    equalize: bool = False
    """Whether samples of over 8 bits become bytes by equalising each band's histogram."""
    reverse_tiff_bands: bool = False
    """Whether a TIFF of three bands has its first and last swapped."""


class DivideByMax(Transform):
    """Scales the resized image so that its largest value is 255, as rembg does."""


class MinMaxScale(Transform):
    """Scales the resized image so that its values run from 0 to 255, as MedSAM does."""


class Resizing(Transform):
    """A resize. Each subclass is one framework's rule for the new size."""

    interp: Literal[OpenCvFilter, PillowFilter, "SPLINE"] = "LINEAR"
    on_bytes: bool | None = None
    """Whether the result is rounded to bytes, as it always is by Pillow's filters."""

    @property
    def takes_bytes(self) -> bool:
        return self.on_bytes or self.interp in PILLOW_FILTERS

    @abstractmethod
    def resized(self, size: Size) -> Size | None: ...

    def plan(self, size: Size) -> list[GeometryOp]:
        # One photo must always give one mask, so RANDOM is taken as LINEAR.
        interp = "LINEAR" if self.interp == "RANDOM" else self.interp
        after = self.resized(size)
        return [Stretch(size, after, interp, self.takes_bytes)] if after else []


def _rounded_up(size: Size, unit: int | None) -> Size:
    return Size(*(math.ceil(side / unit) * unit for side in size)) if unit else size


def _rounded_down(size: Size, unit: int) -> Size:
    return Size(*(max(1, side // unit) * unit for side in size))


class Resize(Resizing):
    """Resizes to `target_size`, or with `keep_ratio` to fit inside it either way up."""

    target_size: Sides | Literal[-1] = Size(512, 512)
    """-1 is PaddleX's way to say that nothing is resized."""
    keep_ratio: bool = False
    size_divisor: Side | None = None
    round_half_up: bool | None = None
    random_interp: bool = Field(False, exclude=True)

    def resized(self, size: Size) -> Size | None:
        target = self.target_size
        if target == -1:
            return None
        if self.keep_ratio:
            factor = min(max(target) / max(size), min(target) / min(size))
            half_up = Size(*(max(1, int(side * factor + 0.5)) for side in size))
            target = half_up if self.round_half_up else size.scaled(factor)
        return _rounded_up(target, self.size_divisor)


class ResizeToFit(Resizing):
    """Scales the image to fit inside `target_size`, as a letterbox does."""

    target_size: Sides

    def resized(self, size: Size) -> Size:
        return size.scaled(
            min(goal / side for goal, side in zip(self.target_size, size, strict=True))
        )


class ResizeShortestEdge(Resizing):
    """Scales the shorter side to `shortest_edge` and truncates the other, as torchvision does."""

    shortest_edge: Side
    longest_edge: Side | None = None
    size_divisor: Side | None = None
    multiple: Side | None = None
    """The sides are rounded down to this, whereas `size_divisor` rounds them up."""
    round_short: bool | None = None
    """Whether the shorter side is rounded where `longest_edge` limits it, as in transformers 5."""

    def resized(self, size: Size) -> Size:
        short, long = self.shortest_edge, int(self.shortest_edge * max(size) / min(size))
        if self.longest_edge and self.round_short:
            if max(size) / min(size) * short > self.longest_edge:
                exact = self.longest_edge * min(size) / max(size)
                short = max(1, round(exact))
                long = max(size) if short == min(size) else int(exact * max(size) / min(size))
        elif self.longest_edge and long > self.longest_edge:
            short, long = max(1, int(self.longest_edge * short / long)), self.longest_edge
        if self.multiple:
            short, long = _rounded_down(Size(short, long), self.multiple)
        upright = size.width <= size.height
        return _rounded_up(Size(short, long) if upright else Size(long, short), self.size_divisor)


class ResizeLeast(Resizing):
    """Scales one side to `target_size`'s, whichever changes the image less, as DPT does."""

    target_size: Sides
    multiple: Side = 1

    def resized(self, size: Size) -> Size:
        across, down = (goal / side for goal, side in zip(self.target_size, size, strict=True))
        factor = across if abs(1 - across) < abs(1 - down) else down
        return Size(
            *(max(1, round(factor * side / self.multiple)) * self.multiple for side in size)
        )


class ResizeAround(Resizing):
    """Scales the shorter side to `shortest_edge` unless that lies between the sides, as MODNet does."""

    shortest_edge: Side = 512
    multiple: Side = 32

    def resized(self, size: Size) -> Size:
        if not min(size) <= self.shortest_edge <= max(size):
            size = Size(*(int(side / min(size) * self.shortest_edge) for side in size))
        return _rounded_down(size, self.multiple)


class ResizeByLong(Resizing):
    """Scales the longer side to `long_size`."""

    long_size: Side

    def resized(self, size: Size) -> Size:
        return size.scaled(self.long_size / max(size))


class ResizeByShort(Resizing):
    """Scales the shorter side to `short_size`, unless the longer would pass `max_size`."""

    short_size: Side
    max_size: PositiveFloat = 1e10

    @field_validator("short_size", mode="before")
    @classmethod
    def _one_of_a_list(cls, value: object) -> object:
        # PaddleSeg picks one at random when it starts; the middle one is a repeatable pick.
        return value[len(value) // 2] if isinstance(value, list) and value else value

    def resized(self, size: Size) -> Size:
        short = self.short_size
        if short / min(size) * max(size) > self.max_size:
            short = int(self.max_size / max(size) * min(size))
        # On a thin strip, `short` can truncate to zero.
        return size.scaled(short / min(size) or self.max_size / max(size))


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
        return [Stretch(size, _rounded_down(size, self.mult_int))]


class Padding(Transform):
    """Pads the right and the bottom up to `target_size`."""

    target_size: Sides
    im_padding_value: PerChannel = (127.5,)
    label_padding_value: Any = Field(None, exclude=True)

    def plan(self, size: Size) -> list[GeometryOp]:
        return [Pad(size, self.target_size, self.im_padding_value)]


class PadTo(Transform):
    """Pads each side up to `min_size`, and then up to a multiple of `size_divisor`."""

    min_size: Sides | None = None
    size_divisor: Side | None = None
    align: Literal["start", "center", "end"] = "start"
    """Where the image lies. In the centre, an odd pixel of padding goes to the right or the bottom."""
    im_padding_value: PerChannel = (127.5,)

    def plan(self, size: Size) -> list[GeometryOp]:
        canvas = _rounded_up(Size(*map(max, size, self.min_size or size)), self.size_divisor)
        halves = ("start", "center", "end").index(self.align)
        left, top = ((whole - side) * halves // 2 for whole, side in zip(canvas, size, strict=True))
        return [Pad(size, canvas, self.im_padding_value, (left, top))]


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
            Stretch(square, self.target_size, "CUBIC", on_bytes=True),
        ]
