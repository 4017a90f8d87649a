"""The semantic scores of MaskFormer and Mask2Former, appended to a graph that gives only queries."""

import numpy as np
from onnx import TensorProto

from segserve.errors import ModelError
from segserve.runtime.graph import edit
from segserve.runtime.graph.edit import Graph

_OUTPUTS = ("class_queries_logits", "masks_queries_logits")


def append_class_scores(model: Graph, size: int | None) -> None:
    """Make the one output, for each class, the sum over queries of its probability times the mask."""
    names = [value.name for value in model.graph.output]
    if len(names) < 2 or edit.opset_of(model) < 11:
        raise ModelError(
            f"the graph needs the outputs {' and '.join(_OUTPUTS)}, and opset 11 or more"
        )

    def node(op: str, *inputs: str | list[int], **attributes: object) -> str:
        given = [
            item if isinstance(item, str) else edit.add_constant(model, np.array(item, np.int64))
            for item in inputs
        ]
        return edit.append(model, op, given, **attributes)

    classes, masks = (
        node("Cast", name, to=TensorProto.FLOAT)
        for name in (_OUTPUTS if set(_OUTPUTS) <= set(names) else names[:2])
    )
    if size:
        unused = (
            "" if edit.opset_of(model) >= 13 else edit.add_constant(model, np.zeros(0, np.float32))
        )
        sizes = node("Concat", node("Slice", node("Shape", masks), [0], [2]), [size, size], axis=0)
        masks = node("Resize", masks, unused, unused, sizes, mode="linear")
    # The last class is "no object".
    weights = node("Slice", node("Softmax", classes, axis=2), [0], [-1], [2])
    flat = node("Reshape", node("Sigmoid", masks), [0, 0, -1])
    scores = node("MatMul", node("Transpose", weights, perm=[0, 2, 1]), flat)
    shape = node("Concat", [0, 0], node("Slice", node("Shape", masks), [2], [4]), axis=0)
    result = node("Reshape", scores, shape)
    del model.graph.output[:]
    model.graph.output.add(name=result)
