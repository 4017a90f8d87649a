"""The graphs of MaskFormer and Mask2Former, which give a class and a mask for each query."""

import numpy as np
from onnx import TensorProto

from segserve.errors import ModelError
from segserve.runtime.graph import lookup
from segserve.runtime.graph.editor import Editor
from segserve.runtime.graph.lookup import Graph

_OUTPUTS = ("class_queries_logits", "masks_queries_logits")


def queries(model: Graph) -> Graph:
    """The graph that gives the queries' classes and then their masks, mended for onnxruntime."""
    editor = Editor(model)
    if len(editor.outputs) < 2 or editor.opset < 11:
        raise ModelError(
            f"the graph needs the outputs {' and '.join(_OUTPUTS)}, and opset 11 or more"
        )
    # PyTorch's older exporter gives GridSample a float64 grid, which no kernel takes.
    if not any(t.data_type == TensorProto.FLOAT16 for t in lookup.tensors(model.graph)):
        for node in editor.nodes("GridSample"):
            editor.set_input(node, 1, editor.add("Cast", node.inputs[1], to=TensorProto.FLOAT))
    return editor.to_model(_OUTPUTS if set(_OUTPUTS) <= set(editor.outputs) else editor.outputs[:2])


def class_scores(model: Graph, size: int | None) -> Graph:
    """Its one output is, for each class, the sum over queries of its probability times the mask."""
    editor = Editor(queries(model))
    add = editor.add
    classes, masks = (add("Cast", name, to=TensorProto.FLOAT) for name in editor.outputs)
    if size:
        sizes = add("Concat", add("Slice", add("Shape", masks), [0], [2]), [size, size], axis=0)
        masks = editor.add_bilinear(masks, sizes)
    # The last class is "no object".
    weights = add("Slice", add("Softmax", classes, axis=2), [0], [-1], [2])
    # onnxruntime's Sigmoid is off by up to 1e-7, which picks the class where no query claims a pixel.
    sigmoid = add("Reciprocal", add("Add", add("Exp", add("Neg", masks)), np.array(1.0)))
    flat = add("Reshape", sigmoid, [0, 0, -1])
    scores = add("MatMul", add("Transpose", weights, perm=[0, 2, 1]), flat)
    shape = add("Concat", [0, 0], add("Slice", add("Shape", masks), [2], [4]), axis=0)
    return editor.to_model([add("Reshape", scores, shape)])
