"""Runs the optimiser as a load does, and compares its graph with the untouched one."""

from collections import Counter

import numpy as np
import onnx
import onnxruntime as ort

from segserve.context import RequestContext
from segserve.geometry import Size
from segserve.predictors.semantic.graph.semantic_graph import try_semantic_graph
from segserve.runtime.graph import lookup
from segserve.runtime.graph.image_graph import InputHints
from segserve.runtime.graph.weights import embed, set_apart
from segserve.runtime.optimize import optimize
from segserve.runtime.trials import Trials
from segserve.scheduling.memory import MemoryBudget
from segserve.scheduling.scheduler import Scheduler

USUAL = Size(1024, 1024)  # Work is only counted at this size, so it costs the tests nothing.
SIZES = (Size(96, 64), Size(75, 109), Size(9, 3))


class Label:
    """The words in which each rewrite is reported."""

    LAYER = "decoder's linear layer as a 1x1 convolution"
    POINTWISE = "1x1 convolution moved ahead of Resize"
    MERGE = "consecutive linear layers merged"
    SWISH = "hard swish spelt with HardSigmoid"
    TAPS = "3x3 convolution moved ahead of Resize"
    PAD = "channels padded to whole blocks"
    TOKENS = "transformer layer kept in the image layout"
    SHUFFLE = "channel shuffle as a Gather"
    WINOGRAD = "3x3 convolution by Winograd's algorithm"
    RESIZE = "Resize moved to a vectorised kernel"
    BIAS = "bias kept in float32"
    REDUCE = "reduction over channels vectorised"


def analysed(model, memory=2**40):
    """As at load, with the large weights held apart from the graph."""
    weights = {}
    for tensor in lookup.tensors(model.graph):
        set_apart(tensor, weights)
    context = RequestContext(Scheduler(1, MemoryBudget(memory, 0)))
    return try_semantic_graph(model, InputHints(), Trials(weights, context, timeout=60))


def whole(model, weights):
    copy = onnx.ModelProto.FromString(model.SerializeToString())
    embed(copy, weights)
    return copy


def session_of(model, level=ort.GraphOptimizationLevel.ORT_ENABLE_ALL):
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.graph_optimization_level = 1, level
    return ort.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])


def assert_same_results(analysis, result, sizes=SIZES):
    untouched = whole(analysis.model, analysis.trials.weights)
    original = session_of(untouched, ort.GraphOptimizationLevel.ORT_DISABLE_ALL)
    optimised, spec = session_of(whole(result.model, result.weights)), analysis.input
    assert [v.name for v in optimised.get_outputs()] == [v.name for v in original.get_outputs()]
    for size in dict.fromkeys(map(spec.fitted, sizes)):
        shape = (spec.batch or 2, spec.channels, *size.shape)
        feed = {spec.name: np.random.default_rng(1).normal(size=shape).astype(spec.dtype)}
        for ours, theirs in zip(optimised.run(None, feed), original.run(None, feed), strict=True):
            assert ours.shape == theirs.shape
            assert np.abs(ours - theirs).max() <= 5e-5 * max(np.abs(theirs).max(), 0.1)


def assert_standard(model):
    """The checker wants the outputs declared, and an analysed graph has only their names."""
    del model.graph.output[:]
    onnx.checker.check_model(model, full_check=True)
    assert {node.domain for node in model.graph.node} == {""}


def checked(model, usual=USUAL, provider="cpu", sizes=SIZES):
    """Optimise, and require a right result in which the check at load had nothing to drop."""
    analysis = analysed(model)
    before = analysis.model.SerializeToString()
    result = optimize(analysis, usual, provider)
    assert result.notes == ()
    assert analysis.model.SerializeToString() == before
    assert_same_results(analysis, result, sizes)
    assert_standard(whole(result.model, result.weights))
    return result


def places(result):
    """How often each rewrite applied."""
    pairs = (text.rstrip(")").rsplit(" (", 1) for text in result.rewrites)
    return Counter({label: int(count) for label, count in pairs})


def ops(result):
    return Counter(node.op_type for node in result.model.graph.node)


def filters(result):
    """The shapes of the convolutions' weights."""
    shapes = {tensor.name: tuple(tensor.dims) for tensor in result.model.graph.initializer}
    return [shapes[node.input[1]] for node in result.model.graph.node if node.op_type == "Conv"]


def slightly_wrong(graph):
    """A faulty rewrite, which lets a thousandth of the negative values through."""
    *_, last = graph.nodes("Relu")
    graph.replace(last.output, graph.add("LeakyRelu", last.inputs[0], alpha=0.001))
    return 1


def right_at_one_size(graph):
    """A faulty rewrite, which holds only where the sides are multiples of 16."""
    (node,) = graph.nodes("Resize")
    scales = np.array([1.0, 1, 4, 4])
    graph.replace(node.output, graph.add("Resize", node.inputs[0], "", scales, mode="linear"))
    return 1
