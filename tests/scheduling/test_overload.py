"""Limits, bursts, deadlines and clients that misbehave."""

import gzip
import http.client
import json
import socket
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import numpy as np
import psutil
import pytest

from parts import graphs
from parts.graphs import Net
from parts.pictures import RED, clouds, encode, flat
from parts.server import PROVIDER, Server, cli, refused, wait_for
from segserve.system.limits import MB

SMALL, ENDLESS = encode(flat(RED)), encode(flat(RED, 2000, 2000))
FOR_AGES = "/segment?model=slow&tile=256&stride=64"
ON_CPU = PROVIDER == "cpu"


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    root = tmp_path_factory.mktemp("store")
    Net().mix().save(root / "rgb")
    graphs.slow(60 if ON_CPU else 2).save(root / "slow")  # A software GPU is far slower.
    return root


@pytest.fixture(scope="module")
def strict(store):
    limits = ["--max-upload-mb", 1, "--max-response-mb", 1, "--max-megapixels", 4, "--timeout", 2]
    server = Server(store, *limits, "--threads", 1)  # so that no machine finishes in time
    yield server
    server.stop()


def reply_on(connection):
    reply = http.client.HTTPResponse(connection)
    reply.begin()
    return reply.status, json.loads(reply.read())["code"]


def test_large_upload_is_refused_before_it_is_sent(strict):
    with strict.begin("/segment?model=rgb", 2 * MB) as connection:
        assert reply_on(connection) == (413, "upload_too_large")


