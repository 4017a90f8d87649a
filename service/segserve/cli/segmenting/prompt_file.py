"""What every kind of file of prompts comes to: some classes, and each image's prompts."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from segserve.errors import SegserveError, SetupError
from segserve.geometry import Size
from segserve.imaging.io.source import Source
from segserve.predictors.prompted.listed import Listed
from segserve.system.on_disk import DiskMap

Placer = Callable[[Source], tuple[Listed, ...]]
"""Gives the prompts that lie within a raster, in its pixels."""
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
    images: DiskMap[ImagePrompts | SegserveError | OSError] = field(default_factory=DiskMap)
    """Each input's prompts, or why they are unknown."""
    strays: tuple[Listed, ...] = ()
    """The prompts that lie on no image's data."""


def class_ids(given: Sequence[object]) -> list[int]:
    """The file's own ids for its classes, if a mask can hold them. Otherwise they count from 1."""
    if len(given) > _MOST_CLASSES:
        raise SetupError(f"it has {len(given)} classes; give at most {_MOST_CLASSES}")
    own = [each for each in given if isinstance(each, int) and 0 <= each <= _MOST_CLASSES]
    return own if len(set(own)) == len(given) else list(range(1, len(given) + 1))
