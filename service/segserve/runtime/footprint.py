"""How much memory a run of a graph needs, at any input size.

Every tensor is measured at two sizes, which tells whether it is constant, grows with the
pixels, or with their square, as attention does. The peak is the largest set alive at once.
"""

from dataclasses import dataclass

import numpy as np
from onnx import helper

from segserve.errors import ModelError
from segserve.geometry import Size
from segserve.imaging.arrays import Array
from segserve.imaging.recipe import Affine
from segserve.runtime import graph, session
from segserve.runtime.analysis import Analysis

# The arena rounds up and fragments, and kernels have scratch buffers of their own.
_OVERHEAD = 1.6
_UNMEASURED = 1000  # bytes a pixel


@dataclass(frozen=True, eq=False)
class Footprint:
    terms: Array
    """For each node, the bytes then alive: constant, a pixel, and a pixel squared."""
    cells: float
    """Bytes of output for each input pixel."""

    def peak(self, size: Size) -> int:
        return int(_OVERHEAD * (self.terms @ float(size.pixels) ** np.arange(3)).max())


def measure(analysis: Analysis) -> Footprint:
    body, port, small = analysis.model.graph, analysis.port, analysis.probe
    nodes = [node for node in body.node if node.op_type != "Constant"]
    born = {name: index for index, node in enumerate(nodes) for name in node.output if name}
    last_used = {name: index for index, node in enumerate(nodes) for name in graph.reads(node)}

    gauge = graph.ending_at(analysis.model, [value.name for value in body.output])
    del gauge.graph.output[:]
    for name in born:
        gauge.graph.node.append(helper.make_node("Size", [name], [f"segserve.size.{name}"]))
        gauge.graph.output.add(name=f"segserve.size.{name}")

    def sizes(size: Size) -> Array:
        tensor = port.tensor(port.test_card(size), Affine.of((), port.channels))
        return 4.0 * np.maximum(1, run({port.name: tensor}))

    try:
        run = session.trial(gauge)
        first = sizes(small)
    except ModelError:  # Size takes no sequence
        return Footprint(np.array([[0, _UNMEASURED, 0]]), 4 * analysis.reader.classes)
    powers = np.ones(len(first), int)
    large = port.fitted(Size(2 * small.width, 2 * small.height))
    if small != large and large.pixels <= 512 * 512:
        try:
            growth = np.log(sizes(large) / first) / np.log(large.pixels / small.pixels)
            powers = np.clip(np.rint(growth), 0, 2).astype(int)
        except ModelError:
            pass  # it runs at few sizes, so growth hardly matters

    terms = np.zeros((len(nodes), 3))
    for (name, start), size, power in zip(born.items(), first, powers, strict=True):
        terms[start : last_used.get(name, len(nodes)) + 1, power] += size / small.pixels**power
    return Footprint(terms, first[list(born).index(body.output[0].name)] / small.pixels)
