"""Takes the mean or maximum over an image's channels with the channels last.

Spatial attention does this at every pixel. onnxruntime vectorises a reduction over the last axis,
but over the second it reads one element at a time.
"""

from segserve.runtime.graph.editor import Node
from segserve.runtime.optimize.graph import ShapedGraph

_FEWEST_CHANNELS = 16
_FEWEST_ELEMENTS = 20_000


def apply(graph: ShapedGraph) -> int:
    changed = 0
    channels_last: dict[str, str] = {}
    for node in graph.nodes("ReduceMean", "ReduceMax"):
        if _axes(graph, node) not in ([1], [-3]) or not node.attribute("keepdims", 1):
            continue
        source = node.inputs[0]
        shape = graph.shape(source)
        if shape.channels < _FEWEST_CHANNELS or shape.channels * shape.pixels < _FEWEST_ELEMENTS:
            continue
        if source not in channels_last:
            # Without the Reshape, onnxruntime would move the Transpose past the reduction.
            pixels = graph.add("Transpose", source, perm=[0, 2, 3, 1])
            channels_last[source] = graph.add("Reshape", pixels, [-1, shape.channels])
        reduced = graph.add_reduction(node.op, channels_last[source], 1)
        target = graph.add("Concat", [-1, 1], graph.sides(source), axis=0)
        graph.replace(node.output, graph.add("Reshape", reduced, target))
        changed += 1
    return changed


def _axes(graph: ShapedGraph, node: Node) -> list[int]:
    """The axes of a reduction, which are an attribute before opset 18 and an input from then on."""
    value = graph.constant(node.input(1))
    return list(node.attribute("axes", []) if value is None else value)
