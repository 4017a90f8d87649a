"""A graph's tail: the nodes that an exporter put after the logits, which we cut off and do ourselves.

The tail is found by walking back from the output. Networks have Softmax and Resize inside them too,
so only an unbroken chain counts.
"""

from dataclasses import dataclass, replace
from itertools import permutations

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, helper, numpy_helper

from segserve.imaging.arrays import Array, argmax, clipped_log, sigmoid, softmax
from segserve.imaging.resampler import Alignment, Resampler1D
from segserve.imaging.scores import LazyResize
from segserve.predictors.semantic.graph import output_spec
from segserve.runtime.graph import lookup
from segserve.runtime.graph.lookup import Graph
from segserve.runtime.graph.verify import require_same
from segserve.runtime.trials import Trials

_CHECKED_CHANNELS = 5
_ACTIVATIONS = {
    "Softmax": softmax,
    "LogSoftmax": lambda values: clipped_log(softmax(values)),
    "Sigmoid": sigmoid,
}
_RESHAPES = ("Squeeze", "Unsqueeze", "Reshape")
_RESIZES = ("Resize", "Upsample")
_QUANTIZERS = ("QuantizeLinear", "DequantizeLinear")
_DECISIONS = ("ArgMax", "Greater")
_NEUTRAL = {"Mul": 1, "Div": 1, "Add": 0, "Sub": 0}
_ALIGNMENTS: dict[str, Alignment] = {
    "half_pixel": "half_pixel",
    "pytorch_half_pixel": "half_pixel",
    "align_corners": "align_corners",
    "asymmetric": "asymmetric",
}


@dataclass(frozen=True)
class Tail:
    """The nodes between `source` and the output, first to last, with the tensor that each takes."""

    output: str
    links: tuple[tuple[str, NodeProto], ...] = ()
    alignment: Alignment | None = None
    """Set where the first node is a bilinear Resize."""

    @property
    def source(self) -> str:
        return self.links[0][0] if self.links else self.output

    @property
    def ops(self) -> list[str]:
        return [node.op_type for _, node in self.links]

    @property
    def activation(self) -> str | None:
        return next((op for op in self.ops if op in _ACTIVATIONS), None)

    @property
    def decides(self) -> bool:
        """Whether it turns scores into labels."""
        return any(op in _DECISIONS for op in self.ops)

    @property
    def quantized(self) -> bool:
        return any(op in _QUANTIZERS for op in self.ops)

    @property
    def side_inputs(self) -> list[str]:
        """The tail's other inputs, such as axes and sizes. The Resize's target comes first."""
        names = [
            n for through, node in self.links for n in reversed(node.input) if n and n != through
        ]
        return list(dict.fromkeys(names))

    def after(self, op: str) -> "Tail":
        """What remains of the tail if the graph keeps everything up to this operator."""
        return replace(self, links=self.links[self.ops.index(op) + 1 :], alignment=None)

    def without_resize(self) -> "Tail":
        return self.after(self.ops[0]) if self.alignment else self


def find_tail(body: GraphProto, output: str, opset: int, with_threshold: bool = False) -> Tail:
    made_by = lookup.producers(body)
    links: list[tuple[str, NodeProto]] = []
    name = output
    alignment = None
    while not alignment and name in made_by:
        node = made_by[name]
        seen = {later.op_type for _, later in links}
        alignment = _bilinear(node, opset)
        source = node.input[0] if alignment else _input_to_follow(body, node, seen)
        if with_threshold and node.op_type == "Greater" and not Tail(output, tuple(links)).decides:
            source = node.input[0]
        if source is None:
            break
        links.insert(0, (source, node))
        name = source
    tail = _starting_at_floats(Tail(output, tuple(links), alignment))
    return tail if tail.alignment or tail.activation or tail.decides else Tail(output)


def tail_operators(model: Graph, output: str | None) -> list[str]:
    """The operators of the tail that ends in this output, or in the first."""
    name = lookup.output_named(model.graph, output)
    return find_tail(model.graph, name, lookup.opset_of(model)).ops


def _starting_at_floats(tail: Tail) -> Tail:
    """Leave in the graph the quantising that belongs to the last layer, and all work on integers."""
    first = next((op for op in tail.ops if op in (*_QUANTIZERS, *_ACTIVATIONS, *_DECISIONS)), None)
    if first == "DequantizeLinear" or (first == "QuantizeLinear" and not tail.alignment):
        if "DequantizeLinear" in tail.ops:
            return tail.after("DequantizeLinear")
        return Tail(tail.output)
    return tail


def _input_to_follow(body: GraphProto, node: NodeProto, seen: set[str]) -> str | None:
    """The input to follow, if the node can belong to a tail that already holds `seen`."""
    op = node.op_type
    activated = not seen.isdisjoint(_ACTIVATIONS)
    if lookup.attribute(node, "select_last_index", 0):  # Our ties go to the lowest class.
        return None
    if op in _NEUTRAL:
        constant_places = (1, 0) if op in ("Mul", "Add") else (1,)
        for index in constant_places:
            value = lookup.constant(body, node.input[index])
            if value is not None and value.size == 1 and value.item() == _NEUTRAL[op]:
                return str(node.input[1 - index])
    elif (
        op in ("Identity", "Cast", "Transpose", *_QUANTIZERS)
        or (op in _ACTIVATIONS and not activated)
        or (op in ("ArgMax", *_RESHAPES) and not activated and "ArgMax" not in seen)
    ):
        return str(node.input[0])
    return None


