"""MaskFormer and Mask2Former, which give a class and a mask for each query, for any task."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import cv2
import numpy as np
from onnx import TensorProto

from segserve.configs.config import Config, Section
from segserve.configs.manifest import Manifest
from segserve.errors import ModelError
from segserve.imaging.arrays import Array, softmax
from segserve.imaging.preprocess.transforms import Side
from segserve.imaging.scores import LazyResize, ScoreRegion
from segserve.predictors import decision, loading
from segserve.predictors.instances.family import (
    Criteria,
    Decoding,
    Family,
    FamilyGraph,
    RunTrial,
    best_pairs,
    check_shapes,
    exact_sigmoid,
    names_no_object,
    ranks,
)
from segserve.predictors.instances.frame import Frame, positive, size_of
from segserve.results.instances import Instance, Mask
from segserve.runtime.graph import lookup
from segserve.runtime.graph.editor import Editor
from segserve.runtime.graph.lookup import Graph
from segserve.work import Work

_OUTPUTS = ("class_queries_logits", "masks_queries_logits")
_MASK_SIDES = {"MaskFormer": None, "Mask2Former": 384}  # These are the processors' names.
_TASK_DOUBT = (
    "semantic, instance and panoptic checkpoints of a MaskFormer or Mask2Former have the "
    "same graph; put task: semantic, task: instance or task: panoptic in serve.yaml"
)
_LEAST_KEPT = 0.8  # A panoptic segment must win more than this share of the pixels that it claims.


class _MaskQueries(Section):
    size: Side | None = None
    """The side of the square to which every mask is resized first."""


class _Keys(Section):
    mask_queries: _MaskQueries


def _read_processor(config: Config) -> Config | None:
    if config.processor not in _MASK_SIDES:
        return None
    side = _MASK_SIDES[config.processor]
    postprocess = config.postprocess.with_keys(mask_queries={"size": side} if side else {})
    return replace(config, postprocess=postprocess, scores="weights")


def _mask_side(manifest: Manifest) -> int | None:
    return manifest.config.postprocess.family_keys(_Keys).mask_queries.size


def _load(manifest: Manifest, model: Graph, run_trial: RunTrial) -> FamilyGraph:
    graph, shapes = run_trial(_queries(model))
    check_shapes(ranks(shapes) == [3, 4] and shapes[0][1] == shapes[1][1], shapes, "MaskFormer")
    labels = manifest.labels
    # Its queries learn a mask for every class of the data set, even for a background.
    if manifest.serve.task == "panoptic":
        decode = _segments
        has_background = bool(labels) and loading.is_background(labels[0])
    else:
        decode = _instances
        has_background = bool(labels) and names_no_object(labels[0])
    decoding = Decoding(partial(decode, _mask_side(manifest)))
    return FamilyGraph(graph, decoding, shapes[0][2] - 1, labels, has_background=has_background)


def _queries(model: Graph) -> Graph:
    """The graph that gives the queries' classes and then their masks, mended for onnxruntime."""
    editor = Editor(model)
    if len(editor.outputs) < 2 or editor.opset < 11:
        raise ModelError(
            f"the graph needs the outputs {' and '.join(_OUTPUTS)}, and opset 11 or more"
        )
    # PyTorch's older exporter gives GridSample a float64 grid, which no kernel takes.
    if not any(t.data_type == TensorProto.FLOAT16 for t in lookup.tensors(model.graph)):
        for node in editor.nodes("GridSample"):
            editor.set_input(node, 1, editor.add("Cast", node.inputs[1], to=TensorProto.FLOAT))
    return editor.to_model(_OUTPUTS if set(_OUTPUTS) <= set(editor.outputs) else editor.outputs[:2])


def _class_scores(manifest: Manifest, model: Graph) -> Graph:
    """Its one output is, for each class, the sum over queries of its probability times the mask."""
    size = _mask_side(manifest)
    editor = Editor(_queries(model))
    add = editor.add
    classes, masks = (add("Cast", name, to=TensorProto.FLOAT) for name in editor.outputs)
    if size:
        sizes = add("Concat", add("Slice", add("Shape", masks), [0], [2]), [size, size], axis=0)
        masks = editor.add_bilinear(masks, sizes)
    # The last class is "no object".
    weights = add("Slice", add("Softmax", classes, axis=2), [0], [-1], [2])
    # onnxruntime's Sigmoid is off by up to 1e-7, which picks the class where no query claims a pixel.
    sigmoid = add("Reciprocal", add("Add", add("Exp", add("Neg", masks)), np.array(1.0)))
    flat = add("Reshape", sigmoid, [0, 0, -1])
    scores = add("MatMul", add("Transpose", weights, perm=[0, 2, 1]), flat)
    shape = add("Concat", [0, 0], add("Slice", add("Shape", masks), [2], [4]), axis=0)
    return editor.to_model([add("Reshape", scores, shape)])


def _resized(logits: Array, side: int | None) -> Array:
    return cv2.resize(logits, (side, side)) if side else logits


def _instances(
    side: int | None, outputs: list[Array], frame: Frame, criteria: Criteria, work: Work
) -> Iterator[Instance]:
    """The last class is "no object". A score is the class's times the mask's mean probability."""
    classes = softmax(outputs[0][0].T).T[:, :-1]
    masks = outputs[1][0]
    across, down = frame.tables(size_of(_resized(masks[0], side)), nearest=True)
    for query, class_id, share in best_pairs(classes, len(classes), criteria):
        logits = _resized(masks[query], side)
        inside = logits > 0
        if not inside.any():
            continue
        score = share * float(exact_sigmoid(logits[inside]).mean())
        if score >= criteria.min_score:
            mask = Mask.of(inside.take(across.first, axis=1).take(down.first, axis=0))
            if mask.pixels:
                yield Instance(class_id, score, mask)


def _segments(
    side: int | None, outputs: list[Array], frame: Frame, criteria: Criteria, work: Work
) -> Iterator[Instance]:
    """Each pixel goes to the query with the highest score times probability."""
    classes = softmax(outputs[0][0].T).T
    masks = outputs[1][0]
    ids = classes.argmax(axis=1)
    scores = classes.max(axis=1)
    kept = np.flatnonzero((ids != classes.shape[1] - 1) & (scores > criteria.min_score))
    if not kept.size:
        return
    claims = np.empty((len(kept), *_resized(masks[0], side).shape), np.float32)
    work.reserve(3 * claims.nbytes)  # Finding the winners makes two more arrays of this size.
    for index, query in enumerate(kept):
        claims[index] = exact_sigmoid(_resized(masks[query], side)) * scores[query]
    across, down = frame.tables(size_of(claims))
    region = ScoreRegion((LazyResize(claims, down, across),))
    winners = decision.winners(region)
    for index, query in enumerate(kept):
        work.check_cancelled()
        claimed = positive(claims[index] - np.float32(0.5), (across, down)).pixels
        if not claimed:
            continue
        mask = Mask.of(winners == index)
        if mask.pixels > _LEAST_KEPT * claimed:
            yield Instance(int(ids[query]), float(scores[query]), mask)


# Its configs name no family. They are known by the key mask_queries.
FAMILY = Family(
    title="MaskFormer, Mask2Former",
    keys=_Keys,
    load=_load,
    read_processor=_read_processor,
    class_scores=_class_scores,
    task_doubt=_TASK_DOUBT,
)
