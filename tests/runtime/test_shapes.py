"""Shapes that are worked out without a run, against those of a run."""

import numpy as np
import onnx
import pytest

from parts import GOLDEN, PORTRAIT, weighty
from parts.graphs import Net
from parts.optimizing import analysed, session_of
from segserve.geometry import Size
from segserve.runtime import footprint
from segserve.runtime.graph import files, shapes
from segserve.runtime.graph.editor import ending_at

PADDLE_EXPORTS = sorted((GOLDEN / "models").glob("*/model.onnx"))[:4]


def padded_to_windows():
    """As a Swin transformer pads its cells to whole windows of 14."""
    net = Net().shrink(32)
    missing = net.node("Mod", net.node("Neg", net.node("Shape", net.last)), [1, 1, 14, 14])
    net.then("Pad", net.node("Concat", [0, 0, 0, 0], missing, axis=0))
    return net.mix(np.ones((4096, 3))).then("Relu").mix(np.eye(4096)[:2]).enlarge()


def compared():
    net = Net()
    net.last = net.node(
        "And", net.node("GreaterOrEqual", "x", 0.0), net.node("LessOrEqual", "x", 1.0)
    )
    return net.then("Cast", to=onnx.TensorProto.FLOAT)


@pytest.mark.parametrize(
    "source",
    [PORTRAIT / "model.onnx", *PADDLE_EXPORTS, weighty.attention, padded_to_windows, compared],
)
def test_every_shape_is_the_one_that_onnxruntime_gives(source):
    model = source().model() if callable(source) else files.read(source)
    given = model.graph.input[0]
    sides = zip(given.type.tensor_type.shape.dim, (1, 3, 64, 96), strict=True)
    image = np.zeros([max(0, side.dim_value) or free for side, free in sides], np.float32)
    steps = shapes.infer(model, {given.name: shapes.Tensor.like(image)})
    ours = {step.node.output[0]: step.outputs[0] and step.outputs[0].shape for step in steps}
    theirs = session_of(ending_at(model, ours, "Shape")).run(None, {given.name: image})
    assert ours == {name: tuple(shape) for name, shape in zip(ours, theirs, strict=True)}


def test_shape_that_depends_on_values_is_not_guessed():
    model = Net().then("NonZero").then("Neg").model()
    steps = shapes.infer(model, {"x": shapes.Tensor.like(np.zeros((1, 3, 4, 4), np.float32))})
    assert [step.outputs for step in steps] == [[None], [None]]


def largest_and_peak(net, size):
    measured = footprint.measure(analysed(net.model()))
    return measured.largest(size), measured.peak(size)


def test_attention_grows_with_the_square_of_the_pixels_even_from_a_large_first_size():
    net = weighty.attention(stride=32)
    # The first size that this graph takes is 512x512.
    net.then("Add", net.node("ReduceMean", net.node("Gather", "x", [500], axis=2)))
    scores = 4 * (6144 // 32 * 4096 // 32) ** 2
    largest, peak = largest_and_peak(net, Size(6144, 4096))
    assert largest == scores and 2 * scores <= peak <= 4 * scores


def test_padding_of_a_small_input_does_not_hide_growth():
    widest = 4 * 4096 * 196 * 140  # 192x128 cells, padded to multiples of 14
    largest, _ = largest_and_peak(padded_to_windows(), Size(6144, 4096))
    assert 0.9 * widest <= largest <= 1.2 * widest


def test_tensor_made_from_the_inputs_shape_alone_counts_in_each_run():
    net = Net().mix()
    grid = net.node("Expand", 1.0, net.node("Mul", net.node("Shape", "x"), [1, 10, 1, 1]))
    net.then("Add", net.node("ReduceMean", grid, axes=[1]))
    assert largest_and_peak(net, Size(1000, 1000))[0] == 4 * 30 * 1000 * 1000


def test_attention_inside_one_operator_counts_its_scores():
    net = Net(opset=23).shrink(8).mix(np.ones((8, 3)))
    sides = net.node("Shape", net.last)
    tokens = net.then("Reshape", [1, 8, -1]).then("Transpose", perm=[0, 2, 1]).last
    net.then("Attention", tokens, tokens, q_num_heads=2, kv_num_heads=2)
    net.then("Transpose", perm=[0, 2, 1]).then("Reshape", sides).enlarge()
    if not onnx.defs.has("Attention"):
        pytest.skip("this onnx has no Attention")
    scores = 4 * 2 * (256 * 256) ** 2
    assert scores <= largest_and_peak(net, Size(2048, 2048))[1] <= 2 * scores


def test_levels_that_are_summed_count_together_since_onnxruntime_makes_them_all_first():
    net = Net().mix(np.ones((64, 3)))
    source = net.last
    total = net.node("Sin", source)
    for level in range(1, 9):
        total = net.node("Add", total, net.node("Pow", source, float(level)))
    net.last = total
    level_bytes = 4 * 64 * 1000 * 1000
    assert largest_and_peak(net, Size(1000, 1000))[1] >= 9 * level_bytes
