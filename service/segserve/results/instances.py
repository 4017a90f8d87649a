"""A result of instances, whose masks are cropped and packed so that memory follows their sizes."""

import colorsys
import math
import pickle
import tempfile
import weakref
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import cv2
import numpy as np

from segserve.geometry import Size, Window
from segserve.imaging.arrays import Array
from segserve.imaging.classes import Class, Color
from segserve.imaging.io.reader import Photo
from segserve.results import semantic
from segserve.results.semantic import Block, SemanticResult
from segserve.results.spec import InstanceSpec
from segserve.work import Work

Box = tuple[float, float, float, float]
"""x, y, width and height."""
NUMBER_DTYPE = np.dtype(np.uint16)
"""The type of an image of numbers, unless there are too many instances for it."""
BLOCK = Size(4096, 512)
"""A raster that is read by window is painted in blocks of this size."""
OBJECT_BYTES = 2000
"""What Python's objects for one instance take, with those that refer to it, beside its arrays."""


@dataclass(frozen=True)
class Mask:
    """A binary mask, as one bit for each pixel within its bounds."""

    bounds: Window
    bits: Array
    pixels: int

    @staticmethod
    def of(crop: Array, left: int = 0, top: int = 0) -> "Mask":
        """`crop` holds 0 and 1, and has its top left corner at this place in the image."""
        crop = np.ascontiguousarray(crop).view(np.uint8)
        pixels = cv2.countNonZero(crop) if crop.size else 0
        if not pixels:
            return Mask(Window(0, 0, 0, 0), np.zeros((0, 0), np.uint8), 0)
        bounds = Window(*cv2.boundingRect(crop))
        return Mask(bounds.moved(left, top), np.packbits(crop[bounds.slices], axis=1), pixels)

    @staticmethod
    def union(masks: Iterable["Mask"]) -> "Mask":
        """The result is never unpacked, since its bounds may be those of a whole raster."""
        parts = [mask for mask in masks if mask.pixels]
        if len(parts) < 2:
            return parts[0] if parts else Mask.of(np.zeros((0, 0), np.uint8))
        bounds = Window.around([part.bounds for part in parts])
        bits = np.zeros((bounds.height, math.ceil(bounds.width / 8)), np.uint8)
        pixels = 0
        for part in parts:
            rows, columns = part.bounds.within(bounds)
            first, skipped = divmod(columns.start, 8)
            own = np.packbits(np.pad(part.crop(), ((0, 0), (skipped, 0))), axis=1)
            place = bits[rows, first : first + own.shape[1]]
            pixels += int(np.count_nonzero(np.unpackbits(own & ~place)))
            place |= own
        return Mask(bounds, bits, pixels)

    def crop(self) -> Array:
        return np.unpackbits(self.bits, axis=1, count=self.bounds.width)

    def whole(self, size: Size) -> Array:
        mask = np.zeros(size.shape, np.uint8)
        mask[self.bounds.slices] = self.crop()
        return mask

    def over(self, window: Window) -> Array:
        """The mask's 0 and 1 in any window. Only that part is unpacked."""
        pixels = np.zeros(window.size.shape, np.uint8)
        shared = self.bounds.overlap(window)
        if shared:
            rows, columns = shared.within(self.bounds)
            first, skipped = divmod(columns.start, 8)
            bits = np.unpackbits(self.bits[rows, first:], axis=1, count=skipped + shared.width)
            pixels[shared.within(window)] = bits[:, skipped:]
        return pixels

    def within(self, valid: Array) -> "Mask":
        return Mask.of(self.crop() & valid[self.bounds.slices], *self.bounds[:2])


@dataclass(frozen=True)
class Instance:
    """One object. Its coordinates are the result's own."""

    class_id: int
    score: float
    mask: Mask
    box: Box | None = None
    """The detector's box, where it gives one."""
    prompt: int | None = None
    """For a prompted model, the index of the box that it answers."""
    prompt_id: int | str | None = None
    """The id that its prompt has in a file of prompts."""
    name: str | None = None
    """The name of its prompt's class, which stands in place of the model's."""

    @property
    def nbytes(self) -> int:
        return self.mask.bits.nbytes + OBJECT_BYTES

    def class_in(self, spec: InstanceSpec) -> Class:
        found = spec.classes[self.class_id]
        return found if self.name is None else replace(found, name=self.name)

    def moved(self, across: int, down: int) -> "Instance":
        mask = replace(self.mask, bounds=self.mask.bounds.moved(across, down))
        box = self.box and (self.box[0] + across, self.box[1] + down, *self.box[2:])
        return replace(self, mask=mask, box=box)


Numbered = tuple[int, Instance]
"""An instance with its place in the result, counted from 1."""


