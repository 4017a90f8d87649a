"""Runs a 3x3 convolution before the Resizes that enlarge its input many times over.

Each of the nine taps is a 1x1 convolution, which can run on the small image, and a shift. Along
one axis, a bilinear Resize and a shift are a matrix, so two MatMuls enlarge, shift and add up all
nine results. The matrices are made at run time, by the same Resize on an identity matrix.
"""

from dataclasses import dataclass

import numpy as np

from segserve.imaging.arrays import Array
from segserve.runtime.graph.editor import Node
from segserve.runtime.optimize import convolution, kernels, resize
from segserve.runtime.optimize.convolution import Convolution
from segserve.runtime.optimize.graph import ShapedGraph

_MATMUL = 1.3  # This is the cost of a multiply-add in a MatMul of small matrices.
_DEPTHWISE = 22  # This is the cost of a depthwise 3x3 convolution for each element.


@dataclass(frozen=True)
class Filter:
    """A dense 3x3 convolution, or a depthwise one and the 1x1 convolution that follows it."""

    first: Convolution
    last: Convolution

    def dense_weight(self, channels: Array) -> Array:
        """The weight, for these input channels, of one convolution that does the same."""
        if self.first is self.last:
            return self.first.weight[:, channels]
        weight: Array = self.last.weight[:, channels] * self.first.weight[channels, 0]
        return weight

    def cost_per_element(self) -> float:
        """The work for each element of the input. Winograd's algorithm would halve a dense one's."""
        outputs = self.last.out_channels
        return 4.5 * outputs if self.first is self.last else outputs + _DEPTHWISE

    def add_part(self, graph: ShapedGraph, source: str, channels: Array) -> str:
        """Add the filter for these input channels only, with the whole of its bias."""
        first, last = self.first, self.last
        if first is last:
            return first.add_like(graph, source, first.weight[:, channels], first.bias)
        weight, bias = first.weight[channels], np.zeros(len(channels))
        source = first.add_like(graph, source, weight, bias, group=len(channels))
        bias = last.bias + last.weight[:, :, 0, 0] @ first.bias
        return last.add_like(graph, source, last.weight[:, channels], bias)


def apply(graph: ShapedGraph) -> int:
    moved = 0
    for node in graph.nodes("Conv"):
        parts = resize.parts_of(graph, node.inputs[0])
        if not (parts and graph.only_reader(node.inputs[0])):
            continue
        found = _filter(graph, node)
        if not found:
            continue
        savings = [_saving(graph, found, name) for name, _ in parts]
        shape = graph.shape(found.last.output)
        # The sum is formed outside the blocked layout, which costs a few passes over it.
        if sum(savings) > 4 * kernels.COPY * shape.channels * shape.pixels:
            small = [part for part, saving in zip(parts, savings, strict=True) if saving]
            rest = [part for part, saving in zip(parts, savings, strict=True) if not saving]
            if rest:
                _move(graph, found, small, rest)
                moved += len(small)
    return moved


def _filter(graph: ShapedGraph, node: Node) -> Filter | None:
    first = convolution.starting_at(graph, node)
    if not (first and first.keeps_size(3) and first.dilations == [1, 1]):
        return None
    if first.groups == 1:
        return Filter(first, first)
    last = convolution.starting_at(graph, graph.only_reader(first.output))
    if first.is_depthwise and last and last.is_pointwise and not graph.shape_is_read(first.output):
        return Filter(first, last)
    return None


def _saving(graph: ShapedGraph, found: Filter, name: str) -> float:
    """The work saved by moving the filter before one of its inputs, or 0 if that is too little."""
    node = graph.producer(name, "Resize")
    if not (node and graph.only_reader(name) and resize.is_spatial(graph, node)):
        return 0
    if node.attribute("mode") != "linear" or node.attribute("antialias") or node.attribute("axes"):
        return 0
    small, large = graph.shape(node.inputs[0]), graph.shape(name)
    per_element = found.cost_per_element() + kernels.RESIZE + kernels.COPY
    before = large.pixels * large.channels * per_element
    taps = 9 * small.pixels * (small.channels + 2 * kernels.COPY)
    products = 9 * small.pixels * large.width + 3 * small.height * large.pixels
    if None in small.dims:
        # The MatMuls' work for each pixel grows with the sides, so allow for twice the usual.
        products *= 2
    after = found.last.out_channels * (taps + _MATMUL * products) + 10 * kernels.NODE
    return before - after if after < 0.7 * before else 0


def _move(
    graph: ShapedGraph, found: Filter, small: list[resize.Part], rest: list[resize.Part]
) -> None:
    outputs = found.last.out_channels
    widened = []
    downs = []
    for name, channels in small:
        node = graph.producer(name)
        assert node
        weight = found.dense_weight(channels).transpose(0, 2, 3, 1).reshape(9 * outputs, -1, 1, 1)
        sides = graph.sides(node.inputs[0])
        # Each channel becomes a 3x3 grid of small images, one for each tap.
        shape = graph.shape(node.inputs[0]).with_channels(len(weight))
        taps = graph.add("Conv", node.inputs[0], weight, shape=shape)
        taps = graph.add("Reshape", taps, graph.add("Concat", [0, -1, 3], sides, axis=0))
        taps = graph.add("Transpose", taps, perm=[0, 1, 3, 2, 4])
        grid = graph.add("Concat", [0, outputs], graph.add("Mul", sides, [3]), axis=0)
        across = _add_matrix(graph, node, sides, axis=3)
        widened.append(graph.add("MatMul", graph.add("Reshape", taps, grid), across))
        downs.append(_add_matrix(graph, node, sides, axis=2))
    down = graph.add("Transpose", graph.add("Concat", *downs, axis=0), perm=[1, 0])
    enlarged = graph.add("MatMul", down, graph.add("Concat", *widened, axis=2))
    others = found.add_part(graph, *resize.add_joined(graph, rest))
    graph.replace(found.last.output, graph.add("Add", others, enlarged))
    for name in (found.first.input, *(name for name, _ in small)):
        graph.redirect_shape(name, found.last.output, axis=1)


def _add_matrix(graph: ShapedGraph, node: Node, sides: str, axis: int) -> str:
    """The Resize along one axis, shifted for each of three taps, as [3 * before, after]."""
    square = graph.add("Gather", sides, [axis - 2, axis - 2])
    identity = graph.add("EyeLike", graph.add("ConstantOfShape", square))
    dims = graph.add("Concat", [1, 1], square, axis=0)
    inputs = [graph.add("Reshape", identity, dims), *node.inputs[1:]]
    if node.input(3):
        length = graph.add("Gather", node.inputs[3], [axis])
        inputs[3] = graph.add("Where", np.arange(4) == 3, length, dims)
    else:
        inputs[2] = graph.add("Gather", node.inputs[2], [0, 0, 0, axis])
    matrix = graph.add("Resize", *inputs, **node.attributes)
    shifted = graph.add("Conv", matrix, np.eye(3).reshape(3, 1, 1, 3), pads=[0, 1, 0, 1])
    return graph.add("Flatten", shifted, axis=3)
