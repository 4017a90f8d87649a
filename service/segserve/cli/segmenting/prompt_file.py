"""What every kind of file of prompts comes to: some classes, and each image's prompts."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from segserve.errors import SegserveError, SetupError, quoted
from segserve.geometry import Size
from segserve.predictors.prompted.listed import Listed

_MOST_CLASSES = 65_533  # A mask of 16 bits also needs ids for the background and for nodata.


@dataclass(frozen=True)
class ImagePrompts:
    """One image's prompts, with its size and its id where the file gives them."""

    prompts: tuple[Listed, ...]
    size: Size | None = None
    id: int | str | None = None


@dataclass(frozen=True)
class PromptFile:
    """A file of prompts, shared out among the input images."""

    names: dict[int, str]
    """Each class's name, by its id."""
    images: dict[Path, ImagePrompts | SegserveError | OSError]
    """Each input's prompts, or why they are unknown."""


class Entry(BaseModel):
    """A part of such a file. Numbers may be written as text, and other keys are not read."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)


E = TypeVar("E", bound=Entry)


def validated(kind: type[E], content: object) -> E:
    try:
        return kind.model_validate(content)
    except ValidationError as error:
        problem = error.errors()[0]
    steps = (f"[{step}]" if isinstance(step, int) else f".{step}" for step in problem["loc"])
    place = "".join(steps).removeprefix(".")
    if problem["type"] == "missing":
        raise SetupError(f"{place} is missing; add it")
    reason = problem["msg"].removeprefix("Value error, ")
    raise SetupError(f"{place} cannot be {quoted(problem['input'])} ({reason}); correct it")


def class_ids(given: Sequence[object]) -> list[int]:
    """The file's own ids for its classes, if a mask can hold them. Otherwise they count from 1."""
    if len(given) > _MOST_CLASSES:
        raise SetupError(f"it has {len(given)} classes; give at most {_MOST_CLASSES}")
    own = [each for each in given if isinstance(each, int) and 0 <= each <= _MOST_CLASSES]
    return own if len(set(own)) == len(given) else list(range(1, len(given) + 1))
