"""A graph's preprocessing is stated, and is read on the scale that it was stated in."""

import json
import re
import shlex

import numpy as np
import onnx
import pytest

import segserve
from parts.graphs import Net, many_classes
from parts.pictures import clouds, encode, put
from parts.server import cli, refused
from segserve.imaging.preprocess.preprocessor import Affine
from segserve.imaging.preprocess.transforms import Normalize

IMAGE = clouds(96, 64)
MEAN, STD = np.array([123.675, 116.28, 103.53]), np.array([58.395, 57.12, 57.375])


def added(folder, *flags, net=None, ok=True):
    onnx.save((net or Net().mix(np.eye(3))).model(), folder / "m.onnx")
    done = cli("add", "m.onnx", "--store", "store", "--force", *flags, cwd=folder, ok=ok)
    return segserve.load(folder / "store/m") if ok else done.stderr


def assert_fed(model, image, wanted):
    """The network passes its input on as logits, of which a softmax keeps the differences."""
    logits = np.log(model.segment(image, output="probabilities").probabilities).transpose(1, 2, 0)
    np.testing.assert_allclose(np.diff(logits), np.diff(wanted), atol=2e-3)


@pytest.mark.parametrize("flags", [(), ("--size", 64), ("--mean", 0.5)], ids=str)
def test_add_does_not_guess(tmp_path, flags):
    assert "--std" in added(tmp_path, *flags, ok=False)


def test_flags_in_the_units_of_the_samples_are_read_so(tmp_path):
    model = added(tmp_path, "--mean", ",".join(map(str, MEAN)), "--std", ",".join(map(str, STD)))
    assert_fed(model, IMAGE, (IMAGE - MEAN) / STD)
    model, deep = (
        added(tmp_path, "--mean", "1400,1200,1100", "--std", 600),
        IMAGE.astype(np.uint16) * 11,
    )
    assert_fed(model, deep, (deep - np.array([1400, 1200, 1100])) / 600)


def test_division_by_255_is_the_frameworks_to_the_last_bit():
    """A detector's tied scores, and so its instances, can turn on that bit."""
    pixels = np.arange(256, dtype=np.uint8).reshape(1, 16, 16)
    ours = Affine.of((Normalize(mean=(0,), std=(1,)),), 1)(pixels)
    np.testing.assert_array_equal(ours, pixels.astype(np.float32) / np.float32(255))


def test_range_flag_states_the_scale_of_the_samples(tmp_path):
    model, deep = (
        added(tmp_path, "--mean", 0, "--std", 1, "--range", "0,3000"),
        IMAGE.astype(np.uint16) * 11,
    )
    assert_fed(model, deep, deep / 3000)


def test_unscaled_and_zscore_presets(tmp_path):
    assert_fed(added(tmp_path, "--preset", "unscaled"), IMAGE // 16, (IMAGE // 16).astype(float))
    model = added(tmp_path, "--preset", "zscore")
    for image in (IMAGE, IMAGE.astype(np.uint16) * 7):
        assert_fed(model, image, (image - image.mean((0, 1))) / image.std((0, 1)))


def test_config_on_the_scale_of_255_is_refused_with_the_values_to_paste(tmp_path):
    step = {"type": "Normalize", "mean": MEAN.tolist(), "std": STD.tolist()}
    with pytest.raises(segserve.SegserveError) as raised:
        segserve.load(Net().mix(np.eye(3)).save(tmp_path, [step])).segment(IMAGE)
    mean, std = map(
        json.loads, re.search(r"to mean: (.*?]) and std: (.*?])", str(raised.value)).groups()
    )
    model = segserve.load(Net().mix(np.eye(3)).save(tmp_path, [step | {"mean": mean, "std": std}]))
    assert_fed(model, IMAGE, (IMAGE - MEAN) / STD)


def test_folder_in_doubt_loads_and_only_its_requests_are_refused(serve, tmp_path):
    (Net().mix().save(tmp_path / "m") / "deploy.yaml").write_text("Deploy: {model: model.onnx}")
    server = serve(tmp_path / "m")
    assert server.model("m")["state"] == "ready" and "Normalize" in server.model("m")["ambiguity"]
    refused(server.segment(encode(IMAGE)), 422, "ambiguous_model", "Normalize")


def test_add_writes_what_the_scores_are(tmp_path):
    net, flags = Net().mix([[0.4, 0, 0]], [0.5]), ("--mean", 0.5, "--std", 0.5)
    assert "--scores" in added(tmp_path, *flags, net=net, ok=False)
    model = added(tmp_path, *flags, "--scores", "probabilities", net=net)
    assert (model.segment(IMAGE).mask == (IMAGE[..., 0] > 127.5)).all()


def test_check_finds_a_wrong_preset_by_the_frameworks_masks_and_its_suggestion_works(tmp_path):
    net = many_classes(6)
    step = {"type": "Normalize", "mean": (MEAN / 255).tolist(), "std": (STD / 255).tolist()}
    truth = segserve.load(net.save(tmp_path / "truth", [step], channel_order="bgr"))
    put(tmp_path / "photos/a.png", encode(IMAGE))
    put(tmp_path / "masks/a.png", encode(truth.segment(IMAGE).mask))

    def check(*flags, ok):
        return json.loads(
            cli("check", "store/m", "photos", "--json", *flags, cwd=tmp_path, ok=ok).stdout
        )

    added(tmp_path, "--mean", 0, "--std", 1, net=net)
    assert "not checked" in check(ok=True)["preprocessing"]
    report = check("--expected", "masks", ok=False)
    assert report["agreement"] < 0.7 and report["suggestion_agreement"] > 0.999
    flags, key = re.fullmatch("(.*), and (.*) in serve.yaml", report["suggestion"]).groups()
    added(tmp_path, *shlex.split(flags), net=net)
    (tmp_path / "store/m/serve.yaml").write_text(key)
    assert check("--expected", "masks", ok=True)["agreement"] > 0.999


def test_check_suggests_nothing_that_is_worse_on_the_whole_set(tmp_path):
    """The masks of every second photo, on which changes are first tried, are those of BGR."""
    model = segserve.load(Net().mix(np.eye(3)).save(tmp_path / "m"))
    for number in range(8):
        image = IMAGE if number % 2 else IMAGE[:16, :16]
        fed = image if number % 2 else image[..., ::-1]
        put(tmp_path / f"photos/{number}.png", encode(image))
        put(tmp_path / f"masks/{number}.png", encode(model.segment(fed).mask))
    flags = "--expected", "masks", "--min-agreement", 1, "--json"
    report = json.loads(cli("check", "./m", "photos", *flags, cwd=tmp_path, ok=False).stdout)
    assert 0.8 < report["agreement"] < 1 and report["suggestion"] is None
