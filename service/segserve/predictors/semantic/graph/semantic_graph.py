"""The trials of a semantic graph, which show where its scores are and what they mean."""

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from onnx import TensorProto

from segserve.configs.config import Scores
from segserve.errors import ModelError
from segserve.geometry import Margins
from segserve.imaging.arrays import Array, clipped_log, logit
from segserve.imaging.preprocess.preprocessor import Affine
from segserve.predictors.semantic.graph import behaviour, output_spec
from segserve.predictors.semantic.graph.behaviour import (
    ask_for_other_output,
    check_picture,
    finest_output,
)
from segserve.predictors.semantic.graph.output_spec import Kind, OutputLayout, OutputSpec
from segserve.predictors.semantic.graph.sizes import size_rule
from segserve.predictors.semantic.graph.tail import (
    Tail,
    before_scaling,
    check_tail,
    ends_in,
    find_tail,
    is_logarithm,
)
from segserve.runtime.graph import lookup, verify
from segserve.runtime.graph.editor import Editor, ending_at
from segserve.runtime.graph.image_graph import (
    ImageGraph,
    InputHints,
    Trial,
    first_trial,
    with_batch_axis,
)
from segserve.runtime.graph.lookup import Graph
from segserve.runtime.input_spec import fold_normalize, lacks_batch_axis
from segserve.runtime.trials import Trials

MAX_CLASSES = 65_535
_LARGE_SIDE = 512
_OVERSHOOT = 0.25  # A resize or a linear last layer can take a probability this far past 0 or 1.


@dataclass(frozen=True)
class OutputHints:
    """What the config files say of a graph's output. Where the graph says otherwise, it wins."""

    name: str | None = None
    scores: Scores | None = None
    classes: int | None = None
    threshold: float | None = None
    """Given this, a comparison with it at the end of the graph is cut off too."""
    margins: Margins | None = None
    """These are not measured, where they are given."""


@dataclass(frozen=True)
class SemanticGraph(ImageGraph):
    """A semantic model's graph, as it will be served."""

    output: OutputSpec
    tail: Tail
    """The nodes that were cut off the end."""
    rank: int
    channels: int
    """The output has this many channels, and `rank` axes."""
    ambiguity: str | None = None
    """What the graph leaves open about its output, and how to settle it."""

    def describe(self) -> dict[str, Any]:
        return {"scores": self.output.kind.value, "cut": self.tail.ops} | super().describe()


def try_semantic_graph(
    model: Graph,
    hints: InputHints,
    trials: Trials,
    stated: OutputHints = OutputHints(),
    cut_resize: bool = True,
) -> SemanticGraph:
    """Run trials of a graph, to learn what it gives and how much of its tail can be cut off."""
    lookup.refuse_known_faults(model)
    if lacks_batch_axis(model):
        model = with_batch_axis(Editor(model).to_model())
    ambiguity = None
    if stated.name:
        output = lookup.output_named(model.graph, stated.name)
    else:
        output, ambiguity = finest_output(model, hints, trials, stated.classes)
    declared = next(value for value in model.graph.output if value.name == output)
    output = before_scaling(model.graph, output)
    tail = find_tail(model.graph, output, lookup.opset_of(model), stated.threshold is not None)
    if not (tail.decides or tail.quantized) and not _is_float(declared.type.tensor_type.elem_type):
        tail = Tail(output)
    tails = []  # The longest cut comes first.
    if cut_resize and tail.alignment:
        tails.append(tail)
    if tail.without_resize().links:
        tails.append(tail.without_resize())

    notes: list[str] = []
    for tail in tails:
        try:
            found = _try_cut(model, tail, hints, trials, stated)
            break
        except ModelError as error:
            notes.append(f"kept {tail.ops[0]} in the graph, since a cut before it failed: {error}")
    else:
        found = _try_cut(model, Tail(output), hints, trials, stated)
    return replace(found, notes=tuple(notes), ambiguity=ambiguity or found.ambiguity)


def _is_float(element_type: int) -> bool:
    floats = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.DOUBLE)
    return element_type in floats or element_type == TensorProto.UNDEFINED


