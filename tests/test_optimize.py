"""The optimiser's graphs, against the untouched graph in plain onnxruntime."""

from collections import Counter

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnx import TensorProto, helper, numpy_helper

from parts import GOLDEN, PORTRAIT
from parts.decoders import ALIGNMENTS, Layers, Map, random_decoder
from segserve.errors import DeadlinePassed
from segserve.geometry import Size
from segserve.runtime.graph.analysis import Hints, analyse
from segserve.runtime.optimize import kernels, optimize, optimizer, samples

USUAL = Size(1024, 1024)  # Work is only counted at this size, so it costs the tests nothing.
SIZES = (Size(96, 64), Size(75, 109), Size(9, 3))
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
REDUCE = "reduction over channels vectorised"


@pytest.fixture(autouse=True)
def blocks_of_16(monkeypatch):
    """The same rewrites are chosen on any machine that runs the tests."""
    monkeypatch.setattr(kernels, "block_size", lambda: 16)


@pytest.fixture(params=[(True, 11), (False, 18)], ids=["paddle", "pytorch"])
def net(request):
    return Layers(*request.param)


def analysed(model):
    return analyse(model, Hints())


def session_of(model, level=ort.GraphOptimizationLevel.ORT_ENABLE_ALL):
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.graph_optimization_level = 1, level
    return ort.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])


def assert_same_results(analysis, result, sizes=SIZES):
    original = session_of(analysis.model, ort.GraphOptimizationLevel.ORT_DISABLE_ALL)
    optimised, spec = session_of(result.model), analysis.input
    assert [v.name for v in optimised.get_outputs()] == [v.name for v in original.get_outputs()]
    for size in dict.fromkeys(map(spec.fitted, sizes)):
        shape = (spec.batch or 2, spec.channels, *size.shape)
        feed = {spec.name: np.random.default_rng(1).normal(size=shape).astype(spec.dtype)}
        for ours, theirs in zip(optimised.run(None, feed), original.run(None, feed), strict=True):
            assert ours.shape == theirs.shape
            assert np.abs(ours - theirs).max() <= 5e-5 * max(np.abs(theirs).max(), 0.1)


def assert_standard(model):
    """The checker wants the outputs declared, and an analysed graph has only their names."""
    declared = onnx.ModelProto.FromString(model.SerializeToString())
    del declared.graph.output[:]
    onnx.checker.check_model(declared, full_check=True)
    assert {node.domain for node in model.graph.node} == {""}


def checked(model, usual=USUAL, on_cpu=True, sizes=SIZES):
    """Optimise, and require a right result in which the check at load had nothing to drop."""
    analysis = analysed(model)
    before = analysis.model.SerializeToString()
    result = optimize(analysis, usual, on_cpu)
    assert result.notes == ()
    assert analysis.model.SerializeToString() == before
    assert_same_results(analysis, result, sizes)
    assert_standard(result.model)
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


def fusing_head(net, outputs=16, **resize):
    fine = net.stem(16)
    coarse = net.block(net.pool(fine, 4), 64)
    return net.block(net.concat(net.resize(coarse, fine, **resize), fine), outputs)


@pytest.mark.parametrize("alignment", ALIGNMENTS)
def test_pointwise_convolution_is_split_across_a_concat(net, alignment):
    result = checked(net.model(fusing_head(net, alignment=alignment)))
    assert places(result)[POINTWISE] == 1
    assert (16, 64, 1, 1) in filters(result)
    assert (16, 80, 1, 1) not in filters(result)


@pytest.mark.parametrize("mode, factor", [("nearest", 2), ("cubic", 3), ("linear", 2.5)])
def test_pointwise_convolution_moves_ahead_of_a_resize_by_scales(net, mode, factor):
    enlarged = net.resize(net.stem(64, stride=8), factor, mode=mode)
    assert places(checked(net.model(net.block(enlarged, 16))))[POINTWISE] == 1


def test_resized_map_that_something_else_reads_stays_right(net):
    fine = net.stem(16)
    enlarged = net.resize(net.block(net.pool(fine, 4), 128), fine)
    other = net.conv(net.apply("Tanh", enlarged), 128)
    result = checked(net.model(net.apply("Add", net.block(enlarged, 128), other)))
    assert places(result)[POINTWISE] == 1


