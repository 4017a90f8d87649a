"""A COCO set with its images found and its categories matched to a model's classes."""

import os
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path, PureWindowsPath

from segserve.errors import SetupError, quoted
from segserve.geometry import Size
from segserve.imaging.classes import Class
from segserve.tools.dataset import masks
from segserve.tools.dataset.coco_file import CocoFile, Id, Masks, SizedImage, read_masks

_FIX = "give the classes the set's names, in the model's order, as labels in serve.yaml"


@dataclass(frozen=True)
class CocoSet:
    """A data set's annotations, with its images found and its categories matched to a model's classes."""

    content: Masks
    images: dict[Path, SizedImage]
    categories: dict[int, Id]
    """The category of each class that has one."""

    @staticmethod
    def read(path: Path, folder: Path, classes: Sequence[Class], by_id: bool) -> "CocoSet":
        """Whatever would spoil the score is refused here, before any image runs."""
        content = read_masks(path)
        match = match_by_id if by_id else match_by_name
        images = {folder / image.file_name.replace("\\", "/"): image for image in content.images}
        if len({os.path.abspath(image) for image in images}) < len(content.images):
            raise SetupError(f"{path} lists an image twice; give each one entry")
        truth = CocoSet(content, images, match(content, classes))
        for image in images:
            name = images[image].file_name
            if not image.is_file() and PureWindowsPath(name).root:
                raise SetupError(
                    f"{image} is missing, and its file_name in {path} is absolute; give each "
                    f"file_name as a path within {folder}"
                )
            if not image.is_file():
                raise SetupError(
                    f"{image} is missing; give the folder that the file names of {path} start from"
                )
            try:
                truth.check_size(image, masks.likely_size(image) or images[image].size)
            except SetupError as error:
                raise SetupError(f"{image}: {error}") from None
        return truth

    def check_size(self, image: Path, size: Size) -> None:
        stated = self.images[image].size
        if stated != size:
            raise SetupError(
                f"it is {size} when upright, and its width and height in the set are {stated}; "
                "annotate the upright image"
            )


def match_by_name(content: CocoFile, classes: Sequence[Class]) -> dict[int, Id]:
    """The category of each class that has one. Every category with annotations must have a class."""
    used = {annotation.category_id for annotation in content.annotations}
    matched: dict[int, Id] = {}
    # Roboflow adds an unused category, often under a class's name, so used ones choose first.
    for category in sorted(content.categories, key=lambda category: category.id not in used):
        ids = _classes_named(category.name, classes)
        name = quoted(category.name)
        if len(ids) == 1 and ids[0] not in matched:
            matched[ids[0]] = category.id
        elif category.id not in used:
            continue
        elif not ids:
            shown = ", ".join(quoted(item.name) for item in classes[:5])
            more = ", ..." if len(classes) > 5 else ""
            raise SetupError(
                f"the category {name} is none of the model's classes ({shown}{more}); {_FIX}, "
                "or remove that category's annotations"
            )
        elif len(ids) > 1:
            raise SetupError(
                f"the category {name} could be any of the classes {ids}; give each class a name "
                "of its own, as labels in serve.yaml"
            )
        else:
            raise SetupError(
                f"the categories {matched[ids[0]]} and {category.id} are both named like {name}; "
                "merge them in the set, or rename one"
            )
    return matched


def match_by_id(content: CocoFile, classes: Sequence[Class]) -> dict[int, Id]:
    """torchvision trains on a category's id as its label. `classes` lacks the background, 0."""
    used = {annotation.category_id for annotation in content.annotations}
    labels = {item.id for item in classes}
    cause = (
        f"the model has no names, so its labels, 1 to {len(classes)}, are taken for category ids"
    )
    strays = sorted(used - labels, key=str)
    if strays:
        raise SetupError(f"{cause}, but the set uses the id {quoted(strays[0])}; {_FIX}")
    ids = sorted(c.id for c in content.categories if isinstance(c.id, int) and c.id > 0)
    # Then training must have renumbered the categories, which moves any that follows a gap.
    if ids[-1] not in labels and not used <= {n for place, n in enumerate(ids, 1) if place == n}:
        raise SetupError(f"{cause}, but the set's ids have gaps, and run to {ids[-1]}; {_FIX}")
    return {number: number for number in ids if number in labels}


def _classes_named(name: str, classes: Sequence[Class]) -> list[int]:
    exact = [item.id for item in classes if item.name == name]
    return exact or [item.id for item in classes if plain_name(item.name) == plain_name(name)]


@cache
def plain_name(name: str) -> str:
    """Without case, spaces or the underscores that stand for them."""
    return re.sub(r"[\s_]", "", unicodedata.normalize("NFKC", name).casefold())
