"""Which part of its input a graph's output covers, where the sizes alone do not say.

A trained network smears a mark over much of its output, and moves it by a few pixels. So the mark
goes through the network in steps: through each layer that changes the picture's size, on the way
from the input to the output that keeps the most detail. The margins of those layers add up.
"""

import math
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
import onnx
from onnx import NodeProto, helper

from segserve.errors import ModelError
from segserve.geometry import Margins, Size
from segserve.imaging.arrays import Array
from segserve.imaging.preprocess.preprocessor import Affine
from segserve.predictors.semantic.graph.marks import Marker, Picture
from segserve.predictors.semantic.graph.output_spec import OutputLayout
from segserve.runtime.graph import lookup
from segserve.runtime.graph.editor import Editor, ending_at
from segserve.runtime.graph.image_graph import Trial
from segserve.runtime.graph.lookup import Graph

_CUTS = ("Slice", "Pad", "Gather", "Split", "Concat", "CenterCropPad")
_RESIZES = ("Resize", "Upsample")
_WINDOWS = ("Conv", "MaxPool", "AveragePool")
_CHANNELS_FIRST = ("Conv", "ConvTranspose", "MaxPool", "AveragePool", "DepthToSpace")
_REARRANGING = ("Reshape", "Transpose", "Expand")
_NO_PICTURES = ("Shape", "Size", "SplitToSequence", "SequenceConstruct", "SequenceInsert")


@dataclass(frozen=True)
class _Step:
    """A change of size, and the last node that it takes."""

    before: Picture
    after: Picture
    node: NodeProto


@dataclass(frozen=True)
class _Way:
    """One way from the graph's input to a tensor."""

    last: Picture
    """The latest tensor on it whose rows and columns are known."""
    narrowest: int
    """The fewest pixels that it has passed through."""
    steps: tuple[_Step, ...] = ()

    def to(self, picture: Picture, node: NodeProto) -> "_Way":
        before, steps = self.last, self.steps
        if steps and _is_padding_for(steps[-1], node, picture.size):
            before, steps = steps[-1].before, steps[:-1]
        if picture.size != before.size:
            steps = (*steps, _Step(before, picture, node))
        return _Way(picture, min(self.narrowest, picture.size.pixels), steps)


def _is_padding_for(step: _Step, node: NodeProto, result: Size) -> bool:
    """Converters write a convolution's own padding as a Pad before it. The two are one step."""
    if step.node.op_type != "Pad" or node.op_type not in _WINDOWS:
        return False
    strides = lookup.attribute(node, "strides", [1, 1])
    sides = zip(step.before.size.shape, strides, strict=False)
    return result.shape == tuple(math.ceil(side / stride) for side, stride in sides)


def measure(model: Graph, trial: Trial, size: Size, layout: OutputLayout) -> Margins | None:
    """The margins of the graph's first output for an input of this size, if marks show them."""
    spec = trial.input
    image = spec.tensor(spec.test_image(size), Affine.of((), spec.channels))
    first = Picture(spec.name, image.shape, 2 if spec.layout == "NCHW" else 1)
    try:
        steps = _steps(model, trial, first, image, layout)
        types = _element_types(model)
        found = []
        for step in steps:
            dtype = types.get(step.before.name, np.dtype(np.float32))
            own = _margins_of(step, model, trial, image, dtype)
            if own is None:
                return None
            found.append(own)
    except ModelError:
        return None
    return _total(size, steps, found)


def _steps(
    model: Graph, trial: Trial, first: Picture, image: Array, layout: OutputLayout
) -> tuple[_Step, ...]:
    """The changes of size on the widest way, which takes skip connections and avoids pyramids."""
    computed = {first.name: None}
    nodes = []
    for node in model.graph.node:
        if not computed.keys().isdisjoint(lookup.reads(node)) and node.op_type not in _NO_PICTURES:
            computed.update(dict.fromkeys(filter(None, node.output)))
            nodes.append(node)
    output = model.graph.output[0].name
    if output not in computed:
        raise ModelError("the output is not computed from the pixels of the input")
    listed = trial.trials.open(ending_at(model, computed, "Shape"))({first.name: image})
    shapes = {name: tuple(shape.tolist()) for name, shape in zip(computed, listed, strict=True)}

    ways = {first.name: _Way(first, first.size.pixels)}
    for node in nodes:
        sources = [name for name in lookup.reads(node) if name in ways]
        source = max(sources, key=lambda name: (ways[name].narrowest, ways[name].last.name == name))
        way = ways[source]
        for name in filter(None, node.output):
            shape = shapes[name]
            if name == output:
                axis: int | None = len(shape) - (3 if layout.endswith("C") else 2)
            else:
                axis = _rows_axis(node, shape, way.last, way.last.name == source)
            if axis is None:
                ways[name] = replace(way, narrowest=min(way.narrowest, math.prod(shape)))
            else:
                ways[name] = way.to(Picture(name, shape, axis), node)
    return ways[output].steps