@pytest.mark.parametrize(
    "head",
    [
        lambda net, x: net.conv(net.apply("Relu", net.resize(x, 4)), 16),
        lambda net, x: net.conv(net.resize(x, 4), 16, pads=[1, 1, 1, 1]),
        lambda net, x: net.conv(net.resize(x, 4), 16, strides=[2, 2]),
        lambda net, x: net.conv(net.resize(x, 4), 16, group=2),
        lambda net, x: net.conv(net.resize(x, 2), 512),
        lambda net, x: net.conv(net.apply("Concat", *[net.resize(x, 2)] * 2, axis=2), 16),
    ],
    ids=["activation", "pads", "stride", "groups", "more work", "joined by rows"],
)
def test_convolution_that_must_not_move_stays_after_its_resize(head):
    net = Layers()
    assert POINTWISE not in places(checked(net.model(head(net, net.stem(32, stride=16)))))


def test_convolution_stays_after_a_resize_that_extrapolates():
    net = Layers()
    region, scales = np.array([0, 0, -0.5, -0.5, 1, 1, 1, 1]), np.array([1.0, 1, 4, 4])
    mode = {"mode": "linear", "coordinate_transformation_mode": "tf_crop_and_resize"}
    cropped = net.apply("Resize", net.stem(64, stride=16), region, scales, **mode)
    assert checked(net.model(net.conv(cropped, 16))).rewrites == ()


def test_linear_layers_in_a_row_become_one(net):
    wide = net.norm(net.conv(net.stem(16), 64, 3, strides=[2, 2]))
    result = checked(net.model(net.conv(net.conv(wide, 48), 5)))
    assert places(result)[MERGE] == 2
    assert filters(result) == [(16, 3, 3, 3), (5, 16, 3, 3)]


@pytest.mark.parametrize(
    "head",
    [
        lambda net, x: net.conv(net.block(x, 64), 16),
        lambda net, x: net.conv(net.conv(x, 4), 64),
        lambda net, x: net.conv(net.conv(x, 64), 16, 3),
        lambda net, x: net.apply("Add", (wide := net.conv(x, 64)), net.conv(wide, 64)),
        lambda net, x: net.conv(
            net.apply("Add", net.conv(x, 64), np.arange(2.0)[:, None, None, None]), 16
        ),
    ],
    ids=["activation", "bottleneck", "padded second", "two readers", "shift by batch"],
)
def test_layers_that_must_not_merge_stay_apart(head):
    net = Layers()
    assert MERGE not in places(checked(net.model(head(net, net.stem(32)))))


def segformer_head(net):
    pyramid = [net.stem(16)]
    pyramid += [net.block(net.pool(pyramid[0], by), 32) for by in (2, 4)]
    images = [net.image(net.linear(net.tokens(x), 64), like=x) for x in pyramid]
    resized = [images[0], *(net.resize(image, pyramid[0]) for image in images[1:])]
    return net.conv(net.block(net.concat(*resized), 64), 5)


@pytest.mark.parametrize("on_cpu", [True, False])
def test_transformer_decoder_keeps_one_small_convolution_a_level(net, on_cpu):
    result = checked(net.model(segformer_head(net)), on_cpu=on_cpu)
    assert [places(result)[label] for label in (LAYER, POINTWISE, MERGE)] == [3, 2, 3]
    assert "MatMul" not in ops(result)
    assert (RESIZE in places(result)) == on_cpu


@pytest.mark.parametrize("paddle, opset", [(True, 13), (False, 20)])
def test_feed_forward_block_becomes_convolutions(paddle, opset):
    net = Layers(paddle, opset)
    result = checked(net.model(net.feed_forward(net.stem(16))))
    assert TOKENS in places(result)
    assert "MatMul" not in ops(result)


def test_linear_layer_stays_where_the_reshape_mixes_channels_and_pixels():
    net = Layers()
    x = net.stem(16)
    flat = net.apply("Transpose", net.linear(net.tokens(x), 32), perm=[0, 2, 1])
    target = net.node("Concat", [0, 16, -1], net.dims(x.name, 3, 4), axis=0)
    assert "MatMul" in ops(
        checked(net.model(net.conv(Map(net.node("Reshape", flat.name, target), 16), 5)))
    )


