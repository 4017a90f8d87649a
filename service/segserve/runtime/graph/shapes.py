"""The shape and the type of a graph's tensors, worked out without running it.

onnx infers one node at a time. Exporters compute sizes inside the graph, with more operators than
onnx follows, so the values of small tensors are computed here along the way.
"""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache, reduce
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import GraphProto, NodeProto, TensorProto, helper, numpy_helper

from segserve.imaging.arrays import Array
from segserve.runtime.graph import lookup
from segserve.runtime.graph.lookup import Graph

_MOST_FOLLOWED = 32  # A tensor with more values holds no sizes, scales or pads.
_MOST_CACHED_BYTES = 1024  # A larger node holds weights, which the cache must not keep alive.
# onnx has no schema for onnxruntime's own operators. These give the shape of their first input.
_LIKE_FIRST_INPUT = [
    "BiasGelu",
    "FastGelu",
    "Gelu",
    "QuickGelu",
    "LayerNormalization",
    "SkipLayerNormalization",
    "MultiHeadAttention",
    "QLinearLeakyRelu",
    "QLinearSigmoid",
    "QLinearSoftmax",
]
# Before opset 16, onnx infers nothing for these operators.
_INFERRED_AS = {"GreaterOrEqual": "Greater", "LessOrEqual": "Less"}


@dataclass(frozen=True, eq=False)
class Tensor:
    """A tensor whose shape is known. `kind` is ONNX's element type."""

    kind: int
    shape: tuple[int, ...]
    is_constant: bool = False
    """Whether onnxruntime can compute it before any run."""
    value: Array | None = None

    @classmethod
    def like(cls, array: Array) -> "Tensor":
        return cls(helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True, eq=False)
class Step:
    """A node with its tensors. None stands for one that is left out, or that only a run can tell."""

    node: NodeProto
    inputs: list[Tensor | None]
    outputs: list[Tensor | None]
    bodies: list[list["Step"]] = field(default_factory=list)
    """For an If, the branches that may run, and for a Loop, one round."""


class _Rules(NamedTuple):
    opset: int
    is_fixed: bool
    """Whether the graph states the inputs' shapes, so that what follows from those is constant."""


def infer(model: Graph, inputs: Mapping[str, Tensor]) -> list[Step]:
    """Each node in the written order, for these inputs."""
    rules = _Rules(lookup.opset_of(model), inputs.keys() <= fixed_inputs(model).keys())
    return _steps(model.graph, dict(inputs), rules)


