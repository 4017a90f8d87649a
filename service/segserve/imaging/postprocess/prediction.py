"""The arrays that a request asks for, filled in a single pass over its score regions."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import cv2
import numpy as np

from segserve.context import RequestContext
from segserve.errors import BadOption
from segserve.geometry import Size
from segserve.imaging.arrays import Array, id_type, to_byte
from segserve.imaging.classes import Class, Kind
from segserve.imaging.io.print_size import Dpi
from segserve.imaging.io.reader import Photo
from segserve.imaging.postprocess import decision
from segserve.imaging.postprocess.block_store import BlockStore
from segserve.imaging.postprocess.blocks import Block, OutputArray, Strip
from segserve.imaging.postprocess.median import median_filter
from segserve.imaging.postprocess.sieve import sieve
from segserve.imaging.scores import ScoreRegion
from segserve.options import Options

if TYPE_CHECKING:
    from segserve.imaging.geo.georeference import Georeference

CERTAIN = 65_535
"""A probability of 1, in `label_scores`."""


@dataclass(frozen=True)
class ResultSpec:
    """The result's size, place and classes, which are known before any pixel is decoded."""

    model: str
    size: Size
    kind: Kind
    classes: tuple[Class, ...]
    """Every class that can appear, `unknown` included."""
    chosen: tuple[int, ...] | None
    options: Options
    usual_threshold: float
    """The model's own, for a request that gives none."""
    source: Size
    """The whole image's size."""
    georeference: "Georeference | None"
    """The result's own grid."""
    has_nodata: bool = False
    """Whether the image may have pixels that hold no data."""
    dpi: Dpi | None = None
    median: int | None = None
    """The side of the model's median filter on labels."""

    @property
    def id_dtype(self) -> np.dtype[Any]:
        return id_type(len(self.classes) + self.has_nodata)

    @property
    def nodata_id(self) -> int:
        """What a mask holds where the image has no data. No class has this id."""
        return int(np.iinfo(id_type(len(self.classes) + 1)).max)

    @property
    def ids(self) -> list[int]:
        return list(self.chosen or range(len(self.classes)))

    @property
    def threshold(self) -> float | None:
        return self.options.threshold

    @property
    def origin(self) -> tuple[int, int]:
        """Where the result's top left corner lies in the image."""
        return self.options.roi[:2] if self.options.roi else (0, 0)

    @property
    def sieved(self) -> bool:
        return (self.options.min_area or 0) > 1

    @property
    def filtered(self) -> bool:
        """Whether a pixel's label also depends on its neighbours'."""
        return self.sieved or bool(self.median)


@dataclass(frozen=True)
class Prediction:
    """One request's scores, which are computed as `blocks` reads them."""

    spec: ResultSpec
    strips: Iterable[Strip]
    """The network runs as these are read, so they can be read only once."""
    streamed: bool
    """Whether the result comes in several blocks, which are never in memory together."""
    photo: Photo | None
    """At the result's size, for the outputs that show it."""
    context: RequestContext

    def blocks(self, *wanted: OutputArray) -> Iterator[Block]:
        """Each strip from the top down, with `min_area` applied."""
        spec, context = self.spec, self.context
        blocks: Iterator[Block] = (
            b for strip in self.strips for b in strip.blocks(wanted, context)
        )
        if spec.filtered and any(array.is_labels for array in wanted):
            blocks = self._filtered(blocks, [array.is_labels for array in wanted])
        for block in blocks:
            with context.timed("postprocess"):
                pairs = zip(wanted, block.arrays, strict=True)
                block.arrays[:] = [x.finish(array) if x.finish else array for x, array in pairs]
                if block.valid is not None:
                    for x, array in zip(wanted, block.arrays, strict=True):
                        np.copyto(array, x.nodata, "unsafe", ~block.valid)
            yield block

    def _filtered(self, blocks: Iterator[Block], is_labels: list[bool]) -> Iterator[Block]:
        spec, context = self.spec, self.context
        with closing(BlockStore(blocks, spill=self.streamed)) as store:
            with context.timed("postprocess"):
                for plane in store.planes(is_labels):
                    if spec.median:
                        median_filter(plane, spec.median, context)
                    if spec.sieved:
                        sieve(plane, spec.options.min_area or 0, spec.options.connectivity, context)
            yield from store.blocks()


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
        )

    def read(region: ScoreRegion) -> Array:
        return np.stack([decision.foreground(region.channel(i), kind, threshold) for i in spec.ids])

    return OutputArray((len(spec.ids),), np.dtype(np.uint8), read, is_labels=True)


def chosen_mask(spec: ResultSpec) -> OutputArray:
    """As `mask`, but where classes are chosen among ids, their union."""
    return union_mask(spec) if spec.chosen and spec.kind is not Kind.MULTILABEL else mask(spec)


def union_mask(spec: ResultSpec) -> OutputArray:
    ids = mask(spec)
    if spec.filtered:
        return replace(ids, finish=lambda labels: union(labels, spec), nodata=0)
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
    if spec.threshold is not None:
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
