"""Graphs that look like a rewrite's pattern, but where it would be wrong or slower."""

import numpy as np

from parts.decoders import Map
from parts.optimizing import Label


def _enlarged(net, factor=4):
    return net.resize(net.stem(32, stride=16), factor)


def _extrapolated(net):
    region, scales = np.array([0, 0, -0.5, -0.5, 1, 1, 1, 1]), np.array([1.0, 1, 4, 4])
    mode = {"mode": "linear", "coordinate_transformation_mode": "tf_crop_and_resize"}
    return net.conv(net.apply("Resize", net.stem(64, stride=16), region, scales, **mode), 16)


def _tokens_folded_into_rows(net):
    x = net.stem(16)
    flat = net.apply("Transpose", net.linear(net.tokens(x), 32), perm=[0, 2, 1])
    target = net.node("Concat", [0, 16, -1], net.dims(x.name, 3, 4), axis=0)
    return net.conv(Map(net.node("Reshape", flat.name, target), 16), 5)


def _merging(middle, side=1):
    return Label.MERGE, lambda net: net.conv(middle(net, net.conv(net.stem(32), 64)), 64, side)


def _padding(middle):
    return Label.PAD, lambda net: net.conv(middle(net, net.depthwise(net.stem(18))), 5)


def _winograd(channels=128, **attributes):
    return Label.WINOGRAD, lambda net: net.conv(net.stem(channels, 16), channels, 3, **attributes)


def _pointwise(**attributes):
    return Label.POINTWISE, lambda net: net.conv(_enlarged(net), 16, **attributes)


def _taps(mode="linear", **attributes):
    def build(net):
        fine = net.stem(16, stride=8)
        enlarged = net.resize(net.block(net.pool(fine, 8), 128), fine, mode=mode)
        return net.conv(net.concat(enlarged, fine), 32, 3, **attributes)

    return Label.TAPS, build


NEAR_MISSES = {
    "padded 1x1": _pointwise(pads=[1, 1, 1, 1]),
    "strided 1x1": _pointwise(strides=[2, 2]),
    "grouped 1x1": _pointwise(group=2),
    "1x1 that widens": (Label.POINTWISE, lambda net: net.conv(_enlarged(net, 2), 512)),
    "Resize that extrapolates": (Label.POINTWISE, _extrapolated),
    "Relu after the Resize": (
        Label.POINTWISE,
        lambda net: net.conv(net.apply("Relu", _enlarged(net)), 16),
    ),
    "Concat of rows": (
        Label.POINTWISE,
        lambda net: net.conv(net.apply("Concat", *[_enlarged(net, 2)] * 2, axis=2), 16),
    ),
    "dilated 3x3 over a Resize": _taps(dilation=2),
    "3x3 over a nearest Resize": _taps(mode="nearest"),
    "Relu between layers": _merging(lambda net, x: net.apply("Relu", x)),
    "padded second layer": _merging(lambda net, x: x, side=3),
    "layer with two readers": _merging(lambda net, x: net.apply("Add", x, net.conv(x, 64))),
    "shift by batch": _merging(
        lambda net, x: net.apply("Add", x, np.arange(2.0).reshape(2, 1, 1, 1))
    ),
    "bottleneck": (Label.MERGE, lambda net: net.conv(net.conv(net.stem(32), 4), 64)),
    "tokens folded into rows": (Label.LAYER, _tokens_folded_into_rows),
    "Softmax over odd channels": _padding(lambda net, x: net.apply("Softmax", x, axis=1)),
    "division by odd channels": _padding(
        lambda net, x: net.apply("Div", x, net.apply("Add", net.apply("Relu", x), 1.0))
    ),
    "groups of odd channels": _padding(lambda net, x: net.conv(x, 18, 3, group=2)),
    "sum of unlike layouts": _padding(
        lambda net, x: net.apply("Add", x, net.concat(net.conv(x, 6), net.conv(x, 12)))
    ),
    "narrow 3x3": _winograd(32),
    "strided 3x3": _winograd(strides=[2, 2]),
    "lopsided 3x3": _winograd(pads=[2, 0, 0, 2]),
    "grouped 3x3": _winograd(group=2),
}
