"""/stream, through a real WebSocket client."""

import base64
import io
import json
import shutil

import numpy as np
import pytest
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from parts import graphs
from parts.graphs import Net
from parts.pictures import clouds, decode, encode, flat
from parts.server import Server, refused, wait_for

RED, GREEN, BLUE = (encode(flat(color)) for color in np.eye(3) * 255)
KEY = "s3cret/ключ"
ALLOWED = "https://app.example"


def stream(server, query="", **options):
    url = f"ws://127.0.0.1:{server.port}/stream?{query}"
    return connect(url, proxy=None, max_size=None, **options)


def ask(socket, message):
    socket.send(message)
    return socket.recv(60)


def code_of(reply):
    return json.loads(reply)["code"] if isinstance(reply, str) else None


def close_code(socket):
    with pytest.raises(ConnectionClosed) as closed:
        socket.recv(60)
    return closed.value.rcvd.code


def refusal(server, query="", **options):
    with pytest.raises(InvalidStatus) as error:
        stream(server, query, **options).close()
    response = error.value.response
    return response.status_code, json.loads(response.body)["code"]


def begin_message(socket, length, sent):
    """The start of a binary message, masked with zeros."""
    socket.socket.sendall(b"\x82\xff" + length.to_bytes(8) + bytes(4 + sent))


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """A server with room for two streams, whose only model takes a while over a large frame."""
    store = tmp_path_factory.mktemp("small")
    graphs.slow(20).save(store / "slow")
    running = Server(store, "--threads", 1, "--max-queue", 1, "--max-upload-mb", 4)
    yield running
    running.stop()


@pytest.mark.parametrize(
    "options", [{}, {"output": "polygons"}, {"format": "json"}, {"output": "probabilities"}]
)
def test_a_frame_gets_the_reply_of_segment(server, options):
    frame = encode(clouds(400, 300))  # Its probabilities are sent in several parts.
    expected = server.segment(frame, "multi", **options)
    query = "&".join(f"{name}={value}" for name, value in options.items())
    with stream(server, f"model=multi&{query}") as socket:
        is_json = "json" in expected.headers["content-type"]
        assert ask(socket, frame) == (expected.text if is_json else expected.content)


def test_a_bad_message_gets_its_problem_and_the_stream_goes_on(server):
    def counted(status):
        return server.metric("segserve_requests_total", route="/stream", model="rgb", status=status)

    before = counted("200"), counted("415")
    with stream(server, "model=rgb") as socket:
        assert code_of(ask(socket, b"no picture")) == "not_an_image"
        assert code_of(ask(socket, b"")) == "not_an_image"
        assert code_of(ask(socket, "hello")) == "malformed_request"
        assert (decode(ask(socket, [BLUE[:20], BLUE[20:]])) == 2).all()
    assert (counted("200"), counted("415")) == (before[0] + 1, before[1] + 2)
    wait_for(lambda: "GET /stream status=101" in server.log)


def test_each_message_of_a_flood_gets_one_reply_in_order(server):
    with stream(server, "model=rgb", max_queue=None) as socket:
        for index in range(600):
            socket.send((RED, GREEN, BLUE)[index % 3])
        replies = [socket.recv(60) for _ in range(600)]
        assert (decode(ask(socket, GREEN)) == 1).all()
    for index, reply in enumerate(replies):
        if isinstance(reply, str):
            assert code_of(reply) == "frame_dropped"
            assert json.loads(reply)["request_id"].endswith(f"/{index}")
        else:
            assert (decode(reply) == index % 3).all()
    assert isinstance(replies[0], bytes) and isinstance(replies[-1], bytes)


def test_only_the_newest_frame_waits(small):
    with stream(small) as socket:
        for width in (600, 10, 20, 30):
            socket.send(encode(flat(0, width, 600)))
        first, second, third, last = (socket.recv(60) for _ in range(4))
    assert (code_of(second), code_of(third)) == ("frame_dropped", "frame_dropped")
    assert (decode(first).shape, decode(last).shape) == ((600, 600), (600, 30))


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ("model=none", (404, "unknown_model")),
        ("model=rgb&tile=x", (422, "invalid_option")),
        ("model=rgb&opacity=1", (422, "invalid_option")),
        ("model=rgb&format=mp4", (422, "invalid_option")),
        ("model=labels&smooth=0.5", (422, "invalid_option")),
    ],
)
def test_a_bad_query_is_refused_once(server, query, expected):
    assert refusal(server, query) == expected
    with stream(server, query, origin=server.url) as in_browser:
        assert code_of(in_browser.recv(60)) == expected[1]
        assert close_code(in_browser) == 1008


def test_plain_http_is_told_of_the_upgrade(server):
    refused(server.get("/stream"), 400, "malformed_request", "WebSocket")


def test_the_key_and_the_origin_are_checked(serve, work):
    server = serve(work / "model_store", "--cors-origins", ALLOWED, env={"SEGSERVE_API_KEY": KEY})
    offer = ["segserve", "key." + base64.urlsafe_b64encode(KEY.encode()).decode().rstrip("=")]
    assert refusal(server) == refusal(server, "api_key=s3cret") == (401, "unauthorized")
    assert refusal(server, subprotocols=["segserve", "key.a"]) == (401, "unauthorized")
    for origin in ("https://other.example", "null", "http://127.0.0.1:1", f"{ALLOWED}.other"):
        assert refusal(server, subprotocols=offer, origin=origin) == (403, "forbidden_origin")
    for origin in (None, server.url, ALLOWED):
        with stream(server, subprotocols=offer, origin=origin) as socket:
            assert socket.subprotocol == "segserve"
            assert (decode(ask(socket, GREEN)) == 1).all()
    with stream(server, origin=server.url) as socket:
        assert code_of(socket.recv(60)) == "unauthorized"
    assert "s3cret" not in server.log


