"""The arrays that outputs are made from. Each is read from scores, or painted from instances."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import cv2
import numpy as np

from segserve.errors import BadOption
from segserve.imaging.arrays import Array, to_byte
from segserve.imaging.classes import Class, Kind
from segserve.imaging.scores import ScoreRegion
from segserve.results import decision
from segserve.results.blocks import OutputArray
from segserve.results.instances import painted
from segserve.results.spec import ResultSpec
from segserve.work import Work

CERTAIN = 65_535
"""A probability of 1, in `label_scores`."""


def mask(spec: ResultSpec) -> OutputArray:
    """Class ids; for a multilabel model, a plane of 0 and 1 for each class."""
    kind, threshold = spec.kind, spec.threshold
    if kind is not Kind.MULTILABEL:
        return OutputArray(
            (),
            spec.id_dtype,
            lambda p: decision.labels(p, kind, threshold, spec.usual_threshold),
            is_labels=True,
            nodata=spec.nodata_id,
            paint=lambda found: painted(
                found,
                [i.class_id for i in found],
                spec.size,
                spec.id_dtype,
                spec.background_id or 0,
            ),
            is_mask=True,
        )

    def read(region: ScoreRegion) -> Array:
        return np.stack([decision.foreground(region.channel(i), kind, threshold) for i in spec.ids])

    return OutputArray((len(spec.ids),), np.dtype(np.uint8), read, is_labels=True, is_mask=True)


def chosen_mask(spec: ResultSpec) -> OutputArray:
    """As `mask`, but where classes are chosen among ids, their union."""
    joined = spec.chosen and spec.kind is not Kind.MULTILABEL
    return union_mask(spec) if joined else mask(spec)


def instance_ids(spec: ResultSpec) -> OutputArray:
    """0 for no instance, and else 1 more than the index of the best one there."""
    dtype = np.dtype(np.uint16)
    return OutputArray(
        (),
        dtype,
        nodata=65_535,
        paint=lambda found: painted(found, range(1, len(found) + 1), spec.size, dtype, 0),
    )


def union_mask(spec: ResultSpec) -> OutputArray:
    ids = mask(spec)
    if spec.filtered or spec.per_instance:
        return replace(ids, finish=lambda labels: union(labels, spec), nodata=0, is_mask=False)
    return OutputArray((), np.dtype(np.uint8), lambda region: union(ids.read(region), spec))


def label_map(spec: ResultSpec) -> OutputArray:
    """As `mask`, for replies that can hold only one id for each pixel."""
    if spec.kind is Kind.MULTILABEL:
        raise BadOption(
            "this model's classes overlap, which one label map cannot hold; use /segment"
        )
    return mask(spec)


def planes(ids: Array, spec: ResultSpec, context: Work) -> Iterator[tuple[Class, Array]]:
    """Each chosen class that a mask holds, as 0 and 1."""
    for index, class_id in enumerate(spec.ids):
        context.check_cancelled()
        plane = ids[index] if ids.ndim == 3 else (ids == class_id).view(np.uint8)
        if plane.any():
            yield spec.classes[class_id], plane


def _of_probabilities(
    spec: ResultSpec, depth: tuple[int, ...], dtype: type, then: Callable[[Array], Array]
) -> OutputArray:
    def read(region: ScoreRegion) -> Array:
        values = decision.probabilities(region, spec.kind)
        return then(values[spec.ids] if spec.chosen else values)

    return OutputArray(
        depth, np.dtype(dtype), read, dense=True, nodata=np.nan if dtype is np.float32 else 0
    )


def probabilities(spec: ResultSpec) -> OutputArray:
    return _of_probabilities(spec, (len(spec.ids),), np.float32, lambda p: p)


def confidence(spec: ResultSpec) -> OutputArray:
    return _of_probabilities(spec, (), np.float32, lambda p: p.max(axis=0))


def label_scores(spec: ResultSpec) -> OutputArray:
    """The probability of each pixel's class, or of each plane's, as a share of `CERTAIN`."""
    ids = mask(spec)

    def read(region: ScoreRegion) -> Array:
        values = decision.probabilities(region, spec.kind)
        if spec.kind is Kind.MULTILABEL:
            own = values[spec.ids]
        elif spec.kind.has_winner:
            own = values.max(axis=0)
        else:
            own = np.where(ids.read(region), values[1], values[0])
        scores: Array = (own * CERTAIN + 0.5).astype(np.uint16)
        return scores

    return OutputArray(ids.depth, np.dtype(np.uint16), read, dense=True)


def grey(spec: ResultSpec) -> OutputArray:
    """The highest probability among the chosen classes, as a byte."""
    return _of_probabilities(spec, (), np.uint8, lambda p: to_byte(p.max(axis=0)))


def alpha(spec: ResultSpec) -> OutputArray:
    """The summed probability of the chosen classes; with a threshold, their hard mask."""
    if spec.threshold is not None or spec.per_instance:
        return union_mask(spec)
    return _of_probabilities(spec, (), np.uint8, lambda p: to_byte(np.minimum(p.sum(axis=0), 1)))


def union(ids: Array, spec: ResultSpec) -> Array:
    """255 where a mask holds one of the chosen classes, else 0."""
    if ids.ndim == 3:
        anywhere: Array = ids.max(axis=0) * np.uint8(255)
        return anywhere
    table = np.zeros(np.iinfo(ids.dtype).max + 1, np.uint8)
    table[spec.ids] = 255
    return cv2.LUT(ids, table) if ids.dtype == np.uint8 else table[ids]
