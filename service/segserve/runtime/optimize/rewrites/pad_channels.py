"""Pads channels to whole blocks, so that the nodes between two convolutions run blocked.

A stretch is a set of tensors that must be padded together. It starts at dense convolutions, whose
added filters are zero, and ends at dense convolutions, which give the added channels no weight.
A stretch that any other kind of node reads or writes is left alone.
"""

from dataclasses import dataclass

import numpy as np

from segserve.imaging.arrays import Array
from segserve.runtime.graph.editor import Node, Operand
from segserve.runtime.optimize import convolution, kernels, resize
from segserve.runtime.optimize.convolution import Convolution
from segserve.runtime.optimize.graph import ShapedGraph

_POOLS = ("AveragePool", "GlobalAveragePool", "GlobalMaxPool", "MaxPool")
# These keep the added channels finite, which a weight of zero needs in order to cancel them.
_ACTIVATIONS = ("Clip", "HardSigmoid", "HardSwish", "LeakyRelu", "Relu", "Sigmoid", "Tanh")
_UNARY = (*_POOLS, *_ACTIVATIONS, "BatchNormalization", "Resize")
_BINARY = ("Add", "Div", "Mul", "PRelu", "Sub")
# These are the costs of a multiply-add in the NCHW kernels, and in the blocked depthwise one.
_PLAIN_DENSE = 1.5
_PLAIN_DEPTHWISE = 15
_BLOCKED_DEPTHWISE = 2.5

ChannelMask = Array
"""For each channel of a padded tensor, whether it is one of the original's."""


@dataclass
class Stretch:
    """The tensors to pad, each with what writes it, and the dense convolutions that read them."""

    writers: dict[str, Convolution | Node]
    readers: list[Convolution]
    closed: bool = True
    """Whether every node that touches these tensors can take added channels."""


def apply(graph: ShapedGraph) -> int:
    padded = 0
    order = graph.order()
    seen: set[str] = set()
    for name in [node.output for node in graph.nodes("Conv")]:
        conv = convolution.starting_at(graph, graph.producer(name))
        if not conv or conv.output in seen or not conv.out_channels % kernels.block_size():
            continue
        stretch = _find_stretch(graph, conv.output)
        seen.update(stretch.writers)
        # A tensor that `order` lacks belongs to a stretch that has already been padded.
        if stretch.closed and all(name in order for name in stretch.writers):
            stretch.writers = dict(sorted(stretch.writers.items(), key=lambda item: order[item[0]]))
            masks = _masks(graph, stretch)
            if masks and _cost(graph, stretch, masks) < 0.9 * _cost(graph, stretch, {}):
                _pad(graph, stretch, masks)
                padded += 1
    return padded


def _find_stretch(graph: ShapedGraph, start: str) -> Stretch:
    stretch = Stretch({}, [])
    todo = [start]
    while todo:
        name = todo.pop()
        if name in stretch.writers:
            continue
        writer = convolution.ending_at(graph, name) or graph.producer(name)
        sources = _sources(graph, writer) if writer else None
        if not writer or sources is None or graph.is_output(name):
            stretch.closed = False
            continue
        stretch.writers[name] = writer
        todo += sources
        for node in graph.readers(name):
            conv = convolution.starting_at(graph, node)
            if conv and conv.groups == 1:
                stretch.readers.append(conv)
            else:
                todo.append((conv or node).output)
    return stretch


def _sources(graph: ShapedGraph, writer: Convolution | Node) -> list[str] | None:
    """The inputs that must be padded along with the output, or None if it cannot be padded."""
    if isinstance(writer, Convolution):
        if writer.groups == 1:
            return []
        return [writer.input] if writer.is_depthwise else None
    if writer.op not in (*_UNARY, *_BINARY, "Concat") or len(writer.outputs) > 1:
        return None
    channels = graph.shape(writer.output).channels
    if not channels:
        return None
    if writer.op == "Concat":
        counts = [graph.shape(name).channels for name in writer.inputs]
        if writer.attribute("axis") not in (1, -3) or not all(counts):
            return None
        return [n for n in writer.inputs if graph.shape(n).channels % kernels.block_size()]
    if writer.op == "Resize":
        return writer.inputs[:1] if resize.is_spatial(graph, writer) else None
    constants = [graph.constant(name) for name in writer.inputs]
    if writer.op in _UNARY:
        known = all(
            c is not None for n, c in zip(writer.inputs[1:], constants[1:], strict=True) if n
        )
        return writer.inputs[:1] if known else None
    if writer.op == "Div" and constants[1] is None:
        return None
    if any(c is not None and convolution.per_channel(c, channels) is None for c in constants):
        return None
    return [name for name, value in zip(writer.inputs, constants, strict=True) if value is None]


