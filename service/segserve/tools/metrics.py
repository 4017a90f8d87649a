"""Masks scored against true ones as PaddleSeg's val.py does, and a CSV of each image's scores."""

import csv
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from segserve.errors import SetupError
from segserve.imaging.arrays import Array, row_bands
from segserve.imaging.classes import Class

_BAND = 1 << 18


def areas(found: Array, truth: Array, count: int, ignored: int) -> Array:
    """For each class, the pixels that agree, that were found, and that are true."""
    totals = np.zeros((3, count), np.int64)
    step = max(1, _BAND // truth.shape[1])
    for top in range(0, len(truth), step):  # bincount widens each id to 8 bytes.
        counted = truth[top : top + step] != ignored
        ours, true = found[top : top + step][counted], truth[top : top + step][counted]
        totals += [
            np.bincount(ids, minlength=count)[:count] for ids in (ours[ours == true], ours, true)
        ]
    return totals


def confusion(found: Array, truth: Array, count: int, ignored: int) -> Counter[tuple[int, int]]:
    """The pixels of each true class that got each class."""
    pairs = Counter[tuple[int, int]]()
    for rows in row_bands(truth):
        counted = (truth[rows] != ignored) & (found[rows] < count)
        keys = truth[rows][counted].astype(np.int64) * count + found[rows][counted]
        for key, pixels in zip(*np.unique(keys, return_counts=True), strict=True):
            pairs[divmod(int(key), count)] += int(pixels)
    return pairs


def scores(totals: Array, classes: tuple[Class, ...]) -> dict[str, Any]:
    """A class that is neither true nor found anywhere scores 0, and counts in the means."""
    agreed, found, true = totals
    columns = {
        "iou": agreed / np.maximum(1, found + true - agreed),
        "dice": 2 * agreed / np.maximum(1, found + true),
        "precision": agreed / np.maximum(1, found),
        "recall": agreed / np.maximum(1, true),
        "pixels": true,
    }
    return {
        "miou": float(columns["iou"].mean()),
        "accuracy": float(agreed.sum() / true.sum()),
        "dice": float(columns["dice"].mean()),
        "classes": [
            {"id": c.id, "name": c.name}
            | {key: values[c.id].item() for key, values in columns.items()}
            for c in classes
        ],
    }


_COLUMNS = ["image", "mask", "pixels", "miou", "accuracy", "dice"]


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
    return [column for column in heading if not column.startswith("iou_")] == _COLUMNS


def write_csv(
    path: Path, rows: Iterable[tuple[Path, Path, Array]], classes: tuple[Class, ...]
) -> None:
    """Each row is an image, its mask and their `metrics.areas`."""
    with path.open("w", newline="", encoding="utf-8", errors="surrogateescape") as file:
        table = csv.writer(file)
        names = [f"iou_{c.name}" for c in classes]
        table.writerow([*_COLUMNS, *names])
        for image, mask, areas in rows:
            table.writerow(
                [_text(image), _text(mask), areas[2].sum(), *_image_scores(areas, classes)]
            )


def _image_scores(areas: Array, classes: tuple[Class, ...]) -> list[float | None]:
    if not areas.any():
        return [None] * (3 + len(classes))
    report = scores(areas, classes)
    present = areas.sum(axis=0)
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
