"""What the graphs of a SAM export take and give."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from onnx import TensorProto, helper

from segserve.errors import ModelError, quoted
from segserve.geometry import Size
from segserve.imaging.preprocess.preprocessor import Affine
from segserve.runtime.graph import files
from segserve.runtime.graph.editor import Editor, ending_at
from segserve.runtime.graph.image_graph import with_batch_axis
from segserve.runtime.graph.lookup import Graph, output_names
from segserve.runtime.input_spec import possible_inputs
from segserve.runtime.trials import Trials

CORNERS = "segserve/box_corners"
_POINTS = ("input_points", "point_coords")
_PROMPTS = {
    *_POINTS,
    CORNERS,
    "input_labels",
    "input_boxes",
    "point_labels",
    "mask_input",
    "has_mask_input",
    "orig_im_size",
}
_SCORES, _MASKS = ("iou_scores", "iou_predictions"), ("pred_masks", "low_res_masks", "masks")
_TRIED = Size(64, 32)


@dataclass(frozen=True)
class DecoderSpec:
    """A decoder's inputs."""

    inputs: dict[str, np.dtype[Any]]
    embeddings: dict[str, int]
    """The encoder's output that each of the inputs which are no prompt takes."""

    @property
    def is_official(self) -> bool:
        return "point_coords" in self.inputs


def is_decoder(path: Path) -> bool:
    return any(value.name in _POINTS for value in files.interface(path)[0])


def read_decoder(model: Graph, encoded: list[str]) -> tuple[Graph, DecoderSpec]:
    """The graph up to its scores and its small masks. `encoded` names the encoder's outputs."""
    names = output_names(model)
    scores, masks = (next((n for n in known if n in names), None) for known in (_SCORES, _MASKS))
    # The first SAM's `masks` are cropped for one shape of photo. SAM 2's are only resized.
    if not scores or not masks or (masks == "masks" and len(encoded) < 3):
        raise ModelError(
            f"the decoder gives {', '.join(names)}; export one that gives iou_scores and pred_masks, "
            "or iou_predictions and low_res_masks"
        )
    model = ending_at(model, [scores, masks])
    if any(value.name == "input_boxes" for value in model.graph.input):
        model = _with_optional_box(model)
    inputs = {
        value.name: np.dtype(helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type))
        for value in model.graph.input
    }
    others = [name for name in inputs if name not in _PROMPTS]
    if len(others) == len(encoded) == 1:
        encoded = others
    for name in others:
        if name not in encoded:
            raise ModelError(
                f"the decoder needs {quoted(name)}, and the encoder gives {', '.join(encoded)}; use "
                "the two graphs of one export"
            )
    return model, DecoderSpec(inputs, {name: encoded.index(name) for name in others})


def _with_optional_box(model: Graph) -> Graph:
    """A traced decoder always joins a box's two tokens to the points'. CORNERS says how many to keep."""
    editor, of_points, of_box = Editor(model), {"input_points"}, {"input_boxes"}
    for node in editor.nodes():
        if node.op == "Concat" and node.inputs[0] in of_points and node.inputs[-1] in of_box:
            corners = editor.add_input(CORNERS, TensorProto.INT64, [1])
            editor.set_input(node, -1, editor.add("Slice", node.inputs[-1], [0], corners, [2]))
            return editor.to_model()
        for reached in (of_points, of_box):
            if node.op != "Shape" and reached.intersection(node.inputs):
                reached.update(node.outputs)
    raise ModelError(
        "the decoder takes input_boxes, but not as transformers' SamModel does; use the decoder that "
        "optimum-cli exports, or the official one"
    )


def before_first_layer(
    model: Graph, trials: Trials, levels: tuple[int, int]
) -> tuple[Size, list[float]]:
    """The size that an encoder's first convolution gets, and what two grey levels have become by then."""
    # In a quantised encoder, the pixels are floats only until they are quantised for that layer.
    layers = ("Conv", "DynamicQuantizeLinear")
    first = next(Editor(model).nodes(*layers), None)
    if not first:
        raise ModelError("the encoder has no convolution, so it is not SAM's")
    front = with_batch_axis(ending_at(model, first.inputs[:1]))
    spec, run = possible_inputs(front)[0], trials.open(front)
    fed = spec.fitted(_TRIED)
    planes = (np.full((3, *fed.shape), level, np.uint8) for level in levels)
    seen = [run({spec.name: spec.tensor(each, Affine.of((), 3))})[0] for each in planes]
    return Size(*seen[0].shape[:1:-1]), [float(values.flat[0]) for values in seen]
