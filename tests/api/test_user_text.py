"""Users' text stays as they wrote it, in any locale."""

import json

import pytest

import segserve
from parts.graphs import Net
from parts.pictures import GREEN, encode, flat, put
from parts.server import cli

ASCII = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}


@pytest.fixture(scope="module")
def accented(tmp_path_factory):
    work = tmp_path_factory.mktemp("work")
    Net().mix().save(work / "model_store/m", description="forêt", labels=["é", "道路", "ü"])
    put(work / "in/é.png", encode(flat(GREEN)))
    put(work / "masks/é.png", encode(flat((1, 1, 1))[..., 0]))
    return work


@pytest.mark.parametrize(
    "line",
    [
        "inspect m",
        "eval in masks",
        "check m in --expected masks",
        "add model_store/m --store added --labels à,b,c",
        "export m -o exported",
        "segment in -o out --output regions --classes 道路",
        *(
            f"segment in -o {t} --annotations {t}"
            for t in ("coco", "yolo", "labelme", "label-studio")
        ),
    ],
)
def test_commands_run_under_an_ascii_locale(accented, line):
    cli(*line.split(), env=ASCII, cwd=accented)
    if "add" in line:
        assert segserve.load(accented / "added/m").classes[0].name == "à"


def test_json_keeps_the_text_under_an_ascii_locale(accented):
    about = json.loads(cli("inspect", "m", "--json", env=ASCII, cwd=accented).stdout)
    assert about["serving"]["description"] == "forêt"
    report = json.loads(cli("eval", "in", "masks", "--json", env=ASCII, cwd=accented).stdout)
    assert report["classes"][1]["name"] == "道路"


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("labels:\n  0: no\n  1: 010\n  2: 1.10\n", ["no", "010", "1.10"]),
        ("labels: [null, on, 2024-01-01]", ["null", "on", "2024-01-01"]),
        ("labels: soil, forest, open water", ["soil", "forest", "open water"]),
    ],
)
def test_labels_are_not_retyped(tmp_path, text, names):
    (Net().mix().save(tmp_path) / "serve.yaml").write_text(text)
    assert [item.name for item in segserve.load(tmp_path).classes] == names
