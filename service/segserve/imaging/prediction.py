"""The answer to one request, read in a single pass over its patches."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np

from segserve.errors import BadOption
from segserve.geometry import Size
from segserve.imaging import decision
from segserve.imaging.arrays import Array, id_type, to_byte
from segserve.imaging.legend import Class, Kind
from segserve.imaging.patch import Patch
from segserve.progress import Progress

_BAND = 1 << 22  # pixels between two checkpoints
_CELLS = 1 << 22  # scores examined at once


@dataclass(frozen=True)
class Outline:
    """What is known of the answer before any pixel is decoded."""

    model: str
    size: Size
    kind: Kind
    classes: tuple[Class, ...]
    """Every class that can appear, `unknown` included."""
    chosen: tuple[int, ...] | None = None
    threshold: float | None = None

    @property
    def ids(self) -> list[int]:
        return list(self.chosen or range(len(self.classes)))


@dataclass(frozen=True)
class Layer:
    """An array of the result's size, and how a patch fills its part of it."""

    depth: tuple[int, ...]
    dtype: np.dtype[Any]
    read: Callable[[Patch], Array]
    dense: bool = False

    @property
    def pixel_bytes(self) -> int:
        return self.dtype.itemsize * (self.depth[0] if self.depth else 1)


@dataclass(frozen=True)
class Prediction:
    outline: Outline
    patches: Iterable[Patch]
    """The network runs as these are taken, so there is one pass."""
    photo: Array | None
    """RGB at the result's size, for the outputs that show it."""
    progress: Progress

    def gather(self, *layers: Layer) -> list[Array]:
        with self.progress.stage("postprocess"):
            arrays = [np.empty(x.depth + self.outline.size.shape, x.dtype) for x in layers]
            for patch in self.patches:
                for layer, array in zip(layers, arrays, strict=True):
                    self._fill(array, layer, patch)
                del patch  # or its cells would live through the next run of the network
            return arrays

    def _fill(self, array: Array, layer: Layer, patch: Patch) -> None:
        width, height = patch.size
        bands = max(patch.size.pixels // _BAND, patch.blends[0].cells.size // _CELLS) + 1
        for _, part in (
            patch.pieces() if layer.dense else patch.split(Size(width, -(-height // bands)))
        ):
            self.progress.checkpoint()
            rows = slice(part.top, part.top + part.size.height)
            array[..., rows, part.left : part.left + part.size.width] = layer.read(part)


def mask(outline: Outline) -> Layer:
    """Class ids; for a multilabel model, a plane of 0 and 1 for each class."""
    kind, threshold = outline.kind, outline.threshold
    if kind is not Kind.MULTILABEL:
        return Layer(
            (), id_type(len(outline.classes)), lambda p: decision.labels(p, kind, threshold)
        )

    def read(patch: Patch) -> Array:
        return np.stack(
            [decision.foreground(patch.channel(i), kind, threshold) for i in outline.ids]
        )

    return Layer((len(outline.ids),), np.dtype(np.uint8), read)


def chosen_mask(outline: Outline) -> Layer:
    """As `mask`, but where classes are chosen among ids, their union."""
    return (
        union_mask(outline)
        if outline.chosen and outline.kind is not Kind.MULTILABEL
        else mask(outline)
    )


def union_mask(outline: Outline) -> Layer:
    ids = mask(outline)
    return Layer((), np.dtype(np.uint8), lambda patch: union(ids.read(patch), outline))


def label_map(outline: Outline) -> Layer:
    """For the replies that have room for just one id a pixel."""
    if outline.kind is Kind.MULTILABEL:
        raise BadOption(
            "this model's classes overlap, which one label map cannot hold; use /segment"
        )
    return mask(outline)


def planes(ids: Array, outline: Outline, progress: Progress) -> Iterator[tuple[Class, Array]]:
    """Each chosen class that a mask holds, as 0 and 1."""
    for index, class_id in enumerate(outline.ids):
        progress.checkpoint()
        plane = ids[index] if ids.ndim == 3 else (ids == class_id).view(np.uint8)
        if plane.any():
            yield outline.classes[class_id], plane


def _of_probabilities(
    outline: Outline, depth: tuple[int, ...], dtype: type, then: Callable[[Array], Array]
) -> Layer:
    def read(patch: Patch) -> Array:
        values = decision.probabilities(patch, outline.kind)
        return then(values[outline.ids] if outline.chosen else values)

    return Layer(depth, np.dtype(dtype), read, dense=True)


def probabilities(outline: Outline) -> Layer:
    return _of_probabilities(outline, (len(outline.ids),), np.float32, lambda p: p)


def confidence(outline: Outline) -> Layer:
    return _of_probabilities(outline, (), np.float32, lambda p: p.max(axis=0))


def grey(outline: Outline) -> Layer:
    """The highest probability among the chosen classes, as a byte."""
    return _of_probabilities(outline, (), np.uint8, lambda p: to_byte(p.max(axis=0)))


def alpha(outline: Outline) -> Layer:
    """The summed probability of the chosen classes; with a threshold, their hard mask."""
    if outline.threshold is not None:
        return union_mask(outline)
    return _of_probabilities(outline, (), np.uint8, lambda p: to_byte(np.minimum(p.sum(axis=0), 1)))


def union(ids: Array, outline: Outline) -> Array:
    """255 where a mask holds one of the chosen classes, else 0."""
    if ids.ndim == 3:
        anywhere: Array = ids.max(axis=0) * np.uint8(255)
        return anywhere
    table = np.zeros(max(256, len(outline.classes)), np.uint8)
    table[outline.ids] = 255
    return cv2.LUT(ids, table) if ids.dtype == np.uint8 else table[ids]
