"""Servers as processes, and clients that cost as little as they can."""

import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.client import HTTPConnection, HTTPResponse
from itertools import pairwise
from pathlib import Path

import psutil

SEGSERVE = [sys.executable, "-m", "segserve"]


@dataclass
class Call:
    """One HTTP request."""

    path: str
    body: bytes | None = None
    headers: dict[str, str] = field(default_factory=dict)

    def send(self, connection: HTTPConnection) -> tuple[HTTPResponse, bytes]:
        connection.request(
            "GET" if self.body is None else "POST", self.path, self.body, self.headers
        )
        reply = connection.getresponse()
        return reply, reply.read()

    def result(self, connection: HTTPConnection) -> bytes:
        reply, body = self.send(connection)
        if reply.status != 200:
            raise RuntimeError(f"{self.path} answered {reply.status}: {body[:200]!r}")
        return body


@dataclass
class Running:
    """A server process that is ready."""

    pid: int
    port: int

    def connect(self) -> HTTPConnection:
        return HTTPConnection("127.0.0.1", self.port, timeout=300)

    def ask(self, call: Call) -> bytes:
        return call.result(self.connect())

    def _status_mb(self, key: str) -> float:
        return (
            int(re.search(rf"{key}:\s+(\d+)", Path(f"/proc/{self.pid}/status").read_text())[1])
            / 1024
        )

    @property
    def peak_mb(self) -> float:
        return self._status_mb("VmHWM")

    @property
    def resident_mb(self) -> float:
        return self._status_mb("VmRSS")

    @property
    def cpu_seconds(self) -> float:
        return sum(psutil.Process(self.pid).cpu_times()[:2])

    def load(self, call: Call, clients: int, seconds: float) -> tuple[float, list[float]]:
        """Each client sends its next request as soon as it has a reply. The rate, and each latency."""

        def client(_: int) -> list[float]:
            connection, times = self.connect(), [time.perf_counter()]
            while times[-1] - times[0] < seconds or len(times) < 3:
                call.result(connection)
                times.append(time.perf_counter())
            return [b - a for a, b in pairwise(times)]

        with ThreadPoolExecutor(clients) as pool:
            latencies = list(pool.map(client, range(clients)))
        return sum(len(own) / sum(own) for own in latencies), [t for own in latencies for t in own]


@contextmanager
def started(command: list, ready: str) -> Iterator[Running]:
    """`command` is given a port as its last argument."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen([*map(str, command), str(port)], stdout=log, stderr=log)
        try:
            server = Running(process.pid, port)
            deadline = time.monotonic() + 600  # A server whose model has failed is never ready.
            while process.poll() is None and time.monotonic() < deadline:
                with suppress(OSError, RuntimeError):
                    server.ask(Call(ready))
                    break
                time.sleep(0.1)
            else:
                log.seek(0)
                raise RuntimeError(log.read()[-2000:].decode())
            yield server
        finally:
            process.kill()
            process.wait()


def segserve(store: Path, *flags: object):
    """OpenVINO's wheel replaces onnxruntime, so it has an interpreter of its own."""
    python = os.environ["OPENVINO_PYTHON"] if "openvino" in flags else sys.executable
    return started([python, *SEGSERVE[1:], "serve", store, *flags, "--port"], "/readyz")
