"""Which of a graph's outputs to serve, whether that is a picture, and what range it has."""

from collections.abc import Callable
from contextlib import suppress

import numpy as np
from onnx import TensorProto

from segserve.errors import ModelError, quoted
from segserve.geometry import Size
from segserve.imaging.arrays import Array
from segserve.predictors.semantic.graph import output_spec
from segserve.predictors.semantic.graph.output_spec import OutputLayout
from segserve.predictors.semantic.graph.tail import Tail, ends_in
from segserve.runtime.graph import lookup
from segserve.runtime.graph.editor import ending_at
from segserve.runtime.graph.image_graph import InputHints, Trial, first_trial
from segserve.runtime.graph.lookup import Graph
from segserve.runtime.trials import Trials

_QUANTIZING_ERROR = 0.02


def is_picture(result: Size, size: Size) -> bool:
    """Whether an output has the shape of the input, scaled, trimmed or padded."""
    scale = result.pixels**0.5 / size.pixels**0.5
    scaled = all(
        abs(ours - scale * theirs) <= 1.5 for ours, theirs in zip(result, size, strict=True)
    )
    trimmed = 0 <= size.width - result.width == size.height - result.height < min(size) / 2
    near = all(abs(ours - theirs) <= theirs / 4 for ours, theirs in zip(result, size, strict=True))
    return (min(result) > 1 or min(size) == 1) and (scaled or trimmed or near)


def has_lists(model: Graph) -> bool:
    """Whether an output holds boxes, or one number for each of several things, such as instances."""
    shapes = [value.type.tensor_type.shape.dim for value in model.graph.output]
    return any(
        len(sides) == 1 or (len(sides) == 2 and sides[1].dim_value in (4, 5, 6)) for sides in shapes
    )


def has_queries(model: Graph) -> bool:
    """Whether the outputs are a table of instances, beside the masks or prototypes that it indexes."""
    masks, tables = [], []
    for output in (value.type.tensor_type for value in model.graph.output):
        shape = [
            side.dim_value if side.dim_value > 1 else side.dim_param for side in output.shape.dim
        ]
        if len(shape) == 4:
            masks.append(shape)
        floats = output.elem_type in (TensorProto.FLOAT, TensorProto.FLOAT16)
        if len(shape) == 3 and floats and shape[1]:
            tables.append(shape)
    # A plane of labels or scores has the sides of the other output, and a table does not.
    return any(t[1] == m[1] and t[1:] not in (m[1:3], m[2:]) for t in tables for m in masks)


def within_0_and_1(values: Array, slack: float = _QUANTIZING_ERROR) -> bool:
    return bool(values.min() >= -slack and values.max() <= 1 + slack)


def is_bounded(run: Callable[[Array], Array], tensor: Array) -> bool:
    """Whether the output stays within 0 and 1 even for extreme inputs. A logit would not."""
    harsh = [255 - tensor] if tensor.dtype == np.uint8 else [4 * tensor, -4 * tensor]
    for given in harsh:
        with suppress(ModelError):
            if not within_0_and_1(np.nan_to_num(run(given), posinf=0, neginf=0)):
                return False
    return True


def finest_output(
    model: Graph, hints: InputHints, trials: Trials, classes: int | None
) -> tuple[str, str | None]:
    """The output to serve where none is named, and why that choice is in doubt, if it is.

    A network that was trained with deep supervision gives its classes at several sizes.
    """
    names = lookup.output_names(model)
    # torch's max over classes gives each pixel's confidence, ahead of its label.
    names = [name for name in names if not ends_in(model.graph, name, "ReduceMax")] or names
    if len(names) == 1 or has_queries(model):
        return names[0], None
    try:
        trial = first_trial(ending_at(model, names, "Shape"), hints, trials)
    except ModelError:  # The first output may not need what failed, and its own run will show that.
        return names[0], None
    pictures = {}
    for name, shape in zip(names, trial.outputs, strict=True):
        if len(shape) in (3, 4) and shape.all():
            blank = np.broadcast_to(0, shape)
            layout = output_spec.layout_of(blank, trial.input, trial.size)
            channels, height, width = output_spec.planes(blank, layout).shape
            if is_picture(Size(width, height), trial.size):
                pictures[name] = width * height, channels, len(shape)
    if names[0] not in pictures:
        return names[0], None
    alike = [name for name, about in pictures.items() if about[1] == pictures[names[0]][1]]
    best = max(alike, key=lambda name: pictures[name][0])
    pixels, channels, _ = pictures[best]
    # A finer plane of rank 3 holds the same result as labels. Other channels are another result.
    for name, (other, count, rank) in pictures.items():
        if other > pixels and rank == 4 and classes in (None, count):
            if classes:
                return name, None
            return best, (
                f"the graph's output {quoted(best)} has {channels} channels, and the finer "
                f"{quoted(name)} has {count}; name the one that holds the classes as graph_output "
                "in serve.yaml"
            )
    return best, None


def result_size(outputs: list[Array], tail: Tail, layout: OutputLayout) -> Size:
    """The size of a run's output, after the Resize that was cut off, if one was."""
    values = output_spec.planes(outputs[0], layout)
    if not tail.alignment:
        _, height, width = values.shape
        return Size(width, height)
    across, down = output_spec.upsample(values, outputs[1], layout, tail.alignment)
    return Size(across.pixels, down.pixels)


def check_picture(model: Graph, trial: Trial, tail: Tail, layout: OutputLayout) -> None:
    """Refuse an output that is a table or a vector, which would be stretched over the photo."""
    first = trial.outputs[0]
    size = trial.size
    batched = first.ndim > 2 and len(first) == (trial.input.batch or 1)
    of_instances = has_queries(model) or (layout in ("CHW", "HWC") and has_lists(model))
    if first.ndim in (2, 3, 4) and first.size and not of_instances:
        result = result_size(trial.outputs, tail, layout)
        # A table has rank 2 or 3 and holds floats. Anything else may have been resized inside.
        maybe_table = first.ndim < 4 and first.dtype.kind == "f"
        if batched and not maybe_table and min(result) >= 8 and max(result) <= 8 * min(result):
            return
        taller = trial.input.fitted(Size(size.width, 2 * size.height))
        other = trial.at(taller) if maybe_table and taller != size else None
        ignores_size = other and result_size(other, tail, layout) == result
        if is_picture(result, size) and not ignores_size:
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
