"""No road leads to a silent CPU. What needs no device runs on a real CPU session."""

import importlib.metadata
from dataclasses import replace
from pathlib import Path

import pytest
from starlette.testclient import TestClient

import segserve
from parts import PORTRAIT
from parts.graphs import Net, built_for
from parts.pictures import RED, encode, flag, flat
from parts.server import cli, refused, wait_for
from segserve.api.app import make_app
from segserve.api.server import make_service
from segserve.errors import ModelError
from segserve.models.store import Store
from segserve.runtime import providers, session
from segserve.settings import Settings

DEVICES = {"cuda": "/dev/nvidiactl", "cann": "/dev/davinci_manager"}


@pytest.mark.parametrize(
    ("name", "wheel"), [("cuda", "onnxruntime-gpu"), ("cann", "onnxruntime-cann==1.24.4")]
)
def test_provider_that_cannot_work_is_refused_with_its_install_command(name, wheel):
    if Path(DEVICES[name]).exists() and built_for(name):
        pytest.skip("it can work here")
    for asked in [name, "auto"] if built_for(name) else [name]:
        message = cli("serve", PORTRAIT, "--port", 0, "--provider", asked, ok=False).stderr
        assert ("cannot run here" if built_for(name) else "not in the installed") in message
        assert wheel in message and "listening" not in message


def test_two_onnxruntime_wheels_are_refused(tmp_path):
    other = (
        "onnxruntime"
        if not any(importlib.metadata.distributions(name="onnxruntime"))
        else "onnxruntime_gpu"
    )
    (info := tmp_path / f"{other}-1.0.dist-info").mkdir()
    (info / "METADATA").write_text(f"Name: {other}\nVersion: 1.0\n")
    assert (
        "both installed"
        in cli("serve", "--port", 0, env={"PYTHONPATH": str(tmp_path)}, ok=False).stderr
    )


@pytest.mark.filterwarnings("ignore:Specified provider")
def test_session_that_onnxruntime_moved_to_the_cpu_is_an_error():
    absent = providers.CANN if built_for("cuda") else providers.CUDA
    with pytest.raises(ModelError, match=absent.ort_name):
        session.open_session(Net().mix().model().SerializeToString(), {}, absent, {}, 1)


def test_serve_yaml_overrides_our_exact_defaults():
    assert providers.options_for(providers.CUDA, {}, 9)["use_tf32"] == "0"
    options = providers.options_for(
        providers.CUDA, {"cuda": {"use_tf32": True}, "cann": {"x": 1}}, 9
    )
    assert (options["use_tf32"], options["gpu_mem_limit"], "x" in options) == ("1", "9", False)


def test_a_second_model_cannot_change_canns_precision():
    providers.options_for(providers.CANN, {}, 9)
    with pytest.raises(ModelError, match="whole process"):
        providers.options_for(providers.CANN, {"cann": {"precision_mode": "force_fp16"}}, 9)


@pytest.fixture
def on_device(tmp_path):
    """The app under CANN's rules, with the CPU standing in for the NPU."""
    stand_in = replace(providers.CPU, name="cann", max_shapes=3)
    settings = Settings.read(watch=False)
    service = make_service(Store(Net().mix().save(tmp_path / "road")), settings, stand_in)
    service.registry.start()
    wait_for(lambda: service.registry.scanned)
    yield TestClient(make_app(service)), service.registry
    service.registry.stop()


def test_compiled_shapes_are_bounded_and_cpu_nodes_counted(on_device):
    client, _ = on_device
    replies = [
        client.post("/segment", content=encode(flat(RED, width))) for width in (10, 11, 10, 12)
    ]
    assert [reply.status_code for reply in replies[:3]] == [200] * 3
    refused(replies[3], 422, "unsupported_size", "compiles and keeps")
    assert client.get("/models/road").json()["cpu_nodes"] >= 1


def test_device_that_fails_for_good_fails_liveness(on_device):
    client, registry = on_device
    network = registry.get("road").network
    fails_always = Net().then("Reshape", [7]).model().SerializeToString()
    network._one_thread = network._all_threads = session.open_session(
        fails_always, {}, providers.CPU, {}, 1
    )
    assert client.get("/livez").status_code == 200
    refused(client.post("/segment", content=encode(flat(RED))), 500, "model_failed")
    refused(client.get("/livez"), 503, "device_failed")


@pytest.mark.cuda
def test_five_sizes_in_turn_on_a_gpu(tmp_path):
    model = segserve.load(Net().mix().save(tmp_path), provider="cuda")
    for width in [64, 97, 300, 128, 517] * 3:
        image, ids = flag(width, 64)
        assert (model.segment(image).mask == ids).all()
