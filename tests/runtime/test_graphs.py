"""Graphs as exporters and converters really write them."""

import cv2
import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

import segserve
from parts import dense, graphs
from parts.graphs import NORMALIZE, UNSCALED, Net, many_classes, resize
from parts.inside import loaded
from parts.pictures import BLUE, RED, clouds, encode, flag, flat
from parts.server import refused

IMAGE, STEPS = clouds(150, 110), [resize(64, 48), NORMALIZE]
TAILS = {
    "none": lambda net: net,
    "argmax": lambda net: net.argmax(),
    "int64": lambda net: net.argmax(to=None),
    "rank 4": lambda net: net.argmax(keepdims=1),
    "float labels": lambda net: net.argmax(keepdims=1, to=TensorProto.FLOAT),
    "softmax": lambda net: net.softmax(),
    "softmax, argmax": lambda net: net.softmax().argmax(to=None),
    "arithmetic": lambda net: net.softmax().then("Identity").then("Mul", 1.0).then("Add", 0.0),
    "cast arithmetic": lambda net: (
        net.argmax().then("Cast", to=1).then("Mul", 1.0).then("Add", 0.0).then("Cast", to=6)
    ),
}


def body(opset=13):
    return Net(opset=opset).mix().shrink(4).enlarge()


def described(folder, **settings):
    return loaded(folder, **settings).describe()


@pytest.fixture(scope="module")
def logits(tmp_path_factory):
    fed = dense.normalized(cv2.resize(IMAGE.astype(np.float32), (64, 48)))
    return dense.resized(dense.run(body().save(tmp_path_factory.mktemp("plain")), fed)[0], 150, 110)


@pytest.mark.parametrize("opset", [11, 13])
@pytest.mark.parametrize("tail", TAILS)
def test_every_export_of_one_network_gives_the_same_result(tmp_path, logits, tail, opset):
    folder = TAILS[tail](body(opset)).save(tmp_path, STEPS)
    result = segserve.load(folder).segment(IMAGE, output="probabilities")
    dense.assert_same_winners(result.mask, logits)
    np.testing.assert_allclose(result.probabilities, dense.softmax(logits), atol=1e-4)
    assert described(folder)["cut"][0] == "Resize"


def test_probabilities_with_no_logits_behind_them_are_not_squashed_twice(tmp_path, logits):
    folder = body().softmax().then("Abs").save(tmp_path, STEPS)
    result = segserve.load(folder).segment(IMAGE, output="probabilities")
    np.testing.assert_allclose(result.probabilities, dense.softmax(logits), atol=1e-4)


def test_softmax_and_resize_inside_the_network_stay(tmp_path):
    folder = body().softmax().mix([[0, 9, 0], [0, 0, 9], [9, 0, 0]]).save(tmp_path)
    assert described(folder)["cut"] == []
    assert (segserve.load(folder).segment(flat(RED)).mask == 2).all()


def test_a_tail_that_we_misread_is_served_as_it_is(tmp_path):
    folder = Net().mix().then("Softmax", axis=3).argmax().save(tmp_path)
    assert "kept Softmax" in described(folder)["notes"][0]
    wanted = dense.run(folder, dense.normalized(IMAGE))[0]
    assert (segserve.load(folder).segment(IMAGE).mask == wanted).mean() > 0.999


@pytest.mark.parametrize("shape", [(1, 64, 96, 3), (None, None, None, 3)])
@pytest.mark.parametrize("labels", [False, True])
def test_nhwc_graph(tmp_path, shape, labels):
    net = Net(shape).then("Mul", 4.0)
    image, ids = flag()
    assert (
        segserve.load((net.argmax(axis=3) if labels else net).save(tmp_path)).segment(image).mask
        == ids
    ).all()
    assert described(tmp_path)["input"]["layout"] == "NHWC"


def test_bare_normalize_is_half_and_half_in_rgb(tmp_path):
    Net().mix(np.eye(3)).save(tmp_path)
    found = (
        segserve.load(tmp_path).segment(flat((255, 51, 0)), output="probabilities").probabilities
    )
    np.testing.assert_allclose(found[:, 0, 0], dense.softmax(np.array([1, -0.6, -1])), atol=1e-6)


def test_bgr_model_has_its_mean_in_bgr(tmp_path):
    Net().mix(np.eye(3)).save(
        tmp_path, [{"type": "Normalize", "mean": [0.1, 0.2, 0.4], "std": 1}], channel_order="BGR"
    )
    found = segserve.load(tmp_path).segment(flat(BLUE), output="probabilities").probabilities
    np.testing.assert_allclose(
        found[:, 0, 0], dense.softmax(np.array([0.9, -0.2, -0.4])), atol=1e-6
    )


def test_uint8_graph_gets_plain_pixels(tmp_path):
    Net(dtype=np.uint8).then("Cast", to=1).mix([[1, 0, 0], [0, 0, 0]], [0, 99.5]).save(tmp_path)
    image = np.hstack([flat((99, 0, 0)), flat((100, 0, 0))])
    assert segserve.load(tmp_path).segment(image).mask[0, [0, -1]].tolist() == [1, 0]


@pytest.mark.parametrize("form", ["JPEG", "PNG"])
def test_one_channel_model_gets_opencvs_grey(tmp_path, form):
    Net((1, 1, None, None)).mix([[1]]).save(tmp_path, [UNSCALED], scores="probabilities")
    file = encode(IMAGE, form)
    seen = segserve.load(tmp_path).segment(file, output="probabilities").probabilities[1] * 255
    np.testing.assert_allclose(
        seen, cv2.imdecode(np.frombuffer(file, np.uint8), cv2.IMREAD_GRAYSCALE), atol=1e-3
    )


