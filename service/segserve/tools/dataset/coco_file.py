"""A COCO file of instance annotations, read and checked.

pycocotools checks next to nothing: it drops an annotation that it cannot place, and draws a
malformed mask as another one.
"""

import json
from pathlib import Path
from typing import Annotated, Any

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    PositiveInt,
    TypeAdapter,
    ValidationError,
)

from segserve.errors import SetupError, quoted
from segserve.geometry import Size

_LEAST_RING = 6  # A polygon has the x and y of three points or more.
_WHOLE_NUMBER = TypeAdapter(int)


def _id(value: object) -> int | str:
    """Converters write the same id as 7, 7.0 or "7", and some tools give images ids of text."""
    if isinstance(value, bool) or not isinstance(value, int | float | str):
        raise ValueError("an id is a number or text")
    try:
        return _WHOLE_NUMBER.validate_python(value)
    except ValidationError:
        return str(value)


Id = Annotated[int | str, BeforeValidator(_id)]


class _Entry(BaseModel):
    """Numbers may be written as text. Keys that no score depends on, such as area, are not read."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)


class Image(_Entry):
    """An entry of `images`."""

    id: Id
    file_name: str
    width: PositiveInt
    height: PositiveInt

    @property
    def size(self) -> Size:
        return Size(self.width, self.height)


class Category(_Entry):
    """An entry of `categories`."""

    id: Id
    name: str


class RunLengths(_Entry):
    """A mask as run lengths, down each column in turn."""

    size: tuple[int, int]
    counts: list[int] | str


class Annotation(_Entry):
    """An entry of `annotations`: one object, or a crowd of them."""

    id: Any = None
    image_id: Id
    category_id: Id
    iscrowd: bool | None = None
    segmentation: list[list[float]] | RunLengths | None = None

    def mask(self) -> Any:
        """As pycocotools takes it, which would read a first ring of two points as a box."""
        if isinstance(self.segmentation, RunLengths):
            return {"size": list(self.segmentation.size), "counts": self.segmentation.counts}
        return [ring for ring in self.segmentation or () if len(ring) >= _LEAST_RING]


class CocoFile(_Entry):
    """The parts of a data set that mask AP depends on."""

    images: list[Image]
    categories: list[Category]
    annotations: list[Annotation]


def read_coco(path: Path) -> CocoFile:
    try:
        content = CocoFile.model_validate(json.loads(path.read_bytes()))
    except ValidationError as error:
        raise SetupError(f"{path}: {_first_problem(error)}") from None
    except UnicodeDecodeError:
        raise SetupError(f"{path} is not UTF-8 text; save it in that encoding") from None
    except (ValueError, RecursionError) as error:
        raise SetupError(f"{path} is not JSON ({error}); export the set again") from None
    try:
        _check(content)
    except ValueError as error:
        raise SetupError(f"{path}: {error}") from None
    return content


def _first_problem(error: ValidationError) -> str:
    problem = error.errors()[0]
    if len(problem["loc"]) < 2:
        return "it is not a COCO data set, which has lists of images, annotations and categories"
    part, index, *keys = problem["loc"]
    entry = f"{part}[{index}]"
    if not keys:
        return f"{entry} must hold keys and values; correct it"
    if keys[0] == "segmentation":
        return (
            f"the segmentation of {entry} is no mask; give a list of polygons, as in "
            "[[x, y, x, y, x, y]], or an RLE with size and counts"
        )
    if problem["type"] == "missing":
        return f"{entry} has no {keys[0]}; add it"
    reason = problem["msg"].removeprefix("Value error, ")
    return f"the {keys[0]} of {entry} cannot be {quoted(problem['input'])} ({reason}); correct it"


def _check(content: CocoFile) -> None:
    sizes = {image.id: image.size for image in content.images}
    categories = {category.id for category in content.categories}
    if len(sizes) < len(content.images):
        raise ValueError("two images have the same id; give each its own")
    if len(categories) < len(content.categories):
        raise ValueError("two categories have the same id; give each its own")
    if not content.annotations:
        raise ValueError("it has no annotations; export the set with its masks")
    if all(annotation.iscrowd for annotation in content.annotations):
        raise ValueError(
            "every annotation has iscrowd: 1, so none would be scored; set it to 0 for single objects"
        )
    latest: dict[tuple[str, Id], Annotation] = {}
    for index, annotation in enumerate(content.annotations):
        entry = f"annotations[{index}]"
        key = str(annotation.id), annotation.image_id
        if annotation.id is not None and latest.get(key) == annotation:
            raise ValueError(f"{entry} repeats an earlier one, with its id; list each object once")
        latest[key] = annotation
        if annotation.image_id not in sizes:
            raise ValueError(
                f"the image_id of {entry} is {quoted(annotation.image_id)}, which no image has; "
                "list that image, or remove the annotation"
            )
        if annotation.category_id not in categories:
            raise ValueError(
                f"the category_id of {entry} is {quoted(annotation.category_id)}, which no "
                "category has; list that category, or remove the annotation"
            )
        if not annotation.segmentation:
            raise ValueError(f"{entry} has no segmentation; export the set with its masks")
        fault = _mask_fault(annotation.segmentation, sizes[annotation.image_id])
        if fault:
            raise ValueError(f"the segmentation of {entry} {fault}; correct it, or remove it")
    polygons = [a.segmentation for a in content.annotations if isinstance(a.segmentation, list)]
    if polygons and all(value <= 1 for rings in polygons for ring in rings for value in ring):
        raise ValueError("every segmentation has coordinates from 0 to 1; give them in pixels")


def _mask_fault(mask: list[list[float]] | RunLengths, size: Size) -> str | None:
    if isinstance(mask, RunLengths):
        if mask.size != size.shape:
            return f"has the size {list(mask.size)}, but its image's height and width are {list(size.shape)}"
        counts = _unpacked(mask.counts) if isinstance(mask.counts, str) else mask.counts
        if sum(counts) != size.pixels or min(counts) < 0:
            return "has counts that do not add up to its size"
        return None
    if any(len(ring) % 2 for ring in mask):
        return "has a polygon with an odd count of numbers"
    if all(len(ring) < _LEAST_RING for ring in mask):
        return "has no polygon of three points or more"
    # Annotators overshoot an edge, but not by a whole image.
    longest = max(size)
    if any(not -longest <= value <= 2 * longest for ring in mask for value in ring):
        return f"has a point far outside its image of {size}"
    return None


def _unpacked(text: str) -> list[int]:
    """COCO's compressed counts, or none if the text is not such.

    Each character holds five bits, and a sixth that says whether more follow. A count from the
    fourth on is stored as its difference from the last but one.
    """
    counts: list[int] = []
    value, shift = 0, 0
    for character in text:
        bits = ord(character) - ord("0")
        if not 0 <= bits < 64 or shift > 32:
            return []
        value |= (bits & 0b11111) << shift
        shift += 5
        if bits & 0b100000:
            continue
        if bits & 0b10000:  # The last bit is the sign.
            value -= 1 << shift
        counts.append(value + counts[-2] if len(counts) > 2 else value)
        value, shift = 0, 0
    return [] if shift else counts
