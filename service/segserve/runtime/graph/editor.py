"""The one way to change a graph. It shares the original's weights, and never changes the original."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from segserve.imaging.arrays import Array
from segserve.runtime.graph import lookup

Operand = str | Array | list[int] | int
"""A tensor's name, or a constant. Floats are stored as float32, and integers as int64."""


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
        captured = tuple(lookup.reads(proto)) if has_body else ()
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
        return lookup.attribute(self.proto, name, default)

    def input(self, index: int) -> str:
        """An optional input's name, or "" where it is absent."""
        return self.inputs[index] if index < len(self.inputs) else ""


class Editor:
    """Adds and replaces a graph's nodes. A node is removed once nothing reads its outputs.

    >>> editor = Editor(model)
    >>> with_labels = editor.to_model([editor.add("ArgMax", editor.outputs[0], axis=1)])
    """

    def __init__(self, model: ModelProto) -> None:
        self.opset = lookup.opset_of(model)
        self.outputs = lookup.output_names(model)
        self._model = model
        self._numbers = count()
        self._inputs = {value.name: value for value in lookup.real_inputs(model.graph)}
        self._constants: dict[str, TensorProto | Array] = {
            tensor.name: tensor for tensor in model.graph.initializer
        }
        self._producers: dict[str, Node] = {}
        self._readers: defaultdict[str, list[Node]] = defaultdict(list)
        self._written = self._read_nodes()
        for node in self._written:
            if node.op == "Constant" and node.proto.attribute[0].name == "value":
                self._constants[node.output] = node.proto.attribute[0].t
            else:
                self._insert(node)

    def _read_nodes(self) -> list[Node]:
        return [Node.of(proto) for proto in self._model.graph.node]

    def nodes(self, *ops: str) -> Iterator[Node]:
        """The nodes of these types, else all, in running order. Any that an edit removes is skipped."""
        for node in self._needed_for(self.outputs):
            if (not ops or node.op in ops) and self._producers.get(node.output) is node:
                yield node

    def add(self, op: str, *inputs: Operand, **attributes: Any) -> str:
        """Add a node, and return its output."""
        name = self._fresh_name(op)
        proto = helper.make_node(op, [], [], **attributes)
        self._insert(Node(proto, [self.operand(value) for value in inputs], [name]))
        return name

    def add_reduction(self, op: str, source: str, axis: int, **attributes: Any) -> str:
        if self.opset < 18:
            return self.add(op, source, axes=[axis], **attributes)
        return self.add(op, source, [axis], **attributes)

    def add_bilinear(self, source: str, sizes: str) -> str:
        unused = "" if self.opset >= 13 else self.operand(np.zeros(0))
        return self.add("Resize", source, unused, unused, sizes, mode="linear")

    def add_input(self, name: str, kind: int, shape: Sequence[int | str] | None) -> str:
        self._inputs[name] = helper.make_tensor_value_info(name, kind, shape)
        return name

    def operand(self, value: Operand) -> str:
        """The name of an operand. Naming a constant once lets several nodes share it."""
        if isinstance(value, str):
            return value
        array = np.asarray(value)
        name = self._fresh_name("constant")
        kinds = {"f": np.float32, "i": np.int64}
        self._constants[name] = array.astype(kinds.get(array.dtype.kind, array.dtype), copy=False)
        return name

    def replace(self, name: str, value: str) -> None:
        """Make the node that has just been added as `value` write the tensor `name` instead."""
        new = self._producers.pop(value)
        old = self._producers.get(name)
        new.outputs = [name]
        self._producers[name] = new
        self._inputs.pop(name, None)
        if old:
            self._remove(old)

    def set_input(self, node: Node, index: int, value: str) -> None:
        self._readers[node.inputs[index]].remove(node)
        self._readers[value].append(node)
        node.inputs[index] = value

    def to_model(self, outputs: Iterable[str] | None = None) -> ModelProto:
        """The graph with these outputs, else its own, and without whatever they do not need."""
        source = self._model
        names = self.outputs if outputs is None else list(outputs)
        # The order in which the exporter wrote the nodes usually keeps the fewest tensors alive.
        needed = set(self._needed_for(names))
        nodes = self._needed_for([*(n.output for n in self._written if n in needed), *names])
        used = dict.fromkeys([*(name for node in nodes for name in node.reads), *names])
        # From IR version 4, weights need not be listed as inputs.
        model = ModelProto(ir_version=max(4, source.ir_version), producer_name=source.producer_name)
        model.opset_import.extend(source.opset_import)
        imported = {"", "ai.onnx", *(each.domain for each in source.opset_import)}
        added = {node.proto.domain for node in needed.difference(self._written)} - imported
        model.opset_import.extend(helper.make_opsetid(domain, 1) for domain in sorted(added))
        model.functions.extend(source.functions)
        graph = model.graph
        declared = {value.name: value for value in source.graph.output}
        graph.name = source.graph.name or "graph"
        graph.input.extend(value for name, value in self._inputs.items() if name in used)
        graph.output.extend(declared.get(name) or ValueInfoProto(name=name) for name in names)
        graph.initializer.extend(self._tensor(name) for name in used if name in self._constants)
        graph.sparse_initializer.extend(source.graph.sparse_initializer)
        for node in nodes:
            proto = graph.node.add()
            proto.CopyFrom(node.proto)
            proto.input[:] = node.inputs
            proto.output[:] = node.outputs
        return model

    def _tensor(self, name: str) -> TensorProto:
        value = self._constants[name]
        if not isinstance(value, TensorProto):
            return numpy_helper.from_array(value, name)
        tensor = TensorProto()
        tensor.CopyFrom(value)
        tensor.name = name
        return tensor

    def _fresh_name(self, hint: str) -> str:
        # A graph that has been edited before already has such names.
        names = (f"segserve.{hint}.{number}" for number in self._numbers)
        taken = self._readers, self._producers, self._constants
        return next(name for name in names if not any(name in each for each in taken))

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
        return bool(self._readers[name]) or name in self.outputs

    def _needed_for(self, tensors: Sequence[str]) -> list[Node]:
        """The nodes that compute these tensors, in running order.

        This keeps its own stack, since graphs outgrow Python's recursion.
        """
        order: list[Node] = []
        seen: set[Node] = set()
        stack: list[str | Node] = [*reversed(tensors)]
        while stack:
            item = stack.pop()
            if isinstance(item, Node):
                order.append(item)
                continue
            node = self._producers.get(item)
            if node and node not in seen:
                seen.add(node)
                stack += [node, *reversed(node.reads)]
        return order


def ending_at(model: ModelProto, tensors: Iterable[str], op: str = "Identity") -> ModelProto:
    """A copy that gives these tensors; or, with `op`, something of each, such as its Shape."""
    # A tensor may be an input or a constant, which not every provider can return as it is.
    editor = Editor(model)
    return editor.to_model([editor.add(op, name) for name in tensors])