def test_chunked_and_compressed_uploads_have_the_same_limit(strict):
    refused(
        strict.segment((bytes(MB // 4) for _ in range(40)), "rgb"), 413, "upload_too_large", "1 MB"
    )
    refused(
        strict.segment(gzip.compress(bytes(50 * MB)), "rgb", {"content-encoding": "gzip"}),
        413,
        "upload_too_large",
    )


def test_client_that_sends_everything_first_still_hears_the_refusal(strict):
    with pytest.raises(urllib.error.HTTPError) as caught:
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
            f"{strict.url}/segment?model=rgb", bytes(60 * MB)
        )
    assert caught.value.code == 413


def test_pixel_limit(strict):
    refused(
        strict.segment(encode(flat(RED, 2001, 2000)), "rgb"), 413, "image_too_large", "4 megapixels"
    )


def test_reply_over_the_limit_is_refused_before_inference(strict):
    reply = strict.segment(ENDLESS, "slow", output="probabilities", format="npy")
    refused(reply, 413, "reply_too_large", "would be", "1 MB")


def test_reply_whose_size_depends_on_the_mask_is_held_to_the_limit_too(strict):
    refused(
        strict.segment(encode(clouds(300, 300, cell=1)), "rgb", output="polygons"),
        413,
        "reply_too_large",
    )


def test_stalled_upload_is_a_408(strict):
    with strict.begin("/segment?model=rgb", 1000, b"start") as connection:
        assert reply_on(connection) == (408, "stalled_upload")


def test_endless_headers_are_cut_off(strict):
    with strict.begin("/livez", 0) as connection, pytest.raises(OSError):
        connection.sendall(b"GET / HTTP/1.1\r\n")
        for _ in range(50_000):
            connection.sendall(b"X: " + b"y" * 1000 + b"\r\n")


@pytest.mark.parametrize("options", [{}, {"tile": 256, "stride": 64}], ids=["one run", "tiles"])
def test_deadline_stops_the_work(strict, options):
    if not (ON_CPU or options):
        pytest.skip("a run that a device has been given cannot be stopped")
    refused(strict.segment(ENDLESS, "slow", **options), 504, "deadline_exceeded", "2 s")
    wait_for(lambda: not strict.metric("segserve_reserved_bytes"), 10)


def test_full_queue_is_a_503_and_work_for_a_client_that_left_is_dropped(store, serve):
    server, admitted = serve(store, "--threads", 1, "--max-queue", 1), 2 if ON_CPU else 3
    with ExitStack() as clients:
        for _ in range(admitted):
            clients.enter_context(server.begin(FOR_AGES, len(ENDLESS), ENDLESS))
        wait_for(
            lambda: (
                (running := server.metric("segserve_requests_running"))
                and running + server.metric("segserve_queue_depth") == admitted
            )
        )
        assert server.metric("segserve_workers") == admitted - 1
        reply = server.post(FOR_AGES, content=ENDLESS)
        refused(reply, 503, "busy")
        assert int(reply.headers["retry-after"]) >= 1
        assert [server.get(path).status_code for path in ("/livez", "/healthz", "/readyz")] == [
            200
        ] * 3
    wait_for(lambda: not server.metric("segserve_reserved_bytes"), 10)
    assert server.metric("segserve_requests_total", status="499") == admitted
    assert server.segment(SMALL, "rgb").status_code == 200


def test_huge_job_does_not_starve_a_small_one(store, serve):
    server = serve(store, "--threads", 1)
    with server.begin(FOR_AGES, len(ENDLESS), ENDLESS):
        wait_for(lambda: server.metric("segserve_requests_running"))
        assert server.segment(SMALL, "rgb").status_code == 200
        assert not server.metric("segserve_requests_total", model="slow")


@pytest.mark.slow
def test_stalled_uploads_do_not_lock_others_out(store, serve):
    server = serve(store, "--threads", 1, "--max-queue", 1)
    with server.begin("/segment?model=rgb", 9, b"x"), server.begin("/segment?model=rgb", 9, b"x"):
        wait_for(lambda: server.metric("segserve_reserved_bytes") == 2)
        wait_for(lambda: server.segment(SMALL, "rgb").status_code == 200, 10)
        assert not server.metric("segserve_requests_total", status="408")


@pytest.mark.slow
def test_burst_stays_within_the_memory_limit(store, serve):
    server = serve(store, "--max-memory-mb", 600, "--threads", 8, "--max-queue", 8)
    photo = encode(clouds(1400, 1400, cell=100), "BMP")
    # Every request is begun before any is finished, so the queue must overflow on any machine.
    with ExitStack() as stack, ThreadPoolExecutor(40) as clients:
        begun = [
            stack.enter_context(server.begin("/segment?model=rgb", len(photo))) for _ in range(40)
        ]

        def finish(connection):
            connection.sendall(photo)
            return connection.recv(12)[-3:]

        assert set(clients.map(finish, begun)) == {b"200", b"503"}
    too_big = encode(np.zeros((10_000, 10_000), np.uint8))
    refused(server.segment(too_big, "rgb"), 413, "memory_limit", "max_memory_mb")
    assert server.peak_mb < 600


@pytest.mark.parametrize(("kilobytes", "status"), [(60, 200), (65, 400)])
def test_headers_may_take_64_kilobytes(strict, kilobytes, status):
    assert strict.get("/models", headers={"x-a": "a" * (kilobytes << 10)}).status_code == status
    assert strict.get("/models", params={"a": "a" * 40_000}).status_code == 200
    both = strict.get("/models", params={"a": "a" * 40_000}, headers={"x-a": "a" * 40_000})
    assert both.status_code == 400 and "64 KB" in both.text


def test_unread_reply_and_a_request_that_waits_for_it_do_not_hold_up_a_photo(tmp_path, serve):
    folder = Net().mix().save(tmp_path, [graphs.resize(64, 64), graphs.NORMALIZE])
    # A software GPU's driver is in the process, and counts against its memory.
    server = serve(folder, "--threads", 1, "--max-memory-mb", 600 if ON_CPU else 700)
    photo, huge = (encode(flat(RED, *size), "JPEG") for size in ((4000, 3000), (7500, 6500)))
    with server.begin("/segment?output=probabilities&format=npy", len(photo), photo) as unread:
        assert unread.recv(12) == b"HTTP/1.1 200"
        with server.begin("/segment", len(huge), huge) as waiting:
            wait_for(lambda: server.metric("segserve_queue_depth"))
            assert server.segment(photo).status_code == 200
            assert server.metric("segserve_queue_depth") == 1
            unread.close()
            assert waiting.recv(12) == b"HTTP/1.1 200"


def test_open_connection_is_served_when_no_file_can_be_opened(store, serve):
    server = serve(store, "--no-watch")
    assert server.get("/livez").status_code == 200
    process = psutil.Process(server.process.pid)
    usual = process.rlimit(psutil.RLIMIT_NOFILE)
    process.rlimit(psutil.RLIMIT_NOFILE, (3, usual[1]))
    assert server.segment(SMALL, "rgb").status_code == 200
    refused(server.get("/docs"), 503, "busy", "files")
    process.rlimit(psutil.RLIMIT_NOFILE, usual)
    assert server.get("/docs").status_code == 200


def test_endless_trailers_are_cut_off(strict):
    with socket.create_connection(("127.0.0.1", strict.port)) as connection, pytest.raises(OSError):
        connection.sendall(b"POST /nowhere HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n")
        for _ in range(50_000):
            connection.sendall(b"X: " + b"y" * 1000 + b"\r\n")


@pytest.mark.parametrize("sent", [b"", b"POST /segm"])
def test_connection_with_no_whole_request_is_dropped(strict, sent):
    with socket.create_connection(("127.0.0.1", strict.port), timeout=30) as connection:
        connection.sendall(sent)
        with suppress(ConnectionResetError):
            assert connection.recv(1) == b""


@pytest.mark.slow
def test_client_that_never_reads_its_reply_is_dropped(tmp_path, serve):
    folder = Net().mix().save(tmp_path, [graphs.resize(64, 64), graphs.NORMALIZE])
    server = serve(folder, "--timeout", 3)
    with server.begin("/segment?output=probabilities&format=npy", len(ENDLESS), ENDLESS) as stalled:
        assert stalled.recv(12) == b"HTTP/1.1 200"
        port, process = stalled.getsockname()[1], psutil.Process(server.process.pid)
        wait_for(
            lambda: not any(c.raddr and c.raddr.port == port for c in process.net_connections())
        )
    wait_for(lambda: not server.metric("segserve_reserved_bytes"))


def test_content_length_may_have_leading_zeros(strict):
    with strict.begin("/segment?model=rgb", "0" * 5000 + "1", b"x") as connection:
        assert reply_on(connection) == (415, "not_an_image")


def test_memory_limit_that_leaves_nothing_stops_the_start(store):
    assert (
        "max_memory_mb" in cli("serve", store, "--port", 0, "--max-memory-mb", 100, ok=False).stderr
    )
