"""Computes wide 3x3 convolutions by Winograd's F(4, 3), which onnxruntime lacks on x86.

Four outputs along an axis take 6 multiplications in place of 12. Along the height alone, that
halves the work and doubles the weights; along both axes, it leaves a quarter of the work and
makes four times the weights. The input is transformed by strided depthwise convolutions and
multiplied by dense ones, so that both run blocked, and a MatMul transforms the products back.
"""

from dataclasses import dataclass

import numpy as np

from segserve.imaging.arrays import Array
from segserve.runtime.optimize import convolution, kernels
from segserve.runtime.optimize.convolution import Convolution
from segserve.runtime.optimize.graph import Graph
from segserve.runtime.optimize.samples import Shape
from segserve.system.limits import MB

_TILE, _POINTS = 4, 6
# These are the Toom-Cook matrices for the points 0, 1, -1, 2, -2 and infinity.
_INPUT = np.array(
    [
        [4, 0, -5, 0, 1, 0],
        [0, -4, -4, 1, 1, 0],
        [0, 4, -4, -1, 1, 0],
        [0, -2, -1, 2, 1, 0],
        [0, 2, -1, -2, 1, 0],
        [0, 4, 0, -5, 0, 1],
    ],
    float,
)
_FILTER = np.array([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]) / 24
_OUTPUT = np.array(
    [[1, 1, 1, 1, 1, 0], [0, 1, -1, 2, -2, 0], [0, 1, 1, 4, 4, 0], [0, 1, -1, 8, -8, 1]], float
)
_BIAS_POINT = 1  # Its column of _OUTPUT is all ones, so what is added there reaches every output.

_WEIGHT_READ = 15  # This is the cost of fetching a weight from memory, once in a run.
_MOST_ADDED_BYTES = 24 * MB


