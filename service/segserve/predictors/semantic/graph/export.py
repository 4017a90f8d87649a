"""A graph with another head or tail, for any ONNX runtime."""

from dataclasses import replace
from pathlib import Path
from typing import Literal

import numpy as np
import onnx
from onnx import TensorProto, helper

from segserve.configs.config import Scores
from segserve.errors import NO_SCORES, ModelError
from segserve.geometry import Size
from segserve.imaging.arrays import Array, argmax, sigmoid, softmax
from segserve.imaging.preprocess.preprocessor import Affine
from segserve.predictors.semantic.graph import output_spec
from segserve.predictors.semantic.graph.output_spec import Kind
from segserve.predictors.semantic.graph.semantic_graph import SemanticGraph
from segserve.runtime.graph import lookup, verify
from segserve.runtime.graph.editor import Editor
from segserve.runtime.graph.lookup import Graph
from segserve.runtime.graph.weights import embed
from segserve.runtime.input_spec import InputSpec, fold_normalize, with_input
from segserve.runtime.trials import Trials

OutputOp = Literal["argmax", "softmax", "none", "softmax_argmax"]
InputShape = tuple[int, int, int, int]  # N, C, H, W; -1 is any
_SCORES: dict[Kind, Scores] = {
    Kind.MULTILABEL: "multilabel",
    Kind.PROBABILITY: "probabilities",
    Kind.CLASS_WEIGHTS: "weights",
}
_MOST_BINS = 6  # PSPNet's pyramid, which the others follow, goes up to this.


def default_op(source: SemanticGraph) -> OutputOp:
    """An argmax, as in PaddleSeg, unless that would lose an alpha or overlapping classes."""
    return "none" if source.output.kind in (Kind.PROBABILITY, Kind.MULTILABEL) else "argmax"


def scores_of_copy(source: SemanticGraph) -> Scores | None:
    """What a copy's config must say of its scores, where the copy's graph may not show it."""
    return _SCORES.get(source.output.kind)


def write(
    source: SemanticGraph,
    body: SemanticGraph,
    op: OutputOp,
    normalize: Affine,
    fold: bool,
    path: Path,
) -> InputSpec:
    """Save `body`, which was made from `source`, once it has been seen to give the same results.

    Both still have their last Resize.
    """
    spec = body.input
    model = with_input(body.model, spec)
    if fold and not spec.takes_pixels:
        model, spec = fold_normalize(model, spec, normalize)
    editor = Editor(model)
    model = editor.to_model([_add_tail(editor, source, op)])
    model.producer_name = "segserve"
    results = _compare(model, spec, body.trials, source, op, normalize)
    _declare_output(model, spec, results)
    # The graph takes one copy of the weights, and the checker makes two more.
    source.trials.context.reserve(3 * lookup.weight_bytes(model))
    embed(model, body.trials.weights)
    try:
        onnx.checker.check_model(model)
    except onnx.checker.ValidationError as error:
        raise ModelError(f"the copy is not valid ONNX: {error}") from None
    onnx.save(model, path)
    return spec


def reshaped(source: SemanticGraph, shape: InputShape) -> SemanticGraph:
    """The same graph, declared for another input shape. `write` finds out whether that is right."""
    spec = source.input
    batch, channels, height, width = (side if side > 0 else None for side in shape)
    if channels not in (None, spec.channels):
        raise ModelError(
            f"--input-shape is N C H W, and this graph's C is {spec.channels}, not {channels}"
        )
    if _lacks_batch_axis(source):
        if batch not in (None, 1):
            raise ModelError("this graph's output has no batch axis; give --input-shape an N of 1")
        batch = 1
    if all(spec.fixed) and spec.fixed != (width, height) and _pools_to_bins(source.model):
        raise ModelError(
            f"the size {source.trial_size} is built into this network's adaptive pooling; "
            f"{lookup.REEXPORT_FIXED}"
        )
    spec = replace(spec, batch=batch, fixed=(width, height))
    model = with_input(source.model, spec)
    return replace(source, model=model, input=spec, trial_size=spec.fitted(source.trial_size))


def _pools_to_bins(model: Graph) -> bool:
    """Exporters write adaptive pooling as the kernel that gives its few bins at their one size."""
    pools = {
        node.output[0]
        for node in model.graph.node
        if node.op_type == "AveragePool" and max(lookup.attribute(node, "kernel_shape", [1])) > 2
    }
    values = onnx.shape_inference.infer_shapes(model, data_prop=True).graph.value_info
    sides = (
        {d.dim_value for d in v.type.tensor_type.shape.dim[2:]} for v in values if v.name in pools
    )
    return any(len(bins) == 1 and 0 < min(bins) <= _MOST_BINS for bins in sides)


