"""An instance model against a COCO file: mask AP."""

from argparse import Namespace
from collections import Counter
from pathlib import Path
from typing import Any

from segserve.cli.batch import Batch
from segserve.cli.evaluating.scores import INSTANCE_COLUMNS, ImageScores, Scores, report_of
from segserve.errors import SetupError, printable
from segserve.formats import instances, tensors
from segserve.formats.writer import Writer
from segserve.geometry import Size
from segserve.predictors.instances.families import family_of
from segserve.predictors.instances.predictor import InstancePredictor
from segserve.results.instances import Instances
from segserve.results.spec import Spec
from segserve.system.on_disk import DiskMap
from segserve.tools.dataset.coco_set import CocoSet
from segserve.tools.mask_ap import MaskAp
from segserve.work import Work

_LEAST_SCORE = 0.001


class InstanceSet:
    """A COCO set, matched to one model's classes. It does not keep the model in memory."""

    def __init__(self, arguments: Namespace, batch: Batch) -> None:
        predictor = batch.model.predictor
        if not isinstance(predictor, InstancePredictor):
            raise SetupError("a prompted model cannot be scored, since a data set holds no prompts")
        if not arguments.masks.is_file() or arguments.masks.suffix.lower() != ".json":
            raise SetupError(
                "an instance model is scored against COCO's JSON: eval IMAGES annotations.json"
            )
        for flag in ("label_map", "mask_suffix", "reduce_zero_label", "ignore_index"):
            value = getattr(arguments, flag)
            if value is not None and value is not False:
                raise SetupError(
                    f"--{flag.replace('_', '-')} applies only to semantic models; leave it out"
                )
        manifest = batch.model.manifest
        family = family_of(manifest.config)
        reserves_class_0 = bool(family and family.reserves_class_0)
        # Its class 0 is never an instance's.
        self._classes = predictor.classes[1:] if reserves_class_0 else predictor.classes
        by_id = reserves_class_0 and not manifest.labels
        self._truth = CocoSet.read(arguments.masks, arguments.images, self._classes, by_id)
        self._is_tiled = isinstance(batch.options.tile or predictor.tile, Size)

    def score(self, batch: Batch) -> Scores:
        if batch.options.min_score is None:
            batch.use(batch.options.model_copy(update={"min_score": _LEAST_SCORE}))
        truth = self._truth
        mask_ap = MaskAp(truth)

        def listing(image: Path, spec: Spec) -> Writer[tuple[Path, list[dict[str, Any]]]]:
            def write(result: Instances, work: Work) -> tuple[Path, list[dict[str, Any]]]:
                work.count_once("mask AP", mask_ap.memory)  # This replaces the last image's figure.
                document = b"".join(instances.document(result, work))
                work.reserve(3 * len(document))  # It is parsed, and pycocotools copies each mask.
                return image, tensors.loads(document)["instances"]

            truth.check_size(image, spec.size)
            return Writer((), write)

        images = list(truth.images)
        objects = Counter(item.image_id for item in truth.content.annotations if not item.iscrowd)
        rows = DiskMap[ImageScores]()
        for image, found in batch.each(images, listing):
            own = mask_ap.add(image, found, self._is_tiled)
            rows[image] = ImageScores(image, [objects[truth.images[image].id]], list(own.values()))
        report = report_of(batch, len(images)) | mask_ap.scores(self._classes)
        return Scores(report, _table(report), "ap", INSTANCE_COLUMNS, images, rows)


def _table(report: dict[str, Any]) -> str:
    def cells(row: dict[str, Any]) -> str:
        return " ".join(
            "      -" if row[key] is None else f"{row[key]:>7.4f}" for key in ("ap", "ap50", "ap75")
        )

    rows = (f"{row['id']:>5} {cells(row)}  {printable(row['name'])}" for row in report["classes"])
    heading = f"{'id':>5} {'AP':>7} {'AP50':>7} {'AP75':>7}  class"
    return "\n".join([heading, *rows, f"  all {cells(report)}  {report['images']} images"])
