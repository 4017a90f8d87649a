"""Limits, bursts, deadlines and clients that misbehave."""

import gzip
import http.client
import json
import socket
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import numpy as np
import psutil
import pytest

from parts import graphs
from parts.graphs import Net
from parts.pictures import RED, clouds, encode, flat
from parts.server import Server, cli, refused, wait_for
from segserve.scheduling.scheduler import Job, Scheduler
from segserve.system.limits import MB

SMALL, ENDLESS = encode(flat(RED)), encode(flat(RED, 2000, 2000))
FOR_AGES = "/segment?model=slow&tile=256&stride=64"


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    root = tmp_path_factory.mktemp("store")
    Net().mix().save(root / "rgb")
    graphs.slow().save(root / "slow")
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
    refused(strict.segment(ENDLESS, "slow", **options), 504, "deadline_exceeded", "2 s")
    wait_for(lambda: not strict.metric("segserve_reserved_bytes"), 10)


def test_full_queue_is_a_503_and_work_for_a_client_that_left_is_dropped(store, serve):
    server = serve(store, "--threads", 1, "--max-queue", 1)
    with (
        server.begin(FOR_AGES, len(ENDLESS), ENDLESS),
        server.begin(FOR_AGES, len(ENDLESS), ENDLESS),
    ):
        wait_for(
            lambda: (
                server.metric("segserve_queue_depth")
                == 1
                == server.metric("segserve_requests_running")
            )
        )
        reply = server.segment(SMALL, "rgb")
        refused(reply, 503, "busy")
        assert int(reply.headers["retry-after"]) >= 1
        assert [server.get(path).status_code for path in ("/livez", "/healthz", "/readyz")] == [
            200
        ] * 3
    wait_for(lambda: not server.metric("segserve_reserved_bytes"), 10)
    assert server.metric("segserve_requests_total", status="499") == 2
    assert server.segment(SMALL, "rgb").status_code == 200


def test_huge_job_does_not_starve_a_small_one(store, serve):
    server = serve(store, "--threads", 1)
    with server.begin(FOR_AGES, len(ENDLESS), ENDLESS):
        wait_for(lambda: server.metric("segserve_requests_running"))
        assert server.segment(SMALL, "rgb").status_code == 200
        assert not server.metric("segserve_requests_total", model="slow")


def test_stalled_uploads_do_not_lock_others_out(store, serve):
    server = serve(store, "--threads", 1, "--max-queue", 1)
    with server.begin("/segment?model=rgb", 9, b"x"), server.begin("/segment?model=rgb", 9, b"x"):
        wait_for(lambda: server.metric("segserve_reserved_bytes") == 2)
        wait_for(lambda: server.segment(SMALL, "rgb").status_code == 200, 10)
        assert not server.metric("segserve_requests_total", status="408")


def test_burst_stays_within_the_memory_limit(store, serve):
    server = serve(store, "--max-memory-mb", 600, "--threads", 8, "--max-queue", 8)
    photo = encode(clouds(1400, 1400, cell=100), "BMP")
    with ThreadPoolExecutor(40) as clients:
        statuses = set(clients.map(lambda _: server.segment(photo, "rgb").status_code, range(80)))
    assert statuses == {200, 503}
    too_big = encode(np.zeros((10_000, 10_000), np.uint8))
    refused(server.segment(too_big, "rgb"), 413, "memory_limit", "max_memory_mb")
    assert server.peak_mb < 600


def test_small_jobs_pass_one_that_waits_for_memory_but_cannot_starve_it():
    scheduler, done = Scheduler(slots=9), []
    scheduler.budget = 100
    jobs = {"first": Job(50), "big": Job(80), "small": Job(15), "another": Job(15)}
    for name, job in jobs.items():
        job.work = partial(done.append, name)
        scheduler.run(job)
    assert done == ["first", "small"]
    scheduler.resize(jobs["first"], 0)
    wait_for(lambda: len(done) > 2 and not scheduler.running)
    assert done[2:] == ["big"]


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


def test_client_that_never_reads_its_reply_is_dropped(store, serve):
    server = serve(store, "--timeout", 3)
    with server.begin(
        "/segment?model=rgb&output=probabilities&format=npy", len(ENDLESS), ENDLESS
    ) as stalled:
        stalled.recv(1)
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
