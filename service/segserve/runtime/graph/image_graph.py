"""A graph that takes one image, whatever it gives, and the first trial that finds its input."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

import numpy as np
import onnx

from segserve.errors import ModelError
from segserve.geometry import Size
from segserve.imaging.arrays import Array
from segserve.imaging.preprocess.preprocessor import Affine
from segserve.runtime.graph import lookup, shapes
from segserve.runtime.graph.editor import Editor, ending_at
from segserve.runtime.graph.lookup import Graph, output_names
from segserve.runtime.input_spec import InputSpec, possible_inputs
from segserve.runtime.trials import Feed, Trials

_SMALL, _TINY = Size(192, 128), Size(128, 64)
_COMMON = (Size(512, 512), Size(1024, 512), Size(224, 224), Size(513, 513), Size(572, 572))
_LAST_RESORT_PIXELS = 1 << 22  # A larger size from a config is tried only if no other runs.
_MOST_VALUES = 1 << 23  # A graph with a larger tensor at the small size is tried smaller still.


@dataclass(frozen=True)
class InputHints:
    """What the config files say of a graph's input. Where the graph says otherwise, it wins."""

    sizes: Sequence[Size] = ()
    most_pixels: float = math.inf
    normalize: Callable[[int], Affine] = lambda channels: Affine.of((), channels)
    channels: int | None = None
    least_side: int = 0
    """Smaller sizes are not tried."""


@dataclass(frozen=True)
class Trial:
    """One run of a graph at load: the input that it took, what it gave, and a way to run more."""

    run: Callable[[Feed], list[Array]]
    input: InputSpec
    size: Size
    tensor: Array
    outputs: list[Array]
    trials: Trials

    def at(self, size: Size) -> list[Array] | None:
        """The outputs for another size, unless the graph fails at it."""
        blank = np.zeros((self.input.channels, *self.input.fitted(size).shape), np.uint8)
        with suppress(ModelError):
            return self.run({self.input.name: self.input.tensor(blank, Affine.of((), len(blank)))})
        return None


def first_trial(model: Graph, hints: InputHints, trials: Trials) -> Trial:
    """Run on the first input that the graph takes, small where it may be."""
    run = trials.open(model)
    failures = []
    for spec in possible_inputs(model, hints.channels):
        small = [_SMALL]
        if not all(spec.fixed) and _largest_tensor(model, spec, spec.fitted(_SMALL)) > _MOST_VALUES:
            small = [_TINY, _SMALL]
        sizes = dict.fromkeys(map(spec.fitted, (*small, *hints.sizes, *_COMMON)))
        for size in sorted(sizes, key=lambda each: each.pixels > _LAST_RESORT_PIXELS):
            if size.pixels > hints.most_pixels or max(size) < hints.least_side:
                continue
            tensor = spec.tensor(spec.test_image(size), hints.normalize(spec.channels))
            try:
                return Trial(run, spec, size, tensor, run({spec.name: tensor}), trials)
            except ModelError as error:
                failures.append(f"{size}: {error}")
    if not failures:
        raise ModelError(
            f"the graph's input of {spec.fitted(_SMALL)} is over max_network_megapixels; raise "
            "that limit, or export the graph with a smaller input"
        )
    fix = "check that the export runs in its own framework"
    if not all(spec.fixed):
        fix += ", and if it takes only one size, give that with segserve add --size or a Resize"
    raise ModelError(f"the graph fails on a test image of {failures[0]}; {fix}")


def _largest_tensor(model: Graph, spec: InputSpec, size: Size) -> int:
    """The most values in a tensor for an input of this size, as far as is known without a run."""
    fixed = ending_at(model, lookup.output_names(model))
    sides = fixed.graph.input[0].type.tensor_type.shape.dim
    del sides[:]
    for side in replace(spec, fixed=size).shape:
        sides.add(dim_value=side or 1)
    with suppress(onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        fixed = onnx.shape_inference.infer_shapes(fixed, data_prop=True)
    computed = {fixed.graph.input[0].name}  # Weights do not grow with the input.
    for node in fixed.graph.node:
        if not computed.isdisjoint(lookup.reads(node)):
            computed.update(node.output)
    found = (v.type.tensor_type.shape.dim for v in fixed.graph.value_info if v.name in computed)
    return max((math.prod(side.dim_value for side in sides) for sides in found), default=0)


@dataclass(frozen=True)
class ImageGraph:
    """A graph whose input is known, with what was done to it."""

    model: Graph
    trials: Trials
    """Runs the graph, and holds its large weights."""
    input: InputSpec
    trial_size: Size
    """An input size that runs."""
    _: KW_ONLY
    notes: tuple[str, ...] = ()
    rewrites: tuple[str, ...] = ()

    def describe(self) -> dict[str, Any]:
        return {"rewrites": list(self.rewrites), "notes": list(self.notes)}


def try_graph(
    model: Graph, hints: InputHints, trials: Trials
) -> tuple[ImageGraph, list[tuple[int, ...]]]:
    """The graph once it has run, and its outputs' shapes in that run."""
    model = with_batch_axis(ending_at(model, output_names(model)))
    trial = first_trial(model, hints, trials)
    graph = ImageGraph(model, trial.trials, trial.input, trial.size)
    return graph, [output.shape for output in trial.outputs]


def infer_graph(
    model: Graph, hints: InputHints, trials: Trials
) -> tuple[ImageGraph, list[tuple[int, ...]]]:
    """As `try_graph`, but with no run where the graph fixes its input and so all of its shapes."""
    edited = with_batch_axis(ending_at(model, output_names(model)))
    spec, *others = possible_inputs(edited, hints.channels)
    size = spec.fitted(_SMALL)
    if all(spec.fixed) and not others and size.pixels <= hints.most_pixels:
        blank = np.broadcast_to(np.zeros((), spec.dtype), [side or 1 for side in spec.shape])
        known = shapes.of_tensors(edited, {spec.name: shapes.Tensor.like(blank)})
        if known.keys() >= set(output_names(edited)):
            graph = ImageGraph(edited, trials, spec, size)
            return graph, [known[name].shape for name in output_names(edited)]
    return try_graph(model, hints, trials)


def with_batch_axis(model: Graph) -> Graph:
    """Some exports take one image with no batch around it."""
    (given, *others) = model.graph.input
    tensor = given.type.tensor_type
    if others or len(tensor.shape.dim) != 3:
        return model
    sides = (side.dim_value or f"side_{axis}" for axis, side in enumerate(tensor.shape.dim))
    editor = Editor(model)
    batch = editor.add_input("segserve.batch", tensor.elem_type, [1, *sides])
    editor.replace(given.name, editor.add("Gather", batch, 0, axis=0))
    return editor.to_model()
