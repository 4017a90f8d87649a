"""A data set's masks as class ids, and the flags that say how to find and read them."""

from argparse import ArgumentParser, Namespace
from dataclasses import dataclass
from pathlib import Path

from tqdm import tqdm

from segserve.cli.dataset import masks
from segserve.cli.dataset.label_map import LabelMap
from segserve.cli.dataset.legend import Legend, Survey, make_legend
from segserve.cli.dataset.pairs import find_pairs
from segserve.errors import SetupError, UnsupportedImage
from segserve.geometry import Size
from segserve.imaging.arrays import Array
from segserve.imaging.classes import Class


def add_mask_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--mask-suffix", metavar="TEXT", help="what follows an image's name in its mask's")
    add(
        "--label-map",
        action="append",
        metavar="VALUE=CLASS,...",
        help="the class of each number, range or colour in the masks, as in 1-254=1,255=ignore",
    )
    add(
        "--reduce-zero-label",
        action="store_true",
        help="the masks count from 1, and 0 is ignored; for numbers that --label-map does not name",
    )
    add(
        "--ignore-index",
        type=int,
        metavar="ID",
        help="the value of unlabelled pixels (default: 255, unless --label-map names it)",
    )


@dataclass(frozen=True)
class Truth:
    """Each image's mask. One that cannot be scored is refused before the network runs."""

    pairs: dict[Path, Path]
    flags: LabelMap
    legend: Legend

    @staticmethod
    def find(
        images: Path, found: Path, arguments: Namespace, classes: tuple[Class, ...]
    ) -> "Truth":
        entries = ",".join(arguments.label_map or ())
        flags = LabelMap.parse(
            entries, arguments.reduce_zero_label, arguments.ignore_index, classes
        )
        pairs = find_pairs(images, found, arguments.mask_suffix, len(classes), flags.renumbers)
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
            if size := masks.likely_size(image):
                masks.check_size(mask, size)
        except UnsupportedImage as error:
            raise SetupError(f"{image}: {error}") from None
    return survey
