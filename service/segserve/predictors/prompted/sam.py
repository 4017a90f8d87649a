"""What is particular to SAM's graphs: their inputs and outputs, and the encoder's preprocessing."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from onnx import TensorProto, helper

from segserve.configs import presets
from segserve.configs.config import IMAGENET
from segserve.configs.manifest import Manifest
from segserve.errors import ModelError, quoted
from segserve.geometry import Size
from segserve.imaging.arrays import Array
from segserve.imaging.preprocess.preprocessor import Affine
from segserve.imaging.preprocess.transforms import Normalize, Transform
from segserve.runtime.graph import files
from segserve.runtime.graph.editor import Editor, Node, ending_at
from segserve.runtime.graph.image_graph import with_batch_axis
from segserve.runtime.graph.lookup import Graph, output_names, real_inputs
from segserve.runtime.input_spec import possible_inputs
from segserve.runtime.session import Feed
from segserve.runtime.trials import Trials

FAMILY = "sam"
"""The value of `family` in the config of a SAM."""
PROCESSORS = ("Sam", "Sam2")
"""The names of its image processors in Hugging Face's configs."""
POINT_TOKENS, BOX_TOKENS = "segserve/point_tokens", "segserve/box_tokens"
"""Inputs that `with_optional_prompts` adds. Each is the most tokens of its kind to keep."""
_POINTS = ("input_points", "point_coords")
_MASK_FLAGS = {"mask_input": "has_mask_input", "input_masks": "has_input_masks"}
_PHOTO_SIZES = {"orig_im_size", "original_image_size"}
_PROMPTS = {
    *_POINTS,
    *_MASK_FLAGS,
    *_MASK_FLAGS.values(),
    *_PHOTO_SIZES,
    *("input_labels", "input_boxes", "point_labels"),
}
_SCORES = ("iou_scores", "iou_predictions")
_MASKS = ("pred_masks", "low_res_masks", "masks")
# In a quantised graph, a layer's input is floats only until DynamicQuantizeLinear.
_PIXEL_LAYERS = ("Conv", "DynamicQuantizeLinear")
_POINT_LAYERS = ("MatMul", "Gemm", "Einsum", "GridSample", "DynamicQuantizeLinear")
_TRIED = Size(64, 32)


@dataclass(frozen=True)
class DecoderSpec:
    """A decoder's inputs."""

    inputs: dict[str, np.dtype[Any]]
    embeddings: dict[str, int]
    """For each input that is no prompt, the index of the encoder's output that it takes."""
    is_official: bool
    """Whether it has Meta's inputs, in which a box is two points. Otherwise it has transformers'."""
    point_count: int | None
    """Set where the graph was exported for one number of points."""


@dataclass(frozen=True)
class FirstLayer:
    """What an encoder does to its input before its first convolution."""

    size: Size | None
    """The size that the convolution gets, where no input changes it."""
    scaling: Affine


@dataclass(frozen=True)
class BoxJoin:
    """The Concat in which a decoder joins the tokens of the points and of the box."""

    box: str
    axis: int


def is_decoder(path: Path) -> bool:
    return any(value.name in _POINTS for value in files.interface(path)[0])


def is_sam_2(encoded: list[str]) -> bool:
    """SAM 2's encoder gives three feature maps. The first SAM's gives one, and perhaps some extras."""
    maps = [name for name in encoded if "positional" not in name and "interm" not in name]
    return len(maps) >= 3


def read_decoder(model: Graph, encoded: list[str]) -> tuple[Graph, DecoderSpec]:
    """The graph up to its scores and its small masks. `encoded` names the encoder's outputs."""
    declared = {value.name: value for value in real_inputs(model.graph)}
    for mask, flag in _MASK_FLAGS.items():
        if mask in declared and flag not in declared:
            raise ModelError(
                f"the decoder always takes an earlier mask, as {mask}; export it without that "
                f"input, or with {flag}"
            )
    takes_size = not _PHOTO_SIZES.isdisjoint(declared)
    model = ending_at(model, _scores_and_masks(model, takes_size and not is_sam_2(encoded)))
    inputs = {
        value.name: np.dtype(helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type))
        for value in model.graph.input
    }
    others = [name for name in inputs if name not in _PROMPTS]
    if len(others) == len(encoded) == 1:
        encoded = others
    unknown = [name for name in others if name not in encoded]
    if unknown:
        raise ModelError(
            f"the decoder's input {quoted(unknown[0])} is no prompt that segserve knows, nor one "
            f"of the encoder's outputs ({', '.join(encoded)}); use the two graphs of one export, "
            "or export them with python -m segserve.tools.export_sam"
        )
    points = next(declared[name] for name in _POINTS if name in declared)
    sides = points.type.tensor_type.shape.dim
    count = sides[-2].dim_value if len(sides) > 2 else 0
    embeddings = {name: encoded.index(name) for name in others}
    is_official = points.name == "point_coords"
    return model, DecoderSpec(inputs, embeddings, is_official, count if count > 0 else None)


def _scores_and_masks(model: Graph, crops_masks: bool) -> list[str]:
    names = output_names(model)
    scores = next((name for name in _SCORES if name in names), None)
    masks = next((name for name in _MASKS if name in names), None)
    # The first SAM's `masks` are cropped for one shape of photo. SAM 2's are only resized.
    if not scores or not masks or (masks == "masks" and crops_masks):
        raise ModelError(
            f"the decoder gives {', '.join(names)}; export one that gives iou_scores and pred_masks, "
            "or iou_predictions and low_res_masks"
        )
    return [scores, masks]


