"""POST /segment: the ways in, options and errors."""

import base64
import gzip
import http.client
import json
import re
from urllib.parse import unquote

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from parts import PORTRAIT
from parts.pictures import b64, clouds, decode, encode, flag
from parts.server import refused
from segserve.options import Options

IMAGE, IDS = flag()
FILE = encode(IMAGE)
WAYS = {
    "form": {"files": {"image": FILE}},
    "form, as file": {"files": {"file": FILE}},
    "raw": {"content": FILE},
    "raw, as curl sends it": {
        "content": FILE,
        "headers": {"content-type": "application/x-www-form-urlencoded"},
    },
    "gzip": {"content": gzip.compress(FILE), "headers": {"content-encoding": "gzip"}},
    "json": {"json": {"image": b64(FILE)}},
    "json with line breaks": {
        "json": {"image": base64.encodebytes(FILE).decode().replace("\n", "\r\n")}
    },
    "data URL": {"json": {"image": f"data:image/png;base64,{b64(FILE)}"}},
    "json with a BOM": {
        "content": json.dumps({"image": b64(FILE)}).encode("utf-8-sig"),
        "headers": {"content-type": "Application/JSON; charset=utf-8"},
    },
}


@pytest.mark.parametrize("way", WAYS)
def test_every_way_of_sending_gives_the_mask(server, way):
    assert (decode(server.post("/segment?model=rgb", **WAYS[way]).content) == IDS).all()


def test_built_in_model_finds_the_astronaut(server):
    mask = server.result((PORTRAIT / "astronaut.jpg").read_bytes(), "portrait")
    face, suit, flag_behind, shuttle = mask[110, 225], mask[350, 200], mask[60, 30], mask[80, 440]
    assert (face, suit, flag_behind, shuttle) == (1, 1, 0, 0)


def test_options_beside_the_image_in_any_case(server):
    form = server.post(
        "/segment",
        files={"image": FILE},
        data={"model": "rgb", "format": "JSON", "classes": "blue, 1"},
    )
    body = server.post(
        "/segment?format=Json", json={"image": b64(FILE), "model": "rgb", "classes": ["blue", 1]}
    )
    assert form.json() == body.json()
    assert [c["name"] for c in form.json()["classes"]] == ["blue", "green"]


def test_form_field_over_a_megabyte_is_read(server):
    file = encode(clouds(700, 700), "BMP")
    assert decode(
        server.post("/segment?model=rgb", files={"image": (None, file)}).content
    ).shape == (700, 700)


def test_client_that_offers_http2_is_served(server):
    connection = http.client.HTTPConnection("127.0.0.1", server.port)
    connection.request(
        "POST",
        "/segment?model=rgb",
        FILE,
        {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c"},
    )
    assert (decode(connection.getresponse().read()) == IDS).all()


@pytest.mark.parametrize(
    ("accept", "options", "wanted"),
    [
        ("application/json", {}, "application/json"),
        ("application/x-npy", {}, "application/x-npy"),
        ("application/json, text/plain, */*", {}, "image/png"),
        ("application/json", {"format": "png"}, "image/png"),
        ("*/*", {"output": "probabilities"}, "application/json"),
        ("*/*", {"output": "probabilities", "classes": "red"}, "image/png"),
        ("image/png", {"output": "polygons"}, "application/geo+json"),
    ],
)
def test_format_follows_accept_only_when_it_names_one_type(server, accept, options, wanted):
    assert (
        server.segment(FILE, "rgb", {"accept": accept}, **options).headers["content-type"] == wanted
    )


def test_reply_names_its_model_request_and_timings(server):
    headers = server.segment(FILE, "道路 1", {"x-request-id": "job-7"}).headers
    assert headers["x-model"].isascii() and unquote(headers["x-model"]) == "道路 1"
    assert headers["x-request-id"] == "job-7"
    stages = re.findall(r"(\w+);dur=[\d.]+", headers["server-timing"])
    assert stages == ["queue", "decode", "preprocess", "infer", "postprocess", "encode"]
    assert re.fullmatch(
        "[0-9a-f]{32}",
        server.segment(FILE, "rgb", {"x-request-id": "<b> x"}).headers["x-request-id"],
    )


def test_models_lists_what_is_in_force(server):
    models = {model["name"]: model for model in server.get("/models").json()["models"]}
    assert models["rgb"] == server.model("rgb")
    assert models["rgb"]["classes"][1] == {"id": 1, "name": "green", "color": [0, 128, 0]}
    assert (models["rgb"]["state"], models["rgb"]["provider"]) == ("ready", "cpu")
    assert [step["type"] for step in models["logits"]["transforms"]] == [
        "ResizeByLong",
        "Padding",
        "Normalize",
    ]
    assert models["fixed_no_resize"]["transforms"][-1] == {
        "type": "StretchToGraph",
        "target_size": [256, 160],
    }
    assert models["broken"].keys() == models["rgb"].keys()


def test_model_must_be_named_and_known(server):
    refused(server.segment(FILE), 422, "invalid_option", "portrait", "rgb")
    for name in ("nope", "../rgb", "RGB"):
        refused(server.segment(FILE, name), 404, "unknown_model", name, "portrait")
    refused(server.get("/models/..%2Frgb"), 404, "unknown_model", "../rgb")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"ouput": "mask"}, 'did you mean "output"'),
        ({"output": "masks"}, "output"),
        ({"threshold": "nan"}, "threshold"),
        ({"threshold": 1.5}, "threshold"),
        ({"classes": "gren"}, 'did you mean "green"'),
        ({"classes": 3}, "0 to 2"),
        ({"scales": "1,3"}, "scales"),
        ({"scales": "1,1,1,1,1,1"}, "scales"),
        ({"tile": 1}, "too small"),
        ({"tile": 32, "stride": 33}, "larger than tile"),
        ({"tile": 512, "stride": 1}, "too much work"),
        ({"stride": 16}, "only with tile"),
        ({"output": "overlay", "format": "npy"}, "use png"),
        ({"output": "probabilities", "format": "png"}, "one class"),
        ({"output": "confidence", "threshold": 0.5}, "threshold"),
        ({"format": "npy", "palette": False}, "palette"),
        ({"format": "png", "encoding": "array"}, "encoding"),
    ],
    ids=str,
)
def test_bad_option_is_a_422_that_names_it(server, options, words):
    refused(server.segment(FILE, "rgb", **options), 422, "invalid_option", words)


