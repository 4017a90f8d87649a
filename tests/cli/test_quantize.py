"""segserve quantize. Its gate on speed is set aside, or set out of reach, so that no test is timed."""

import math

import numpy as np
import onnx
import pytest

import segserve
from parts.graphs import NORMALIZE, Net, resize
from parts.pictures import agreement, clouds, encode
from parts.server import cli
from segserve.settings import Settings
from segserve.tools import comparison, quantize

STEPS = [resize(96, 64), NORMALIZE]
IMAGES = [clouds(96, 64, seed, cell=30) for seed in range(6)]


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setattr(comparison, "_LEAST_SECONDS", 0)
    files = [tmp_path / f"{index}.png" for index in range(len(IMAGES))]
    for file, image in zip(files, IMAGES, strict=True):
        file.write_bytes(encode(image))

    def quantized(net, least=0.98, speedup=0):
        monkeypatch.setattr(quantize, "_LEAST_SPEEDUP", speedup)
        source = net.save(tmp_path / "source", STEPS, labels=list("abcd"))
        return quantize.quantize(str(source), files, tmp_path / "int8", least, Settings.read())

    return quantized


def layers(last, bias=None, offset=0):
    """`offset` is added by one layer and taken off by the next, which 8 bits cannot follow."""
    net = (
        Net()
        .mix(np.eye(3), np.ones(3))
        .then("Relu")
        .mix(np.eye(3), np.full(3, offset))
        .then("Relu")
    )
    net.mix(np.eye(3), np.full(3, -offset)).then("Relu").mix(np.eye(3)).then("Relu")
    return net.mix(last, bias).shrink(2).enlarge().argmax()


WINNERS = np.vstack([np.eye(3), np.zeros(3)])


def unseen_masks(folder):
    return np.stack([segserve.load(folder).segment(image).mask for image in IMAGES[1::3]])


def test_sensitive_layers_stay_in_float_until_the_gate_is_met(tmp_path, run):
    report = run(layers(WINNERS, offset=200))
    found = agreement(unseen_masks(tmp_path / "int8"), unseen_masks(tmp_path / "source"))
    assert found == pytest.approx(report.agreement.pixels) and found >= 0.98
    assert 0 < report.float_groups < report.groups
    weights = onnx.load(tmp_path / "int8/model.onnx").graph.initializer
    assert any(w.data_type == onnx.TensorProto.INT8 and len(w.dims) == 4 for w in weights)
    assert [item.name for item in segserve.load(tmp_path / "int8").classes] == list("abcd")


def test_small_class_cannot_vanish_inside_the_agreement(tmp_path, run):
    # Class 3 beats class 0 by a hair where red is strongest, and 8 bits make a tie of that.
    last = np.vstack([np.eye(3), [1.001, 0, 0]])
    run(layers(last, [0, 0, 0, -0.00199]), least=0.97)
    ours, wanted = (unseen_masks(tmp_path / name) == 3 for name in ("int8", "source"))
    assert 0 < wanted.mean() < 0.03 and (ours & wanted).sum() > 0.25 * (ours | wanted).sum()


@pytest.mark.parametrize(
    ("gates", "words"),
    [({"least": 1}, "--min-agreement"), ({"least": 0.9, "speedup": math.inf}, "times the speed")],
)
def test_copy_that_misses_a_gate_is_not_written(tmp_path, run, gates, words):
    one_layer = Net().mix(np.random.default_rng(0).normal(size=(4, 3)))
    with pytest.raises(segserve.SegserveError, match=words):
        run(one_layer, **gates)
    assert not (tmp_path / "int8").exists() and not list(tmp_path.glob(".*"))


def test_one_photo_is_not_enough(tmp_path):
    (photo := tmp_path / "a.png").write_bytes(encode(IMAGES[0]))
    done = cli(
        "quantize", layers(WINNERS).save(tmp_path / "m"), photo, "-o", tmp_path / "q", ok=False
    )
    assert "two photos" in done.stderr