@dataclass(frozen=True)
class Form:
    """A way to compute a 3x3 convolution, with the costs that do not follow from its tile."""

    tile: tuple[int, int]
    weights: int
    """The weights for each pair of an input and an output channel."""
    per_input: int = 0
    """The cost of the transform for each element of the input, as `per_output` is of the output."""
    per_output: int = 0
    nodes: int = 1

    def cost(self, inputs: int, outputs: int, shape: Shape) -> float:
        tiles = -(-shape.height // self.tile[0]) * -(-shape.width // self.tile[1])
        products = self.weights * inputs * outputs * (tiles + _WEIGHT_READ)
        transforms = shape.pixels * (inputs * self.per_input + outputs * self.per_output)
        return products + transforms + self.nodes * kernels.NODE


_DIRECT = Form((1, 1), 9)
_ROWS = Form((_TILE, 1), 18, per_input=70, per_output=90, nodes=20)
_SQUARES = Form((_TILE, _TILE), 36, per_input=110, per_output=250, nodes=85)


def apply(graph: Graph) -> int:
    forms = _choose_forms(graph)
    for name, form in forms.items():
        conv = convolution.ending_at(graph, name)
        assert conv
        graph.replace(name, (_add_rows if form is _ROWS else _add_squares)(graph, conv))
    return len(forms)


def _choose_forms(graph: Graph) -> dict[str, Form]:
    """Spend the memory for added weights where each byte saves the most work."""
    steps = []
    for node in graph.nodes("Conv"):
        conv = convolution.starting_at(graph, node)
        if not (conv and conv.is_plain(3)):
            continue
        inputs, outputs = conv.in_channels, conv.out_channels
        if inputs % kernels.block_size() or outputs % kernels.block_size():
            continue
        current, shape = _DIRECT, graph.shape(conv.output)
        for form, margin in ((_ROWS, 0.75), (_SQUARES, 0.9)):
            before, after = (f.cost(inputs, outputs, shape) for f in (current, form))
            if after > margin * before:
                break
            added = 4 * inputs * outputs * (form.weights - current.weights)
            steps.append(((before - after) / added, added, conv.output, current, form))
            current = form
    forms: dict[str, Form] = {}
    left = _MOST_ADDED_BYTES
    for _, added, name, current, form in sorted(steps, key=lambda step: -step[0]):
        if added <= left and forms.get(name, _DIRECT) is current:
            forms[name], left = form, left - added
    return forms


def _input_filters(graph: Graph, channels: int, axis: int) -> list[tuple[str, list[int]]]:
    """For each point, the depthwise filter along the height (0) or width (1), and its pads."""
    filters = []
    for row in _INPUT:
        first, last = np.flatnonzero(row)[[0, -1]].tolist()
        taps = row[first : last + 1].reshape((-1, 1) if axis == 0 else (1, -1))
        # The pad at the end is such that a last, partial tile is computed too.
        pads = [0, 0, 0, 0]
        pads[axis], pads[axis + 2] = 1 - first, last - 1
        filters.append((graph.operand(np.tile(taps, (channels, 1, 1, 1))), pads))
    return filters


def _add_rows(graph: Graph, conv: Convolution) -> str:
    channels, products = conv.in_channels, []
    for point, (taps, pads) in enumerate(_input_filters(graph, channels, axis=0)):
        rows = graph.add("Conv", conv.input, taps, group=channels, strides=[_TILE, 1], pads=pads)
        weight = np.einsum("i,kcij->kcj", _FILTER[point], conv.weight)[:, :, None]
        product = graph.add(
            "Conv", rows, weight, conv.bias * (point == _BIAS_POINT), pads=[0, 1, 0, 1]
        )
        products.append(graph.add("Reshape", product, [0, -1, 1, 0]))
    # The axes are the batch, each channel's tiles, the points and the width.
    tiles = graph.add("MatMul", _OUTPUT, graph.add("Concat", *products, axis=2))
    image = graph.add("Reshape", tiles, [0, conv.out_channels, -1, 0])
    return _cropped(graph, conv, image, [2, 3])


def _add_squares(graph: Graph, conv: Convolution) -> str:
    channels, outputs, products = conv.in_channels, conv.out_channels, []
    across = _input_filters(graph, channels, axis=1)
    weights: Array = np.tensordot(
        np.kron(_FILTER, _FILTER), conv.weight.reshape(outputs, channels, 9), (1, 2)
    )
    for i, (taps, pads) in enumerate(_input_filters(graph, channels, axis=0)):
        rows = graph.add("Conv", conv.input, taps, group=channels, strides=[_TILE, 1], pads=pads)
        for j, (taps, pads) in enumerate(across):
            points = graph.add("Conv", rows, taps, group=channels, strides=[1, _TILE], pads=pads)
            weight = weights[i * _POINTS + j, :, :, None, None]
            products.append(graph.add("Conv", points, weight, conv.bias * (i == j == _BIAS_POINT)))
    # With the channels last, putting a tile's pixels in their places copies whole vectors.
    value = graph.add("Transpose", graph.add("Concat", *products, axis=1), perm=[0, 2, 3, 1])
    value = graph.add("Reshape", value, [-1, _POINTS**2, outputs])
    value = graph.add("MatMul", np.kron(_OUTPUT, _OUTPUT), value)
    tiles = graph.add("Div", graph.add("Add", graph.sides(conv.input), [_TILE - 1]), [_TILE])
    by_rows = graph.add("Concat", [-1], tiles, [_TILE, _TILE * outputs], axis=0)
    value = graph.add("Transpose", graph.add("Reshape", value, by_rows), perm=[0, 1, 3, 2, 4])
    whole = graph.add("Concat", [-1], graph.add("Mul", tiles, [_TILE]), [outputs], axis=0)
    value = _cropped(graph, conv, graph.add("Reshape", value, whole), [1, 2])
    return graph.add("Transpose", value, perm=[0, 3, 1, 2])


def _cropped(graph: Graph, conv: Convolution, image: str, axes: list[int]) -> str:
    """Cut off what partial tiles added to the height and the width, which lie on `axes`."""
    shape = graph.shape(conv.output)
    if graph.fixed_size and shape.height % _TILE == shape.width % _TILE == 0:
        return image
    return graph.add("Slice", image, [0, 0], graph.sides(conv.input), axes)
