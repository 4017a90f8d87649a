"""segserve as a real process."""

import io
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx
import numpy as np
import psutil
from prometheus_client.parser import text_string_to_metric_families

from parts.pictures import decode

# With an accelerator's wheel installed and no device, `auto` is rightly an error.
PROVIDER = os.environ.get("TEST_PROVIDER", "cpu")
WINDOWS = sys.platform == "win32"
_START_SECONDS = 240  # Under emulation, a start can take minutes.
# Only a process that has joined a console can press it there.
_PRESS_CTRL_C = """
import ctypes, sys
kernel = ctypes.windll.kernel32
kernel.FreeConsole()
assert kernel.AttachConsole(int(sys.argv[1]))
kernel.SetConsoleCtrlHandler(None, True)
assert kernel.GenerateConsoleCtrlEvent(0, 0)
"""


def _command(arguments):
    return [sys.executable, "-m", "segserve", *map(str, arguments)]


def _environment(extra):
    inherited = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("SEGSERVE_", "OTEL_", "PYTHONDONTWRITEBYTECODE"))
    }
    return inherited | {"SEGSERVE_PROVIDER": PROVIDER} | (extra or {})


def cli(*arguments, ok=True, env=None, cwd=None):
    done = subprocess.run(
        _command(arguments),
        capture_output=True,
        text=True,
        env=_environment(env),
        cwd=cwd,
        timeout=300,
    )
    assert "Traceback" not in done.stderr
    assert (done.returncode == 0) == ok, done.stderr
    return done


def start(*arguments, env=None, **options):
    """A command in the background, which `ask_to_stop` can reach."""
    own_console = subprocess.CREATE_NO_WINDOW if WINDOWS else 0
    return subprocess.Popen(
        _command(arguments), env=_environment(env), creationflags=own_console, **options
    )


def ask_to_stop(process):
    """By SIGTERM, or by Ctrl+C on Windows, where `terminate` would kill it."""
    if not WINDOWS:
        process.terminate()
    elif process.poll() is None:
        subprocess.run([sys.executable, "-c", _PRESS_CTRL_C, str(process.pid)], check=True)


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.03)
    return result


class Server:
    """A running `segserve serve`, and a client for it."""

    def __init__(self, *arguments, env=None, cwd=None):
        self._folder = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        self._log = Path(self._folder.name, "log")
        any_port = [] if "--port" in arguments else ["--port", 0]
        with self._log.open("wb") as log:
            self.process = start("serve", *any_port, *arguments, stderr=log, env=env, cwd=cwd)
        try:
            self._connect()
        except BaseException:
            self.process.kill()
            raise

    def _connect(self):
        def port():
            assert self.process.poll() is None, self.log
            return re.search(r"listening on http://127.0.0.1:(\d+)", self.log)

        self.port = int(wait_for(port, _START_SECONDS)[1])
        self.url = f"http://127.0.0.1:{self.port}"
        self.http = httpx.Client(base_url=self.url, timeout=120, trust_env=False)
        self.get, self.post = self.http.get, self.http.post
        wait_for(lambda: "still loading" not in self.get("/readyz").text, _START_SECONDS)

    @property
    def log(self):
        return self._log.read_text()

    @property
    def peak_mb(self):
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(re.search(r"VmHWM:\s+(\d+)", status)[1]) / 1024

    def reset_peak(self):
        Path(f"/proc/{self.process.pid}/clear_refs").write_text("5")
        return self.peak_mb

    @property
    def cpu_seconds(self):
        return sum(psutil.Process(self.process.pid).cpu_times()[:2])

    def segment(self, image, model=None, headers=None, **options):
        query = options | ({"model": model} if model else {})
        return self.post("/segment", content=image, params=query, headers=headers)

    def result(self, image, model=None, **options):
        """A PNG or npy as an array, or JSON."""
        reply = self.segment(image, model, **options)
        assert reply.status_code == 200, reply.text
        kind = reply.headers["content-type"]
        if "json" in kind:
            return reply.json()
        return decode(reply.content) if kind == "image/png" else np.load(io.BytesIO(reply.content))

    def model(self, name):
        return self.get(f"/models/{name}").json()

    def metric(self, name, **labels):
        samples = (
            s
            for family in text_string_to_metric_families(self.get("/metrics").text)
            for s in family.samples
        )
        return sum(
            s.value for s in samples if s.name == name and labels.items() <= s.labels.items()
        )

    def begin(self, target, length, body=b""):
        """A POST on a bare socket, whose body may be left unfinished."""
        connection = socket.create_connection(("127.0.0.1", self.port), timeout=60)
        connection.sendall(
            f"POST {target} HTTP/1.1\r\nHost: x\r\nContent-Length: {length}\r\n\r\n".encode() + body
        )
        return connection

    def stop(self):
        self.http.close()
        ask_to_stop(self.process)
        try:
            assert self.process.wait(60) == 0, self.log
        finally:
            self.process.kill()
        assert "Traceback" not in self.log and "never retrieved" not in self.log, self.log


def refused(reply, status, code, *words):
    assert reply.status_code == status, reply.text[:300]
    assert reply.headers["content-type"] == "application/problem+json"
    problem = reply.json()
    assert (problem["status"], problem["code"]) == (status, code)
    for word in words:
        assert word in problem["detail"]