@dataclass(frozen=True)
class Instances:
    """The objects that a model found."""

    spec: InstanceSpec
    items: Iterable[Instance]
    """A list; or for a raster that is read by window an iterator, which can be read only once."""
    valid: Array | None = None
    """Where the image has data, unless that is everywhere."""
    photo: Photo | None = None
    """At the result's size, for the outputs that show it."""
    read_valid: Callable[[Window], Array | None] | None = None
    """Given exactly for a raster that is read by window: `valid`, for one window of the result."""

    def numbers(self) -> Array:
        """0 for no instance, and else 1 more than the index of the best one there."""
        items = list(enumerate(self.items, 1))
        whole = Window.whole(self.spec.size)
        return _numbers(whole, items, self.valid, number_dtype(len(items)))

    def number_blocks(self, work: Work) -> tuple[np.dtype[Any], Iterator[tuple[Block, Array]]]:
        """The type of `numbers`, and each block with its part of them."""
        count, blocks = self._blocks(work)
        dtype = number_dtype(count)
        return dtype, (
            (block, _numbers(block.window, items, block.valid, dtype)) for block, items in blocks
        )

    def as_semantic(self, work: Work) -> SemanticResult:
        """Each pixel with the class of the best instance there."""
        spec = self.spec.as_semantic()

        def painted(block: Block, items: list[Numbered]) -> Block:
            labels = np.full(block.window.size.shape, self.spec.background_id, spec.id_dtype)
            _paint(labels, block.window, [(item.class_id, item) for _, item in items])
            if block.valid is not None:
                np.copyto(labels, spec.nodata_id, "unsafe", ~block.valid)
            return replace(block, arrays={semantic.labels(spec): labels})

        _, blocks = self._blocks(work)
        made = (painted(block, items) for block, items in blocks)
        return SemanticResult(spec, made if self.read_valid else list(made), self.photo)

    def _blocks(self, work: Work) -> tuple[int, Iterator[tuple[Block, list[Numbered]]]]:
        """The number of instances, and each block of the result with those that reach into it."""
        whole = Window.whole(self.spec.size)
        read_valid = self.read_valid
        if not read_valid:
            items = list(enumerate(self.items, 1))
            return len(items), iter([(Block(whole, {}, self.valid), items)])
        store = _Store()
        for instance in self.items:
            store.add(instance, work)
        blocks = (
            (Block(window, {}, read_valid(window)), items) for window, items in store.blocks(whole)
        )
        return store.count, blocks


class _Store:
    """Instances that wait in a temporary file until all are known, listed by the blocks they reach."""

    def __init__(self) -> None:
        self.count = 0
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._offsets: dict[tuple[int, int], array[int]] = defaultdict(lambda: array("q"))

    def add(self, instance: Instance, work: Work) -> None:
        self.count += 1
        for corner in _block_corners(instance.mask.bounds):
            work.reserve(16)
            self._offsets[corner].append(self._file.tell())
        pickle.dump((self.count, instance), self._file)

    def blocks(self, whole: Window) -> Iterator[tuple[Window, list[Numbered]]]:
        for top, left in _block_corners(whole):
            window = Window(left, top, *BLOCK).overlap(whole)
            assert window
            yield window, [self._read(offset) for offset in self._offsets.pop((top, left), ())]

    def _read(self, offset: int) -> Numbered:
        self._file.seek(offset)
        found: Numbered = pickle.load(self._file)
        return found


def _block_corners(window: Window) -> Iterator[tuple[int, int]]:
    """The top and the left of each block that a window reaches into, row by row."""
    tops = range(window.top - window.top % BLOCK.height, window.bottom, BLOCK.height)
    lefts = range(window.left - window.left % BLOCK.width, window.right, BLOCK.width)
    return product(tops, lefts)


def number_dtype(count: int) -> np.dtype[Any]:
    """The type's greatest value is kept for nodata."""
    return NUMBER_DTYPE if count < np.iinfo(NUMBER_DTYPE).max else np.dtype(np.uint32)


def _numbers(
    window: Window, items: list[Numbered], valid: Array | None, dtype: np.dtype[Any]
) -> Array:
    image = np.zeros(window.size.shape, dtype)
    _paint(image, window, items)
    if valid is not None:
        np.copyto(image, np.iinfo(dtype).max, "unsafe", ~valid)
    return image


def _paint(image: Array, window: Window, values: list[tuple[int, Instance]]) -> None:
    """Paint each instance with its value into an image of this window, with the better score on top."""
    best_first = sorted(values, key=lambda pair: -pair[1].score)
    for value, instance in reversed(best_first):
        shared = instance.mask.bounds.overlap(window)
        if shared:
            inside = instance.mask.over(shared).view(bool)
            np.copyto(image[shared.within(window)], value, "unsafe", inside)


def colors(count: int) -> list[Color]:
    """Hues a golden angle apart, so that instances that are near in the list look different."""
    shares = (colorsys.hsv_to_rgb(index * 0.381966 % 1, 0.8, 1) for index in range(count))
    return [(round(255 * r), round(255 * g), round(255 * b)) for r, g, b in shares]
