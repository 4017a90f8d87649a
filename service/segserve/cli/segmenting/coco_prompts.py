"""The boxes of a COCO file as prompts, and which photo each of its images is."""

import logging
import os
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath

from segserve.cli.segmenting.inputs import Input
from segserve.cli.segmenting.prompt_file import (
    ImagePrompts,
    PromptFile,
    class_ids,
)
from segserve.errors import SetupError, quoted
from segserve.geometry import Size
from segserve.predictors.prompted.listed import Listed
from segserve.system.on_disk import DiskMap
from segserve.tools.dataset.coco_file import Image, checked_boxes

log = logging.getLogger(__name__)


def read_boxes(content: object, path: Path, inputs: DiskMap[Input]) -> PromptFile:
    coco = checked_boxes(content)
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

    file = PromptFile({ids[category.id]: category.name for category in coco.categories})
    for photo, entry in _matches(coco.images, path, inputs):
        if isinstance(entry, SetupError):
            file.images[photo] = entry
        else:
            size = Size(entry.width, entry.height) if entry.width and entry.height else None
            file.images[photo] = ImagePrompts(tuple(boxes[entry.id]), size, entry.id)
    return file


def _parts(name: str | Path) -> tuple[str, ...]:
    """A path may have been written on Windows, and macOS stores accents as separate characters."""
    return PurePosixPath(unicodedata.normalize("NFC", str(name)).replace("\\", "/")).parts


def _matches(
    images: Sequence[Image], path: Path, inputs: DiskMap[Input]
) -> Iterator[tuple[Path, Image | SetupError]]:
    """Each photo's entry. Where photos compete for one, the closest match has it, or none does."""
    by_name = defaultdict(list)
    for image in images:
        by_name[_parts(image.file_name)[-1:]].append(image)

    def closest(photo: Input) -> tuple[float, list[Image]]:
        namesakes = by_name.get(_parts(photo.image)[-1:], [])
        ranks = {image: _closeness(image.file_name, photo, path.parent) for image in namesakes}
        best = max(ranks.values(), default=0)
        return best, [image for image in namesakes if best and ranks[image] == best]

    claims = defaultdict[Image, Counter[float]](Counter)
    for rank, entries in map(closest, inputs):
        if len(entries) == 1:
            claims[entries[0]][rank] += 1

    def entry_of(photo: Input) -> Image | SetupError:
        rank, entries = closest(photo)
        if len(entries) > 1:
            return SetupError(
                f"several images in {path} could be this one; give each its own file_name, as a "
                "path within the input folder"
            )
        if not entries or rank != max(claims[entries[0]], default=0):
            return SetupError(
                f"no file_name in {path} names it; list it there, even with no boxes, or leave it out"
            )
        rivals = claims[entries[0]][rank]
        if rivals > 1:
            return SetupError(
                f"the file_name {quoted(entries[0].file_name)} in {path} fits {rivals} photos; give "
                "it as a path within the input folder"
            )
        return entries[0]

    return ((photo.image, entry_of(photo)) for photo in inputs)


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
