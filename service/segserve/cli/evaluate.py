"""Score a model against true masks: mIoU, per-class IoU, accuracy and Dice."""

import json
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

import numpy as np

from segserve.cli.arguments import add_options, options_from
from segserve.cli.batch import Batch, images_in
from segserve.errors import SetupError, printable
from segserve.formats.writer import Writer
from segserve.imaging.arrays import Array
from segserve.imaging.postprocess import evaluation, prediction
from segserve.imaging.postprocess.prediction import Prediction, ResultSpec
from segserve.settings import Settings

_SCORING_BYTES = 20  # A true mask and its comparison take this much for each pixel.
_OPTIONS = ("threshold", "tile", "stride", "blend", "flip", "scales")


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("images", type=Path, metavar="IMAGES", help="a folder of images")
    parser.add_argument(
        "masks", type=Path, metavar="MASKS", help="a folder of masks with the same names"
    )
    parser.add_argument(
        "--ignore-index", type=int, default=255, metavar="ID", help="(default: 255)"
    )
    parser.add_argument("--json", action="store_true", help="print JSON, not a table")
    add_options(parser, _OPTIONS)


def run(arguments: Namespace, settings: Settings) -> int:
    masks, ignored = _pairs(arguments.images, arguments.masks), arguments.ignore_index
    batch = Batch(arguments.model, options_from(arguments, _OPTIONS), settings)
    model, count = batch.model, len(batch.model.classes)
    prediction.label_map(batch.spec)  # This refuses a multilabel model once, not for every file.
    seen: set[int] = set()

    def scorer(image: Path, spec: ResultSpec) -> Writer[Array]:
        def compare(_: Prediction, found: Array) -> Array:
            truth = evaluation.read_truth(masks[image], spec.size)
            seen.update(values := np.unique(truth).tolist())
            if strays := [v for v in values if v != ignored and not 0 <= v < count]:
                raise SetupError(
                    f"its mask holds the ids {strays[:8]}, but the model's run from 0 to "
                    f"{count - 1}; map them to the training ids, or name one with --ignore-index"
                )
            return evaluation.areas(found, truth, count, ignored)

        return Writer((prediction.label_map(spec),), compare, scratch_bytes=_SCORING_BYTES)

    totals = sum(batch.each(list(masks), scorer), np.zeros((3, count), np.int64))
    if seen == {0, 255}:
        raise SetupError(
            "the masks hold only 0 and 255, so they are pictures, not ids; save 255 as 1"
        )
    if batch.failures:
        raise SetupError(f"{batch.failures} of {len(masks)} images failed, so there is no score")
    if not totals.any():
        raise SetupError(f"every pixel of the masks is {ignored}, which is ignored")
    report = {"model": model.name, "images": len(masks)} | evaluation.scores(totals, model.classes)
    print(json.dumps(report, indent=2) if arguments.json else _table(report))
    return 0


def _pairs(images: Path, masks: Path) -> dict[Path, Path]:
    if images.is_file() and masks.is_file():
        return {images: masks}
    for folder in (images, masks):
        if not folder.is_dir():
            raise SetupError(f"{folder} is not a folder")
    if images.samefile(masks):
        raise SetupError("IMAGES and MASKS must be two folders")
    by_stem = {p.relative_to(masks).with_suffix(""): p for p in images_in(masks)}
    pairs = {}
    for image in images_in(images):
        stem = image.relative_to(images).with_suffix("")
        if stem not in by_stem:
            raise SetupError(f"{image} has no mask; it would be {masks / stem}.png")
        pairs[image] = by_stem[stem]
    return pairs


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