@pytest.mark.parametrize("block, padded", [(8, 88), (16, 96)])
def test_odd_channels_are_padded_to_the_cpu_s_blocks(net, monkeypatch, block, padded):
    monkeypatch.setattr(kernels, "block_size", lambda: block)
    fine = net.stem(18)
    joined = net.concat(fine, net.resize(net.block(net.pool(fine, 2), 64), fine))
    result = checked(net.model(net.block(net.depthwise(joined), 32)))
    assert places(result)[PAD] == 1
    assert (padded, 1, 3, 3) in filters(result)


def test_padding_passes_through_gates_residuals_and_constants(net):
    x = net.stem(18)
    gated = net.squeeze_excite(net.norm(net.apply("Sigmoid", net.depthwise(x))))
    scaled = net.apply("Div", gated, np.linspace(1, 2, 18)[:, None, None])
    result = checked(net.model(net.conv(net.apply("Add", x, scaled), 5)))
    assert (32, 1, 3, 3) in filters(result)


@pytest.mark.parametrize(
    "middle",
    [
        lambda net, x: net.apply("Softmax", x, axis=1),
        lambda net, x: net.apply("Div", x, net.apply("Add", net.apply("Relu", x), 1.0)),
        lambda net, x: net.conv(x, 18, 3, group=2),
        lambda net, x: net.apply("Add", x, net.concat(net.conv(x, 6), net.conv(x, 12))),
    ],
    ids=["softmax", "division", "groups", "unlike layouts"],
)
def test_channels_stay_unpadded_where_a_node_would_notice(middle):
    net = Layers()
    result = checked(net.model(net.conv(middle(net, net.depthwise(net.stem(18))), 5)))
    assert PAD not in places(result)


@pytest.mark.parametrize("size", [None, Size(96, 96), Size(102, 94)], ids=str)
@pytest.mark.parametrize("dilation", [1, 3])
def test_wide_convolution_gets_winograd_at_any_size(size, dilation):
    net = Layers(size=size)
    x = net.stem(256, stride=2 if size else 8)
    result = checked(net.model(net.block(x, 256, 3, dilation=dilation)))
    assert places(result)[WINOGRAD] == 1
    expected = {1: [(256, 256, 1, 1)] * 36, 3: [(256, 256, 1, 3)] * 18}[dilation]
    assert [shape for shape in filters(result) if shape[1] == 256] == expected


@pytest.mark.parametrize(
    "channels, attributes, usual",
    [
        (32, {}, USUAL),
        (128, {}, Size(64, 64)),
        (128, {"strides": [2, 2]}, USUAL),
        (128, {"pads": [2, 0, 0, 2]}, USUAL),
        (128, {"group": 2}, USUAL),
    ],
    ids=["narrow", "few pixels", "stride", "pads", "groups"],
)
def test_other_convolutions_stay_direct(channels, attributes, usual):
    net = Layers()
    model = net.model(net.conv(net.stem(channels, stride=16), channels, 3, **attributes))
    assert checked(model, usual).rewrites == ()


def test_winograd_stops_before_the_weights_grow_too_much():
    net = Layers()
    x = net.stem(256, stride=32)
    for _ in range(5):
        x = net.block(x, 256, 3)
    model = net.model(x)
    result = optimize(analysed(model), Size(4096, 4096), on_cpu=True)
    assert 0 < places(result)[WINOGRAD] < 5
    assert result.model.ByteSize() <= model.ByteSize() + 9 * 2**20


def test_resize_loads_after_a_rewrite_has_revealed_its_rank():
    net = Layers()
    x = net.stem(128, stride=8)
    unknown = net.node("Compress", net.node("Shape", x.name), np.ones(4, bool), axis=0)
    hidden = net.apply("Reshape", x, unknown)
    enlarged = net.resize(net.conv(net.pool(hidden, 2), 128, 3), hidden, mode="nearest")
    assert WINOGRAD in places(checked(net.model(net.apply("Tanh", enlarged))))


@pytest.mark.parametrize("alignment", ALIGNMENTS)
def test_3x3_convolution_moves_ahead_of_large_enlargements(net, alignment):
    fine = net.stem(16, stride=8)
    pooled = net.block(net.apply("GlobalAveragePool", fine), 128)
    coarse = net.block(net.pool(fine, 8), 128)
    joined = net.concat(
        net.resize(pooled, fine, alignment), fine, net.resize(coarse, fine, alignment)
    )
    result = checked(net.model(net.block(joined, 32, 3)))
    assert places(result)[TAPS] == 2
    assert (32, 16, 3, 3) in filters(result)


