"""Where a cropped or padded output lies on its input."""

import shutil

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import segserve
from parts import PORTRAIT, dense
from parts.exporting import export
from parts.graphs import Net
from parts.inside import loaded
from segserve.errors import AmbiguousModel, OverLimit

WIDTH, HEIGHT = 160, 128
FIXED, FREE = (1, 3, HEIGHT, WIDTH), (None, 3, None, None)
SHAPES = pytest.mark.parametrize("shape", [FIXED, FREE], ids=["fixed", "free"])


def blocks(width=WIDTH, height=HEIGHT, side=16):
    """Red, green and blue blocks, and their ids."""
    ids = np.random.default_rng(0).integers(0, 3, (height // side, width // side))
    ids = ids.repeat(side, axis=0).repeat(side, axis=1)
    return np.uint8(np.eye(3)[ids] * 180 + 40), ids


def with_margins(net, left, top, right, bottom, axes=(2, 3), rank=4):
    """Crop the sides that are positive, and pad those that are negative."""
    if max(left, top, right, bottom) > 0:
        ends = [-side if side > 0 else 9999 for side in (bottom, right)]
        net.then("Slice", [max(0, top), max(0, left)], ends, list(axes))
    if min(left, top, right, bottom) < 0:
        pads = np.zeros((2, rank), int)
        pads[:, axes] = np.maximum(0, [[-top, -left], [-bottom, -right]])
        # onnxruntime 1.24 would fuse the Pad into a pool after it, and then refuse that pool.
        net.then("Pad", pads.ravel()).then("Neg").then("Neg")
    return net


def margins_of(folder):
    predictor = loaded(folder).predictor
    assert not predictor.ambiguity
    return predictor.input.spec.sizes.margins


@SHAPES
@pytest.mark.parametrize(
    "margins",
    [
        (0, 0, 16, 16),
        (16, 16, 0, 0),
        (0, 0, -16, -16),
        (-7, -3, 0, 0),
        (3, 0, 10, 0),
        (0, 1, 0, 0),
        (12, -5, 0, 0),
        (-4, 9, 20, -2),
        (0, 0, 80, 64),
    ],
    ids=str,
)
def test_every_pixel_is_in_place(tmp_path, shape, margins):
    model = segserve.load(with_margins(Net(shape).mix(), *margins).save(tmp_path))
    image, ids = blocks()
    for options in ({}, {"flip": "both"}):
        assert (model.segment(image, **options).mask == ids).all()
    image, ids = blocks(400, 304)
    assert (model.segment(image, tile=(WIDTH, HEIGHT), blend="smooth").mask == ids).all()
    part = model.segment(image, roi=(30, 50, WIDTH, HEIGHT)).mask
    assert (part == ids[50 : 50 + HEIGHT, 30 : 30 + WIDTH]).all()
    scaled = model.segment(image, tile=(WIDTH, HEIGHT), scales="1,2").mask
    assert (scaled == ids).mean() > 0.99


@pytest.mark.parametrize("rim", [60, 92])
def test_crop_that_leaves_nothing_of_a_small_input_is_measured(tmp_path, rim):
    folder = with_margins(Net().mix(), rim, rim, rim, rim).save(tmp_path)
    image, ids = blocks()
    assert (segserve.load(folder).segment(image).mask == ids).all()


def test_padding_of_the_output_counts_against_the_memory_limit(tmp_path):
    """The output alone would be 3 * 61,500 * 1,502 floats, which is 1,108 MB."""
    folder = with_margins(Net().mix(), 0, 0, -1500, -1500).save(tmp_path)
    model = segserve.load(folder, max_memory_mb=1000)
    with pytest.raises(OverLimit):
        model.segment(np.zeros((2, 60_000, 3), np.uint8), tile="none")


def off_centre_kernel(net):
    kernel = np.zeros((3, 3, 9, 9))
    kernel[..., 0, 8] = np.eye(3)
    return net.then("Conv", kernel)


def pad_then_convolve(net):
    """As converters write TensorFlow's padding."""
    return with_margins(net, 0, 0, -1, -1).then("Conv", np.ones((3, 3, 3, 3)), strides=[2, 2])


def whole_image_context(net):
    return net.then("InstanceNormalization", np.ones(3), np.zeros(3))


@SHAPES
@pytest.mark.parametrize(
    ("build", "wanted"),
    [
        (lambda net: with_margins(net, 16, 0, 0, 16).shrink(2), (16, 0, 0, 16)),
        (lambda net: with_margins(net, 0, 0, -16, -16).shrink(4), (0, 0, -16, -16)),
        (lambda net: with_margins(net.shrink(8), 1, 0, 0, 1), (8, 0, 0, 8)),
        (lambda net: with_margins(net.mix(), 8, 0, 0, 8).argmax(), (8, 0, 0, 8)),
        (lambda net: with_margins(net.argmax(), 8, 0, 0, 8, (1, 2), 3), (8, 0, 0, 8)),
        (
            lambda net: with_margins(net.mix([[9, 0, 0]]), 6, 0, 0, 0).then("Squeeze", [1]),
            (6, 0, 0, 0),
        ),
        (
            lambda net: with_margins(net.then("Transpose", perm=[0, 2, 3, 1]), 4, 0, 0, 4, (1, 2)),
            (4, 0, 0, 4),
        ),
        (
            lambda net: with_margins(net, 0, 8, 8, 0).then(
                "Resize", "", [1.0, 1.0, 2.0, 2.0], mode="linear"
            ),
            (0, 8, 8, 0),
        ),
        (
            lambda net: whole_image_context(with_margins(whole_image_context(net), 5, 0, 0, 2)),
            (5, 0, 0, 2),
        ),
        (off_centre_kernel, (8, 0, 0, 8)),
        (lambda net: with_margins(pad_then_convolve(net), 4, 0, 0, 4), (8, 0, 0, 8)),
        (pad_then_convolve, (0, 0, 0, 0)),
        (
            lambda net: net.then("MaxPool", kernel_shape=[3, 3], strides=[2, 2]).shrink(2),
            (0, 0, 0, 0),
        ),
        (lambda net: net.then("Resize", "", "", [1, 3, 120, 150]).then("Abs").mix(), (0, 0, 0, 0)),
    ],
    ids=[
        "crop, stride",
        "pad, stride",
        "one coarse cell",
        "argmax",
        "crop of labels",
        "one plane",
        "channels last",
        "enlarged",
        "context",
        "kernel",
        "padded stride, crop",
        "padded stride",
        "rounding",
        "resize",
    ],
)
def test_margins_are_measured_through_other_layers(tmp_path, shape, build, wanted):
    assert margins_of(build(Net(shape)).save(tmp_path)) == wanted


def test_coarse_output_that_keeps_the_padding_to_a_multiple_is_not_stretched(tmp_path):
    net = Net()
    missing = net.node("Mod", net.node("Neg", net.node("Shape", "x")), [1, 1, 32, 32])
    net.then("Pad", net.node("Concat", [0, 0, 0, 0], missing, axis=0)).shrink(2).save(tmp_path)
    image, ids = blocks(208, 144)
    assert (segserve.load(tmp_path).segment(image).mask == ids).mean() > 0.99


def test_padding_that_gives_the_size_of_another_stride_is_measured(tmp_path):
    net = with_margins(Net((1, 3, 224, 224)), 0, 0, -32, -32).shrink(16)
    assert margins_of(net.save(tmp_path)) == (0, 0, -32, -32)


@pytest.mark.parametrize(("kernels", "shrink"), [((33,), 1), ((17, 17), 1), ((17, 17), 2)])
def test_rim_that_leaves_the_size_of_a_stride_is_measured(tmp_path, kernels, shrink):
    net = Net((1, 3, 64, 64))
    for side in kernels:
        net.then("Conv", np.full((3, 3, side, side), 0.01))
    if shrink > 1:
        net.shrink(shrink)
    assert margins_of(net.save(tmp_path)) == (16, 16, 16, 16)


def test_rims_at_two_scales_that_leave_half_of_the_input_are_measured(tmp_path):
    def kernel(side):
        return np.full((3, 3, side, side), 0.01)

    net = Net((1, 3, 128, 128)).then("Conv", kernel(9)).shrink(2).then("Conv", kernel(25))
    net.then("Resize", "", [1.0, 1.0, 2.0, 2.0], mode="linear").then("Conv", kernel(9))
    assert margins_of(net.save(tmp_path)) == (32, 32, 32, 32)


def u_net(shape):
    """Two levels of unpadded convolutions with random weights, which leave a rim of 8."""
    rng, net = np.random.default_rng(0), Net(shape)

    def twice(channels):
        for count in (channels, 6):
            net.then("Conv", rng.normal(size=(6, count, 3, 3)) / 4).then("Relu")
        return net

    skip = net.node("Slice", twice(3).last, [4, 4], [-4, -4], [2, 3])
    net.then("MaxPool", kernel_shape=[2, 2], strides=[2, 2])
    twice(6).then("ConvTranspose", rng.normal(size=(6, 6, 2, 2)), strides=[2, 2])
    net.then("Concat", skip, axis=1)
    return twice(12).mix(rng.normal(size=(3, 6)))


@SHAPES
def test_u_net_gives_what_it_gives_alone_with_its_rim_around_it(tmp_path, shape):
    folder, (image, _) = u_net(shape).save(tmp_path), blocks()
    assert margins_of(folder) == (8, 8, 8, 8)
    if shape == FREE:
        logits = dense.run(folder, dense.normalized(image))[0]
        dense.assert_same_winners(segserve.load(folder).segment(image).mask[8:-8, 8:-8], logits)


def test_crop_after_a_trained_network_is_measured_to_the_pixel(tmp_path):
    shutil.copy(PORTRAIT / "deploy.yaml", tmp_path)
    model = onnx.load(PORTRAIT / "model.onnx")
    constants = {"from": [3, 0], "to": [9999, -5], "axes": [-2, -1]}
    model.graph.initializer.extend(
        numpy_helper.from_array(np.array(v), k) for k, v in constants.items()
    )
    model.graph.node.append(
        helper.make_node("Slice", [model.graph.output[0].name, *constants], ["cut"])
    )
    model.graph.output[0].CopyFrom(onnx.ValueInfoProto(name="cut"))
    onnx.save(model, tmp_path / "model.onnx")
    assert margins_of(tmp_path) == (0, 3, 5, 0)


def hidden_crop(shape):
    """One matrix product both crops and mixes every column into every other."""
    crop = np.eye(WIDTH)[:, 16:] + 1e-4
    return Net(shape).mix().then("MatMul", crop)


def test_output_whose_place_does_not_show_is_refused_until_serve_yaml_says(tmp_path):
    image, ids = blocks()
    model = segserve.load(hidden_crop(FIXED).save(tmp_path))
    with pytest.raises(AmbiguousModel, match="output_margins"):
        model.segment(image)
    settled = segserve.load(hidden_crop(FIXED).save(tmp_path, output_margins=[16, 0, 0, 0]))
    assert (settled.segment(image).mask == ids).all()


def test_stated_margins_that_the_sizes_contradict_are_refused(tmp_path):
    folder = with_margins(Net().mix(), 0, 0, 4, 4).save(tmp_path, output_margins=20)
    with pytest.raises(AmbiguousModel, match="output_margins"):
        segserve.load(folder).segment(blocks()[0])


def test_crop_to_a_constant_size_is_not_stretched_over_a_free_input(tmp_path):
    folder = Net().mix().then("Slice", [0, 0], [112, 112], [2, 3]).save(tmp_path)
    with pytest.raises(AmbiguousModel, match="fixed size"):
        segserve.load(folder).segment(blocks()[0])


@pytest.mark.parametrize("shape", [None, FIXED])
def test_exported_copy_keeps_the_place(tmp_path, shape):
    source = with_margins(Net().mix(), 12, 0, 0, -6).save(tmp_path / "source")
    export(source, tmp_path / "copy", shape=shape)
    image, ids = blocks()
    assert (segserve.load(tmp_path / "copy").segment(image).mask == ids).all()
