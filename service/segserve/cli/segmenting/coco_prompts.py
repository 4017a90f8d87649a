"""The boxes of a COCO file as prompts, and which photo each of its images is."""

import logging
import os
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from pydantic import PositiveInt

from segserve.cli.segmenting.inputs import Input
from segserve.cli.segmenting.prompt_file import (
    Entry,
    ImagePrompts,
    PromptFile,
    class_ids,
    validated,
)
from segserve.errors import SetupError, quoted
from segserve.geometry import Size
from segserve.predictors.prompted.listed import Listed
from segserve.tools.dataset.coco_file import Category, Id

log = logging.getLogger(__name__)


class _Image(Entry):
    id: Id
    file_name: str
    width: PositiveInt | None = None
    height: PositiveInt | None = None


class _Annotation(Entry):
    id: Id | None = None
    image_id: Id
    category_id: Id
    bbox: tuple[float, float, float, float]
    iscrowd: bool | None = None


class _Coco(Entry):
    images: list[_Image]
    categories: list[Category]
    annotations: list[_Annotation]


def read_boxes(content: object, path: Path, inputs: Iterable[Input]) -> PromptFile:
    coco = validated(_Coco, content)
    _check(coco)
    given = [category.id for category in coco.categories]
    ids = dict(zip(given, class_ids(given), strict=True))
    boxes = defaultdict[int | str, list[Listed]](list)
    for annotation in coco.annotations:
        if annotation.iscrowd:
            continue
        x, y, width, height = annotation.bbox
        own = boxes[annotation.image_id]
        corners = (x, y), (x + width, y + height)
        own.append(Listed(len(own), annotation.id, ids[annotation.category_id], corners, True))
    crowds = sum(bool(annotation.iscrowd) for annotation in coco.annotations)
    if crowds:
        log.warning("%s: boxes with iscrowd hold no single object; %d are left out", path, crowds)

    file = PromptFile({ids[category.id]: category.name for category in coco.categories}, {})
    for photo, entry in _matches(coco.images, path, inputs).items():
        if isinstance(entry, SetupError):
            file.images[photo] = entry
        else:
            size = Size(entry.width, entry.height) if entry.width and entry.height else None
            file.images[photo] = ImagePrompts(tuple(boxes[entry.id]), size, entry.id)
    return file


def _check(coco: _Coco) -> None:
    images = {image.id for image in coco.images}
    categories = {category.id for category in coco.categories}
    if len(images) < len(coco.images):
        raise SetupError("two images have the same id; give each its own")
    if len(categories) < len(coco.categories):
        raise SetupError("two categories have the same id; give each its own")
    if not coco.annotations:
        raise SetupError("it has no annotations; export the set with its boxes")
    for index, annotation in enumerate(coco.annotations):
        if annotation.image_id not in images:
            raise SetupError(
                f"no image has the image_id of annotations[{index}], {quoted(annotation.image_id)}; "
                "list that image, or remove the annotation"
            )
        if annotation.category_id not in categories:
            raise SetupError(
                f"no category has the category_id of annotations[{index}], "
                f"{quoted(annotation.category_id)}; list that category, or remove the annotation"
            )
    if all(max(annotation.bbox) <= 1 for annotation in coco.annotations):
        raise SetupError("every bbox has numbers from 0 to 1; give them in pixels")


def _parts(name: str | Path) -> tuple[str, ...]:
    """A path may have been written on Windows, and macOS stores accents as separate characters."""
    return PurePosixPath(unicodedata.normalize("NFC", str(name)).replace("\\", "/")).parts


def _matches(
    images: list[_Image], path: Path, inputs: Iterable[Input]
) -> dict[Path, _Image | SetupError]:
    """Each photo's entry. Where photos compete for one, the closest match has it, or none does."""
    by_name = defaultdict(list)
    for image in images:
        by_name[_parts(image.file_name)[-1:]].append(image)
    found: dict[Path, _Image | SetupError] = {}
    claims = defaultdict(list)
    for photo in inputs:
        namesakes = by_name[_parts(photo.image)[-1:]]
        ranks = [_closeness(image.file_name, photo, path.parent) for image in namesakes]
        best = max(ranks, default=0)
        found[photo.image] = SetupError(
            f"no file_name in {path} names it; list it there, even with no boxes, or leave it out"
        )
        if best and ranks.count(best) > 1:
            found[photo.image] = SetupError(
                f"several images in {path} could be this one; give each its own file_name, as a "
                "path within the input folder"
            )
        elif best:
            claims[namesakes[ranks.index(best)]].append((best, photo.image))
    for image, rivals in claims.items():
        closest = [photo for rank, photo in rivals if rank == max(rivals)[0]]
        doubt = SetupError(
            f"the file_name {quoted(image.file_name)} in {path} fits {len(closest)} photos; give "
            "it as a path within the input folder"
        )
        found |= dict.fromkeys(closest, image if len(closest) == 1 else doubt)
    return found


def _closeness(file_name: str, photo: Input, folder: Path) -> float:
    """0 if this is not the photo's name. Otherwise, the more of its path is given the higher."""
    listed, name = _parts(file_name), _parts(photo.name)
    if _parts(photo.image)[-len(listed) :] == listed:
        return len(listed) + (0.5 if listed == name else 0)
    if listed[-len(name) :] != name:
        return 0
    # The folder has been moved or renamed, unless the file_name still leads to another photo.
    places = (Path(start, *listed) for start in (folder, *photo.image.parents))
    other = next(filter(os.path.isfile, places), None)
    is_other = other and os.path.realpath(other) != os.path.realpath(photo.image)
    return 0 if is_other else 0.5
