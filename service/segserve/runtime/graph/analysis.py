"""What a graph is, learnt by running it: its input, where its logits are, and what they mean."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from segserve.errors import ModelError
from segserve.geometry import Size
from segserve.imaging.arrays import Array, clipped_log, logit
from segserve.imaging.classes import Kind
from segserve.imaging.preprocess.preprocessor import Affine
from segserve.runtime import output_spec
from segserve.runtime.graph import edit, verify
from segserve.runtime.graph.edit import Graph
from segserve.runtime.graph.tail import Tail, ends_in, find_tail
from segserve.runtime.input_spec import InputSpec, Layout, fold_normalize, possible_inputs
from segserve.runtime.output_spec import OutputSpec
from segserve.runtime.trials import Trials

Scores = Literal["logits", "probabilities", "multilabel"]
_SMALL = Size(192, 128)
_COMMON = (Size(512, 512), Size(1024, 512), Size(224, 224), Size(513, 513))
MAX_CLASSES = 65_535


@dataclass(frozen=True)
class Hints:
    """What the config files say of a graph. Where the graph itself says otherwise, it wins."""

    output: str | None = None
    scores: Scores | None = None
    classes: int | None = None
    sizes: Sequence[Size] = ()
    most_pixels: float = math.inf
    normalize: Callable[[int], Affine] = lambda channels: Affine.of((), channels)


@dataclass(frozen=True)
class Analysis:
    """A graph as it will be served."""

    model: Graph
    trials: Trials
    """Runs the graph, and holds its large weights."""
    input: InputSpec
    output: OutputSpec
    tail: Tail
    """The nodes that were cut off the end."""
    probe: Size
    """An input size that runs."""
    rank: int
    channels: int
    """The output's channels, as `rank` is the output's rank."""
    notes: tuple[str, ...] = ()

    def describe(self) -> dict[str, Any]:
        return {"scores": self.output.kind.value, "cut": self.tail.ops, "notes": list(self.notes)}


def opset_of(model: Graph) -> int:
    return next((int(o.version) for o in model.opset_import if o.domain in ("", "ai.onnx")), 1)


def analyse(model: Graph, hints: Hints, trials: Trials, cut_resize: bool = True) -> Analysis:
    edit.refuse_known_faults(model)
    output = edit.output_named(model.graph, hints.output)
    tail = find_tail(model.graph, output, opset_of(model))
    declared = next(value for value in model.graph.output if value.name == output)
    if "ArgMax" not in tail.ops and not _is_float(declared.type.tensor_type.elem_type):
        tail = Tail(output)
    tails = [tail] if cut_resize and tail.alignment else []
    tails += [tail.without_resize()] if tail.without_resize().links else []

    notes: list[str] = []
    for tail in tails:
        try:
            return replace(_examine(model, tail, hints, trials), notes=tuple(notes))
        except ModelError as error:
            notes.append(f"kept {tail.ops[0]} in the graph, since a cut before it failed: {error}")
    return replace(_examine(model, Tail(output), hints, trials), notes=tuple(notes))


def _is_float(element_type: int) -> bool:
    return element_type in (0, 1, 10, 11)  # undeclared, float, float16, double


def _probe(model: Graph, hints: Hints, trials: Trials) -> tuple[InputSpec, Size, list[Array]]:
    """Run on the first input that the graph takes, small where it may be."""
    run, failures = trials.open(model), []
    for spec in possible_inputs(model):
        for size in dict.fromkeys(map(spec.fitted, (_SMALL, *hints.sizes, *_COMMON))):
            if size.pixels > hints.most_pixels and size != _SMALL:
                failures.append(f"{size}: it is over max_network_megapixels")
                continue
            tensor = spec.tensor(spec.test_image(size), hints.normalize(spec.channels))
            try:
                return spec, size, run({spec.name: tensor})
            except ModelError as error:
                failures.append(f"{size}: {error}")
    raise ModelError(f"the graph fails on a test image of {failures[0]}; {edit.REEXPORT_FIXED}")


def _examine(model: Graph, tail: Tail, hints: Hints, trials: Trials) -> Analysis:
    spec, size, outputs = _probe(
        edit.ending_at(model, [tail.source, *tail.side_inputs]), hints, trials
    )
    layout = output_spec.layout_of(outputs[0], spec, size)
    values = output_spec.planes(outputs[0], layout)
    if min(values.shape[1:]) == 1 < min(size) and not tail.alignment:
        raise ModelError(
            f"the graph's output has shape {list(outputs[0].shape)}, which is not an image; use a "
            "segmentation model, or name another output with graph_output in serve.yaml"
        )
    if np.isnan(values).any():
        raise ModelError("the graph gives NaN for a test image; check its weights, mean and std")
    if len(values) > MAX_CLASSES:
        raise ModelError(f"the graph has {len(values)} classes, and the most is {MAX_CLASSES}")

    single = len(values) == 1
    if not tail.links and (values.dtype.kind != "f" or ends_in(model.graph, tail.source, "ArgMax")):
        if not single:
            raise ModelError(
                f"the graph's output is {values.dtype} {list(outputs[0].shape)}, which is neither "
                "labels nor float scores; name another with graph_output in serve.yaml"
            )
        count = _label_count(model, tail.source, values, hints, trials)
        read = OutputSpec(Kind.LABELS, count, layout)
    elif tail.activation == "Sigmoid" and (
        hints.scores == "probabilities" or (single and not hints.scores)
    ):
        # Probabilities are resized as they are.
        return _examine(model, tail.after("Sigmoid"), hints, trials)
    else:
        read = _scores_spec(model, tail, values, hints.scores, layout)
        if read.to_logits and tail.alignment:  # A logarithm does not commute with the Resize.
            return _examine(model, tail.without_resize(), hints, trials)
    if tail.links:
        verify.check_tail(model, tail, outputs, layout, trials)
    kept = [tail.source, *tail.side_inputs[: bool(tail.alignment)]]
    return Analysis(
        edit.ending_at(model, kept), trials, spec, read, tail, size, outputs[0].ndim, len(values)
    )


def _scores_spec(
    model: Graph, tail: Tail, values: Array, hint: Scores | None, layout: Layout
) -> OutputSpec:
    channels, squashed = len(values), bool(ends_in(model.graph, tail.source, "Sigmoid"))
    if channels == 1:
        probability = squashed or (hint == "probabilities" and not tail.activation)
        return OutputSpec(
            Kind.PROBABILITY if probability else Kind.BINARY_LOGIT, 2, layout, tail.alignment
        )
    independent = (squashed or tail.activation == "Sigmoid") and "ArgMax" not in tail.ops
    if hint == "multilabel" or (independent and not hint):
        return OutputSpec(
            Kind.MULTILABEL, channels, layout, tail.alignment, logit if squashed else None
        )
    sums_to_one = np.abs(values.sum(axis=0, dtype=np.float32) - 1).max() < 5e-3
    fractions = values.min() >= 0 and (hint == "probabilities" or (sums_to_one and not hint))
    to_logits = clipped_log if fractions and not tail.activation else None
    return OutputSpec(
        Kind.BINARY_LOGIT if channels == 2 else Kind.CLASS_LOGITS,
        channels,
        layout,
        tail.alignment,
        to_logits,
    )


def _label_count(model: Graph, output: str, labels: Array, hints: Hints, trials: Trials) -> int:
    """The class count of a graph whose scores are out of reach."""
    known = 2 if labels.dtype == bool else 0
    if not known and (node := ends_in(model.graph, output, "ArgMax")):
        measured = edit.ending_at(model, [node.input[0]])
        measured.graph.output[0].name = edit.append(measured, "Shape", [node.input[0]])
        known = max(2, int(_probe(measured, hints, trials)[2][0][edit.attribute(node, "axis", 0)]))
    if hints.classes or known:
        return max(hints.classes or 0, known)
    return min(MAX_CLASSES, max(256, 1 << int(labels.max()).bit_length()))


def with_folded_normalize(analysis: Analysis, normalize: Affine) -> Analysis:
    """The same network, taking uint8 NHWC. Raises where its results differ."""
    if analysis.input.takes_pixels:
        return analysis
    model = edit.ending_at(analysis.model, [value.name for value in analysis.model.graph.output])
    folded = replace(analysis, model=model, input=fold_normalize(model, analysis.input, normalize))
    card = analysis.input.test_image(analysis.probe)
    ours, theirs = (
        a.trials.open(a.model)({a.input.name: a.input.tensor(card, normalize)})[0]
        for a in (folded, analysis)
    )
    (verify.same_labels if analysis.output.kind is Kind.LABELS else verify.same_scores)(
        ours, theirs
    )
    return folded
