"""A graph that takes one image, whatever it gives."""

from dataclasses import KW_ONLY, dataclass
from typing import Any

from segserve.geometry import Size
from segserve.runtime.graph.editor import Editor, ending_at
from segserve.runtime.graph.lookup import Graph, output_names
from segserve.runtime.graph.probe import Hints, first_trial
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


def tried(model: Graph, hints: Hints, trials: Trials) -> tuple[ImageGraph, list[tuple[int, ...]]]:
    """The graph once it has run, and its outputs' shapes in that run."""
    model = with_batch_axis(ending_at(model, output_names(model)))
    trial = first_trial(model, hints, trials)
    shapes = [output.shape for output in trial.outputs]
    return ImageGraph(model, trial.trials, trial.input, trial.size), shapes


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
