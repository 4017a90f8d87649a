"""Edits that suit a graph to a device: fewer bytes to and from it, float16, and operators that it has."""

import copy
from graphlib import TopologicalSorter
from itertools import count
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from segserve.imaging.arrays import Array
from segserve.runtime.graph import edit, files
from segserve.runtime.graph.edit import Graph
from segserve.runtime.graph.files import Weights

LABEL_SIZE = "segserve.label_size"


def add_labels(model: Graph, as_bytes: bool) -> None:
    """Adds the argmax of the scores, resized to LABEL_SIZE, and their sum, which shows a NaN."""

    def node(op: str, *inputs: str, **attributes: object) -> str:
        return edit.append(model, op, list(inputs), **attributes)

    model.graph.input.append(helper.make_tensor_value_info(LABEL_SIZE, TensorProto.INT64, [4]))
    scores = node("Cast", model.graph.output[0].name, to=TensorProto.FLOAT)
    unused = "" if edit.opset_of(model) >= 13 else edit.add_constant(model, np.zeros(0, np.float32))
    labels = node(
        "ArgMax",
        node("Resize", scores, unused, unused, LABEL_SIZE, mode="linear"),
        axis=1,
        keepdims=0,
    )
    model.graph.output.add(name=node("Cast", labels, to=TensorProto.UINT8) if as_bytes else labels)
    model.graph.output.add(name=node("ReduceSum", scores))


def in_float16(model: Graph, weights: Weights) -> tuple[Graph, Weights]:
    """With its inputs and outputs still in float32."""
    from onnxruntime.transformers.float16 import convert_float_to_float16  # Its import is slow.

    whole = copy.deepcopy(model)
    # The converter keeps a Resize's scales in float32 only where they are initializers.
    for index, node in reversed(list(enumerate(whole.graph.node))):
        if node.op_type == "Constant" and node.attribute[0].name == "value":
            whole.graph.initializer.append(node.attribute[0].t)
            whole.graph.initializer[-1].name = node.output[0]
            del whole.graph.node[index]
    del whole.graph.value_info[:]
    whole = onnx.shape_inference.infer_shapes(whole)
    files.embed(whole, weights)
    halved: Graph = convert_float_to_float16(whole, keep_io_types=True, disable_shape_infer=True)
    _sort_nodes(halved)
    apart: Weights = {}
    for tensor in edit.tensors(halved.graph):
        files.set_apart(tensor, apart)
    return Graph.FromString(halved.SerializeToString()), apart


def _sort_nodes(model: Graph) -> None:
    """The converter appends its Casts, wherever they belong."""
    nodes, made_by = (
        list(model.graph.node),
        {o: i for i, n in enumerate(model.graph.node) for o in n.output},
    )
    needs = {
        i: {made_by[name] for name in edit.reads(n) if name in made_by} for i, n in enumerate(nodes)
    }
    ordered = [copy.deepcopy(nodes[index]) for index in TopologicalSorter(needs).static_order()]
    del model.graph.node[:]
    model.graph.node.extend(ordered)


def has_float16_weights(model: Graph) -> bool:
    return any(
        t.data_type == TensorProto.FLOAT16 and len(t.dims) == 4 for t in edit.tensors(model.graph)
    )


def spell_out_layer_norms(model: Graph) -> None:
    """For a provider that lacks the operator, and would cut the graph at each one."""
    if has_float16_weights(model):  # The squares would overflow.
        return
    nodes = [copy.deepcopy(node) for node in model.graph.node]
    del model.graph.node[:]
    for node in nodes:
        usual = len(node.output) == 1 and edit.attribute(node, "axis", -1) == -1
        if node.op_type == "LayerNormalization" and usual:
            _append_layer_norm(model, node)
        else:
            model.graph.node.append(node)


def _append_layer_norm(model: Graph, node: edit.Node) -> None:
    (x, scale, *bias), numbers = filter(None, node.input), count()

    def add(op: str, *inputs: str, **attributes: Any) -> str:
        name = f"{node.output[0]}.{next(numbers)}"
        model.graph.node.append(helper.make_node(op, inputs, [name], **attributes))
        return name

    def constant(value: Array) -> str:
        return add("Constant", value=numpy_helper.from_array(value))

    def mean(value: str) -> str:
        if edit.opset_of(model) < 18:
            return add("ReduceMean", value, axes=[-1])
        return add("ReduceMean", value, constant(np.array([-1], np.int64)))

    epsilon = constant(np.array(edit.attribute(node, "epsilon", 1e-5), np.float32))
    centred = add("Sub", x, mean(x))
    deviation = add("Sqrt", add("Add", mean(add("Mul", centred, centred)), epsilon))
    scaled = add("Mul", add("Div", centred, deviation), scale)
    if bias:
        add("Add", scaled, bias[0])
    model.graph.node[-1].output[0] = node.output[0]
