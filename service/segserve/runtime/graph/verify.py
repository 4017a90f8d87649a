"""Checks of a rewritten graph against the original."""

from dataclasses import dataclass

import numpy as np
from onnx import ModelProto, helper, numpy_helper

from segserve.errors import ModelError
from segserve.imaging.arrays import Array, argmax, clipped_log, sigmoid, softmax
from segserve.imaging.resampler import Resampler1D
from segserve.imaging.scores import LazyResize
from segserve.predictors.semantic.graph import output_spec
from segserve.predictors.semantic.graph.tail import QUANTIZERS, Tail
from segserve.runtime.graph.lookup import Graph
from segserve.runtime.trials import Trials

_CHANNELS = 5
_ACTIVATIONS = {
    "Softmax": softmax,
    "LogSoftmax": lambda values: clipped_log(softmax(values)),
    "Sigmoid": sigmoid,
}


@dataclass(frozen=True)
class Tolerance:
    """How far rounding may take a graph's result from another's."""

    relative: float = 5e-3
    """A score may move by this share of the largest score, or by `absolute` if that is more."""
    absolute: float = 5e-3
    agreement: float = 0.998
    """The share of labels that must stay. Rounding can flip one where two classes tie."""


def require_same(
    ours: Array,
    theirs: Array,
    tolerance: Tolerance = Tolerance(),
    as_labels: bool = False,
    whose: str = "the original's",
) -> None:
    """Integers are always compared as labels."""
    if ours.shape != theirs.shape:
        raise ModelError(f"the result has shape {ours.shape}, and {whose} {theirs.shape}")
    if as_labels or theirs.dtype.kind != "f":
        if (agreement := float(np.mean(ours == theirs))) < tolerance.agreement:
            raise ModelError(f"only {agreement:.2%} of labels equal {whose}")
        return
    gap = float(np.abs(ours.astype(np.float32, copy=False) - theirs).max())
    largest = float(np.abs(theirs).max())
    if not gap <= max(tolerance.relative * largest, tolerance.absolute):
        raise ModelError(
            f"scores differ from {whose}, which reach {largest:.3g}, by up to {gap:.3g}"
        )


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
    shape, axis = list(cells.shape), 1 if layout == "NCHW" else 3
    if len(shape) == 4 and shape[axis] > _CHANNELS:
        if tail.alignment and sides[0].dtype.kind == "i" and len(sides[0]) == 4:
            sides[0][axis] += _CHANNELS - shape[axis]
        shape[axis] = _CHANNELS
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
        helper.make_node("Identity", [through], node.output) if node.op_type in QUANTIZERS else node
        for through, node in tail.links
    )
    piece.graph.output.add(name=tail.output)
    theirs = trials.open(piece)({tail.source: scores})[0]

    ours: Array = output_spec.planes(scores, layout).astype(np.float32)
    if tail.alignment:
        across, down = (
            Resampler1D.linear(length, step.pixels, step.alignment, step.scale)
            for length, step in zip(
                ours.shape[:0:-1],
                output_spec.upsample(ours, sides[0], layout, tail.alignment),
                strict=True,
            )
        )
        ours = LazyResize(ours, down, across).values()
    if tail.activation:
        ours = _ACTIVATIONS[tail.activation](ours)
    if threshold and "Greater" in tail.ops:
        ours = (ours if tail.activation else sigmoid(ours)) > threshold
    ours = argmax(ours)[None] if "ArgMax" in tail.ops else ours
    readings = (output_spec.planes(theirs, each) for each in output_spec.LAYOUTS)
    theirs = next((planes for planes in readings if planes.shape == ours.shape), theirs)
    require_same(ours, theirs, as_labels=tail.decides)


def provider_difference(ours: Array, theirs: Array, exact: bool, ordered: bool) -> str | None:
    """How a provider's output differs from the CPU's by more than rounding explains, if it does."""
    if ours.shape != theirs.shape:
        return f"its shape is {list(ours.shape)}, not {list(theirs.shape)}" if ordered else None
    if not ours.size:
        return None
    if theirs.dtype.kind != "f":
        same = float(np.mean(ours == theirs))
        return (
            f"{same:.1%} of labels agree" if ordered and same < (0.99 if exact else 0.9) else None
        )
    ours, theirs = (np.clip(x.astype(np.float32), -1e15, 1e15) for x in (ours, theirs))
    if not ordered:
        ours, theirs = np.sort(ours, axis=None), np.sort(theirs, axis=None)
    error, spread, size = (
        float(np.sqrt(np.mean(x**2))) for x in (ours - theirs, theirs - theirs.mean(), theirs)
    )
    allowed = 0.01 * spread + 1e-3 * size if exact and ordered else 0.2 * spread + 0.02 * size
    return (
        None
        if error <= allowed + 1e-5
        else f"scores that spread by {spread:.3g} differ by {error:.3g}"
    )
