"""The images, really built and run. docs/development.md lists the variables that this reads."""

import json
import os
import shlex
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import httpx
import numpy as np
import pytest
import yaml

from parts import PORTRAIT, ROOT, videos
from parts.pictures import b64, clouds, decode, encode
from parts.proxy import free_port
from parts.server import refused, wait_for

pytestmark = pytest.mark.container
ENGINE = shlex.split(os.environ.get("CONTAINER_ENGINE", "docker"))
BUILD, RUN = (
    shlex.split(os.environ.get(f"CONTAINER_{name}_FLAGS", "")) for name in ("BUILD", "RUN")
)


def engine(*arguments, check=True):
    done = subprocess.run(
        [*ENGINE, *arguments], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    assert not (check and done.returncode), done.stdout[-3000:]
    return done


@pytest.fixture(scope="module")
def image():
    engine("build", *BUILD, "--build-arg", "EXTRAS=geo,tracing,video", "-t", "segserve:test", ROOT)
    return "segserve:test"


def client_once_ready(port):
    http = httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=200)

    def ready():
        with suppress(httpx.TransportError):
            return http.get("/readyz").is_success

    wait_for(ready)
    return http


def assert_finds_the_person(http, **options):
    photo = (PORTRAIT / "astronaut.jpg").read_bytes()
    for form in ("png", "tiff"):
        reply = http.post(f"/segment?format={form}", content=photo, **options)
        assert decode(reply.content)[110, 225] == 1
    with tempfile.TemporaryDirectory() as folder:
        video = videos.write(Path(folder, "a.mp4"), [decode(photo)]).read_bytes()
    reply = http.post("/segment", content=video, **options)
    assert videos.read(reply.content, "gray")[1][0][110, 225] == 1


def test_compose_serves_the_store_with_its_key(image):
    """DOCKER_HOST may name podman's socket."""
    compose = ["docker-compose", "-p", "segserve-test"]
    engine("tag", image, "docker.io/library/segserve-test-segserve")
    environment = os.environ | {"SEGSERVE_API_KEY": "sesame"}
    try:
        subprocess.run([*compose, "up", "-d", "--no-build"], cwd=ROOT, env=environment, check=True)
        http = client_once_ready(8080)
        assert http.get("/models").status_code == 401
        assert_finds_the_person(http, headers={"X-API-Key": "sesame"})
    finally:
        subprocess.run([*compose, "down"], cwd=ROOT, check=True)


@pytest.mark.skipif("podman" not in ENGINE[0], reason="only podman plays Kubernetes' files")
def test_rendered_deployment_serves_as_a_pod(image, tmp_path):
    rendered = subprocess.check_output(["kustomize", "build", ROOT / "deploy/base"])
    (deployment,) = (r for r in yaml.safe_load_all(rendered) if r["kind"] == "Deployment")
    (container,) = deployment["spec"]["template"]["spec"]["containers"]
    container["image"] = image
    container["ports"][0] |= {"hostIP": "127.0.0.1", "hostPort": (port := free_port())}
    (file := tmp_path / "pod.yaml").write_text(yaml.safe_dump(deployment))
    (secret := tmp_path / "secret").write_text(json.dumps({"api-key": b64(b"sesame")}))
    try:
        engine("secret", "create", "segserve", secret)
        engine("kube", "play", file)
        http = client_once_ready(port)
        assert http.get("/models").status_code == 401
        assert_finds_the_person(http, headers={"X-API-Key": "sesame"})
        logs = engine("pod", "logs", "--latest").stdout
        assert '"max_memory_mb": 2048' in logs
    finally:
        engine("kube", "down", file, check=False)
        engine("secret", "rm", "segserve", check=False)


def test_cpu_image_serves_within_one_core_and_a_gigabyte(image):
    port, name = free_port(), f"segserve-test-{os.getpid()}"
    limits = ["--read-only", "--cpus=1", "--memory=1g", "--memory-swap=1g", "--cap-drop=all"]
    loopback = ["--network=host", "-e", "SEGSERVE_HOST=127.0.0.1", "-e", f"SEGSERVE_PORT={port}"]
    engine("run", *RUN, "-d", "--name", name, *limits, *loopback, image)
    try:
        assert_finds_the_person(http := client_once_ready(port))
        assert "segserve_workers 1.0" in http.get("/metrics").text
        assert "max_memory_mb=1024" in engine("logs", name).stdout
        assert engine("exec", name, "id", "-u").stdout.strip() != "0"
        engine(
            "exec",
            name,
            *json.loads(engine("inspect", name).stdout)[0]["Config"]["Healthcheck"]["Test"][1:],
        )

        photo = encode(clouds(4000, 3000, cell=4), "JPEG", quality=95)
        with ThreadPoolExecutor(100) as clients:
            replies = clients.map(
                lambda _: http.post("/segment?output=cutout", content=photo).status_code, range(150)
            )
            assert set(replies) == {200, 503}
        refused(
            http.post("/segment", content=encode(np.zeros((11_000, 11_000), np.uint8))),
            413,
            "memory_limit",
        )

        engine("stop", "-t", "30", name)
        state = json.loads(engine("inspect", name).stdout)[0]["State"]
        assert (state["ExitCode"], state["OOMKilled"]) == (0, False)
    finally:
        engine("rm", "-f", name)


def test_openvino_image_gives_the_cpus_mask():
    engine("build", *BUILD, "--target", "openvino", "-t", "segserve:test-openvino", ROOT)
    command = ["segserve:test-openvino", "check", "portrait", "--json", "--log-level", "error"]
    report = json.loads(
        engine("run", *RUN, "--rm", "--read-only", "--network=none", *command).stdout
    )
    assert report["provider"] == "openvino"
    assert report["agreement"] >= 0.9998


@pytest.mark.parametrize("target", ["cann", "cuda"])
def test_accelerator_image_with_no_device_refuses_by_name(target):
    engine("build", *BUILD, "--target", target, "-t", f"segserve:test-{target}", ROOT)
    done = engine(
        "run", *RUN, "--rm", "--read-only", "--network=none", f"segserve:test-{target}", check=False
    )
    assert done.returncode == 1
    assert f"provider {target} cannot run here" in done.stdout and "Traceback" not in done.stdout
