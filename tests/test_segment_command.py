"""segserve segment."""

import json

import numpy as np
import pytest

from parts.graphs import Net
from parts.pictures import BLUE, GREEN, RED, decode, encode, flat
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
