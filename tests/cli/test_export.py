"""segserve export and segserve inspect."""

import json
import shutil

import numpy as np
import onnx
import pytest
import yaml

import segserve
from parts import GOLDEN, PORTRAIT, dense, graphs
from parts.graphs import NORMALIZE, Net, resize
from parts.pictures import agreement, clouds
from parts.server import cli

MODELS, PHOTO = GOLDEN / "models", GOLDEN / "images/chelsea.png"
TENSOR = dense.normalized(clouds(96, 64))


def export(source, target, *flags):
    cli("export", source, "-o", target, *flags)
    onnx.checker.check_model(target / "model.onnx", full_check=True)
    return yaml.safe_load((target / "deploy.yaml").read_text())["Deploy"]


def mask(folder, photo=PHOTO, **settings):
    return segserve.load(folder, **settings).segment(photo).mask


def test_argmax_export_becomes_fixed_softmax_and_back(tmp_path):
    source, soft, back = MODELS / "argmax_dynamic", tmp_path / "soft", tmp_path / "back"
    deploy = export(source, soft, "--output_op", "softmax", "--input_shape", 1, 3, 64, 96)
    assert (deploy["input_shape"], deploy["output_op"], deploy["output_dtype"]) == (
        [1, 3, 64, 96],
        "softmax",
        "float32",
    )
    np.testing.assert_allclose(
        dense.run(soft, TENSOR)[0],
        dense.softmax(dense.run(MODELS / "logits_dynamic", TENSOR)[0]),
        atol=1e-5,
    )
    export(soft, back, "--output-op", "argmax", "--input-shape", -1, 3, -1, -1)
    labels = dense.run(back, TENSOR)
    assert labels.dtype == np.int32 and np.array_equal(labels, dense.run(source, TENSOR))
    assert np.array_equal(mask(back), mask(source))


@pytest.mark.parametrize(
    ("flags", "wanted"),
    [
        (["--without_argmax"], lambda logits: logits),
        (["--without-argmax", "--with-softmax"], dense.softmax),
        (["--with_softmax"], lambda logits: logits.argmax(axis=0)),
    ],
)
def test_old_flags_have_their_meaning_from_2_6(tmp_path, flags, wanted):
    source = Net().mix().argmax().save(tmp_path / "source")
    done = cli("export", source, "-o", tmp_path / "copy", *flags)
    np.testing.assert_allclose(
        dense.run(tmp_path / "copy", TENSOR)[0], wanted(4 * TENSOR[0]), atol=1e-6
    )
    assert ("2.6" in done.stderr) == (flags == ["--with_softmax"])


def test_folded_copy_takes_pixels_and_gives_the_masks_of_preprocess_graph(tmp_path):
    padding = {"type": "Padding", "target_size": [100, 70], "im_padding_value": -1}
    source = (
        Net()
        .mix()
        .shrink(4)
        .enlarge()
        .save(tmp_path / "source", [resize(90, 61), NORMALIZE, padding], labels=["r", "g", "b"])
    )
    deploy = export(source, tmp_path / "copy", "--fold-normalize")
    assert [step["type"] for step in deploy["transforms"]] == ["Resize", "Padding"]
    assert dense.run(tmp_path / "copy", clouds(96, 64)[None]).shape == (1, 64, 96)
    assert np.array_equal(mask(tmp_path / "copy"), mask(source, preprocess="graph"))
    assert segserve.load(tmp_path / "copy").classes[2].name == "b"


@pytest.mark.parametrize("op", ["argmax", "softmax", "none"])
def test_one_channel_model_keeps_its_two_classes(tmp_path, op):
    export(PORTRAIT, tmp_path / "copy", "--output-op", op)
    photo = PORTRAIT / "astronaut.jpg"
    assert agreement(mask(tmp_path / "copy", photo), mask(PORTRAIT, photo)) > 0.999


