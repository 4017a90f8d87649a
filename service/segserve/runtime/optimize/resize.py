"""What several rewrites need to know about a Resize."""

from segserve.runtime.optimize.graph import Graph, Node, Operand


def is_spatial(graph: Graph, node: Node) -> bool:
    """Whether a Resize averages the pixels of each channel of a float32 image, and only that."""
    if (
        node.attribute("coordinate_transformation_mode") == "tf_crop_and_resize"
        or node.attribute("keep_aspect_ratio_policy", "stretch") != "stretch"
        or node.attribute("axes", [2, 3]) != [2, 3]
    ):
        return False
    before, after = graph.shape(node.inputs[0]), graph.shape(node.output)
    return before.channels > 0 and before.dims[:2] == after.dims[:2]


def add_like(graph: Graph, node: Node, source: str, channels: int) -> str:
    """Add the same Resize on an image of the same size that has another number of channels."""
    inputs: list[Operand] = [source, *node.inputs[1:]]
    if node.input(3) and not node.attribute("axes"):
        inputs[3] = graph.with_length(node.inputs[3], 4, 1, channels)
    shape = graph.shape(node.output).with_channels(channels)
    return graph.add("Resize", *inputs, shape=shape, **node.attributes)
