"""One model's scores on a data set, and the CSV of --per-image."""

import csv
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from segserve.cli.batch import Batch
from segserve.errors import SetupError
from segserve.system.on_disk import DiskMap

SEMANTIC_COLUMNS = ["image", "mask", "pixels", "miou", "accuracy", "dice"]
INSTANCE_COLUMNS = ["image", "objects", "ap", "ap50", "ap75"]


@dataclass(frozen=True)
class ImageScores:
    """A row of the CSV. A score is None where the image has nothing to score."""

    image: Path
    truth: list[Path | int]
    """What the image was scored against, which is the same for any model."""
    scores: list[float | None]
    """The main score comes first."""


@dataclass(frozen=True)
class Scores:
    """All that `eval` finds out about one model. It does not keep the model in memory."""

    report: dict[str, Any]
    table: str
    """The report as text."""
    key: str
    """The main score's name, in the report and among the columns."""
    columns: list[str]
    images: list[Path]
    rows: DiskMap[ImageScores]


def report_of(batch: Batch, images: int) -> dict[str, Any]:
    """The start of a report. There is none unless every image has been scored."""
    model = batch.model
    if batch.failed:
        raise SetupError(
            f"{len(batch.failed)} of {images} images failed, so there is no score for "
            f"{model.name}@{model.version}"
        )
    return {
        "model": model.name,
        "version": model.version,
        "fingerprint": model.fingerprint,
        "images": images,
    }


def check_csv_target(path: Path) -> None:
    """Only an earlier table of scores is replaced, so that a slip cannot cost a list or a mask."""
    if path.exists() and not (path.is_file() and _holds_only_scores(path)):
        raise SetupError(
            f"--per-image would overwrite {path}, which is not a table that eval wrote; name a "
            "new .csv file"
        )


def _holds_only_scores(path: Path) -> bool:
    with path.open(newline="", encoding="utf-8", errors="replace") as file:
        try:
            heading = next(csv.reader(file), None)
        except csv.Error:
            return False
    if heading is None:  # A script may have made an empty file to be filled.
        return True
    fixed = [c for c in heading if not c.removeprefix("baseline_").startswith("iou_")]
    own = list(dict.fromkeys(column.removeprefix("baseline_") for column in fixed))
    return own in (SEMANTIC_COLUMNS, INSTANCE_COLUMNS)


def write_csv(path: Path, scores: Scores, baseline: Scores | None) -> None:
    heading = scores.columns.copy()
    if baseline:
        first = baseline.columns.index(baseline.key)
        heading += [f"baseline_{column}" for column in baseline.columns[first:]]
    with path.open("w", newline="", encoding="utf-8", errors="surrogateescape") as file:
        table = csv.writer(file)
        table.writerow(heading)
        for image in scores.images:
            row = scores.rows[image]
            earlier = baseline.rows[image].scores if baseline else []
            table.writerow([*map(_text, [image, *row.truth]), *row.scores, *earlier])


def _text(value: Path | int) -> str:
    """A spreadsheet would run a name that starts like a formula."""
    return f"./{value}" if str(value).lstrip().startswith(("=", "+", "-", "@")) else str(value)