def test_connections_are_bounded_and_idle_ones_hold_nothing(small):
    with stream(small) as first, stream(small):
        ask(first, RED)
        assert refusal(small) == (503, "busy")
        assert small.segment(RED).status_code == 200
        wait_for(lambda: small.metric("segserve_reserved_bytes") == 0)


def test_an_unfinished_message_counts_until_its_client_leaves(small):
    with stream(small) as socket:
        begin_message(socket, 3_000_000, 2_000_000)
        wait_for(lambda: small.metric("segserve_reserved_bytes") >= 2_000_000)
        socket.close_socket()
    wait_for(lambda: small.metric("segserve_reserved_bytes") == 0)


def test_a_message_over_the_upload_limit_closes_the_stream(small):
    with stream(small) as socket:
        begin_message(socket, 5_000_000, 100)
        assert close_code(socket) == 1009


def test_a_client_that_leaves_cancels_its_frames(small):
    def left():
        return small.metric("segserve_requests_total", route="/stream", status="499")

    before = left()
    with stream(small) as socket:
        socket.send(encode(flat(0, 1200, 1200)))
        socket.send(RED)
        wait_for(lambda: small.metric("segserve_requests_running") == 1)
    wait_for(lambda: left() == before + 2 and small.metric("segserve_reserved_bytes") == 0)


def test_each_connection_smooths_by_itself(server):
    query = "model=one&output=probabilities&format=npy&smooth=0.75"
    red, blue = (
        server.result(frame, "one", output="probabilities", format="npy") for frame in (RED, BLUE)
    )
    with stream(server, query) as one, stream(server, query) as other:
        ask(one, RED)
        assert np.allclose(np.load(io.BytesIO(ask(other, BLUE))), blue, atol=1e-6)
        ask(one, b"a frame that fails")
        second = np.load(io.BytesIO(ask(one, BLUE)))
    assert np.allclose(second, 0.75 * red + 0.25 * blue, atol=1e-6)


@pytest.mark.slow
def test_stalled_clients_are_dropped_and_states_are_bounded(serve, tmp_path):
    Net().shrink(10).mix(np.arange(900).reshape(300, 3) / 900).enlarge().save(tmp_path / "many")
    server = serve(tmp_path, "--timeout", 3, "--max-memory-mb", 900)
    with stream(server) as writing, stream(server, "output=probabilities", max_queue=0) as reading:
        begin_message(writing, 1_000_000, 500_000)
        reading.send("This reply fills the client's queue, so that it reads no further.")
        reading.send(encode(flat(0, 200, 200)))
        wait_for(lambda: server.metric("segserve_reserved_bytes") > 40e6)
        assert code_of(writing.recv(60)) == "stalled_upload"
        wait_for(lambda: server.metric("segserve_reserved_bytes") == 0)
        reading.close_timeout = 0
    with stream(server, "smooth=0.5") as one, stream(server, "smooth=0.5") as other:
        assert code_of(ask(one, encode(flat(0, 600, 600)))) == "memory_limit"
        frame = encode(flat(0, 370, 370))
        assert code_of(ask(one, frame)) is None
        assert code_of(ask(other, frame)) == "busy"


@pytest.mark.full
def test_an_unfinished_message_gives_way_to_work_that_needs_its_memory(serve, tmp_path):
    Net().shrink(10).mix(np.arange(900).reshape(300, 3) / 900).enlarge().save(tmp_path / "many")
    server = serve(tmp_path, "--max-memory-mb", 700)
    with stream(server) as holding, stream(server, "smooth=0.5") as working:
        begin_message(holding, 130_000_000, 129_000_000)
        wait_for(lambda: server.metric("segserve_reserved_bytes") > 380e6)
        assert code_of(ask(working, encode(flat(0, 350, 350)))) is None
        assert code_of(holding.recv(60)) == "busy"
        assert close_code(holding) == 1013
    assert server.peak_mb < 700


@pytest.mark.slow
def test_a_connection_keeps_its_version_through_a_rollout(serve, tmp_path):
    Net().mix().save(tmp_path / "store/road/1")
    Net().mix(np.eye(3)[::-1]).save(tmp_path / "next")
    server = serve(tmp_path / "store")
    with stream(server) as old:
        shutil.move(tmp_path / "next", tmp_path / "store/road/2")
        shutil.rmtree(tmp_path / "store/road/1")
        wait_for(lambda: server.segment(RED).headers.get("x-model-version") == "2")
        with stream(server) as new:
            assert new.response.headers["x-model-version"] == "2"
            assert (decode(ask(new, RED)) == 2).all()
        assert (decode(ask(old, RED)) == 0).all()


@pytest.mark.slow
@pytest.mark.parametrize("workers", [1, 2])
def test_sigterm_answers_the_frames_under_way(serve, tmp_path, workers):
    graphs.slow(20).save(tmp_path / "slow")
    server = serve(tmp_path, "--workers", workers)
    with stream(server) as busy, stream(server) as idle:
        busy.send(encode(flat(0, 1000, 1000)))
        busy.send(RED)
        assert busy.ping().wait(60)  # The server has then read both.
        server.process.terminate()
        assert [decode(busy.recv(60)).shape for _ in range(2)] == [(1000, 1000), (24, 32)]
        assert close_code(busy) == close_code(idle) == 1012
    assert server.process.wait(60) == 0
