"""How much memory a run of a graph needs, at any input size.

Every tensor is measured at two sizes, which tells whether it is constant, grows with the
pixels, or with their square, as attention does. The peak is the largest set alive at once.
"""

from dataclasses import dataclass

import numpy as np
from onnx import GraphProto, helper

from segserve.errors import ModelError
from segserve.geometry import Size
from segserve.imaging.arrays import Array
from segserve.imaging.preprocess.preprocessor import Affine
from segserve.runtime.graph import edit
from segserve.runtime.graph.analysis import Analysis

# The arena rounds up and fragments, and kernels have scratch buffers of their own.
_OVERHEAD = 1.6
_BLOCK = 16  # onnxruntime's convolutions round their channels up to a multiple of at most this.
_UNMEASURED = 1000  # A graph that cannot be measured counts this many bytes for each pixel.


@dataclass(frozen=True, eq=False)
class Footprint:
    """The memory that a graph's tensors need, as a function of the input size."""

    terms: Array
    """For each node, the bytes then alive: constant, a pixel, and a pixel squared."""
    cells: float
    """Bytes of output for each input pixel."""
    widest: Array
    """The bytes of the largest tensor of each kind: constant, a pixel, and a pixel squared."""

    def largest(self, size: Size) -> int:
        """The bytes of the largest single tensor."""
        return round(float((self.widest * float(size.pixels) ** np.arange(3)).max()))

    def peak(self, size: Size) -> int:
        return int(_OVERHEAD * (self.terms @ float(size.pixels) ** np.arange(3)).max())


def _convolved_channels(body: GraphProto) -> dict[str, int]:
    """The channels of each convolution's output."""
    weights = {tensor.name: tensor for tensor in body.initializer}
    weights |= {n.output[0]: n.attribute[0].t for n in body.node if n.op_type == "Constant"}
    return {
        node.output[0]: weights[node.input[1]].dims[0]
        for node in body.node
        if node.op_type == "Conv" and node.input[1] in weights and weights[node.input[1]].dims
    }


def measure(analysis: Analysis) -> Footprint:
    body, spec, small = analysis.model.graph, analysis.input, analysis.probe
    nodes = [node for node in body.node if node.op_type != "Constant"]
    born = {name: index for index, node in enumerate(nodes) for name in node.output if name}
    last_used = {name: index for index, node in enumerate(nodes) for name in edit.reads(node)}

    gauge = edit.ending_at(analysis.model, [value.name for value in body.output])
    del gauge.graph.output[:]
    for name in born:
        gauge.graph.node.append(helper.make_node("Size", [name], [f"segserve.size.{name}"]))
        gauge.graph.output.add(name=f"segserve.size.{name}")

    def sizes(size: Size) -> Array:
        tensor = spec.tensor(spec.test_image(size), Affine.of((), spec.channels))
        return 4.0 * np.maximum(1, run({spec.name: tensor}))

    try:
        run = analysis.trials.open(gauge)
        first = sizes(small)
    except ModelError:  # The Size operator refuses a graph that has sequences.
        guess = np.array([0, _UNMEASURED, 0])
        return Footprint(guess[None], 4 * analysis.output.classes, guess)
    powers = np.ones(len(first), int)
    large = spec.fitted(Size(2 * small.width, 2 * small.height))
    if small != large and large.pixels <= 512 * 512:
        try:
            growth = np.log(sizes(large) / first) / np.log(large.pixels / small.pixels)
            powers = np.clip(np.rint(growth), 0, 2).astype(int)
        except ModelError:
            pass  # The graph runs at few sizes, so growth hardly matters.

    terms, convolved = np.zeros((len(nodes), 3)), _convolved_channels(body)
    widest = np.array([0, 4.0 * spec.channels * (spec.batch or 1), 0])
    for (name, start), size, power in zip(born.items(), first, powers, strict=True):
        widest[power] = max(widest[power], size / small.pixels**power)
        terms[start : last_used.get(name, len(nodes)) + 1, power] += size / small.pixels**power
        if (channels := convolved.get(name, 0)) % _BLOCK:
            padded = size / channels * (channels // _BLOCK + 1) * _BLOCK
            terms[start, power] += padded / _OVERHEAD / small.pixels**power
    return Footprint(terms, first[list(born).index(body.output[0].name)] / small.pixels, widest)
