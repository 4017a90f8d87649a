"""An editable view of a model, which shares the original's weights and never changes it."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper

from segserve.imaging.arrays import Array
from segserve.runtime.graph import edit, files
from segserve.runtime.graph.edit import opset_of
from segserve.runtime.graph.files import Weights
from segserve.runtime.optimize.samples import Samples, Shape

_COPIES = ("Identity", "Dropout")


@dataclass(eq=False)
class Node:
    """An operator with its tensors. `proto` supplies only the attributes, name and domain."""

    proto: NodeProto
    inputs: list[str]
    outputs: list[str]
    captured: tuple[str, ...] = ()
    """For an If or a Loop, all that it and its bodies read."""

    @classmethod
    def of(cls, proto: NodeProto) -> "Node":
        has_body = any(item.type in (item.GRAPH, item.GRAPHS) for item in proto.attribute)
        captured = tuple(edit.reads(proto)) if has_body else ()
        return cls(proto, list(proto.input), list(proto.output), captured)

    @property
    def op(self) -> str:
        """The operator's type, or "" for one of another domain, which no rewrite may match."""
        return str(self.proto.op_type) if self.proto.domain in ("", "ai.onnx") else ""

    @property
    def output(self) -> str:
        return self.outputs[0]

    @property
    def reads(self) -> list[str]:
        return [*filter(None, self.inputs), *self.captured]

    @property
    def attributes(self) -> dict[str, Any]:
        return {item.name: helper.get_attribute_value(item) for item in self.proto.attribute}

    def attribute(self, name: str, default: Any = None) -> Any:
        return edit.attribute(self.proto, name, default)

    def input(self, index: int) -> str:
        """An optional input's name, or "" where it is absent."""
        return self.inputs[index] if index < len(self.inputs) else ""


Operand = str | Array | list[int]
"""A tensor's name, or a constant. Floats are stored as float32, and a list as int64."""


