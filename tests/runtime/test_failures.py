"""What a user is told when onnxruntime cannot read, open or run a graph."""

import re

import numpy as np
import onnx
import pytest

import segserve
from parts import graphs, weighty
from parts.graphs import Net
from parts.pictures import RED, flat
from segserve.context import RequestContext
from segserve.errors import ModelError, OverLimit, UnsupportedSize
from segserve.runtime import session
from segserve.runtime.providers import CPU
from segserve.scheduling.memory import MemoryBudget
from segserve.scheduling.scheduler import Scheduler

INTERNALS = re.compile(r"ONNXRuntimeError|::|\.(cc|h):\d|_src|[Ss]tatus|was false|INVALID_|FAIL")
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12\n"


def refusal(folder, **settings):
    with pytest.raises(ModelError) as caught:
        segserve.load(folder, threads=1, **settings)
    message = str(caught.value)
    assert not INTERNALS.search(message) and not re.search(r"\btile\b|smaller image", message)
    return message


def unknown_operator(model):
    model.graph.node[0].op_type = "Warp"


def custom_operator(model):
    model.graph.node[0].domain, model.graph.node[0].op_type = "mmdeploy", "grid_sampler"
    model.opset_import.add(domain="mmdeploy", version=1)


def undeclared_domain(model):
    model.graph.node[0].domain = "mmcv"


def newer_opset(model):
    model.opset_import[0].version = 99


def newer_ir_version(model):
    model.ir_version = 99


def short_weights(model):
    model.graph.initializer[0].raw_data = bytes(4)


def unknown_attribute(model):
    model.graph.node[0].attribute.append(onnx.helper.make_attribute("colour", 1))


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (unknown_operator, "operator Warp.*standard ONNX operators"),
        (custom_operator, "custom operator mmdeploy:grid_sampler.*standard ONNX operators"),
        (undeclared_domain, "custom operator of mmcv.*standard ONNX operators"),
        (newer_opset, r"has opset 99.*with opset \d+ or lower, or install a newer onnxruntime"),
        (newer_ir_version, r"has IR version 99.*ir_version \d+ or lower"),
        (short_weights, "another length than its shape.*copy or export it again"),
        (unknown_attribute, "attribute: colour.*export or convert it again"),
    ],
)
def test_graph_that_cannot_be_opened_names_its_cause_and_fix(tmp_path, spoil, words):
    path = Net().mix().save(tmp_path) / "model.onnx"
    model = onnx.load(path)
    spoil(model)
    path.write_bytes(model.SerializeToString())
    assert re.search(words, refusal(tmp_path))


@pytest.mark.parametrize(
    ("name", "change", "words"),
    [
        ("model.onnx", lambda data: data[: len(data) // 2], "cut short.*copy it again"),
        ("model.onnx", lambda data: b"", "is empty"),
        ("model.onnx", lambda data: LFS_POINTER, "model.onnx is a Git LFS pointer.*git lfs pull"),
        ("weights.bin", lambda data: LFS_POINTER, "weights.bin.* Git LFS pointer.*git lfs pull"),
        ("weights.bin", lambda data: data[:-1], "weights.bin is cut short.*copy it again"),
        ("weights.bin", None, "weights.bin.*missing; copy that file"),
    ],
)
def test_damaged_file_is_named(tmp_path, name, change, words):
    file = weighty.with_external_weights(graphs.heavy(1).save(tmp_path)) / name
    if change:
        file.write_bytes(change(file.read_bytes()))
    else:
        file.unlink()
    assert re.search(words, refusal(tmp_path))


@pytest.mark.parametrize(
    ("net", "words"),
    [
        (
            Net().then("Reshape", [1, 3, 7, 7]),
            r"its Reshape node cannot make the shape \[1,3,7,7\]",
        ),
        (Net().then("MatMul", np.ones((5, 5))), "its MatMul node gets tensors whose shapes do not"),
        (Net().shrink(2).then("Concat", "x", axis=1), "its Concat node gets tensors whose sides"),
    ],
)
def test_graph_that_runs_at_no_size_names_the_node(tmp_path, net, words):
    assert re.search(words, refusal(net.save(tmp_path)))


def test_size_that_the_graph_cannot_take_names_the_node_and_a_size_that_runs(tmp_path):
    model = segserve.load(graphs.squares_only().save(tmp_path), threads=1)
    with pytest.raises(UnsupportedSize, match=r"its Add node .* differ.*it runs \d+x\d+") as caught:
        model.segment(flat(RED, 40, 30))
    assert not INTERNALS.search(str(caught.value))


def test_load_that_cannot_fit_gets_no_advice_for_requests(tmp_path):
    huge = Net().mix()
    huge.then("Add", huge.node("ReduceSum", huge.node("Expand", 1.0, [40_000, 40_000])))
    assert re.search(r"\d{4,} MB.*max_memory_mb", refusal(huge.save(tmp_path), max_memory_mb=1000))


def test_system_that_has_no_more_memory_is_no_fault_of_the_graph():
    model = Net().then("Resize", "", "", [1, 3, 6_000_000, 6_000_000]).model()
    opened = session.open_session(model.SerializeToString(), {}, CPU, {}, 1)
    context = RequestContext(Scheduler(1, MemoryBudget(2**30, 0)))
    with pytest.raises(OverLimit, match=r"^the system ran out of memory while the network ran$"):
        session.run(opened, {"x": np.zeros((1, 3, 2, 2), np.float32)}, context)