@pytest.mark.parametrize("squash", [False, True], ids=["logit", "sigmoid"])
def test_one_output_channel_is_two_classes(tmp_path, squash):
    net = Net().mix([[3, 0, 0]])
    (net.then("Sigmoid") if squash else net).save(tmp_path, STEPS)
    small = 3 * dense.normalized(cv2.resize(IMAGE.astype(np.float32), (64, 48)))[0, :1]

    def sigmoid(values):
        return 1 / (1 + np.exp(-values))

    wanted = (
        dense.resized(sigmoid(small), 150, 110)
        if squash
        else sigmoid(dense.resized(small, 150, 110))
    )
    result = segserve.load(tmp_path).segment(IMAGE, output="probabilities")
    np.testing.assert_allclose(
        result.probabilities, np.concatenate([1 - wanted, wanted]), atol=1e-5
    )
    assert (result.mask == (wanted[0] > 0.5)).mean() > 0.9999


def test_matting_export_gives_its_alpha(tmp_path):
    Net().mix([[1, 0, 0]]).save(tmp_path, [{"type": "LoadImages"}, UNSCALED])
    cutout = segserve.load(tmp_path).segment(IMAGE, output="cutout").cutout
    assert (cutout == np.dstack([IMAGE * (IMAGE[..., :1] > 0), IMAGE[..., 0]])).all()


def test_first_output_is_used_unless_another_is_named(tmp_path):
    net = Net().mix()
    first, second = net.last, net.mix(np.eye(3)[::-1]).last
    net.save(tmp_path / "a", outputs=[first, second])
    net.save(tmp_path / "b", outputs=[first, second], graph_output=second)
    assert [segserve.load(tmp_path / name).segment(flat(RED)).mask[0, 0] for name in "ab"] == [0, 2]


def test_external_weights_and_weights_among_the_inputs(tmp_path):
    net = many_classes(400)
    wanted = dense.run(net.save(tmp_path), dense.normalized(IMAGE))[0]
    model = net.model()
    model.ir_version = 3
    model.graph.input.extend(
        helper.make_tensor_value_info(w.name, w.data_type, w.dims) for w in net.weights
    )
    onnx.save(model, tmp_path / "model.onnx", save_as_external_data=True, location="weights.bin")
    assert (tmp_path / "weights.bin").stat().st_size > 4000
    mask = segserve.load(tmp_path).segment(IMAGE).mask
    assert mask.dtype == np.uint16 and mask.max() > 255
    dense.assert_same_winners(mask, wanted)


def test_labels_only_graph_gives_a_mask_and_says_how_to_get_probabilities(server):
    image, ids = flag()
    assert (server.result(encode(image), "labels") == ids).all()
    assert server.model("labels")["outputs"] == ["mask", "overlay", "polygons", "regions"]
    for options in (
        {"output": "probabilities"},
        {"output": "cutout"},
        {"threshold": 0.5},
        {"flip": "both"},
    ):
        refused(
            server.segment(encode(image), "labels", **options),
            422,
            "invalid_option",
            "--output_op none",
        )


def test_size_that_the_network_cannot_run_is_named(tmp_path, serve):
    server = serve(graphs.squares_only().save(tmp_path))
    refused(server.segment(encode(flat(RED, 97, 61))), 422, "unsupported_size", "97x61")
    assert server.result(encode(flat(RED, 96, 96))).shape == (96, 96)


def test_image_that_gives_nan_gets_an_error_and_not_a_blank_mask(tmp_path):
    net = Net().mix()
    model = segserve.load(net.then("Div", net.node("ReduceMax", "x")).save(tmp_path, [UNSCALED]))
    assert (model.segment(flat(BLUE)).mask == 2).all()
    with pytest.raises(segserve.SegserveError, match="NaN"):
        model.segment(flat((0, 0, 0)))


def test_class_that_is_masked_with_minus_infinity_never_wins(tmp_path):
    folder = Net().mix(bias=[-np.inf, 0, 0]).save(tmp_path, STEPS)
    result = segserve.load(folder).segment(flat((255, 0, 99)), output="probabilities")
    assert (result.mask == 2).all() and result.probabilities[0].max() < 1e-9


def test_bad_conversion_fails_alone_with_the_cure(server):
    model = server.model("broken")
    assert model["state"] == "failed" and "--input_shape" in model["error"]
    reply = server.segment(encode(flat(RED)), "broken")
    refused(reply, 503, "model_not_ready", "adaptive pooling")
    assert reply.headers["retry-after"] and server.get("/readyz").status_code == 200


@pytest.mark.parametrize(
    ("net", "words"),
    [
        (Net((None, 8, 8)).then("Abs"), "as NCHW or NHWC"),
        (Net().then("GlobalAveragePool").then("Flatten"), "not an image"),
        (Net().then("Sqrt"), "NaN"),
        (graphs.bad_adaptive_pool(), "export it again"),
    ],
)
def test_graph_that_cannot_segment_is_refused_at_load(tmp_path, net, words):
    with pytest.raises(segserve.SegserveError, match=words):
        segserve.load(net.save(tmp_path))


def test_preprocess_graph_sends_bytes_and_keeps_the_mask(tmp_path):
    imagenet = {"type": "Normalize", "mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}
    folder = body().argmax().save(tmp_path, [imagenet])
    sent = described(folder, preprocess="graph")["input"]
    assert (sent["dtype"], sent["layout"]) == ("uint8", "NHWC")
    wanted = dense.run(folder, dense.normalized(IMAGE, imagenet["mean"], imagenet["std"]))[0]
    assert (segserve.load(folder, preprocess="graph").segment(IMAGE).mask == wanted).mean() > 0.9998
