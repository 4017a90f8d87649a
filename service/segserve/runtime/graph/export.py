"""A graph with another head or tail, for any ONNX runtime."""

from dataclasses import replace
from pathlib import Path
from typing import Literal

import numpy as np
import onnx
from onnx import TensorProto, helper

from segserve.errors import NO_SCORES, ModelError
from segserve.geometry import Size
from segserve.imaging.arrays import Array, argmax, sigmoid, softmax
from segserve.imaging.classes import Kind
from segserve.imaging.preprocess.preprocessor import Affine
from segserve.runtime import output_spec
from segserve.runtime.graph import edit, files, verify
from segserve.runtime.graph.analysis import Analysis
from segserve.runtime.graph.edit import Graph
from segserve.runtime.input_spec import InputSpec, fold_normalize, with_input
from segserve.runtime.trials import Trials

OutputOp = Literal["argmax", "softmax", "none", "softmax_argmax"]
Shape = tuple[int, int, int, int]  # N, C, H, W; -1 is any
_MOST_BINS = 6  # PSPNet's pyramid, which the others follow, goes up to this.


def default_op(source: Analysis) -> OutputOp:
    """PaddleSeg's own, except where it would lose what the model is for."""
    return "none" if source.output.kind in (Kind.PROBABILITY, Kind.MULTILABEL) else "argmax"


def write(
    source: Analysis, body: Analysis, op: OutputOp, normalize: Affine, fold: bool, path: Path
) -> InputSpec:
    """Save `body`, which was made from `source`, once it has been seen to give the same results.

    Both still have their last Resize.
    """
    model = edit.ending_at(body.model, [body.model.graph.output[0].name])
    model.producer_name = "segserve"
    spec = body.input
    with_input(model, spec)
    if fold and not spec.takes_pixels:
        spec = fold_normalize(model, spec, normalize)
    model.graph.output[0].name = _add_tail(model, source, op)
    results = _compare(model, spec, body.trials, source, op, normalize)
    _declare_output(model, spec, results)
    files.embed(model, body.trials.weights)
    source.trials.context.reserve(edit.weight_bytes(model))  # The checker makes two more copies.
    try:
        onnx.checker.check_model(model)
    except onnx.checker.ValidationError as error:
        raise ModelError(f"the copy is not valid ONNX: {error}") from None
    onnx.save(model, path)
    return spec


def reshaped(source: Analysis, shape: Shape) -> Analysis:
    """The same graph, declared for another input shape. `write` finds out whether that is right."""
    spec = source.input
    batch, channels, height, width = (side if side > 0 else None for side in shape)
    if channels not in (None, spec.channels):
        raise ModelError(
            f"--input-shape is N C H W, and this graph's C is {spec.channels}, not {channels}"
        )
    if all(spec.fixed) and spec.fixed != (width, height) and _pools_to_bins(source.model):
        raise ModelError(
            f"the size {source.probe} is built into this network's adaptive pooling; {edit.REEXPORT_FIXED}"
        )
    spec = replace(spec, batch=batch, fixed=(width, height))
    model = edit.ending_at(source.model, [source.model.graph.output[0].name])
    with_input(model, spec)
    return replace(source, model=model, input=spec, probe=spec.fitted(source.probe))


def _pools_to_bins(model: Graph) -> bool:
    """Exporters write adaptive pooling as the kernel that gives its few bins at their one size."""
    pools = {
        node.output[0]
        for node in model.graph.node
        if node.op_type == "AveragePool" and max(edit.attribute(node, "kernel_shape", [1])) > 2
    }
    values = onnx.shape_inference.infer_shapes(model, data_prop=True).graph.value_info
    sides = (
        {d.dim_value for d in v.type.tensor_type.shape.dim[2:]} for v in values if v.name in pools
    )
    return any(len(bins) == 1 and 0 < min(bins) <= _MOST_BINS for bins in sides)


