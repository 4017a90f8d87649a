"""The editor that rewrites use, which also knows each tensor's shape and each weight's values."""

from typing import Any

import numpy as np
from onnx import ModelProto, TensorProto, helper, numpy_helper

from segserve.imaging.arrays import Array
from segserve.runtime.graph import lookup
from segserve.runtime.graph.editor import Editor, Node, Operand
from segserve.runtime.graph.weights import Weights, from_array, location_of, set_apart
from segserve.runtime.optimize.reference import ReferenceTrials, TensorShape

_PASSING_ON = ("Identity", "Dropout")


class ShapedGraph(Editor):
    """A graph in which patterns can be matched. The shapes come from runs of the original."""

    def __init__(self, model: ModelProto, weights: Weights, reference: ReferenceTrials) -> None:
        super().__init__(model)
        self.fixed_size = reference.fixed_size
        self._weights = weights
        self._reference = reference
        self._shapes: dict[str, TensorShape] = {}
        self.kept_weights: Weights = {}
        """The large weights of the graph that `to_model` gave. Unchanged ones are not copied."""
        self.reserved_bytes = 0
        """What has been reserved for new weights, both as arrays and in `kept_weights`."""

    def _read_nodes(self) -> list[Node]:
        """Read the nodes, leaving out each Identity and Dropout that would hide a pattern."""
        nodes = super()._read_nodes()
        # A body names the tensors that it reads, so those cannot be renamed.
        pinned = {*self.outputs, *(name for node in nodes for name in node.captured)}
        computed = {name for node in nodes if node.op != "Constant" for name in node.outputs}
        aliases: dict[str, str] = {}
        for node in nodes:
            if node.op in _PASSING_ON and len(node.outputs) == 1:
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
            node.inputs = [renamed(name) for name in node.inputs]
            node.outputs = [renamed(name) for name in node.outputs]
        return [n for n in nodes if n.op not in _PASSING_ON or n.output != n.inputs[0]]

    def order(self) -> dict[str, int]:
        """For each computed tensor, its place in the running order."""
        return {name: place for place, node in enumerate(self.nodes()) for name in node.outputs}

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
        return name in self.outputs

    def shape_is_read(self, name: str) -> bool:
        return any(node.op == "Shape" for node in self._readers[name])

    def constant(self, name: str) -> Array | None:
        """A tensor's value, seen through the nodes that exporters wrap around constants."""
        stored = self._constants.get(name)
        if stored is not None:
            return self._values(stored) if isinstance(stored, TensorProto) else stored
        node = self.producer(name, "Reshape", "Cast", "Identity")
        if not node:
            return None
        value = self.constant(node.inputs[0])
        if value is None:
            return None
        if node.op == "Reshape":
            dims = self.constant(node.inputs[1])
            return value.reshape(dims) if dims is not None and dims.all() else None
        kind = helper.np_dtype_to_tensor_dtype(value.dtype)
        return value if node.attribute("to", kind) == kind else None

    def weight_bytes(self) -> int:
        """The size of the original's weights."""
        return lookup.weight_bytes(self._model)

    def shape(self, name: str) -> TensorShape:
        """A tensor's shape. The first call runs the original graph, so check the structure first."""
        return self._shapes.get(name) or self._reference.shape(name)

    def add(
        self, op: str, *inputs: Operand, shape: TensorShape | None = None, **attributes: Any
    ) -> str:
        """Add a node. Later rewrites know its output's shape only if `shape` is given."""
        name = super().add(op, *inputs, **attributes)
        if shape:
            self._shapes[name] = shape
        return name

    def operand(self, value: Operand) -> str:
        if isinstance(value, np.ndarray):
            self._reserve(4 * value.size)
        return super().operand(value)

    def _reserve(self, size: int) -> None:
        self._reference.trials.reserve(size)
        self.reserved_bytes += size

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
            length = dims[axis] if dims else None
            if not length:
                return
            value = self.with_length(self.add("Shape", like), len(dims), axis, length)
            if node.attributes:
                start, end = node.attribute("start", 0), node.attribute("end", len(dims))
                value = self.add("Slice", value, [start], [end])
            self.replace(node.output, value)

    def _tensor(self, name: str) -> TensorProto:
        kept = self.kept_weights
        value = self._constants[name]
        if isinstance(value, np.ndarray):
            self._reserve(value.nbytes)
            return from_array(value, name, kept)
        tensor = super()._tensor(name)
        location = location_of(tensor)
        if location:
            kept[location] = self._weights[location]
        else:
            self._reserve(lookup.stored_bytes(tensor))
        set_apart(tensor, kept)
        return tensor

    def _values(self, tensor: TensorProto) -> Array:
        location = location_of(tensor)
        if location:
            kind = helper.tensor_dtype_to_np_dtype(tensor.data_type)
            return np.frombuffer(self._weights[location], kind).reshape(tensor.dims)
        return numpy_helper.to_array(tensor)
