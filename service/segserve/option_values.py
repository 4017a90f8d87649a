"""Reading an option's value as users write it: lists, coordinates, ranges and colours."""

import re
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
from PIL import ImageColor
from pydantic import BeforeValidator, Field

from segserve.geometry import Window

Coordinates = tuple[tuple[float, ...], ...]
_MOST_PROMPTS = 256


def items_of(value: object) -> list[str]:
    items = value if isinstance(value, list | tuple) else str(value).split(",")
    return [str(item).strip() for item in items]


def rows_of(value: object) -> list[object]:
    if isinstance(value, list | tuple):
        return list(value)
    return [] if value == "" else [value]


def coordinates(*columns: str) -> BeforeValidator:
    """Reads x,y,x,y and the like, or nested lists."""
    form = ",".join(columns)

    def read(value: object) -> Coordinates:
        rows = rows_of(value)
        nested = [row for row in rows if isinstance(row, list | tuple)]
        try:
            numbers = [float(item) for row in rows for item in items_of(row)]
        except ValueError:
            raise ValueError(f"give numbers, as {form},{form},...") from None
        if len(numbers) % len(columns) or any(len(row) != len(columns) for row in nested):
            raise ValueError(f"give {len(columns)} numbers for each, as {form},{form},...")
        if len(numbers) > _MOST_PROMPTS * len(columns):
            raise ValueError(f"give at most {_MOST_PROMPTS}")
        starts = range(0, len(numbers), len(columns))
        return tuple(tuple(numbers[start : start + len(columns)]) for start in starts)

    return BeforeValidator(read)


def parse_picture(value: object) -> object:
    """Text is never taken for a path here, since it may have come over HTTP."""
    if not isinstance(value, bytes | Path | np.ndarray):
        raise ValueError("send the picture itself: as a file in the form, or as base64 in JSON")
    return value


def _range(value: object) -> tuple[float, float] | str:
    if [item.lower() for item in items_of(value)] == ["raw"]:
        return "raw"
    try:
        low, high = map(float, items_of(value))
    except ValueError:
        raise ValueError("give two numbers, such as 0,4095, or raw") from None
    if not -1e30 < low < high < 1e30 or high - low < 1e-30:
        raise ValueError("give the lower number first, such as 0,4095")
    return low, high


def parse_roi(value: object) -> Window:
    items = items_of(value)
    if len(items) != 4 or not all(re.fullmatch(r"[0-9]{1,9}(\.0*)?", item) for item in items):
        raise ValueError("give x,y,width,height as whole pixels from the top left corner")
    window = Window(*(int(float(item)) for item in items))
    if not window.size.pixels:
        raise ValueError("its width and height must be at least 1")
    return window


def _background(value: object) -> object:
    return "blur" if str(value).strip().lower() == "blur" else parse_color(value)


def parse_color(value: object) -> tuple[int, int, int]:
    """Read a CSS colour, or red, green and blue from 0 to 255."""
    text = str(value).strip().lower()
    if isinstance(value, list | tuple):
        text = f"rgb({','.join(item.removesuffix('.0') for item in items_of(value))})"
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
    tuple[Annotated[int, Field(ge=1, le=65_535)], ...],
    BeforeValidator(items_of),
    Field(min_length=1),
]
Range = Annotated[tuple[float, float] | Literal["raw"], BeforeValidator(_range)]
Background = Annotated[tuple[int, int, int] | Literal["blur"], BeforeValidator(_background)]
