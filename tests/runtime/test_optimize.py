"""The optimiser's graphs, against the untouched graph in plain onnxruntime."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnx import TensorProto, helper, numpy_helper

from parts import GOLDEN, PORTRAIT
from parts.decoders import ALIGNMENTS, Layers, Map, fusing_head, random_decoder, segformer_head
from parts.graphs import Net
from parts.near_misses import NEAR_MISSES
from parts.optimizing import (
    SIZES,
    USUAL,
    Label,
    analysed,
    assert_same_results,
    checked,
    filters,
    ops,
    places,
    right_at_one_size,
    slightly_wrong,
    whole,
)
from parts.server import wait_for
from segserve.context import RequestContext
from segserve.errors import Cancelled
from segserve.geometry import Size
from segserve.predictors.loading import optimized
from segserve.runtime.graph import lookup
from segserve.runtime.optimize import kernels, optimize, optimizer
from segserve.runtime.optimize.reference import ReferenceTrials
from segserve.runtime.optimize.rewrites import winograd
from segserve.runtime.providers import PROVIDERS, ProviderConfig


@pytest.fixture(autouse=True)
def blocks_of_16(monkeypatch):
    """The same rewrites are chosen on any machine that runs the tests."""
    monkeypatch.setattr(kernels, "block_size", lambda: 16)


@pytest.fixture(params=[(True, 11), (False, 18)], ids=["paddle", "pytorch"])
def net(request):
    return Layers(*request.param)


@pytest.mark.parametrize("alignment", ALIGNMENTS)
def test_pointwise_convolution_is_split_across_a_concat(net, alignment):
    result = checked(net.model(fusing_head(net, alignment=alignment)))
    assert places(result)[Label.POINTWISE] == 1
    assert (16, 64, 1, 1) in filters(result)
    assert (16, 80, 1, 1) not in filters(result)


@pytest.mark.parametrize("mode, factor", [("nearest", 2), ("cubic", 3), ("linear", 2.5)])
def test_pointwise_convolution_moves_ahead_of_a_resize_by_scales(net, mode, factor):
    enlarged = net.resize(net.stem(64, stride=8), factor, mode=mode)
    assert places(checked(net.model(net.block(enlarged, 16))))[Label.POINTWISE] == 1


def test_resized_map_that_something_else_reads_stays_right(net):
    fine = net.stem(16)
    enlarged = net.resize(net.block(net.pool(fine, 4), 128), fine)
    other = net.conv(net.apply("Tanh", enlarged), 128)
    result = checked(net.model(net.apply("Add", net.block(enlarged, 128), other)))
    assert places(result)[Label.POINTWISE] == 1


@pytest.mark.parametrize("case", NEAR_MISSES)
def test_near_miss_is_left_alone(case):
    (label, build), net = NEAR_MISSES[case], Layers()
    assert label not in places(checked(net.model(build(net))))


def test_winograd_is_not_used_on_few_pixels():
    net = Layers()
    model = net.model(net.conv(net.stem(128, stride=16), 128, 3))
    assert checked(model, usual=Size(64, 64)).rewrites == ()


def test_linear_layers_in_a_row_become_one(net):
    wide = net.norm(net.conv(net.stem(16), 64, 3, strides=[2, 2]))
    result = checked(net.model(net.conv(net.conv(wide, 48), 5)))
    assert places(result)[Label.MERGE] == 2
    assert filters(result) == [(16, 3, 3, 3), (5, 16, 3, 3)]


@pytest.mark.parametrize("on_cpu", [True, False])
def test_transformer_decoder_keeps_one_small_convolution_a_level(net, on_cpu):
    result = checked(net.model(segformer_head(net)), provider="cpu" if on_cpu else None)
    assert [places(result)[label] for label in (Label.LAYER, Label.POINTWISE, Label.MERGE)] == [
        3,
        2,
        3,
    ]
    # On the CPU, the finest level and the classifier then run with the channels last.
    assert ops(result)["MatMul"] == (2 if on_cpu else 0)
    assert (Label.RESIZE in places(result)) == on_cpu


@pytest.mark.parametrize("paddle, opset", [(True, 13), (False, 20)])
def test_feed_forward_block_becomes_convolutions(paddle, opset):
    net = Layers(paddle, opset)
    result = checked(net.model(net.feed_forward(net.stem(16))))
    assert Label.TOKENS in places(result)
    assert "MatMul" not in ops(result)


@pytest.mark.parametrize("block, padded", [(8, 88), (16, 96)])
def test_odd_channels_are_padded_to_the_cpu_s_blocks(net, monkeypatch, block, padded):
    monkeypatch.setattr(kernels, "block_size", lambda: block)
    fine = net.stem(18)
    joined = net.concat(fine, net.resize(net.block(net.pool(fine, 2), 64), fine))
    result = checked(net.model(net.block(net.depthwise(joined), 32)))
    assert places(result)[Label.PAD] == 1
    assert (padded, 1, 3, 3) in filters(result)


def test_padding_passes_through_gates_residuals_and_constants(net):
    x = net.stem(18)
    gated = net.squeeze_excite(net.norm(net.apply("Sigmoid", net.depthwise(x))))
    scaled = net.apply("Div", gated, np.linspace(1, 2, 18)[:, None, None])
    result = checked(net.model(net.conv(net.apply("Add", x, scaled), 5)))
    assert (32, 1, 3, 3) in filters(result)


@pytest.mark.parametrize("size", [None, Size(48, 48), Size(47, 45)], ids=str)
@pytest.mark.parametrize("dilation", [1, 3])
def test_wide_convolution_gets_winograd_at_any_size(size, dilation):
    net = Layers(size=size)
    x = net.stem(256, stride=1 if size else 16)
    result = checked(net.model(net.block(x, 256, 3, dilation=dilation)))
    assert places(result)[Label.WINOGRAD] == 1
    expected = {1: [(256, 256, 1, 1)] * 36, 3: [(256, 256, 1, 3)] * 18}[dilation]
    assert [shape for shape in filters(result) if shape[1] == 256] == expected


def test_winograd_stops_before_the_weights_grow_too_much(monkeypatch):
    monkeypatch.setattr(winograd, "_LEAST_GROWTH", 8 * 2**20)
    net = Layers()
    x = net.stem(256, stride=32)
    for _ in range(5):
        x = net.block(x, 256, 3)
    analysis = analysed(net.model(x))
    result = optimize(analysis, Size(2048, 2048), provider="cpu")
    assert 0 < places(result)[Label.WINOGRAD] < 5
    assert lookup.weight_bytes(result.model) <= lookup.weight_bytes(analysis.model) + 9 * 2**20


def test_winograd_leaves_its_result_in_the_blocked_layout(tmp_path):
    net = Layers(size=Size(64, 64))
    x = net.stem(128, stride=1)
    joined = net.concat(x, net.block(x, 64, 3), net.block(x, 256, 3))
    result = checked(net.model(net.conv(joined, 16)))
    assert places(result)[Label.WINOGRAD] == 2
    options = ort.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "served.onnx")
    ort.InferenceSession(whole(result.model, result.weights).SerializeToString(), options)
    served = Counter(node.op_type for node in onnx.load(tmp_path / "served.onnx").graph.node)
    if not served["ReorderOutput"]:
        pytest.skip("onnxruntime has no blocked kernels on this processor")
    assert (served["ReorderInput"], served["Relu"]) == (2, 0)


def wide_network(channels):
    net = Layers()
    return analysed(net.model(net.block(net.stem(channels, stride=16), channels, 3)))


@pytest.mark.parametrize("precision, is_used", [("float32", True), ("bfloat16", False)])
def test_only_float32_gets_winograd_on_a_narrow_layer(precision, is_used):
    target = ProviderConfig(PROVIDERS["openvino"], precision=precision)
    result = optimized(wide_network(128), USUAL, target)
    assert (Label.WINOGRAD in places(result), result.notes) == (is_used, ())
    assert (Label.BIAS in places(result)) == (not is_used)


@pytest.mark.parametrize("has_amx, products", [(False, 36), (True, 0)])
def test_bfloat16_gets_winograd_on_a_wide_layer_except_with_amx(monkeypatch, has_amx, products):
    monkeypatch.setattr(kernels, "has_matrix_units", lambda: has_amx)
    analysis = wide_network(256)
    result = optimize(analysis, USUAL, "openvino", is_exact=False)
    assert (filters(result).count((256, 256, 1, 1)), result.notes) == (products, ())
    assert_same_results(analysis, result)


def test_bias_is_added_apart_from_each_convolution_that_has_one(net):
    x = net.depthwise(net.stem(16))
    unbiased = net.apply("Conv", net.apply("Tanh", x), np.eye(16).reshape(16, 16, 1, 1))
    analysis = analysed(net.model(net.conv(net.apply("Relu", unbiased), 5, 3, dilation=2)))
    result = optimize(analysis, USUAL, "openvino", is_exact=False)
    assert (places(result), result.notes) == ({Label.BIAS: 3}, ())
    nodes = result.model.graph.node
    assert [len(node.input) for node in nodes if node.op_type == "Conv"] == [2, 2, 2, 2]
    assert_same_results(analysis, result)


def test_resize_loads_after_a_rewrite_has_revealed_its_rank():
    net = Layers()
    x = net.stem(128, stride=8)
    unknown = net.node("Compress", net.node("Shape", x.name), np.ones(4, bool), axis=0)
    hidden = net.apply("Reshape", x, unknown)
    enlarged = net.resize(net.conv(net.pool(hidden, 2), 128, 3), hidden, mode="nearest")
    assert Label.WINOGRAD in places(checked(net.model(net.apply("Tanh", enlarged))))


@pytest.mark.parametrize("alignment", ALIGNMENTS)
def test_3x3_convolution_moves_ahead_of_large_enlargements(net, alignment):
    fine = net.stem(16, stride=8)
    pooled = net.block(net.apply("GlobalAveragePool", fine), 128)
    coarse = net.block(net.pool(fine, 8), 128)
    joined = net.concat(
        net.resize(pooled, fine, alignment), fine, net.resize(coarse, fine, alignment)
    )
    result = checked(net.model(net.block(joined, 32, 3)))
    assert places(result)[Label.TAPS] == 2
    assert (32, 16, 3, 3) in filters(result)


def test_separable_convolution_moves_ahead_of_a_resize_by_scales(net):
    coarse = net.stem(256, stride=32)
    fine = net.apply("Tanh", net.resize(net.block(coarse, 16), 4, mode="nearest"))
    joined = net.concat(net.resize(coarse, 4), fine)
    assert (
        places(checked(net.model(net.conv(net.depthwise(joined), 32)), Size(512, 512)))[Label.TAPS]
        == 1
    )


@pytest.mark.parametrize("alignment", ALIGNMENTS)
def test_sum_of_resizes_runs_with_the_channels_last(net, alignment):
    fine = net.stem(16)
    first, second = (net.resize(net.pool(fine, by), fine, alignment) for by in (2, 4))
    total = net.apply("Add", net.apply("Add", first, second), fine)
    assert places(checked(net.model(net.block(total, 16, 3))))[Label.RESIZE] == 2


def pyramid_head(net, projection=1, activation="Relu", classifier=1, finish=lambda x, features: x):
    """The numbers are the sides of the kernels."""
    fine = net.apply("Tanh", net.stem(16))
    first, second = (net.resize(net.block(net.pool(fine, by), 32), fine) for by in (2, 4))
    total = net.apply("Add", net.conv(fine, 32, projection), net.apply("Add", first, second))
    features = net.apply(activation, total)
    return net.model(finish(net.conv(features, 5, classifier), features))


def test_decoder_keeps_the_channels_last_up_to_its_scores(net):
    result = checked(pyramid_head(net))
    assert ops(result)["MatMul"] == 2
    assert (5, 32, 1, 1) not in filters(result)


@pytest.mark.parametrize("change", [{"projection": 3}, {"activation": "Tanh"}, {"classifier": 3}])
def test_decoder_with_other_layers_returns_to_the_blocked_layout(change):
    result = checked(pyramid_head(Layers(), **change))
    assert (places(result)[Label.RESIZE], ops(result)["MatMul"]) == (2, 0)


def test_decoder_whose_features_are_read_again_returns_to_the_blocked_layout():
    net = Layers()
    model = pyramid_head(net, finish=lambda x, features: net.concat(x, features))
    assert ops(checked(model))["MatMul"] == 0


@pytest.mark.parametrize(
    "size, by_scales", [(Size(256, 192), True), (Size(250, 190), False), (None, False)]
)
def test_resize_gets_scales_only_where_they_can_never_change(size, by_scales):
    net = Layers(size=size)
    fine = net.stem(32)
    result = checked(net.model(net.apply("Add", net.resize(net.pool(fine, 4), fine), fine)))
    (node,) = [node for node in result.model.graph.node if node.op_type == "Resize"]
    assert places(result)[Label.RESIZE] == 1
    assert len(node.input) == (3 if by_scales else 4)


def test_resize_that_names_its_axes_stays_right():
    net = Layers(paddle=False, opset=18)
    fine = net.stem(16)
    coarse, sides = net.block(net.pool(fine, 4), 64), net.dims(fine.name, 2, 4)
    enlarged = net.apply("Resize", coarse, "", "", sides, mode="linear", axes=[2, 3])
    result = checked(net.model(net.block(net.concat(enlarged, fine), 16)))
    assert places(result)[Label.POINTWISE] == places(result)[Label.RESIZE] == 1


@pytest.mark.parametrize("ceiling, fires", [(6.0, True), (4.0, False)])
def test_hard_swish_is_respelt_only_with_its_own_constants(net, ceiling, fires):
    x = net.apply("Mul", net.conv(net.stem(16), 16), 8.0)
    result = checked(net.model(net.hard_swish(x, ceiling)))
    assert (Label.SWISH in places(result), "Clip" not in ops(result)) == (fires, fires)


def test_channel_shuffle_becomes_one_node(net):
    result = checked(net.model(net.shuffle(net.stem(24), groups=3)))
    assert places(result) == {Label.SHUFFLE: 1}
    assert not {"Shape", "Transpose"} & set(ops(result))


@pytest.mark.parametrize("axis, count", [(1, 2), (2, 0)])
def test_only_reductions_over_the_channels_are_respelt(net, axis, count):
    assert (
        places(checked(net.model(net.spatial_attention(net.stem(32), axis))))[Label.REDUCE] == count
    )


def test_cpu_without_blocked_kernels_gets_only_the_general_rewrites(monkeypatch):
    monkeypatch.setattr(kernels, "block_size", lambda: 0)
    net = Layers()
    assert set(places(checked(net.model(segformer_head(net))))) == {
        Label.LAYER,
        Label.POINTWISE,
        Label.MERGE,
    }


def test_size_of_the_cut_resize_is_still_the_second_output(net):
    result = checked(net.model(net.resize(net.conv(fusing_head(net), 5), Map("x", 3))))
    assert Label.POINTWISE in places(result)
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
    assert places(checked(net.model(net.conv(net.conv(total, 64), 5))))[Label.MERGE] == 1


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
    result = optimize(analysis, USUAL, provider="cpu")
    assert (result.model is analysis.model, result.notes) == (True, ())


def test_quantised_part_is_left_alone():
    net = Layers(paddle=False)

    def quantised(x):
        scale = (0.05, np.array(128, np.uint8))
        return net.apply("DequantizeLinear", net.apply("QuantizeLinear", x, *scale), *scale)

    enlarged = net.resize(quantised(net.stem(128, stride=16)), 4)
    wide = net.conv(quantised(net.conv(enlarged, 128)), 128, 3)
    assert optimize(analysed(net.model(net.conv(wide, 5))), USUAL, provider="cpu").rewrites == ()


def test_graph_with_nothing_to_rewrite_is_neither_run_nor_copied(monkeypatch):
    net = Layers()
    analysis = analysed(net.model(net.conv(net.stem(16), 5)))
    monkeypatch.setattr(ReferenceTrials, "_runs", property(lambda _: pytest.fail("it was run")))
    assert optimize(analysis, USUAL, provider="cpu").model is analysis.model


def with_rewrite(monkeypatch, apply):
    monkeypatch.setattr(
        optimizer, "GENERAL", (optimizer.Rewrite("faulty", apply), *optimizer.GENERAL)
    )
    net = Layers()
    return analysed(net.model(fusing_head(net)))


@pytest.mark.parametrize("faulty", [slightly_wrong, right_at_one_size, lambda graph: 1 // 0])
def test_faulty_rewrite_is_dropped_with_a_note_and_the_rest_are_kept(monkeypatch, faulty):
    analysis = with_rewrite(monkeypatch, faulty)
    result = optimize(analysis, USUAL, provider="cpu")
    (note,) = result.notes
    assert note.startswith('dropped the rewrite "faulty": ')
    assert set(places(result)) == {Label.POINTWISE, Label.RESIZE}
    assert_same_results(analysis, result)


def test_load_that_is_short_of_memory_gets_the_original_and_a_note():
    net = Layers()
    analysis = analysed(net.model(net.block(net.stem(256, stride=16), 256, 3)), memory=12 * 2**20)
    result = optimize(analysis, USUAL, provider="cpu")
    assert result.model is analysis.model
    assert "too little memory" in result.notes[0]
    analysis.trials.context.check_cancelled()  # The load can go on.


def test_load_that_waits_for_memory_in_the_optimiser_does_not_stop_another():
    waiting, other = (analysed(Net().mix().model(), memory=2**30) for _ in range(2))
    scheduler = waiting.trials.context.scheduler
    waiting.trials.context.keep_only(0)
    with ThreadPoolExecutor(2) as pool, RequestContext(scheduler) as request:
        request.reserve(2**30)
        first = pool.submit(ReferenceTrials(waiting, USUAL).shape, "x")
        wait_for(lambda: scheduler.waiting)
        assert pool.submit(ReferenceTrials(other, USUAL).shape, "x").result(60).channels == 3
        assert not first.done()
    assert first.result().channels == 3


def test_stopping_the_load_is_not_taken_for_a_faulty_rewrite(monkeypatch):
    def stopped(graph):
        raise Cancelled("stopped")

    with pytest.raises(Cancelled):
        optimize(with_rewrite(monkeypatch, stopped), USUAL, provider="cpu")


def test_same_graph_gives_the_same_bytes_and_can_be_optimised_again():
    net = Layers()
    model = net.model(net.block(net.block(net.pool(segformer_head(net), 4), 128), 128, 3))
    results = (optimize(analysed(whole(model, {})), USUAL, provider="cpu") for _ in range(2))
    first, second = (whole(result.model, result.weights) for result in results)
    assert first.SerializeToString() == second.SerializeToString()
    checked(first)


@pytest.mark.parametrize(
    "folder", [PORTRAIT, GOLDEN / "models/logits_dynamic"], ids=lambda p: p.name
)
def test_real_exports_keep_their_results(folder):
    assert checked(onnx.load(folder / "model.onnx"), sizes=SIZES[:2]).rewrites


def test_random_decoders_keep_their_results(monkeypatch):
    fired = Counter()
    for seed in range(24):
        print("seed", seed)
        monkeypatch.setattr(kernels, "block_size", lambda seed=seed: (16, 8)[seed % 2])
        size = Size(256, 192) if seed % 5 == 0 else None
        fired += places(checked(random_decoder(seed, size)))
    assert set(fired) == {rewrite.label for rewrite in optimizer.GENERAL + optimizer.BLOCKED}
