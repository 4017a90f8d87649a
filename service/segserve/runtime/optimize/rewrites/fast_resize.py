"""Moves a bilinear Resize off onnxruntime's NCHW kernel, which writes one element at a time.

The blocked kernel is four times as fast, but it takes only constant whole scales and an input
that is already blocked. The channels-last kernel is as fast, and takes any size.
"""

import numpy as np

from segserve.runtime.graph.editor import Node, Operand
from segserve.runtime.optimize import convolution, kernels, layout, resize
from segserve.runtime.optimize.graph import ShapedGraph
from segserve.runtime.optimize.rewrites import decoder_head

_FEWEST_ELEMENTS = 30_000
_KEEP_BLOCKED = ("Add", "AveragePool", "Concat", "GlobalAveragePool", "MaxPool", "Relu", "Resize")


def apply(graph: ShapedGraph) -> int:
    changed = 0
    channels_last: dict[str, str] = {}
    for node in graph.nodes("Resize", "Add"):
        if node.op == "Add":
            if all(name in channels_last for name in node.inputs):
                total = graph.add("Add", *(channels_last[name] for name in node.inputs))
                channels_last[node.output] = total
        elif _is_large_bilinear(graph, node):
            scales = _whole_scales(graph, node)
            if scales and _is_blocked(graph, node.inputs[0]):
                if _respell_with_scales(graph, node, scales):
                    changed += 1
            elif _is_read_blocked(graph, node.output):
                channels_last[node.output] = _add_channels_last(graph, node)
                changed += 1
    for name, value in channels_last.items():
        head = decoder_head.after(graph, name)
        graph.replace(name, _add_channels_first(graph, name, value))
        if head:
            decoder_head.replace(graph, head, value)
    return changed


def _is_large_bilinear(graph: ShapedGraph, node: Node) -> bool:
    if node.attribute("mode") != "linear" or node.attribute("antialias", 0):
        return False
    before, after = graph.shape(node.inputs[0]), graph.shape(node.output)
    return (
        resize.is_spatial(graph, node)
        and after.channels % kernels.block_size() == 0
        and after.channels * after.pixels >= _FEWEST_ELEMENTS
        and after.pixels >= 3 * before.pixels
    )


def _is_blocked(graph: ShapedGraph, name: str) -> bool:
    """Whether a tensor seems to come from a convolution through nodes that have blocked kernels."""
    while not convolution.ending_at(graph, name):
        node = graph.producer(name, *_KEEP_BLOCKED)
        if not node:
            return False
        name = node.inputs[0]
    return True


def _is_read_blocked(graph: ShapedGraph, name: str) -> bool:
    """Whether a tensor's readers can run blocked. The inverse transform to NCHW would cost all the gain."""
    readers = graph.readers(name)
    joined = [part for node in readers if node.op == "Concat" for part in node.inputs]
    return (
        not graph.is_output(name)
        and all(node.op in ("Add", "Concat", "Conv") for node in readers)
        and not any(graph.shape(part).channels % kernels.block_size() for part in joined)
    )


def _respell_with_scales(graph: ShapedGraph, node: Node, scales: list[int]) -> bool:
    if not node.input(3) or graph.constant(node.inputs[3]) is not None:
        return False  # onnxruntime finds the scales by itself.
    attributes = {name: value for name, value in node.attributes.items() if name != "axes"}
    factors = np.array([1, 1, *scales], float)
    graph.replace(node.output, graph.add("Resize", *node.inputs[:2], factors, **attributes))
    return True


def _whole_scales(graph: ShapedGraph, node: Node) -> list[int] | None:
    """The scales of the height and the width, where they are the same whole numbers at any size."""
    before, after = graph.shape(node.inputs[0]), graph.shape(node.output)
    if not node.input(3):
        given = graph.constant(node.inputs[2])
        scales = [] if given is None else given[-2:].tolist()
    elif graph.fixed_size:
        scales = [after.height / before.height, after.width / before.width]
    else:
        return None
    return [int(s) for s in scales] if scales and all(s == int(s) for s in scales) else None


def _add_channels_last(graph: ShapedGraph, node: Node) -> str:
    channels = graph.shape(node.output).channels
    attributes = node.attributes
    inputs: list[Operand] = [layout.add_channels_last(graph, node.inputs[0]), *node.inputs[1:]]
    if "axes" in attributes:
        attributes["axes"] = [1, 2]
    else:
        target = 3 if node.input(3) else 2
        inputs[target] = graph.add("Gather", inputs[target], layout.CHANNELS_LAST)
    return graph.add("Reshape", graph.add("Resize", *inputs, **attributes), [0, 0, 0, channels])


def _add_channels_first(graph: ShapedGraph, name: str, channels_last: str) -> str:
    if all(reader.op == "Conv" for reader in graph.readers(name)):
        return graph.add("Transpose", channels_last, perm=layout.CHANNELS_FIRST)
    return layout.add_blocked(graph, channels_last, np.zeros(graph.shape(name).channels))
