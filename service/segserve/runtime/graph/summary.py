"""What an ONNX file holds, read without running it."""

import math
from collections import Counter
from contextlib import suppress
from typing import Any

import onnx
from onnx import TensorProto, helper

from segserve.runtime.graph import lookup
from segserve.runtime.graph.lookup import Graph

_WEIGHT_TYPES = (
    TensorProto.FLOAT,
    TensorProto.FLOAT16,
    TensorProto.DOUBLE,
    TensorProto.INT8,
    TensorProto.UINT8,
)


def describe(model: Graph, tail: list[str], with_nodes: bool) -> dict[str, Any]:
    """The report that `segserve inspect` prints. `tail` names the operators after the logits."""
    with suppress(onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        model = onnx.shape_inference.infer_shapes(model, data_prop=True)
    body = model.graph
    shapes = {v.name: _shape(v) for v in (*body.input, *body.value_info, *body.output)}
    shapes |= {tensor.name: list(tensor.dims) for tensor in body.initializer}
    report = {
        "ir_version": model.ir_version,
        "opsets": {entry.domain or "ai.onnx": entry.version for entry in model.opset_import},
        "producer": f"{model.producer_name} {model.producer_version}".strip(),
        "inputs": [_value(value) for value in lookup.real_inputs(body)],
        "initializers": len(body.initializer),
        "outputs": [_value(value) for value in body.output],
        "operators": dict(Counter(node.op_type for node in body.node).most_common()),
        "parameters": sum(
            math.prod(t.dims) for t in lookup.tensors(body) if t.data_type in _WEIGHT_TYPES
        ),
        "tail": tail,
    }
    if with_nodes:
        report["nodes"] = [
            {
                "name": node.name,
                "op": node.op_type,
                "inputs": {name: shapes.get(name) for name in node.input if name},
                "outputs": {name: shapes.get(name) for name in node.output if name},
                "attributes": {
                    a.name: _plain(helper.get_attribute_value(a)) for a in node.attribute
                },
            }
            for node in body.node
        ]
    return report


def _shape(value: onnx.ValueInfoProto) -> list[int] | None:
    tensor = value.type.tensor_type
    if not tensor.HasField("shape"):
        return None
    return [side.dim_value if side.dim_value > 0 else -1 for side in tensor.shape.dim]


def _type(number: int) -> str:
    return str(helper.tensor_dtype_to_np_dtype(number)) if number else "unknown"


def _value(value: onnx.ValueInfoProto) -> dict[str, Any]:
    return {
        "name": value.name,
        "dtype": _type(value.type.tensor_type.elem_type),
        "shape": _shape(value),
    }


def _plain(value: Any) -> Any:
    if isinstance(value, list):
        return [_plain(item) for item in value]
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    if isinstance(value, TensorProto):
        return f"{_type(value.data_type)} {list(value.dims)}"
    return value if isinstance(value, int | float) else type(value).__name__