def test_stated_logits_stay_logits_in_an_empty_working_directory(tmp_path):
    source = (
        Net()
        .mix([[3, 0, 0]])
        .save(tmp_path / "source", [{"type": "LoadImages"}, NORMALIZE], scores="logits")
    )
    (tmp_path / "copy").mkdir()
    cli("export", source, "-o", ".", "--output-op", "none", cwd=tmp_path / "copy")
    assert np.array_equal(mask(tmp_path / "copy"), mask(source))


@pytest.mark.slow
def test_what_cannot_be_exported_leaves_nothing_behind(tmp_path):
    labels = graphs.labels_only().save(tmp_path / "labels")
    baked = (
        Net((1, 3, 32, 32))
        .mix()
        .shrink(4)
        .then("Resize", "", "", [1, 3, 32, 32])
        .save(tmp_path / "baked")
    )
    for source, flags, words in (
        (labels, ["--output-op", "softmax"], "only labels"),
        (PORTRAIT, ["--input-shape", 1, 3, 512, 512], "256x256 is built into"),
        (labels, ["--input-shape", 1, 1, 8, 8], "C is 3"),
        (baked, ["--input-shape", 1, 3, 64, 64], "32x32 is built into"),
    ):
        assert words in cli("export", source, "-o", tmp_path / "copy", *flags, ok=False).stderr
    assert "exists already" in cli("export", labels, "-o", labels, ok=False).stderr
    assert set(tmp_path.iterdir()) == {labels, baked}


def test_inspect_tells_the_graph_and_how_it_is_served(tmp_path):
    report = json.loads(
        cli("inspect", Net().mix().softmax().argmax().save(tmp_path), "--json", "--nodes").stdout
    )
    assert (report["ir_version"], report["opsets"], report["parameters"]) == (
        8,
        {"ai.onnx": 13},
        12,
    )
    assert report["inputs"] == [{"name": "x", "dtype": "float32", "shape": [-1, 3, -1, -1]}]
    assert report["operators"] == {"Conv": 1, "Softmax": 1, "ArgMax": 1, "Cast": 1}
    assert report["tail"] == report["serving"]["cut"] == ["Softmax", "ArgMax", "Cast"]
    assert report["nodes"][2]["attributes"] == {"axis": 1, "keepdims": 0}


def test_inspect_takes_a_bare_file_and_explains_a_bad_conversion(tmp_path):
    shutil.copy(MODELS / "fixed_resize/model.onnx", tmp_path / "good.onnx")
    text = cli("inspect", tmp_path / "good.onnx").stdout
    assert "[1, 3, 160, 256]" in text and "ArgMax" in text
    assert (
        "adaptive pooling"
        in cli("inspect", graphs.bad_adaptive_pool().save(tmp_path) / "model.onnx").stdout
    )


def test_optimised_export_at_a_new_shape_gives_the_masks_of_the_plain_one(tmp_path):
    weights = np.random.default_rng(0).normal(size=(4, 3, 3, 3))
    net = Net((1, 3, 64, 64)).then("Conv", weights, pads=[1] * 4, strides=[4, 4]).enlarge()
    source, shape = net.save(tmp_path / "source"), ("--input-shape", 1, 3, 96, 160)
    export(source, tmp_path / "plain", *shape)
    export(source, tmp_path / "fast", *shape, "--optimize")
    assert agreement(mask(tmp_path / "fast"), mask(tmp_path / "plain")) > 0.999


def test_adaptive_pooling_that_was_written_for_one_size_is_not_given_another(tmp_path):
    net = Net((1, 3, 64, 96)).then("AveragePool", kernel_shape=[32, 48], strides=[32, 48])
    source = net.enlarge().then("Add", "x").save(tmp_path / "source")
    flags = "-o", tmp_path / "copy", "--input-shape", 1, 3, 128, 192
    assert "adaptive pooling" in cli("export", source, *flags, ok=False).stderr
