"""Mending the graphs that paddle2onnx writes."""

from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto

from segserve.runtime.graph import files
from segserve.runtime.graph.editor import Editor, Node
from segserve.runtime.graph.lookup import Graph

ADAPTIVE_STRIDE = 1_000_000
"""A pool whose strides are this plus a height and a width stands for an adaptive pool to that size.

paddle2onnx has only one kernel size to give an adaptive pool, whose windows vary with their place
and with the input. So it is handed such a stand-in, which it copies into the graph.
"""


def mend(path: Path) -> Graph:
    """Rewrite the file, if it needs it. Returns what it now holds."""
    model = files.read(path)
    mended = _with_adaptive_pools(model) or model
    while True:  # Each round lets shape inference reach further.
        lifted = _with_scalars_lifted(mended)
        if not lifted:
            break
        mended = lifted
    if mended is not model:
        onnx.save(mended, path)
    return mended


def _with_adaptive_pools(model: Graph) -> Graph | None:
    editor = Editor(model)
    found = False
    for pool in editor.nodes("AveragePool", "MaxPool"):
        cells = [stride - ADAPTIVE_STRIDE for stride in pool.attribute("strides", [])]
        if len(cells) == 2 and min(cells) > 0:
            editor.replace(pool.output, _add_adaptive_pool(editor, pool, *cells))
            found = True
    return editor.to_model() if found else None


def _add_adaptive_pool(editor: Editor, pool: Node, rows: int, columns: int) -> str:
    """Along a side of n pixels, cell i of k covers floor(i * n / k) up to ceil((i + 1) * n / k)."""
    add = editor.add
    values = pool.inputs[0]
    for count in (columns, rows):  # Each round pools the last axis, then swaps it with the other.
        length = add("Gather", add("Shape", values), 3)
        cell = np.arange(count)[:, None]
        start = add("Div", add("Mul", cell, length), count)
        stop = add("Div", add("Add", add("Mul", cell + 1, length), count - 1), count)
        if pool.op == "AveragePool":
            place = add("Range", 0, length, 1)
            inside = add("And", add("GreaterOrEqual", place, start), add("Less", place, stop))
            ones = add("Cast", inside, to=TensorProto.FLOAT)
            widths = add("Cast", add("Sub", stop, start), to=TensorProto.FLOAT)
            values = add("MatMul", values, add("Transpose", add("Div", ones, widths)))
        else:
            # A window that is narrower than the widest repeats its last pixel.
            offset = add("Range", 0, add("Add", add("Div", length, count), 2), 1)
            place = add("Min", add("Add", start, offset), add("Sub", stop, 1))
            windows = add("Gather", values, place, axis=3)
            values = editor.add_reduction("ReduceMax", windows, 4, keepdims=0)
        values = add("Transpose", values, perm=[0, 1, 3, 2])
    return values


def _with_scalars_lifted(model: Graph) -> Graph | None:
    """Reshape the scalars that a Concat joins; old exports took them for lists of one."""
    inferred = onnx.shape_inference.infer_shapes(model).graph.value_info
    types = {value.name: value.type.tensor_type for value in inferred}
    scalars = {
        name for name, kind in types.items() if kind.HasField("shape") and not kind.shape.dim
    }
    scalars |= {tensor.name for tensor in model.graph.initializer if not tensor.dims}
    editor = Editor(model)
    found = False
    for node in editor.nodes("Concat"):
        for index, name in enumerate(node.inputs):
            if name in scalars:
                editor.set_input(node, index, editor.add("Reshape", name, [1]))
                found = True
    return editor.to_model() if found else None
