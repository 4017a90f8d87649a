"""`segserve eval` for an instance model: COCO's mask AP."""

import json
from argparse import Namespace
from pathlib import Path
from typing import Any

from segserve.cli.batch import Batch
from segserve.errors import SetupError, printable
from segserve.formats import instances, tensors
from segserve.formats.writer import Writer
from segserve.results.instances import Instances
from segserve.results.spec import Spec
from segserve.tools.coco import CocoSet
from segserve.work import Work

_LEAST_SCORE = 0.001


def run(arguments: Namespace, batch: Batch) -> int:
    predictor = batch.model.predictor
    if predictor.task != "instance":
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
    is_mask_rcnn = manifest.config.postprocess.family == "mask_rcnn"
    # Its class 0 is never an instance's.
    classes = predictor.classes[1:] if is_mask_rcnn else predictor.classes
    by_id = is_mask_rcnn and not manifest.labels
    truth = CocoSet.read(arguments.masks, arguments.images, classes, by_id)

    def listing(image: Path, spec: Spec) -> Writer[tuple[Path, list[dict[str, Any]]]]:
        def write(result: Instances, work: Work) -> tuple[Path, list[dict[str, Any]]]:
            return image, tensors.loads(b"".join(instances.document(result, work)))["instances"]

        truth.check_size(image, spec.size)
        return Writer((), write, scratch_bytes=3)

    found = dict(batch.each(list(truth.images), listing))
    if batch.failed:
        raise SetupError(
            f"{len(batch.failed)} of {len(truth.images)} images failed, so there is no score"
        )
    report = {"model": batch.model.name, "images": len(found)} | truth.scores(found, classes)
    print(json.dumps(report, indent=2) if arguments.json else _table(report))
    return 0


def _table(report: dict[str, Any]) -> str:
    def cells(row: dict[str, Any]) -> str:
        return " ".join(
            "      -" if row[key] is None else f"{row[key]:>7.4f}" for key in ("ap", "ap50", "ap75")
        )

    rows = (f"{row['id']:>5} {cells(row)}  {printable(row['name'])}" for row in report["classes"])
    heading = f"{'id':>5} {'AP':>7} {'AP50':>7} {'AP75':>7}  class"
    return "\n".join([heading, *rows, f"  all {cells(report)}  {report['images']} images"])
