"""Loading an instance model. Each family names the outputs that its function reads, and checks them."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from segserve.configs import ultralytics
from segserve.configs.manifest import Manifest
from segserve.context import RequestContext
from segserve.errors import ModelError
from segserve.geometry import Size
from segserve.predictors import loading
from segserve.predictors.instances import mask_former, mask_rcnn, queries, yolo
from segserve.predictors.instances import mask_rcnn_graph as mask_rcnn_graph
from segserve.predictors.instances.family import Family
from segserve.predictors.instances.predictor import InstancePredictor
from segserve.runtime import footprint
from segserve.runtime.footprint import Footprint
from segserve.runtime.graph import files
from segserve.runtime.graph.editor import ending_at
from segserve.runtime.graph.image_graph import ImageGraph, tried
from segserve.runtime.graph.lookup import Graph, output_names
from segserve.runtime.image_network import ExpectedInputs, ImageNetwork
from segserve.runtime.providers import ProviderConfig
from segserve.settings import Settings

Try = Callable[[Graph], tuple[ImageGraph, list[tuple[int, ...]]]]
_TRANSFORMERS_RF_DETR = ("pred_boxes", "logits", "pred_masks")
_MASK_CELLS = 28 * 28
_PHOTO_BYTES = 48  # Mask R-CNN holds the photo as floats, and its centred and scaled copies.


@dataclass(frozen=True)
class _Found:
    graph: ImageGraph
    family: Family
    classes: int
    labels: tuple[str, ...]
    footprint: Footprint | None = None
    has_background: bool = False


def load(
    manifest: Manifest,
    name: str,
    settings: Settings,
    target: ProviderConfig,
    context: RequestContext,
) -> loading.Loaded:
    loading.refuse_dense_keys(manifest)
    model, trials = loading.open_graph(manifest.onnx, settings, context)
    hints = loading.hints_of(manifest, settings)
    read = _FAMILIES[manifest.config.postprocess.family]
    found = read(manifest, model, lambda edited: tried(edited, hints, trials))
    graph, classes = found.graph, loading.classes_of(manifest, found.classes, found.labels)
    image_input = loading.fitted_input(manifest, graph.input)
    usual = image_input.preprocessor.usual_size
    # A graph that sorts its detections gives them in another order after the least change.
    ordered = manifest.config.postprocess.family == "yolo_anchors"
    if settings.optimize and ordered:
        graph = loading.optimized(graph, usual, target)
    largest = loading.largest_input(graph.input, settings)
    usage = ExpectedInputs(
        image_input.preprocessor.normalize, [usual] if usual else [], largest, ordered=ordered
    )
    predictor = InstancePredictor(
        name=name,
        classes=classes,
        has_background=found.has_background,
        input=image_input,
        network=ImageNetwork(graph, found.footprint or footprint.measure(graph), target, usage),
        ambiguity=manifest.ambiguity,
        family=found.family,
    )
    return predictor, graph.describe()


def _expect(fits: bool, shapes: list[tuple[int, ...]], whose: str) -> None:
    if not fits:
        listed = " and ".join(str(list(shape)) for shape in shapes)
        raise ModelError(
            f"the graph gives {listed}, which is not what {whose} gives; export it again"
        )


def _names_no_object(label: str) -> bool:
    """In a list of objects, "void" is one of them: the usual defect of a weld or a solder joint."""
    return loading.is_background(label) and "void" not in label.lower()


def _yolo(manifest: Manifest, model: Graph, run: Try) -> _Found:
    graph, shapes = run(model)
    _expect(list(map(len, shapes)) == [3, 4], shapes, "an Ultralytics segmentation model")
    (table, (_, weights, *_)), labels = shapes, manifest.labels
    agnostic = ultralytics.is_yoloe(files.metadata(manifest.onnx))
    if manifest.config.postprocess.family == "yolo_rows":
        _expect(table[2] == 6 + weights, shapes, "an export with nms=True or end2end")
        count = len(manifest.config.labels or labels) or 256
        return _Found(graph, yolo.from_rows(agnostic), count, labels)
    count = table[1] - 4 - weights
    _expect(
        count > 0 and len(manifest.config.labels) in (0, count), shapes, "an export without nms"
    )
    return _Found(graph, yolo.from_anchors(agnostic), count, labels)


def _mask_rcnn(manifest: Manifest, model: Graph, run: Try) -> _Found:
    head, labels = mask_rcnn_graph.find_head(model), manifest.labels
    graph, shapes = run(ending_at(model, head.outputs))
    _expect(list(map(len, shapes)) == [2, 1, 1, 4], shapes, "torchvision's Mask R-CNN")
    if labels and len(labels) == head.classes - 1 and not _names_no_object(labels[0]):
        labels = ("background", *labels)
    # The test image has no detections, so the mask head's tensors are counted apart.
    head_bytes = 4 * 3 * head.cap * _MASK_CELLS * max(head.channels, head.classes)
    # This shape reaches both of the usual bounds on its sides.
    wide = graph.input.fitted(Size(200, 120))
    measured = footprint.measure(replace(graph, probe=wide)).at_any_size(
        wide, _PHOTO_BYTES, head_bytes
    )
    labels = labels or ("background", *map(str, range(1, head.classes)))
    family = mask_rcnn.family(head.cap)
    return _Found(graph, family, head.classes, labels, measured, has_background=True)


def _mask_former(manifest: Manifest, model: Graph, run: Try) -> _Found:
    graph, shapes = run(mask_former.queries(model))
    _expect(list(map(len, shapes)) == [3, 4] and shapes[0][1] == shapes[1][1], shapes, "MaskFormer")
    rule = manifest.config.postprocess.mask_queries
    panoptic, labels = manifest.serve.task == "panoptic", manifest.labels
    family = queries.mask_former(rule.size if rule else None, panoptic)
    # Its queries learn a mask for every class of the data set, even for a background.
    is_background = loading.is_background if panoptic else _names_no_object
    has_background = bool(labels) and is_background(labels[0])
    return _Found(graph, family, shapes[0][2] - 1, labels, has_background=has_background)


def _rf_detr(manifest: Manifest, model: Graph, run: Try) -> _Found:
    # transformers gives the classes before the boxes, and may add other outputs.
    if set(_TRANSFORMERS_RF_DETR) <= set(output_names(model)):
        model = ending_at(model, _TRANSFORMERS_RF_DETR)
    graph, shapes = run(model)
    _expect(list(map(len, shapes)) == [3, 3, 4] and shapes[0][2] == 4, shapes, "RF-DETR")
    count, labels = shapes[1][2], manifest.labels
    # Its head has a class more than it has names, and its names may be those of a larger set.
    if not manifest.serve.labels or len(labels) == count - 1:
        labels = (*labels, *map(str, range(len(labels), count)))[:count]
    return _Found(
        graph,
        queries.rf_detr(manifest.config.postprocess.most_instances or shapes[0][1]),
        count,
        labels,
    )


_FAMILIES: dict[str | None, Callable[[Manifest, Graph, Try], _Found]] = {
    "yolo_anchors": _yolo,
    "yolo_rows": _yolo,
    "mask_rcnn": _mask_rcnn,
    "rf_detr": _rf_detr,
    None: _mask_former,
}
