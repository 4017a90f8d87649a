"""Each protocol honours an option of /segment, or refuses it and says why."""

import base64
import json

import numpy as np
import pytest

from parts.graphs import NORMALIZE, Net, resize
from parts.pictures import b64, clouds, decode, encode
from parts.server import Server
from segserve.options import Options

FILE = encode(clouds(90, 70, cell=6))
TEXT = b64(FILE)
TENSOR = {"name": "image", "shape": [1], "datatype": "BYTES", "data": [TEXT]}
# Each has what the option needs beside it, then the option itself.
DECIDING = {
    "bands": {"bands": "3,2,1"},
    "range": {"range": "100,140"},
    "roi": {"roi": "5,9,40,30"},
    "size": {"size": "model"},
    "tile": {"tile": 32},
    "stride": {"tile": 32, "stride": 17},
    "blend": {"tile": 30, "stride": 17, "blend": "smooth"},
    "flip": {"flip": "both"},
    "scales": {"scales": "0.5,1"},
    "min_area": {"min_area": 30},
    "connectivity": {"min_area": 10, "connectivity": 8},
}
SHAPING = {
    "model": "other",
    "output": "regions",
    "format": "tiff",
    "encoding": "array",
    "palette": False,
    "simplify": 2,
    "crs": "wgs84",
    "background": "white",
    "opacity": 0.9,
    "defringe": True,
    "background_image": "a",
}
OF_OTHER_TASKS = {
    "min_score": 0.5,
    "iou": 0.5,
    "points": "1,1",
    "negative_points": "1,1",
    "boxes": "1,1,2,2",
    "grid": 4,
    "min_stability": 0.5,
    "smooth": 0.5,
    "downsample_ratio": 0.5,
}
SELECTING = {"classes": "1", "threshold": 0.9}
OF_OTHER_IMAGES = ("page", "pixel_size")


@pytest.fixture(scope="module")
def single(tmp_path_factory):
    folder = tmp_path_factory.mktemp("store") / "m"
    server = Server(Net().mix().shrink(4).enlarge().save(folder, [resize(62, 50), NORMALIZE]))
    yield server
    server.stop()


def v2_labels(reply):
    return np.reshape(reply["outputs"][0]["data"], reply["outputs"][0]["shape"])


def paddlex_labels(reply):
    return np.reshape(reply["result"]["labelMap"], reply["result"]["size"])


def fastdeploy_labels(reply):
    result = json.loads(reply["result"])
    return np.reshape(result["label_map"], result["shape"])


def hub_labels(reply):
    planes = {s["label"][-1]: decode(base64.b64decode(s["mask"])) // 255 for s in reply}
    return sum(int(label) * plane for label, plane in planes.items())


PROTOCOLS = {
    "/v2/models/m/infer": (lambda more: {"inputs": [TENSOR], "parameters": more}, v2_labels),
    "/semantic-segmentation": (lambda more: {"image": TEXT, **more}, paddlex_labels),
    "/fd/m": (lambda more: {"data": {"image": TEXT}, "parameters": more}, fastdeploy_labels),
    "/hf/m": (lambda more: {"inputs": TEXT, "parameters": more}, hub_labels),
}


def both_ways(server, path, options):
    body = PROTOCOLS[path][0]
    return server.post(path, json=body(options)), server.post(path, json=body({}), params=options)


def test_no_option_is_left_out_here():
    assert {*DECIDING, *SHAPING, *SELECTING, *OF_OTHER_IMAGES, *OF_OTHER_TASKS} == set(
        Options.model_fields
    )


@pytest.mark.parametrize("name", OF_OTHER_IMAGES)
def test_option_that_does_not_suit_the_image_is_refused_as_by_segment(single, name):
    detail = single.segment(FILE, **{name: 2}).json()["detail"]
    for path in PROTOCOLS:
        for reply in both_ways(single, path, {name: 2}):
            assert reply.status_code == 422 and detail in reply.text, path


@pytest.mark.parametrize("name", DECIDING)
def test_option_that_decides_labels_gives_the_mask_of_segment(single, name):
    options = DECIDING[name]
    wanted = single.result(FILE, **options)
    without = single.result(FILE, **{key: options[key] for key in options if key != name})
    assert not np.array_equal(wanted, without)
    for path, (_, labels) in PROTOCOLS.items():
        for reply in both_ways(single, path, options):
            assert np.array_equal(labels(reply.json()), wanted), path


@pytest.mark.parametrize("path", PROTOCOLS)
def test_option_that_shapes_the_reply_is_refused_by_name(single, path):
    fixed = path in ("/semantic-segmentation", "/fd/m")
    for name, value in (SHAPING | OF_OTHER_TASKS | (SELECTING if fixed else {})).items():
        for reply in both_ways(single, path, {name: value}):
            assert reply.status_code == 422 and name in reply.text, name


def test_bare_bodies_take_options_from_the_query(single):
    segments = single.post("/hf/m?classes=1&threshold=0.9&trace=7", content=FILE).json()
    wanted = single.result(FILE, classes=1, threshold=0.9)
    assert len(segments) == 1 and (hub_labels(segments) * 255 == wanted).all()
    bare = {"Inference-Header-Content-Length": "0"}
    reply = single.post("/v2/models/m/infer?output=confidence", content=FILE, headers=bare)
    assert reply.content.endswith(single.result(FILE, output="confidence", format="npy").tobytes())


def test_hugging_faces_own_threshold_still_changes_nothing(single):
    reply = single.post("/hf/m", json={"inputs": TEXT, "parameters": {"threshold": 0.9}})
    assert (hub_labels(reply.json()) == single.result(FILE)).all()
