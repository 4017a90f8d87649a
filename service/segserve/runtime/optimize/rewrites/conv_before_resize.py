"""Runs a 1x1 convolution before the Resizes that enlarge its input, on fewer pixels.

A Resize mixes pixels and a 1x1 convolution mixes channels, so they commute. Over a Concat, the
convolution is the sum of one convolution for each input.
"""

from functools import partial, reduce

import numpy as np

from segserve.runtime.optimize import convolution, kernels, resize
from segserve.runtime.optimize.convolution import Convolution
from segserve.runtime.optimize.graph import Graph, Node


def apply(graph: Graph) -> int:
    moved = 0
    for node in graph.nodes("Conv"):
        source = graph.producer(node.inputs[0], "Resize", "Concat")
        if not (source and graph.only_reader(source.output)):
            continue
        conv = convolution.starting_at(graph, node)
        if not (conv and conv.is_plain(1)):
            continue
        if source.op == "Concat" and source.attribute("axis") not in (1, -3):
            continue
        parts = source.inputs if source.op == "Concat" else [source.output]
        resizes = {
            name: found
            for name in parts
            if (found := graph.producer(name, "Resize")) and _is_worth_moving(graph, conv, found)
        }
        if resizes and all(graph.shape(name).channels for name in parts):
            _move(graph, conv, parts, resizes)
            moved += len(resizes)
    return moved


def _is_worth_moving(graph: Graph, conv: Convolution, node: Node) -> bool:
    if not (graph.only_reader(node.output) and resize.is_spatial(graph, node)):
        return False
    small, large = graph.shape(node.inputs[0]), graph.shape(node.output)
    inputs, outputs = small.channels, conv.out_channels
    # Under a Concat, an Add of the outputs takes the place of a copy of the inputs.
    per_element = kernels.RESIZE + (kernels.COPY if node.output != conv.input else 0)
    before = large.pixels * inputs * (outputs + per_element)
    after = outputs * (small.pixels * inputs + large.pixels * per_element) + kernels.NODE
    return after < 0.8 * before


def _move(graph: Graph, conv: Convolution, parts: list[str], resizes: dict[str, Node]) -> None:
    shape = graph.shape(conv.output)
    ends = np.cumsum([graph.shape(name).channels for name in parts])
    weights = list(zip(parts, np.split(conv.weight, ends[:-1], axis=1), strict=True))
    # A Resize keeps a constant as it is, so any one term can carry the bias.
    terms, bias = {}, conv.bias
    for name, weight in weights:
        if node := resizes.get(name):
            small = graph.shape(node.inputs[0]).with_channels(conv.out_channels)
            mixed = graph.add("Conv", node.inputs[0], weight, bias, shape=small)
            terms[name] = resize.add_like(graph, node, mixed, conv.out_channels)
            bias = np.zeros_like(bias)
    summands = list(terms.values())
    if rest := [(name, weight) for name, weight in weights if name not in resizes]:
        source, weight = rest[0][0], np.concatenate([weight for _, weight in rest], axis=1)
        if len(rest) > 1:
            joined = shape.with_channels(weight.shape[1])
            source = graph.add("Concat", *(name for name, _ in rest), shape=joined, axis=1)
        summands.append(graph.add("Conv", source, weight, bias, shape=shape))
    graph.replace(conv.output, reduce(partial(graph.add, "Add", shape=shape), summands))
    graph.redirect_shape(conv.input, conv.output, axis=1)
    for name, term in terms.items():
        graph.redirect_shape(name, term if len(summands) > 1 else conv.output, axis=1)
