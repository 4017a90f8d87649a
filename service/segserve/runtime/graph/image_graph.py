"""A graph that takes one image, whatever it gives."""

from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
from onnx import helper

from segserve.geometry import Size
from segserve.runtime.graph import edit
from segserve.runtime.graph.edit import Graph
from segserve.runtime.graph.probe import Hints, first_run
from segserve.runtime.input_spec import InputSpec
from segserve.runtime.trials import Trials


@dataclass(frozen=True)
class ImageGraph:
    """A graph that has been seen to run, with what was done to it."""

    model: Graph
    trials: Trials
    """Runs the graph, and holds its large weights."""
    input: InputSpec
    probe: Size
    """An input size that runs."""
    _: KW_ONLY
    notes: tuple[str, ...] = ()
    rewrites: tuple[str, ...] = ()

    def describe(self) -> dict[str, Any]:
        return {"rewrites": list(self.rewrites), "notes": list(self.notes)}


def tried(
    model: Graph, outputs: list[str], hints: Hints, trials: Trials
) -> tuple[ImageGraph, list[tuple[int, ...]]]:
    """The graph that gives these tensors in this order, and their shapes in one run."""
    model = edit.ending_at(model, outputs)
    add_batch_axis(model)
    probe = first_run(model, hints, trials)
    return ImageGraph(model, probe.trials, probe.input, probe.size), [
        o.shape for o in probe.outputs
    ]


def add_batch_axis(model: Graph) -> None:
    """Some exports take one image with no batch around it."""
    (given, *others) = model.graph.input
    tensor = given.type.tensor_type
    if others or len(tensor.shape.dim) != 3:
        return
    inner, outer = given.name, edit.fresh_name(model, "batch")
    shape = [1, *(side.dim_value or f"side_{axis}" for axis, side in enumerate(tensor.shape.dim))]
    given.CopyFrom(helper.make_tensor_value_info(outer, tensor.elem_type, shape))
    first = edit.add_constant(model, np.array(0, np.int64))
    model.graph.node.insert(0, helper.make_node("Gather", [outer, first], [inner], axis=0))


def output_names(model: Graph) -> list[str]:
    return [value.name for value in model.graph.output]


def ranks(model: Graph) -> list[int]:
    return [len(value.type.tensor_type.shape.dim) for value in model.graph.output]
