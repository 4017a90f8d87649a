"""Finding what an exporter put after the logits, by walking back from the output.

Networks have Softmax and Resize inside them too, so only an unbroken chain counts.
"""

from dataclasses import dataclass, replace
from itertools import permutations

from onnx import GraphProto, NodeProto

from segserve.imaging.resampler import Alignment
from segserve.runtime.graph import lookup

_ACTIVATIONS = ("Softmax", "LogSoftmax", "Sigmoid")
_RESHAPES = ("Squeeze", "Unsqueeze", "Reshape")
_RESIZES = ("Resize", "Upsample")
QUANTIZERS = ("QuantizeLinear", "DequantizeLinear")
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
        return any(op in QUANTIZERS for op in self.ops)

    @property
    def side_inputs(self) -> list[str]:
        """The target of the Resize comes first."""
        names = [n for through, node in self.links for n in node.input[::-1] if n and n != through]
        return list(dict.fromkeys(names))

    def after(self, op: str) -> "Tail":
        """What remains of the tail if the graph keeps everything up to this operator."""
        return replace(self, links=self.links[self.ops.index(op) + 1 :], alignment=None)

    def without_resize(self) -> "Tail":
        return self.after(self.ops[0]) if self.alignment else self


def find_tail(body: GraphProto, output: str, opset: int, with_threshold: bool = False) -> Tail:
    made_by = lookup.producers(body)
    links: list[tuple[str, NodeProto]] = []
    name, alignment = output, None
    while not alignment and (node := made_by.get(name)):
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


def _starting_at_floats(tail: Tail) -> Tail:
    """Leave in the graph the quantising that belongs to the last layer, and all work on integers."""
    first = next((op for op in tail.ops if op in (*QUANTIZERS, *_ACTIVATIONS, *_DECISIONS)), None)
    if first == "DequantizeLinear" or (first == "QuantizeLinear" and not tail.alignment):
        return (
            tail.after("DequantizeLinear") if "DequantizeLinear" in tail.ops else Tail(tail.output)
        )
    return tail


def _input_to_follow(body: GraphProto, node: NodeProto, seen: set[str]) -> str | None:
    """The input to follow, if the node can belong to a tail that already holds `seen`."""
    op = node.op_type
    activated = not seen.isdisjoint(_ACTIVATIONS)
    if lookup.attribute(node, "select_last_index", 0):  # Our ties go to the lowest class.
        return None
    if op in _NEUTRAL:
        for index in (1, 0) if op in ("Mul", "Add") else (1,):
            value = lookup.constant(body, node.input[index])
            if value is not None and value.size == 1 and value.item() == _NEUTRAL[op]:
                return str(node.input[1 - index])
    elif (
        op in ("Identity", "Cast", "Transpose", *QUANTIZERS)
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
    for name, factor in permutations(node.input) if node and node.op_type == "Mul" else ():
        value = lookup.constant(body, factor)
        if value is not None and (value == 255).all() and ends_in(body, name, "Sigmoid"):
            return str(name)
    return output


def is_logarithm(body: GraphProto, name: str) -> bool:
    """Whether a tensor holds the logarithm of a probability, or some channels of such a tensor."""
    made_by = lookup.producers(body)
    while (node := made_by.get(name)) and node.op_type in ("Slice", "Gather", "Split", *_RESHAPES):
        name = node.input[0]
    if log := ends_in(body, name, "Log"):
        return any(ends_in(body, log.input[0], op) for op in ("Sigmoid", "Softmax"))
    return bool(ends_in(body, name, "LogSoftmax"))


def ends_in(body: GraphProto, name: str, op: str) -> NodeProto | None:
    """The node of this type whose values reach the tensor only moved about, or resized."""
    made_by = lookup.producers(body)
    keeping = (*_RESIZES, "Clip") if op == "Sigmoid" else _RESIZES
    while (node := made_by.get(name)) and node.op_type != op:
        source = node.input[0] if node.op_type in keeping else _input_to_follow(body, node, set())
        if source is None or node.op_type in ("ArgMax", *_ACTIVATIONS):
            return None
        name = source
    return node
