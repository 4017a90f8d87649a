"""A semantic result: arrays of the image's size, in one block or in many."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

import cv2
import numpy as np

from segserve.errors import BadOption
from segserve.geometry import Window
from segserve.imaging.arrays import Array
from segserve.imaging.classes import Class
from segserve.imaging.io.reader import Photo
from segserve.results.spec import SemanticSpec
from segserve.work import Work

CERTAIN = 65_535
"""A probability of 1, in `label_scores`."""

LayerName = Literal[
    "labels", "unfiltered_labels", "label_scores", "probabilities", "confidence", "grey", "alpha"
]
_BYTE, _FLOAT = np.dtype(np.uint8), np.dtype(np.float32)


@dataclass(frozen=True)
class Layer:
    """Describes one array of the result's size. A predictor computes only those that are asked for."""

    name: LayerName
    dtype: np.dtype[Any]
    depth: tuple[int, ...] = ()
    """The axis before the height and the width, if it has a plane for each class."""
    classes: tuple[int, ...] | None = None
    """The ids that it covers, unless that is all of them."""
    nodata_id: int = 0

    @property
    def nodata(self) -> float:
        """Its value where the image has no data."""
        return np.nan if self.dtype.kind == "f" else self.nodata_id

    @property
    def planes(self) -> int:
        return self.depth[0] if self.depth else 1

    @property
    def pixel_bytes(self) -> int:
        return self.dtype.itemsize * self.planes


@dataclass(frozen=True)
class Block:
    """A finished rectangle of the result."""

    window: Window
    arrays: dict[Layer, Array]
    valid: Array | None
    """Where the image has data, unless that is everywhere."""


@dataclass(frozen=True)
class SemanticResult:
    """The layers that a writer asked for."""

    spec: SemanticSpec
    blocks: Iterable[Block]
    """One block, or for a raster that is read by window many, each made as it is taken."""
    photo: Photo | None = None
    """At the result's size, for the outputs that show it."""
    foreground: Array | None = None
    """The subject's own colours as RGB, where the model estimates them. A cut-out shows these."""

    def whole(self, layer: Layer) -> Array:
        (block,) = self.blocks
        return block.arrays[layer]


def labels(spec: SemanticSpec) -> Layer:
    """Class ids; for a multilabel model, a plane of 0 and 1 for each chosen class."""
    if spec.multilabel:
        return Layer("labels", _BYTE, (len(spec.ids),), spec.chosen)
    return Layer("labels", spec.id_dtype, nodata_id=spec.nodata_id)


def label_map(spec: SemanticSpec) -> Layer:
    """As `labels`, for replies that can hold only one id for each pixel."""
    if spec.multilabel:
        raise BadOption(
            "this model's classes overlap, which one label map cannot hold; use /segment"
        )
    return labels(spec)


def unfiltered_labels(spec: SemanticSpec) -> Layer:
    """The class ids before `min_area` and any median filter."""
    return Layer("unfiltered_labels", spec.id_dtype, nodata_id=spec.nodata_id)


def label_scores(spec: SemanticSpec) -> Layer:
    """The probability of each pixel's class, or of each plane's, as a share of `CERTAIN`."""
    return Layer("label_scores", np.dtype(np.uint16), labels(spec).depth, spec.chosen)


def probabilities(spec: SemanticSpec) -> Layer:
    return Layer("probabilities", _FLOAT, (len(spec.ids),), spec.chosen)


def confidence(spec: SemanticSpec) -> Layer:
    """The highest probability among the chosen classes."""
    return Layer("confidence", _FLOAT, (), spec.chosen)


def grey(spec: SemanticSpec) -> Layer:
    """As `confidence`, in a byte."""
    return Layer("grey", _BYTE, (), spec.chosen)


def alpha(spec: SemanticSpec) -> Layer:
    """The summed probability of the chosen classes, in a byte."""
    return Layer("alpha", _BYTE, (), spec.chosen)


def union(labels: Array, spec: SemanticSpec) -> Array:
    """255 where the labels hold one of the chosen classes, else 0."""
    if labels.ndim == 3:
        anywhere: Array = labels.max(axis=0) * np.uint8(255)
        return anywhere
    table = np.zeros(np.iinfo(labels.dtype).max + 1, np.uint8)
    table[spec.ids] = 255
    return cv2.LUT(labels, table) if labels.dtype == np.uint8 else table[labels]


def class_planes(labels: Array, spec: SemanticSpec, work: Work) -> Iterator[tuple[Class, Array]]:
    """Each chosen class that the labels hold, with its plane of 0 and 1."""
    for index, class_id in enumerate(spec.ids):
        work.check_cancelled()
        plane = labels[index] if labels.ndim == 3 else (labels == class_id).view(np.uint8)
        if plane.any():
            yield spec.classes[class_id], plane
