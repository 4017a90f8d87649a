"""Checks fused attention layer by layer, for a graph of one size that is too heavy to run at load.

Each layer is cut out of both graphs. It gets noise of its real shapes, but only a few queries.
"""

import math
from collections.abc import Collection, Iterable
from dataclasses import replace

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from segserve.imaging.arrays import Array
from segserve.runtime.graph import flash, shapes
from segserve.runtime.graph.editor import Editor
from segserve.runtime.graph.image_graph import ImageGraph
from segserve.runtime.graph.shapes import Tensor
from segserve.runtime.graph.verify import Tolerance, require_same
from segserve.runtime.graph.weights import Weights
from segserve.runtime.optimize.reference import ReferenceTrials, TensorShape
from segserve.runtime.trials import Feed, Trials

_TOLERANCE = Tolerance(relative=1e-4, absolute=3e-6)
_QUERIES = 3
_NOISE_PERIOD = 10007  # It is prime, so that the noise does not repeat in step with any axis.


class ReferencePieces(ReferenceTrials):
    """Stands in for runs of the original, with inferred shapes and runs of single layers."""

    def __init__(self, graph: ImageGraph) -> None:
        super().__init__(graph, None)
        spec = graph.input
        blank = np.broadcast_to(np.zeros((), spec.dtype), [side or 1 for side in spec.shape])
        self._original = graph.model
        self._tensors = shapes.of_tensors(graph.model, {spec.name: Tensor.like(blank)})

    def shape(self, name: str) -> TensorShape:
        tensor = self._tensors.get(name)
        if tensor and tensor.kind == TensorProto.FLOAT:
            return TensorShape(tensor.shape)
        return TensorShape()

    def check(self, model: ModelProto, weights: Weights) -> None:
        """Raise ModelError unless each fused layer of `model` gives what the original's does."""
        kernels = [node for node in model.graph.node if flash.is_used_by(node)]
        outputs = [self._replaced_by(kernel, model) for kernel in kernels]
        queries = self._sources(model, [kernel.input[0] for kernel in kernels])
        others = self._sources(model, [name for kernel in kernels for name in kernel.input[1:]])
        sides = {name: self._tensors[name].shape for name in queries + others}
        for name in queries:
            if name not in others:
                *leading, count, width = sides[name]
                sides[name] = (*leading, min(count, _QUERIES), width)
        # The sizes and the scales that the graph computes are given, so that no other layer runs.
        known = {
            name: tensor.value
            for name, tensor in self._tensors.items()
            if tensor.value is not None and name not in sides
        }
        ours = _run_piece(model, replace(self.trials, weights=weights), sides, known, outputs)
        theirs = _run_piece(self._original, self.trials, sides, known, outputs)
        for pair in zip(ours, theirs, strict=True):
            require_same(*pair, _TOLERANCE)

    def _replaced_by(self, kernel: NodeProto, model: ModelProto) -> str:
        """The first of the original's tensors that is computed from a fused node's output."""
        name: str = kernel.output[0]
        while name not in self._tensors:
            name = next(node.output[0] for node in model.graph.node if name in node.input)
        return name

    def _sources(self, model: ModelProto, names: list[str]) -> list[str]:
        """The original's tensors of tokens from which the added nodes compute these."""
        added = _nodes_for(model, names, self._tensors)
        read = [*names, *(name for node in added for name in node.input)]
        return [name for name in read if len(self.shape(name).dims) >= 3]


def _nodes_for(
    model: ModelProto, outputs: Iterable[str], given: Collection[str]
) -> list[NodeProto]:
    """The nodes that compute these outputs from the given tensors, in running order."""
    needed = set(outputs)
    nodes = []
    for node in reversed(model.graph.node):
        if any(name in needed and name not in given for name in node.output):
            nodes.append(node)
            needed.update(node.input)
    return nodes[::-1]


def _run_piece(
    model: ModelProto,
    trials: Trials,
    sides: dict[str, tuple[int, ...]],
    known: Feed,
    outputs: list[str],
) -> list[Array]:
    """Compute these outputs from noise in the tensors of `sides`, and from the known values."""
    nodes = _nodes_for(model, outputs, {*sides, *known})
    read = {name for node in nodes for name in node.input}
    constants = [tensor for tensor in model.graph.initializer if tensor.name in read]
    constants += [numpy_helper.from_array(known[name], name) for name in known if name in read]
    results = [ValueInfoProto(name=name) for name in outputs]
    piece = helper.make_model(
        helper.make_graph(nodes, "piece", [], results, constants),
        ir_version=model.ir_version,
        opset_imports=model.opset_import,
    )
    # The graph itself repeats a little noise, since each load would have to hash a large feed.
    editor = Editor(piece)
    rng = np.random.default_rng(0)
    feed = {}
    for name, shape in sides.items():
        noise = editor.add_input(f"{name}.noise", TensorProto.FLOAT, [_NOISE_PERIOD])
        feed[noise] = rng.standard_normal(_NOISE_PERIOD, np.float32)
        count = math.prod(shape)
        repeated = editor.add("Tile", noise, [math.ceil(count / _NOISE_PERIOD)])
        cut = editor.add("Slice", repeated, [0], [count])
        editor.replace(name, editor.add("Reshape", cut, list(shape)))
    return trials.open(editor.to_model())(feed)
