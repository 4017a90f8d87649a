"""segserve eval."""

import json

import cv2
import numpy as np
import pytest
from PIL import Image
from sklearn import metrics

from parts.pictures import GREEN, RED, clouds, encode, flat, put
from parts.server import cli


def test_eval_agrees_with_scikit_learn(work):
    found, true = [], []
    for index, mode in enumerate("PLP"):
        image = clouds(60 + index, 40, index)
        truth = np.roll(image.argmax(axis=2), 2, axis=1).astype(np.uint8)
        truth[:5] = 255
        mask = Image.fromarray(truth)
        if mode == "P":
            mask.putpalette(clouds(256, 1).tobytes())
        put(work / f"images/set/{index}.bmp", encode(image, "BMP"))
        put(work / f"masks/set/{index}.png", encode(mask))
        found += image.argmax(axis=2)[5:].ravel().tolist()
        true += truth[5:].ravel().tolist()
    report = json.loads(cli("eval", "images", "masks", "--json", cwd=work).stdout)
    every = {"labels": range(4), "zero_division": 0}  # class 3 is nowhere, and counts as in val.py
    iou = metrics.jaccard_score(true, found, average=None, **every)
    assert [c["iou"] for c in report["classes"]] == pytest.approx(iou.tolist())
    assert report["miou"] == pytest.approx(iou.mean())
    assert report["accuracy"] == pytest.approx(metrics.accuracy_score(true, found))
    assert report["dice"] == pytest.approx(metrics.f1_score(true, found, average="macro", **every))
    assert f"mIoU {iou.mean():.4f}" in cli("eval", "images", "masks", cwd=work).stdout


@pytest.mark.parametrize(
    ("mask", "words"),
    [
        (np.eye(24, 32, dtype=np.uint8) * 255, "only 0 and 255"),
        (np.eye(24, 32, dtype=np.uint8) * 7, "ids [7]"),
        (flat(GREEN), "colours"),
        (np.zeros((5, 5), np.uint8), "5x5"),
        (None, "has no mask"),
    ],
)
def test_eval_gives_a_message_rather_than_a_wrong_score(work, mask, words):
    put(work / "images/a.png", encode(flat(RED)))
    put(
        work / ("masks/b.png" if mask is None else "masks/a.png"),
        encode(flat(RED) if mask is None else mask),
    )
    done = cli("eval", "images", "masks", cwd=work, ok=False)
    assert words in done.stderr and not done.stdout


@pytest.mark.slow
def test_eval_scores_the_mask_that_segment_would_write(work):
    """A 12-bit camera with its bands reversed, and one speck that the true mask lacks."""
    truth = np.repeat([[0] * 16 + [2] * 16], 24, axis=0).astype(np.uint8)
    samples = np.eye(3, dtype=np.uint16)[2 - truth] * 4000
    samples[5, 5] = 0, 4000, 0
    put(work / "images/a.png", cv2.imencode(".png", samples[..., ::-1])[1].tobytes())
    put(work / "masks/a.png", encode(truth))

    def accuracy(*flags):
        done = cli("eval", "images", "masks", "--json", "--range=0,4095", *flags, cwd=work)
        return json.loads(done.stdout)["accuracy"]

    assert accuracy("--label-map=0=0,2=2") == 0
    assert accuracy("--bands=3,2,1") == pytest.approx(1 - 1 / truth.size)
    assert accuracy("--bands=3,2,1", "--min-area=2", "--connectivity=8") == 1
