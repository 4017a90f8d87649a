"""Several server processes on one port."""

import socket

import httpx
import psutil
import pytest

from parts.graphs import Net
from parts.pictures import BLUE, RED, decode, encode, flat
from parts.server import Server, cli, wait_for

FILE = encode(flat(RED))


def workers_of(server):
    children = psutil.Process(server.process.pid).children()
    alive = (child for child in children if child.status() != psutil.STATUS_ZOMBIE)
    return [child for child in alive if "spawn_main" in " ".join(child.cmdline())]


def ask_each(server):
    """Each worker's label for red, got while the others are paused."""
    labels, workers = [], workers_of(server)
    for worker in workers:
        others = [other for other in workers if other != worker]
        for other in others:
            other.suspend()
        try:
            reply = httpx.post(f"{server.url}/segment", content=FILE, trust_env=False, timeout=60)
        finally:
            for other in others:
                other.resume()
        assert reply.status_code == 200, reply.text
        labels.append(decode(reply.content)[0, 0])
    return labels


def is_closed(server):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", server.port))


@pytest.mark.slow
def test_workers_add_up_follow_the_store_replace_the_dead_and_drain(tmp_path):
    server = Server(
        Net().mix().save(tmp_path), "--workers", 2, "--threads", 4, "--max-memory-mb", 900
    )
    server.http.headers["connection"] = "close"
    try:
        assert ask_each(server) == [0, 0]
        assert wait_for(lambda: server.metric("segserve_requests_total", status="200") == 2)
        assert wait_for(lambda: server.metric("segserve_workers") == 4)
        sizes = [worker.memory_info().rss for worker in workers_of(server)]
        assert server.metric("process_resident_memory_bytes") > sum(sizes)
        # One process with the whole limit would have room for this.
        reply = server.segment(encode(flat(BLUE, 7000, 7000), "JPEG"))
        assert (reply.status_code, reply.json()["code"]) == (413, "memory_limit")

        Net().mix([[0, 0, 1], [1, 0, 0], [0, 1, 0]]).save(tmp_path)
        wait_for(lambda: ask_each(server) == [1, 1])

        dead, served = workers_of(server)[0], server.metric("segserve_requests_total", status="200")
        dead.kill()
        wait_for(lambda: dead not in (now := workers_of(server)) and len(now) == 2)
        assert ask_each(server) == [1, 1]
        assert wait_for(lambda: server.metric("segserve_workers") == 4)
        assert server.metric("segserve_requests_total", status="200") > served

        with server.begin("/segment", len(FILE), FILE[:10]) as admitted:
            wait_for(lambda: server.metric("segserve_reserved_bytes"))
            server.process.terminate()
            wait_for(lambda: is_closed(server))
            admitted.sendall(FILE[10:])
            assert admitted.recv(100).startswith(b"HTTP/1.1 200")
    finally:
        server.stop()


def test_workers_end_with_a_supervisor_that_is_killed(tmp_path):
    server = Server(Net().mix().save(tmp_path), "--workers", 2, env={"TMPDIR": str(tmp_path)})
    server.http.close()
    server.process.kill()
    wait_for(lambda: is_closed(server))


def test_limit_that_is_too_low_for_the_workers_stops_the_start(tmp_path):
    done = cli("serve", tmp_path, "--port", 0, "--workers", 2, "--max-memory-mb", 400, ok=False)
    assert "max_memory_mb" in done.stderr
