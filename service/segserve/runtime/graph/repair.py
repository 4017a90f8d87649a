"""Mending what paddle2onnx 2 makes of exports from before Paddle had scalars."""

from pathlib import Path

import numpy as np
import onnx
from onnx import helper

from segserve.runtime.graph import edit, files
from segserve.runtime.graph.edit import Graph


def mend(path: Path) -> Graph:
    """Rewrite the file, if it needs it. Returns what it now holds."""
    model, rounds = files.read(path), 0
    while _lift_scalars(model):  # Each round lets shape inference reach further.
        rounds += 1
    if rounds:
        onnx.save(model, path)
    return model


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
