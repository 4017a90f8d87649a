"""The arrays that a request asks for, filled in a single pass over its score regions."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np

from segserve.context import RequestContext
from segserve.errors import BadOption
from segserve.geometry import Size
from segserve.imaging.arrays import Array, id_type, to_byte
from segserve.imaging.classes import Class, Kind
from segserve.imaging.postprocess import decision
from segserve.imaging.scores import ScoreRegion

_BAND = 1 << 22  # Cancellation is checked after this many pixels.
_CELLS = 1 << 22  # This many scores are examined at once.


@dataclass(frozen=True)
class ResultSpec:
    """The result's size and classes, which are known before any pixel is decoded."""

    model: str
    size: Size
    kind: Kind
    classes: tuple[Class, ...]
    """Every class that can appear, `unknown` included."""
    chosen: tuple[int, ...] | None = None
    threshold: float | None = None
    usual_threshold: float = 0.5
    """The model's own, for a request that gives none."""

    @property
    def ids(self) -> list[int]:
        return list(self.chosen or range(len(self.classes)))


@dataclass(frozen=True)
class OutputArray:
    """An array of the result's size, and the function that computes a region of it."""

    depth: tuple[int, ...]
    dtype: np.dtype[Any]
    read: Callable[[ScoreRegion], Array]
    dense: bool = False

    @property
    def planes(self) -> int:
        return self.depth[0] if self.depth else 1

    @property
    def pixel_bytes(self) -> int:
        return self.dtype.itemsize * self.planes


@dataclass(frozen=True)
class Prediction:
    """One request's scores, which are computed as `gather` reads them."""

    spec: ResultSpec
    regions: Iterable[ScoreRegion]
    """The network runs as these are read, so they can be read only once."""
    photo: Array | None
    """RGB at the result's size, for the outputs that show it."""
    context: RequestContext

    def gather(self, *wanted: OutputArray) -> list[Array]:
        with self.context.timed("postprocess"):
            arrays = [np.empty(x.depth + self.spec.size.shape, x.dtype) for x in wanted]
            for region in self.regions:
                arrays = [self._fill(a, x, region) for a, x in zip(arrays, wanted, strict=True)]
                del region  # Otherwise its scores would stay alive through the next run.
            return arrays

    def _fill(self, array: Array, output: OutputArray, region: ScoreRegion) -> Array:
        width, height = region.size
        bands = max(region.size.pixels // _BAND, region.terms[0].cells.size // _CELLS) + 1
        if bands == 1 and region.size == self.spec.size and not output.dense:
            return np.ascontiguousarray(output.read(region), output.dtype)  # This saves a copy.
        for _, part in (
            region.pieces() if output.dense else region.split(Size(width, -(-height // bands)))
        ):
            self.context.check_cancelled()
            rows = slice(part.top, part.top + part.size.height)
            array[..., rows, part.left : part.left + part.size.width] = output.read(part)
        return array


def mask(spec: ResultSpec) -> OutputArray:
    """Class ids; for a multilabel model, a plane of 0 and 1 for each class."""
    kind, threshold = spec.kind, spec.threshold
    if kind is not Kind.MULTILABEL:
        return OutputArray(
            (),
            id_type(len(spec.classes)),
            lambda p: decision.labels(p, kind, threshold, spec.usual_threshold),
        )

    def read(region: ScoreRegion) -> Array:
        return np.stack([decision.foreground(region.channel(i), kind, threshold) for i in spec.ids])

    return OutputArray((len(spec.ids),), np.dtype(np.uint8), read)


def chosen_mask(spec: ResultSpec) -> OutputArray:
    """As `mask`, but where classes are chosen among ids, their union."""
    return union_mask(spec) if spec.chosen and spec.kind is not Kind.MULTILABEL else mask(spec)


def union_mask(spec: ResultSpec) -> OutputArray:
    ids = mask(spec)
    return OutputArray((), np.dtype(np.uint8), lambda region: union(ids.read(region), spec))


def label_map(spec: ResultSpec) -> OutputArray:
    """As `mask`, for replies that can hold only one id for each pixel."""
    if spec.kind is Kind.MULTILABEL:
        raise BadOption(
            "this model's classes overlap, which one label map cannot hold; use /segment"
        )
    return mask(spec)


def planes(ids: Array, spec: ResultSpec, context: RequestContext) -> Iterator[tuple[Class, Array]]:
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

    return OutputArray(depth, np.dtype(dtype), read, dense=True)


def probabilities(spec: ResultSpec) -> OutputArray:
    return _of_probabilities(spec, (len(spec.ids),), np.float32, lambda p: p)


def confidence(spec: ResultSpec) -> OutputArray:
    return _of_probabilities(spec, (), np.float32, lambda p: p.max(axis=0))


def grey(spec: ResultSpec) -> OutputArray:
    """The highest probability among the chosen classes, as a byte."""
    return _of_probabilities(spec, (), np.uint8, lambda p: to_byte(p.max(axis=0)))


def alpha(spec: ResultSpec) -> OutputArray:
    """The summed probability of the chosen classes; with a threshold, their hard mask."""
    if spec.threshold is not None:
        return union_mask(spec)
    return _of_probabilities(spec, (), np.uint8, lambda p: to_byte(np.minimum(p.sum(axis=0), 1)))


def union(ids: Array, spec: ResultSpec) -> Array:
    """255 where a mask holds one of the chosen classes, else 0."""
    if ids.ndim == 3:
        anywhere: Array = ids.max(axis=0) * np.uint8(255)
        return anywhere
    table = np.zeros(max(256, len(spec.classes)), np.uint8)
    table[spec.ids] = 255
    return cv2.LUT(ids, table) if ids.dtype == np.uint8 else table[ids]
