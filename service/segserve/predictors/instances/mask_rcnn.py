"""torchvision's Mask R-CNN, cut before it pastes its masks. Each is small, and belongs to a box."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
from onnx import TensorProto

from segserve.configs.config import Config, Postprocess
from segserve.configs.manifest import Manifest
from segserve.errors import ModelError
from segserve.geometry import Size, Window
from segserve.imaging.arrays import Array
from segserve.imaging.preprocess.transforms import Normalize
from segserve.imaging.resampler import Resampler1D
from segserve.imaging.scores import LazyResize, ScoreRegion
from segserve.predictors import decision
from segserve.predictors.instances.family import (
    Criteria,
    Decoding,
    Family,
    FamilyGraph,
    RunTrial,
    check_shapes,
    names_no_object,
    ranks,
)
from segserve.predictors.instances.frame import Frame, box_of
from segserve.results.instances import Instance, Mask
from segserve.runtime import footprint
from segserve.runtime.graph import files, lookup
from segserve.runtime.graph.editor import ending_at
from segserve.runtime.graph.lookup import Graph
from segserve.work import Work

_NAME = "mask_rcnn"
_TITLE = "torchvision's Mask R-CNN"
_MASK_CELLS = 28 * 28
_PHOTO_BYTES = 48  # The graph holds the photo as floats, and its centred and scaled copies.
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


def _recognise_graph(path: Path) -> Config | None:
    """It carries no metadata, so it is known by its outputs and two of its operators."""
    inputs, outputs = files.interface(path)
    types = [value.type.tensor_type.elem_type for value in outputs]
    if len(inputs) != 1 or types != _OUTPUT_TYPES:
        return None
    if not files.mentions(path, "RoiAlign", "NonMaxSuppression"):
        return None
    return Config(path.name, (Normalize(mean=(0,), std=(1,)),), Postprocess(family=_NAME))


def _load(manifest: Manifest, model: Graph, run_trial: RunTrial) -> FamilyGraph:
    head = find_head(model)
    graph, shapes = run_trial(ending_at(model, head.outputs))
    check_shapes(ranks(shapes) == [2, 1, 1, 4], shapes, _TITLE)

    labels = manifest.labels
    if not labels:
        labels = ("background", *map(str, range(1, head.classes)))
    elif len(labels) == head.classes - 1 and not names_no_object(labels[0]):
        labels = ("background", *labels)

    # A trial's image has no detections, so the mask head's tensors are counted apart.
    head_bytes = 4 * 3 * head.cap * _MASK_CELLS * max(head.channels, head.classes)
    # This shape reaches both of the usual bounds on its sides.
    wide = graph.input.fitted(Size(200, 120))
    measured = footprint.measure(replace(graph, trial_size=wide)).at_any_size(
        wide, _PHOTO_BYTES, head_bytes
    )
    decoding = Decoding(partial(_decode, head.cap))
    return FamilyGraph(
        graph,
        decoding,
        head.classes,
        labels,
        has_background=True,
        footprint=measured,
        own_sides=_own_sides(model),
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


def _own_sides(model: Graph) -> tuple[int, int] | None:
    """The graph scales by the lesser of min_size over its short side and max_size over its long one."""
    made_by = lookup.producers(model.graph)
    lesser = next((node for node in model.graph.node if node.op_type == "Min"), None)
    ratios = [made_by[name] for name in lesser.input if name in made_by] if lesser else []
    bounds = [
        lookup.constant(model.graph, name)
        for node in ratios
        if node.op_type in ("Mul", "Div")
        for name in node.input
    ]
    sides = [int(bound.item()) for bound in bounds if bound is not None and bound.size == 1]
    return (min(sides), max(sides)) if len(sides) == 2 and min(sides) > 0 else None


def _cap(model: Graph, scores: str) -> int:
    """The scores are gathered by the first so many indices that the last suppression keeps."""
    body = ending_at(model, [scores]).graph
    last = next((node for node in reversed(body.node) if node.op_type == "Slice"), None)
    end = lookup.constant(body, last.input[2]) if last and len(last.input) > 2 else None
    if end is None or end.size != 1 or not 0 < end.item() < 2**31 - 1:
        return _USUAL_CAP
    return int(end.item())


def _decode(
    cap: int, outputs: list[Array], frame: Frame, criteria: Criteria, work: Work
) -> Iterator[Instance]:
    _, labels, scores, _ = outputs
    criteria.check_graph_cap(labels, scores, cap, "with a higher box_detections_per_img")
    for box, label, score, probabilities in zip(*outputs, strict=True):
        if score > criteria.min_score:
            # torchvision truncates float32 corners, so the type decides where a mask is pasted.
            corners = frame.to_photo(box.reshape(2, 2)).ravel().astype(np.float32)
            mask = _pasted(probabilities, corners, Window.whole(frame.size))
            yield Instance(int(label), float(score), mask, box_of(corners))


def _pasted(probabilities: Array, corners: Array, photo: Window) -> Mask:
    """The mask gets a rim of zeros, and its box grows to match and is truncated to whole pixels."""
    cells = np.pad(probabilities, ((0, 0), (1, 1), (1, 1)))
    side = cells.shape[-1]
    low, high = corners[:2], corners[2:]
    centre = (low + high) / 2
    half = (high - low) / 2 * np.float32(side / (side - 2))
    left, top = (centre - half).astype(int).tolist()
    right, bottom = (centre + half).astype(int).tolist()
    box = Window(left, top, max(1, right - left + 1), max(1, bottom - top + 1))
    shown = box.overlap(photo)
    if not shown:
        return Mask.of(np.zeros((0, 0), np.uint8))
    rows, columns = shown.within(box)
    resized = LazyResize(
        cells,
        Resampler1D.linear(side, box.height)[rows],
        Resampler1D.linear(side, box.width)[columns],
    )
    return Mask.of(decision.above(ScoreRegion((resized,)), 0.5), shown.left, shown.top)


FAMILY = Family(
    title=_TITLE,
    names=(_NAME,),
    load=_load,
    recognise_graph=_recognise_graph,
    preprocesses_itself=True,
    reserves_class_0=True,
)
