"""A CSV file with the scores of each image."""

import csv
from collections.abc import Iterable
from pathlib import Path
from statistics import fmean

from segserve.errors import SetupError
from segserve.imaging.arrays import Array
from segserve.imaging.classes import Class
from segserve.tools import metrics

_COLUMNS = ["image", "mask", "pixels", "miou", "accuracy", "dice"]


def check_target(path: Path) -> None:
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
    return [column for column in heading if not column.startswith("iou_")] == _COLUMNS


def write_scores(
    path: Path, rows: Iterable[tuple[Path, Path, Array]], classes: tuple[Class, ...]
) -> None:
    """Each row is an image, its mask and their `metrics.areas`."""
    with path.open("w", newline="", encoding="utf-8", errors="surrogateescape") as file:
        table = csv.writer(file)
        names = [f"iou_{c.name}" for c in classes]
        table.writerow([*_COLUMNS, *names])
        for image, mask, areas in rows:
            table.writerow([_text(image), _text(mask), areas[2].sum(), *_scores(areas, classes)])


def _scores(areas: Array, classes: tuple[Class, ...]) -> list[float | None]:
    if not areas.any():
        return [None] * (3 + len(classes))
    report, present = metrics.scores(areas, classes), areas.sum(axis=0)
    # One image has few of the classes, so a 0 for each of the others would hide how well it did.
    shown = [c for c in report["classes"] if present[c["id"]]]
    return [
        fmean(c["iou"] for c in shown),
        report["accuracy"],
        fmean(c["dice"] for c in shown),
        *(c["iou"] if present[c["id"]] else None for c in report["classes"]),
    ]


def _text(path: Path) -> str:
    """A spreadsheet would run a name that starts like a formula."""
    return f"./{path}" if str(path).lstrip().startswith(("=", "+", "-", "@")) else str(path)