def _add_tail(model: Graph, source: Analysis, op: OutputOp) -> str:
    value, read = str(model.graph.output[0].name), source.output
    if read.kind is Kind.LABELS or read.kind is Kind.MULTILABEL:
        if op == default_op(source):
            return value
        reason = (
            NO_SCORES if read.kind is Kind.LABELS else "would lose overlapping classes; use none"
        )
        raise ModelError(f"--output-op {op} {reason}")

    value = edit.append(model, "Cast", [value], to=TensorProto.FLOAT)
    if read.layout == "NHWC":
        value = edit.append(model, "Transpose", [value], perm=[0, 3, 1, 2])
    elif source.rank == 3:
        value = _with_channel_axis(model, value)
    fractions = bool(read.convert) or read.kind is Kind.PROBABILITY
    if op == "none":
        if read.convert:
            floor = edit.add_constant(model, np.array(1e-30, np.float32))
            value = edit.append(model, "Log", [edit.append(model, "Max", [value, floor])])
        return value
    if source.channels == 1:  # An ArgMax or Softmax needs two channels to mean anything.
        front = value if fractions else edit.append(model, "Sigmoid", [value])
        back = edit.append(model, "Sub", [edit.add_constant(model, np.array(1, np.float32)), front])
        value, fractions = edit.append(model, "Concat", [back, front], axis=1), True
    if op != "argmax" and not fractions:
        value = _softmax(model, value)
    if op == "softmax":
        return value
    value = edit.append(model, "ArgMax", [value], axis=1, keepdims=0)
    return edit.append(model, "Cast", [value], to=TensorProto.INT32)


def _with_channel_axis(model: Graph, value: str) -> str:
    if edit.opset_of(model) < 13:
        return edit.append(model, "Unsqueeze", [value], axes=[1])
    return edit.append(
        model, "Unsqueeze", [value, edit.add_constant(model, np.array([1], np.int64))]
    )


def _softmax(model: Graph, value: str) -> str:
    if edit.opset_of(model) >= 13:
        return edit.append(model, "Softmax", [value], axis=1)
    # Before opset 13 a Softmax flattens every axis from its own on, so the classes go last.
    last = edit.append(model, "Transpose", [value], perm=[0, 2, 3, 1])
    return edit.append(
        model, "Transpose", [edit.append(model, "Softmax", [last], axis=3)], perm=[0, 3, 1, 2]
    )


def _compare(
    model: Graph, spec: InputSpec, trials: Trials, source: Analysis, op: OutputOp, normalize: Affine
) -> list[Array]:
    """Run the copy beside the source, at two sizes where it claims to take any."""
    free = edit.ending_at(source.model, [source.model.graph.output[0].name])
    with_input(free, replace(source.input, batch=None, fixed=(None, None)))
    try:
        ours, theirs = trials.open(model), source.trials.open(free)
    except ModelError:  # The source loads, so only the new shape can be at fault.
        raise ModelError(
            f"the size {source.probe} is built into this network; {edit.REEXPORT_FIXED}"
        ) from None

    def run_source(size: Size) -> Array:
        tensor = source.input.tensor(spec.test_image(size), normalize)
        return output_spec.planes(theirs({source.input.name: tensor})[0], source.output.layout)

    probe, results = source.probe, []
    usual = run_source(probe).shape[1:]
    for size in dict.fromkeys(map(spec.fitted, (probe, Size(probe.width + 64, probe.height + 64)))):
        try:
            cells = run_source(size)
            results.append(ours({spec.name: spec.tensor(spec.test_image(size), normalize)})[0])
        except ModelError as error:
            if results and spec.fixed == source.input.fixed:
                continue  # The source cannot run this size either.
            raise ModelError(
                f"the network cannot run at {size} ({error}); {edit.REEXPORT_FIXED}"
            ) from None
        if spec.fixed != source.input.fixed and any(
            now == before and abs(side - was) * before >= was
            for now, before, side, was in zip(
                cells.shape[1:], usual, size.shape, probe.shape, strict=True
            )
        ):
            raise ModelError(f"the size {probe} is built into this network; {edit.REEXPORT_FIXED}")
        untouched = source.output.kind in (Kind.LABELS, Kind.MULTILABEL)
        got = output_spec.planes(results[-1], source.output.layout if untouched else "NCHW")
        (verify.same_labels if "argmax" in op else verify.same_scores)(
            got, _expected(cells, source, op)
        )
    return results


def _expected(cells: Array, source: Analysis, op: OutputOp) -> Array:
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
