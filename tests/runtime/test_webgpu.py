"""What is particular to WebGPU. .ci/devices also runs the usual tests on it, by TEST_PROVIDER."""

import json
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import segserve
from parts import PORTRAIT, graphs
from parts.graphs import Net
from parts.pictures import clouds, decode, encode, flag, flat
from parts.server import cli, refused

pytestmark = pytest.mark.devices
WEBGPU = ("--provider", "webgpu")


def test_real_network_runs_on_the_gpu_and_agrees_with_the_cpu(serve):
    assert json.loads(cli("check", PORTRAIT, "--json", *WEBGPU).stdout)["agreement"] >= 0.9998
    server = serve(PORTRAIT, *WEBGPU)
    assert server.model("portrait")["provider"] == "webgpu"
    assert "Conv" not in server.log  # The log lists the operators that are left to the CPU.


@pytest.mark.parametrize("workers", [1, 2])
def test_with_no_vulkan_driver_the_server_does_not_start(tmp_path, workers):
    env = {"VK_ICD_FILENAMES": str(tmp_path / "none.json")}
    done = cli("serve", PORTRAIT, "--port", 0, "--workers", workers, *WEBGPU, env=env, ok=False)
    assert "No supported adapters" in done.stderr and "libvulkan1" in done.stderr


@pytest.mark.skipif(Path("/dev/dri").exists(), reason="this machine may have a GPU")
def test_software_driver_is_used_only_when_it_is_asked_for():
    env = {"ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER": ""}
    assert "finds no GPU" in cli("serve", "--port", 0, *WEBGPU, env=env, ok=False).stderr


def test_auto_never_picks_it_even_once_it_is_loaded():
    code = (
        "from segserve.runtime.session import working_provider as chosen;"
        "print(chosen('webgpu').name, chosen('auto').name)"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.stdout.split() == ["webgpu", "cpu"], done.stderr


def test_operator_with_no_kernel_runs_on_the_cpu_and_is_counted(tmp_path, serve):
    server = serve(Net().mix().then("Softsign").mix().save(tmp_path / "road"), *WEBGPU)
    image, ids = flag()
    assert (server.result(encode(image)) == ids).all()
    assert server.model("road")["cpu_nodes"] == 1 and "1 Softsign" in server.log


def test_bad_option_fails_its_model_alone(tmp_path, serve):
    Net().mix().save(tmp_path / "a", provider_options={"webgpu": {"powerPreference": "most"}})
    Net().mix().save(tmp_path / "b")
    server = serve(tmp_path, *WEBGPU)
    assert "most" in server.model("a")["error"] and server.model("b")["state"] == "ready"


@pytest.mark.skipif("lvp" not in os.environ.get("VK_ICD_FILENAMES", ""), reason="needs lavapipe")
def test_tensor_that_the_gpu_cannot_address_is_refused_and_not_garbled(tmp_path, serve):
    """Lavapipe binds 128 MB. Past that the plugin gives this network zeros, and no error."""
    server = serve(Net().mix().save(tmp_path), "--max-network-megapixels", 20, *WEBGPU)
    photo = encode(flat((0, 0, 255), 3400, 3400))
    whole = server.segment(photo, tile=3400, stride=3400)
    refused(whole, 413, "network_too_large", "132 MB", "128 MB", "tile")
    unasked = server.segment(photo)
    assert unasked.headers["x-tiled"] == "true" and (decode(unasked.content) == 2).all()
    assert (server.result(photo, tile=1700, stride=1700) == 2).all()


def test_models_load_run_and_go_on_several_threads_at_once(tmp_path):
    """The plugin's sessions share one command encoder, with no lock of their own."""
    folders = [graphs.many_classes(5, seed).save(tmp_path / str(seed)) for seed in range(3)]
    image, done = clouds(96, 64), threading.Event()
    wanted = [segserve.load(f, provider="cpu").segment(image, output="confidence") for f in folders]

    def check(model, index):
        found = model.segment(image, output="confidence").confidence
        np.testing.assert_allclose(found, wanted[index].confidence, atol=1e-4)

    def keep_running(index):
        model = segserve.load(folders[index], provider="webgpu")
        while not done.is_set():
            check(model, index)

    with ThreadPoolExecutor(2) as threads:
        running = [threads.submit(keep_running, index) for index in (0, 1)]
        try:
            for _ in range(20):
                check(segserve.load(folders[2], provider="webgpu"), 2)
        finally:
            done.set()
        for future in running:
            future.result()
