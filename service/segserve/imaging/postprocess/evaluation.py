"""Masks scored against true ones, as PaddleSeg's val.py does."""

from typing import Any

import numpy as np

from segserve.imaging.arrays import Array
from segserve.imaging.classes import Class

_BAND = 1 << 18


def areas(found: Array, truth: Array, count: int, ignored: int) -> Array:
    """For each class, the pixels that agree, that were found, and that are true."""
    totals, step = np.zeros((3, count), np.int64), max(1, _BAND // truth.shape[1])
    for top in range(0, len(truth), step):  # bincount widens each id to 8 bytes.
        counted = truth[top : top + step] != ignored
        ours, true = found[top : top + step][counted], truth[top : top + step][counted]
        totals += [
            np.bincount(ids, minlength=count)[:count] for ids in (ours[ours == true], ours, true)
        ]
    return totals


def off_by_one(found: Array, truth: Array, count: int, ignored: int) -> int:
    """The pixels whose class id is next to the true one, as when masks count from another start."""
    beside = (found == truth + 1) | (found == truth - 1)
    return int(np.count_nonzero(beside & (truth != ignored) & (found < count)))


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
