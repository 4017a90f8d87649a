"""Other servers' protocols, as their documented requests make them. test_clients.py has the SDKs."""

import base64
import gzip
import json
import struct
import uuid
import zlib

import numpy as np
import pytest

from parts import GOLDEN, PORTRAIT
from parts.graphs import NORMALIZE, Net, resize
from parts.pictures import b64, clouds, decode, encode, flag
from parts.server import Server

FILE = (GOLDEN / "images/chelsea.png").read_bytes()
LENGTH = "Inference-Header-Content-Length"


@pytest.fixture(scope="module")
def single():
    server = Server(GOLDEN / "models/fixed_resize", "--max-upload-mb", 2, "--max-response-mb", 1)
    yield server
    server.stop()


def binary(file=FILE, size=None, inner=None, **changes):
    tensor = {"name": "image", "shape": [1], "datatype": "BYTES"} | changes
    tensor["parameters"] = {"binary_data_size": len(file) + 4 if size is None else size}
    head = json.dumps({"inputs": [tensor], "parameters": {"binary_data_output": True}}).encode()
    element = struct.pack("<I", len(file) if inner is None else inner) + file
    return {"content": head + element, "headers": {LENGTH: str(len(head))}}


def test_fastdeploy_result_is_json_in_a_string(single):
    reply = single.post("/fd/fixed_resize", json={"data": {"image": b64(FILE)}, "parameters": {}})
    assert json.loads(reply.json()["result"]) == {
        "label_map": single.result(FILE).ravel().tolist(),
        "score_map": [],
        "shape": [300, 451],
        "contain_score_map": False,
    }


@pytest.mark.parametrize("name", ["ppliteseg", "", "fixed_resize@2"])
def test_fastdeploy_answers_for_no_name_but_the_only_models(single, name):
    assert single.post(f"/fd/{name}", json={"data": {"image": b64(FILE)}}).status_code == 404


def test_fastdeploy_errors(server):
    good = {"data": {"image": b64(FILE)}}
    assert server.post("/fd/rgb", json=good | {"more": 1}).json()["detail"][0]["loc"] == [
        "body",
        "more",
    ]
    assert "portrait" in server.post("/fd/ppliteseg", json=good).json()["detail"]
    assert "256 classes" in server.post("/fd/wide", json=good).json()["detail"]


def test_paddlex_envelope(single):
    reply, mask = (
        single.post("/semantic-segmentation", json={"image": b64(FILE), "unknown": 1}).json(),
        single.result(FILE),
    )
    result = reply.pop("result")
    assert uuid.UUID(reply.pop("logId")) and reply == {"errorCode": 0, "errorMsg": "Success"}
    assert (result["labelMap"], result["size"]) == (mask.ravel().tolist(), [300, 451])
    colors = np.array([c["color"] for c in single.model("fixed_resize")["classes"]])
    assert np.abs(decode(base64.b64decode(result["image"])) - colors[mask]).mean() < 8
    plain = single.post("/semantic-segmentation", json={"image": b64(FILE), "visualize": "false"})
    assert plain.json()["result"].keys() == {"labelMap", "size"}
    assert single.get("/health").json()["errorMsg"] == "Healthy"


def test_paddlex_target_size_keeps_the_ratio_and_rounds_up_to_32(tmp_path, serve):
    for name, steps in {"asked": [resize(8, 8)], "sized": [resize(96, 64)], "whole": []}.items():
        Net().mix().save(tmp_path / name, [*steps, NORMALIZE])
    server, file = serve(tmp_path, "--default-model", "asked"), encode(clouds(200, 120))
    for target, twin in ((60, None), ([90, 60], "sized"), (-1, "whole"), ([-1, -1], "whole")):
        labels = server.post(
            "/semantic-segmentation", json={"image": b64(file), "targetSize": target}
        ).json()["result"]["labelMap"]
        same = [
            name
            for name in ("asked", "sized", "whole")
            if labels == server.result(file, name).ravel().tolist()
        ]
        assert same == ([twin] if twin else [])


@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        ({}, 422, '"loc":"body.image"'),
        ({"image": "http://127.0.0.1/a.jpg"}, 422, "fetches no URLs"),
        ({"image": b64(FILE), "targetSize": 0}, 422, "targetSize"),
        ({"image": b64(encode(flag(65_535, 1)[0]))}, 422, "visualize"),
        ({"image": "AAAA😀"}, 400, "base64"),
        ({"image": b64(b"text")}, 415, "not an image"),
        ({"image": b64(encode(flag(1000, 1000)[0]))}, 413, "max_response_mb"),
    ],
)
def test_paddlex_errors_use_its_envelope(single, body, status, words):
    reply = single.post("/semantic-segmentation", json=body | {"logId": "mine"})
    error = reply.json()
    assert words in error.pop("errorMsg")
    assert (reply.status_code, error) == (status, {"logId": "mine", "errorCode": status})


