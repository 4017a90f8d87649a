"""Ultralytics' segmentation heads. A mask is a weighted sum of prototypes, cut to its box."""

import math
from collections.abc import Iterator
from functools import partial

import numpy as np

from segserve.geometry import Size, Window
from segserve.imaging.arrays import Array
from segserve.imaging.resampler import Resampler1D
from segserve.predictors.instances.family import Criteria, Family
from segserve.predictors.instances.frame import Frame, Tables, box_of, positive, size_of
from segserve.results.instances import Instance
from segserve.work import Work

_MOST_CANDIDATES, _MOST_INSTANCES = 30_000, 300
_SCORES_AT_ONCE = 1 << 19


def from_anchors(agnostic: bool) -> Family:
    """For a raw export. With `agnostic`, an object is given under its best class alone."""
    return Family(partial(_from_anchors, agnostic), min_score=0.25, iou=0.7)


def from_rows(agnostic: bool) -> Family:
    """For an export that chooses its instances itself: with nms=True, or end to end."""
    return Family(partial(_from_rows, agnostic), min_score=0.25)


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
    alive, kept = np.ones(len(corners), bool), list[int]()
    while len(kept) < _MOST_INSTANCES and alive.any():
        kept.append(best := int(alive.argmax()))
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
