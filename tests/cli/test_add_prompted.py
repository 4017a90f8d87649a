"""How a SAM's preprocessing is stated: by add's flags, serve.yaml, deploy.yaml or a processor."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image
from skimage import transform

import segserve
from parts.instances import FIXTURES
from parts.pictures import clouds
from parts.server import cli
from segserve.geometry import Size
from segserve.imaging.preprocess.preprocessor import Preprocessor
from segserve.models.folder import read_manifest

SAM = FIXTURES / "hf-sam"
SCAN = clouds(90, 60, cell=6) // 2 + 40


@pytest.fixture
def pair(tmp_path):
    return shutil.copytree(SAM, tmp_path / "sam", ignore=shutil.ignore_patterns("*.json", "extra"))


def fed(folder, image, shared=None):
    """The tensor that the folder's steps make, as (height, width, channels)."""
    steps = Preprocessor(read_manifest(folder, "m", shared).config.steps)
    planes = steps.apply(image, steps.ops(Size(*image.shape[1::-1])))
    adjustment = steps.adjustment(planes)
    return steps.normalize(adjustment(planes) if adjustment else planes).transpose(1, 2, 0)


def as_medsam(image, side):
    resized = transform.resize(image, (side, side), 3, preserve_range=True, anti_aliasing=True)
    resized = resized.astype(np.uint8)
    return (resized - resized.min()) / np.ptp(resized)


@pytest.mark.parametrize("width", [90, 2500])
def test_medsam_preset_stretches_and_scales_as_medsam_does(pair, width):
    image = clouds(width, 60, cell=3) // 2 + 40
    (pair / "serve.yaml").write_text("preset: MedSAM")
    error = np.abs(fed(pair, image) - as_medsam(image, 1024))
    assert error.max() < 1.5 / np.ptp(image) and error.mean() < 1e-4


def test_flags_state_a_sams_preprocessing_and_its_next_version_keeps_it(tmp_path, pair):
    def add(*flags, ok=True):
        return cli("add", pair, "--store", tmp_path / "store", *flags, ok=ok).stderr

    assert "--size" in add("--mean", 0, "--std", 1, ok=False)
    assert "not for a prompted model" in add("--preset", "imagenet", ok=False)
    add("--mean", 0, "--std", 1, "--size", "256x256")
    add("--version", "next", "--preset", "medsam", "--std", 2)
    add("--version", "next")
    model = tmp_path / "store/sam"
    stretched = np.array(Image.fromarray(SCAN).resize((256, 256), Image.BILINEAR))
    np.testing.assert_allclose(fed(model, SCAN), stretched / 255, atol=1e-6)
    np.testing.assert_allclose(fed(model / "3", SCAN, model), as_medsam(SCAN, 256) / 2, atol=0.01)


def test_deploy_yaml_beside_an_encoder_and_a_decoder_is_theirs(pair):
    (pair / "deploy.yaml").write_text("Deploy: {transforms: [{type: Normalize, mean: 0, std: 1}]}")
    assert read_manifest(pair, "m").task == "prompted"
    np.testing.assert_allclose(fed(pair, SCAN), SCAN / 255, atol=1e-6)


def test_preset_is_refused_for_a_single_graph(work):
    (work / "model_store/road/serve.yaml").write_text("preset: sam")
    with pytest.raises(segserve.SegserveError, match="encoder and a decoder"):
        segserve.load(work / "model_store/road")


OWN = {"size": {"height": 90, "width": 90}, "image_mean": [0] * 3, "image_std": [2] * 3}
IMAGES = OWN | {"image_processor_type": "Sam2ImageProcessor", "mask_size": {"height": 9}}
FAST = IMAGES | {"image_processor_type": "Sam2ImageProcessorFast", "input_data_format": None}
VIDEOS = OWN | {"video_processor_type": "Sam2VideoVideoProcessor", "return_metadata": False}
STOCK = {"image_processor_type": "Sam2ImageProcessor"}
LEGACY = {"processor_class": "Sam2VideoProcessor", "target_size": 1024}


@pytest.mark.parametrize(
    "files",
    [
        {"processor_config.json": {"image_processor": IMAGES}},
        {"processor_config.json": {"image_processor": IMAGES}, "preprocessor_config.json": STOCK},
        {"processor_config.json": {"video_processor": VIDEOS} | LEGACY},
        {"processor_config.json": LEGACY, "preprocessor_config.json": FAST},
        {"processor_config.json": LEGACY, "video_preprocessor_config.json": VIDEOS},
    ],
)
def test_processor_is_read_from_the_file_that_transformers_reads(pair, files):
    for name, content in files.items():
        (pair / name).write_text(json.dumps(content))
    square = clouds(90, 90, cell=6)
    np.testing.assert_allclose(fed(pair, square), square / 510, atol=1e-6)