def _try_cut(
    model: Graph, tail: Tail, hints: InputHints, trials: Trials, stated: OutputHints
) -> SemanticGraph:
    """Cut the tail off, run what is left, and check that we can do the tail's work."""
    trial = first_trial(ending_at(model, [tail.source, *tail.side_inputs]), hints, trials)
    first = trial.outputs[0]
    layout = output_spec.layout_of(first, trial.input, trial.size)
    try:
        check_picture(model, trial, tail, layout)
    except ModelError:
        # A graph that crops a wide rim leaves little or nothing of a small input.
        is_table = first.size and first.ndim < 4 and first.dtype.kind == "f"
        if not is_table and not all(trial.input.fixed) and max(trial.size) < _LARGE_SIDE:
            with suppress(ModelError):
                return _try_cut(model, tail, replace(hints, least_side=_LARGE_SIDE), trials, stated)
        raise
    values = output_spec.planes(first, layout)
    if np.isnan(values).any():
        raise ModelError("the graph gives NaN for a test image; check its weights, mean and std")
    if len(values) > MAX_CLASSES:
        raise ModelError(f"the graph has {len(values)} classes, and the most is {MAX_CLASSES}")

    single = len(values) == 1
    ambiguity = None
    after_sigmoid = ends_in(model.graph, tail.source, "Sigmoid")
    if not tail.links and (values.dtype.kind != "f" or ends_in(model.graph, tail.source, "ArgMax")):
        if not single:
            raise ModelError(
                f"the graph's output is {values.dtype} {list(first.shape)}, which is neither "
                f"labels nor float scores; {ask_for_other_output(model)}"
            )
        count = _label_count(model, tail.source, values, hints, trials, stated)
        read = OutputSpec(Kind.LABELS, count, layout)
    elif (
        tail.activation == "Sigmoid"
        and not tail.decides
        and (stated.scores == "probabilities" or (single and not stated.scores))
    ):
        # Probabilities are resized as they are.
        return _try_cut(model, tail.after("Sigmoid"), hints, trials, stated)
    elif single and tail.quantized and not (tail.activation or tail.decides or after_sigmoid):
        # A quantiser drops a Clip and lets its own range do the work, so that range must stay.
        return _try_cut(model, Tail(tail.output), hints, trials, stated)
    elif single:
        kind, ambiguity = _one_channel(model, tail, trial, values, stated.scores)
        read = OutputSpec(kind, 2, layout, tail.alignment)
    else:
        read = _many_channels(model, tail, values, stated.scores, layout)
        if read.convert and tail.alignment:  # A logarithm does not commute with the Resize.
            return _try_cut(model, tail.without_resize(), hints, trials, stated)
        shown = stated.scores or tail.activation or tail.decides or read.convert
        if not shown and not trial.input.takes_pixels and _is_bounded(trial, values):
            ambiguity = (
                f"the graph's {len(values)} channels stay within 0 and 1 but do not sum to 1, so "
                "they may be classes that overlap or that compete; "
                + _ask_for_scores("multilabel", "weights")
            )
    if tail.links:
        check_tail(model, tail, trial.outputs, layout, trials, stated.threshold)
    resize_target = tail.side_inputs[:1] if tail.alignment else []
    cut = ending_at(model, [tail.source, *resize_target])
    rule, misplaced = size_rule(cut, trial, tail, layout, stated.margins)
    spec = replace(trial.input, sizes=rule)
    found = SemanticGraph(cut, trial.trials, spec, trial.size, read, tail, first.ndim, len(values))
    return replace(found, ambiguity=ambiguity or misplaced)


