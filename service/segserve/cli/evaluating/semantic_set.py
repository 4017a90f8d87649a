"""A semantic model against true masks: mIoU, per-class IoU, accuracy and Dice."""

from argparse import Namespace
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

from segserve.cli.batch import Batch
from segserve.cli.evaluating.scores import SEMANTIC_COLUMNS, ImageScores, Scores, report_of
from segserve.cli.mask_flags import truth_from
from segserve.errors import SetupError, printable
from segserve.formats.writer import Writer
from segserve.imaging.arrays import Array
from segserve.results import semantic
from segserve.results.semantic import SemanticResult
from segserve.results.spec import SemanticSpec, Spec
from segserve.system.on_disk import DiskMap
from segserve.tools import metrics
from segserve.tools.dataset import advice
from segserve.tools.dataset.label_map import IGNORED
from segserve.work import Work

_SCORING_BYTES = 20  # A true mask and its comparison take this much for each pixel.
Compared = tuple[Path, Array, Counter[tuple[int, int]]]
"""An image, with its `metrics.areas` and its `metrics.confusion`."""


class SemanticSet:
    """A data set's masks, read for one model's classes. It does not keep the model in memory."""

    def __init__(self, arguments: Namespace, batch: Batch) -> None:
        assert isinstance(batch.spec, SemanticSpec)
        semantic.label_map(batch.spec)  # This refuses a multilabel model once, not for every file.
        self.classes = batch.model.classes
        self.has_names = bool(batch.model.manifest.labels)
        self.truth = truth_from(arguments, arguments.images, arguments.masks, self.classes)

    def score(self, batch: Batch) -> Scores:
        truth, classes = self.truth, self.classes
        images = list(truth.pairs)
        totals = np.zeros((3, len(classes)), np.int64)
        pairs = Counter[tuple[int, int]]()
        rows = DiskMap[ImageScores]()
        for image, areas, confusion in batch.each(images, self._comparer):
            totals += areas
            pairs.update(confusion)
            about: list[Path | int] = [truth.pairs[image], int(areas[2].sum())]
            rows[image] = ImageScores(image, about, metrics.image_scores(areas, classes))
        report = report_of(batch, len(images))
        if not totals.any():
            raise SetupError("every labelled pixel is nodata in its image, so there is no score")
        if pairs and not (truth.flags.ranges or truth.flags.colors):
            doubt = advice.for_other_numbering(pairs, truth.legend.classes, truth.legend.by_color)
            if doubt:
                raise SetupError(doubt)
        report |= metrics.scores(totals, classes)
        columns = [*SEMANTIC_COLUMNS, *(f"iou_{item.name}" for item in classes)]
        return Scores(report, _table(report), "miou", columns, images, rows)

    def _comparer(self, image: Path, spec: Spec) -> Writer[Compared]:
        assert isinstance(spec, SemanticSpec)
        layer = semantic.label_map(spec)

        def compare(result: SemanticResult, work: Work) -> Compared:
            true, found = self.truth.read(image), result.whole(layer)
            if spec.has_nodata:
                true[found == spec.nodata_id] = IGNORED
            given = found, true, len(self.classes), IGNORED
            return image, metrics.areas(*given), metrics.confusion(*given)

        self.truth.check_size(image, spec.size)
        return Writer((layer,), compare, scratch_bytes=_SCORING_BYTES)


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
