"""Paddle exports through `segserve add`: mending them, comparing them, and saying what failed."""

import math
import os
import signal
import subprocess
import sys
import sysconfig
from pathlib import Path

import numpy as np
import onnx
import psutil
import pytest
from PIL import Image

import segserve
from parts import GOLDEN, dense, graphs
from parts.graphs import Net
from parts.pictures import agreement, flag
from parts.server import cli, wait_for
from segserve.runtime.graph import repair

FIXED_SIZE = "--input_shape 1 3 H W"
# This is a .pdmodel of one block, which holds one operator of the type relu.
RELU_PROGRAM = b"\x0a\x08\x22\x06\x1a\x04relu"
# Each layer is one that paddle2onnx 2.1 refuses or gets wrong when left to itself.
EXPORT_AWKWARD = """
import sys, numpy, paddle
from paddle.nn import functional as F

class Awkward(paddle.nn.Layer):
    def __init__(self):
        super().__init__()
        self.dilated = paddle.nn.Conv2D(3, 4, 3, padding="same", dilation=2)

    def forward(self, x):
        size, y = paddle.shape(x)[2:], F.leaky_relu(self.dilated(x), 0.3)
        parts = [F.adaptive_avg_pool2d(y, (3, 5)), F.adaptive_max_pool2d(y, (7, 6))]
        parts.append(F.interpolate(y, scale_factor=2.0, mode="bilinear"))
        return sum((F.interpolate(part, size, mode="bilinear") for part in parts), y)

folder, shape = sys.argv[1], [int(side) for side in sys.argv[2:]]
paddle.seed(0)
net, x = Awkward(), paddle.randn([1, 3, 50, 76])
net.eval()
numpy.savez(f"{folder}/wanted.npz", x=x.numpy(), y=net(x).numpy())
paddle.jit.save(net, f"{folder}/model", [paddle.static.InputSpec(shape, "float32", "x")])
"""
# Its one class always wins, so only its scores can show a fault.
EXPORT_FLAT = """
import sys, paddle

class Flat(paddle.nn.Layer):
    def __init__(self):
        super().__init__()
        self.mix = paddle.nn.Conv2D(3, 2, 1)
        self.mix.bias.set_value(paddle.to_tensor([9.0, 0.0]))

    def forward(self, x):
        return paddle.argmax(self.mix(paddle.nn.functional.relu(x)), axis=1, dtype="int32")

paddle.seed(0)
spec = paddle.static.InputSpec([-1, 3, -1, -1], "float32", "x")
paddle.jit.save(Flat(), f"{sys.argv[1]}/model", [spec])
"""


@pytest.fixture
def export(tmp_path):
    (folder := tmp_path / "export").mkdir()
    (folder / "model.pdmodel").write_bytes(RELU_PROGRAM)
    (folder / "model.pdiparams").touch()
    (folder / "deploy.yaml").write_text("Deploy: {transforms: [{type: Normalize}]}")
    return folder


def converter(tmp_path, body, usage=""):
    """The environment in which paddle2onnx is this code, with its flags in `flags`."""
    (path := tmp_path / "bin/paddle2onnx").parent.mkdir()
    path.write_text(
        f"#!{sys.executable}\nimport os, sys, tempfile, time\n"
        f"if '--help' in sys.argv: print({usage!r}); sys.exit()\n"
        f"flags = dict(a[2:].split('=', 1) for a in sys.argv[1:])\n{body}\n"
    )
    path.chmod(0o755)
    return {"PATH": str(path.parent)}


def writing(content):
    return f"open(flags['save_file'], 'wb').write({content!r})"


def add(source, tmp_path, **options):
    stderr = cli("add", source, "--store", tmp_path / "store", **options).stderr
    assert options.get("ok", True) or not list(tmp_path.glob("store/*"))
    return stderr


def exported(tmp_path, script, form, *arguments):
    (folder := tmp_path / "export").mkdir()
    flags = {"FLAGS_enable_pir_api": "1" if form == "json" else "0"}
    (tmp_path / "make.py").write_text(script)
    command = [sys.executable, tmp_path / "make.py", folder, *map(str, arguments)]
    subprocess.run(command, env=os.environ | flags, check=True)
    assert (folder / f"model.{form}").exists()
    if not (folder / "deploy.yaml").exists():
        (folder / "deploy.yaml").write_text("Deploy: {transforms: [{type: Normalize}]}")
    return folder