def _one_channel(
    model: Graph, tail: Tail, trial: Trial, values: Array, hint: Scores | None
) -> tuple[Kind, str | None]:
    """Whether one channel is a probability or a logit, and why that is in doubt, if it is."""
    seen = f"on a test image the graph's output runs from {values.min():.3g} to {values.max():.3g}"
    if ends_in(model.graph, tail.source, "Sigmoid"):
        return Kind.PROBABILITY, None
    if hint == "probabilities" and not tail.activation:
        if behaviour.within_0_and_1(values, 2 * _OVERSHOOT):
            return Kind.PROBABILITY, None
        return Kind.PROBABILITY, (
            f"{seen}, so it is not the probability that the config says; export it on the scale of "
            "0 to 1, or if it is a logit, " + _ask_for_scores("logits")
        )
    if not hint and is_logarithm(model.graph, tail.source):
        return Kind.BINARY_LOGIT, (
            "the graph gives the logarithm of one class's probability; export the probability "
            "itself, or every class"
        )
    if hint or tail.activation or tail.decides or values.min() < -_OVERSHOOT:
        return Kind.BINARY_LOGIT, None
    if _is_bounded(trial, values):
        return Kind.PROBABILITY, None
    return Kind.BINARY_LOGIT, (
        f"{seen}, so it may be a logit or a probability; "
        + _ask_for_scores("logits", "probabilities")
    )


def _is_bounded(trial: Trial, values: Array) -> bool:
    return behaviour.within_0_and_1(values) and behaviour.is_bounded(
        lambda tensor: trial.run({trial.input.name: tensor})[0], trial.tensor
    )


def _ask_for_scores(*choices: Scores) -> str:
    keys = " or ".join(f"scores: {choice}" for choice in choices)
    flags = " or ".join(f"--scores {choice}" for choice in choices)
    return f"write {keys} in serve.yaml, or give segserve add {flags}"


def _many_channels(
    model: Graph, tail: Tail, values: Array, hint: Scores | None, layout: OutputLayout
) -> OutputSpec:
    channels = len(values)
    after_sigmoid = bool(ends_in(model.graph, tail.source, "Sigmoid"))
    independent = (after_sigmoid or tail.activation == "Sigmoid") and "ArgMax" not in tail.ops
    if hint == "multilabel" or (independent and not hint):
        return OutputSpec(
            Kind.MULTILABEL, channels, layout, tail.alignment, logit if after_sigmoid else None
        )
    if hint == "weights":
        return OutputSpec(Kind.CLASS_WEIGHTS, channels, layout, tail.alignment)
    # Each probability of an int8 graph may be half a step out.
    tolerance = max(5e-3, min(0.25, channels / 500))
    sums = values.sum(axis=0, dtype=np.float32)
    # Some exporters give probabilities in per cent, or on the scale of bytes.
    whole = any(np.abs(sums / total - 1).max() < tolerance for total in (1, 100, 255))
    fractions = values.min() >= 0 and (hint == "probabilities" or (whole and not hint))
    convert = clipped_log if fractions and not tail.activation else None
    kind = Kind.BINARY_LOGIT if channels == 2 else Kind.CLASS_LOGITS
    return OutputSpec(kind, channels, layout, tail.alignment, convert)


def _label_count(
    model: Graph, output: str, labels: Array, hints: InputHints, trials: Trials, stated: OutputHints
) -> int:
    """The class count of a graph whose scores are out of reach."""
    known = 2 if labels.dtype == bool else 0
    node = ends_in(model.graph, output, "ArgMax")
    if node and not known:
        (shape,) = first_trial(ending_at(model, node.input[:1], "Shape"), hints, trials).outputs
        known = max(2, int(shape[lookup.attribute(node, "axis", 0)]))
    if stated.classes or known:
        return max(stated.classes or 0, known)
    return min(
        MAX_CLASSES, max(output_spec.DEFAULT_LABEL_COUNT, 1 << int(labels.max()).bit_length())
    )


def with_folded_normalize(graph: SemanticGraph, normalize: Affine) -> SemanticGraph:
    """The same network, taking uint8 NHWC. Raises where its results differ."""
    if graph.input.takes_pixels:
        return graph
    model, spec = fold_normalize(graph.model, graph.input, normalize)
    folded = replace(graph, model=model, input=spec)
    image = graph.input.test_image(graph.trial_size)
    ours, theirs = (
        each.trials.open(each.model)({each.input.name: each.input.tensor(image, normalize)})[0]
        for each in (folded, graph)
    )
    verify.require_same(ours, theirs, as_labels=graph.output.kind is Kind.LABELS)
    return folded
