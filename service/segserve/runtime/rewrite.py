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
from segserve.imaging.legend import Kind
from segserve.imaging.recipe import Affine
from segserve.runtime import check, graph, reader, session
from segserve.runtime.analysis import Analysis, opset_of
from segserve.runtime.graph import Graph
from segserve.runtime.port import Port, fold_normalize, with_input

OutputOp = Literal["argmax", "softmax", "none", "softmax_argmax"]
Shape = tuple[int, int, int, int]  # N, C, H, W; -1 is any


def default_op(source: Analysis) -> OutputOp:
    """PaddleSeg's own, except where it would lose what the model is for."""
    return "none" if source.reader.kind in (Kind.PROBABILITY, Kind.MULTILABEL) else "argmax"


def write(
    source: Analysis, op: OutputOp, shape: Shape | None, normalize: Affine, fold: bool, path: Path
) -> Port:
    """`source` still has its last Resize. The copy is checked before it is saved."""
    model = graph.ending_at(source.model, [source.model.graph.output[0].name])
    model.producer_name = "segserve"
    port = _reshaped(source.port, shape) if shape else source.port
    with_input(model, port)
    if fold and not port.takes_pixels:
        port = fold_normalize(model, port, normalize)
    model.graph.output[0].name = _add_tail(model, source, op)
    results = _compare(model, port, source, op, normalize)
    _declare_output(model, port, results)
    try:
        onnx.checker.check_model(model)
    except onnx.checker.ValidationError as error:
        raise ModelError(f"the copy is not valid ONNX: {error}") from None
    onnx.save(model, path)
    return port


def _reshaped(port: Port, shape: Shape) -> Port:
    batch, channels, height, width = (side if side > 0 else None for side in shape)
    if channels not in (None, port.channels):
        raise ModelError(
            f"--input-shape is N C H W, and this graph's C is {port.channels}, not {channels}"
        )
    return replace(port, batch=batch, fixed=(width, height))


def _add_tail(model: Graph, source: Analysis, op: OutputOp) -> str:
    value, read = str(model.graph.output[0].name), source.reader
    if read.kind is Kind.LABELS or read.kind is Kind.MULTILABEL:
        if op == default_op(source):
            return value
        reason = (
            NO_SCORES if read.kind is Kind.LABELS else "would lose overlapping classes; use none"
        )
        raise ModelError(f"--output-op {op} {reason}")

    value = graph.append(model, "Cast", [value], to=TensorProto.FLOAT)
    if read.layout == "NHWC":
        value = graph.append(model, "Transpose", [value], perm=[0, 3, 1, 2])
    elif source.rank == 3:
        value = _with_channel_axis(model, value)
    fractions = bool(read.to_logits) or read.kind is Kind.PROBABILITY
    if op == "none":
        if read.to_logits:
            floor = graph.add_constant(model, np.array(1e-30, np.float32))
            value = graph.append(model, "Log", [graph.append(model, "Max", [value, floor])])
        return value
    if source.channels == 1:  # an ArgMax or Softmax over one channel says nothing, so make it two
        front = value if fractions else graph.append(model, "Sigmoid", [value])
        back = graph.append(
            model, "Sub", [graph.add_constant(model, np.array(1, np.float32)), front]
        )
        value, fractions = graph.append(model, "Concat", [back, front], axis=1), True
    if op != "argmax" and not fractions:
        value = _softmax(model, value)
    if op == "softmax":
        return value
    value = graph.append(model, "ArgMax", [value], axis=1, keepdims=0)
    return graph.append(model, "Cast", [value], to=TensorProto.INT32)


def _with_channel_axis(model: Graph, value: str) -> str:
    if opset_of(model) < 13:
        return graph.append(model, "Unsqueeze", [value], axes=[1])
    return graph.append(
        model, "Unsqueeze", [value, graph.add_constant(model, np.array([1], np.int64))]
    )


def _softmax(model: Graph, value: str) -> str:
    if opset_of(model) >= 13:
        return graph.append(model, "Softmax", [value], axis=1)
    # Before opset 13 a Softmax flattens every axis from its own on, so the classes go last.
    last = graph.append(model, "Transpose", [value], perm=[0, 2, 3, 1])
    return graph.append(
        model, "Transpose", [graph.append(model, "Softmax", [last], axis=3)], perm=[0, 3, 1, 2]
    )


def _compare(
    model: Graph, port: Port, source: Analysis, op: OutputOp, normalize: Affine
) -> list[Array]:
    """Run the copy beside the source, at two sizes where it claims to take any."""
    free = graph.ending_at(source.model, [source.model.graph.output[0].name])
    with_input(free, replace(source.port, batch=None, fixed=(None, None)))
    try:
        ours, theirs = session.trial(model), session.trial(free)
    except ModelError:  # the source loads, so only the new shape can be at fault
        raise ModelError(
            f"the size {source.probe} is built into this network; {graph.REEXPORT_FIXED}"
        ) from None

    def run_source(size: Size) -> Array:
        tensor = source.port.tensor(port.test_card(size), normalize)
        return reader.planes(theirs({source.port.name: tensor})[0], source.reader.layout)

    probe, results = source.probe, []
    usual = run_source(probe).shape[1:]
    for size in dict.fromkeys(map(port.fitted, (probe, Size(probe.width + 64, probe.height + 64)))):
        try:
            cells = run_source(size)
            results.append(ours({port.name: port.tensor(port.test_card(size), normalize)})[0])
        except ModelError as error:
            if results and port.fixed == source.port.fixed:
                continue  # the source is just as choosy
            raise ModelError(
                f"the network cannot run at {size} ({error}); {graph.REEXPORT_FIXED}"
            ) from None
        if port.fixed != source.port.fixed and any(
            now == before and abs(side - was) * before >= was
            for now, before, side, was in zip(
                cells.shape[1:], usual, size.shape, probe.shape, strict=True
            )
        ):
            raise ModelError(f"the size {probe} is built into this network; {graph.REEXPORT_FIXED}")
        untouched = source.reader.kind in (Kind.LABELS, Kind.MULTILABEL)
        got = reader.planes(results[-1], source.reader.layout if untouched else "NCHW")
        (check.same_labels if "argmax" in op else check.same_scores)(
            got, _expected(cells, source, op)
        )
    return results


def _expected(cells: Array, source: Analysis, op: OutputOp) -> Array:
    read = source.reader
    if read.kind in (Kind.LABELS, Kind.MULTILABEL):
        return cells
    cells = cells.astype(np.float32)
    cells = read.to_logits(cells) if read.to_logits else cells
    if op == "none":
        return cells
    if len(cells) == 1:
        front = cells if read.kind is Kind.PROBABILITY else sigmoid(cells)
        cells = np.concatenate([1 - front, front])
    elif op == "softmax":
        cells = softmax(cells)
    return cells if op == "softmax" else argmax(cells)[None]


def _declare_output(model: Graph, port: Port, results: list[Array]) -> None:
    first = results[0]
    known = all(port.fixed) or len(results) > 1
    sides = [
        side if known and all(r.shape[axis] == side for r in results) else f"out_{axis}"
        for axis, side in enumerate(first.shape)
    ]
    kind = helper.np_dtype_to_tensor_dtype(first.dtype)
    output = model.graph.output[0]
    output.CopyFrom(
        helper.make_tensor_value_info(output.name, kind, [port.batch or "N", *sides[1:]])
    )
