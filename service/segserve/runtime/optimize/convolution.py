"""A float32 Conv, read together with the BatchNormalization, scale and bias that follow it."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from segserve.imaging.arrays import Array
from segserve.runtime.graph.editor import Node
from segserve.runtime.optimize.graph import ShapedGraph

_AFFINE_OPS = ("BatchNormalization", "Add", "Mul")


@dataclass(frozen=True, eq=False)
class Convolution:
    """A two-dimensional convolution with constant weights, from `input` to `output`."""

    node: Node
    output: str
    bias: Array
    _weight: Array
    _scale: Array

    @cached_property
    def weight(self) -> Array:
        return self._weight * self._scale.astype(np.float32)[:, None, None, None]

    @property
    def input(self) -> str:
        return self.node.inputs[0]

    @property
    def groups(self) -> int:
        return int(self.node.attribute("group", 1))

    @property
    def in_channels(self) -> int:
        return int(self._weight.shape[1]) * self.groups

    @property
    def out_channels(self) -> int:
        return len(self._weight)

    @property
    def kernel(self) -> tuple[int, ...]:
        return tuple(self._weight.shape[2:])

    @property
    def taps(self) -> int:
        return self.kernel[0] * self.kernel[1]

    @property
    def is_depthwise(self) -> bool:
        return 1 < self.groups == self.in_channels == self.out_channels

    @property
    def dilations(self) -> list[int]:
        return list(self.node.attribute("dilations", [1, 1]))

    def keeps_size(self, side: int) -> bool:
        """Whether the kernel is `side` by `side`, with the strides and pads that keep the size."""
        node = self.node
        pads = [side // 2 * dilation for dilation in self.dilations] * 2
        return (
            self.kernel == (side, side)
            and node.attribute("strides", [1, 1]) == [1, 1]
            and (
                node.attribute("auto_pad", "").startswith("SAME")
                or node.attribute("pads", [0, 0, 0, 0]) == pads
            )
        )

    @property
    def is_pointwise(self) -> bool:
        return self.groups == 1 and self.keeps_size(1)

    def add_like(
        self, graph: ShapedGraph, source: str, weight: Array, bias: Array, **changes: Any
    ) -> str:
        """Add a Conv with this one's strides and pads, on an image the size of this one's input."""
        shape = graph.shape(self.output).with_channels(len(weight))
        return graph.add(
            "Conv", source, weight, bias, shape=shape, **self.node.attributes | changes
        )


def starting_at(graph: ShapedGraph, node: Node | None) -> Convolution | None:
    """The convolution that begins with this node, if it is one."""
    if not node or node.op != "Conv":
        return None
    weight = graph.constant(node.inputs[1])
    if weight is None or weight.ndim != 4 or weight.dtype != np.float32:
        return None
    if graph.producer(node.inputs[0], "DequantizeLinear"):
        return None
    bias = graph.constant(node.inputs[2]) if node.input(2) else np.zeros(len(weight))
    if bias is None:
        return None
    output = node.output
    scale = np.ones(len(weight))
    reader = graph.only_reader(output)
    while reader and not graph.shape_is_read(output):
        affine = _affine(graph, reader, output, len(weight))
        if not affine:
            break
        factor, shift = affine
        scale = scale * factor
        bias = bias * factor + shift
        output = reader.output
        reader = graph.only_reader(output)
    return Convolution(node, output, bias, weight, scale)


def ending_at(graph: ShapedGraph, name: str) -> Convolution | None:
    """The convolution whose output is this tensor, if there is one."""
    source = name
    node = graph.producer(source, *_AFFINE_OPS)
    while node:
        computed = [n for n in node.inputs if graph.constant(n) is None]
        if len(computed) != 1:
            return None
        source = computed[0]
        node = graph.producer(source, *_AFFINE_OPS)
    found = starting_at(graph, graph.producer(source))
    return found if found and found.output == name else None


def per_channel(value: Array | None, channels: int) -> Array | None:
    """A constant as one number for each channel, if that is how it broadcasts over NCHW."""
    if value is None or value.ndim > 4:
        return None
    dims = (1,) * (4 - value.ndim) + value.shape
    if dims not in ((1, 1, 1, 1), (1, channels, 1, 1)):
        return None
    return np.broadcast_to(value.ravel(), channels)


def _affine(
    graph: ShapedGraph, node: Node, source: str, channels: int
) -> tuple[Array, Array] | None:
    """The scale and the shift that a node applies to each channel of `source`."""
    if node.op not in _AFFINE_OPS or len(node.outputs) > 1:
        return None
    others = [graph.constant(name) for name in node.inputs if name != source]
    if node.op == "BatchNormalization":
        values = [value.astype(np.float64) for value in others if value is not None]
        if len(values) != 4:
            return None
        gamma, beta, mean, variance = values
        scale = gamma / np.sqrt(variance + node.attribute("epsilon", 1e-5))
        return scale, beta - mean * scale
    value = per_channel(others[0], channels)
    if value is None:
        return None
    return (value, np.zeros(channels)) if node.op == "Mul" else (np.ones(channels), value)
