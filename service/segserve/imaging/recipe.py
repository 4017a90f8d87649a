"""A model's transforms as a whole, fitted to its graph.

Normalize is affine and every resize is a weighted mean, so the two commute. Geometry is
therefore done in pixel units, and Normalize once at the end, on the host or in the graph.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from segserve.geometry import Size
from segserve.imaging.arrays import Array
from segserve.imaging.moves import Move, Pad, Stretch, size_after
from segserve.imaging.transforms import LoadImages, Normalize, Step


@dataclass(frozen=True, eq=False)
class Affine:
    """value = pixel * scale + offset, for each channel."""

    scale: Array
    offset: Array

    @staticmethod
    def of(steps: tuple[Step, ...], channels: int) -> "Affine":
        scale, offset = np.ones(channels), np.zeros(channels)
        for step in steps:
            if isinstance(step, Normalize):
                mean, std = np.array(step.mean[:channels]), np.array(step.std[:channels])
                scale, offset = scale / 255 / std, (offset / 255 - mean) / std
        return Affine(scale, offset)

    def to_pixels(self, values: tuple[float, ...]) -> tuple[float, ...]:
        return tuple(((np.array(values[: len(self.scale)]) - self.offset) / self.scale).tolist())


@dataclass(frozen=True)
class Recipe:
    steps: tuple[Step, ...]
    channels: int = 3
    bgr: bool = False
    fixed: tuple[int | None, int | None] = (None, None)
    """The width and the height that the graph insists on."""

    @cached_property
    def normalize(self) -> Affine:
        return Affine.of(self.steps, self.channels)

    @cached_property
    def resizes(self) -> bool:
        return any(isinstance(m, Stretch) for step in self.steps for m in step.plan(Size(64, 64)))

    @cached_property
    def usual_size(self) -> Size | None:
        """The network's input size, where no image changes it."""
        sizes = {self.network_size(size) for size in (Size(3, 2), Size(700, 9000), Size(9000, 700))}
        return sizes.pop() if len(sizes) == 1 else None

    def network_size(self, source: Size) -> Size:
        return size_after(source, self.moves(source))

    def moves(self, size: Size) -> tuple[Move, ...]:
        """Everything that happens to an image of this size on its way to the network."""
        moves: list[Move] = []
        on_bytes = False
        for index, step in enumerate(self.steps):
            if isinstance(step, LoadImages | Normalize):
                on_bytes = isinstance(step, LoadImages)
            for planned in step.plan(size):
                for move in self._fit(planned, index) if isinstance(planned, Pad) else [planned]:
                    moves.append(replace(move, on_bytes=True) if on_bytes else move)
                    size = move.after
        moves.append(Stretch(size, size.fitted(self.fixed), on_bytes=on_bytes))
        return tuple(move for move in moves if move.before != move.after)

    def _fit(self, pad: Pad, index: int) -> list[Move]:
        pad = replace(pad, fill=Affine.of(self.steps[:index], self.channels).to_pixels(pad.fill))
        if pad.before.fits(pad.after):
            return [pad]
        if not any(self.fixed):
            return []
        shrunk = pad.before.scaled(min(a / b for a, b in zip(pad.after, pad.before, strict=True)))
        return [Stretch(pad.before, shrunk), replace(pad, before=shrunk)]

    def apply(self, image: Array, moves: tuple[Move, ...]) -> Array:
        """An RGB or grey image to (channels, height, width) in the model's order, in pixel units."""
        swap = slice(None, None, -1 if self.bgr else 1)
        for move in moves:
            in_rgb = replace(move, fill=move.fill[swap]) if isinstance(move, Pad) else move
            image = in_rgb.apply(image)
        return image.transpose(2, 0, 1)[swap]