def test_separable_convolution_moves_ahead_of_a_resize_by_scales(net):
    coarse = net.stem(256, stride=32)
    fine = net.apply("Tanh", net.resize(net.block(coarse, 16), 4, mode="nearest"))
    joined = net.concat(net.resize(coarse, 4), fine)
    assert places(checked(net.model(net.conv(net.depthwise(joined), 32))))[TAPS] == 1


@pytest.mark.parametrize("alignment", ALIGNMENTS)
def test_sum_of_resizes_runs_with_the_channels_last(net, alignment):
    fine = net.stem(16)
    first, second = (net.resize(net.pool(fine, by), fine, alignment) for by in (2, 4))
    total = net.apply("Add", net.apply("Add", first, second), fine)
    assert places(checked(net.model(net.block(total, 16, 3))))[RESIZE] == 2


@pytest.mark.parametrize(
    "size, whole", [(Size(256, 192), True), (Size(250, 190), False), (None, False)]
)
def test_resize_gets_scales_only_where_they_can_never_change(size, whole):
    net = Layers(size=size)
    fine = net.stem(32)
    result = checked(net.model(net.apply("Add", net.resize(net.pool(fine, 4), fine), fine)))
    (node,) = [node for node in result.model.graph.node if node.op_type == "Resize"]
    assert places(result)[RESIZE] == 1
    assert len(node.input) == (3 if whole else 4)


def test_resize_that_names_its_axes_stays_right():
    net = Layers(paddle=False, opset=18)
    fine = net.stem(16)
    coarse, sides = net.block(net.pool(fine, 4), 64), net.dims(fine.name, 2, 4)
    enlarged = net.apply("Resize", coarse, "", "", sides, mode="linear", axes=[2, 3])
    result = checked(net.model(net.block(net.concat(enlarged, fine), 16)))
    assert places(result)[POINTWISE] == places(result)[RESIZE] == 1


@pytest.mark.parametrize("ceiling, fires", [(6.0, True), (4.0, False)])
def test_hard_swish_is_respelt_only_with_its_own_constants(net, ceiling, fires):
    x = net.apply("Mul", net.conv(net.stem(16), 16), 8.0)
    result = checked(net.model(net.hard_swish(x, ceiling)))
    assert (SWISH in places(result), "Clip" not in ops(result)) == (fires, fires)


def test_channel_shuffle_becomes_one_node(net):
    result = checked(net.model(net.shuffle(net.stem(24), groups=3)))
    assert places(result) == {SHUFFLE: 1}
    assert not {"Shape", "Transpose"} & set(ops(result))


@pytest.mark.parametrize("axis, count", [(1, 2), (2, 0)])
def test_only_reductions_over_the_channels_are_respelt(net, axis, count):
    assert places(checked(net.model(net.spatial_attention(net.stem(32), axis))))[REDUCE] == count


def test_cpu_without_blocked_kernels_gets_only_the_general_rewrites(monkeypatch):
    monkeypatch.setattr(kernels, "block_size", lambda: 0)
    net = Layers()
    assert set(places(checked(net.model(segformer_head(net))))) == {LAYER, POINTWISE, MERGE}


def test_size_of_the_cut_resize_is_still_the_second_output(net):
    result = checked(net.model(net.resize(net.conv(fusing_head(net), 5), Map("x", 3))))
    assert POINTWISE in places(result)
    assert len(result.model.graph.output) == 2


def test_tensor_that_only_an_if_reads_is_kept():
    net = Layers(paddle=False)
    wide = net.conv(net.stem(16), 64)
    copy = net.apply("Identity", wide)
    result = helper.make_tensor_value_info("inner", TensorProto.FLOAT, None)
    body = helper.make_graph(
        [helper.make_node("Neg", [copy.name], ["inner"])], "body", [], [result]
    )
    chosen = net.node("If", np.array(True), then_branch=body, else_branch=body)
    total = net.apply("Add", net.conv(wide, 64), chosen)
    assert places(checked(net.model(net.conv(net.conv(total, 64), 5))))[MERGE] == 1


