"""A flood for one model neither holds up nor shuts out another."""

import socket

import pytest

from parts import graphs
from parts.graphs import NORMALIZE, Net, resize
from parts.pictures import RED, encode, flat
from parts.server import wait_for

FILE = encode(flat(RED))
FORM = b'--b\r\nContent-Disposition: form-data; name="model"\r\n\r\nslow\r\n--b\r\n'
FORM += b'Content-Disposition: form-data; name="image"\r\n\r\n' + FILE + b"\r\n--b--\r\n"
FLOODS = {
    "query": ("?model=slow", "image/png", FILE),
    "form": ("", "multipart/form-data; boundary=b", FORM),
}


@pytest.mark.parametrize("named_in", FLOODS)
def test_fast_model_waits_for_few_runs_of_a_model_that_fills_the_queue(serve, tmp_path, named_in):
    Net().mix().save(tmp_path / "fast")
    graphs.slow(20).save(tmp_path / "slow", [resize(600, 600), NORMALIZE])
    server = serve(tmp_path, "--threads", 2, "--max-queue", 20, "--no-optimize")
    query, kind, body = FLOODS[named_in]
    head = f"POST /segment{query} HTTP/1.1\r\nHost: x\r\nContent-Type: {kind}\r\n"
    clients = []

    def full():
        clients.append(socket.create_connection(("127.0.0.1", server.port)))
        clients[-1].sendall(f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body)
        return server.metric("segserve_requests_total", status="503")

    wait_for(full)
    assert server.metric("segserve_queue_depth") >= 17  # One model alone has the whole queue.
    for _ in range(3):
        full()
        before = server.metric("segserve_requests_total", model="slow", status="200")
        fast = {"data": {"model": "fast"}} if named_in == "form" else {"params": {"model": "fast"}}
        assert server.post("/segment", files={"image": FILE}, **fast).status_code == 200
        # Two were running, and two more may end while the metrics are read.
        assert server.metric("segserve_requests_total", model="slow", status="200") <= before + 4
    assert server.metric("segserve_queue_depth") <= 20
    for client in clients:
        client.close()
