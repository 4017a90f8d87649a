"""How much memory a run of a graph needs, at any input size.

Every tensor is measured at a wider and at a taller size, which tells how it grows with each side:
not at all, in proportion, or with its square, as attention does. The peak is the largest set alive
at once.
"""

from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from onnx import GraphProto

from segserve.errors import ModelError
from segserve.geometry import Size
from segserve.imaging.arrays import Array
from segserve.imaging.preprocess.preprocessor import Affine
from segserve.runtime.graph import lookup
from segserve.runtime.graph.editor import ending_at
from segserve.runtime.graph.image_graph import ImageGraph

# The arena rounds up and fragments, and kernels have scratch buffers of their own.
_OVERHEAD = 1.6
_BLOCK = 16  # onnxruntime's convolutions round their channels up to a multiple of at most this.
_UNMEASURED = 1000  # A graph that cannot be measured counts this many bytes for each pixel.


@dataclass(frozen=True, eq=False)
class Footprint:
    """The memory that a graph's tensors need, as a function of the input size."""

    terms: Array
    """For each node, the bytes then alive, as factors of the width and the height to the powers 0 to 2."""
    cells: float
    """Bytes of output for each input pixel."""
    widest: Array
    """The bytes of the largest tensor for each pair of powers."""

    def largest(self, size: Size) -> int:
        """The bytes of the largest single tensor."""
        return round(float((self.widest * _powers(size)).max()))

    def at_any_size(self, measured: Size, pixel_bytes: int, extra: int) -> "Footprint":
        """For a graph that resizes its input to a bounded size, which `measured` reaches."""
        terms = np.diag([self.peak(measured) + extra, pixel_bytes, 0]) / _OVERHEAD
        return Footprint(terms[None], 0, np.diag([self.largest(measured), pixel_bytes / 3, 0]))

    def peak(self, size: Size) -> int:
        return int(_OVERHEAD * (self.terms.reshape(-1, 9) @ _powers(size).ravel()).max())


@lru_cache(64)
def _powers(size: Size) -> Array:
    return np.outer(*(float(side) ** np.arange(3) for side in size))


def _convolved_channels(body: GraphProto) -> dict[str, int]:
    """The channels of each convolution's output."""
    weights = {tensor.name: tensor for tensor in body.initializer}
    return {
        node.output[0]: weights[node.input[1]].dims[0]
        for node in body.node
        if node.op_type == "Conv" and node.input[1] in weights and weights[node.input[1]].dims
    }


def measure(analysis: ImageGraph) -> Footprint:
    body, spec, small = analysis.model.graph, analysis.input, analysis.probe
    nodes = [node for node in body.node if node.op_type != "Constant"]
    born = {name: index for index, node in enumerate(nodes) for name in node.output if name}
    last_used = {name: index for index, node in enumerate(nodes) for name in lookup.reads(node)}

    def sizes(size: Size) -> Array:
        tensor = spec.tensor(spec.test_image(size), Affine.of((), spec.channels))
        return 4.0 * np.maximum(1, run({spec.name: tensor}))

    try:
        run = analysis.trials.open(ending_at(analysis.model, born, "Size"))
        first = sizes(small)
    except ModelError:  # The Size operator refuses a graph that has sequences.
        guess = np.diag([0, _UNMEASURED, 0])
        return Footprint(guess[None], _UNMEASURED / 4, guess)
    powers = np.ones((len(first), 2), int)
    for side, doubled in enumerate(
        (small._replace(width=2 * small.width), small._replace(height=2 * small.height))
    ):
        large = spec.fitted(spec.sizes.padded(doubled))
        if large[side] != small[side] and large.pixels <= 256 * 512:
            with suppress(ModelError):  # The graph runs at few sizes, so growth hardly matters.
                growth = np.log(sizes(large) / first) / np.log(large[side] / small[side])
                powers[:, side] = np.clip(np.rint(growth), 0, 2)
    terms, convolved = np.zeros((len(nodes), 3, 3)), _convolved_channels(body)
    widest, units = np.diag([0, 4.0 * spec.channels * (spec.batch or 1), 0]), _powers(small)
    for (name, start), size, (across, down) in zip(born.items(), first, powers, strict=True):
        factor = size / units[across, down]
        widest[across, down] = max(widest[across, down], factor)
        terms[start : last_used.get(name, len(nodes)) + 1, across, down] += factor
        if (channels := convolved.get(name, 0)) % _BLOCK:
            padded = factor / channels * (channels // _BLOCK + 1) * _BLOCK
            terms[start, across, down] += padded / _OVERHEAD
    return Footprint(terms, first[list(born).index(body.output[0].name)] / small.pixels, widest)
