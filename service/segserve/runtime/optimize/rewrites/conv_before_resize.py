"""Runs a 1x1 convolution before the Resizes that enlarge its input, on fewer pixels.

A Resize mixes pixels and a 1x1 convolution mixes channels, so they commute. Over a Concat, the
convolution is the sum of one convolution for each input.
"""

from functools import partial, reduce

import numpy as np

from segserve.runtime.graph.editor import Node
from segserve.runtime.optimize import convolution, kernels, resize
from segserve.runtime.optimize.convolution import Convolution
from segserve.runtime.optimize.graph import ShapedGraph


def apply(graph: ShapedGraph) -> int:
    moved = 0
    for node in graph.nodes("Conv"):
        parts = resize.parts_of(graph, node.inputs[0])
        conv = convolution.starting_at(graph, node) if parts else None
        if not (conv and conv.is_pointwise):
            continue
        resizes = {}
        for name, _ in parts:
            found = graph.producer(name, "Resize")
            if found and _is_worth_moving(graph, conv, found):
                resizes[name] = found
        if resizes:
            _move(graph, conv, parts, resizes)
            moved += len(resizes)
    return moved


def _is_worth_moving(graph: ShapedGraph, conv: Convolution, node: Node) -> bool:
    if not resize.is_spatial(graph, node):
        return False
    small, large = graph.shape(node.inputs[0]), graph.shape(node.output)
    inputs, outputs = small.channels, conv.out_channels
    # Under a Concat, an Add of the outputs takes the place of a copy of the inputs.
    per_element = kernels.RESIZE + (kernels.COPY if node.output != conv.input else 0)
    stays = not (graph.only_reader(node.output) and graph.only_reader(conv.input))
    before = large.pixels * inputs * (outputs + (0 if stays else per_element))
    after = outputs * (small.pixels * inputs + large.pixels * per_element) + kernels.NODE
    return after < 0.8 * before


def _move(
    graph: ShapedGraph, conv: Convolution, parts: list[resize.Part], resizes: dict[str, Node]
) -> None:
    shape = graph.shape(conv.output)
    # A Resize keeps a constant as it is, so any one term can carry the bias.
    terms = []
    bias = conv.bias
    for name, channels in parts:
        node = resizes.get(name)
        if node:
            small = graph.shape(node.inputs[0]).with_channels(conv.out_channels)
            mixed = graph.add("Conv", node.inputs[0], conv.weight[:, channels], bias, shape=small)
            terms.append(resize.add_like(graph, node, mixed, conv.out_channels))
            bias = np.zeros_like(bias)
    enlarged = dict(zip((name for name, _ in parts if name in resizes), terms, strict=True))
    rest = [(name, channels) for name, channels in parts if name not in resizes]
    if rest:
        source, channels = resize.add_joined(graph, rest)
        terms.append(graph.add("Conv", source, conv.weight[:, channels], shape=shape))
    graph.replace(conv.output, reduce(partial(graph.add, "Add", shape=shape), terms))
    graph.redirect_shape(conv.input, conv.output, axis=1)
    for name, term in enlarged.items():
        graph.redirect_shape(name, term if len(terms) > 1 else conv.output, axis=1)
