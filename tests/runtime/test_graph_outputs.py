"""What a graph's output is, and the sizes that a graph takes."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import segserve
from parts import dense
from parts.exporting import export
from parts.graphs import NORMALIZE, Net, many_classes, resize
from parts.inside import loaded
from parts.pictures import clouds, flag

IMAGE = clouds(150, 110)
FIXED = (1, 3, 64, 96)


def quantized(net, scale=1 / 255, zero=0):
    parameters = np.float32(scale), np.uint8(zero)
    return net.then("QuantizeLinear", *parameters).then("DequantizeLinear", *parameters)


def red():
    return Net().mix([[6, 0, 0]])


def over_its_maximum(net):
    return net.then("Div", net.node("ReduceMax", net.last))


def table(shape, *sides):
    """Floats of this shape, whatever the input's size."""
    return Net(shape).then("ReduceMean").then("Squeeze").then("Mul", np.ones(sides))


@pytest.mark.parametrize(
    "net",
    [
        quantized(red().then("Sigmoid")),
        quantized(quantized(red().then("Add", 0.5), 1 / 255).shrink(1).enlarge()),
        red().then("Sigmoid").then("Clip", 0.001, 0.999),
        red().then("HardSigmoid"),
        over_its_maximum(red().then("Sigmoid")),
        Net().mix([[0, 0, 0], [6, 0, 0]]).softmax().then("Gather", 1, axis=1),
    ],
    ids=["int8", "clipped by its quantiser", "Clip", "HardSigmoid", "Div", "Gather"],
)
def test_probability_gets_no_second_sigmoid(tmp_path, net):
    wanted = dense.run(net.save(tmp_path), dense.normalized(IMAGE)).squeeze()
    found = segserve.load(tmp_path).segment(IMAGE, output="probabilities").probabilities[1]
    np.testing.assert_allclose(found, wanted, atol=1 / 255)


@pytest.mark.parametrize(
    "net",
    [
        red().then("Sigmoid").then("Mul", 255.0),
        red().then("Sigmoid").then("QuantizeLinear", np.float32(1 / 255), np.uint8(0)),
        red().then("Sigmoid").then("Mul", 255.0).then("Cast", to=TensorProto.UINT8),
    ],
    ids=["floats", "quantised", "cast"],
)
def test_probability_on_a_scale_of_255_is_still_one(tmp_path, net):
    wanted = dense.run(net.save(tmp_path), dense.normalized(IMAGE)).squeeze() / 255
    found = segserve.load(tmp_path).segment(IMAGE, output="probabilities").probabilities[1]
    np.testing.assert_allclose(found, wanted, atol=1 / 255)


def test_clipped_sigmoids_are_probabilities_even_where_a_resize_overshoots(tmp_path):
    net = Net().mix([[60, 0, 0]]).then("Sigmoid").then("Clip", 0.0, 1.0)
    net.then("Resize", "", [1.0, 1.0, 2.0, 2.0], mode="cubic").save(tmp_path / "one")
    Net().mix().then("Sigmoid").then("Clip", 0.0, 1.0).save(tmp_path / "many")
    kinds = [loaded(tmp_path / name).describe()["scores"] for name in ("one", "many")]
    assert kinds == ["probability", "multilabel"]


def test_scores_beside_their_labels_are_no_queries(tmp_path):
    net = Net((1, 64, 96, 3)).then("Mul", 4.0)
    scores, (image, ids) = net.last, flag()
    net.argmax(axis=3, to=TensorProto.FLOAT).save(tmp_path, outputs=[scores, net.last])
    assert (segserve.load(tmp_path).segment(image).mask == ids).all()


def test_network_that_rounds_both_ways_gets_its_multiple(tmp_path):
    net = Net().then("MaxPool", kernel_shape=[1, 1], strides=[2, 2]).shrink(2)
    quarter = net.last
    net.shrink(8).then("Resize", "", [1.0, 1.0, 8.0, 8.0]).then("Add", quarter).save(tmp_path)
    assert loaded(tmp_path).predictor.input.spec.sizes[:3] == (32, 1, 2)


def test_graph_whose_own_tensors_cannot_fit_is_refused_before_it_runs(tmp_path):
    net = Net().then("Resize", "", "", [1, 3, 60_000, 60_000]).then("Abs").shrink(100)
    with pytest.raises(segserve.SegserveError, match="max_memory_mb"):
        segserve.load(net.save(tmp_path), max_memory_mb=1000)


def test_output_that_may_be_a_logit_or_a_probability_is_refused_until_scores_says(tmp_path):
    net, image = Net().mix([[0.4, 0, 0]], [0.5]), np.zeros((8, 8, 3), np.uint8)
    with pytest.raises(segserve.SegserveError, match="scores"):
        segserve.load(net.save(tmp_path)).segment(image)
    for scores, wanted in (("logits", 1), ("probabilities", 0)):  # The output is 0.1.
        assert (
            segserve.load(net.save(tmp_path, scores=scores)).segment(image).mask == wanted
        ).all()


