"""Fused attention, against the untouched graph in plain onnxruntime."""

import json
import subprocess
import sys
from dataclasses import replace

import onnx
import pytest
from PIL import Image

from parts import ROOT
from parts.attention import HEADS, NEAR_MISSES, SPELLINGS, WIDTH, Layer, layer
from parts.graphs import Net
from parts.instances import FIXTURES
from parts.optimizing import SIZES, USUAL, analysed, assert_same_results, ops, places
from segserve.geometry import Size
from segserve.runtime import footprint, session
from segserve.runtime.graph import flash
from segserve.runtime.graph.image_graph import InputHints, infer_graph
from segserve.runtime.optimize import fuse_attention, optimize
from segserve.runtime.optimize.rewrites import attention
from segserve.system.limits import MB

pytestmark = pytest.mark.skipif(
    not flash.is_available(), reason="onnxruntime holds all the scores on this processor"
)
FUSED = "attention fused"
FIXED = Size(96, 64)
both_checks = pytest.mark.parametrize("size", [None, FIXED], ids=["whole", "in pieces"])


def fused(net):
    graph = analysed(net.model())
    result = fuse_attention(graph, "cpu")
    assert result.notes == ()
    assert_same_results(graph, result, SIZES[:2])
    return result


@both_checks
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_attention_is_fused_however_it_is_spelt(spelling, size):
    if size and spelling.startswith("operator") and not onnx.defs.has("Attention"):
        pytest.skip("this onnx has no Attention, so it cannot infer the shapes")
    result = fused(layer(spelling, size=size))
    assert places(result) == {FUSED: 1}
    assert not ops(result).keys() & {"Softmax", "Attention", "Einsum", "IsNaN"}


@both_checks
@pytest.mark.parametrize("case", NEAR_MISSES)
def test_near_miss_is_left_alone(case, size):
    graph = analysed(layer(case, size=size).model())
    result = fuse_attention(graph, "cpu")
    assert result.model is graph.model and result.notes == ()


def test_softmax_of_an_old_opset_spans_the_axes_from_its_own():
    for axis, count in ((3, 1), (None, 0)):
        net = Layer(opset=11)
        weights = net.node("Softmax", net.scores(), axis=axis)
        assert places(fused(net.finish(net.node("MatMul", weights, net.v))))[FUSED] == count


@pytest.mark.parametrize("shared_keys", [False, True], ids=["on the heads' axis", "shared keys"])
def test_count_of_windows_that_is_the_same_in_both_trials_is_not_taken_as_fixed(shared_keys):
    net = Layer()
    count = net.node("Slice", net.node("Shape", net.q), [2], [3])
    lacking = net.node("Mod", net.node("Neg", count), [1024])
    padded = net.node("Pad", net.q, net.node("Concat", [0] * 6, lacking, [0], axis=0))
    if shared_keys:
        windows = net.node("Reshape", net.swap(padded), [-1, 1024, HEADS, WIDTH])
        mixed = net.attend(net.product(net.swap(windows)))
        mixed = net.swap(net.node("Reshape", net.swap(mixed), [1, -1, HEADS, WIDTH]))
    else:
        windows = net.node("Reshape", padded, [1, -1, 1024, WIDTH])
        mixed = net.attend(net.product(windows, windows), windows)
        mixed = net.node("Reshape", mixed, [1, HEADS, -1, WIDTH])
    graph = analysed(net.finish(net.node("Slice", mixed, [0], count, [2])).model())
    assert_same_results(graph, fuse_attention(graph, "cpu"), [Size(96, 64), Size(320, 256)])


def test_scores_that_are_smaller_than_the_queries_are_left_alone():
    assert fused(layer("scaled scores", size=FIXED, coarser=8)).rewrites == ()


@pytest.mark.parametrize("provider", ["cpu", "openvino", "cuda", "cann", "webgpu", None])
def test_only_the_cpu_s_own_kernels_get_it(provider):
    graph = analysed(layer("dynamo").model())
    for result in (optimize(graph, USUAL, provider), fuse_attention(graph, provider)):
        assert (FUSED in places(result)) == (provider == "cpu")
        assert ("com.microsoft" in {o.domain for o in result.model.opset_import}) == (
            provider == "cpu"
        )


