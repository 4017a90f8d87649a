"""One layer of attention between the cells of an image, in the ways that exporters spell it."""

import numpy as np
from onnx import TensorProto

from parts.graphs import Net

HEADS, WIDTH = 2, 4
SCALE = 0.3  # It is not the kernel's default, so a scale that is lost shows.


class Layer(Net):
    """Queries come from every cell, and keys and values from a coarser grid, as in SegFormer."""

    def __init__(self, size=None, opset=17, stride=8, coarser=2):
        super().__init__((1, 3, *(size.shape if size else (None, None))), opset=opset)
        self._rng = np.random.default_rng(0)
        self.cells = self.shrink(stride).mix(4 * self.noise(HEADS * WIDTH, 3)).last
        self.coarse = self.shrink(coarser).last
        self.q = self.heads(self.cells)
        self.k = self.heads(self.coarse)
        self.v = self.heads(self.coarse)

    def noise(self, *shape):
        return self._rng.normal(size=shape)

    def heads(self, image, count=HEADS, width=WIDTH):
        tokens = self.node("Transpose", self.node("Reshape", image, [0, 0, -1]), perm=[0, 2, 1])
        mixed = self.node("MatMul", tokens, self.noise(HEADS * WIDTH, count * width))
        return self.swap(self.node("Reshape", mixed, [0, 0, count, width]))

    def swap(self, tensor):
        return self.node("Transpose", tensor, perm=[0, 2, 1, 3])

    def transposed(self, tensor):
        return self.node("Transpose", tensor, perm=[0, 1, 3, 2])

    def product(self, q=None, k=None):
        return self.node("MatMul", q or self.q, self.transposed(k or self.k))

    def scores(self):
        return self.node("Mul", self.product(), SCALE)

    def weights_of(self, scores, axis=-1):
        return self.node("Softmax", scores, axis=axis)

    def attend(self, scores, v=None):
        return self.node("MatMul", self.weights_of(scores), v or self.v)

    def width(self):
        """The width of a head, as the graph reads it from a shape."""
        side = self.node("Slice", self.node("Shape", self.q), [-1], [4])
        return self.node("Cast", side, to=TensorProto.FLOAT)

    def finish(self, mixed):
        """Lay the heads out as the channels of an image again."""
        self.last = self.node("Reshape", self.transposed(mixed), self.node("Shape", self.cells))
        return self.mix(self.noise(3, HEADS * WIDTH))


def _on_both(net, factor, keys=None):
    keys = net.node("Mul", keys or net.transposed(net.k), factor)
    return net.attend(net.node("MatMul", net.node("Mul", net.q, factor), keys))


def _torchscript(net):
    return _on_both(net, net.node("Sqrt", net.node("Div", [1.0], net.node("Sqrt", net.width()))))


def _dynamo(net):
    count = net.node("Slice", net.node("Shape", net.k), [2], [3])
    folded = net.node("Reshape", net.k, net.node("Concat", [-1], count, [WIDTH], axis=0))
    sides = net.node("Concat", [1, HEADS, WIDTH], count, axis=0)
    keys = net.node("Reshape", net.node("Transpose", folded, perm=[0, 2, 1]), sides)
    return _on_both(net, [0.6], keys)


def _guarded(net, filler=0.0):
    weights = net.weights_of(net.scores())
    return net.node("MatMul", net.node("Where", net.node("IsNaN", weights), filler, weights), net.v)


def _cast(net, *kinds):
    weights = net.weights_of(net.scores())
    for kind in kinds:
        weights = net.node("Cast", weights, to=kind)
    return net.node("MatMul", weights, net.v)


def _einsum(net, first="bhid,bhjd->bhij"):
    weights = net.weights_of(net.node("Einsum", net.q, net.k, equation=first))
    return net.node("Einsum", weights, net.v, equation="b h i j, b h j d -> b h i d")


def _heads_in_the_batch(net):
    q, k, v = (net.node("Reshape", each, [HEADS, -1, WIDTH]) for each in (net.q, net.k, net.v))
    mixed = net.attend(net.node("MatMul", q, net.node("Transpose", k, perm=[0, 2, 1])), v)
    return net.node("Reshape", mixed, [1, HEADS, -1, WIDTH])


