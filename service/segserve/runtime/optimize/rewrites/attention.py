"""Fuses softmax(scale * Q K^T) V into onnxruntime's kernel that never holds all the scores.

The scores grow with the square of the pixels, and nothing else in a transformer does. With a mask
or a bias the kernel would hold them after all, so such attention is left alone.
"""

import math
import re
from dataclasses import dataclass

from onnx import TensorProto

from segserve.runtime.graph import flash
from segserve.runtime.graph.editor import Node
from segserve.runtime.optimize.graph import ShapedGraph

# These are Einsum's equations for Q K^T and for a plain product, with any letters.
_BY_TRANSPOSE = re.compile(r"(\w+)(\w)(\w),\1(\w)\3->\1\2\4")
_PRODUCT = re.compile(r"(\w+)(\w)(\w),\1\3(\w)->\1\2\4")
_PLAIN_ATTRIBUTES = {
    "is_causal": 0,
    "softcap": 0,
    "qk_matmul_output_mode": 0,
    "softmax_precision": TensorProto.FLOAT,
}


@dataclass(frozen=True)
class Attention:
    """One layer's tensors, as [batch, heads, tokens, width] or as [batch, tokens, width]."""

    queries: str
    keys: str
    values: str
    output: str
    scale: float
    keys_are_transposed: bool = False
    joined_heads: int = 1
    """How many heads lie side by side on the last axis."""
    computed_scales: tuple[tuple[str, str], ...] = ()
    """Each Mul or Div of the scores by a number that the graph computes, with that number."""


def apply(graph: ShapedGraph) -> int:
    changed = 0
    for node in graph.nodes("Softmax", "Attention"):
        found = _around_softmax(graph, node) if node.op == "Softmax" else _in_operator(graph, node)
        if found and _suits_kernel(graph, found) and flash.is_available():
            _fuse(graph, found)
            changed += 1
    return changed


def _in_operator(graph: ShapedGraph, node: Node) -> Attention | None:
    """ONNX's own Attention, which came with opset 23."""
    attributes = node.attributes
    heads = attributes.pop("q_num_heads", 1)
    key_heads = attributes.pop("kv_num_heads", 1)
    scale = attributes.pop("scale", None)
    if any(_PLAIN_ATTRIBUTES.get(name) != value for name, value in attributes.items()):
        return None
    if heads != key_heads or any(node.inputs[3:]) or any(node.outputs[1:]):
        return None
    queries, keys, values = node.inputs[:3]
    dims = graph.shape(queries).dims
    if not (dims and dims[-1]):
        return None
    joined_heads = heads if len(dims) == 3 else 1
    if scale is None:
        scale = math.sqrt(joined_heads / dims[-1])
    return Attention(queries, keys, values, node.output, scale, joined_heads=joined_heads)


def _around_softmax(graph: ShapedGraph, softmax: Node) -> Attention | None:
    mixing = _mixing(graph, softmax.output)
    if not mixing:
        return None
    last_axis = len(graph.shape(softmax.output).dims) - 1
    if softmax.attribute("axis", -1 if graph.opset >= 13 else 1) not in (-1, last_axis):
        return None

    scale = 1.0
    computed_scales = []
    product = _private_producer(graph, softmax.inputs[0])
    while product and (product.op in ("Mul", "Div") or _casts_to_float(product)):
        scores = product.inputs[0]
        if product.op != "Cast":
            scores, number = _scaled_and_number(graph, product)
            factor = _constant_factor(graph, product.op, number)
            if factor is not None:
                scale *= factor
            elif graph.constant(number) is None and set(graph.shape(number).dims) <= {1}:
                computed_scales.append((product.op, number))
            else:
                return None
        product = _private_producer(graph, scores)
    if not product or not (_multiplies(product) or _is_einsum(product, _BY_TRANSPOSE)):
        return None

    queries, query_scale = _unscaled(graph, product.inputs[0])
    keys, key_scale = _unscaled(graph, product.inputs[1])
    untransposed = _behind_folded_transpose(graph, keys) if _multiplies(product) else keys
    return Attention(
        queries,
        untransposed or keys,
        mixing.inputs[1],
        mixing.output,
        scale * query_scale * key_scale,
        keys_are_transposed=not untransposed,
        computed_scales=tuple(computed_scales),
    )


def _mixing(graph: ShapedGraph, weights: str) -> Node | None:
    """The product of these weights and the values, where nothing else needs the weights."""
    if graph.shape_is_read(weights) or graph.is_output(weights):
        return None
    reader = graph.only_reader(weights)
    passing_on = reader if reader and _casts_to_float(reader) else _nan_guard(graph, weights)
    if passing_on:
        return _mixing(graph, passing_on.output)
    return reader if reader and _multiplies(reader) and reader.inputs[0] == weights else None


def _nan_guard(graph: ShapedGraph, weights: str) -> Node | None:
    """PyTorch's Where(IsNaN(w), 0, w). It is for rows that are wholly masked, so it can go."""
    readers = sorted(graph.readers(weights), key=lambda node: node.op)
    if [node.op for node in readers] != ["IsNaN", "Where"]:
        return None
    is_nan, where = readers
    condition, filler, kept = where.inputs
    is_guard = condition == is_nan.output and kept == weights and _number(graph, filler) == 0
    return where if is_guard and _private_producer(graph, condition) else None


