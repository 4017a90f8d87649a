"""A COCO file, read and checked: its masks, for scoring, or its boxes, as prompts.

pycocotools checks next to nothing: it drops an annotation that it cannot place, and draws a
malformed mask as another one.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

from pydantic import (
    BeforeValidator,
    PositiveInt,
    TypeAdapter,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
)

from segserve.errors import SetupError, quoted
from segserve.geometry import Size
from segserve.tools.dataset.json_file import Entry, read_json, validated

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


class Image(Entry):
    """An entry of `images`."""

    id: Id
    file_name: str
    width: PositiveInt | None = None
    height: PositiveInt | None = None


class SizedImage(Image):
    """A mask has no meaning without its image's size."""

    width: PositiveInt
    height: PositiveInt

    @property
    def size(self) -> Size:
        return Size(self.width, self.height)


class Category(Entry):
    """An entry of `categories`."""

    id: Id
    name: str


class RunLengths(Entry):
    """A mask as run lengths, down each column in turn."""

    size: tuple[int, int]
    counts: list[int] | str


def _mask(value: object, validate: ValidatorFunctionWrapHandler) -> Any:
    try:
        return validate(value)
    except ValidationError:
        raise ValueError(
            "a mask is a list of polygons, as in [[x, y, x, y, x, y]], or an RLE with size and counts"
        ) from None


class Annotation(Entry):
    """An entry of `annotations`: one object, or a crowd of them."""

    id: Any = None
    image_id: Id
    category_id: Id
    iscrowd: bool | None = None


class BoxAnnotation(Annotation):
    """An annotation with its box. Its id goes into the results."""

    id: Id | None = None
    bbox: tuple[float, float, float, float]


class MaskAnnotation(Annotation):
    """An annotation with its mask."""

    segmentation: Annotated[list[list[float]] | RunLengths | None, WrapValidator(_mask)] = None

    def mask(self) -> Any:
        """As pycocotools takes it, which would read a first ring of two points as a box."""
        if isinstance(self.segmentation, RunLengths):
            return {"size": list(self.segmentation.size), "counts": self.segmentation.counts}
        return [ring for ring in self.segmentation or () if len(ring) >= _LEAST_RING]


class CocoFile(Entry):
    """What every COCO file has."""

    images: Sequence[Image]
    categories: Sequence[Category]
    annotations: Sequence[Annotation]


class Boxes(CocoFile):
    """The parts of a data set that prompts are made of."""

    annotations: list[BoxAnnotation]


class Masks(CocoFile):
    """The parts of a data set that mask AP depends on."""

    images: list[SizedImage]
    annotations: list[MaskAnnotation]


def checked_boxes(content: object) -> Boxes:
    coco = validated(Boxes, content)
    _check_ids(coco, "boxes")
    if all(max(annotation.bbox) <= 1 for annotation in coco.annotations):
        raise SetupError("every bbox has numbers from 0 to 1; give them in pixels")
    return coco


def read_masks(path: Path) -> Masks:
    content = read_json(path)
    if not isinstance(content, dict) or not content.keys() >= CocoFile.model_fields.keys():
        raise SetupError(
            f"{path}: it is not a COCO data set, which has lists of images, annotations and categories"
        )
    try:
        coco = validated(Masks, content)
        _check_ids(coco, "masks")
        _check_masks(coco)
    except SetupError as error:
        raise SetupError(f"{path}: {error}") from None
    return coco


def _check_ids(coco: CocoFile, needed: str) -> None:
    images = {image.id for image in coco.images}
    categories = {category.id for category in coco.categories}
    if len(images) < len(coco.images):
        raise SetupError("two images have the same id; give each its own")
    if len(categories) < len(coco.categories):
        raise SetupError("two categories have the same id; give each its own")
    if not coco.annotations:
        raise SetupError(f"it has no annotations; export the set with its {needed}")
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


def _check_masks(content: Masks) -> None:
    sizes = {image.id: image.size for image in content.images}
    if all(annotation.iscrowd for annotation in content.annotations):
        raise SetupError(
            "every annotation has iscrowd: 1, so none would be scored; set it to 0 for single objects"
        )
    latest: dict[tuple[str, Id], Annotation] = {}
    for index, annotation in enumerate(content.annotations):
        entry = f"annotations[{index}]"
        key = str(annotation.id), annotation.image_id
        if annotation.id is not None and latest.get(key) == annotation:
            raise SetupError(f"{entry} repeats an earlier one, with its id; list each object once")
        latest[key] = annotation
        if not annotation.segmentation:
            raise SetupError(f"{entry} has no segmentation; export the set with its masks")
        fault = _mask_fault(annotation.segmentation, sizes[annotation.image_id])
        if fault:
            raise SetupError(f"the segmentation of {entry} {fault}; correct it, or remove it")
    polygons = [a.segmentation for a in content.annotations if isinstance(a.segmentation, list)]
    if polygons and all(value <= 1 for rings in polygons for ring in rings for value in ring):
        raise SetupError("every segmentation has coordinates from 0 to 1; give them in pixels")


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
