"""From a checkpoint to a first click, against transformers. TORCH_PYTHON may name its Python.

The comparison of `grid` needs torchvision: in that Python, or in one that TORCHVISION_PYTHON names.
"""

import json
import os
import subprocess
import sys
import time

import numpy as np
import onnxruntime
import pytest
from PIL import Image
from skimage import data

import segserve
from parts import ROOT
from parts.instances import iou
from parts.server import cli

pytestmark = [pytest.mark.weights, pytest.mark.timeout(1500)]
TORCH_PYTHON = os.environ.get("TORCH_PYTHON", sys.executable)
SAM_2 = "facebook/sam2.1-hiera-tiny"
PROMPTS = [
    {"points": [[220, 110]]},
    {"points": [[400, 100]]},
    {"points": [[150, 300], [250, 330]], "negative_points": [[220, 110]]},
    {"boxes": [[150, 15, 150, 175]]},
    {"boxes": [[355, 0, 115, 290]]},
    {"boxes": [[20, 15, 345, 380]], "points": [[150, 300]]},
]


def with_torch(*arguments):
    subprocess.run([TORCH_PYTHON, *arguments], check=True)


def exported(name, folder):
    """The folder gets a photo that is not square, transformers' answers, and our export."""
    photo, prompts = folder / "photo.png", folder / "prompts.json"
    Image.open(ROOT / "model_store/portrait/astronaut.jpg").crop((0, 0, 512, 400)).save(photo)
    prompts.write_text(json.dumps(PROMPTS))
    with_torch("-P", ROOT / "tests/parts/sam_reference.py", name, photo, prompts, folder)
    source = name if name == SAM_2 else folder / name
    with_torch("-m", "segserve.tools.export_sam", source, folder / "export")
    return folder


def assert_frameworks_answers(model, folder):
    answers, segmenter = np.load(folder / "answers.npz"), segserve.load(model)
    for prompt, mask, score in zip(PROMPTS, answers["masks"], answers["scores"], strict=True):
        (ours,) = segmenter.segment(folder / "photo.png", **prompt).instances
        assert 0 < mask.mean() < 1
        assert iou(ours["mask"], mask) > 0.99, prompt
        assert ours["score"] == pytest.approx(score, abs=5e-3)


@pytest.fixture(scope="module")
def sam_2(tmp_path_factory):
    return exported(SAM_2, tmp_path_factory.mktemp("sam2"))


def test_sam_2_from_the_hub_gives_the_frameworks_masks(sam_2):
    cli("add", sam_2 / "export", "--name", "sam2", "--store", sam_2 / "store")
    assert_frameworks_answers(sam_2 / "store/sam2", sam_2)


def test_sam_2_traced_with_boxes_gives_the_frameworks_masks(sam_2, tmp_path):
    for path in (*sam_2.glob("export/encoder.*"), sam_2 / "traced.onnx"):
        os.link(path, tmp_path / path.name)
    assert_frameworks_answers(tmp_path, sam_2)


@pytest.fixture(scope="module")
def generated(tmp_path_factory):
    """A square photo and a wide one, each with what transformers generates for it on one core."""
    folder = tmp_path_factory.mktemp("generated")
    photos = [folder / "astronaut.png", folder / "coffee.png"]
    for photo in photos:
        Image.fromarray(getattr(data, photo.stem)()).save(photo)
    script = ROOT / "tests/parts/sam_grid_reference.py"
    command = [os.environ.get("TORCHVISION_PYTHON", TORCH_PYTHON), "-P", script, SAM_2, "16"]
    subprocess.run([*command, *photos], check=True, env=os.environ | {"OMP_NUM_THREADS": "1"})
    return photos


def test_grid_gives_the_frameworks_masks(sam_2, generated, record_property):
    model = segserve.load(sam_2 / "export", threads=1)
    for photo in generated:
        expected = np.load(photo.with_suffix(".npz"))
        start = time.process_time()
        found = model.segment(photo, grid=16).instances
        speedup = float(expected["seconds"]) / (time.process_time() - start)
        record_property(f"speedup on {photo.stem}", speedup)
        assert len(found) == len(expected["masks"]) > 1
        for mask, score in zip(expected["masks"], expected["scores"], strict=True):
            overlap, own_score = max((iou(ours["mask"], mask), ours["score"]) for ours in found)
            assert overlap >= 0.98
            assert own_score == pytest.approx(score, abs=5e-3)


def assert_takes_batches(decoder):
    session, rng = onnxruntime.InferenceSession(decoder), np.random.default_rng(0)
    maps = {each.name: rng.random(each.shape, np.float32) for each in session.get_inputs()[2:]}
    points, labels = 200 * rng.random((5, 1, 2), np.float32), np.ones((5, 1), np.int64)
    together = session.run(None, maps | {"point_coords": points, "point_labels": labels})
    alone = session.run(None, maps | {"point_coords": points[3:4], "point_labels": labels[3:4]})
    for batch, single in zip(together, alone, strict=True):
        np.testing.assert_allclose(batch[3:4], single, atol=1e-3)


def test_sam_2s_decoder_takes_a_batch_of_prompts(sam_2):
    assert_takes_batches(sam_2 / "export/decoder.onnx")


def test_first_sam_gives_the_frameworks_masks(tmp_path):
    assert_frameworks_answers(exported("tiny", tmp_path) / "export", tmp_path)
    assert_takes_batches(tmp_path / "export/decoder.onnx")
