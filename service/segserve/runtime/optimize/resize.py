"""What several rewrites need to know about a Resize."""

import numpy as np

from segserve.imaging.arrays import Array
from segserve.runtime.graph.editor import Node, Operand
from segserve.runtime.optimize.graph import ShapedGraph

Part = tuple[str, Array]
"""An input of a Concat, and the numbers that its channels have in the output."""


def is_spatial(graph: ShapedGraph, node: Node) -> bool:
    """Whether a Resize averages the pixels of each channel of a float32 image, and only that."""
    if (
        node.attribute("coordinate_transformation_mode") == "tf_crop_and_resize"
        or node.attribute("keep_aspect_ratio_policy", "stretch") != "stretch"
        or node.attribute("axes", [2, 3]) != [2, 3]
    ):
        return False
    before, after = graph.shape(node.inputs[0]), graph.shape(node.output)
    return before.channels > 0 and before.dims[:2] == after.dims[:2]


def add_like(graph: ShapedGraph, node: Node, source: str, channels: int) -> str:
    """Add the same Resize on an image of the same size that has another number of channels."""
    inputs: list[Operand] = [source, *node.inputs[1:]]
    if node.input(3) and not node.attribute("axes"):
        inputs[3] = graph.with_length(node.inputs[3], 4, 1, channels)
    shape = graph.shape(node.output).with_channels(channels)
    return graph.add("Resize", *inputs, shape=shape, **node.attributes)


def parts_of(graph: ShapedGraph, name: str) -> list[Part]:
    """An image's parts, if it is a Resize's output or joins one to others along the channels."""
    concat = graph.producer(name, "Concat")
    names = concat.inputs if concat and concat.attribute("axis") in (1, -3) else [name]
    if not any(graph.producer(part, "Resize") for part in names):
        return []
    counts = [graph.shape(part).channels for part in names]
    channels = np.split(np.arange(sum(counts)), np.cumsum(counts)[:-1])
    return list(zip(names, channels, strict=True)) if all(counts) else []


def add_joined(graph: ShapedGraph, parts: list[Part]) -> Part:
    """Some of an image's parts as one."""
    names = [name for name, _ in parts]
    channels = np.concatenate([numbers for _, numbers in parts])
    if len(names) == 1:
        return names[0], channels
    shape = graph.shape(names[0]).with_channels(len(channels))
    return graph.add("Concat", *names, shape=shape, axis=1), channels


def declare_sizes(graph: ShapedGraph) -> None:
    """Give the computed `sizes` of every Resize a length that is known at load.

    onnxruntime refuses a Resize if it can infer the image's rank but not that length, and a
    rewrite may have made the rank known.
    """
    for node in graph.nodes("Resize"):
        rank = len(node.attribute("axes") or graph.shape(node.output).dims)
        if rank and node.input(3) and graph.constant(node.inputs[3]) is None:
            sizes = graph.add("Reshape", node.inputs[3], [rank])
            graph.replace(
                node.output, graph.add("Resize", *node.inputs[:3], sizes, **node.attributes)
            )
