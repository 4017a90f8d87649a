"""Edits that suit a graph to a device: fewer bytes to and from it, float16, and operators that it has."""

from functools import partial

import numpy as np
import onnx
from onnx import GraphProto, NodeProto, TensorProto

from segserve.errors import ModelError
from segserve.runtime.graph import lookup
from segserve.runtime.graph.editor import Editor
from segserve.runtime.graph.lookup import Graph
from segserve.runtime.graph.weights import Weights, embed, split

LABEL_SIZE = "segserve.label_size"


def with_labels(model: Graph, as_bytes: bool, resized: bool) -> Graph:
    """Add two outputs: the argmax of the scores, and their sum, which shows a NaN.

    With `resized`, the scores are first resized to a new input, LABEL_SIZE.
    """
    editor = Editor(model)
    scores = editor.add("Cast", editor.outputs[0], to=TensorProto.FLOAT)
    total = editor.add("ReduceSum", scores)
    if resized:
        scores = editor.add_bilinear(scores, editor.add_input(LABEL_SIZE, TensorProto.INT64, [4]))
    labels = editor.add("ArgMax", scores, axis=1, keepdims=0)
    if as_bytes:
        labels = editor.add("Cast", labels, to=TensorProto.UINT8)
    return editor.to_model([*editor.outputs, labels, total])


def in_float16(model: Graph, weights: Weights) -> tuple[Graph, Weights]:
    """Convert a graph to float16, with its inputs and outputs still in float32.

    A graph that suppresses boxes first moves each class's apart, by more than float16 can count in
    pixels. Only its backbone is converted.
    """
    # The converter keeps a Resize's scales in float32 only as initializers, as the editor has them.
    whole = onnx.shape_inference.infer_shapes(Editor(model).to_model())
    embed(whole, weights)
    if any(map(_suppresses, whole.graph.node)):
        _convert_part(whole, _backbone(whole.graph))
    else:
        whole = _converted(whole)
    return split(Editor(whole).to_model())  # The converter leaves its Casts out of order.


def _converted(model: Graph) -> Graph:
    from onnxruntime.transformers.float16 import convert_float_to_float16  # Its import is slow.

    halved: Graph = convert_float_to_float16(model, keep_io_types=True, disable_shape_infer=True)
    return halved


def _suppresses(node: NodeProto) -> bool:
    inner = (each for attribute in node.attribute for each in attribute.g.node)
    return node.op_type == "NonMaxSuppression" or any(map(_suppresses, inner))


def _backbone(graph: GraphProto) -> list[NodeProto]:
    """The nodes from the first convolution to the last that runs before any suppression."""
    convolved: set[str] = set()
    suppressed: set[str] = set()
    for node in graph.node:
        reads = set(lookup.reads(node))
        if _suppresses(node) or reads & suppressed:
            suppressed.update(filter(None, node.output))
        elif node.op_type == "Conv" or reads & convolved:
            convolved.update(filter(None, node.output))
    nodes = []
    needed: set[str] = set()
    for node in reversed(graph.node):
        is_wanted = node.op_type == "Conv" or needed.intersection(node.output)
        if is_wanted and convolved.intersection(node.output):
            nodes.append(node)
            needed.update(lookup.reads(node))
    nodes.reverse()
    return nodes


def _convert_part(model: Graph, nodes: list[NodeProto]) -> None:
    """Convert these nodes as a graph of their own, and put the result in their place."""
    graph = model.graph
    written = {name for node in nodes for name in node.output if name}
    others = [node for node in graph.node if not written.intersection(node.output)]
    read = {name for node in nodes for name in lookup.reads(node)}
    read_by_others = {name for node in others for name in lookup.reads(node)}
    leaving = written & (read_by_others | set(lookup.output_names(model)))
    constants = [tensor for tensor in graph.initializer if tensor.name in read]
    entering = read - written - {tensor.name for tensor in constants}
    types = {value.name: value for value in (*graph.output, *graph.input, *graph.value_info)}
    if not (entering | leaving) - {""} <= types.keys():
        raise ModelError("this graph cannot be converted to float16; use precision float32")
    part = onnx.helper.make_graph(
        nodes,
        graph.name,
        [value for name, value in types.items() if name in entering],
        [value for name, value in types.items() if name in leaving],
        constants,
        value_info=[value for name, value in types.items() if name in written - leaving],
    )
    halved = _converted(onnx.helper.make_model(part, opset_imports=model.opset_import)).graph
    # The other nodes may read the same constants, and must get them in float32.
    renamed = {tensor.name: f"{tensor.name}.float16" for tensor in halved.initializer}
    for tensor in halved.initializer:
        tensor.name = renamed[tensor.name]
    for node in halved.node:
        node.input[:] = [renamed.get(name, name) for name in node.input]
    halved.node.extend(others)
    del graph.node[:]
    graph.node.extend(halved.node)
    graph.initializer.extend(halved.initializer)


def has_float16_weights(model: Graph) -> bool:
    return any(
        t.data_type == TensorProto.FLOAT16 and len(t.dims) == 4 for t in lookup.tensors(model.graph)
    )


def without_layer_norms(model: Graph) -> Graph:
    """Spell out each LayerNormalization, for a provider that would cut the graph at each one."""
    editor = Editor(model)
    if has_float16_weights(model):  # The squares would overflow.
        return editor.to_model()
    add = editor.add
    mean = partial(editor.add_reduction, "ReduceMean", axis=-1)
    for node in editor.nodes("LayerNormalization"):
        if len(node.outputs) == 1 and node.attribute("axis", -1) == -1:
            centred = add("Sub", node.inputs[0], mean(node.inputs[0]))
            variance = mean(add("Mul", centred, centred))
            deviation = add("Sqrt", add("Add", variance, np.array(node.attribute("epsilon", 1e-5))))
            scaled = add("Mul", add("Div", centred, deviation), node.inputs[1])
            bias = node.input(2)
            editor.replace(node.output, add("Add", scaled, bias) if bias else scaled)
    return editor.to_model()


def without_constant_outputs(model: Graph) -> Graph:
    """Tie each output that may be constant to the input, for a provider that cannot return one."""
    editor = Editor(model)
    given = model.graph.input[0].name
    varying = {value.name for value in model.graph.input}
    for node in editor.nodes():
        if node.op not in ("Shape", "Size") and varying.intersection(node.reads):
            varying.update(node.outputs)
    first = editor.add("Gather", editor.add("Reshape", given, [-1]), 0)
    either = editor.add("Cast", first, to=TensorProto.BOOL)
    return editor.to_model(
        name if name in varying else editor.add("Where", either, name, name)
        for name in editor.outputs
    )