def test_finest_of_several_outputs_is_served(tmp_path):
    net, image = Net().mix(), np.random.default_rng(0).integers(0, 256, (64, 96, 3), np.uint8)
    fine, coarse = net.last, net.shrink(8).last
    mask = segserve.load(net.save(tmp_path, outputs=[coarse, fine])).segment(image).mask
    assert (mask == image.argmax(2)).mean() > 0.99


@pytest.mark.parametrize("options", [{}, {"tile": 40}], ids=str)
@pytest.mark.parametrize("shape", [(None, 3, None, None), (1, 3, 40, 40)], ids=["free", "fixed"])
def test_output_that_unpadded_convolutions_crop_lines_up_with_the_image(tmp_path, shape, options):
    centre = np.zeros((3, 3, 9, 9))
    centre[..., 4, 4] = np.eye(3)
    side = 40 if shape[2] and not options else 90
    image = np.random.default_rng(0).permuted(
        np.tile(np.uint8([9, 99, 199]), (side, side, 1)), axis=2
    )
    model = segserve.load(Net(shape).then("Conv", centre).save(tmp_path))
    if side == 40:  # A fixed graph gets the image resized, so only large shapes survive.
        image = image[:2, :2].repeat(20, axis=0).repeat(20, axis=1)
    assert (model.segment(image, **options).mask == image.argmax(2)).mean() > 0.97


def test_tail_is_cut_through_quantisers(tmp_path):
    steps, last_layer = (
        [resize(64, 48), NORMALIZE],
        lambda: quantized(many_classes(5).shrink(4), 0.2, 128),
    )
    quantized(last_layer().enlarge(), 0.2, 128).argmax().save(tmp_path / "int8", steps)
    last_layer().enlarge().save(tmp_path / "logits", steps)
    assert loaded(tmp_path / "int8").describe()["cut"][:2] == ["Resize", "QuantizeLinear"]
    ours, wanted = (
        segserve.load(tmp_path / name).segment(IMAGE).mask for name in ("int8", "logits")
    )
    assert np.array_equal(ours, wanted)


def test_argmax_that_gives_ties_to_the_last_class_is_not_cut(tmp_path):
    net = Net().mix(np.ones((3, 3))).then("ArgMax", axis=1, keepdims=0, select_last_index=1)
    assert (segserve.load(net.save(tmp_path)).segment(IMAGE).mask == 2).all()


@pytest.mark.parametrize(
    "sides",
    [(1, 116, 8400), (1, 100, 151), (1, 1000), (1, 10, 1, 1), (300, 6), (1, 1, 100, 7)],
    ids=str,
)
@pytest.mark.parametrize("shape", [(1, 3, 64, 64), (1, 3, None, None)], ids=["fixed", "dynamic"])
def test_output_that_is_no_picture_is_refused_with_its_shape(tmp_path, shape, sides):
    with pytest.raises(segserve.SegserveError, match="An instance model needs") as caught:
        segserve.load(table(shape, *sides).save(tmp_path))
    assert str(list(sides)) in str(caught.value)


def test_masks_of_queries_are_not_taken_for_classes(tmp_path):
    net = table(FIXED, 1, 10, 6)
    classes, net.last = net.last, "x"
    net.mix(np.ones((10, 3))).save(tmp_path, outputs=[net.last, classes])
    with pytest.raises(segserve.SegserveError, match="An instance model needs"):
        segserve.load(tmp_path)


def channels_last(net):
    return net.then("Transpose", perm=[1, 2, 0])


WITHOUT_BATCH = {
    "CHW": lambda net: net.mix().then("Squeeze", [0]),
    "HWC": lambda net: channels_last(net.mix().then("Squeeze", [0])),
    "HW": lambda net: net.mix().then("Gather", 0).argmax(axis=0),
    "HW1": lambda net: channels_last(net.mix().then("Squeeze", [0])).argmax(axis=2, keepdims=1),
    "softmax": lambda net: net.mix().then("Squeeze", [0]).then("Softmax", axis=0),
    "resized": lambda net: net.mix().shrink(1).enlarge().then("Squeeze", [0]),
}


@pytest.mark.parametrize("shape", [FIXED, (1, 3, None, None)], ids=["fixed", "free"])
@pytest.mark.parametrize("name", WITHOUT_BATCH)
def test_output_without_a_batch_axis_is_served_and_exported(tmp_path, name, shape):
    source, copy = WITHOUT_BATCH[name](Net(shape)).save(tmp_path / "a"), tmp_path / "b"
    export(source, copy)
    image = IMAGE[:64, :96]
    logits = 4 * dense.normalized(image)[0]
    for folder in (source, copy):
        result = segserve.load(folder).segment(image, output="probabilities")
        dense.assert_same_winners(result.mask, logits)
        assert len(result.probabilities) == 3


def test_one_plane_of_logits_without_a_batch_axis_is_served_and_exported(tmp_path):
    source, copy = red().then("Squeeze").save(tmp_path / "a"), tmp_path / "b"
    export(source, copy)
    for folder in (source, copy):
        assert (segserve.load(folder).segment(IMAGE).mask == (IMAGE[..., 0] > 127)).all()


