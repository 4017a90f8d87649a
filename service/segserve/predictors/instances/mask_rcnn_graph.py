"""Finding torchvision's Mask R-CNN, and the small masks from which it pastes photo-sized ones."""

from dataclasses import dataclass
from pathlib import Path

from onnx import TensorProto

from segserve.errors import ModelError
from segserve.runtime.graph import files, lookup
from segserve.runtime.graph.editor import ending_at
from segserve.runtime.graph.lookup import Graph

_OUTPUT_TYPES = [TensorProto.FLOAT, TensorProto.INT64, TensorProto.FLOAT, TensorProto.FLOAT]
_USUAL_CAP = 100


@dataclass(frozen=True)
class Head:
    """The tensors to serve, and the mask head's sizes."""

    outputs: list[str]
    """Boxes, labels, scores, and each box's own mask."""
    classes: int
    channels: int
    cap: int
    """The most detections that the graph keeps."""


def is_export(path: Path) -> bool:
    """It carries no metadata, so it is known by its outputs and two of its operators."""
    inputs, outputs = files.interface(path)
    kinds = [value.type.tensor_type.elem_type for value in outputs]
    return (
        len(inputs) == 1
        and kinds == _OUTPUT_TYPES
        and files.mentions(path, "RoiAlign", "NonMaxSuppression")
    )


def find_head(model: Graph) -> Head:
    """The masks are pasted by a Loop, from a padded copy of the mask head's probabilities."""
    *others, pasted = (value.name for value in model.graph.output)
    nodes = ending_at(model, [pasted]).graph.node
    pad = next((node for node in reversed(nodes) if node.op_type == "Pad"), None)
    nodes = ending_at(model, [pad.input[0]]).graph.node if pad else nodes
    layers = [node for node in nodes if node.op_type in ("Conv", "ConvInteger", "Sigmoid")]
    last = layers[-2] if len(layers) > 1 and layers[-1].op_type == "Sigmoid" else None
    weights = {tensor.name: tensor.dims for tensor in model.graph.initializer}
    if not (pad and last and last.op_type != "Sigmoid" and last.input[1] in weights):
        raise ModelError(
            "this Mask R-CNN does not paste its masks as torchvision's does; export it with "
            "torch.onnx.export(..., dynamo=False)"
        )
    classes, channels = weights[last.input[1]][:2]
    return Head([*others, pad.input[0]], classes, channels, _cap(model, others[2]))


def _cap(model: Graph, scores: str) -> int:
    """The scores are gathered by the first so many indices that the last suppression keeps."""
    body = ending_at(model, [scores]).graph
    last = next((node for node in reversed(body.node) if node.op_type == "Slice"), None)
    end = lookup.constant(body, last.input[2]) if last and len(last.input) > 2 else None
    if end is None or end.size != 1 or not 0 < end.item() < 2**31 - 1:
        return _USUAL_CAP
    return int(end.item())
