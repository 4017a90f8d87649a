"""Other people's models, images and configs, which are not part of this repository."""

import cv2
import numpy as np
import pytest
import yaml
from PIL import Image, ImageOps

import segserve
from parts import GOLDEN, PORTRAIT, dense
from parts.graphs import Net
from parts.inside import pixels_of, source_of
from parts.pictures import agreement, clouds
from segserve.errors import DamagedImage, ModelError, NotAnImage, UnsupportedImage

pytestmark = pytest.mark.outside
PHOTOS = (PORTRAIT / "astronaut.jpg", GOLDEN / "images/chelsea.png")


@pytest.mark.parametrize(
    "name", ["pphumanseg-v1-lite-192", "deeplabv3-voc21-nhwc", "road-adas-0001-nhwc-bgr"]
)
@pytest.mark.parametrize("photo", PHOTOS, ids=lambda path: path.stem)
def test_trained_model_agrees_with_plain_onnxruntime(outside, name, photo):
    folder, image = outside / "models" / name, cv2.imread(str(photo))
    resize, *normalize = yaml.safe_load((folder / "deploy.yaml").read_text())["Deploy"][
        "transforms"
    ]
    fed = cv2.resize(
        image[..., :: 1 if "bgr" in name else -1].astype(np.float32), resize["target_size"]
    )
    for step in normalize:
        fed = dense.normalized(fed, step.get("mean", 0.5), step.get("std", 0.5))[0].transpose(
            1, 2, 0
        )
    nhwc = "nhwc" in name
    scores = dense.run(folder, (fed if nhwc else fed.transpose(2, 0, 1))[None])[0]
    scores = scores.transpose(2, 0, 1) if nhwc else scores
    logits = (
        np.log(np.maximum(scores, 1e-30))
        if np.allclose(scores.sum(axis=0), 1, atol=1e-3)
        else scores
    )
    wanted = dense.resized(logits, *image.shape[1::-1]).argmax(axis=0)
    assert agreement(segserve.load(folder).segment(photo).mask, wanted) >= 0.9998


def test_each_deploy_yaml_serves_or_says_what_it_is(outside, tmp_path):
    refusals, files = {}, sorted((outside / "deploy-yaml").glob("*.yaml"))
    Net().mix([[1, 0, 0]]).then("Sigmoid").save(tmp_path)
    for file in files:
        (tmp_path / "deploy.yaml").write_bytes(file.read_bytes())
        try:
            assert segserve.load(tmp_path).segment(clouds(301, 517)).mask.shape == (517, 301)
        except ModelError as error:
            refusals[file.name[:2]] = str(error)
    assert len(files) == 21 and refusals.keys() == {"09", "16", "17", "21"}
    for number, words in {
        "09": "empty",
        "16": "legacy",
        "17": "legacy",
        "21": "not a model's config",
    }.items():
        assert words in refusals[number]


def test_every_ordinary_image_is_upright_and_right_and_cut_ones_are_refused(outside):
    files = [
        p
        for p in (outside / "images").glob("*/*")
        if p.parent.name != "LICENSES" and "eoi" not in p.name
    ]
    assert len(files) > 200
    for file in (p for p in files if p.suffix not in (".txt", ".md", ".README", ".LICENSE")):
        data = file.read_bytes()
        if file.name.startswith("half") or (
            file.parent.name == "pngsuite" and file.name.startswith("x")
        ):
            with pytest.raises((DamagedImage, NotAnImage)):
                pixels_of(data)
            continue
        if file.name.startswith("multipage") and Image.open(file).n_frames > 1:
            with pytest.raises(UnsupportedImage, match="page="):
                pixels_of(data)
            continue
        upright = ImageOps.exif_transpose(Image.open(file))
        if upright.mode.startswith("I"):
            wanted = np.array(upright)[..., None] / 257
        else:
            wanted = np.array(upright.convert("RGBA"), int)[..., :3]
        pixels = pixels_of(data)
        assert pixels.shape == (upright.height, upright.width, 3), file
        assert np.abs(pixels - wanted).max() <= 3, file


@pytest.mark.parametrize("name", ["arrow.heic", "zPug_3.heic", "hopper.heif"])
def test_cut_heic_is_refused_and_trailing_data_is_not(outside, name):
    data = (outside / "images/heic" / name).read_bytes()
    trailed, plain = source_of(data + b"a phone's own trailer"), source_of(data)
    assert (trailed.size, trailed.bands) == (plain.size, plain.bands)
    for cut in (data[: len(data) // 2], data[:-1]):
        with pytest.raises(DamagedImage):
            pixels_of(cut)