@pytest.mark.parametrize(
    "shape", [(3, 64, 96), (3, None, None), (64, 96, 3), (None, None, 3)], ids=str
)
def test_input_without_a_batch_axis_is_served(tmp_path, shape):
    (image, ids), folder = flag(), Net(shape).then("Mul", 4.0).save(tmp_path)
    assert (segserve.load(folder).segment(image).mask == ids).all()


def test_masks_of_instances_without_a_batch_axis_are_not_taken_for_classes(tmp_path):
    net = Net(FIXED).mix().then("Squeeze", [0])
    scores = net.node("ReduceMean", net.last, axes=[1, 2], keepdims=0)
    with pytest.raises(segserve.SegserveError, match="An instance model needs"):
        segserve.load(net.save(tmp_path, outputs=[net.last, scores]))


def test_network_that_resizes_inside_is_still_a_picture(tmp_path):
    net = (
        Net().mix().then("Resize", "", "", [1, 3, 48, 48]).argmax(to=TensorProto.INT64).then("Abs")
    )
    image, ids = flag(96, 96)
    assert (segserve.load(net.save(tmp_path)).segment(image).mask == ids).all()


def with_skip(multiple, ceil=0):
    """A pixel-wise model, with a skip connection that needs whole blocks."""
    blocks = {"kernel_shape": [multiple] * 2, "strides": [multiple] * 2, "ceil_mode": ceil}
    net = Net().then("MaxPool", **blocks).then("Resize", "", [1.0, 1.0, multiple, multiple])
    return net.then("Mul", 0.0).then("Add", "x").mix()


@pytest.mark.parametrize(
    ("multiple", "ceil"), [(2, 0), (8, 1), (14, 0), (32, 0), (32, 1), (128, 0)]
)
def test_sides_are_padded_to_the_multiple_that_the_network_needs(tmp_path, multiple, ceil):
    model = segserve.load(with_skip(multiple, ceil).save(tmp_path))
    assert loaded(tmp_path).describe()["input"]["multiple"] == multiple
    for options in ({}, {"tile": "50x37"}, {"flip": "both"}):
        assert np.array_equal(model.segment(IMAGE, **options).mask, IMAGE.argmax(axis=2))
    assert model.segment(IMAGE[:1, :3], scales="0.5,1.3").mask.shape == (1, 3)


def test_size_that_runs_unpadded_is_left_as_it_is(tmp_path):
    # Its skip starts from a quarter of the size, so sides up to 3 above a multiple of 32 run.
    net = Net().mix().shrink(4)
    quarter = net.last
    folder = (
        net.shrink(8).then("Resize", "", [1.0, 1.0, 8.0, 8.0]).then("Add", quarter).save(tmp_path)
    )
    image = IMAGE[:67, :98]
    wanted = dense.resized(dense.run(folder, dense.normalized(image))[0], 98, 67)
    dense.assert_same_winners(segserve.load(folder).segment(image).mask, wanted)
    assert segserve.load(folder).segment(IMAGE[:68, :100]).mask.shape == (68, 100)


def test_labels_are_served_and_not_the_confidence_before_them(tmp_path):
    net, (image, ids) = Net().mix().softmax(), flag()
    confidence = net.node("ReduceMax", net.last, axes=[1], keepdims=0)
    labels = net.node("ArgMax", net.last, axis=1, keepdims=0)
    assert (
        segserve.load(net.save(tmp_path, outputs=[confidence, labels])).segment(image).mask == ids
    ).all()


@pytest.mark.parametrize(
    "net",
    [
        red().then("Sigmoid").then("Log"),
        Net().mix().then("LogSoftmax", axis=1).then("Slice", [1], [2], [1]),
    ],
    ids=["Log", "LogSoftmax"],
)
def test_logarithm_of_one_probability_is_not_taken_for_a_logit(tmp_path, net):
    with pytest.raises(segserve.SegserveError, match="logarithm"):
        segserve.load(net.save(tmp_path)).segment(IMAGE)


@pytest.mark.parametrize("where", ["sparse", "function"])
def test_weights_that_are_not_plain_initializers_are_kept(tmp_path, where):
    model = onnx.load(path := Net().mix().save(tmp_path) / "model.onnx")
    (conv,) = (node for node in model.graph.node if node.op_type == "Conv")
    (weight,) = (tensor for tensor in model.graph.initializer if tensor.name == conv.input[1])
    values = numpy_helper.to_array(weight)
    if where == "sparse":
        parts = (
            numpy_helper.from_array(values.ravel(), weight.name),
            numpy_helper.from_array(np.arange(9)),
        )
        model.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, values.shape))
    else:
        constant = helper.make_node("Constant", [], ["w"], value=weight)
        model.functions.append(
            helper.make_function("own", "W", [], ["w"], [constant], model.opset_import)
        )
        model.opset_import.append(helper.make_opsetid("own", 1))
        model.graph.node.insert(0, helper.make_node("W", [], [weight.name], domain="own"))
    model.graph.initializer.remove(weight)
    onnx.save(model, path, save_as_external_data=True, size_threshold=0, convert_attribute=True)
    assert (segserve.load(tmp_path).segment(flag()[0]).mask == flag()[1]).all()
