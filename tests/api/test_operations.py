"""The API key, CORS, logs, metrics and resource limits."""

import json
import os
import re
import shlex
import subprocess
import sys

import pytest

from parts import PORTRAIT
from parts.graphs import Net
from parts.pictures import RED, b64, encode, flat
from parts.server import Server, refused, wait_for
from segserve.system.limits import MB, usable_cores, usable_memory

FILE, KEY, ORIGIN = encode(flat(RED)), "s3cret-key", "https://app.example"


@pytest.fixture(scope="module")
def guarded():
    server = Server(
        PORTRAIT,
        "--cors-origins",
        ORIGIN,
        "--log-format",
        "json",
        "--log-level",
        "debug",
        env={"SEGSERVE_API_KEY": KEY},
    )
    yield server
    server.stop()


def test_key_guards_all_but_probes_the_page_and_the_reference(guarded):
    paths = guarded.get("/openapi.json").json()["paths"]
    opened = {
        path
        for path, methods in paths.items()
        for method in methods
        if guarded.http.request(method, path.replace("{name}", "portrait")).status_code != 401
    }
    assert opened == {
        "/livez",
        "/healthz",
        "/readyz",
        "/health",
        "/v2/health/live",
        "/v2/health/ready",
        "/label-studio/{name}/webhook",  # Label Studio sends it with no key, and it does nothing.
    }
    assert [guarded.get(path).status_code for path in ("/", "/docs")] == [200, 200]


def test_key_goes_in_either_header(guarded):
    for headers in ({"authorization": f"Bearer {KEY}"}, {"x-api-key": KEY}):
        assert guarded.segment(FILE, headers=headers).status_code == 200
    for headers in ({}, {"x-api-key": KEY[:-1]}, {"authorization": "Bearer clé".encode()}):
        refused(guarded.segment(FILE, headers=headers), 401, "unauthorized")


def test_cors_lets_only_the_listed_origin_read_replies_and_errors(guarded):
    asked = {
        "origin": ORIGIN,
        "access-control-request-method": "POST",
        "access-control-request-headers": "x-api-key",
    }
    assert guarded.http.options("/segment", headers=asked).status_code == 200
    headers = guarded.segment(FILE, headers={"origin": ORIGIN}).headers
    assert (
        headers["access-control-allow-origin"] == ORIGIN
        and "Server-Timing" in headers["access-control-expose-headers"]
    )
    assert (
        "access-control-allow-origin"
        not in guarded.segment(FILE, headers={"origin": "https://other.example"}).headers
    )


def test_json_log_has_the_request_id_and_no_image_or_key(guarded):
    reply = guarded.post(
        "/segment", json={"image": b64(FILE), "classes": b64(FILE)}, headers={"x-api-key": KEY}
    )
    request_id = reply.headers["x-request-id"]
    wait_for(lambda: request_id in guarded.log)
    (event,) = (
        e for e in map(json.loads, guarded.log.splitlines()) if e.get("request_id") == request_id
    )
    assert (event["status"], event["model"], event["code"]) == (422, "portrait", "invalid_option")
    assert KEY not in guarded.log and b64(FILE)[:24] not in guarded.log


def test_a_path_cannot_forge_a_log_line(server):
    server.get("/x%0Aforged%1B[31m")
    wait_for(lambda: "/x%0Aforged%1B%5B31m" in server.log)


def test_metrics_count_by_model_and_status_with_no_label_from_a_client(serve):
    server = serve(PORTRAIT)
    server.segment(FILE)
    for word in ("alpha", "beta"):
        server.segment(FILE, word)
        server.get(f"/{word}")
        server.get(f"/models/{word}")
    assert server.metric("segserve_requests_total", model="portrait", status="200") == 1
    assert server.metric("segserve_requests_total", status="404") == 6
    assert server.metric("segserve_stage_seconds_count", model="portrait", stage="infer") == 1
    assert server.metric("segserve_model_state", model="portrait", state="ready") == 1
    assert "alpha" not in server.get("/metrics").text


@pytest.mark.parametrize(
    "files",
    [
        {
            "proc/self/cgroup": "0::/pod/app",
            "sys/fs/cgroup/pod/cpu.max": "50000 100000",
            "sys/fs/cgroup/pod/app/cpu.max": "max 100000",
            "sys/fs/cgroup/pod/app/memory.max": str(300 * MB),
        },
        {
            "proc/self/cgroup": "4:cpu,cpuacct:/hidden\n3:memory:/hidden",
            "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "100000",
            "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000",
            "sys/fs/cgroup/memory/memory.limit_in_bytes": str(300 * MB),
        },
    ],
    ids=["v2", "v1"],
)
def test_threads_and_memory_follow_the_cgroup(tmp_path, files):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert (usable_cores(tmp_path), usable_memory(tmp_path)) == (1, 300 * MB)


def test_threads_follow_affinity():
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(allowed)})
    try:
        assert usable_cores() == 1
    finally:
        os.sched_setaffinity(0, allowed)


@pytest.mark.parametrize("line", ["from segserve import load", "import segserve, onnxruntime"])
def test_telemetry_is_off_before_onnxruntime_is_imported(line):
    # The spy stops the import, so onnxruntime never starts while the variable is unset.
    program = """
import os, sys
class Spy:
    def find_spec(self, name, *_):
        if name == "onnxruntime":
            sys.exit(os.environ.get("ORT_DISABLE_TELEMETRY", "unset"))
del os.environ["ORT_DISABLE_TELEMETRY"]
sys.meta_path.insert(0, Spy())
"""
    ended = subprocess.run([sys.executable, "-c", program + line], capture_output=True, text=True)
    assert ended.stderr == "1\n"


def test_users_text_adds_no_field_to_a_log_line(serve, tmp_path):
    server = serve(Net().mix().save(tmp_path / 'a status=7 "b'))
    server.get("/x%20status=200%20model=road%22", headers={"X-Request-ID": "path"})
    server.segment(encode(flat(RED)), headers={"X-Request-ID": "name"})
    for mark, status in (("path", 404), ("name", 200)):
        line = wait_for(lambda mark=mark: re.search(f".*request_id={mark}.*", server.log))[0]
        assert [word for word in shlex.split(line) if word.startswith("status=")] == [
            f"status={status}"
        ]
