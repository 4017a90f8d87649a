"""The memory that onnxruntime takes to open a graph and to run it, from its shapes and types."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
from onnx import TensorProto

from segserve.imaging.arrays import Array
from segserve.runtime.graph import flash, lookup, shapes
from segserve.runtime.graph.lookup import Graph
from segserve.runtime.graph.shapes import Step, Tensor
from segserve.system.limits import MB

RUN_OVERHEAD = 1.6
"""The arena rounds up and fragments, and kernels have scratch buffers of their own."""
BLOCK = 16
"""onnxruntime's convolutions round their channels up to a multiple of at most this."""
# A session keeps this much beside its weights, and this much for each node.
_SESSION_BYTES = MB
_NODE_BYTES = 6 << 10
# A load holds this many copies of a graph, and this much of indexes for each node.
_GRAPH_COPIES = 8
_LOAD_NODE_BYTES = 18 << 10
# onnxruntime writes the weights of these anew, in its kernels' layout, while it holds the old ones.
_REORDERING = ("Conv", "FusedConv", "ConvInteger", "QLinearConv", "DequantizeLinear")
# These pack their weights. Where several share one, the unpacked one stays too.
_PACKING = ("MatMul", "Gemm", "ConvTranspose", "MatMulInteger", "QLinearMatMul")
# A tensor that is written anew is also a buffer, a string and a message on its way.
_REWRITING_COPIES = 3
_TENSORS_HELD = 4  # An operator holds its inputs and its output, and the graph a shortcut.


@dataclass(frozen=True)
class SessionBytes:
    """The memory of one session, apart from its runs."""

    kept: int
    peak: int
    """The most while it opens, which includes what it keeps."""


@dataclass(frozen=True)
class RunBytes:
    """The memory of one run."""

    peak: int
    is_complete: bool
    """False where the shape of some tensor depends on values, or on an operator that onnx lacks."""


def graph_copies(model: Graph) -> int:
    """The bytes of a load's edited copies of a graph, which share its large weights."""
    return _GRAPH_COPIES * int(model.ByteSize()) + _LOAD_NODE_BYTES * len(model.graph.node)


def editing(model: Graph) -> int:
    """The working space of a rewrite: the copies of one weight, or a few of many small ones."""
    stored = [lookup.stored_bytes(tensor) for tensor in lookup.every_tensor(model)]
    return max(_REWRITING_COPIES * max(stored, default=0), sum(stored))


def session_as_written(model: Graph) -> SessionBytes:
    """The memory of a session with no optimisations, which copies each weight through a buffer."""
    stored = [lookup.stored_bytes(tensor) for tensor in lookup.every_tensor(model)]
    stored += [4 * math.prod(sparse.dims) for sparse in model.graph.sparse_initializer]
    kept = sum(stored) + _bookkeeping(model)
    return SessionBytes(kept, kept + max(stored, default=0))


def session_as_served(model: Graph) -> SessionBytes:
    """The memory of a session that computes its constants, widens float16 and lays weights out."""
    steps = list(_with_bodies(shapes.infer(model, shapes.fixed_inputs(model))))
    stored = session_as_written(model)
    # Every constant that it computes stays until the last is done.
    made = (t for step in steps if step.node.op_type != "Identity" for t in step.outputs)
    rewritten = {tensor: _nbytes(tensor) for tensor in made if tensor and tensor.is_constant}
    folding = sum(rewritten.values())
    kept: dict[Tensor, int] = {}
    reordered = 0
    for step in steps:
        if step.bodies or all(tensor and tensor.is_constant for tensor in step.outputs):
            continue
        op = step.node.op_type
        for tensor in (t for t in step.inputs if t and t.is_constant):
            size = _filter_bytes(tensor) if op == "Conv" else _nbytes(tensor)
            kept[tensor] = 2 * size if op in _PACKING and tensor in kept else size
            if tensor.kind == TensorProto.FLOAT16 and tensor not in rewritten:
                folding += size
                rewritten[tensor] = size
            if op in _REORDERING:
                reordered += _nbytes(tensor)
                rewritten[tensor] = size
    # No step shows the weights inside functions.
    inner = sum(map(lookup.stored_bytes, lookup.function_tensors(model)))
    total = sum(kept.values()) + inner + _bookkeeping(model)
    passing = max(
        _REWRITING_COPIES * max(rewritten.values(), default=0),
        stored.peak - stored.kept,
        _REWRITING_COPIES * inner,
    )
    return SessionBytes(total, max(stored.kept + folding, total + reordered) + passing)


def run(model: Graph, feed: Mapping[str, Array], as_served: bool = False) -> RunBytes:
    """The memory of a run. As written, it also computes constants and widens float16 weights."""
    steps = shapes.infer(model, {name: Tensor.like(array) for name, array in feed.items()})
    peak = _peak(steps, as_served)
    if as_served:
        peak = max(peak, _peak([steps[index] for index in served_order(steps)], as_served))
    inner = list(_with_bodies(steps))
    is_complete = all(step.outputs and step.outputs[0] for step in inner)
    if not is_complete:
        made = [tensor_bytes(t) for step in inner for t in step.outputs if t and not t.is_constant]
        peak = max(peak, int(_TENSORS_HELD * max(made, default=0) / RUN_OVERHEAD))
    beside = sum(array.nbytes for array in feed.values())
    if not as_served:
        constants = {t for step in inner for t in step.inputs if t and t.is_constant}
        beside += sum(_nbytes(t) for t in constants if t.kind == TensorProto.FLOAT16)
    return RunBytes(int(RUN_OVERHEAD * peak) + beside, is_complete)


