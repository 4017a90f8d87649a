"""Masks scored against true ones, as PaddleSeg's val.py does."""

from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from segserve.errors import DamagedImage, UnsupportedImage
from segserve.geometry import Size
from segserve.imaging.arrays import Array
from segserve.imaging.classes import Class

_BAND = 1 << 18


def read_truth(path: Path, size: Size) -> Array:
    """Class ids from a palette or grey file."""
    try:
        with Image.open(path) as image:
            if image.size != size:
                raise UnsupportedImage(f"it is {size} upright, and its mask {Size(*image.size)}")
            ids = np.array(image)
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise DamagedImage(f"its mask {path} cannot be read ({error})") from None
    if ids.ndim == 3:
        if ids.shape[2] > 2 and (ids[..., 1:3] != ids[..., :1]).any():
            raise UnsupportedImage(
                f"its mask {path} holds colours; save class ids, as palette or grey"
            )
        ids = ids[..., 0]
    if ids.dtype.kind == "f":
        raise UnsupportedImage(f"its mask {path} holds floats; save class ids, as palette or grey")
    return ids.astype(np.uint8) if ids.dtype == bool else ids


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
