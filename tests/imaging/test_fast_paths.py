"""The optimiser as users meet it, the inexact fast paths, and the commands that measure them."""

import json

import numpy as np
import onnx
import pytest
from PIL import Image

import segserve
from parts import dense
from parts.graphs import NORMALIZE, UNSCALED, Net, resize
from parts.inside import loaded
from parts.pictures import agreement, clouds, encode
from parts.server import cli

IMAGE, STEPS = clouds(96, 64), [resize(96, 64), NORMALIZE]


def wasteful():
    """A wide layer after a Resize, which is cheaper before it."""
    rng = np.random.default_rng(0)
    net = Net().shrink(4).mix(rng.normal(size=(64, 3))).then("Relu").enlarge()
    return net.mix(rng.normal(size=(16, 64))).then("Relu").mix(rng.normal(size=(4, 16)))


def photos(folder, count=3):
    folder.mkdir()
    for seed in range(count):
        (folder / f"{seed}.jpg").write_bytes(encode(clouds(400, 300, seed, cell=40), "JPEG"))
    return folder


def test_rewrites_are_listed_keep_the_mask_and_can_be_turned_off(tmp_path):
    folder = wasteful().save(tmp_path, STEPS)
    assert "ahead of Resize" in loaded(folder).describe()["rewrites"][0]
    logits = dense.run(folder, dense.normalized(IMAGE))[0]
    dense.assert_same_winners(segserve.load(folder).segment(IMAGE).mask, logits)
    assert (
        json.loads(cli("inspect", folder, "--json", "--no-optimize").stdout)["serving"]["rewrites"]
        == []
    )


def test_export_writes_the_rewrites_only_when_asked(tmp_path):
    source = wasteful().save(tmp_path / "source", STEPS)
    for name, flags in (("plain", []), ("fast", ["--optimize"])):
        said = cli("export", source, "-o", tmp_path / name, "--output-op", "none", *flags).stdout
        nodes = [node.op_type for node in onnx.load(tmp_path / name / "model.onnx").graph.node]
        moved = nodes[: nodes.index("Resize")].count("Conv") == 2
        assert moved == ("ahead of Resize" in said) == bool(flags)
        ours, wanted = (dense.run(f, dense.normalized(IMAGE)) for f in (tmp_path / name, source))
        np.testing.assert_allclose(ours, wanted, atol=1e-3)


@pytest.mark.parametrize(
    ("side", "factor", "turned"), [(100, 4, False), (101, 2, True), (201, 1, False)]
)
def test_reduced_decoding_is_libjpegs_and_never_below_the_networks_size(
    tmp_path, side, factor, turned
):
    exif, target = Image.Exif(), (side, 20) if not turned else (20, side)
    exif[274] = 6 if turned else 1
    (file := tmp_path / "a.jpg").write_bytes(
        encode(clouds(400, 320, cell=2), "JPEG", exif=exif, subsampling=0)
    )
    net = Net().mix(np.eye(3))
    model = segserve.load(net.save(tmp_path, [resize(*target), UNSCALED], jpeg_decode="reduced"))
    with Image.open(file) as picture:
        picture.draft("RGB", (400 // factor, 320 // factor))
        pixels = np.rot90(np.array(picture, np.float32), -turned)
    wanted = dense.softmax(dense.resized(pixels.transpose(2, 0, 1) / 255, *target))
    found = model.segment(file, output="probabilities", size="model").probabilities
    np.testing.assert_allclose(found, wanted, atol=2e-3)
    assert model.segment(file).mask.shape == ((400, 320) if turned else (320, 400))
    assert model.segment(file, output="cutout").cutout.shape[:2] == model.segment(file).mask.shape


@pytest.mark.slow
def test_check_gives_the_agreement_and_fails_under_the_gate(tmp_path):
    exact = wasteful().save(tmp_path / "exact", STEPS)
    reduced = wasteful().save(tmp_path / "reduced", STEPS, jpeg_decode="reduced")
    files = sorted(photos(tmp_path / "photos").iterdir())
    masks = [np.stack([segserve.load(m).segment(f).mask for f in files]) for m in (exact, reduced)]
    done = cli("check", reduced, tmp_path / "photos", "--json", "--min-agreement", 0.9999, ok=False)
    report = json.loads(done.stdout)
    assert (
        report["agreement"] == pytest.approx(agreement(*masks), abs=2e-5) and report["images"] == 3
    )
    assert report["speedup"] == pytest.approx(report["original_ms"] / report["served_ms"], rel=0.02)
    assert "ahead of Resize" in cli("check", exact, "--min-agreement", 0.9999).stdout


def test_check_measures_what_padding_costs(tmp_path):
    net = Net()
    net.then("Sub", net.node("GlobalAveragePool", "x")).mix()
    padded = np.pad(IMAGE, ((0, 16), (0, 14), (0, 0)), "reflect")
    masks = [(IMAGE - seen.mean(axis=(0, 1))).argmax(axis=2) for seen in (IMAGE, padded)]
    (photo := tmp_path / "a.png").write_bytes(encode(IMAGE))
    model = net.save(tmp_path / "road", pad_to=[[110, 80]])
    done = cli("check", model, photo, "--json", "--min-agreement", 0.999, ok=False)
    assert json.loads(done.stdout)["agreement"] == pytest.approx(agreement(*masks), abs=5e-4)
    assert "pad_to" in done.stderr
