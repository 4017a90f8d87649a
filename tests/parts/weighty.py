"""Graphs whose loads take much memory, each in another way. All do little work."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from parts.graphs import Net

WIDE = 2048  # A layer from this many channels to as many has 16 MB of float32.


def noise(*shape, dtype=np.float32):
    return (np.random.default_rng(sum(shape)).random(shape, np.float32) * 3).astype(dtype)


def around(layers, channels=WIDE):
    """The layers work on one pixel, which is added to the input."""
    net = Net().then("GlobalAveragePool").mix(np.ones((channels, 3)) / channels).then("Relu")
    layers(net)
    return net.mix(np.zeros((3, channels))).then("Add", "x")


def filters(dtype=np.float32):
    return noise(WIDE, WIDE, 1, 1, dtype=dtype)


def convolving(weights):
    """One layer, with the tensor that `weights(net)` names or gives."""
    return around(lambda net: net.then("Conv", weights(net)).then("Relu"))


def one_tensor():
    return convolving(lambda net: filters())


def small_tensors():
    """Each is too small to be kept apart from the graph."""

    def layers(net):
        for _ in range(600):
            net.then("Conv", noise(30, 30, 1, 1) / 45).then("Relu")

    return around(layers, 30)


def constant_node():
    return convolving(lambda net: net.node("Constant", value=numpy_helper.from_array(filters())))


def listed(dtype):
    """The numbers are a list, and not bytes."""
    kind = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    tensor = TensorProto(data_type=kind, dims=[WIDE, WIDE, 1, 1])
    if dtype == np.float32:
        tensor.float_data.extend(filters().ravel().tolist())
    else:
        tensor.int32_data.extend(filters(dtype).view(np.uint16).ravel().tolist())
    return convolving(
        lambda net: net.node("Cast", net.node("Constant", value=tensor), to=TensorProto.FLOAT)
    )


def in_branches():
    def layers(net):
        def branch(name):
            node = helper.make_node("Conv", [net.last, "filters"], [name])
            output = helper.make_tensor_value_info(name, TensorProto.FLOAT, None)
            weights = [numpy_helper.from_array(filters(), "filters")]
            return helper.make_graph([node], name, [], [output], weights)

        is_bright = net.node("Greater", net.node("ReduceMean", "x", keepdims=0), 0.0)
        net.last = net.node("If", is_bright, then_branch=branch("a"), else_branch=branch("b"))

    return around(layers)


def float16():
    def layers(net):
        net.then("Cast", to=TensorProto.FLOAT16).then("Conv", filters(np.float16) / WIDE)
        net.then("Cast", to=TensorProto.FLOAT)

    return around(layers)


def int8_folded():
    return convolving(
        lambda net: net.node("Mul", net.node("Cast", filters(np.int8), to=TensorProto.FLOAT), 0.1)
    )


def int8_widened_in_each_run():
    def layers(net):
        for _ in range(4):
            net.then("Conv", net.node("DequantizeLinear", filters(np.int8), 1 / WIDE))

    return around(layers)


def constant_of_shape():
    one = numpy_helper.from_array(np.ones(1, np.float32))
    return convolving(lambda net: net.node("ConstantOfShape", [WIDE, WIDE, 1, 1], value=one))


def expanded():
    return convolving(lambda net: net.node("Expand", noise(WIDE, 1, 1), [WIDE, WIDE, 1, 1]))


def shared_matrix():
    """Each MatMul packs a copy of its own."""

    def layers(net):
        matrix = net.tensor(noise(WIDE, WIDE) / WIDE)
        net.then("Reshape", [-1, WIDE])
        for _ in range(4):
            net.then("MatMul", matrix).then("Relu")
        net.then("Reshape", [-1, WIDE, 1, 1])

    return around(layers)


def wide_convolutions():
    """Winograd's algorithm suits these."""
    net = Net().shrink(16).mix(np.ones((256, 3)))
    for _ in range(4):
        net.then("Conv", noise(256, 256, 3, 3) / 3456, pads=[1] * 4).then("Relu")
    return net.mix(np.eye(256)[:2]).enlarge()


def attention(shape=(None, 3, None, None), stride=2):
    """Every cell attends to every other. The sizes are computed in the graph, as exporters do."""
    net = Net(shape).shrink(stride).mix(np.ones((8, 3)))
    sides = net.node("Shape", net.last)
    count = net.node("Div", net.node("ReduceProd", sides), [8])
    tokens = net.then("Reshape", net.node("Concat", [1, 8], count, axis=0)).last
    net.then("Transpose", perm=[0, 2, 1]).then("MatMul", tokens).then("Softmax", axis=-1)
    net.last = net.node("MatMul", tokens, net.last)
    return net.then("Reshape", sides).mix(np.eye(8)[:2]).enlarge()


def with_external_weights(folder):
    path = folder / "model.onnx"
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="weights.bin")
    return folder