def test_float16_graph_is_left_alone():
    net = Layers(paddle=False)
    model = net.model(net.spatial_attention(net.hard_swish(fusing_head(net, outputs=32))))
    del model.graph.value_info[:]
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.elem_type = TensorProto.FLOAT16
    for tensor in model.graph.initializer:
        if tensor.data_type == TensorProto.FLOAT:
            half = numpy_helper.to_array(tensor).astype(np.float16)
            tensor.CopyFrom(numpy_helper.from_array(half, tensor.name))
    analysis = analysed(model)
    result = optimize(analysis, USUAL, on_cpu=True)
    assert (result.model is analysis.model, result.notes) == (True, ())


def test_quantised_part_is_left_alone():
    net = Layers(paddle=False)

    def quantised(x):
        scale = (0.05, np.array(128, np.uint8))
        return net.apply("DequantizeLinear", net.apply("QuantizeLinear", x, *scale), *scale)

    enlarged = net.resize(quantised(net.stem(128, stride=16)), 4)
    wide = net.conv(quantised(net.conv(enlarged, 128)), 128, 3)
    assert optimize(analysed(net.model(wide)), USUAL, on_cpu=True).rewrites == ()


def test_graph_with_nothing_to_rewrite_is_neither_run_nor_copied(monkeypatch):
    net = Layers()
    analysis = analysed(net.model(net.conv(net.stem(16), 5)))
    monkeypatch.setattr(samples.Samples, "_runs", property(lambda _: pytest.fail("it was run")))
    assert optimize(analysis, USUAL, on_cpu=True).model is analysis.model


def with_rewrite(monkeypatch, apply):
    monkeypatch.setattr(
        optimizer, "GENERAL", (optimizer.Rewrite("faulty", apply), *optimizer.GENERAL)
    )
    net = Layers()
    return analysed(net.model(fusing_head(net)))


def slightly_wrong(graph):
    *_, last = graph.nodes("Relu")
    graph.replace(last.output, graph.add("LeakyRelu", last.inputs[0], alpha=0.001))
    return 1


def right_at_one_size(graph):
    (node,) = graph.nodes("Resize")
    scales = np.array([1.0, 1, 4, 4])
    graph.replace(node.output, graph.add("Resize", node.inputs[0], "", scales, mode="linear"))
    return 1


@pytest.mark.parametrize("faulty", [slightly_wrong, right_at_one_size, lambda graph: 1 // 0])
def test_faulty_rewrite_is_dropped_with_a_note_and_the_rest_are_kept(monkeypatch, faulty):
    analysis = with_rewrite(monkeypatch, faulty)
    result = optimize(analysis, USUAL, on_cpu=True)
    (note,) = result.notes
    assert note.startswith('dropped the rewrite "faulty": ')
    assert set(places(result)) == {POINTWISE, RESIZE}
    assert_same_results(analysis, result)


def test_stopping_the_load_is_not_taken_for_a_faulty_rewrite(monkeypatch):
    def stopped(graph):
        raise DeadlinePassed("stopped")

    with pytest.raises(DeadlinePassed):
        optimize(with_rewrite(monkeypatch, stopped), USUAL, on_cpu=True)


def test_same_graph_gives_the_same_bytes_and_can_be_optimised_again():
    net = Layers()
    model = net.model(net.block(net.block(segformer_head(net), 128), 128, 3))
    first, second = (optimize(analysed(model), USUAL, on_cpu=False).model for _ in range(2))
    assert first.SerializeToString() == second.SerializeToString()
    assert WINOGRAD in places(checked(first))


@pytest.mark.parametrize(
    "folder", [PORTRAIT, GOLDEN / "models/logits_dynamic"], ids=lambda p: p.name
)
def test_real_exports_keep_their_results(folder):
    assert checked(onnx.load(folder / "model.onnx"), sizes=SIZES[:2]).rewrites


def test_random_decoders_keep_their_results(monkeypatch):
    fired = Counter()
    for seed in range(30):
        print("seed", seed)
        monkeypatch.setattr(kernels, "block_size", lambda seed=seed: (16, 8)[seed % 2])
        size = Size(256, 192) if seed % 5 == 0 else None
        fired += places(checked(random_decoder(seed, size)))
    assert set(fired) == {rewrite.label for rewrite in optimizer.GENERAL + optimizer.BLOCKED}
