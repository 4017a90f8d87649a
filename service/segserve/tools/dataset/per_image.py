"""A CSV file with the scores of each image."""

import csv
from collections.abc import Iterable
from pathlib import Path
from statistics import fmean

from segserve.imaging.arrays import Array
from segserve.imaging.classes import Class
from segserve.tools import metrics


def write_scores(
    path: Path, rows: Iterable[tuple[Path, Path, Array]], classes: tuple[Class, ...]
) -> None:
    """Each row is an image, its mask and their `metrics.areas`."""
    with path.open("w", newline="", encoding="utf-8", errors="surrogateescape") as file:
        table = csv.writer(file)
        names = [f"iou_{c.name}" for c in classes]
        table.writerow(["image", "mask", "pixels", "miou", "accuracy", "dice", *names])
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