def _following(editor: Editor, source: str) -> Iterator[tuple[Node, set[str]]]:
    """Each node in running order, with the tensors so far whose values come from this input."""
    reached = {source}
    for node in editor.nodes():
        yield node, reached
        if node.op != "Shape" and reached.intersection(node.reads):
            reached.update(node.outputs)


def _join_node(editor: Editor) -> Node | None:
    both = zip(_following(editor, "input_points"), _following(editor, "input_boxes"), strict=True)
    for (node, of_points), (_, of_box) in both:
        if node.op == "Concat" and node.inputs[0] in of_points and node.inputs[-1] in of_box:
            return node
    return None


def box_join(model: Graph) -> BoxJoin | None:
    node = _join_node(Editor(model))
    return BoxJoin(node.inputs[-1], node.attribute("axis")) if node else None


def with_optional_prompts(model: Graph) -> Graph:
    """A traced decoder always joins points and a box. This one can leave out the tokens of either."""
    editor = Editor(model)
    node = _join_node(editor)
    assert node
    for index, name in ((0, POINT_TOKENS), (-1, BOX_TOKENS)):
        most = editor.add_input(name, TensorProto.INT64, [1])
        kept = editor.add("Slice", node.inputs[index], [0], most, [node.attribute("axis")])
        editor.set_input(node, index, kept)
    return editor.to_model()


def scaled_points(model: Graph) -> str | None:
    """The tensor in which the points reach their first layer. SAM has scaled them to -1..1 by then."""
    editor = Editor(model)
    for source in _POINTS:
        for node, reached in _following(editor, source):
            given = [name for name in node.inputs if name in reached]
            if given and node.op in _POINT_LAYERS:
                return given[0]
    return None


def value_of(model: Graph, tensor: str, feed: Feed, trials: Trials) -> Array:
    """Run only the part of a graph that computes this tensor."""
    part = ending_at(model, [tensor])
    return trials.open(part)({value.name: feed[value.name] for value in part.graph.input})[0]


def first_layer(model: Graph, trials: Trials) -> FirstLayer | None:
    """None where the first convolution gets no scaled colours, or cannot be run by itself."""
    first = next(Editor(model).nodes(*_PIXEL_LAYERS), None)
    if not first:
        return None
    front = with_batch_axis(ending_at(model, first.inputs[:1]))
    try:
        spec = possible_inputs(front)[0]
        run = trials.open(front)
        shape = (spec.channels, *spec.fitted(_TRIED).shape)
        seen = []
        for level in (0, 100, 200):
            planes = np.full(shape, level, np.uint8)
            (values,) = run({spec.name: spec.tensor(planes, Affine.of((), spec.channels))})
            if values.ndim != 4 or values.shape[1] != spec.channels:
                return None
            seen.append(values[0, :, 0, 0].astype(float))
    except ModelError:
        return None
    black, grey, light = seen
    if not (np.all(light > black) and np.allclose(2 * (grey - black), light - black, rtol=0.01)):
        return None
    size = Size(values.shape[3], values.shape[2])
    if all(spec.fixed):
        size = spec.fitted(size)
    is_fixed = all(spec.fixed) or size.width == size.height
    return FirstLayer(size if is_fixed else None, Affine((light - black) / 200, black))


def _scales(layer: FirstLayer) -> bool:
    """Whether the encoder changes its input's values before its first layer."""
    return not (np.allclose(layer.scaling.scale, 1) and np.allclose(layer.scaling.offset, 0))


def shows_scaling(layer: FirstLayer | None, is_sam_2: bool) -> bool:
    """Whether the normalisation is known with no config. Every SAM 2 is trained with ImageNet's."""
    if not layer or not _scales(layer):
        return is_sam_2
    if len(layer.scaling.scale) != 3:
        return False
    # The graph may take pixels that run to 255, or to 1.
    imagenet = Affine.of((IMAGENET,), 3)
    own = layer.scaling
    return np.allclose(own.offset, imagenet.offset, rtol=0.01) and any(
        np.allclose(own.scale, imagenet.scale * top, rtol=0.01) for top in (1, 255)
    )


def encoder_steps(
    manifest: Manifest, layer: FirstLayer | None, is_sam_2: bool
) -> tuple[Transform, ...]:
    """The config's preprocessing or else SAM's, less whatever the encoder does by itself."""
    steps = manifest.config.steps
    preset = manifest.serve.preset
    if preset or not steps:
        if preset in (None, "sam"):
            preset = "sam2" if is_sam_2 else "sam"
        size = layer.size if layer else None
        steps = presets.prompted_steps(preset, size or presets.SAM_SIZE)
    if not layer or not _scales(layer):
        return steps
    # A config may describe the graph's input, or what its first layer sees. In the second case the
    # pixels would be normalised twice, and black to white would span far from the usual 1 to 5.
    own = layer.scaling
    span = 255 * np.mean(Affine.of(steps, len(own.scale)).scale * own.scale)
    if 0.5 < span < 8:
        return steps
    inverse = Normalize(mean=tuple(own.offset.tolist()), std=tuple(own.scale.tolist()), divisor=1)
    return (*steps, inverse)