def tensor_bytes(tensor: Tensor) -> int:
    """A tensor's bytes in a run. The CPU computes float16 as float32, and sums 8 bits in 32."""
    return tensor.size * max(4, lookup.item_bytes(tensor.kind))


def scratch_bytes(step: Step, as_served: bool = True) -> list[int]:
    """The buffers that a node needs only while it runs, where those can outweigh its tensors."""
    if step.bodies:
        return [max(_peak(body, as_served) for body in step.bodies)]
    op = step.node.op_type
    first, second = [*step.inputs, None, None][:2]
    output = step.outputs[0] if step.outputs else None
    if not (first and second and output and len(first.shape) >= 3):
        return []
    if op == "ConvTranspose":  # It holds each input pixel's product with every filter.
        return [4 * math.prod(first.shape[2:]) * math.prod(second.shape[1:])]
    if op == "ConvInteger":  # It holds the patch under each output pixel.
        return [math.prod(output.shape[2:]) * math.prod(second.shape[1:])]
    if op in ("Attention", "MultiHeadAttention") and len(second.shape) >= 3:
        # It copies the queries, the keys and the values, to lay them out head by head.
        copies = [tensor_bytes(tensor) for tensor in step.inputs[:3] if tensor]
        if flash.is_used_by(step.node):
            return copies
        # It also holds its output in that layout, and each head's score for every query and key.
        stated = lookup.attribute(step.node, "q_num_heads", 0)
        stated = stated or lookup.attribute(step.node, "num_heads", 1)
        heads = 1 if len(first.shape) == 4 else int(stated)
        scores = 4 * heads * math.prod(first.shape[:-1]) * second.shape[-2]
        return [*copies, tensor_bytes(output), scores]
    return []


def made_first(steps: list[Step]) -> set[Step]:
    """The steps that run first. A graph with only its weights in int8 widens them all at once."""
    if any(step.node.op_type == "QuantizeLinear" for step in steps):
        return set()
    return {
        step
        for step in steps
        if step.node.op_type == "DequantizeLinear" and step.inputs[0] and step.inputs[0].is_constant
    }


def served_order(steps: list[Step]) -> list[int]:
    """The steps' places in onnxruntime's own order: depth first, the last written input first.

    A decoder then makes all its levels before it adds any. The nodes that onnxruntime replaces
    move, so a run may also come close to the written order.
    """
    producers = {name: index for index, step in enumerate(steps) for name in step.node.output}
    sources = [
        sorted({producers[name] for name in lookup.reads(step.node) if name in producers})
        for step in steps
    ]
    read = {index for each in sources for index in each}
    stack = [(index, False) for index in range(len(steps)) if index not in read]
    seen = set()
    order = []
    while stack:
        index, is_ready = stack.pop()
        if is_ready:
            order.append(index)
        elif index not in seen:
            seen.add(index)
            stack += [(index, True), *((source, False) for source in sources[index])]
    return order


def _peak(steps: list[Step], as_served: bool) -> int:
    """The largest set of tensors that is alive at once. One that nothing reads is an output."""
    last_read: dict[Tensor | None, int] = {}
    for index, step in enumerate(steps):
        for tensor in step.inputs:
            if as_served or step.node.op_type not in ("Shape", "Size"):
                last_read[tensor] = index
            else:  # In the written order, onnxruntime still runs these as early as it can.
                last_read.setdefault(tensor, 0)
    early = made_first(steps) if as_served else set()
    alive = np.zeros(len(steps) + 1)
    for index, step in enumerate(steps):
        alive[index] += sum(scratch_bytes(step, as_served))
        for tensor in filter(None, step.outputs):
            if not (as_served and tensor.is_constant):
                start = 0 if step in early else index
                end = max(index, last_read.get(tensor, len(steps)))
                alive[start : end + 1] += float(tensor_bytes(tensor))
    return int(alive.max())


def _with_bodies(steps: list[Step]) -> Iterator[Step]:
    for step in steps:
        yield step
        for body in step.bodies:
            yield from _with_bodies(body)


def _nbytes(constant: Tensor) -> int:
    is_half = constant.kind == TensorProto.FLOAT16
    return constant.size * (4 if is_half else lookup.item_bytes(constant.kind))


def _filter_bytes(filters: Tensor) -> int:
    count = filters.shape[0] if filters.shape else 0
    return _nbytes(filters) // max(1, count) * math.ceil(count / BLOCK) * BLOCK


def _bookkeeping(model: Graph) -> int:
    return _SESSION_BYTES + _NODE_BYTES * len(model.graph.node)
