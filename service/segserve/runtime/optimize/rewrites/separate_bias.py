"""Adds each convolution's bias in a step of its own, which OpenVINO keeps in float32.

In bfloat16, OpenVINO rounds a bias along with the weights. That shifts a whole channel one way,
so the error does not average out as the others do. The added step runs inside the same kernel.
"""

from segserve.runtime.optimize import convolution
from segserve.runtime.optimize.graph import ShapedGraph


def apply(graph: ShapedGraph) -> int:
    changed = 0
    for node in graph.nodes("Conv"):
        conv = convolution.starting_at(graph, node)
        if not (conv and conv.bias.any()):
            continue
        product = graph.add("Conv", conv.input, conv.weight, **node.attributes)
        # This changes no value, but without it OpenVINO would make the Add a bias again.
        unchanged = graph.add("LeakyRelu", product, alpha=1.0)
        graph.replace(conv.output, graph.add("Add", unchanged, conv.bias.reshape(1, -1, 1, 1)))
        changed += 1
    return changed
