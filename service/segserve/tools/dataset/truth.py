"""A data set's masks as class ids. What their values mean is settled once, before the network runs."""

import logging
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path

from tqdm import tqdm

from segserve.errors import SetupError, UnsupportedImage
from segserve.geometry import Size
from segserve.imaging.arrays import Array
from segserve.imaging.classes import Class
from segserve.tools.dataset import advice, cityscapes, masks
from segserve.tools.dataset.label_map import IGNORED, VOID, LabelMap
from segserve.tools.dataset.masks import BLANK, Shade, declared_nodata, is_jpeg, pack
from segserve.tools.dataset.pairs import find_pairs

log = logging.getLogger(__name__)
Survey = dict[Path, frozenset[Shade]]


@dataclass(frozen=True)
class Legend:
    """The class id for each number that the masks hold, or for each colour."""

    classes: dict[int, int]
    by_color: bool


def make_legend(survey: Survey, flags: LabelMap, classes: tuple[Class, ...]) -> Legend:
    """Refuses masks that can be read in more than one way, or in none."""
    owners = Counter(pack(c.color) for c in classes)
    own = {pack(c.color): c.id for c in classes if owners[pack(c.color)] == 1}
    by_color = _holds_colors(set(survey.values()), flags, own)
    if by_color:
        legend = Legend(_read_colors(survey, flags, own, len(classes)), by_color)
    else:
        legend = Legend(_read_numbers(survey, flags, len(classes)), by_color)
    jpeg = next(filter(is_jpeg, survey), None)
    if jpeg and not (flags.ranges or flags.colors):
        raise SetupError(
            f"JPEG changes the values of masks such as {jpeg}; get the masks as PNG. If they are "
            "black and white, add --label-map 0-127=0,128-255=1; to take their values as they are, "
            "--label-map 0=0"
        )
    _check_classes(set(legend.classes.values()), classes)
    return legend


def _holds_colors(
    masks: Collection[frozenset[Shade]], flags: LabelMap, own: dict[int, int]
) -> bool:
    shades = frozenset[Shade]().union(*masks)
    if flags.colors or any(shade.number is None for shade in shades):
        return True
    if flags.renumbers or any(shade.color is None for shade in shades):
        return False
    if _palettes_differ(masks):
        return True
    colors = {shade.color for shade in shades}
    # The default colours are Pascal VOC's moved by one, so VOC's own palette must not pass for them.
    pascal_voc = all(shade.color == advice.pascal_voc_color(shade.number or 0) for shade in shades)
    return len(colors) == len(shades) > 1 and colors <= own.keys() and not pascal_voc


def _palettes_differ(masks: Collection[frozenset[Shade]]) -> bool:
    """A PNG optimiser numbers each file's colours anew, so that only the colours keep a meaning."""
    if any(len({shade.color for shade in mask}) < len(mask) for mask in masks):
        return False
    shades = {shade for mask in masks for shade in mask if shade.number != VOID}
    colors, numbers = {shade.color for shade in shades}, {shade.number for shade in shades}
    return max(len(colors), len(numbers)) < len(shades)


def _read_colors(
    survey: Survey, flags: LabelMap, own: dict[int, int], count: int
) -> dict[int, int]:
    if flags.renumbers:
        raise SetupError(
            "the masks hold colours, not numbers; "
            "leave out --reduce-zero-label and any --label-map of numbers"
        )
    for path, shades in survey.items():
        if any(shade.color is None for shade in shades):
            raise SetupError(f"the mask {path} has no colours; save all the masks in the same way")
    masks = {path: {shade.color or 0 for shade in shades} for path, shades in survey.items()}
    colors = set[int]().union(*masks.values())
    # A map that gives classes shows that the colours are not the model's, even where some match.
    known = flags.colors if set(flags.colors.values()) - {IGNORED} else own | flags.colors
    strays = colors - known.keys()
    if strays:
        path = next(path for path, held in masks.items() if held & strays)
        raise SetupError(advice.for_colors(path, colors, strays, bool(flags.colors), count))
    return {c: IGNORED if known[c] == flags.ignore_index else known[c] for c in colors}