def _rows_axis(
    node: NodeProto, shape: tuple[int, ...], last: Picture, reads_last: bool
) -> int | None:
    """Where a node's output has its rows, unless it is no picture, as a list of tokens is not."""
    if node.op_type in _CHANNELS_FIRST and len(shape) == 4:
        return 2
    if reads_last and node.op_type not in _REARRANGING and len(shape) == len(last.shape):
        return last.rows_axis
    if reads_last and node.op_type == "Transpose":
        order = list(lookup.attribute(node, "perm", reversed(range(len(shape)))))
        rows, columns = order.index(last.rows_axis), order.index(last.rows_axis + 1)
        return rows if columns == rows + 1 else None
    axes = [axis for axis in range(len(shape)) if shape[axis : axis + 2] == last.size.shape]
    return axes[0] if len(axes) == 1 else None


def _element_types(model: Graph) -> dict[str, np.dtype[np.generic]]:
    with suppress(onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        model = onnx.shape_inference.infer_shapes(model)
    values = (*model.graph.input, *model.graph.value_info)
    kinds = {value.name: value.type.tensor_type.elem_type for value in values}
    return {name: helper.tensor_dtype_to_np_dtype(kind) for name, kind in kinds.items() if kind}


def _stretches(node: NodeProto) -> bool:
    mode = lookup.attribute(node, "coordinate_transformation_mode", "")
    return node.op_type in _RESIZES and mode != "tf_crop_and_resize"


def _slides_by_one(node: NodeProto) -> bool:
    return node.op_type in _WINDOWS and max(lookup.attribute(node, "strides", [1])) == 1


def _is_unpadded(node: NodeProto) -> bool:
    automatic = lookup.attribute(node, "auto_pad", "").startswith("SAME")
    return not automatic and not any(lookup.attribute(node, "pads", []))


def loses_a_rim(model: Graph) -> bool:
    """Whether some convolution has no padding, and so makes the picture smaller with no stride."""
    made_by = lookup.producers(model.graph)
    kernels = {tensor.name: tensor.dims[2:] for tensor in model.graph.initializer}
    for node in model.graph.node:
        if node.op_type == "Conv" and _slides_by_one(node) and _is_unpadded(node):
            kernel = lookup.attribute(node, "kernel_shape", kernels.get(node.input[1], []))
            source = made_by.get(node.input[0])
            if max(kernel, default=1) > 1 and not (source and source.op_type == "Pad"):
                return True
    return False


def _is_whole_scale(before: Size, after: Size) -> bool:
    small, large = sorted((before, after))
    return small.scaled(large.width // small.width) == large


def _margins_of(
    step: _Step, model: Graph, trial: Trial, image: Array, dtype: np.dtype[np.generic]
) -> Array | None:
    """The margins of one step, in the form that `Marker.margins` gives."""
    before, after = step.before, step.after
    keeps_scale = step.node.op_type in _CUTS or _slides_by_one(step.node)
    scaled = _is_whole_scale(before.size, after.size) and not keeps_scale
    if scaled or _stretches(step.node):
        return np.zeros((2, 2))

    editor = Editor(model)
    marked = trial.input.name
    if before.name != marked:
        marked = editor.add_input("segserve.marked", helper.np_dtype_to_tensor_dtype(dtype), None)
        for node in editor.nodes():
            while before.name in node.inputs:
                editor.set_input(node, node.inputs.index(before.name), marked)
    piece = editor.to_model([editor.add("Identity", after.name)])
    # The step may read the shapes of earlier tensors, and then needs the image too.
    needed = [value.name for value in piece.graph.input]
    session = trial.trials.open(piece)
    largest = max(math.prod(before.shape), math.prod(after.shape))

    def run(tensor: Array) -> Array:
        given = {trial.input.name: image, marked: tensor}
        return session({name: given[name] for name in needed})[0]

    with trial.trials.reserving(3 * 4 * largest):
        margins = Marker(before, after, np.zeros(before.shape, dtype), run).margins()
    if margins is None and _slides_by_one(step.node) and _is_unpadded(step.node):
        # A wide kernel spreads every mark to an edge. Its result belongs to the kernel's middle.
        rim = np.subtract(before.size, after.size) / 2
        return np.array([rim, rim])
    return margins


def _total(size: Size, steps: tuple[_Step, ...], found: list[Array]) -> Margins:
    """Add up the steps' margins, in the input's pixels."""
    total = np.zeros((2, 2))
    cell = np.ones(2)
    by_windows = False
    earlier = {size: (total, cell)}

    def is_rounding() -> bool:
        """A coarse picture may be a cell short, and is then stretched, as its framework does."""
        coarse = cell.min() > 1.5
        return bool(by_windows and coarse and (np.abs(total).sum(axis=0) < 2 * cell).all())

    for step, own in zip(steps, found, strict=True):
        after = step.after.size
        stretched = _stretches(step.node) and not _is_whole_scale(step.before.size, after)
        if stretched and is_rounding():
            total = np.zeros((2, 2))
        total = total + own * cell
        cell = (size - total.sum(axis=0)) / after
        if own.any() and step.node.op_type not in _CUTS:
            by_windows = True
        # A network resizes a picture to the size of an earlier one so that the two line up.
        same_size = earlier.get(after)
        if _stretches(step.node) and same_size and np.allclose(cell, same_size[1], rtol=0.25):
            total, cell = same_size
        earlier[after] = total, cell
    if is_rounding():
        return Margins()
    trim = np.rint(total.sum(axis=0))
    lead = np.where(trim, np.rint(total[0]), 0)
    return Margins(*map(int, lead), *map(int, trim - lead))
