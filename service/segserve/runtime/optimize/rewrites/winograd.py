"""Computes wide 3x3 convolutions by Winograd's F(4, 3), which onnxruntime lacks on x86.

Four outputs along an axis take 6 multiplications in place of 12. Along the height alone, that
halves the work and doubles the weights; along both axes, it leaves a quarter of the work and
makes four times the weights. The input is transformed by strided depthwise convolutions and
multiplied by dense ones, so that both run blocked, and a MatMul transforms the products back
with the channels last.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from math import ceil
from typing import NamedTuple

import numpy as np

from segserve.imaging.arrays import Array
from segserve.runtime.optimize import convolution, kernels, layout
from segserve.runtime.optimize.convolution import Convolution
from segserve.runtime.optimize.graph import ShapedGraph
from segserve.runtime.optimize.reference import TensorShape
from segserve.system.limits import MB

_TILE = 4
_POINTS = 6
# These are the Toom-Cook matrices for the points 0, 3/4, -3/4, 3/2, -3/2 and infinity. They
# magnify rounding less than whole points do, and bfloat16 holds _INPUT and _OUTPUT exactly.
_INPUT = np.array(
    [
        [81 / 64, 0, -45 / 16, 0, 1, 0],
        [0, -27 / 16, -9 / 4, 3 / 4, 1, 0],
        [0, 27 / 16, -9 / 4, -3 / 4, 1, 0],
        [0, -27 / 32, -9 / 16, 3 / 2, 1, 0],
        [0, 27 / 32, -9 / 16, -3 / 2, 1, 0],
        [0, 81 / 64, 0, -45 / 16, 0, 1],
    ]
)
_FILTER = (
    np.array(
        [[192, 0, 0], [-128, -96, -72], [-128, 96, -72], [32, 48, 72], [32, -48, 72], [0, 0, 243]]
    )
    / 243
)
_OUTPUT = np.array(
    [
        [1, 1, 1, 1, 1, 0],
        [0, 3 / 4, -3 / 4, 3 / 2, -3 / 2, 0],
        [0, 9 / 16, 9 / 16, 9 / 4, 9 / 4, 0],
        [0, 27 / 64, -27 / 64, 27 / 8, -27 / 8, 1],
    ]
)

_WEIGHT_READ = 15  # This is the cost of fetching a weight from memory.
_CACHED_ELEMENTS = 4_000_000  # Beyond this, each pass of a transform goes to main memory.
# The weights may grow by this share of the model's, or by this many bytes if that is more.
_GROWTH = 0.5
_LEAST_GROWTH = 32 * MB
_LEAST_BFLOAT16_INPUTS = 256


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

    def cost(self, conv: Convolution, shape: TensorShape) -> float:
        phases = 1 if self is _DIRECT else conv.dilations[0]
        tiles = ceil(shape.height / phases / self.tile[0]) * ceil(shape.width / self.tile[1])
        inputs, outputs = conv.in_channels, conv.out_channels
        products = self.weights * inputs * outputs * (tiles + _WEIGHT_READ)
        transforms = shape.pixels * (inputs * self.per_input + outputs * self.per_output)
        if shape.pixels * (inputs + outputs) > _CACHED_ELEMENTS:
            transforms *= 2
        return phases * (products + self.nodes * kernels.NODE) + transforms


_DIRECT = Form((1, 1), 9)
_ROWS = Form((_TILE, 1), 18, per_input=70, per_output=90, nodes=20)
_SQUARES = Form((_TILE, _TILE), 36, per_input=110, per_output=250, nodes=85)


class Upgrade(NamedTuple):
    """A change of one convolution to a faster form, which takes more memory."""

    output: str
    before: Form
    after: Form
    saved_work: float
    added_bytes: int


def apply(graph: ShapedGraph, least_channels: int = 0) -> int:
    upgrades: list[Upgrade] = []
    for conv in _candidates(graph):
        if min(conv.in_channels, conv.out_channels) >= least_channels:
            upgrades += _upgrades(graph, conv)
    return _make(graph, upgrades)


def apply_in_bfloat16(graph: ShapedGraph) -> int:
    """The transforms magnify rounding, so only the widest layers get them."""
    if kernels.has_matrix_units():  # These multiply so fast that the transforms would not pay.
        return 0
    upgrades: list[Upgrade] = []
    for conv in _candidates(graph):
        if conv.in_channels >= _LEAST_BFLOAT16_INPUTS:
            upgrades += _upgrades(graph, conv)
    return _make(graph, upgrades)


def _make(graph: ShapedGraph, upgrades: list[Upgrade]) -> int:
    """Make the upgrades that save the most work for their memory, while the budget lasts."""
    upgrades.sort(key=lambda upgrade: upgrade.added_bytes / upgrade.saved_work)
    forms: dict[str, Form] = {}
    budget = max(_LEAST_GROWTH, _GROWTH * graph.weight_bytes())
    for upgrade in upgrades:
        if upgrade.added_bytes <= budget and forms.get(upgrade.output, _DIRECT) is upgrade.before:
            forms[upgrade.output] = upgrade.after
            budget -= upgrade.added_bytes
    for name, form in forms.items():
        conv = convolution.ending_at(graph, name)
        assert conv
        add = _add_rows if form is _ROWS else _add_squares
        graph.replace(name, add(graph, conv))
    return len(forms)


def _candidates(graph: ShapedGraph) -> Iterator[Convolution]:
    """The dense 3x3 convolutions that keep the size, and whose channels are whole blocks."""
    block = kernels.block_size()
    for node in graph.nodes("Conv"):
        conv = convolution.starting_at(graph, node)
        if not (conv and conv.groups == 1 and conv.keeps_size(3)):
            continue
        if conv.in_channels % block == 0 and conv.out_channels % block == 0:
            yield conv


def _upgrades(graph: ShapedGraph, conv: Convolution) -> Iterator[Upgrade]:
    shape = graph.shape(conv.output)
    # The margins allow for CPUs that multiply faster than they copy, compared with the one measured.
    for before, after, margin in ((_DIRECT, _ROWS, 0.75), (_ROWS, _SQUARES, 0.9)):
        old, new = before.cost(conv, shape), after.cost(conv, shape)
        if new > margin * old or (after is _SQUARES and conv.dilations != [1, 1]):
            return
        added = 4 * conv.in_channels * conv.out_channels * (after.weights - before.weights)
        yield Upgrade(conv.output, before, after, old - new, added)


def _add_input_point(
    graph: ShapedGraph,
    image: str,
    channels: int,
    point: int,
    axis: int,
    dilation: int = 1,
    phase: int = 0,
) -> str:
    """One point of the input transform for every tile along the height (axis 0) or width (1).

    A dilated convolution is an undilated one on each phase, which is every `dilation`-th row.
    """
    used = np.flatnonzero(_INPUT[point]).tolist()
    first = 0 if phase else used[0]  # A later start would need a negative pad.
    taps = _INPUT[point, first : used[-1] + 1]
    strides = [1, 1]
    strides[axis] = _TILE * dilation
    dilations = [1, 1]
    dilations[axis] = dilation
    pads = [0, 0, 0, 0]
    pads[axis] = dilation * (1 - first) - phase
    pads[axis + 2] = dilation * (len(taps) - 1) - pads[axis]  # This includes a last, partial tile.
    weight = np.tile(taps if axis else taps[:, None], (channels, 1, 1, 1))
    return graph.add(
        "Conv", image, weight, group=channels, strides=strides, dilations=dilations, pads=pads
    )


def _transformed(weight: Array, transform: Array) -> Array:
    """The filters for each point, from the taps on the weight's third axis."""
    return np.tensordot(transform.astype(np.float32), weight, (1, 2))