@pytest.mark.parametrize("opset", [13, 18])
@pytest.mark.parametrize(("op", "reduce"), [("AveragePool", np.mean), ("MaxPool", np.max)])
def test_adaptive_pool_has_paddles_windows_at_every_size(tmp_path, opset, op, reduce):
    def windows(length, count):
        return [
            slice(math.floor(i * length / count), math.ceil((i + 1) * length / count))
            for i in range(count)
        ]

    strides = [repair.ADAPTIVE_STRIDE + 4, repair.ADAPTIVE_STRIDE + 3]
    Net(opset=opset).then(op, kernel_shape=[4, 3], strides=strides).then("Neg").save(tmp_path)
    onnx.checker.check_model(repair.mend(tmp_path / "model.onnx"))
    for height, width in [(8, 9), (6, 7), (13, 50), (3, 2), (1, 1)]:
        x = np.random.default_rng(0).normal(size=(2, 3, height, width)).astype(np.float32)
        wanted = [
            [-reduce(x[..., rows, columns], axis=(2, 3)) for columns in windows(width, 3)]
            for rows in windows(height, 4)
        ]
        np.testing.assert_allclose(
            dense.run(tmp_path, x), np.transpose(wanted, (2, 3, 0, 1)), atol=1e-6
        )


def test_ordinary_pool_is_left_alone(tmp_path):
    path = Net().shrink(2).save(tmp_path) / "model.onnx"
    before = path.read_bytes()
    repair.mend(path)
    assert path.read_bytes() == before


def test_shape_joined_from_scalars_by_paddle2onnx_2_is_mended(tmp_path):
    net = Net().mix()
    sides = [net.node("Gather", net.node("Shape", "x"), axis) for axis in (2, 3)]
    net.then("Reshape", net.node("Concat", [1, 3], *sides, axis=0)).save(tmp_path)
    with pytest.raises(segserve.SegserveError, match="Concat"):
        segserve.load(tmp_path)
    repair.mend(tmp_path / "model.onnx")
    assert (segserve.load(tmp_path).segment(flag()[0]).mask == flag()[1]).all()


def test_relu6_reaches_the_converter_with_its_threshold(tmp_path, export):
    # The operator ends in the field is_target, which segserve knows nothing of.
    (export / "model.pdmodel").write_bytes(b"\x0a\x0b\x22\x09\x1a\x05relu6\x28\x01")
    copy = "import shutil; shutil.copy(flags['model_dir'] + '/' + flags['model_filename'], {!r})"
    add(export, tmp_path, ok=False, env=converter(tmp_path, copy.format(str(tmp_path / "seen"))))
    threshold = b"\x0a\x09threshold\x10\x01\x25" + np.float32(6).tobytes()
    assert (tmp_path / "seen").read_bytes().endswith(b"relu6\x22\x12" + threshold + b"\x28\x01")


def test_conversion_that_was_not_compared_says_so(tmp_path, export):
    env = converter(tmp_path, writing(Net().mix().argmax().model().SerializeToString()))
    assert "could not compare" in add(export, tmp_path, env=env)
    folder = tmp_path / "store/export"
    assert sorted(path.name for path in folder.iterdir()) == ["deploy.yaml", "model.onnx"]
    assert (segserve.load(folder).segment(flag()[0]).mask == flag()[1]).all()


@pytest.mark.parametrize(
    ("body", "cause", "fix"),
    [
        (writing(b""), "gave no reason", "use paddle2onnx 2"),
        (writing(graphs.bad_adaptive_pool().model().SerializeToString()), "pooling", FIXED_SIZE),
        (
            r"print('Parsing\n\x1b[0;31m2026-01-02 03:04:05 [ERROR]\tNo rule.\x1b[0m'); sys.exit(1)",
            "(No rule)",
            "use paddle2onnx 2",
        ),
        ("raise IndexError('Input conv_w is undefined!')", "conv_w", "lacks a weight"),
        ("os.kill(os.getpid(), 9)", "Killed", "use paddle2onnx 2"),
    ],
    ids=["empty", "broken", "coloured", "cut weights", "killed"],
)
def test_failed_conversion_gives_its_cause_and_a_fitting_cure(tmp_path, export, body, cause, fix):
    message = add(export, tmp_path, ok=False, env=converter(tmp_path, body))
    assert cause in message and fix in message
    assert (FIXED_SIZE in message) == (fix == FIXED_SIZE)
    assert "[0;31m" not in message and "[0m" not in message


def test_operator_that_no_converter_has_is_named(tmp_path, export):
    (export / "model.pdmodel").write_bytes(b"\x0a\x0a\x22\x08\x1a\x06unpool")
    message = add(export, tmp_path, ok=False, env=converter(tmp_path, "sys.exit(1)"))
    assert "no paddle2onnx converts unpool" in message


