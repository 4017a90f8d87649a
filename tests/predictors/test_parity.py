"""Our masks against those that the PaddleSeg package made."""

import json

import numpy as np
import pytest
from onnx import TensorProto
from PIL import Image

import segserve
from parts import GOLDEN
from parts.graphs import Net
from parts.inside import loaded, pixels_of
from parts.pictures import agreement, decode
from parts.server import PROVIDER
from segserve.geometry import Size

EXPECTED = GOLDEN / "expected"
MASKS = [(p.parent.name, p.name.split(".")[0]) for p in sorted(EXPECTED.glob("*/*.predict.png"))]
CASES = json.loads((GOLDEN / "transforms/cases.json").read_text())
CASES = [case for case in CASES if case["name"] != "resize_uint8_input"]
UNDONE = [case for case in CASES if case["name"] != "scale_padding"]  # PaddleSeg has no inverse


def photo(name):
    return (GOLDEN / f"images/{name}.png").read_bytes()


def expected(path):
    return np.array(Image.open(EXPECTED / path))


@pytest.mark.parametrize(("model", "image"), MASKS)
def test_mask_is_the_one_from_predict_py(server, model, image):
    assert server.model(model)["provider"] == PROVIDER
    assert (
        agreement(server.result(photo(image), model), expected(f"{model}/{image}.predict.png"))
        >= 0.9998
    )


@pytest.mark.parametrize(
    "provider", [pytest.param(p, marks=getattr(pytest.mark, p)) for p in ("cuda", "cann")]
)
@pytest.mark.parametrize(("model", "image"), MASKS)
def test_accelerator_gives_the_mask_from_predict_py(provider, model, image):
    mask = segserve.load(GOLDEN / "models" / model, provider=provider).segment(photo(image)).mask
    assert agreement(mask, expected(f"{model}/{image}.predict.png")) >= 0.9998


@pytest.mark.parametrize("image", ["chelsea", "astronaut"])
@pytest.mark.parametrize(
    ("mode", "options"),
    [
        ("slide", {"tile": "256x160", "stride": "170x100"}),
        ("slide_crop_wider_than_image", {"tile": "512x192", "stride": "256x128"}),
        ("flip", {"flip": "horizontal"}),
        ("scales_flips", {"scales": "0.75,1,1.25", "flip": "both"}),
    ],
)
def test_windows_flips_and_scales_match_paddleseg(server, image, mode, options):
    mask = server.result(photo(image), "logits_dynamic", **options)
    assert agreement(mask, expected(f"modes/{image}.{mode}.png")) >= 0.999


def test_overlay_and_palette_match_paddleseg(server):
    overlay = server.result(photo("chelsea"), "argmax_dynamic", output="overlay")
    assert agreement(overlay, expected("modes/chelsea.overlay.png")) >= 0.9998
    palette = json.loads((EXPECTED / "modes/palette.json").read_text())
    assert [c["color"] for c in server.model("wide")["classes"][:256]] == palette
    png = server.segment(photo("chelsea"), "argmax_dynamic").content
    assert bytes(np.ravel(palette[:5]).tolist()) in png
    assert agreement(decode(png), expected("modes/chelsea.pseudo.png")) >= 0.9998


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_network_is_fed_paddlesegs_tensor(tmp_path, case):
    channels = case["channels"]
    Net((1, channels, None, None)).mix(np.ones((3, channels))).save(tmp_path, case["transforms"])
    model, data = loaded(tmp_path), (GOLDEN / case["image"]).read_bytes()
    pixels = pixels_of(data, grey=channels == 1)
    planes = model.predictor.input.preprocessor.apply(
        pixels, model.predictor.input.preprocessor.ops(Size(*pixels.shape[1::-1]))
    )
    tensor = model.predictor.input.spec.tensor(
        planes, model.predictor.input.preprocessor.normalize
    )[0]
    wanted = np.load(GOLDEN / f"transforms/{case['name']}.npz")["tensor"]
    np.testing.assert_allclose(tensor, wanted, atol=1e-5, rtol=0)


@pytest.mark.parametrize("scores", [True, False], ids=["logits", "labels"])
@pytest.mark.parametrize("case", UNDONE, ids=lambda case: case["name"])
def test_transforms_are_undone_as_in_paddleseg(tmp_path, case, scores):
    arrays, channels = np.load(GOLDEN / f"transforms/{case['name']}.npz"), case["channels"]
    net = Net((1, channels, None, None)).mix(np.zeros((4, channels))).then("Add", arrays["logits"])
    if not scores:
        net.argmax(to=TensorProto.INT64).then("Abs")
    net.shape = (1, channels, *arrays["logits"].shape[2:])
    mask = (
        segserve.load(net.save(tmp_path, case["transforms"])).segment(GOLDEN / case["image"]).mask
    )
    if scores:
        assert (mask == arrays["labels_bilinear"])[arrays["margin"] > 1e-3].all()
    else:
        assert (mask == arrays["labels_nearest"]).all()
