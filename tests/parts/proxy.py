"""A real HAProxy in front of some ports."""

import socket
import subprocess
from contextlib import contextmanager

from parts.server import wait_for


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        return taken.getsockname()[1]


def is_open(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def haproxy(folder, *lines):
    port = free_port()
    settings = [
        "mode http",
        "timeout connect 5s",
        "timeout client 60s",
        "timeout server 60s",
        "retries 0",
    ]
    text = "\n  ".join(["listen front", f"bind 127.0.0.1:{port}", *settings, *lines])
    (folder / "haproxy.cfg").write_text(f"global\n  maxconn 200\n{text}\n")
    process = subprocess.Popen(["haproxy", "-db", "-f", folder / "haproxy.cfg"])
    try:
        wait_for(lambda: is_open(port))
        yield f"http://127.0.0.1:{port}"
    finally:
        process.terminate()
        process.wait()