def _add_tail(editor: Editor, source: SemanticGraph, op: OutputOp) -> str:
    value = editor.outputs[0]
    read = source.output
    if _lacks_batch_axis(source):
        value = _with_axis(editor, value, 0)
    if read.kind is Kind.LABELS or read.kind is Kind.MULTILABEL:
        if op == default_op(source):
            return value
        reason = (
            NO_SCORES if read.kind is Kind.LABELS else "would lose overlapping classes; use none"
        )
        raise ModelError(f"--output-op {op} {reason}")

    value = editor.add("Cast", value, to=TensorProto.FLOAT)
    if read.layout.endswith("C"):
        value = editor.add("Transpose", value, perm=[0, 3, 1, 2])
    elif source.rank < 4 and read.layout == "NCHW":
        value = _with_axis(editor, value, 1)
    fractions = bool(read.convert) or read.kind is Kind.PROBABILITY
    if op == "none":
        if read.convert:
            floor = np.array(1e-30)
            value = editor.add("Log", editor.add("Max", value, floor))
        return value
    if source.channels == 1:  # An ArgMax or Softmax needs two channels to mean anything.
        front = value if fractions else editor.add("Sigmoid", value)
        back = editor.add("Sub", np.array(1.0), front)
        value = editor.add("Concat", back, front, axis=1)
        fractions = True
    if op != "argmax" and not fractions:
        value = _softmax(editor, value)
    if op == "softmax":
        return value
    value = editor.add("ArgMax", value, axis=1, keepdims=0)
    return editor.add("Cast", value, to=TensorProto.INT32)


def _lacks_batch_axis(source: SemanticGraph) -> bool:
    return source.rank == 2 or source.output.layout in ("CHW", "HWC")


def _with_axis(editor: Editor, value: str, axis: int) -> str:
    if editor.opset < 13:
        return editor.add("Unsqueeze", value, axes=[axis])
    return editor.add("Unsqueeze", value, [axis])


def _softmax(editor: Editor, value: str) -> str:
    if editor.opset >= 13:
        return editor.add("Softmax", value, axis=1)
    # Before opset 13 a Softmax flattens every axis from its own on, so the classes go last.
    last = editor.add("Transpose", value, perm=[0, 2, 3, 1])
    return editor.add("Transpose", editor.add("Softmax", last, axis=3), perm=[0, 3, 1, 2])


def _compare(
    model: Graph,
    spec: InputSpec,
    trials: Trials,
    source: SemanticGraph,
    op: OutputOp,
    normalize: Affine,
) -> list[Array]:
    """Run the copy beside the source, at two sizes where it claims to take any."""
    free = with_input(source.model, replace(source.input, batch=None, fixed=(None, None)))
    try:
        ours, theirs = trials.open(model), source.trials.open(free)
    except ModelError:  # The source loads, so only the new shape can be at fault.
        raise ModelError(
            f"the size {source.trial_size} is built into this network; {lookup.REEXPORT_FIXED}"
        ) from None

    def run_source(size: Size) -> Array:
        tensor = source.input.tensor(spec.test_image(size), normalize)
        return output_spec.planes(theirs({source.input.name: tensor})[0], source.output.layout)

    start = source.trial_size
    results = []
    usual = run_source(start).shape[1:]
    for size in dict.fromkeys(map(spec.fitted, (start, Size(start.width + 64, start.height + 64)))):
        try:
            cells = run_source(size)
            results.append(ours({spec.name: spec.tensor(spec.test_image(size), normalize)})[0])
        except ModelError as error:
            if results and spec.fixed == source.input.fixed:
                continue  # The source cannot run this size either.
            raise ModelError(
                f"the network cannot run at {size} ({error}); {lookup.REEXPORT_FIXED}"
            ) from None
        if spec.fixed != source.input.fixed and any(
            now == before and abs(side - was) * before >= was
            for now, before, side, was in zip(
                cells.shape[1:], usual, size.shape, start.shape, strict=True
            )
        ):
            raise ModelError(
                f"the size {start} is built into this network; {lookup.REEXPORT_FIXED}"
            )
        untouched = source.output.kind in (Kind.LABELS, Kind.MULTILABEL)
        got = output_spec.planes(results[-1], source.output.layout if untouched else "NCHW")
        verify.require_same(got, _expected(cells, source, op), as_labels="argmax" in op)
    return results


def _expected(cells: Array, source: SemanticGraph, op: OutputOp) -> Array:
    read = source.output
    if read.kind in (Kind.LABELS, Kind.MULTILABEL):
        return cells
    cells = cells.astype(np.float32)
    cells = read.convert(cells) if read.convert else cells
    if op == "none":
        return cells
    if len(cells) == 1:
        front = cells if read.kind is Kind.PROBABILITY else sigmoid(cells)
        cells = np.concatenate([1 - front, front])
    elif op == "softmax":
        cells = softmax(cells)
    return cells if op == "softmax" else argmax(cells)[None]


def _declare_output(model: Graph, spec: InputSpec, results: list[Array]) -> None:
    first = results[0]
    known = all(spec.fixed) or len(results) > 1
    sides = [
        side if known and all(r.shape[axis] == side for r in results) else f"out_{axis}"
        for axis, side in enumerate(first.shape)
    ]
    kind = helper.np_dtype_to_tensor_dtype(first.dtype)
    output = model.graph.output[0]
    output.CopyFrom(
        helper.make_tensor_value_info(output.name, kind, [spec.batch or "N", *sides[1:]])
    )