def of_tensors(model: Graph, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Each computed tensor of the main graph whose shape follows from these inputs, by its name."""
    return {
        name: tensor
        for step in infer(model, inputs)
        for name, tensor in zip(step.node.output, step.outputs, strict=False)
        if tensor
    }


def fixed_inputs(model: Graph) -> dict[str, Tensor]:
    """The inputs of which the graph states every side."""
    found = {}
    for value in lookup.real_inputs(model.graph):
        tensor = _declared(value.type)
        if tensor:
            found[value.name] = tensor
    return found


def _declared(declared: onnx.TypeProto) -> Tensor | None:
    tensor = declared.tensor_type
    sides = tensor.shape.dim
    if tensor.HasField("shape") and all(
        s.HasField("dim_value") and s.dim_value >= 0 for s in sides
    ):
        return Tensor(tensor.elem_type, tuple(side.dim_value for side in sides))
    return None


def _steps(graph: GraphProto, known: dict[str, Tensor | None], rules: _Rules) -> list[Step]:
    """The steps of a graph or a body. This adds its tensors to `known`."""
    for stored in graph.initializer:
        known[stored.name] = _stored(stored)
    for sparse in graph.sparse_initializer:  # onnxruntime makes these dense.
        known[sparse.values.name] = Tensor(sparse.values.data_type, tuple(sparse.dims), True)
    steps = []
    for node in graph.node:
        inputs = [known.get(name) for name in node.input]
        if node.op_type == "Constant" and node.attribute and node.attribute[0].HasField("t"):
            known[node.output[0]] = _stored(node.attribute[0].t)
            continue
        if node.op_type in ("If", "Loop"):
            step = _with_bodies(node, inputs, known, rules)
        else:
            step = Step(node, inputs, _outputs(node, inputs, rules))
        known.update(zip(node.output, step.outputs, strict=False))
        known.pop("", None)
        steps.append(step)
    return steps


def _stored(tensor: TensorProto) -> Tensor:
    shape = tuple(max(0, side) for side in tensor.dims)
    value = None
    if math.prod(shape) <= _MOST_FOLLOWED and not tensor.external_data:
        try:
            value = numpy_helper.to_array(tensor)
        except (ValueError, TypeError, KeyError):  # onnxruntime will name what is wrong with it.
            value = None
    return Tensor(tensor.data_type, shape, True, value)


def _with_bodies(
    node: NodeProto, inputs: list[Tensor | None], known: dict[str, Tensor | None], rules: _Rules
) -> Step:
    graphs = {item.name: item.g for item in node.attribute if item.HasField("g")}
    condition = inputs[0].value if inputs and inputs[0] else None
    if node.op_type == "If" and condition is not None:
        graphs.pop("else_branch" if condition.any() else "then_branch", None)
    bodies = []
    results = []
    for graph in graphs.values():
        # A Loop's body takes the round and the condition, and then what the Loop carries.
        given = [Tensor(TensorProto.INT64, ()), Tensor(TensorProto.BOOL, ())]
        carried = [Tensor(tensor.kind, tensor.shape) if tensor else None for tensor in inputs[2:]]
        names = [value.name for value in graph.input]
        inner = known | dict(zip(names, [*given, *carried], strict=False))
        bodies.append(_steps(graph, inner, rules))
        results.append([inner.get(value.name) for value in graph.output])
    outputs: list[Tensor | None] = [None] * len(node.output)
    if node.op_type == "If" and len(results) == 1:
        outputs = results[0]
    elif node.op_type == "If":
        outputs = [_common(both) for both in zip(*results, strict=False)]
    # What the bodies read stays alive until the node has run.
    return Step(node, [known.get(name) for name in lookup.reads(node)], outputs, bodies)


def _common(tensors: Iterable[Tensor | None]) -> Tensor | None:
    forms = {(tensor.kind, tensor.shape) if tensor else None for tensor in tensors}
    form = forms.pop()
    return Tensor(*form) if form and not forms else None


def _outputs(node: NodeProto, inputs: list[Tensor | None], rules: _Rules) -> list[Tensor | None]:
    unknown: list[Tensor | None] = [None] * len(node.output)
    op = node.op_type
    given = [tensor for tensor in inputs if tensor]
    named = [name for name in node.input if name]
    if len(given) < len(named):
        return unknown
    if node.domain not in ("", "ai.onnx") or not onnx.defs.has(op, rules.opset):
        if op in _LIKE_FIRST_INPUT and given:
            return [Tensor(given[0].kind, given[0].shape), *unknown[1:]]
        return unknown
    unnamed = _unnamed(node)
    inferred = _inferred if len(unnamed) < _MOST_CACHED_BYTES else _inferred.__wrapped__
    forms = inferred(unnamed, rules.opset, tuple(map(_form, inputs)))
    # onnxruntime leaves DequantizeLinear for the run, so that it can fuse it.
    is_constant = (rules.is_fixed and op in ("Shape", "Size")) or (
        all(tensor.is_constant for tensor in given)
        and op != "DequantizeLinear"
        and not op.startswith("Random")
    )
    outputs = [Tensor(form.kind, form.shape, is_constant) if form else None for form in forms]
    first = outputs[0] if len(outputs) == 1 else None
    if first and first.size <= _MOST_FOLLOWED:
        return [Tensor(first.kind, first.shape, is_constant, _value(node, inputs, first))]
    if op == "Split" and given[0].value is not None and given[0].value.ndim == 1:
        return _split(given[0].value, outputs)
    return outputs


def _split(value: Array, outputs: list[Tensor | None]) -> list[Tensor | None]:
    parts: list[Tensor | None] = []
    for tensor in filter(None, outputs):
        parts.append(Tensor(tensor.kind, tensor.shape, tensor.is_constant, value[: tensor.size]))
        value = value[tensor.size :]
    return parts if len(parts) == len(outputs) else outputs


_Form = tuple[int, tuple[int, ...], bytes | None]
"""A tensor's type, shape and values, as a key."""


def _form(tensor: Tensor | None) -> _Form | None:
    if not tensor:
        return None
    return tensor.kind, tensor.shape, None if tensor.value is None else tensor.value.tobytes()


def _unnamed(node: NodeProto) -> bytes:
    """A node without its names, as the cache's key. Networks repeat their blocks, so keys recur."""
    inputs = [f"in{index}" if name else "" for index, name in enumerate(node.input)]
    outputs = [f"out{index}" for index in range(len(node.output))]
    bare = NodeProto(op_type=node.op_type, input=inputs, output=outputs, attribute=node.attribute)
    return bytes(bare.SerializeToString())


@lru_cache(1024)
def _inferred(unnamed: bytes, opset: int, forms: tuple[_Form | None, ...]) -> list[Tensor | None]:
    node = NodeProto.FromString(unnamed)
    node.op_type = _INFERRED_AS.get(node.op_type, node.op_type)
    types = {}
    values = {}
    for name, form in zip(node.input, forms, strict=True):
        if form:
            kind, shape, data = form
            types[name] = helper.make_tensor_type_proto(kind, shape)
            if data is not None:
                values[name] = TensorProto(data_type=kind, dims=shape, raw_data=data)
    try:
        schema = onnx.defs.get_schema(node.op_type, opset)
        opsets = [helper.make_opsetid("", opset)]
        found = onnx.shape_inference.infer_node_outputs(schema, node, types, values, None, opsets)
    except Exception:  # onnx's errors share no base class. A run will name the fault.
        found = {}
    return [_declared(found[name]) if name in found else None for name in node.output]


def _divide(first: Array, second: Array) -> Array:
    return np.trunc(first / second) if first.dtype.kind in "iu" else first / second


_ON_VALUES: dict[str, Callable[..., Any]] = {
    "Abs": np.abs,
    "Add": np.add,
    "And": np.logical_and,
    "Ceil": np.ceil,
    "Div": _divide,
    "Equal": np.equal,
    "Floor": np.floor,
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "Max": lambda *values: reduce(np.maximum, values),
    "Min": lambda *values: reduce(np.minimum, values),
    "Mod": np.mod,
    "Mul": np.multiply,
    "Neg": np.negative,
    "Not": np.logical_not,
    "Or": np.logical_or,
    "Pow": np.power,
    "Range": np.arange,
    "Reciprocal": np.reciprocal,
    "ReduceMax": lambda value, *_: value.max(),
    "ReduceMin": lambda value, *_: value.min(),
    "ReduceProd": lambda value, *_: value.prod(),
    "Round": np.rint,
    "Sqrt": np.sqrt,
    "Sub": np.subtract,
    "Tile": np.tile,
    "Where": np.where,
}
_SAME_VALUES = ("Cast", "CastLike", "Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze")


def _value(node: NodeProto, inputs: list[Tensor | None], output: Tensor) -> Array | None:
    try:
        with np.errstate(all="ignore"):
            value = _computed(node, inputs, output.shape)
            if value is None:
                return None
            kind = helper.tensor_dtype_to_np_dtype(output.kind)
            return np.asarray(value).astype(kind).reshape(output.shape)
    except (ValueError, IndexError, TypeError, KeyError):  # A run will name the fault.
        return None


def _computed(node: NodeProto, inputs: list[Tensor | None], shape: tuple[int, ...]) -> Any:
    op = node.op_type
    if op == "Constant":
        return helper.get_attribute_value(node.attribute[0])
    if op in ("Shape", "Size") and inputs[0]:
        ends = slice(lookup.attribute(node, "start", None), lookup.attribute(node, "end", None))
        return inputs[0].shape[ends] if op == "Shape" else inputs[0].size
    if any(tensor and tensor.value is None for tensor in inputs):
        return None
    values: list[Any] = [tensor.value if tensor else None for tensor in inputs]
    if op in _ON_VALUES:
        return _ON_VALUES[op](*values)
    if op in _SAME_VALUES:
        return values[0]
    if op == "Concat":
        return np.concatenate(values, lookup.attribute(node, "axis", 0))
    if op == "Gather":
        return np.take(values[0], values[1], lookup.attribute(node, "axis", 0))
    if op == "Transpose":
        return np.transpose(values[0], lookup.attribute(node, "perm", None))
    if op == "Expand":
        return np.broadcast_to(values[0], shape)
    if op == "ConstantOfShape":
        filler = lookup.attribute(node, "value", None)
        return np.full(shape, numpy_helper.to_array(filler).item() if filler else 0)
    return _sliced(node, *values) if op == "Slice" else None


def _sliced(node: NodeProto, value: Array, *given: Array | None) -> Array:
    if not given:  # Before opset 10 these were attributes.
        given = tuple(lookup.attribute(node, name, None) for name in ("starts", "ends", "axes"))
    starts, ends, axes, steps = [*given, None, None][:4]
    slices = [slice(None)] * value.ndim
    for index, (start, end) in enumerate(np.transpose([starts, ends]).tolist()):
        step = 1 if steps is None else int(steps[index])
        slices[index if axes is None else int(axes[index])] = slice(start, end, step)
    return value[tuple(slices)]