class Graph:
    """Nodes indexed by the tensors that they write and read. A node goes with its last reader."""

    def __init__(self, model: ModelProto, weights: Weights, samples: Samples) -> None:
        self.opset, self.fixed_size = opset_of(model), samples.fixed_size
        self._model, self._weights, self._samples = model, weights, samples
        self._outputs = [value.name for value in model.graph.output]
        self._constants: dict[str, TensorProto | Array] = {
            tensor.name: tensor for tensor in model.graph.initializer
        }
        self._producers: dict[str, Node] = {}
        self._readers: defaultdict[str, list[Node]] = defaultdict(list)
        self._shapes: dict[str, Shape] = {}
        self._numbers = count()
        self._read_nodes()

    def _read_nodes(self) -> None:
        """Index the nodes, without the Identity and Dropout nodes that would hide a pattern."""
        nodes = [Node.of(proto) for proto in self._model.graph.node]
        # A body names the tensors that it reads, so those cannot be renamed.
        pinned = {*self._outputs, *(name for node in nodes for name in node.captured)}
        computed = {name for node in nodes if node.op != "Constant" for name in node.outputs}
        aliases: dict[str, str] = {}
        for node in nodes:
            if node.op in _COPIES and len(node.outputs) == 1:
                source = aliases.get(node.inputs[0], node.inputs[0])
                if node.output not in pinned:
                    aliases[node.output] = source
                elif source in computed and source not in pinned and source not in aliases:
                    aliases[source] = node.output

        def renamed(name: str) -> str:
            while name in aliases:
                name = aliases[name]
            return name

        for node in nodes:
            node.inputs, node.outputs = [*map(renamed, node.inputs)], [*map(renamed, node.outputs)]
            if node.op == "Constant" and node.proto.attribute[0].name == "value":
                self._constants[node.output] = node.proto.attribute[0].t
            elif node.op not in _COPIES or node.output != node.inputs[0]:
                self._insert(node)

    def nodes(self, *ops: str) -> Iterator[Node]:
        """The nodes of these types in running order, skipping any that an edit has removed."""
        for node in self._sorted():
            if node.op in ops and self._producers.get(node.output) is node:
                yield node

    def order(self) -> dict[str, int]:
        """For each computed tensor, its place in the running order."""
        return {name: place for place, node in enumerate(self._sorted()) for name in node.outputs}

    def producer(self, name: str, *ops: str) -> Node | None:
        """The node that writes a tensor, provided that it is of one of these types, if any."""
        node = self._producers.get(name)
        return node if node and (not ops or node.op in ops) else None

    def readers(self, name: str) -> list[Node]:
        """The nodes that read a tensor's values, and not just its shape."""
        return [node for node in self._readers[name] if node.op != "Shape"]

    def only_reader(self, name: str) -> Node | None:
        """The one node that reads a tensor's values, where the tensor is no output of the graph."""
        readers = self.readers(name)
        return readers[0] if len(readers) == 1 and not self.is_output(name) else None

    def is_output(self, name: str) -> bool:
        return name in self._outputs

    def shape_is_read(self, name: str) -> bool:
        return any(node.op == "Shape" for node in self._readers[name])

    def constant(self, name: str) -> Array | None:
        """A tensor's value, seen through the nodes that exporters wrap around constants."""
        if (value := self._constants.get(name)) is not None:
            return self._values(value) if isinstance(value, TensorProto) else value
        node = self.producer(name, "Reshape", "Cast", "Identity")
        if not node or (value := self.constant(node.inputs[0])) is None:
            return None
        if node.op == "Reshape":
            dims = self.constant(node.inputs[1])
            return value.reshape(dims) if dims is not None and dims.all() else None
        kind = helper.np_dtype_to_tensor_dtype(value.dtype)
        return value if node.attribute("to", kind) == kind else None

    def weight_bytes(self) -> int:
        """The size of the original's weights."""
        return edit.weight_bytes(self._model)

    def shape(self, name: str) -> Shape:
        """The first call runs the original graph, so a rewrite looks at the structure first."""
        return self._shapes.get(name) or self._samples.shape(name)

    def add(self, op: str, *inputs: Operand, shape: Shape | None = None, **attributes: Any) -> str:
        """Add a node and return its output. Later rewrites see only a `shape` given here."""
        name = self._fresh_name(op)
        proto = helper.make_node(op, [], [], **attributes)
        self._insert(Node(proto, [self.operand(value) for value in inputs], [name]))
        if shape:
            self._shapes[name] = shape
        return name

    def operand(self, value: Operand) -> str:
        """The name of an operand. Naming a constant once lets several nodes share it."""
        if isinstance(value, str):
            return value
        array, name = np.asarray(value), self._fresh_name("constant")
        kinds = {"f": np.float32, "i": np.int64}
        self._constants[name] = array.astype(kinds.get(array.dtype.kind, array.dtype), copy=False)
        return name

    def replace(self, name: str, value: str) -> None:
        """Make the node that has just been added as `value` write the tensor `name` instead."""
        new, old = self._producers.pop(value), self._producers[name]
        new.outputs, self._producers[name] = [name], new
        self._remove(old)

    def with_length(self, dims: Operand, rank: int, axis: int, length: int) -> str:
        """A shape that is computed at run time, with the length of one axis changed."""
        return self.add("Where", np.arange(rank) == axis, [length], dims)

    def sides(self, name: str) -> str:
        """A tensor that holds an image's height and width."""
        if self.fixed_size:
            return self.operand([self.shape(name).height, self.shape(name).width])
        return self.add("Gather", self.add("Shape", name), [2, 3])

    def redirect_shape(self, name: str, like: str, axis: int) -> None:
        """Compute a tensor's shape from one that differs only on `axis`, so that it can go."""
        for node in [node for node in self._readers[name] if node.op == "Shape"]:
            dims = self.shape(name).dims
            if not (dims and (length := dims[axis])):
                return
            value = self.with_length(self.add("Shape", like), len(dims), axis, length)
            if node.attributes:
                start, end = node.attribute("start", 0), node.attribute("end", len(dims))
                value = self.add("Slice", value, [start], [end])
            self.replace(node.output, value)

    def to_model(self) -> tuple[ModelProto, Weights]:
        """The graph as it now is, and its large weights. Unchanged ones are not copied."""
        source, nodes = self._model, self._sorted()
        model = ModelProto(ir_version=max(4, source.ir_version))
        model.opset_import.extend(source.opset_import)
        model.functions.extend(source.functions)
        model.metadata_props.extend(source.metadata_props)
        model.graph.name = source.graph.name
        model.graph.input.extend(edit.real_inputs(source.graph))
        model.graph.output.extend(source.graph.output)
        for node in nodes:
            proto = model.graph.node.add()
            proto.CopyFrom(node.proto)
            proto.input[:], proto.output[:] = node.inputs, node.outputs
        weights: Weights = {}
        for name in dict.fromkeys([*(n for node in nodes for n in node.reads), *self._outputs]):
            if name in self._constants:
                model.graph.initializer.append(self._initializer(name, weights))
        return model, weights

    def _initializer(self, name: str, weights: Weights) -> TensorProto:
        value = self._constants[name]
        if not isinstance(value, TensorProto):
            tensor = numpy_helper.from_array(value, name)
            files.set_apart(tensor, weights)
            return tensor
        tensor = TensorProto()
        tensor.CopyFrom(value)
        tensor.name = name
        if location := files.location_of(value):
            # Locations are numbered without gaps, which is how `set_apart` finds a free one.
            del tensor.external_data[:]
            entry = tensor.external_data.add(key="location", value=f"weight{len(weights)}")
            weights[entry.value] = self._weights[location]
        return tensor

    def _values(self, tensor: TensorProto) -> Array:
        if location := files.location_of(tensor):
            kind = helper.tensor_dtype_to_np_dtype(tensor.data_type)
            return np.frombuffer(self._weights[location], kind).reshape(tensor.dims)
        return numpy_helper.to_array(tensor)

    def _fresh_name(self, hint: str) -> str:
        # An exported graph already has such names, and may be optimised again.
        names = (f"optimized.{hint}.{number}" for number in self._numbers)
        return next(n for n in names if n not in self._readers and n not in self._producers)

    def _insert(self, node: Node) -> None:
        for name in filter(None, node.outputs):
            self._producers[name] = node
        for name in node.reads:
            self._readers[name].append(node)

    def _remove(self, node: Node) -> None:
        """Remove a node, and every node that only it needed."""
        unused = [node]
        while unused:
            node = unused.pop()
            for name in node.reads:
                self._readers[name].remove(node)
                source = self._producers.get(name)
                if source and not any(self._is_needed(n) for n in source.outputs):
                    unused.append(source)
                    for output in filter(None, source.outputs):
                        del self._producers[output]

    def _is_needed(self, name: str) -> bool:
        return bool(self._readers[name]) or self.is_output(name)

    def _sorted(self) -> list[Node]:
        """Depth first from the outputs, with a stack because graphs outgrow Python's recursion."""
        order: list[Node] = []
        seen: set[Node] = set()
        stack: list[str | Node] = [*reversed(self._outputs)]
        while stack:
            item = stack.pop()
            if isinstance(item, Node):
                order.append(item)
            elif (node := self._producers.get(item)) and node not in seen:
                seen.add(node)
                stack += [node, *reversed(node.reads)]
        return order