def test_paddlex_needs_a_default_among_several_models(server):
    assert (
        "--default-model"
        in server.post("/semantic-segmentation", json={"image": b64(FILE)}).json()["errorMsg"]
    )
    assert server.get("/semantic-segmentation").json()["errorCode"] == 405


def test_hugging_face_gets_a_mask_for_each_class_present(server):
    image, ids = flag()
    segments = server.post("/hf/rgb", content=encode(image[:40])).json()
    assert [(s["label"], s["score"]) for s in segments] == [("red", None), ("green", None)]
    assert (decode(base64.b64decode(segments[1]["mask"])) == 255 * (ids[:40] == 1)).all()
    asked = {"inputs": b64(FILE), "parameters": {"subtask": "instance"}}
    assert "semantic" in server.post("/hf/rgb", json=asked).json()["error"]


def test_v2_json_with_options_and_two_outputs(server):
    request = {
        "id": "r1",
        "inputs": [{"name": "image", "shape": [1], "datatype": "BYTES", "data": [b64(FILE)]}],
        "outputs": [{"name": "probabilities"}, {"name": "mask"}],
        "parameters": {"size": "model", "classes": "3,1", "priority": 1},
    }
    reply = server.post("/v2/models/fixed_resize/versions/1/infer", json=request).json()
    assert (reply["model_name"], reply["id"]) == ("fixed_resize", "r1")
    for output in reply["outputs"]:
        wanted = server.result(
            FILE, "fixed_resize", output=output["name"], format="npy", size="model", classes="3,1"
        )
        assert (np.array(output["data"], wanted.dtype).reshape(output["shape"]) == wanted).all()


def test_v2_bare_body_and_deflate(single):
    packed = binary()
    packed["content"] = zlib.compress(packed["content"])
    packed["headers"]["content-encoding"] = "deflate"
    for request in (packed, {"content": FILE, "headers": {LENGTH: "0"}}):
        reply = single.post("/v2/models/fixed_resize/infer", **request)
        assert reply.content[int(reply.headers[LENGTH]) :] == single.result(FILE).tobytes()


@pytest.mark.parametrize(
    ("request_", "status"),
    [
        (binary(size=10), 400),
        (binary(size=10**9), 400),
        (binary(size="many"), 400),
        (binary(inner=3), 400),
        (binary(inner=2**32 - 1), 400),
        (binary(data=["also"]), 400),
        (binary() | {"headers": {LENGTH: "-1"}}, 400),
        (binary() | {"headers": {LENGTH: "7"}}, 400),
        (binary() | {"headers": {LENGTH: "9" * 5000}}, 400),
        (binary() | {"headers": {}}, 400),
        (binary(datatype="FP32"), 422),
        (binary(shape=[2]), 422),
        (binary(name="x"), 422),
        (binary(b"text"), 415),
        ({"content": b"junk", "headers": {"content-encoding": "gzip"}}, 400),
        ({"content": gzip.compress(FILE)[:999], "headers": {"content-encoding": "gzip"}}, 400),
        ({"content": gzip.compress(bytes(1 << 26)), "headers": {"content-encoding": "gzip"}}, 413),
    ],
    ids=range(17),
)
def test_v2_malformed_body_is_a_4xx_in_its_own_shape(single, request_, status):
    reply = single.post("/v2/models/fixed_resize/infer", **request_)
    assert (reply.status_code, list(reply.json())) == (status, ["error"])


def test_v2_states(server):
    assert server.get("/v2/models/broken/ready").json() == {"name": "broken", "ready": False}
    assert server.get("/v2/models/rgb/versions/2").status_code == 404
    index = {m["name"]: m["state"] for m in server.post("/v2/repository/index").json()}
    assert (index["rgb"], index["broken"]) == ("READY", "UNAVAILABLE")
    ready = server.post("/v2/repository/index", json={"ready": True}).json()
    assert {model["name"] for model in ready} == index.keys() - {"broken"}


def test_every_protocol_has_the_key_and_the_metrics(serve):
    server = serve(PORTRAIT, "--api-key", "k")
    for path, key, request in (
        ("/fd/portrait", "detail", {"json": {"data": {"image": b64(FILE)}}}),
        ("/hf/portrait", "error", {"content": FILE}),
        ("/semantic-segmentation", "errorMsg", {"json": {"image": b64(FILE)}}),
        ("/v2/models/portrait/infer", "error", binary()),
    ):
        server.http.headers["x-api-key"] = "wrong"
        assert "API key" in server.post(path, **request).json()[key]
        server.http.headers["x-api-key"] = "k"
        assert server.post(path, **request).status_code == 200
    assert server.metric("segserve_requests_total", model="portrait", status="200") == 4
