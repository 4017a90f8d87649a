"""Recurrent matting, against the answers of the torch network."""

import json
import shutil
from pathlib import Path

import av
import numpy as np
import onnx
import pytest
from onnxruntime.transformers.float16 import convert_float_to_float16
from PIL import Image
from websockets.sync.client import connect

import segserve
from parts.graphs import NORMALIZE, Net
from parts.pictures import decode, encode, flat
from parts.server import cli

FIXTURE = Path(__file__).parents[1] / "fixtures/recurrent-matting"


def frames_of(clip):
    with av.open(FIXTURE / f"clips/{clip}.mkv") as video:
        return [frame.to_ndarray(format="rgb24") for frame in video.decode(video=0)]


def expected(clip, name, index):
    return np.array(Image.open(FIXTURE / f"expected/{clip}/{name}-{index:02}.png")).astype(int)


def alpha_error(cutouts, clip):
    return max(abs(each[..., 3] - expected(clip, "pha", i)).max() for i, each in enumerate(cutouts))


def cutouts(model, frames, **options):
    return [result.cutout for result in model.frames(frames, output="cutout", **options)]


def folder_with(folder, serve=""):
    folder.mkdir(exist_ok=True)
    shutil.copy(FIXTURE / "model.onnx", folder)
    (folder / "serve.yaml").write_text(serve)
    return folder


@pytest.fixture(scope="module")
def model():
    return segserve.load(FIXTURE)


@pytest.mark.parametrize(("clip", "ratio"), [("wide", 0.5), ("tall", None), ("large", None)])
def test_alpha_and_colours_are_the_frameworks(model, clip, ratio):
    results = cutouts(model, FIXTURE / f"clips/{clip}.mkv", downsample_ratio=ratio)
    assert alpha_error(results, clip) <= 1
    last = results[-1]
    colours = expected(clip, "fgr", len(results) - 1)
    assert abs(last[..., :3] - colours)[last[..., 3] > 0].max() <= 1


def test_a_new_background_is_mixed_with_fgr_and_a_blurred_one_comes_from_the_frame(model):
    frames = frames_of("tall")
    alpha = expected("tall", "pha", 11)[..., None] / 255
    on_white = alpha * expected("tall", "fgr", 11) + (1 - alpha) * 255
    assert abs(cutouts(model, frames, background="white")[-1] - on_white).max() <= 2
    plain = flat((40, 90, 140), 91, 123)
    behind = model.segment(plain, output="cutout").cutout[..., 3] == 0
    blurred = model.segment(plain, output="cutout", background="blur").cutout
    assert behind.mean() > 0.5 and (blurred == plain)[behind].all()


def test_a_still_image_is_a_first_frame(model):
    for _ in range(2):
        assert (
            alpha_error([model.segment(frames_of("tall")[0], output="cutout").cutout], "tall") <= 1
        )


def test_the_state_resets_when_the_size_changes(model):
    results = cutouts(model, frames_of("wide")[:3] + frames_of("tall"))
    assert alpha_error(results[3:], "tall") <= 1


def test_two_videos_at_once_share_no_state(model):
    frames = frames_of("tall")
    both = zip(model.frames(frames[::-1]), model.frames(frames, output="cutout"), strict=True)
    assert alpha_error([result.cutout for _, result in both], "tall") <= 1


def test_serve_yaml_sets_the_ratio_and_a_request_overrides_it(tmp_path):
    model = segserve.load(folder_with(tmp_path, "downsample_ratio: 0.5\nlabels: [disc]"))
    assert [each.name for each in model.classes] == ["background", "disc"]
    assert alpha_error(cutouts(model, frames_of("wide")), "wide") <= 1
    assert alpha_error(cutouts(model, frames_of("tall"), downsample_ratio=1), "tall") <= 1


def test_a_float16_export_keeps_its_float32_ratio(tmp_path):
    graph = onnx.load(FIXTURE / "model.onnx")
    graph = convert_float_to_float16(graph, keep_io_types=["downsample_ratio"])
    assert graph.graph.input[0].type.tensor_type.elem_type == onnx.TensorProto.FLOAT16
    onnx.save(graph, tmp_path / "model.onnx")
    assert alpha_error(cutouts(segserve.load(tmp_path), frames_of("tall")), "tall") <= 2


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"tile": 32}, "tile does not apply"),
        ({"flip": "both"}, "flip does not apply"),
        ({"downsample_ratio": 0.01}, "leaves no pixel"),
    ],
)
def test_options_that_cannot_work_are_refused(model, options, words):
    with pytest.raises(segserve.SegserveError, match=words):
        model.segment(flat(0), **options)


def test_a_config_that_would_be_ignored_is_refused(tmp_path):
    with pytest.raises(segserve.SegserveError, match=r"tile in serve\.yaml"):
        segserve.load(folder_with(tmp_path / "tiled", "tile: 64"))
    with pytest.raises(segserve.SegserveError, match="needs no config"):
        segserve.load(folder_with(Net().save(tmp_path / "normalised", [NORMALIZE])))


def test_other_models_refuse_a_ratio(tmp_path):
    with pytest.raises(segserve.SegserveError, match="downsample_ratio does not apply"):
        segserve.load(Net().mix().save(tmp_path)).segment(flat(0), downsample_ratio=0.5)
    with pytest.raises(segserve.SegserveError, match="only to recurrent"):
        segserve.load(Net().mix().save(tmp_path, downsample_ratio=0.5))


@pytest.mark.slow
def test_it_is_added_with_no_flags_and_each_connection_has_its_own_state(serve, tmp_path):
    graph = FIXTURE / "model.onnx"
    assert json.loads(cli("inspect", graph, "--json").stdout)["problem"] is None
    Net().mix([[4, 0, 0]]).save(tmp_path / "disc/1", labels=["ground", "disc"])
    cli("add", graph, "--name", "disc", "--version", "next", "--store", tmp_path)
    server = serve(tmp_path)
    listed = server.model("disc")
    assert listed["task"] == "semantic" and "downsample_ratio" in listed["options"]
    assert listed["classes"][1]["name"] == "disc"
    url = f"ws://127.0.0.1:{server.port}/stream?output=cutout"
    frames = frames_of("tall")
    results = []
    with connect(url, proxy=None) as one, connect(url, proxy=None) as other:
        for frame, unrelated in zip(frames, frames[::-1], strict=True):
            other.send(encode(unrelated))
            one.send(encode(frame))
            results.append(decode(one.recv(60)))
            other.recv(60)
    assert alpha_error(results, "tall") <= 1
