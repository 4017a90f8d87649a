"""Score a model against true masks: mIoU, per-class IoU, accuracy and Dice."""

import json
import logging
from argparse import ArgumentParser, Namespace
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from segserve.cli.arguments import add_options, options_from
from segserve.cli.batch import Batch
from segserve.cli.dataset import masks, per_image
from segserve.cli.dataset.label_map import IGNORED, LabelMap
from segserve.cli.dataset.legend import Legend, Survey, make_legend
from segserve.cli.dataset.pairs import find_pairs
from segserve.errors import SetupError, UnsupportedImage, printable
from segserve.formats.writer import Writer
from segserve.imaging.arrays import Array
from segserve.imaging.postprocess import evaluation, prediction
from segserve.imaging.postprocess.prediction import Prediction, ResultSpec
from segserve.settings import Settings
from segserve.system.files import whole_file

log = logging.getLogger(__name__)
_SCORING_BYTES = 20  # A true mask and its comparison take this much for each pixel.
_OPTIONS = (
    *("bands", "range", "tile", "stride", "blend", "flip", "scales"),
    *("threshold", "min_area", "connectivity"),
)


def configure(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("images", type=Path, metavar="IMAGES", help="a folder of images, or the root of a list")
    add(
        "masks",
        type=Path,
        metavar="MASKS",
        help="a folder of masks with the same names, or a list of 'image mask' lines",
    )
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
    add("--per-image", type=Path, metavar="FILE.csv", help="also write each image's scores")
    add("--json", action="store_true", help="print JSON, not a table")
    add_options(parser, _OPTIONS)


def run(arguments: Namespace, settings: Settings) -> int:
    batch = Batch(arguments.model, options_from(arguments, _OPTIONS), settings)
    classes = batch.model.classes
    prediction.label_map(batch.spec)  # This refuses a multilabel model once, not for every file.
    entries = ",".join(arguments.label_map or ())
    flags = LabelMap.parse(entries, arguments.reduce_zero_label, arguments.ignore_index, classes)
    pairs = find_pairs(
        arguments.images, arguments.masks, arguments.mask_suffix, len(classes), flags.renumbers
    )
    with ExitStack() as stack:
        if arguments.per_image:
            _check_target(arguments.per_image, arguments.masks)
            sheet = stack.enter_context(whole_file(arguments.per_image))
            sheet.touch()  # A folder that cannot be written is reported before the long part.
        areas = _compare(batch, pairs, make_legend(_survey(pairs), flags, classes))
        if arguments.per_image:
            per_image.write_scores(sheet, ((i, m, areas[i]) for i, m in pairs.items()), classes)
    totals = sum(areas.values(), np.zeros((3, len(classes)), np.int64))
    report = {"model": batch.model.name, "images": len(pairs)} | evaluation.scores(totals, classes)
    print(json.dumps(report, indent=2) if arguments.json else _table(report))
    return 0


def _check_target(target: Path, listing: Path) -> None:
    """Only an earlier CSV file is replaced, so that a slip cannot cost a mask or a list."""
    is_list = target.exists() and listing.exists() and target.samefile(listing)
    if is_list or target.is_dir() or (target.exists() and target.suffix.lower() != ".csv"):
        raise SetupError(f"--per-image would overwrite {target}; name a new .csv file")


def _survey(pairs: dict[Path, Path]) -> Survey:
    """What each mask holds. A mask that cannot be scored is refused before the network runs."""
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


def _compare(batch: Batch, pairs: dict[Path, Path], legend: Legend) -> dict[Path, Array]:
    """The `evaluation.areas` of each image."""
    count = len(batch.model.classes)

    def scorer(image: Path, spec: ResultSpec) -> Writer[tuple[Path, Array, int]]:
        def compare(_: Prediction, found: Array) -> tuple[Path, Array, int]:
            truth = masks.read_truth(pairs[image], legend.classes, legend.by_color)
            given = found, truth, count, IGNORED
            return image, evaluation.areas(*given), evaluation.off_by_one(*given)

        masks.check_size(pairs[image], spec.size)
        return Writer((prediction.label_map(spec),), compare, scratch_bytes=_SCORING_BYTES)

    results = list(batch.each(list(pairs), scorer))
    if batch.failures:
        raise SetupError(f"{batch.failures} of {len(pairs)} images failed, so there is no score")
    share = sum(off for *_, off in results) / sum(areas[2].sum() for _, areas, _ in results)
    if share > 0.5:
        log.warning(
            "on %.0f%% of the pixels the model's class id is one off the mask's, so the masks may "
            "number the classes in another way; check --label-map and --reduce-zero-label",
            100 * share,
        )
    return {image: areas for image, areas, _ in results}


def _table(report: dict[str, Any]) -> str:
    lines = [
        f"{'id':>5} {'IoU':>7} {'Dice':>7} {'precision':>10} {'recall':>7} {'pixels':>12}  class"
    ]
    for c in report["classes"]:
        lines.append(
            f"{c['id']:>5} {c['iou']:>7.4f} {c['dice']:>7.4f} {c['precision']:>10.4f} "
            f"{c['recall']:>7.4f} {c['pixels']:>12}  {printable(c['name'])}"
        )
    summary = "images {images}  mIoU {miou:.4f}  accuracy {accuracy:.4f}  Dice {dice:.4f}"
    return "\n".join([*lines, summary.format(**report)])
