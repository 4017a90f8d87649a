"""segserve aipp: its text is parsed, and AIPP's arithmetic simulated in fp16."""

import re
import shlex

import numpy as np
import pytest

from parts import dense
from parts.graphs import NORMALIZE, Net, resize
from parts.pictures import clouds
from parts.server import cli

MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
IMAGENET = {"type": "Normalize", "mean": MEAN, "std": STD}


def aipp(*arguments):
    text = cli("aipp", *arguments).stdout
    (command,) = re.findall(r"^# (atc .*)", text, re.M)
    pairs = re.findall(r"(\w+): (\S+)", re.fullmatch(r"(?:#.*\n)*aipp_op \{([^}]*)\}\n", text)[1])
    assert len(pairs) == len(dict(pairs))
    return dict(pairs), shlex.split(command)


def simulate(config, pixels):
    """Swap, crop, colour conversion, then normalise."""

    def three(name):
        return np.array([config[f"{name}_{i}"] for i in range(3)], float)

    assert pixels.shape[:2] == (int(config["src_image_size_h"]), int(config["src_image_size_w"]))
    if config["rbuv_swap_switch"] == "true":
        pixels = pixels[..., [0, 2, 1] if "YUV" in config["input_format"] else [2, 1, 0]]
    if config.get("crop") == "true":
        pixels = pixels[: int(config["crop_size_h"]), : int(config["crop_size_w"])]
    if config["csc_switch"] == "true":
        matrix = np.array([[int(config[f"matrix_r{r}c{c}"]) for c in range(3)] for r in range(3)])
        pixels = np.clip((pixels - three("input_bias")) @ matrix.T // 256, 0, 255)
    mean, least, scale = (
        three(name).astype(np.float16) for name in ("mean_chn", "min_chn", "var_reci_chn")
    )
    return ((pixels.astype(np.float16) - mean - least) * scale).transpose(2, 0, 1)[None]


def test_resnet_50s_numbers_with_no_model():
    config, command = aipp("--mean", *MEAN, "--std", "0.229,0.224,0.225", "--size", 224)
    assert [config[f"min_chn_{i}"] for i in range(3)] == ["123.675", "116.28", "103.53"]
    assert [float(config[f"var_reci_chn_{i}"]) for i in range(3)] == pytest.approx(
        [0.01712475, 0.017507, 0.01742919], abs=1e-8
    )
    assert "--soc_version=<SOC_VERSION>" in command


@pytest.mark.parametrize("order", ["rgb", "bgr"])
def test_both_routes_give_the_tensor_of_normalize(tmp_path, order):
    folder = (
        Net()
        .mix()
        .save(tmp_path / "it's; a model", [resize(398, 224), IMAGENET], channel_order=order)
    )
    image = clouds(398, 224)
    wanted = dense.normalized(image if order == "rgb" else image[..., ::-1], MEAN, STD)
    config, command = aipp(folder, "--soc-version", "Ascend310P3")
    assert np.abs(simulate(config, image[..., ::-1]) - wanted).max() < 0.005
    assert {
        f"--model={folder}/model.onnx",
        "--input_shape=x:1,3,224,398",
        "--soc_version=Ascend310P3",
    } < set(command)

    jfif = np.array(
        [[0.299, 0.587, 0.114], [-0.168736, -0.331264, 0.5], [0.5, -0.418688, -0.081312]]
    )
    yuv = np.pad(image @ jfif.T + [0, 128, 128], [(0, 0), (0, 2), (0, 0)])  # DVPP's stride of 400
    config, _ = aipp(folder, "--input-format", "YUV420SP_U8")
    assert np.abs(simulate(config, yuv) - wanted).max() < 0.03


@pytest.mark.parametrize(
    ("steps", "flags", "words"),
    [
        ([{"type": "Padding", "target_size": [64, 64]}, NORMALIZE], ["--size", 64], "Padding"),
        ([NORMALIZE], [], "--size"),
        ([resize(33, 32), NORMALIZE], ["--input-format", "yuv420sp"], "even"),
        ([resize(32, 32), {"type": "Normalize", "mean": [-0.1]}], [], "mean"),
    ],
)
def test_what_aipp_cannot_do_is_refused_by_name(tmp_path, steps, flags, words):
    done = cli("aipp", Net().mix().save(tmp_path, steps), *flags, ok=False)
    assert words in done.stderr and not done.stdout
