"""Ultralytics' segmentation heads. A mask is a weighted sum of prototypes, cut to its box."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from segserve.configs import ultralytics
from segserve.configs.config import Config, Postprocess
from segserve.configs.manifest import Manifest
from segserve.geometry import Size, Window
from segserve.imaging.arrays import Array
from segserve.imaging.resampler import Resampler1D
from segserve.predictors.instances.family import (
    Criteria,
    Decoding,
    Family,
    FamilyGraph,
    RunTrial,
    check_shapes,
    ranks,
)
from segserve.predictors.instances.frame import Frame, Tables, box_of, positive, size_of
from segserve.results.instances import Instance
from segserve.runtime.graph import files
from segserve.runtime.graph.lookup import Graph
from segserve.work import Work

_ANCHORS = "yolo_anchors"  # A raw export gives a column for each anchor.
_ROWS = "yolo_rows"  # An export with nms=True, or an end-to-end one, gives a row for each instance.
_MOST_CANDIDATES = 30_000
_MOST_INSTANCES = 300
_SCORES_AT_ONCE = 1 << 19


def _read_metadata(metadata: dict[str, str], source: str) -> Config | None:
    if not ultralytics.wrote(metadata) or metadata.get("task") != "segment":
        return None
    given = ultralytics.parse(metadata)
    # Two classes give a raw output the same side as rows have, so the metadata must decide.
    name = _ROWS if given.end2end or given.args.get("nms") else _ANCHORS
    return replace(ultralytics.letterboxed(given, source), postprocess=Postprocess(family=name))


def _is_yoloe(metadata: dict[str, str]) -> bool:
    """Older exports name the head only in their description."""
    name = metadata.get("head") or metadata.get("description", "").removeprefix("Ultralytics ")
    return name.upper().startswith("YOLOE")


def _load(manifest: Manifest, model: Graph, run_trial: RunTrial) -> FamilyGraph:
    graph, shapes = run_trial(model)
    check_shapes(ranks(shapes) == [3, 4], shapes, "an Ultralytics segmentation model")
    table, prototypes = shapes
    exported_count = len(manifest.config.labels)
    # YOLOE's classes are prompts, which may overlap, so an object is given under its best one alone.
    agnostic = _is_yoloe(files.metadata(manifest.onnx))
    if manifest.config.postprocess.family == _ROWS:
        check_shapes(table[2] == 6 + prototypes[1], shapes, "an export with nms=True or end2end")
        count = exported_count or len(manifest.labels) or 256
        decoding = Decoding(partial(_from_rows, agnostic), min_score=0.25)
        return FamilyGraph(graph, decoding, count, manifest.labels)
    count = table[1] - 4 - prototypes[1]
    check_shapes(count > 0 and exported_count in (0, count), shapes, "an export without nms")
    decoding = Decoding(partial(_from_anchors, agnostic), min_score=0.25, iou=0.7)
    return FamilyGraph(graph, decoding, count, manifest.labels, ordered=True)


def _from_anchors(
    agnostic: bool, outputs: list[Array], frame: Frame, criteria: Criteria, work: Work
) -> Iterator[Instance]:
    """Each column is a centre, a size, the classes' probabilities and the prototypes' weights."""
    table, prototypes = outputs[0][0], outputs[1][0]
    classes = table[4 : -len(prototypes)]
    scores = classes.max(axis=0)
    found = np.flatnonzero(scores > criteria.min_score)
    found = found[np.argsort(-scores[found], kind="stable")]
    ids = _best_classes(classes, found)
    candidates = np.flatnonzero(criteria.chooses(ids))[:_MOST_CANDIDATES]
    found, ids = found[candidates], ids[candidates]
    centres = table[:2, found].T
    halves = table[2:4, found].T / 2
    corners = np.hstack([centres - halves, centres + halves])
    kept = _suppress(corners, np.zeros_like(ids) if agnostic else ids, criteria.iou)
    weights = table[-len(prototypes) :, found[kept]].T
    rows = np.column_stack(
        [corners[kept], scores[found[kept]], ids[kept].astype(np.float32), weights]
    )
    return _instances(rows, prototypes, frame)


def _best_classes(classes: Array, anchors: Array) -> Array:
    """A few anchors at a time, since a copy of all their scores can take hundreds of megabytes."""
    ids = np.empty(len(anchors), np.int64)
    step = max(1, _SCORES_AT_ONCE // len(classes))
    for start in range(0, len(anchors), step):
        part = slice(start, start + step)
        ids[part] = classes[:, anchors[part]].argmax(axis=0)
    return ids


def _from_rows(
    agnostic: bool, outputs: list[Array], frame: Frame, criteria: Criteria, work: Work
) -> Iterator[Instance]:
    """Each row is a box's corners, its score, its class and the prototypes' weights, best first."""
    rows = outputs[0][0]
    scores, ids = rows[:, 4], rows[:, 5].astype(int)
    criteria.check_graph_cap(ids, scores, len(rows), "with no nms argument, or a higher max_det")
    rows = rows[(scores > criteria.min_score) & criteria.chooses(ids)]
    if agnostic:  # An end-to-end head repeats an anchor's box for each class that scores well.
        _, firsts = np.unique(rows[:, :4], axis=0, return_index=True)
        rows = rows[np.sort(firsts)]
    return _instances(rows, outputs[1][0], frame)


def _suppress(corners: Array, ids: Array, most_iou: float) -> list[int]:
    """Non-maximum suppression within each class, of boxes that are sorted best first."""
    areas = (corners[:, 2:] - corners[:, :2]).prod(axis=1)
    alive = np.ones(len(corners), bool)
    kept: list[int] = []
    while len(kept) < _MOST_INSTANCES and alive.any():
        best = int(alive.argmax())
        kept.append(best)
        alive[best] = False
        rivals = np.flatnonzero(alive & (ids == ids[best]))
        low = np.maximum(corners[rivals, :2], corners[best, :2])
        high = np.minimum(corners[rivals, 2:], corners[best, 2:])
        shared = np.maximum(high - low, 0).prod(axis=1)
        alive[rivals[shared > most_iou * (areas[rivals] + areas[best] - shared)]] = False
    return kept


def _instances(rows: Array, prototypes: Array, frame: Frame) -> Iterator[Instance]:
    across, down = _tables(size_of(prototypes), frame)
    for row in rows:
        corners = np.clip(frame.to_photo(row[:4].reshape(2, 2)), 0, frame.size)
        left, top, right, bottom = map(math.ceil, corners.ravel())
        if left >= right or top >= bottom:
            continue
        near = down[top:bottom].reach, across[left:right].reach
        logits = np.zeros(prototypes.shape[1:], np.float32)
        logits[near] = np.einsum("c,chw->hw", row[6:], prototypes[(..., *near)])
        mask = positive(logits, (across, down), Window(left, top, right - left, bottom - top))
        if mask.pixels:
            yield Instance(int(row[5]), float(row[4]), mask, box_of(corners))


def _tables(cells: Size, frame: Frame) -> Tables:
    """The prototypes are enlarged until the padding is whole cells, cropped, and resized to the photo."""
    edges = frame.corners * cells / frame.fed
    factor = next((n for n in (1, 2) if np.allclose(edges * n, np.rint(edges * n), rtol=0)), 4)

    def table(side: int) -> Resampler1D:
        start, stop = np.rint(edges[:, side] * factor).astype(int).tolist()
        cropped = Resampler1D.linear(cells[side], cells[side] * factor)[
            start : max(stop, start + 1)
        ]
        return Resampler1D.linear(len(cropped), frame.size[side]).after(cropped)

    return table(0), table(1)


FAMILY = Family(
    title="Ultralytics", names=(_ANCHORS, _ROWS), load=_load, read_metadata=_read_metadata
)
