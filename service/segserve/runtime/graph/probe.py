"""A first run of a graph, which of its outputs to use, and whether that is a picture."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from segserve.errors import ModelError, quoted
from segserve.geometry import Margins, Size
from segserve.imaging.arrays import Array
from segserve.imaging.preprocess.preprocessor import Affine
from segserve.predictors.semantic.graph import behaviour, output_spec
from segserve.predictors.semantic.graph.output_spec import OutputLayout
from segserve.predictors.semantic.graph.tail import Tail, ends_in
from segserve.runtime.graph import lookup
from segserve.runtime.graph.editor import ending_at
from segserve.runtime.graph.lookup import Graph
from segserve.runtime.input_spec import InputSpec, possible_inputs
from segserve.runtime.trials import Feed, Trials

Scores = Literal["logits", "probabilities", "multilabel", "weights"]
_SMALL, _TINY = Size(192, 128), Size(128, 64)
_COMMON = (Size(512, 512), Size(1024, 512), Size(224, 224), Size(513, 513), Size(572, 572))
_LAST_RESORT_PIXELS = 1 << 22  # A larger size from a config is tried only if no other runs.
_MOST_VALUES = 1 << 23  # A graph with a larger tensor at the small size is tried smaller still.


@dataclass(frozen=True)
class Hints:
    """What the config files say of a graph. Where the graph itself says otherwise, it wins."""

    output: str | None = None
    scores: Scores | None = None
    classes: int | None = None
    sizes: Sequence[Size] = ()
    most_pixels: float = math.inf
    normalize: Callable[[int], Affine] = lambda channels: Affine.of((), channels)
    threshold: float | None = None
    """Given this, a comparison with it at the end of the graph is cut off too."""
    channels: int | None = None
    margins: Margins | None = None
    """These are not measured, where they are given."""


@dataclass(frozen=True)
class Probe:
    """A graph that has run: its session, the input that it took, and what it gave."""

    run: Callable[[Feed], list[Array]]
    input: InputSpec
    size: Size
    tensor: Array
    outputs: list[Array]
    trials: Trials
    """Knows what this graph's runs take."""

    def at(self, size: Size) -> list[Array] | None:
        """The outputs for another size, unless the graph fails at it."""
        blank = np.zeros((self.input.channels, *self.input.fitted(size).shape), np.uint8)
        with suppress(ModelError):
            return self.run({self.input.name: self.input.tensor(blank, Affine.of((), len(blank)))})
        return None


def first_run(model: Graph, hints: Hints, trials: Trials) -> Probe:
    """Run on the first input that the graph takes, small where it may be."""
    run, failures = trials.open(model), []
    for spec in possible_inputs(model, hints.channels):
        is_light = _largest_tensor(model, spec, spec.fitted(_SMALL)) <= _MOST_VALUES
        small = [_SMALL] if is_light else [_TINY, _SMALL]
        sizes = dict.fromkeys(map(spec.fitted, (*small, *hints.sizes, *_COMMON)))
        for size in sorted(sizes, key=lambda each: each.pixels > _LAST_RESORT_PIXELS):
            if size.pixels > hints.most_pixels:
                continue
            tensor = spec.tensor(spec.test_image(size), hints.normalize(spec.channels))
            try:
                return Probe(run, spec, size, tensor, run({spec.name: tensor}), trials)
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
    shape = replace(spec, batch=spec.batch or 1, fixed=size).shape
    return behaviour.largest_tensor(model, tuple(side or 1 for side in shape))


def finest_output(model: Graph, hints: Hints, trials: Trials) -> tuple[str, str | None]:
    """The output to serve where none is named, and why that choice is in doubt, if it is.

    A network that was trained with deep supervision gives its classes at several sizes.
    """
    names = lookup.output_names(model)
    # torch's max over classes gives each pixel's confidence, ahead of its label.
    names = [name for name in names if not ends_in(model.graph, name, "ReduceMax")] or names
    if len(names) == 1 or behaviour.has_queries(model):
        return names[0], None
    try:
        probe = first_run(ending_at(model, names, "Shape"), hints, trials)
    except ModelError:  # The first output may not need what failed, and its own run will show that.
        return names[0], None
    pictures = {}
    for name, shape in zip(names, probe.outputs, strict=True):
        if len(shape) in (3, 4) and shape.all():
            blank = np.broadcast_to(0, shape)
            layout = output_spec.layout_of(blank, probe.input, probe.size)
            channels, *sides = output_spec.planes(blank, layout).shape
            if behaviour.is_picture(size := Size(*sides[::-1]), probe.size):
                pictures[name] = size.pixels, channels, len(shape)
    if names[0] not in pictures:
        return names[0], None
    alike = [name for name, about in pictures.items() if about[1] == pictures[names[0]][1]]
    best = max(alike, key=lambda name: pictures[name][0])
    pixels, channels, _ = pictures[best]
    # A finer plane of rank 3 holds the same result as labels. Other channels are another result.
    for name, (other, count, rank) in pictures.items():
        if other > pixels and rank == 4 and hints.classes in (None, count):
            if hints.classes:
                return name, None
            return best, (
                f"the graph's output {quoted(best)} has {channels} channels, and the finer "
                f"{quoted(name)} has {count}; name the one that holds the classes as graph_output "
                "in serve.yaml"
            )
    return best, None


def result_size(outputs: list[Array], tail: Tail, layout: OutputLayout) -> Size:
    values = output_spec.planes(outputs[0], layout)
    if not tail.alignment:
        return Size(*values.shape[:0:-1])
    return Size(
        *(u.pixels for u in output_spec.upsample(values, outputs[1], layout, tail.alignment))
    )


def check_picture(model: Graph, probe: Probe, tail: Tail, layout: OutputLayout) -> None:
    """Refuse an output that is a table or a vector, which would be stretched over the photo."""
    first, size = probe.outputs[0], probe.size
    batched = first.ndim > 2 and len(first) == (probe.input.batch or 1)
    of_instances = behaviour.has_queries(model) or (
        layout in ("CHW", "HWC") and behaviour.has_lists(model)
    )
    if first.ndim in (2, 3, 4) and first.size and not of_instances:
        result = result_size(probe.outputs, tail, layout)
        # A table has rank 2 or 3 and holds floats. Anything else may have been resized inside.
        maybe_table = first.ndim < 4 and first.dtype.kind == "f"
        if batched and not maybe_table and min(result) >= 8 and max(result) <= 8 * min(result):
            return
        taller = probe.input.fitted(Size(size.width, 2 * size.height))
        other = probe.at(taller) if maybe_table and taller != size else None
        if behaviour.is_picture(result, size) and not (
            other and result_size(other, tail, layout) == result
        ):
            return
    raise ModelError(
        f"the graph's output has shape {list(first.shape)} for an input of {size}, which is not an "
        "image of that input. An instance model needs the config or the metadata that its exporter "
        "wrote, and those of MMDetection, PaddleDetection, DETR and YOLOv5 are not served. For a "
        f"semantic model, {ask_for_other_output(model)}"
    )


def ask_for_other_output(model: Graph) -> str:
    if len(model.graph.output) > 1:
        return "name another output with graph_output in serve.yaml"
    return "export it again with each pixel's scores or label as its output"
