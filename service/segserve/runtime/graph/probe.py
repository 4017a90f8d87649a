"""A first run of a graph, and what further runs show: whether it gives a picture, and of which sizes."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

import numpy as np

from segserve.errors import ModelError
from segserve.geometry import Size, SizeRule
from segserve.imaging.arrays import Array
from segserve.imaging.preprocess.preprocessor import Affine
from segserve.runtime import output_spec
from segserve.runtime.graph import behaviour
from segserve.runtime.graph.edit import Graph
from segserve.runtime.graph.tail import Tail
from segserve.runtime.input_spec import InputSpec, Layout, possible_inputs
from segserve.runtime.trials import Feed, Trials

Scores = Literal["logits", "probabilities", "multilabel", "weights"]
_SMALL = Size(192, 128)
_COMMON = (Size(512, 512), Size(1024, 512), Size(224, 224), Size(513, 513))
_ROUNDED = (
    "for some input sizes the output is a few pixels off, and is stretched to fit; to pad such "
    "inputs instead, set same_size under Segserve.postprocess in deploy.yaml"
)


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
    same_size: bool = False
    channels: int | None = None


@dataclass(frozen=True)
class Probe:
    """A graph that has run: its session, the input that it took, and what it gave."""

    run: Callable[[Feed], list[Array]]
    input: InputSpec
    size: Size
    tensor: Array
    outputs: list[Array]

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
        for size in dict.fromkeys(map(spec.fitted, (_SMALL, *hints.sizes, *_COMMON))):
            if size.pixels > hints.most_pixels:
                failures.append(f"{size}: it is over max_network_megapixels")
                continue
            tensor = spec.tensor(spec.test_image(size), hints.normalize(spec.channels))
            try:
                # An operator holds its input and its output, of four bytes a value.
                with trials.context.reserving(8 * behaviour.largest_tensor(model, tensor.shape)):
                    return Probe(run, spec, size, tensor, run({spec.name: tensor}))
            except ModelError as error:
                failures.append(f"{size}: {error}")
    raise ModelError(
        f"the graph fails on a test image of {failures[0]}; check that the export runs in its own "
        "framework, and if it takes only one size, give that with segserve add --size or a Resize"
    )


def _result_size(outputs: list[Array], tail: Tail, layout: Layout) -> Size:
    values = output_spec.planes(outputs[0], layout)
    if not tail.alignment:
        return Size(*values.shape[:0:-1])
    return Size(
        *(u.pixels for u in output_spec.upsample(values, outputs[1], layout, tail.alignment))
    )


def sizes_that_run(
    probe: Probe, tail: Tail, layout: Layout, same_size: bool
) -> tuple[SizeRule, tuple[str, ...]]:
    """The sizes that run, with a note if the network rounds some of them."""
    full_size, rounded = _result_size(probe.outputs, tail, layout) == probe.size, set[Size]()

    def runs(size: Size) -> bool:
        outputs = probe.at(size)
        if (
            outputs
            and full_size
            and _result_size(outputs, tail, layout) != probe.input.fitted(size)
        ):
            rounded.add(size)
            return not same_size
        return bool(outputs)

    rule = behaviour.size_rule(runs, probe.size)
    return rule, (_ROUNDED,) if rounded and not same_size else ()


def check_picture(model: Graph, probe: Probe, tail: Tail, layout: Layout) -> None:
    """Refuse an output that is a table or a vector, which would be stretched over the photo."""
    first, size = probe.outputs[0], probe.size
    batched = first.ndim > 2 and len(first) == (probe.input.batch or 1)
    if (batched or first.ndim in (2, 4)) and first.size and not behaviour.has_queries(model):
        result = _result_size(probe.outputs, tail, layout)
        # A table has rank 2 or 3 and holds floats. Anything else may have been resized inside.
        maybe_table = first.ndim < 4 and first.dtype.kind == "f"
        if batched and not maybe_table and min(result) >= 8 and max(result) <= 8 * min(result):
            return
        taller = probe.input.fitted(Size(size.width, 2 * size.height))
        other = probe.at(taller) if maybe_table and taller != size else None
        if behaviour.is_picture(result, size) and not (
            other and _result_size(other, tail, layout) == result
        ):
            return
    raise ModelError(
        f"the graph's output has shape {list(first.shape)} for an input of {size}, which is not an "
        "image of that input. Boxes, queries and class vectors give no mask: instance segmentation "
        "is not served. Use a semantic model, or name another output with graph_output in serve.yaml"
    )