def _add_rows(graph: ShapedGraph, conv: Convolution) -> str:
    down, across = conv.dilations
    products = []
    for point, filters in enumerate(_transformed(conv.weight, _FILTER)):
        weight = graph.operand(filters[:, :, None])
        for phase in range(down):
            rows = _add_input_point(graph, conv.input, conv.in_channels, point, 0, down, phase)
            product = graph.add(
                "Conv", rows, weight, dilations=[1, across], pads=[0, across, 0, across]
            )
            pixels = graph.add("Transpose", product, perm=layout.CHANNELS_LAST)
            products.append(graph.add("Reshape", pixels, [0, 0, 1, -1]))
    # The axes are the batch, the tiles, every point's phases, and all the values of a row.
    stacked = graph.add("Concat", *products, axis=2)
    tiles = graph.add("MatMul", np.kron(_OUTPUT, np.eye(down)), stacked)
    rows = graph.add("Reshape", tiles, [0, -1, 1, 0])
    return _add_image(graph, conv, graph.add("Reshape", rows, [0, 0, -1, conv.out_channels]))


def _add_squares(graph: ShapedGraph, conv: Convolution) -> str:
    channels = conv.in_channels
    outputs = conv.out_channels
    products = []
    filters = _transformed(conv.weight.reshape(outputs, channels, 9), np.kron(_FILTER, _FILTER))
    for i in range(_POINTS):
        rows = _add_input_point(graph, conv.input, channels, i, axis=0)
        for j in range(_POINTS):
            points = _add_input_point(graph, rows, channels, j, axis=1)
            products.append(graph.add("Conv", points, filters[i * _POINTS + j, :, :, None, None]))
    # With the channels last, putting a tile's pixels in their places copies whole vectors.
    value = graph.add(
        "Transpose", graph.add("Concat", *products, axis=1), perm=layout.CHANNELS_LAST
    )
    value = graph.add("Reshape", value, [-1, _POINTS**2, outputs])
    value = graph.add("MatMul", np.kron(_OUTPUT, _OUTPUT), value)
    tiles = graph.add("Div", graph.add("Add", graph.sides(conv.input), [_TILE - 1]), [_TILE])
    by_rows = graph.add("Concat", [-1], tiles, [_TILE, _TILE * outputs], axis=0)
    value = graph.add("Transpose", graph.add("Reshape", value, by_rows), perm=[0, 1, 3, 2, 4])
    whole = graph.add("Concat", [-1], graph.add("Mul", tiles, [_TILE]), [outputs], axis=0)
    return _add_image(graph, conv, graph.add("Reshape", value, whole))


def _add_image(graph: ShapedGraph, conv: Convolution, pixels: str) -> str:
    """The convolution's output, from whole tiles that have the channels last and no bias."""
    shape = graph.shape(conv.output)
    has_partial_tiles = shape.height % (_TILE * conv.dilations[0]) or shape.width % _TILE
    if has_partial_tiles or not graph.fixed_size:
        pixels = graph.add("Slice", pixels, [0, 0], graph.sides(conv.input), [1, 2])
    return layout.add_blocked(graph, pixels, conv.bias)
