"""Tiny real ONNX models. Unless given weights, the class is the brightest of R, G and B."""

import numpy as np
import onnx
import onnxruntime
import yaml
from onnx import TensorProto, helper, numpy_helper

NORMALIZE = {"type": "Normalize"}
UNSCALED = {"type": "Normalize", "mean": [0], "std": [1]}


def resize(width, height, **more):
    return {"type": "Resize", "target_size": [width, height], **more}


class Net:
    """A chain of nodes on the input `x`. `last` is the newest tensor."""

    def __init__(self, shape=(None, 3, None, None), dtype=np.float32, opset=13):
        self.shape, self.dtype, self.opset = shape, dtype, opset
        self.nodes, self.weights, self.last = [], [], "x"

    def tensor(self, value):
        if isinstance(value, str):
            return value
        array = np.asarray(value)
        array = array.astype(np.float32) if array.dtype == np.float64 else array
        self.weights.append(numpy_helper.from_array(array, f"w{len(self.weights)}"))
        return self.weights[-1].name

    def node(self, op, *inputs, **attributes):
        name = f"t{len(self.nodes)}"
        self.nodes.append(
            helper.make_node(op, [self.tensor(i) for i in inputs], [name], **attributes)
        )
        return name

    def then(self, op, *inputs, **attributes):
        self.last = self.node(op, self.last, *inputs, **attributes)
        return self

    def mix(self, weights=None, bias=None):
        """A pixel-wise layer, with weights as (classes, channels)."""
        weights = np.eye(3) * 4 if weights is None else np.array(weights, float)
        bias = np.zeros(len(weights)) if bias is None else np.array(bias, float)
        return self.then("Conv", weights[:, :, None, None], bias)

    def shrink(self, by):
        return self.then("AveragePool", kernel_shape=[by, by], strides=[by, by])

    def enlarge(self, mode="half_pixel"):
        """Back to the input's size, as paddle2onnx writes it."""
        front = self.node("Slice", self.node("Shape", self.last), [0], [2])
        sides = self.node("Slice", self.node("Shape", "x"), [2], [4])
        sizes = self.node("Concat", front, sides, axis=0)
        unused = [np.zeros(0), np.zeros(0)] if self.opset < 13 else ["", ""]
        return self.then(
            "Resize", *unused, sizes, mode="linear", coordinate_transformation_mode=mode
        )

    def softmax(self):
        if self.opset >= 13:
            return self.then("Softmax", axis=1)
        self.then("Transpose", perm=[0, 3, 2, 1]).then("Softmax", axis=-1)
        return self.then("Transpose", perm=[0, 3, 2, 1])

    def argmax(self, axis=1, keepdims=0, to=TensorProto.INT32):
        self.then("ArgMax", axis=axis, keepdims=keepdims)
        return self.then("Cast", to=to) if to else self

    def model(self, outputs=()):
        kind = helper.np_dtype_to_tensor_dtype(np.dtype(self.dtype))
        inputs = [helper.make_tensor_value_info("x", kind, self.shape)]
        results = [onnx.ValueInfoProto(name=name) for name in outputs or [self.last]]
        graph = helper.make_graph(self.nodes, "tiny", inputs, results, self.weights)
        model = helper.make_model(
            graph, ir_version=8, opset_imports=[helper.make_opsetid("", self.opset)]
        )
        return onnx.shape_inference.infer_shapes(model)

    def save(self, folder, transforms=(NORMALIZE,), outputs=(), **serve):
        folder.mkdir(parents=True, exist_ok=True)
        onnx.save(self.model(outputs), folder / "model.onnx")
        deploy = {
            "model": "model.pdmodel",
            "params": "model.pdiparams",
            "transforms": list(transforms),
        }
        (folder / "deploy.yaml").write_text(yaml.safe_dump({"Deploy": deploy}))
        if serve:
            (folder / "serve.yaml").write_text(yaml.safe_dump(serve))
        return folder


def many_classes(count, seed=0):
    """Pixel-wise, with every class a contender: the nearest of `count` random colours."""
    centres = np.random.default_rng(seed).uniform(-1, 1, (count, 3))
    return Net().mix(8 * centres, -4 * (centres**2).sum(axis=1))


def labels_only():
    """Labels, behind an operator that no exporter's tail has."""
    return Net().mix().argmax().then("Abs")


def slow(layers=60):
    """Seconds of work on a megapixel, in steps that can be interrupted."""
    net = Net().mix(np.ones((16, 3)))
    for _ in range(layers):
        net.then("Conv", np.full((16, 16, 3, 3), 1 / 144), pads=[1] * 4).then("Relu")
    return net.mix(np.eye(16)[:2])


def endless():
    """A graph that never returns."""
    names = {"i": TensorProto.INT64, "go": TensorProto.BOOL, "v": TensorProto.FLOAT}
    inputs = [
        helper.make_tensor_value_info(n, t, None if n == "v" else []) for n, t in names.items()
    ]
    outputs = [helper.make_tensor_value_info(f"{n}2", names[n], None) for n in ("go", "v")]
    nodes = [helper.make_node("Identity", ["go"], ["go2"]), helper.make_node("Neg", ["v"], ["v2"])]
    net = Net()
    net.last = net.node(
        "Loop", 2**62, True, "x", body=helper.make_graph(nodes, "b", inputs, outputs)
    )
    return net.mix()


def heavy(megabytes):
    """Large weights, and little work."""
    net, rng = Net().then("GlobalAveragePool").mix(np.ones((512, 3))), np.random.default_rng(0)
    for _ in range(megabytes):
        net.mix(rng.random((512, 512)) / 256)
    return net.mix(np.zeros((3, 512))).then("Add", "x")


def bad_adaptive_pool():
    """What paddle2onnx 1.3.1 writes for a 2x2 adaptive pool with a dynamic input."""
    return Net().mix().then("AveragePool", kernel_shape=[-1, -1], strides=[0, 0])


def built_for(provider):
    return f"{provider.upper()}ExecutionProvider" in onnxruntime.get_available_providers()