@pytest.mark.parametrize(
    ("kind", "body"),
    [
        ("application/json", b"{"),
        ("application/json", b"[1]"),
        ("application/json", b"[" * 50_000),
        ("application/json", b'{"image": 5}'),
        ("application/json", b'{"image": "not base64!"}'),
        ("application/json", b'{"image": "\\ud800"}'),
        ("application/json", b'{"image": [' + b"1," * 200_000 + b"1]}"),
        ("multipart/form-data", b"no boundary"),
        ("multipart/form-data; boundary=b", b"junk"),
        (
            "multipart/form-data; boundary=b",
            b'--b\r\nContent-Disposition: form-data; name="image"\r\n\r\ncut',
        ),
        (
            "multipart/form-data; boundary=b",
            b'--b\r\nContent-Disposition: form-data; name="photo"\r\n\r\nx\r\n--b--',
        ),
    ],
    ids=range(11),
)
def test_malformed_body_is_a_400(server, kind, body):
    refused(server.segment(body, "rgb", {"content-type": kind}), 400, "malformed_request")


def test_urls_are_not_fetched(server):
    reply = server.post("/segment?model=rgb", json={"image": f"{server.url}/static/sample.jpg"})
    refused(reply, 422, "invalid_option", "fetches no URLs")


def test_wrong_route_and_method_are_problems(server):
    refused(server.get("/predict"), 404, "unknown_route")
    refused(server.get("/segment"), 405, "wrong_method", "POST")


words = [
    "mask",
    "probabilities",
    "confidence",
    "overlay",
    "cutout",
    "polygons",
    "png",
    "json",
    "npy",
    "array",
]
words += [
    "none",
    "both",
    "smooth",
    "model",
    "0",
    "1",
    "0.5",
    "16",
    "24x9",
    "1e-9",
    "1,2",
    "inf",
    "unknown",
]
values = st.sampled_from(words) | st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=6),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=2), inner, max_size=1)
    ),
    max_leaves=3,
)


@settings(max_examples=500)
@given(
    st.sampled_from(["rgb", "one", "multi", "labels", "fixed_resize"]),
    st.dictionaries(st.sampled_from(list(Options.model_fields)), values, max_size=2),
)
def test_any_options_give_a_result_or_a_4xx(server, model, options):
    body = json.dumps({"image": b64(FILE), "model": model} | options)
    reply = server.post("/segment", content=body, headers={"content-type": "application/json"})
    unreadable = (400, 415) if "background_image" in options else ()
    assert reply.status_code in (200, 404, 422, *unreadable), reply.text


def test_classes_in_the_query_and_in_a_json_list_add_up(server):
    body = {"image": b64(encode(flag()[0])), "classes": [2], "format": "json"}
    reply = server.post("/segment?model=rgb&classes=1", json=body)
    assert [item["id"] for item in reply.json()["classes"]] == [1, 2]