@both_checks
@pytest.mark.parametrize(
    "fault",
    [
        lambda found: replace(found, scale=1.01 * found.scale),
        lambda found: replace(found, values=found.keys),
    ],
    ids=["scale", "values"],
)
def test_wrong_fusion_is_dropped_with_a_note(monkeypatch, fault, size):
    fuse = attention._fuse
    monkeypatch.setattr(attention, "_fuse", lambda graph, found: fuse(graph, fault(found)))
    graph = analysed(layer("dynamo", size=size).model())
    result = fuse_attention(graph, "cpu")
    assert result.model is graph.model
    assert result.notes[0].startswith(f'dropped the rewrite "{FUSED}"')


def test_graph_of_one_size_is_checked_without_a_run_on_an_image(monkeypatch):
    graph = analysed(layer("TorchScript", size=FIXED).model())
    run, fed = session.run, []
    monkeypatch.setattr(
        session, "run", lambda opened, feed, *more: fed.extend(feed) or run(opened, feed, *more)
    )
    assert places(fuse_attention(graph, "cpu")) == {FUSED: 1}
    assert fed and "x" not in fed


def peak_and_scores(graph, model):
    size = Size(4096, 4096)
    scores = 4 * HEADS * (size.pixels // 8**2) * (size.pixels // 16**2)
    return footprint.measure(replace(graph, model=model)).peak(size), scores


def test_estimate_knows_that_the_scores_are_gone():
    graph = analysed(layer("scaled scores").model())
    peak, scores = peak_and_scores(graph, fuse_attention(graph, "cpu").model)
    assert peak < scores / 100


def test_estimate_counts_the_scores_of_a_kernel_that_the_graph_came_with():
    graph = analysed(layer("scaled scores").model())
    model = onnx.ModelProto.FromString(fuse_attention(graph, "cpu").model.SerializeToString())
    for node in model.graph.node:
        node.doc_string = ""
    peak, scores = peak_and_scores(graph, model)
    assert peak > scores


def test_kernel_that_would_hold_the_scores_is_neither_used_nor_trusted(monkeypatch):
    graph = analysed(layer("scaled scores").model())
    model = fuse_attention(graph, "cpu").model
    monkeypatch.setenv("ORT_DISABLE_FLASH_ATTENTION", "1")
    monkeypatch.setattr(flash, "is_available", flash.is_available.__wrapped__)
    assert fuse_attention(graph, "cpu").rewrites == ()
    peak, scores = peak_and_scores(graph, model)
    assert peak > scores


@pytest.mark.slow
@pytest.mark.parametrize("disabled", ["0", "1"], ids=["in blocks", "with all the scores"])
def test_large_photo_takes_no_more_than_it_reserves(tmp_path, monkeypatch, disabled):
    monkeypatch.setenv("ORT_DISABLE_FLASH_ATTENTION", disabled)
    Image.new("RGB", (1024, 1024)).save(tmp_path / "photo.png")
    folder = layer("dynamo").save(tmp_path / "m")
    case = {"model": folder, "image": tmp_path / "photo.png", "options": {}, "via": "http"}
    done = subprocess.run(
        [sys.executable, "-m", "parts.gauge"],
        input=json.dumps([case], default=str),
        cwd=ROOT / "tests",
        stdout=subprocess.PIPE,
        text=True,
        check=True,
    )
    (result,) = json.loads(done.stdout)
    scores_mb = 4 * HEADS * 128**2 * 64**2 / MB
    assert not result["error"] and result["used"] <= result["reserved"]
    assert (result["reserved"] > scores_mb) == (result["used"] > scores_mb) == (disabled == "1")


def test_layers_in_a_row_are_each_checked_alone():
    net = Layer(FIXED)
    first = net.node("Tanh", net.attend(net.scores()))
    assert places(fused(net.finish(net.attend(net.product(first))))) == {FUSED: 2}


def test_attention_of_the_first_sam_has_a_bias_and_is_left_alone():
    encoder = onnx.load(FIXTURES / "hf-sam/vision_encoder.onnx")
    graph, _ = infer_graph(encoder, InputHints(), analysed(Net().mix().model()).trials)
    result = fuse_attention(graph, "cpu")
    assert ops(result)["Softmax"] and result.model is graph.model and result.notes == ()
