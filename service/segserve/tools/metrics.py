"""Masks scored against true ones as PaddleSeg's val.py does."""

from collections import Counter
from statistics import fmean
from typing import Any

import numpy as np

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


def image_scores(areas: Array, classes: tuple[Class, ...]) -> list[float | None]:
    """One image's mIoU, accuracy and Dice, and then each class's IoU."""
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