def _side_by_side(net):
    tensors = (net.node("Reshape", net.swap(each), [0, 0, -1]) for each in (net.q, net.k, net.v))
    mixed = net.node("Attention", *tensors, q_num_heads=HEADS, kv_num_heads=HEADS)
    return net.swap(net.node("Reshape", mixed, [0, 0, HEADS, WIDTH]))


def _operator(*more, **attributes):
    return lambda net: net.node(
        "Attention", net.q, net.k, net.v, *(make(net) for make in more), **attributes
    )


def _also_reading(net, read):
    weights = net.weights_of(net.scores())
    return net.node("Add", net.node("MatMul", weights, net.v), read(weights))


def _bias(net):
    return net.node("Sin", net.product(k=net.v))


def _narrower_values(net):
    mixed = net.attend(net.scores(), net.heads(net.coarse, width=WIDTH // 2))
    return net.node("Concat", mixed, mixed, axis=3)


def _shared_keys(net):
    k, v = (net.heads(net.coarse, count=1) for _ in range(2))
    return net.attend(net.product(k=k), v)


SPELLINGS = {
    "scaled scores": lambda net: net.attend(net.scores()),
    "scale first": lambda net: net.attend(net.node("Mul", SCALE, net.product())),
    "divided scores": lambda net: net.attend(net.node("Div", net.product(), 3.0)),
    "negative scale": lambda net: net.attend(net.node("Mul", net.product(), -SCALE)),
    "scaled queries": lambda net: net.attend(net.product(net.node("Mul", net.q, SCALE))),
    "no scale": lambda net: net.attend(net.product()),
    "computed scale": lambda net: net.attend(net.node("Div", net.product(), net.width())),
    "TorchScript": _torchscript,
    "dynamo": _dynamo,
    "guard against NaN": _guarded,
    "cast to float": lambda net: _cast(net, TensorProto.FLOAT),
    "einsum": _einsum,
    "heads in the batch": _heads_in_the_batch,
    "operator": _operator(is_causal=0, softcap=0.0, qk_matmul_output_mode=0),
    "operator with a scale": _operator(scale=SCALE),
    "operator with heads side by side": _side_by_side,
}
NEAR_MISSES = {
    "bias": lambda net: net.attend(net.node("Add", net.scores(), _bias(net))),
    "mask": lambda net: net.attend(
        net.node("Where", net.node("Less", _bias(net), 0.5), net.scores(), -1e4)
    ),
    "gate on the scores": lambda net: net.attend(net.node("Mul", net.scores(), _bias(net))),
    "scale for each head": lambda net: net.attend(
        net.node("Mul", net.product(), net.noise(HEADS, 1, 1))
    ),
    "scale of 0": lambda net: net.attend(net.node("Mul", net.product(), 0.0)),
    "scores as the divisor": lambda net: net.attend(net.node("Div", 1e-3, net.product())),
    "softmax over the queries": lambda net: net.node(
        "MatMul", net.weights_of(net.scores(), axis=2), net.v
    ),
    "weights that are read again": lambda net: _also_reading(
        net, lambda weights: net.node("ReduceMax", weights, keepdims=0)
    ),
    "weights that are counted": lambda net: _also_reading(
        net,
        lambda weights: net.node("Cast", net.node("Gather", net.node("Shape", weights), 3), to=1),
    ),
    "weights rounded to float16": lambda net: _cast(net, TensorProto.FLOAT16, TensorProto.FLOAT),
    "guard with another filler": lambda net: _guarded(net, 1.0),
    "einsum that sums the widths apart": lambda net: _einsum(net, "bhid,bhje->bhij"),
    "narrower values": _narrower_values,
    "keys that the heads share": _shared_keys,
    "operator with a bias": _operator(_bias),
    "operator that is causal": _operator(is_causal=1),
    "operator with a cap": _operator(softcap=2.0),
}


def layer(name, **options):
    net = Layer(opset=23 if name.startswith("operator") else 17, **options)
    return net.finish((SPELLINGS | NEAR_MISSES)[name](net))
