"""Score a model against true masks: mIoU, per-class IoU, accuracy and Dice; or COCO's mask AP."""

import json
from argparse import ArgumentParser, Namespace
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from segserve.cli.arguments import add_options, options_from
from segserve.cli.batch import Batch
from segserve.cli.mask_flags import add_mask_flags, truth_from
from segserve.errors import SetupError, printable
from segserve.formats import instances, tensors
from segserve.formats.writer import Writer
from segserve.geometry import Size
from segserve.imaging.arrays import Array
from segserve.options import DECIDING, USES
from segserve.predictors.instances.families import family_of
from segserve.predictors.instances.predictor import InstancePredictor
from segserve.results import semantic
from segserve.results.instances import Instances
from segserve.results.semantic import SemanticResult
from segserve.results.spec import SemanticSpec, Spec
from segserve.settings import Settings
from segserve.system.files import whole_file
from segserve.tools import metrics
from segserve.tools.dataset import advice
from segserve.tools.dataset.coco_set import CocoSet
from segserve.tools.dataset.label_map import IGNORED
from segserve.tools.dataset.truth import Truth
from segserve.tools.mask_ap import MaskAp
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
        return _score_instances(arguments, batch)
    return _score_semantic(arguments, batch)


def _score_semantic(arguments: Namespace, batch: Batch) -> int:
    classes = batch.model.classes
    assert isinstance(batch.spec, SemanticSpec)
    semantic.label_map(batch.spec)  # This refuses a multilabel model once, not for every file.
    with ExitStack() as stack:
        if arguments.per_image:
            metrics.check_csv_target(arguments.per_image)
            sheet = stack.enter_context(whole_file(arguments.per_image))
            sheet.touch()  # A folder that cannot be written is reported before the long part.
        truth = truth_from(arguments, arguments.images, arguments.masks, classes)
        areas = _compare(batch, truth)
        if arguments.per_image:
            metrics.write_csv(sheet, ((i, m, areas[i]) for i, m in truth.pairs.items()), classes)
    totals = sum(areas.values(), np.zeros((3, len(classes)), np.int64))
    report = {"model": batch.model.name, "images": len(areas)} | metrics.scores(totals, classes)
    print(json.dumps(report, indent=2) if arguments.json else _semantic_table(report))
    return 0


def _compare(batch: Batch, truth: Truth) -> dict[Path, Array]:
    """The `metrics.areas` of each image."""
    count = len(batch.model.classes)
    areas = {}
    pairs = Counter[tuple[int, int]]()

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
    if pairs and not (truth.flags.ranges or truth.flags.colors):
        doubt = advice.for_other_numbering(pairs, truth.legend.classes, truth.legend.by_color)
        if doubt:
            raise SetupError(doubt)
    return areas


def _semantic_table(report: dict[str, Any]) -> str:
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


_LEAST_SCORE = 0.001


def _score_instances(arguments: Namespace, batch: Batch) -> int:
    predictor = batch.model.predictor
    if not isinstance(predictor, InstancePredictor):
        raise SetupError("a prompted model cannot be scored, since a data set holds no prompts")
    if not arguments.masks.is_file() or arguments.masks.suffix.lower() != ".json":
        raise SetupError(
            "an instance model is scored against COCO's JSON: eval IMAGES annotations.json"
        )
    for flag in ("per_image", "label_map", "mask_suffix", "reduce_zero_label", "ignore_index"):
        value = getattr(arguments, flag)
        if value is not None and value is not False:
            raise SetupError(
                f"--{flag.replace('_', '-')} applies only to semantic models; leave it out"
            )
    if batch.options.min_score is None:
        batch.use(batch.options.model_copy(update={"min_score": _LEAST_SCORE}))
    manifest = batch.model.manifest
    family = family_of(manifest.config)
    reserves_class_0 = bool(family and family.reserves_class_0)
    # Its class 0 is never an instance's.
    classes = predictor.classes[1:] if reserves_class_0 else predictor.classes
    by_id = reserves_class_0 and not manifest.labels
    truth = CocoSet.read(arguments.masks, arguments.images, classes, by_id)
    mask_ap = MaskAp(truth)
    tiled = isinstance(batch.options.tile or predictor.tile, Size)

    def listing(image: Path, spec: Spec) -> Writer[tuple[Path, list[dict[str, Any]]]]:
        def write(result: Instances, work: Work) -> tuple[Path, list[dict[str, Any]]]:
            work.count_once("mask AP", mask_ap.memory)  # This replaces the last image's figure.
            document = b"".join(instances.document(result, work))
            work.reserve(3 * len(document))  # It is parsed, and pycocotools copies each mask.
            return image, tensors.loads(document)["instances"]

        truth.check_size(image, spec.size)
        return Writer((), write)

    for image, found in batch.each(list(truth.images), listing):
        mask_ap.add(image, found, tiled)
    if batch.failed:
        raise SetupError(
            f"{len(batch.failed)} of {len(truth.images)} images failed, so there is no score"
        )
    report = {"model": batch.model.name, "images": len(truth.images)} | mask_ap.scores(classes)
    print(json.dumps(report, indent=2) if arguments.json else _instance_table(report))
    return 0


def _instance_table(report: dict[str, Any]) -> str:
    def cells(row: dict[str, Any]) -> str:
        return " ".join(
            "      -" if row[key] is None else f"{row[key]:>7.4f}" for key in ("ap", "ap50", "ap75")
        )

    rows = (f"{row['id']:>5} {cells(row)}  {printable(row['name'])}" for row in report["classes"])
    heading = f"{'id':>5} {'AP':>7} {'AP50':>7} {'AP75':>7}  class"
    return "\n".join([heading, *rows, f"  all {cells(report)}  {report['images']} images"])