@pytest.mark.parametrize(
    ("name", "content"),
    [("pdmodel", RELU_PROGRAM[:-2]), ("pdmodel", b""), ("json", b'{"program": {'), ("json", b"[]")],
)
def test_damaged_program_is_refused(tmp_path, export, name, content):
    (export / "model.pdmodel").rename(export / f"model.{name}").write_bytes(content)
    env = converter(tmp_path, "sys.exit(1)", usage="--optimize_tool")
    assert f"model.{name} is cut short" in add(export, tmp_path, ok=False, env=env)


def test_paddle_3_export_needs_the_newer_converter(tmp_path, export):
    (export / "model.pdmodel").rename(export / "model.json")
    assert "use paddle2onnx 2" in add(export, tmp_path, ok=False, env=converter(tmp_path, ""))


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux ends a child with its parent")
@pytest.mark.parametrize(
    "stop", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda number: number.name
)
def test_stopped_add_takes_the_converter_and_its_files_along(tmp_path, export, stop):
    (temporary := tmp_path / "tmp").mkdir()
    started = tmp_path / "started"
    body = f"tempfile.mkdtemp(); open({str(started)!r}, 'w').close(); time.sleep(100)"
    process = psutil.Popen(
        [sys.executable, "-m", "segserve", "add", export, "--store", tmp_path / "store"],
        env=os.environ | converter(tmp_path, body) | {"TMPDIR": str(temporary)},
        # A background job inherits a SIGINT that is ignored.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    wait_for(started.exists)
    (child,) = process.children()
    process.send_signal(stop)
    process.wait(30)
    wait_for(lambda: has_ended(child), 10)
    assert not list(temporary.iterdir())
    assert stop == signal.SIGKILL or not list(tmp_path.glob("store/*"))


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.tools
@pytest.mark.parametrize(
    ("form", "shape"),
    [("json", (-1, 3, -1, -1)), ("json", (1, 3, 50, 76)), ("pdmodel", (-1, 3, -1, -1))],
    ids=["json", "json fixed", "pdmodel"],
)
def test_layers_that_paddle2onnx_cannot_do_give_paddles_scores(tmp_path, form, shape):
    folder = exported(tmp_path, EXPORT_AWKWARD, form, *shape)
    assert "agrees with the Paddle model" in add(folder, tmp_path)
    wanted = np.load(folder / "wanted.npz")
    ours = dense.run(tmp_path / "store/export", wanted["x"])
    np.testing.assert_allclose(ours, wanted["y"], atol=1e-3)


@pytest.mark.tools
def test_wrong_conversion_is_refused_though_its_labels_are_right(tmp_path):
    real = str(Path(sysconfig.get_path("scripts"), "paddle2onnx"))
    body = (
        f"import onnx, subprocess; subprocess.run([{real!r}, *sys.argv[1:]], check=True)\n"
        "model = onnx.load(flags['save_file'])\n"
        "next(node for node in model.graph.node if node.op_type == 'Relu').op_type = 'Abs'\n"
        "onnx.save(model, flags['save_file'])"
    )
    env = converter(tmp_path, body, usage="--optimize_tool")
    message = add(exported(tmp_path, EXPORT_FLAT, "json"), tmp_path, ok=False, env=env)
    assert "scores differ" in message and FIXED_SIZE not in message


@pytest.mark.tools
@pytest.mark.outside
def test_pp_mobileseg_from_paddle_3_is_added(outside, tmp_path):
    source = outside / "exporters/paddle-mobileseg-pir"
    assert "agrees with the Paddle model" in add(source, tmp_path)


@pytest.mark.tools
@pytest.mark.outside
@pytest.mark.parametrize("form", ["pdmodel", "pir", "humanseg"])
def test_paddle_files_become_a_served_mask_with_one_add(outside, tmp_path, serve, form):
    humanseg, photo = outside / "models/pphumanseg-v1-lite-192", GOLDEN / "images/astronaut.png"
    source = humanseg / "paddle" if form == "humanseg" else GOLDEN / "paddle" / form
    assert "agrees with the Paddle model" in add(source, tmp_path)
    if form == "humanseg":
        wanted = segserve.load(humanseg).segment(photo).mask
    else:
        wanted = np.array(Image.open(GOLDEN / "expected/argmax_dynamic/astronaut.predict.png"))
    assert agreement(serve(tmp_path / "store").result(photo.read_bytes()), wanted) >= 0.9998