def _bilinear(node: NodeProto, opset: int) -> Alignment | None:
    if node.op_type not in _RESIZES or lookup.attribute(node, "mode", "") != "linear":
        return None
    if len(node.input) < 2 or lookup.attribute(node, "antialias", 0):
        return None
    default = "half_pixel" if opset > 10 else "asymmetric"
    return _ALIGNMENTS.get(lookup.attribute(node, "coordinate_transformation_mode", default))


def before_scaling(body: GraphProto, output: str) -> str:
    """The probability itself, where a graph ends by multiplying a Sigmoid by 255."""
    made_by = lookup.producers(body)
    node = made_by.get(output)
    while node and node.op_type in ("Cast", "Round", "Identity"):
        node = made_by.get(node.input[0])
    if not node or node.op_type != "Mul":
        return output
    for name, factor in permutations(node.input):
        value = lookup.constant(body, factor)
        if value is not None and (value == 255).all() and ends_in(body, name, "Sigmoid"):
            return str(name)
    return output


def is_logarithm(body: GraphProto, name: str) -> bool:
    """Whether a tensor holds the logarithm of a probability, or some channels of such a tensor."""
    made_by = lookup.producers(body)
    while name in made_by and made_by[name].op_type in ("Slice", "Gather", "Split", *_RESHAPES):
        name = made_by[name].input[0]
    log = ends_in(body, name, "Log")
    if log:
        return any(ends_in(body, log.input[0], op) for op in ("Sigmoid", "Softmax"))
    return bool(ends_in(body, name, "LogSoftmax"))


def ends_in(body: GraphProto, name: str, op: str) -> NodeProto | None:
    """The node of this type whose values reach the tensor only moved about, or resized."""
    made_by = lookup.producers(body)
    keeping = (*_RESIZES, "Clip") if op == "Sigmoid" else _RESIZES
    node = made_by.get(name)
    while node and node.op_type != op:
        source = node.input[0] if node.op_type in keeping else _input_to_follow(body, node, set())
        if source is None or node.op_type in ("ArgMax", *_ACTIVATIONS):
            return None
        node = made_by.get(source)
    return node


def check_tail(
    model: Graph,
    tail: Tail,
    outputs: list[Array],
    layout: output_spec.OutputLayout,
    trials: Trials,
    threshold: float | None,
) -> None:
    """Run the original's own tail nodes, and compare with what we do in their place.

    The nodes before the cut are untouched, so the tail is all that can differ. It is fed random
    scores, since a test image may give one class everywhere, and only a few channels, since
    all of them at full size are the memory that the cut exists to save.
    """
    cells, *sides = outputs
    sides = [side.copy() for side in sides]
    shape = list(cells.shape)
    axis = 1 if layout == "NCHW" else 3
    if len(shape) == 4 and shape[axis] > _CHECKED_CHANNELS:
        if tail.alignment and sides[0].dtype.kind == "i" and len(sides[0]) == 4:
            sides[0][axis] += _CHECKED_CHANNELS - shape[axis]
        shape[axis] = _CHECKED_CHANNELS
    scores = np.random.default_rng(0).random(shape, np.float32) * 8
    scores = (scores - 4 if cells.dtype.kind == "f" else scores).astype(cells.dtype)

    piece = ModelProto(ir_version=max(4, model.ir_version))
    piece.opset_import.extend(model.opset_import)
    kind = helper.np_dtype_to_tensor_dtype(scores.dtype)
    piece.graph.name = "tail"
    piece.graph.input.append(helper.make_tensor_value_info(tail.source, kind, None))
    piece.graph.initializer.extend(map(numpy_helper.from_array, sides, tail.side_inputs))
    # Quantising only rounds, and its range was chosen for real scores, not for these.
    piece.graph.node.extend(
        helper.make_node("Identity", [through], node.output)
        if node.op_type in _QUANTIZERS
        else node
        for through, node in tail.links
    )
    piece.graph.output.add(name=tail.output)
    theirs = trials.open(piece)({tail.source: scores})[0]

    ours: Array = output_spec.planes(scores, layout).astype(np.float32)
    if tail.alignment:
        _, height, width = ours.shape
        x, y = output_spec.upsample(ours, sides[0], layout, tail.alignment)
        across = Resampler1D.linear(width, x.pixels, x.alignment, x.scale)
        down = Resampler1D.linear(height, y.pixels, y.alignment, y.scale)
        ours = LazyResize(ours, down, across).values()
    if tail.activation:
        ours = _ACTIVATIONS[tail.activation](ours)
    if threshold and "Greater" in tail.ops:
        ours = (ours if tail.activation else sigmoid(ours)) > threshold
    ours = argmax(ours)[None] if "ArgMax" in tail.ops else ours
    readings = (output_spec.planes(theirs, each) for each in output_spec.LAYOUTS)
    theirs = next((planes for planes in readings if planes.shape == ours.shape), theirs)
    require_same(ours, theirs, as_labels=tail.decides)
