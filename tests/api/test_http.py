"""What HTTP itself promises: HEAD, Allow and Accept, and bodies under the wrong Content-Type."""

import json
import socket
import time

import httpx
import pytest

from parts.pictures import b64, encode, flag
from parts.server import refused

FILE = encode(flag()[0])
TEXT = b64(FILE)
JSON = json.dumps({"model": "rgb", "image": TEXT})
FORM = httpx.Request("POST", "/", files={"image": FILE}).read()
CHROME = "text/html,application/xhtml+xml,application/xml;q=0.9,image/avif,image/webp,*/*;q=0.8"
JAVA = "text/html, image/gif, image/jpeg, *; q=.2, */*; q=.2"
UNLISTED = ["/", "/docs", "/openapi.json", "/static/page.js", "/v2/models/rgb/versions/1/ready"]


def paths(server, method):
    listed = server.get("/openapi.json").json()["paths"]
    return [path.replace("{name}", "rgb") for path in listed if method in listed[path]]


def test_head_gives_the_status_and_headers_of_get(server):
    for path in [*paths(server, "get"), *UNLISTED, "/models/absent", "/v2/models/broken/ready"]:
        got, head = server.get(path), server.http.head(path)
        assert head.status_code == got.status_code, path
        assert head.headers["content-type"] == got.headers["content-type"]
        assert path == "/metrics" or int(head.headers["content-length"]) == len(got.content)


@pytest.mark.parametrize("path", ["/models", "/static/swagger-ui.js", "/segment"])
def test_head_sends_no_body(server, path):
    with socket.create_connection(("127.0.0.1", server.port)) as connection:
        connection.sendall(f"HEAD {path} HTTP/1.1\r\nHost: x\r\nConnection: close\r\n\r\n".encode())
        assert connection.makefile("rb").read().partition(b"\r\n\r\n")[1:] == (b"\r\n\r\n", b"")


@pytest.mark.parametrize("offer", ["h2c", "h2c, TLS/1.2"])
def test_offer_to_upgrade_loses_no_body_wherever_the_packets_end(server, offer):
    head = (
        f"POST /segment?model=rgb HTTP/1.1\r\nHost: x\r\nUpgrade: {offer}\r\n"
        f"Connection: Upgrade, HTTP2-Settings\r\nContent-Length: {len(FILE)}\r\n\r\n"
    ).encode()
    both = 2 * (head + FILE) + b"GET /livez HTTP/1.1\r\nHost: x\r\nConnection: close\r\n\r\n"
    for cut in (10, head.index(b"h2c") + 1, len(head) - 3, len(head), len(head) + 5):
        with socket.create_connection(("127.0.0.1", server.port), timeout=60) as connection:
            connection.sendall(both[:cut])
            time.sleep(0.05)
            connection.sendall(both[cut:])
            assert connection.makefile("rb").read().count(b"HTTP/1.1 200 OK") == 3


def test_allow_names_exactly_the_methods_that_work(server):
    for path in [*paths(server, "get"), *paths(server, "post"), *UNLISTED]:
        replies = {m: server.http.request(m, path) for m in ("GET", "HEAD", "POST", "PUT")}
        working = ", ".join(m for m, reply in replies.items() if reply.status_code != 405)
        assert {r.headers["allow"] for r in replies.values() if r.status_code == 405} == {working}


@pytest.mark.parametrize(
    ("accept", "output", "wanted"),
    [
        ("image/png;q=0.5, application/json", "mask", "application/json"),
        ("application/json;q=0.4, application/x-npy; Q=0.9", "mask", "application/x-npy"),
        ("application/json;charset=utf-8;q=.1, image/png;q=.2", "mask", "image/png"),
        ("application/json, */*;q=0.1", "mask", "application/json"),
        ("application/json, text/plain", "mask", "application/json"),
        ("application/*", "mask", "application/json"),
        ("application/geo+json", "mask", "application/json"),
        ("image/png;q=0, */*", "mask", "application/json"),
        ("image/png;q=0", "mask", "application/json"),
        ("application/json;q=0", "mask", "image/png"),
        ("application/json, image/png", "mask", "image/png"),
        ("application/json;q=nan", "mask", "application/json"),
        ("image/png, application/x-npy;q=0.5", "probabilities", "application/x-npy"),
        ("application/json", "overlay", "image/png"),
        *((usual, "mask", "image/png") for usual in ("", "*/*", ";,", "text/csv", CHROME, JAVA)),
        *((usual, "overlay", "image/png") for usual in ("*/*", "image/*", CHROME, JAVA)),
        (CHROME, "probabilities", "application/json"),
    ],
)
def test_reply_has_the_most_wanted_type_that_holds_the_result(server, accept, output, wanted):
    reply = server.segment(FILE, "rgb", {"accept": accept}, output=output)
    assert reply.headers["content-type"] == wanted


@pytest.mark.parametrize(
    ("sent", "cause"),
    [
        ({"content": JSON, "headers": {"content-type": "text/plain;charset=UTF-8"}}, "is JSON"),
        ({"content": json.dumps({"image": TEXT}, indent=2)}, "is JSON"),
        ({"data": {"image": TEXT}}, "URL-encoded form"),
        ({"data": {"model": "rgb", "image": TEXT}}, "URL-encoded form"),
        ({"content": TEXT}, "is base64"),
        ({"content": json.dumps(TEXT)}, "is base64"),
        ({"content": f"data:image/png;base64,{TEXT}"}, "data URL"),
        ({"files": {"image": (None, f"data:image/png;base64,{TEXT}")}}, "data URL"),
        ({"files": {"image": (None, TEXT)}}, "is base64"),
        ({"files": {"image": (None, "photos/cat.jpg")}}, "file's name"),
        ({"files": {"image": (None, "http://127.0.0.1/cat.jpg")}}, "does not fetch"),
        ({"content": FORM}, "multipart form"),
    ],
    ids=range(12),
)
def test_text_in_place_of_the_file_is_named_as_what_it_is(server, sent, cause):
    refused(server.post("/segment", **sent), 415, "not_an_image", cause, "application/json")


def test_other_protocols_name_base64_too(server):
    assert "is base64" in server.post("/hf/rgb", content=TEXT).json()["error"]
    bare = {"Inference-Header-Content-Length": "0"}
    reply = server.post("/v2/models/rgb/infer", content=TEXT, headers=bare)
    assert "is base64" in reply.json()["error"]
