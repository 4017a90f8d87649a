"""Turns a transformer's linear layers into 1x1 convolutions where they border on an image.

Tokens are [N, H*W, C], and exporters make an image of them with a Transpose and a Reshape. As a
convolution, a decoder's projection can merge with the layers after it, and a feed-forward block
stays in the blocked layout, so that only its narrow input and output are transposed.
"""

from dataclasses import dataclass

import numpy as np

from segserve.imaging.arrays import Array
from segserve.runtime.graph.editor import Node
from segserve.runtime.optimize import convolution
from segserve.runtime.optimize.graph import ShapedGraph

_ELEMENTWISE = ("Add", "Div", "Erf", "Gelu", "Mul", "Pow", "Relu", "Sigmoid", "Tanh")
_LONGEST_ACTIVATION = 10  # GELU spelt with Tanh has eight nodes.


@dataclass(frozen=True)
class Linear:
    """A MatMul by a constant, with its bias if it has one. `weight` is laid out for a Conv."""

    input: str
    product: str
    output: str
    weight: Array
    bias: Array


def convert_projections(graph: ShapedGraph) -> int:
    """Convert the linear layers whose image a decoder resizes and joins for a 1x1 convolution."""
    changed = 0
    for node in graph.nodes("Reshape"):
        if _reaches_pointwise(graph, node.output) and _convert_before_image(graph, node):
            changed += 1
    return changed


def convert_around_convolutions(graph: ShapedGraph) -> int:
    """Convert the linear layers on either side of a convolution, and respell its transposes."""
    changed = 0
    for node in graph.nodes("Reshape"):
        conv = convolution.starting_at(graph, graph.only_reader(node.output))
        if conv and _convert_before_image(graph, node):
            changed += 1
    for node in graph.nodes("MatMul"):
        if _convert_after_image(graph, node):
            changed += 1
    for node in graph.nodes("Transpose"):
        image = _image_behind(graph, node.output)
        if image:
            graph.replace(node.output, _add_tokens(graph, image, graph.shape(image).channels))
            changed += 1
    return changed


def _reaches_pointwise(graph: ShapedGraph, name: str) -> bool:
    reader = graph.only_reader(name)
    while reader and reader.op in ("Resize", "Concat"):
        reader = graph.only_reader(reader.output)
    conv = convolution.starting_at(graph, reader)
    return bool(conv and conv.is_pointwise)


def _linear(graph: ShapedGraph, node: Node | None) -> Linear | None:
    weight = graph.constant(node.inputs[1]) if node and node.op == "MatMul" else None
    if not node or weight is None or weight.ndim != 2 or weight.dtype != np.float32:
        return None
    output = node.output
    bias = np.zeros(weight.shape[1])
    add = graph.only_reader(output)
    if add and add.op == "Add":
        other = add.inputs[1] if add.inputs[0] == output else add.inputs[0]
        value = graph.constant(other)
        if value is not None and value.shape == bias.shape:
            output = add.output
            bias = value
    return Linear(node.inputs[0], node.output, output, weight.T[:, :, None, None], bias)


def _token_transpose(graph: ShapedGraph, name: str) -> Node | None:
    node = graph.producer(name, "Transpose")
    return node if node and node.attribute("perm") == [0, 2, 1] else None


def _is_flattening(graph: ShapedGraph, image: str, flat: str) -> bool:
    """Whether `flat` is [N, C, H*W] for an image that is [N, C, H, W]."""
    shape = graph.shape(image)
    dims = graph.shape(flat).dims
    return shape.channels > 0 and len(dims) == 3 and dims[:2] == shape.dims[:2] and bool(dims[0])


def _convert_before_image(graph: ShapedGraph, reshape: Node) -> bool:
    transpose = _token_transpose(graph, reshape.inputs[0])
    if not (transpose and graph.only_reader(transpose.output)):
        return False
    tokens = transpose.inputs[0]
    add = graph.producer(tokens, "Add")
    candidates = (
        _linear(graph, graph.producer(name)) for name in (add.inputs if add else [tokens])
    )
    linear = next((found for found in candidates if found and found.output == tokens), None)
    if not (linear and graph.only_reader(tokens)) or graph.shape_is_read(transpose.output):
        return False
    shape = graph.shape(reshape.output)
    # A side of 1 may come from a 0 in the target, which would copy another axis once it moves.
    if not _is_flattening(graph, reshape.output, transpose.output) or 1 in shape.dims[2:]:
        return False
    channels = linear.weight.shape[1]
    target = graph.with_length(graph.add("Gather", reshape.inputs[1], [0, 2, 3, 1]), 4, 3, channels)
    pixels = graph.add("Reshape", linear.input, target)
    image = graph.add("Transpose", pixels, shape=shape.with_channels(channels), perm=[0, 3, 1, 2])
    graph.replace(reshape.output, graph.add("Conv", image, linear.weight, linear.bias))
    for name in (linear.output, linear.product):
        graph.redirect_shape(name, linear.input, axis=2)
    return True


def _image_behind(graph: ShapedGraph, tokens: str) -> str | None:
    """The convolution's output of which these tokens are the pixels."""
    transpose = _token_transpose(graph, tokens)
    reshape = graph.producer(transpose.inputs[0], "Reshape") if transpose else None
    if not (reshape and graph.only_reader(reshape.output)):
        return None
    image = reshape.inputs[0]
    found = convolution.ending_at(graph, image) and _is_flattening(graph, image, reshape.output)
    return image if found else None


def _add_tokens(graph: ShapedGraph, image: str, channels: int) -> str:
    # onnxruntime fuses this Transpose into its conversion from the blocked layout.
    pixels = graph.add("Transpose", image, perm=[0, 2, 3, 1])
    return graph.add("Reshape", pixels, [0, -1, channels])


def _activation(graph: ShapedGraph, name: str) -> tuple[str, list[Node]] | None:
    """The one tensor from which `name` is computed element by element, and the nodes that do it."""
    nodes: list[Node] = []
    sources = set()

    def visit(name: str, depth: int) -> None:
        node = graph.producer(name, *_ELEMENTWISE) if depth < _LONGEST_ACTIVATION else None
        if node and node not in nodes:
            for operand in node.inputs:
                visit(operand, depth + 1)
            nodes.append(node)
        elif not node:
            value = graph.constant(name)
            if value is None or value.size > 1:
                sources.add(name)

    visit(name, 0)
    return (sources.pop(), nodes) if len(sources) == 1 else None


def _convert_after_image(graph: ShapedGraph, matmul: Node) -> bool:
    linear = _linear(graph, matmul)
    activation = _activation(graph, matmul.inputs[0])
    if not (linear and activation):
        return False
    tokens, nodes = activation
    for name in (tokens, *(node.output for node in nodes)):
        if graph.shape_is_read(name) or not set(graph.readers(name)) <= {matmul, *nodes}:
            return False
    image = _image_behind(graph, tokens)
    if not image:
        return False
    moved = {tokens: image}
    for node in nodes:
        inputs = [moved.get(name, name) for name in node.inputs]
        moved[node.output] = graph.add(node.op, *inputs, **node.attributes)
    mixed = graph.add("Conv", moved[linear.input], linear.weight, linear.bias)
    graph.replace(linear.output, _add_tokens(graph, mixed, len(linear.weight)))
    return True
