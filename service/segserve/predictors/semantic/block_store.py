"""A result's blocks, kept for the steps that must see all of them: in memory, or in a temporary file."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from tempfile import TemporaryFile
from typing import Any

import numpy as np
from isal import isal_zlib

from segserve.geometry import Size, Window
from segserve.imaging.arrays import Array
from segserve.results.semantic import Block, Layer


@dataclass(frozen=True)
class _Spilled:
    start: int
    length: int
    dtype: np.dtype[Any]
    shape: tuple[int, ...]


Kept = Array | _Spilled


class BlockStore:
    """Holds every block of a result. The blocks form a grid, and all have the same arrays."""

    def __init__(self, blocks: Iterable[Block], spill: bool) -> None:
        self._file = TemporaryFile() if spill else None  # noqa: SIM115
        self.windows: list[Window] = []
        self.valid: list[Kept | None] = []
        self._arrays: list[dict[Layer, list[Kept]]] = []
        """For each block and each of its layers, that layer's planes."""
        for block in blocks:
            self.windows.append(block.window)
            self.valid.append(None if block.valid is None else self.keep(block.valid))
            self._arrays.append(
                {
                    layer: list(map(self.keep, array.reshape(-1, *block.window.size.shape)))
                    for layer, array in block.arrays.items()
                }
            )
        self._whole = None if spill else block

    def close(self) -> None:
        if self._file:
            self._file.close()

    def keep(self, plane: Array) -> Kept:
        if not self._file:
            return plane
        start = self._file.seek(0, 2)
        length = self._file.write(isal_zlib.compress(plane.tobytes(), 1))
        return _Spilled(start, length, plane.dtype, plane.shape)

    def load(self, kept: Kept) -> Array:
        if not (self._file and isinstance(kept, _Spilled)):
            return np.asarray(kept)
        self._file.seek(kept.start)
        data = isal_zlib.decompress(self._file.read(kept.length))
        return np.frombuffer(data, kept.dtype).reshape(kept.shape).copy()

    def planes(self, layers: Sequence[Layer]) -> Iterator["Plane"]:
        """Each plane of these layers."""
        for layer in layers:
            lists = [arrays[layer] for arrays in self._arrays]
            yield from (Plane(self, lists, depth) for depth in range(len(lists[0])))

    def blocks(self) -> Iterator[Block]:
        if self._whole:  # Its planes were changed in place.
            yield self._whole
            return
        for window, valid, arrays in zip(self.windows, self.valid, self._arrays, strict=True):
            stacked = {
                layer: np.stack(list(map(self.load, kept))).reshape(layer.depth + window.size.shape)
                for layer, kept in arrays.items()
            }
            yield Block(window, stacked, None if valid is None else self.load(valid))


@dataclass(frozen=True)
class Plane:
    """One plane of labels, across all the blocks."""

    _store: BlockStore
    _lists: list[list[Kept]]
    _depth: int

    @property
    def windows(self) -> list[Window]:
        return self._store.windows

    @property
    def size(self) -> Size:
        return Size(self.windows[-1].right, self.windows[-1].bottom)

    def read(self, index: int) -> tuple[Array, Array | None]:
        """A block's labels, and where it has data."""
        labels = self._store.load(self._lists[index][self._depth])
        valid = self._store.valid[index]
        if valid is None:
            return labels, None
        return labels, self._store.load(valid)

    def rewrite(self, blocks: Iterable[Array]) -> None:
        """Replace every block's labels. Until the last has been made, `read` gives the old ones."""
        for planes, new in zip(self._lists, list(map(self._store.keep, blocks)), strict=True):
            old = planes[self._depth]
            if isinstance(old, _Spilled):
                planes[self._depth] = new
            else:
                old[...] = new
