"""Mending the graphs that paddle2onnx writes."""

from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import NodeProto, TensorProto, helper

from segserve.runtime.graph import edit, files
from segserve.runtime.graph.edit import Graph

ADAPTIVE_STRIDE = 1_000_000
"""A pool whose strides are this plus a height and a width stands for an adaptive pool to that size.

paddle2onnx has only one kernel size to give an adaptive pool, whose windows vary with their place
and with the input. So it is handed such a stand-in, which it copies into the graph.
"""


def mend(path: Path) -> Graph:
    """Rewrite the file, if it needs it. Returns what it now holds."""
    model = files.read(path)
    changed = _expand_adaptive_pools(model)
    while _lift_scalars(model):  # Each round lets shape inference reach further.
        changed = True
    if changed:
        onnx.save(model, path)
    return model


def _expand_adaptive_pools(model: Graph) -> bool:
    nodes, expanded = model.graph.node, False
    for index in reversed(range(len(nodes))):
        pool = nodes[index]
        cells = [stride - ADAPTIVE_STRIDE for stride in edit.attribute(pool, "strides", [])]
        if pool.op_type in ("AveragePool", "MaxPool") and len(cells) == 2 and min(cells) > 0:
            end = len(nodes)
            _append_adaptive_pool(model, pool, *cells)
            steps = [NodeProto.FromString(node.SerializeToString()) for node in nodes[end:]]
            del nodes[end:], nodes[index]
            for step in reversed(steps):
                nodes.insert(index, step)
            expanded = True
    return expanded


def _append_adaptive_pool(model: Graph, pool: NodeProto, rows: int, columns: int) -> None:
    """Along a side of n pixels, cell i of k covers floor(i * n / k) up to ceil((i + 1) * n / k)."""

    def node(op: str, *inputs: Any, **attributes: Any) -> str:
        names = [
            item if isinstance(item, str) else edit.add_constant(model, np.array(item, np.int64))
            for item in inputs
        ]
        return edit.append(model, op, names, **attributes)

    values = pool.input[0]
    for count in (columns, rows):  # Each round pools the last axis, then swaps it with the other.
        length, cell = node("Gather", node("Shape", values), 3), np.arange(count)[:, None]
        start = node("Div", node("Mul", cell, length), count)
        stop = node("Div", node("Add", node("Mul", cell + 1, length), count - 1), count)
        if pool.op_type == "AveragePool":
            place = node("Range", 0, length, 1)
            inside = node("And", node("GreaterOrEqual", place, start), node("Less", place, stop))
            ones, widths = (
                node("Cast", name, to=TensorProto.FLOAT)
                for name in (inside, node("Sub", stop, start))
            )
            values = node("MatMul", values, node("Transpose", node("Div", ones, widths)))
        else:
            # A window that is narrower than the widest repeats its last pixel.
            offset = node("Range", 0, node("Add", node("Div", length, count), 2), 1)
            place = node("Min", node("Add", start, offset), node("Sub", stop, 1))
            windows = node("Gather", values, place, axis=3)
            if edit.opset_of(model) < 18:
                values = node("ReduceMax", windows, axes=[4], keepdims=0)
            else:
                values = node("ReduceMax", windows, [4], keepdims=0)
        values = node("Transpose", values, perm=[0, 1, 3, 2])
    model.graph.node[-1].output[0] = pool.output[0]


def _lift_scalars(model: Graph) -> bool:
    """Reshape the scalars that a Concat joins; old exports took them for lists of one."""
    known = onnx.shape_inference.infer_shapes(model).graph.value_info
    scalars = {
        v.name
        for v in known
        if v.type.tensor_type.HasField("shape") and not v.type.tensor_type.shape.dim
    }
    nodes, lifted = model.graph.node, False
    for index in reversed(range(len(nodes))):
        inputs = nodes[index].input
        for place, name in enumerate(inputs if nodes[index].op_type == "Concat" else ()):
            if name in scalars:
                one = edit.add_constant(model, np.array([1], np.int64))
                inputs[place] = edit.fresh_name(model, "list")
                nodes.insert(index, helper.make_node("Reshape", [name, one], [inputs[place]]))
                lifted = True
    return lifted
