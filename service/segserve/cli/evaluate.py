"""Score a model against true masks: mIoU, per-class IoU, accuracy and Dice; or COCO's mask AP."""

import json
from argparse import ArgumentParser, Namespace
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from segserve.cli import evaluate_instances
from segserve.cli.arguments import add_options, options_from
from segserve.cli.batch import Batch
from segserve.cli.mask_flags import add_mask_flags, truth_from
from segserve.errors import SetupError, printable
from segserve.formats.writer import Writer
from segserve.imaging.arrays import Array
from segserve.options import DECIDING, USES
from segserve.results import semantic
from segserve.results.semantic import SemanticResult
from segserve.results.spec import SemanticSpec, Spec
from segserve.settings import Settings
from segserve.system.files import whole_file
from segserve.tools import metrics
from segserve.tools.dataset import advice, per_image
from segserve.tools.dataset.label_map import IGNORED
from segserve.tools.dataset.truth import Truth
from segserve.work import Work

_SCORING_BYTES = 20  # A true mask and its comparison take this much for each pixel.
# The truth has the whole image's size, and holds no prompts.
_OPTIONS = [
    name
    for name in (*DECIDING, "threshold")
    if name not in ("roi", "size") and USES[name].tasks != ("prompted",)
]


def configure(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("images", type=Path, metavar="IMAGES", help="a folder of images, or the root of a list")
    add(
        "masks",
        type=Path,
        metavar="MASKS",
        help="a folder of masks with the same names, a list of 'image mask' lines, or COCO's JSON",
    )
    add_mask_flags(parser)
    add("--per-image", type=Path, metavar="FILE.csv", help="also write each image's scores")
    add("--json", action="store_true", help="print JSON, not a table")
    add_options(parser, _OPTIONS)


def run(arguments: Namespace, settings: Settings) -> int:
    batch = Batch(arguments.model, options_from(arguments, _OPTIONS), settings)
    if batch.model.predictor.task != "semantic":
        return evaluate_instances.run(arguments, batch)
    classes = batch.model.classes
    assert isinstance(batch.spec, SemanticSpec)
    semantic.label_map(batch.spec)  # This refuses a multilabel model once, not for every file.
    with ExitStack() as stack:
        if arguments.per_image:
            per_image.check_target(arguments.per_image)
            sheet = stack.enter_context(whole_file(arguments.per_image))
            sheet.touch()  # A folder that cannot be written is reported before the long part.
        truth = truth_from(arguments, arguments.images, arguments.masks, classes)
        areas, pairs = _compare(batch, truth), truth.pairs
        if arguments.per_image:
            per_image.write_scores(sheet, ((i, m, areas[i]) for i, m in pairs.items()), classes)
    totals = sum(areas.values(), np.zeros((3, len(classes)), np.int64))
    report = {"model": batch.model.name, "images": len(pairs)} | metrics.scores(totals, classes)
    print(json.dumps(report, indent=2) if arguments.json else _table(report))
    return 0


def _compare(batch: Batch, truth: Truth) -> dict[Path, Array]:
    """The `metrics.areas` of each image."""
    count, areas, pairs = len(batch.model.classes), {}, Counter[tuple[int, int]]()

    def scorer(image: Path, spec: Spec) -> Writer[tuple[Path, Array, Counter[Any]]]:
        assert isinstance(spec, SemanticSpec)
        layer = semantic.label_map(spec)

        def compare(result: SemanticResult, work: Work) -> tuple[Path, Array, Counter[Any]]:
            true, found = truth.read(image), result.whole(layer)
            if spec.has_nodata:
                true[found == spec.nodata_id] = IGNORED
            given = found, true, count, IGNORED
            return image, metrics.areas(*given), metrics.confusion(*given)

        truth.check_size(image, spec.size)
        return Writer((layer,), compare, scratch_bytes=_SCORING_BYTES)

    for image, own, confusion in batch.each(list(truth.pairs), scorer):
        areas[image] = own
        pairs.update(confusion)
    if batch.failed:
        failed = f"{len(batch.failed)} of {len(truth.pairs)}"
        raise SetupError(f"{failed} images failed, so there is no score")
    if not any(each.any() for each in areas.values()):
        raise SetupError("every labelled pixel is nodata in its image, so there is no score")
    legend, stated = truth.legend, truth.flags.ranges or truth.flags.colors
    if (
        pairs
        and not stated
        and (doubt := advice.for_other_numbering(pairs, legend.classes, legend.by_color))
    ):
        raise SetupError(doubt)
    return areas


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
