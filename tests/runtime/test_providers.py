"""No road leads to a silent CPU. test_cann.py and test_webgpu.py run those providers."""

import importlib.metadata
import json
import math
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import segserve
from parts import PORTRAIT, ROOT
from parts.graphs import Net, built_for
from parts.pictures import flag
from parts.server import cli
from segserve.errors import ModelError
from segserve.runtime import providers, session
from segserve.runtime.footprint import DeviceLimits
from segserve.runtime.graph.verify import provider_difference

CUDA = providers.PROVIDERS["cuda"]
CANN = providers.PROVIDERS["cann"]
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
        if name == "cuda":
            assert all(word in message for word in ("driver 580", "Turing", "V100", "==1.24.4"))


def test_cann_install_command_has_all_that_the_image_installs():
    lines = (ROOT / "requirements/cann.in").read_text().splitlines()
    wanted = {line for line in lines if line and not line.startswith("#")}
    assert wanted <= {word.strip("'") for word in providers.install_command(CANN).split()}


def test_webgpu_without_its_extra_is_refused_with_the_install_command(tmp_path):
    (tmp_path / "onnxruntime_ep_webgpu.py").write_text("raise ModuleNotFoundError")
    done = cli("serve", "--port", 0, "--provider", "webgpu", cwd=tmp_path, ok=False)
    assert "pip install '.[webgpu]'" in done.stderr and "listening" not in done.stderr


def test_two_onnxruntime_wheels_are_refused(tmp_path):
    other = (
        "onnxruntime"
        if not any(importlib.metadata.distributions(name="onnxruntime"))
        else "onnxruntime_gpu"
    )
    (info := tmp_path / f"{other}-1.0.dist-info").mkdir()
    (info / "METADATA").write_text(f"Name: {other}\nVersion: 1.0\n")
    assert "both installed" in cli("serve", "--port", 0, cwd=tmp_path, ok=False).stderr


@pytest.mark.filterwarnings("ignore:Specified provider")
def test_session_that_onnxruntime_moved_to_the_cpu_is_an_error():
    absent = CANN if built_for("cuda") else CUDA
    with pytest.raises(ModelError, match=absent.ort_name):
        session.open_session(Net().mix().model().SerializeToString(), {}, absent, {}, 1)


def test_every_provider_file_is_a_setting_of_the_same_name():
    files = {path.stem for path in Path(providers.__file__).parent.glob("*.py")}
    assert files - {"__init__", "provider"} == providers.PROVIDERS.keys()
    assert all(provider.name == name for name, provider in providers.PROVIDERS.items())


@pytest.mark.parametrize(
    ("name", "options", "tensor", "memory"),
    [
        ("cpu", {}, math.inf, math.inf),
        ("cuda", {"gpu_mem_limit": 1000}, 4 * 2**31, 1000),
        ("cann", {}, math.inf, math.inf),
        ("cann", {"npu_mem_limit": 1000}, math.inf, 1000),
        ("webgpu", {"maxStorageBufferBindingSize": 1000}, 1000, math.inf),
    ],
)
def test_device_limits_follow_the_provider_and_its_options(name, options, tensor, memory):
    target = providers.ProviderConfig(providers.PROVIDERS[name], {name: options})
    assert DeviceLimits.of(target) == DeviceLimits(tensor, memory)


def test_serve_yaml_overrides_our_exact_defaults():
    assert providers.ProviderConfig(CUDA).options(9)["use_tf32"] == "0"
    options = providers.ProviderConfig(
        CUDA, {"cuda": {"use_tf32": True}, "cann": {"x": 1}}
    ).options(9)
    assert (options["use_tf32"], options["gpu_mem_limit"], "x" in options) == ("1", "9", False)


@pytest.mark.slow
def test_growing_sizes_never_fill_a_bounded_arena_and_a_real_shortage_passes(tmp_path):
    """Each size needs at most a quarter of the arena, and together they need four times all of it."""
    folder, growing = Net().mix(np.eye(16, 3)).mix(np.eye(3, 16)).save(tmp_path), range(300, 600, 5)
    sides = [*growing, 1500, 600, 64]
    command = [sys.executable, "-m", "parts.bounded_arena", folder, 200, *sides]
    done = subprocess.run(map(str, command), cwd=ROOT / "tests", capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == ["right"] * len(growing) + ["memory_limit", "right", "right"]


@pytest.mark.cuda
def test_five_sizes_in_turn_on_a_gpu(tmp_path):
    model = segserve.load(Net().mix().save(tmp_path), provider="cuda")
    for width in [64, 97, 300, 128, 517] * 3:
        image, ids = flag(width, 64)
        assert (model.segment(image).mask == ids).all()


def test_a_providers_rounding_passes_and_its_wrong_values_do_not():
    scores = np.random.default_rng(0).normal(size=(1, 3, 20, 20)).astype(np.float32)
    labels = scores.argmax(axis=1)

    def differs(ours, theirs, exact=True, ordered=True):
        return provider_difference(ours, theirs, exact, ordered) is not None

    assert not differs(scores.astype(np.float16), scores)
    assert differs(scores * 1.05, scores) and not differs(scores * 1.05, scores, exact=False)
    assert differs(scores[:, ::-1], scores) and not differs(scores[:, ::-1], scores, ordered=False)
    assert differs(np.full_like(scores, np.nan), scores, exact=False, ordered=False)
    assert differs(scores[..., 1:], scores)
    assert differs(np.zeros_like(labels), labels) and not differs(labels.copy(), labels)
