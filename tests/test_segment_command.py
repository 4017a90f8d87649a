"""segserve segment and segserve eval."""

import json

import numpy as np
import pytest
from PIL import Image
from sklearn import metrics

from parts.graphs import Net
from parts.pictures import BLUE, GREEN, RED, clouds, decode, encode, flat
from parts.server import cli


@pytest.fixture
def work(tmp_path):
    Net().mix(np.vstack([np.eye(3), -np.ones(3)]), [0, 0, 0, -9]).save(
        tmp_path / "model_store/road"
    )
    return tmp_path


def put(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)


def test_folder_keeps_its_tree_and_carries_on_past_a_bad_file(work):
    files = {"a.png": RED, "a.BMP": GREEN, "深/b c.png": BLUE, "no-ending": GREEN}
    for name, color in files.items():
        put(work / "in" / name, encode(flat(color)))
    put(work / "in/bad.jpg", b"junk")
    put(work / "in/notes.txt", b"not meant")
    done = cli("segment", "in", "-o", "in/out", cwd=work, ok=False)
    assert "bad.jpg" in done.stderr and "notes" not in done.stderr and "4 written" in done.stderr
    (work / "in/bad.jpg").unlink()
    cli("segment", "in", "-o", "in/out", cwd=work)
    out = work / "in/out"
    found = {str(p.relative_to(out)): decode(p.read_bytes())[0, 0] for p in out.rglob("*.png")}
    assert found == {"a.png.png": 0, "a.BMP.png": 1, "深/b c.png": 2, "no-ending.png": 1}


def test_linked_folders_are_followed_once(work):
    put(work / "elsewhere/a.png", encode(flat(RED)))
    (work / "in").mkdir()
    (work / "in/linked").symlink_to("../elsewhere")
    (work / "in/loop").symlink_to(".")
    cli("segment", "in", "-o", "out", cwd=work)
    assert list((work / "out").rglob("*.png")) == [work / "out/linked/a.png"]


def test_an_input_is_never_overwritten(work):
    put(work / "a.png", file := encode(flat(RED)))
    (work / "here").symlink_to(".")
    assert "overwrite" in cli("segment", "a.png", "-o", "here", cwd=work, ok=False).stderr
    assert (work / "a.png").read_bytes() == file


def test_options_of_segment_apply(work):
    put(work / "a.png", encode(flat(GREEN)))
    cli(
        "segment",
        "a.png",
        "-o",
        "out",
        "--model",
        "road",
        "--output",
        "polygons",
        "--tile",
        16,
        cwd=work,
    )
    assert json.loads((work / "out/a.geojson").read_text())["features"][0]["properties"]["id"] == 1
    (line,) = cli(
        "segment", "a.png", "-o", "out", "--classes", 9, cwd=work, ok=False
    ).stderr.splitlines()
    assert "unknown class" in line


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