def _private_producer(graph: ShapedGraph, name: str) -> Node | None:
    """The node that writes a tensor which only one node needs, so that both can go."""
    is_private = graph.only_reader(name) and not graph.shape_is_read(name)
    return graph.producer(name) if is_private else None


def _casts_to_float(node: Node) -> bool:
    return node.op == "Cast" and node.attribute("to") == TensorProto.FLOAT


def _multiplies(node: Node) -> bool:
    return node.op == "MatMul" or _is_einsum(node, _PRODUCT)


def _is_einsum(node: Node, form: re.Pattern[str]) -> bool:
    match = form.fullmatch(node.attribute("equation", "").replace(" ", ""))
    if node.op != "Einsum" or not match:
        return False
    letters = "".join(match.groups())
    return len(set(letters)) == len(letters)


def _number(graph: ShapedGraph, name: str) -> float | None:
    value = graph.constant(name)
    return float(value.item()) if value is not None and value.size == 1 else None


def _scaled_and_number(graph: ShapedGraph, node: Node) -> tuple[str, str]:
    """The operands of a Mul or a Div. A Mul may have the number on either side."""
    first, second = node.inputs
    if node.op == "Mul" and set(graph.shape(first).dims) <= {1}:
        return second, first
    return first, second


def _constant_factor(graph: ShapedGraph, op: str, name: str) -> float | None:
    number = _number(graph, name)
    if not number:
        return None
    return number if op == "Mul" else 1 / number


def _unscaled(graph: ShapedGraph, name: str) -> tuple[str, float]:
    """The tensor of which this one is a constant multiple, and the factor."""
    node = graph.producer(name, "Mul", "Div")
    if node:
        source, number = _scaled_and_number(graph, node)
        factor = _constant_factor(graph, node.op, number)
        if factor is not None and graph.shape(source).dims == graph.shape(name).dims:
            return source, factor
    return name, 1.0


def _behind_folded_transpose(graph: ShapedGraph, name: str) -> str | None:
    """PyTorch's dynamo exporter folds the heads into the batch while it transposes the keys."""
    unfold = graph.producer(name, "Reshape")
    transpose = graph.producer(unfold.inputs[0], "Transpose") if unfold else None
    fold = graph.producer(transpose.inputs[0], "Reshape") if transpose else None
    if not (fold and transpose and transpose.attribute("perm") == [0, 2, 1]):
        return None
    dims = graph.shape(fold.inputs[0]).dims
    keeps_matrices = graph.shape(fold.output).dims[1:] == dims[-2:]
    return fold.inputs[0] if keeps_matrices and graph.shape(name).dims == _swapped(dims) else None


def _swapped(dims: tuple[int | None, ...]) -> tuple[int | None, ...]:
    return (*dims[:-2], *reversed(dims[-2:]))


def _suits_kernel(graph: ShapedGraph, found: Attention) -> bool:
    """It takes float32 of one width, with no broadcasting, and reads a scale of 0 as its default."""
    queries = graph.shape(found.queries).dims
    keys = graph.shape(found.keys).dims
    if found.keys_are_transposed:
        keys = _swapped(keys)
    if len(queries) not in (3, 4) or keys != graph.shape(found.values).dims:
        return False
    if keys[:-2] != queries[:-2] or graph.shape(found.output).dims != queries:
        return False
    *_, key_count, width = keys
    if not width or width != queries[-1] or not all(queries[1:-2]):
        return False
    # The kernel copies the queries, which is a loss where the scores are smaller than those.
    pays = key_count is None or key_count >= width // found.joined_heads
    return pays and 1e-30 < abs(found.scale) < 1e30


def _fuse(graph: ShapedGraph, found: Attention) -> None:
    dims = graph.shape(found.queries).dims
    queries = found.queries
    for op, number in found.computed_scales:
        queries = graph.add(op, queries, number)

    def add_kernel(tensors: list[str], heads: int) -> str:
        return graph.add(
            flash.OPERATOR,
            *tensors,
            domain=flash.DOMAIN,
            doc_string=flash.MARK,
            num_heads=heads,
            scale=found.scale,
        )

    if len(dims) == 3:
        keys = found.keys
        if found.keys_are_transposed:
            keys = graph.add("Transpose", keys, perm=[0, 2, 1])
        graph.replace(found.output, add_kernel([queries, keys, found.values], found.joined_heads))
        return

    # The kernel wants each token's heads side by side. The exporter has just transposed them out
    # of that order, and onnxruntime cancels the two Transposes.
    _, heads, _, width = dims
    assert heads and width
    by_token = [0, 2, 1, 3]
    key_order = [0, 3, 1, 2] if found.keys_are_transposed else by_token
    tensors = [
        graph.add("Reshape", graph.add("Transpose", name, perm=order), [0, 0, heads * width])
        for name, order in ((queries, by_token), (found.keys, key_order), (found.values, by_token))
    ]
    mixed = graph.add("Reshape", add_kernel(tensors, heads), [0, 0, heads, width])
    graph.replace(found.output, graph.add("Transpose", mixed, perm=by_token))
