"""A data set's masks as class ids."""

from dataclasses import dataclass
from pathlib import Path

from tqdm import tqdm

from segserve.errors import SetupError, UnsupportedImage
from segserve.geometry import Size
from segserve.imaging.arrays import Array
from segserve.imaging.classes import Class
from segserve.tools.dataset import masks
from segserve.tools.dataset.label_map import LabelMap
from segserve.tools.dataset.legend import Legend, Survey, make_legend
from segserve.tools.dataset.pairs import find_pairs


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
            if size := masks.likely_size(image):
                masks.check_size(mask, size)
        except UnsupportedImage as error:
            raise SetupError(f"{image}: {error}") from None
    return survey
