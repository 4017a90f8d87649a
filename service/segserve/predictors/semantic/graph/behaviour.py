"""What a graph does with other inputs: the shape and the range of its output."""

import math
from collections.abc import Callable
from contextlib import suppress

import numpy as np
import onnx
from onnx import TensorProto

from segserve.errors import ModelError
from segserve.geometry import Size
from segserve.imaging.arrays import Array
from segserve.runtime.graph import lookup
from segserve.runtime.graph.editor import ending_at
from segserve.runtime.graph.lookup import Graph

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
        masks += [shape] if len(shape) == 4 else []
        floats = output.elem_type in (TensorProto.FLOAT, TensorProto.FLOAT16)
        tables += [shape] if len(shape) == 3 and floats and shape[1] else []
    # A plane of labels or scores has the sides of the other output, and a table does not.
    return any(t[1] == m[1] and t[1:] not in (m[1:3], m[2:]) for t in tables for m in masks)


def largest_tensor(model: Graph, shape: tuple[int, ...]) -> int:
    """The most values in a tensor for an input of this shape, as far as is known without a run."""
    fixed = ending_at(model, lookup.output_names(model))
    sides = fixed.graph.input[0].type.tensor_type.shape.dim
    del sides[:]
    for side in shape:
        sides.add(dim_value=side)
    with suppress(onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        fixed = onnx.shape_inference.infer_shapes(fixed, data_prop=True)
    computed = {fixed.graph.input[0].name}  # Weights do not grow with the input.
    for node in fixed.graph.node:
        if not computed.isdisjoint(lookup.reads(node)):
            computed.update(node.output)
    shapes = (v.type.tensor_type.shape.dim for v in fixed.graph.value_info if v.name in computed)
    return max((math.prod(side.dim_value for side in sides) for sides in shapes), default=0)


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
