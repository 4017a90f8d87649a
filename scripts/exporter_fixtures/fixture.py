"""Where a fixture's files go. Each script takes the folder to fill as its one argument."""

import json
import os
import shutil
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from PIL import Image

os.environ.update(ORT_DISABLE_TELEMETRY="1", HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")

IMAGES = Path(__file__).parents[2] / "tests/golden/images"
# One lies and one stands, so that a size whose sides are swapped cannot pass.
PHOTOS = (IMAGES / "chelsea.png", IMAGES / "astronaut.png")
NAMES = ["sky", "road", "tree", "wall", "car"]
IMAGENET = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}


def rgb(photo: Path) -> Image.Image:
    return Image.open(photo).convert("RGB")


def emptied(kind: str, name: str) -> Path:
    folder = Path(sys.argv[1]) / kind / name
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    return folder


def model_folder(name: str) -> Path:
    return emptied("models", name)


def record(
    name: str,
    predict: Callable[[Path], np.ndarray],
    *,
    classes: Sequence[str] | None = None,
    add: Sequence[str] | None = None,
    alpha: bool = False,
) -> None:
    """Save the framework's result for each photo, its class names, and the flags for `add`."""
    folder = emptied("expected", name)
    for photo in PHOTOS:
        pixels = np.asarray(predict(photo)).astype(np.uint8)
        assert pixels.shape == rgb(photo).size[::-1], pixels.shape
        labels = pixels > 127 if alpha else pixels
        border = (labels[1:] != labels[:-1]).mean()
        # A mask with little border looks the same after any resize, and so would test nothing.
        assert border > (0.002 if alpha else 0.01), (
            f"{name}: only {border:.2%} of {photo.name} is border"
        )
        Image.fromarray(pixels).save(folder / photo.name, optimize=True)
        print(f"{name} {photo.stem}: {len(np.unique(labels))} classes, {border:.1%} border")
    case = {"classes": classes, "add": add, "alpha": alpha}
    (folder / "case.json").write_text(json.dumps({k: v for k, v in case.items() if v}) + "\n")
