"""Models that give a class and a mask for each query: MaskFormer, Mask2Former and RF-DETR."""

import math
from collections.abc import Iterator
from functools import partial

import cv2
import numpy as np

from segserve.imaging.arrays import Array, softmax
from segserve.imaging.scores import LazyResize, ScoreRegion
from segserve.predictors import decision
from segserve.predictors.instances.family import Criteria, Family
from segserve.predictors.instances.frame import Frame, box_of, positive, size_of
from segserve.results.instances import Instance, Mask
from segserve.work import Work

_LEAST_KEPT = 0.8  # A panoptic segment must win more than this share of the pixels that it claims.
_CLAIM_BYTES = 10  # Each cell of each query is a float, which the contest copies and compares.


def _best_pairs(scores: Array, count: int, criteria: Criteria) -> Iterator[tuple[int, int, float]]:
    """The query, class and score of each of the best pairs among the chosen classes."""
    chosen = np.flatnonzero(criteria.chooses(np.arange(scores.shape[1])))
    scores = scores[:, chosen]
    for index in np.argsort(-scores.ravel(), kind="stable")[:count]:
        query, column = divmod(int(index), len(chosen))
        score = float(scores[query, column])
        if score >= criteria.min_score:
            yield query, int(chosen[column]), score


def _resized(logits: Array, side: int | None) -> Array:
    return cv2.resize(logits, (side, side)) if side else logits


def _sigmoid(logits: Array) -> Array:
    """Far from every object the winner rests on values near underflow, so nothing is clipped."""
    with np.errstate(over="ignore"):
        probabilities: Array = 1 / (1 + np.exp(-logits))
    return probabilities


def _instances(
    side: int | None, outputs: list[Array], frame: Frame, criteria: Criteria, work: Work
) -> Iterator[Instance]:
    """The last class is "no object". A score is the class's times the mask's mean probability."""
    classes, masks = softmax(outputs[0][0].T).T[:, :-1], outputs[1][0]
    across, down = frame.tables(size_of(_resized(masks[0], side)), nearest=True)
    for query, class_id, share in _best_pairs(classes, len(classes), criteria):
        logits = _resized(masks[query], side)
        inside = logits > 0
        if not inside.any():
            continue
        score = share * float(_sigmoid(logits[inside]).mean())
        if score >= criteria.min_score:
            mask = Mask.of(inside.take(across.first, axis=1).take(down.first, axis=0))
            if mask.pixels:
                yield Instance(class_id, score, mask)


def _segments(
    side: int | None, outputs: list[Array], frame: Frame, criteria: Criteria, work: Work
) -> Iterator[Instance]:
    """Each pixel goes to the query with the highest score times probability."""
    classes, masks = softmax(outputs[0][0].T).T, outputs[1][0]
    ids, scores = classes.argmax(axis=1), classes.max(axis=1)
    kept = np.flatnonzero((ids != classes.shape[1] - 1) & (scores > criteria.min_score))
    if not kept.size:
        return
    shape = (len(kept), *_resized(masks[0], side).shape)
    work.reserve(_CLAIM_BYTES * math.prod(shape))
    claims = np.empty(shape, np.float32)
    for index, query in enumerate(kept):
        claims[index] = _sigmoid(_resized(masks[query], side)) * scores[query]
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


def _detections(
    count: int, outputs: list[Array], frame: Frame, criteria: Criteria, work: Work
) -> Iterator[Instance]:
    """Boxes are a centre and a size from 0 to 1. Masks cover the whole input, and are not cut to them."""
    boxes, logits, masks = (output[0] for output in outputs)
    tables = frame.tables(size_of(masks))
    for query, class_id, score in _best_pairs(_sigmoid(logits), count, criteria):
        centre, half = boxes[query, :2], np.maximum(boxes[query, 2:], 0) / 2
        corners = frame.to_photo(np.array([centre - half, centre + half]) * frame.fed)
        yield Instance(
            class_id, score, positive(masks[query], tables), box_of(np.clip(corners, 0, frame.size))
        )


def mask_former(side: int | None, panoptic: bool) -> Family:
    """Mask2Former's processor first resizes every mask to a square of this side."""
    return Family(partial(_segments if panoptic else _instances, side))


def rf_detr(count: int) -> Family:
    return Family(partial(_detections, count))