def _read_numbers(survey: Survey, flags: LabelMap, count: int) -> dict[int, int]:
    masks = {path: {shade.number or 0 for shade in shades} for path, shades in survey.items()}
    blanks = _nodata_among(masks, flags, count)
    masks = {path: held - blanks for path, held in masks.items()}
    numbers = set[int]().union(*masks.values())
    if not flags.renumbers:
        flags = _for_cityscapes(masks, flags, count)
    doubt = advice.for_white(masks, flags, count)
    if doubt and flags.named(VOID) is None:
        raise SetupError(doubt)
    ids = {number: flags.class_of(number, count) for number in numbers}
    strays = {number for number in numbers if ids[number] is None}
    if strays:
        raise SetupError(advice.for_numbers(masks, strays, flags, count))
    if (
        count > VOID
        and ids.get(VOID) == IGNORED
        and flags.ignore_index is None
        and flags.named(VOID) is None
    ):
        raise SetupError(
            "the masks hold 255, which is one of the model's classes, and also usual for unlabelled "
            "pixels. If it is the class, add --ignore-index=-1; otherwise add --ignore-index 255"
        )
    found = {number: target for number, target in ids.items() if target is not None}
    return found | dict.fromkeys(blanks, IGNORED)


def _nodata_among(masks: dict[Path, set[int]], flags: LabelMap, count: int) -> set[int]:
    """The values that rasters declare as no label, unless the flags speak of them."""
    found = {BLANK} & set[int]().union(*masks.values())
    for path, held in masks.items():
        nodata = declared_nodata(path)
        if nodata is None or nodata not in held or flags.named(nodata) is not None:
            continue
        if flags.class_of(nodata, count) is None:
            found.add(nodata)
        elif flags.class_of(nodata, count) != IGNORED:
            raise SetupError(
                f"the mask {path} declares {nodata} as nodata, which is also a class. If it is the "
                f"class, add --label-map {nodata}={flags.class_of(nodata, count)}; if it marks "
                f"unlabelled pixels, add --label-map {nodata}=ignore"
            )
    return found


def _for_cityscapes(masks: Collection[Path], flags: LabelMap, count: int) -> LabelMap:
    """Its downloads hold label ids, whereas most models predict its training ids."""
    if cityscapes.predicts_label_ids(count):
        if any(map(cityscapes.holds_training_ids, masks)):
            raise SetupError(
                f"the masks hold Cityscapes' 19 training ids, and the model has {count} classes; "
                "score it on the labelIds files"
            )
        return flags
    if not any(map(cityscapes.holds_label_ids, masks)):
        return flags
    if not all(map(cityscapes.holds_label_ids, masks)):
        raise SetupError("only some of the masks are Cityscapes' labelIds files; list one kind")
    if count != len(cityscapes.TRAINED):
        raise SetupError(
            f"the masks hold Cityscapes' label ids, and the model has {count} classes, not its 19; "
            "give each label id a class with --label-map 0-33=ignore,LABEL=CLASS,LABEL=CLASS"
        )
    log.info("Cityscapes' label ids are read as its 19 training ids")
    trained = [(range(label, label + 1), i) for i, label in enumerate(cityscapes.TRAINED)]
    return replace(flags, ranges=(*trained, (cityscapes.LABEL_IDS, IGNORED)))


def _check_classes(ids: set[int], classes: tuple[Class, ...]) -> None:
    if ids == {IGNORED}:
        raise SetupError(
            "every pixel of the masks is ignored, so there is no score; check that they are not a "
            "test split's blanks, or give their values a class with --label-map VALUE=CLASS"
        )
    absent = [c.id for c in classes if c.id not in ids]
    if absent:
        log.info(
            "no mask holds the classes [%s], which count as 0 in the means", advice.spans(absent)
        )


@dataclass(frozen=True)
class Truth:
    """Each image's mask. One that cannot be scored is refused before the network runs."""

    pairs: dict[Path, Path]
    flags: LabelMap
    legend: Legend

    @staticmethod
    def find(
        images: Path, found: Path, suffix: str | None, flags: LabelMap, classes: tuple[Class, ...]
    ) -> "Truth":
        pairs = find_pairs(images, found, suffix, len(classes), flags.renumbers)
        return Truth(pairs, flags, make_legend(_survey(pairs), flags, classes))

    def check_size(self, image: Path, size: Size) -> None:
        masks.check_size(self.pairs[image], size)

    def read(self, image: Path) -> Array:
        return masks.read_truth(self.pairs[image], self.legend.classes, self.legend.by_color)


def _survey(pairs: dict[Path, Path]) -> Survey:
    survey: Survey = {}
    kinds: dict[frozenset[masks.Shade], frozenset[masks.Shade]] = {}
    for image, mask in tqdm(pairs.items(), unit="mask", leave=False, disable=None):
        shades = masks.shades_in(mask)
        survey[mask] = kinds.setdefault(shades, shades)  # Masks that are alike share one set.
        try:
            size = masks.likely_size(image)
            if size:
                masks.check_size(mask, size)
        except UnsupportedImage as error:
            raise SetupError(f"{image}: {error}") from None
    return survey
