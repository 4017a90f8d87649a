"""Tiny networks with random weights, made of the layers that segmentation decoders have."""

from typing import NamedTuple

import numpy as np
from onnx import helper

from parts.graphs import Net

ALIGNMENTS = ("half_pixel", "align_corners", "asymmetric", "pytorch_half_pixel")


class Map(NamedTuple):
    """A feature map's name and its number of channels."""

    name: str
    channels: int


class Layers:
    """Builds a graph as paddle2onnx spells it, or else as PyTorch does."""

    def __init__(self, paddle=True, opset=13, size=None, seed=0):
        height, width = size.shape if size else (None, None)
        self.net = Net((None, 3, height, width), opset=opset)
        self.node, self.paddle, self.opset = self.net.node, paddle, opset
        self.rng = np.random.default_rng(seed)

    def model(self, output):
        self.net.last = output.name
        model = self.net.model()
        if self.paddle:
            graph = model.graph
            constants = [
                helper.make_node("Constant", [], [t.name], value=t) for t in self.net.weights
            ]
            del graph.initializer[:], graph.node[:]
            graph.node.extend(constants + self.net.nodes)
        return model

    def stem(self, channels, stride=4):
        """The input, shrunk so that the rest is quick to run."""
        return self.block(Map("x", 3), channels, 3, strides=[stride, stride])

    def conv(self, x, channels, side=1, group=1, dilation=1, **attributes):
        inputs = x.channels // group
        weight = self.rng.normal(size=(channels, inputs, side, side)) / (side * inputs**0.5)
        attributes = {"pads": [side // 2 * dilation] * 4, "dilations": [dilation] * 2} | attributes
        bias = self.rng.normal(size=channels) / 4
        if not self.paddle:
            return Map(self.node("Conv", x.name, weight, bias, group=group, **attributes), channels)
        plain = self.node("Conv", x.name, weight, group=group, **attributes)
        return Map(self.node("Add", plain, self.node("Reshape", bias, [1, -1, 1, 1])), channels)

    def depthwise(self, x):
        return self.norm(self.conv(x, x.channels, 3, group=x.channels))

    def norm(self, x):
        gamma, variance = self.rng.uniform(0.5, 1.5, (2, x.channels))
        beta, mean = self.rng.normal(size=(2, x.channels)) / 4
        return self.apply("BatchNormalization", x, gamma, beta, mean, variance)

    def block(self, x, channels, side=1, **attributes):
        return self.apply("Relu", self.norm(self.conv(x, channels, side, **attributes)))

    def apply(self, op, x, *inputs, **attributes):
        """A node that keeps the number of channels."""
        inputs = [value.name if isinstance(value, Map) else value for value in inputs]
        return Map(self.node(op, x.name, *inputs, **attributes), x.channels)

    def pool(self, x, by):
        return self.apply("MaxPool", x, kernel_shape=[3, 3], pads=[1] * 4, strides=[by, by])

    def concat(self, *maps):
        joined = self.node("Concat", *(x.name for x in maps), axis=1)
        return Map(joined, sum(x.channels for x in maps))

    def dims(self, name, start, end):
        if self.opset >= 15:
            return self.node("Shape", name, start=start, end=end)
        return self.node("Slice", self.node("Shape", name), [start], [end])

    def resize(self, x, to, alignment="half_pixel", mode="linear"):
        """To the size of the map `to`, or by that factor."""
        unused = np.zeros(0) if self.paddle or self.opset < 13 else ""
        attributes = {"mode": mode, "coordinate_transformation_mode": alignment}
        if not isinstance(to, Map):
            return self.apply("Resize", x, unused, np.array([1, 1, to, to], float), **attributes)
        sizes = self.node("Concat", self.dims(x.name, 0, 2), self.dims(to.name, 2, 4), axis=0)
        return self.apply("Resize", x, unused, unused, sizes, **attributes)

    def tokens(self, x):
        flat = self.node(
            "Reshape", x.name, self.node("Concat", self.dims(x.name, 0, 2), [-1], axis=0)
        )
        return Map(self.node("Transpose", flat, perm=[0, 2, 1]), x.channels)

    def image(self, tokens, like):
        channels = [tokens.channels if self.paddle else -1]
        dims = (self.dims(tokens.name, 0, 1), channels, self.dims(like.name, 2, 4))
        flat = self.apply("Transpose", tokens, perm=[0, 2, 1])
        return self.apply("Reshape", flat, self.node("Concat", *dims, axis=0))

    def linear(self, tokens, channels):
        weight = self.rng.normal(size=(tokens.channels, channels)) / tokens.channels**0.5
        terms = [self.node("MatMul", tokens.name, weight), self.rng.normal(size=channels) / 4]
        return Map(self.node("Add", *(terms if self.paddle else terms[::-1])), channels)

    def gelu(self, x):
        if self.opset >= 20:
            return self.apply("Gelu", x)
        gate = self.apply("Add", self.apply("Erf", self.apply("Div", x, 2**0.5)), 1.0)
        return self.apply("Mul", self.apply("Mul", x, gate), 0.5)

    def feed_forward(self, x):
        """SegFormer's Mix-FFN."""
        tokens = self.apply("Tanh", self.tokens(x))
        wide = self.image(self.linear(tokens, 2 * x.channels), like=x)
        mixed = self.gelu(self.tokens(self.conv(wide, wide.channels, 3, group=wide.channels)))
        return self.image(self.apply("Add", tokens, self.linear(mixed, x.channels)), like=x)

    def hard_swish(self, x, ceiling=6.0):
        gate = self.apply("Clip", self.apply("Add", x, 3.0), 0.0, ceiling)
        if self.paddle:
            return self.apply("Div", self.apply("Mul", x, gate), 6.0)
        return self.apply("Mul", x, self.apply("Div", gate, 6.0))

    def shuffle(self, x, groups=2):
        sides = self.dims(x.name, 2, 4)
        grouped = self.node("Concat", [0, groups, x.channels // groups], sides, axis=0)
        swapped = self.apply("Transpose", self.apply("Reshape", x, grouped), perm=[0, 2, 1, 3, 4])
        return self.apply("Reshape", swapped, self.node("Concat", [0, x.channels], sides, axis=0))

    def spatial_attention(self, x, axis=1):
        inputs, attributes = ([[axis]], {}) if self.opset >= 18 else ([], {"axes": [axis]})
        mean, most = (
            self.apply(op, x, *inputs, **attributes) for op in ("ReduceMean", "ReduceMax")
        )
        return self.apply("Mul", x, self.apply("Sigmoid", self.apply("Sub", mean, most)))

    def squeeze_excite(self, x):
        pooled = self.block(self.apply("GlobalAveragePool", x), 6)
        return self.apply("Mul", x, self.apply("HardSigmoid", self.conv(pooled, x.channels)))


def fusing_head(net, outputs=16, **resize):
    fine = net.stem(16)
    coarse = net.block(net.pool(fine, 4), 64)
    return net.block(net.concat(net.resize(coarse, fine, **resize), fine), outputs)


def segformer_head(net):
    pyramid = [net.stem(16)]
    pyramid += [net.block(net.pool(pyramid[0], by), 32) for by in (2, 4)]
    images = [net.image(net.linear(net.tokens(x), 64), like=x) for x in pyramid]
    resized = [images[0], *(net.resize(image, pyramid[0]) for image in images[1:])]
    return net.conv(net.block(net.concat(*resized), 64), 5)


def random_decoder(seed, size=None):
    """A pyramid of random layers, fused and classified in one of the usual ways."""
    rng = np.random.default_rng(seed)

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    def width():
        return pick(6, 16, 18, 32, 36, 64, 128)

    net = Layers(pick(True, False), pick(11, 13, 15, 18, 20), size, seed)
    layers = (
        lambda x: net.block(x, width(), pick(1, 3)),
        lambda x: net.block(x, 128, 3, dilation=pick(1, 2)),
        lambda x: net.conv(net.norm(net.conv(x, width(), pick(1, 3))), width()),
        lambda x: net.apply("Add", x, net.conv(net.depthwise(x), x.channels)),
        lambda x: net.image(net.linear(net.tokens(x), width()), like=x),
        lambda x: net.concat(x, net.block(x, width())),
        net.depthwise,
        net.feed_forward,
        net.hard_swish,
        net.norm,
        net.shuffle,
        net.spatial_attention,
        net.squeeze_excite,
    )
    x, pyramid = net.stem(width(), stride=8), []
    for level in range(pick(2, 3, 4)):
        x = net.pool(x, pick(2, 4)) if level else x
        for _ in range(pick(1, 2)):
            x = pick(*layers)(x)
        pyramid.append(x)
    alignment, mode = pick(*ALIGNMENTS), pick("linear", "linear", "linear", "nearest", "cubic")
    x, *coarser = pyramid
    if pick(True, True, False):
        parts = [x, *(net.resize(other, x, alignment, mode) for other in coarser)]
        if pick(True, False):
            pooled = net.block(net.apply("GlobalAveragePool", coarser[-1]), 128)
            parts.append(net.resize(pooled, x, alignment))
        x = net.concat(*(parts[i] for i in rng.permutation(len(parts))))
    else:
        for other in coarser:
            x = net.apply("Add", x, net.resize(net.conv(other, x.channels), x, alignment, mode))
    x = pick(net.depthwise, net.norm, lambda x: x, lambda x: x)(x)
    return net.model(net.conv(net.block(x, width(), pick(1, 1, 3)), pick(2, 5, 19)))
