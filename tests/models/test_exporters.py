"""Other frameworks' exports, against the masks that those frameworks made."""

import json
from pathlib import Path

import numpy as np
import PIL
import pytest
from PIL import Image

import segserve
from parts import GOLDEN, ROOT
from parts.pictures import agreement
from parts.server import cli

FIXTURES = ROOT / "tests/exporters"
CASES = {
    file.parent.name: json.loads(file.read_text())
    for file in sorted(FIXTURES.glob("expected/*/case.json"))
}
PHOTOS = ("chelsea.png", "astronaut.png")
MIN_AGREEMENT = 0.9995
MAX_ALPHA_ERROR = 2 / 255


def added(source, flags, store):
    [file] = source.glob("*.onnx")
    cli("add", file, "--name", source.name, "--store", store, *flags)
    return store / source.name


def assert_matches(model, photo, expected, alpha=False, least=MIN_AGREEMENT):
    theirs = np.array(Image.open(expected))
    if alpha:
        ours = model.segment(photo, output="cutout").cutout[..., 3]
        assert np.abs(ours / 255 - theirs / 255).mean() <= MAX_ALPHA_ERROR
    else:
        assert agreement(model.segment(photo).mask, theirs) >= least


def assert_is_the_frameworks(folder: Path, name: str):
    model, case = segserve.load(folder), CASES[name]
    # The masks were made with Pillow 13, and 12 rounds this case's resize differently.
    least = 0.99 if name == "hf-segformer" and PIL.__version__.startswith("12.") else MIN_AGREEMENT
    for photo in PHOTOS:
        expected = FIXTURES / "expected" / name / photo
        assert_matches(model, GOLDEN / "images" / photo, expected, case.get("alpha"), least)
    if "classes" in case:
        assert [each.name for each in model.classes] == case["classes"]


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    """Gives the exporter's own folder, or for a bare file the one that `add` makes."""
    store = tmp_path_factory.mktemp("presets")

    def find(name):
        source = FIXTURES / "models" / name
        if "add" not in CASES[name]:
            return source
        return store / name if (store / name).exists() else added(source, CASES[name]["add"], store)

    return find


@pytest.mark.parametrize("name", CASES)
def test_export_gives_its_frameworks_mask_and_class_names(folder_of, name):
    assert_is_the_frameworks(folder_of(name), name)


@pytest.mark.parametrize("name", ["hf-mask2former", "mmdeploy-align-corners", "rembg-u2net"])
def test_segserve_export_keeps_the_frameworks_mask(folder_of, tmp_path, name):
    cli("export", folder_of(name), "-o", tmp_path / "exported")
    assert_is_the_frameworks(tmp_path / "exported", name)
    if name == "hf-mask2former":
        assert (tmp_path / "exported/serve.yaml").read_text() == "task: semantic\n"


@pytest.fixture
def photo(outside):
    return outside.parent / "bench/person-1920x1080.jpg"


@pytest.mark.outside
@pytest.mark.parametrize(
    "name", ["hf-segformer", "hf-dpt", "hf-mask2former", "mmdeploy-fcn-static"]
)
def test_real_architecture_is_served_untouched(outside, photo, tmp_path, name):
    folder = served = outside / "exporters" / name
    if name == "hf-mask2former":
        served = added(folder, ["--task", "semantic"], tmp_path)
    assert_matches(segserve.load(served), photo, folder / "expected.png")


@pytest.mark.outside
@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("torch-torchvision-lraspp", ["--preset", "torchvision", "--size", "130"]),
        ("torch-smp-fpn-binary", ["--preset", "imagenet", "--size", "160x96"]),
        ("matting-u2net", ["--preset", "u2net"]),
        ("matting-u2net-qdq", ["--preset", "imagenet"]),
    ],
)
def test_real_architecture_is_served_with_a_preset(outside, photo, tmp_path, name, flags):
    folder = outside / "exporters" / name
    model = segserve.load(added(folder, flags, tmp_path))
    assert_matches(model, photo, folder / "expected.png", alpha=name.startswith("matting"))