def _masks(graph: ShapedGraph, stretch: Stretch) -> dict[str, ChannelMask] | None:
    """Where each tensor's channels go, or None where a node's inputs disagree about that."""
    masks: dict[str, ChannelMask] = {}
    for name, writer in stretch.writers.items():
        if isinstance(writer, Convolution) and writer.groups == 1:
            masks[name] = np.arange(kernels.whole_blocks(writer.out_channels)) < writer.out_channels
        elif isinstance(writer, Node) and writer.op == "Concat":
            masks[name] = np.concatenate([_mask(graph, masks, part) for part in writer.inputs])
        else:
            first, *others = (masks[source] for source in _sources(graph, writer) or ())
            if not all(np.array_equal(first, other) for other in others):
                return None
            masks[name] = first
    return masks


def _mask(graph: ShapedGraph, masks: dict[str, ChannelMask], name: str) -> ChannelMask:
    return masks[name] if name in masks else np.ones(graph.shape(name).channels, bool)


def _cost(graph: ShapedGraph, stretch: Stretch, masks: dict[str, ChannelMask]) -> float:
    """The work in a stretch, by the rules with which onnxruntime chooses its kernels."""
    block = kernels.block_size()
    total = 0.0

    def channels(name: str) -> int:
        return len(_mask(graph, masks, name))

    def conversion(*names: str) -> int:
        return kernels.COPY * sum(channels(name) * graph.shape(name).pixels for name in names)

    for conv in stretch.readers:
        inputs, outputs = channels(conv.input), kernels.whole_blocks(conv.out_channels)
        work = conv.taps * graph.shape(conv.output).pixels
        if inputs < block:
            total += work * inputs * outputs + conversion(conv.input)
        elif inputs % 4:
            total += work * inputs * conv.out_channels * _PLAIN_DENSE
            total += conversion(conv.input, conv.output)
        else:
            total += work * kernels.whole_blocks(inputs) * outputs
    for name, writer in stretch.writers.items():
        if isinstance(writer, Convolution):
            work = writer.taps * graph.shape(name).pixels
            if writer.is_depthwise and channels(name) % 4:
                total += work * channels(name) * _PLAIN_DEPTHWISE + conversion(writer.input, name)
            elif writer.is_depthwise:
                total += work * kernels.whole_blocks(channels(name)) * _BLOCKED_DEPTHWISE
        elif writer.op in (*_POOLS, "Concat") and any(channels(n) % block for n in writer.inputs):
            total += conversion(*writer.inputs, name)
    return total


def _spread(values: Array, mask: ChannelMask, axis: int = 0, fill: int = 0) -> Array:
    """The values at the places that the mask marks along an axis, with `fill` between them."""
    shape = [*values.shape[:axis], len(mask), *values.shape[axis + 1 :]]
    padded = np.full(shape, fill, np.float32)
    padded[(slice(None),) * axis + (mask,)] = values
    return padded


def _pad(graph: ShapedGraph, stretch: Stretch, masks: dict[str, ChannelMask]) -> None:
    padded: dict[str, str] = {}
    for name, writer in stretch.writers.items():
        if isinstance(writer, Convolution):
            padded[name] = _add_convolution(graph, writer, masks, padded)
        else:
            padded[name] = _add_node(graph, writer, masks[name], padded)
    exits = {
        conv.output: _add_convolution(graph, conv, masks, padded)
        for conv in stretch.readers
        if conv.output not in masks
    }
    for name, value in exits.items():
        graph.replace(name, value)
    for name, value in padded.items():
        graph.redirect_shape(name, value, axis=1)


def _add_convolution(
    graph: ShapedGraph, conv: Convolution, masks: dict[str, ChannelMask], padded: dict[str, str]
) -> str:
    weight, bias = conv.weight, conv.bias
    if conv.output in masks:
        weight, bias = (_spread(values, masks[conv.output]) for values in (weight, bias))
    if conv.input in masks and not conv.is_depthwise:
        weight = _spread(weight, masks[conv.input], axis=1)
    groups = len(weight) if conv.is_depthwise else 1
    return conv.add_like(graph, padded.get(conv.input, conv.input), weight, bias, group=groups)


def _add_node(graph: ShapedGraph, node: Node, mask: ChannelMask, padded: dict[str, str]) -> str:
    if node.op == "Resize":
        return resize.add_like(graph, node, padded[node.inputs[0]], len(mask))
    inputs: list[Operand] = []
    for name in node.inputs:
        value = graph.constant(name)
        if value is None or (value.size == 1 and node.op != "BatchNormalization"):
            inputs.append(padded.get(name, name))
        elif node.op == "BatchNormalization":
            inputs.append(_spread(value, mask, fill=1))
        else:
            fill = 1 if node.op == "Div" else 0
            inputs.append(_spread(value.reshape(-1, 1, 1), mask, fill=fill))
    shape = graph.shape(node.output).with_channels(len(mask))
    return graph.add(node.op, *inputs, shape=shape, **node.attributes)
