"""What a graph's protobuf says: its opset, weights, inputs, outputs and nodes."""

import math
from collections.abc import Iterable, Iterator
from typing import Any

import onnx
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper, numpy_helper

from segserve.errors import ModelError, quoted, suggest
from segserve.imaging.arrays import Array

Graph = ModelProto
# Every supported onnxruntime loads these two, unlike onnx's defaults.
IR_VERSION = 8
OPSET = 13
EXPORT = "python tools/export.py --config CONFIG --model_path model.pdparams"
REEXPORT_FIXED = (
    f"export it again with a fixed size ({EXPORT} --input_shape 1 3 H W), then convert that"
)


def opset_of(model: Graph) -> int:
    return next((int(o.version) for o in model.opset_import if o.domain in ("", "ai.onnx")), 1)


def tensors(graph: GraphProto) -> list[onnx.TensorProto]:
    """A graph's weights. paddle2onnx keeps them in Constant nodes, and others in initializers."""
    return [
        *graph.initializer,
        *(a.t for node in graph.node for a in node.attribute if a.HasField("t")),
    ]


def is_quantized(model: Graph) -> bool:
    return any(node.op_type.endswith("QuantizeLinear") for node in model.graph.node)


def bodies(nodes: Iterable[NodeProto]) -> Iterator[GraphProto]:
    """The graphs inside these nodes, such as an If's branches, at any depth."""
    for node in nodes:
        for item in node.attribute:
            for body in [item.g] if item.HasField("g") else item.graphs:
                yield body
                yield from bodies(body.node)


def graph_tensors(graph: GraphProto) -> list[TensorProto]:
    """The weights of a graph and of its bodies."""
    return [tensor for each in (graph, *bodies(graph.node)) for tensor in tensors(each)]


def function_tensors(model: Graph) -> list[TensorProto]:
    nodes = [node for function in model.functions for node in function.node]
    own = [item.t for node in nodes for item in node.attribute if item.HasField("t")]
    return [*own, *(tensor for body in bodies(nodes) for tensor in tensors(body))]


def every_tensor(model: Graph) -> list[TensorProto]:
    return [*graph_tensors(model.graph), *function_tensors(model)]


def item_bytes(kind: int) -> int:
    """The size of one value of an element type. onnxruntime refuses a type that onnx lacks."""
    try:
        return int(helper.tensor_dtype_to_np_dtype(kind).itemsize)
    except KeyError:
        return 1


def stored_bytes(tensor: TensorProto) -> int:
    return math.prod(max(0, side) for side in tensor.dims) * item_bytes(tensor.data_type)


def weight_bytes(model: Graph) -> int:
    """The size of the weights as they are stored."""
    return sum(map(stored_bytes, every_tensor(model)))


def refuse_known_faults(model: Graph) -> None:
    """Refuse what converters are known to get wrong while they report success."""
    for node in model.graph.node:
        if node.op_type in ("AveragePool", "MaxPool"):
            sizes = [*attribute(node, "kernel_shape", []), *attribute(node, "strides", [])]
            if any(size <= 0 for size in sizes):
                raise ModelError(
                    f"a pooling kernel or stride is not positive ({sizes}): paddle2onnx writes "
                    "this for adaptive pooling with a dynamic input; give segserve add the Paddle "
                    f"export itself, which it mends, or {REEXPORT_FIXED}"
                )


def real_inputs(graph: GraphProto) -> list[onnx.ValueInfoProto]:
    """The inputs that a run must be given. Old graphs also list their weights as inputs."""
    weights = {tensor.name for tensor in graph.initializer}
    return [value for value in graph.input if value.name not in weights]


def output_named(graph: GraphProto, name: str | None) -> str:
    names: list[str] = [value.name for value in graph.output]
    if name is not None and name not in names:
        raise ModelError(f"graph_output {quoted(name)} is not in the graph; {suggest(name, names)}")
    return name or names[0]


def attribute(node: NodeProto, name: str, default: Any) -> Any:
    found = next((helper.get_attribute_value(a) for a in node.attribute if a.name == name), default)
    return found.decode() if isinstance(found, bytes) else found


def producers(graph: GraphProto) -> dict[str, NodeProto]:
    return {name: node for node in graph.node for name in node.output}


def constant(graph: GraphProto, name: str) -> Array | None:
    """A tensor's value, if the graph holds it. Large weights are kept apart, and give None."""
    made_by = producers(graph)
    node = made_by.get(name)
    while node and node.op_type in ("Identity", "Cast", "Reshape"):
        name = node.input[0]
        node = made_by.get(name)
    if node:
        value = attribute(node, "value", None) if node.op_type == "Constant" else None
    else:
        value = next((tensor for tensor in graph.initializer if tensor.name == name), None)
    return None if value is None or value.external_data else numpy_helper.to_array(value)


def reads(node: NodeProto) -> Iterator[str]:
    """The tensors that a node needs, those used inside its If or Loop bodies too."""
    yield from filter(None, node.input)
    for item in node.attribute:
        for body in (item.g, *item.graphs):
            yield from (value.name for value in body.output)
            for inner in body.node:
                yield from reads(inner)


def output_names(model: Graph) -> list[str]:
    return [value.name for value in model.graph.output]
