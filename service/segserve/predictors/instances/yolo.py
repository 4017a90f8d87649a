"""Ultralytics' segmentation heads. A mask is a weighted sum of prototypes, cut to its box."""

import math
from collections.abc import Iterator

import numpy as np

from segserve.geometry import Size, Window
from segserve.imaging.arrays import Array
from segserve.imaging.resampler import Resampler1D
from segserve.predictors.instances.family import Family, Thresholds
from segserve.predictors.instances.frame import Frame, Tables, box_of, positive, size_of
from segserve.results.instances import Instance

_MOST_CANDIDATES, _MOST_INSTANCES = 30_000, 300


def _from_anchors(outputs: list[Array], frame: Frame, limits: Thresholds) -> Iterator[Instance]:
    """Each column is a centre, a size, the classes' probabilities and the prototypes' weights."""
    table, prototypes = outputs[0][0], outputs[1][0]
    classes = table[4 : -len(prototypes)]
    scores = classes.max(axis=0)
    found = np.flatnonzero(scores > limits.min_score)
    found = found[np.argsort(-scores[found], kind="stable")][:_MOST_CANDIDATES]
    centres = table[:2, found].T
    halves = table[2:4, found].T / 2
    ids = classes[:, found].argmax(axis=0)
    corners = np.hstack([centres - halves, centres + halves])
    kept = _suppress(corners, ids, limits.iou)
    weights = table[-len(prototypes) :, found[kept]].T
    rows = np.column_stack(
        [corners[kept], scores[found[kept]], ids[kept].astype(np.float32), weights]
    )
    return _instances(rows, prototypes, frame)


def _from_rows(outputs: list[Array], frame: Frame, limits: Thresholds) -> Iterator[Instance]:
    """Each row is a box's corners, its score, its class and the prototypes' weights."""
    rows = outputs[0][0]
    return _instances(rows[rows[:, 4] > limits.min_score], outputs[1][0], frame)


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


ANCHORS = Family(_from_anchors, min_score=0.25, iou=0.7)
ROWS = Family(_from_rows, min_score=0.25)
