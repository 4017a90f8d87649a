"""The semantic scores of MaskFormer and Mask2Former, appended to a graph that gives only queries."""

import numpy as np
from onnx import TensorProto, helper

from segserve.errors import ModelError
from segserve.runtime.graph import edit
from segserve.runtime.graph.edit import Graph

_OUTPUTS = ("class_queries_logits", "masks_queries_logits")


def prepare(model: Graph) -> list[str]:
    """Mend the graph for onnxruntime, and return the outputs of its classes and its masks."""
    names = [value.name for value in model.graph.output]
    if len(names) < 2 or edit.opset_of(model) < 11:
        raise ModelError(
            f"the graph needs the outputs {' and '.join(_OUTPUTS)}, and opset 11 or more"
        )
    _narrow_grids(model)
    return list(_OUTPUTS) if set(_OUTPUTS) <= set(names) else names[:2]


def append_class_scores(model: Graph, size: int | None) -> None:
    """Make the one output, for each class, the sum over queries of its probability times the mask."""
    names = prepare(model)

    def node(op: str, *inputs: str | list[int], **attributes: object) -> str:
        given = [
            item if isinstance(item, str) else edit.add_constant(model, np.array(item, np.int64))
            for item in inputs
        ]
        return edit.append(model, op, given, **attributes)

    classes, masks = (node("Cast", name, to=TensorProto.FLOAT) for name in names)
    if size:
        unused = (
            "" if edit.opset_of(model) >= 13 else edit.add_constant(model, np.zeros(0, np.float32))
        )
        sizes = node("Concat", node("Slice", node("Shape", masks), [0], [2]), [size, size], axis=0)
        masks = node("Resize", masks, unused, unused, sizes, mode="linear")
    # The last class is "no object".
    weights = node("Slice", node("Softmax", classes, axis=2), [0], [-1], [2])
    # onnxruntime's Sigmoid is off by up to 1e-7, which picks the class where no query claims a pixel.
    one = edit.add_constant(model, np.array(1, np.float32))
    sigmoid = node("Reciprocal", node("Add", node("Exp", node("Neg", masks)), one))
    flat = node("Reshape", sigmoid, [0, 0, -1])
    scores = node("MatMul", node("Transpose", weights, perm=[0, 2, 1]), flat)
    shape = node("Concat", [0, 0], node("Slice", node("Shape", masks), [2], [4]), axis=0)
    result = node("Reshape", scores, shape)
    del model.graph.output[:]
    model.graph.output.add(name=result)


def _narrow_grids(model: Graph) -> None:
    """PyTorch's older exporter gives Mask2Former's GridSample a float64 grid, which no kernel takes."""
    nodes = model.graph.node
    if any(t.data_type == TensorProto.FLOAT16 for t in edit.tensors(model.graph)):
        return
    for index in reversed(range(len(nodes))):
        if nodes[index].op_type == "GridSample":
            grid, narrow = nodes[index].input[1], edit.fresh_name(model, "grid")
            nodes[index].input[1] = narrow
            nodes.insert(index, helper.make_node("Cast", [grid], [narrow], to=TensorProto.FLOAT))
