"""COCO's compressed run-length encoding: runs go down the columns and start with zeros."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import cv2
import numpy as np

from segserve.geometry import Size
from segserve.imaging.arrays import Array
from segserve.results.instances import Mask
from segserve.work import Work

_BYTES_PER_RUN = 120


@dataclass(frozen=True)
class Runs:
    """Where one class lies, as offsets in column order."""

    starts: Array
    stops: Array
    height: int
    width: int

    @property
    def pixels(self) -> int:
        return int((self.stops - self.starts).sum())

    @property
    def bbox(self) -> list[int]:
        """x, y, width, height."""
        first_x, first_y = np.divmod(self.starts, self.height)
        last_x, last_y = np.divmod(self.stops - 1, self.height)
        wraps = (first_x != last_x).any()
        top, bottom = (0, self.height - 1) if wraps else (first_y.min(), last_y.max())
        return [int(n) for n in (first_x[0], top, last_x[-1] - first_x[0] + 1, bottom - top + 1)]

    def lengths(self) -> Array:
        """The lengths of the runs outside and inside in turn, which is the uncompressed form."""
        edges = np.stack([self.starts, self.stops], axis=1).ravel()
        lengths: Array = np.diff(edges, prepend=0, append=self.height * self.width)
        return lengths if lengths[-1] else lengths[:-1]

    def counts(self) -> str:
        values = self.lengths()
        values[3:] = values[3:] - values[1:-2]
        # Five bits a character, lowest first; 0x20 says that more follow, 0x10 is the sign.
        digits = int(np.abs(values).max()).bit_length() // 5 + 1
        characters = np.zeros((len(values), digits), np.uint8)
        alive = np.ones(len(values), bool)
        for digit in range(digits):
            group, values = values & 0x1F, values >> 5
            more = values != -(group >> 4)
            characters[:, digit] = alive * (48 + group + 0x20 * more)
            alive &= more
        return characters[characters > 0].tobytes().decode()


def runs_inside(rings: list[Array], size: Size) -> Runs:
    """The runs inside a polygon along pixel edges.

    Going down a column, each horizontal edge starts or stops a run in turn.
    """
    starts = np.concatenate([ring[:-1] for ring in rings])
    ends = np.concatenate([ring[1:] for ring in rings])
    widths = np.abs(ends[:, 0] - starts[:, 0])
    first = np.minimum(starts[:, 0], ends[:, 0]) - (np.cumsum(widths) - widths)
    columns = np.repeat(first, widths) + np.arange(widths.sum())
    edges, counts = np.unique(
        columns * size.height + np.repeat(starts[:, 1], widths), return_counts=True
    )
    edges = edges[counts == 1]  # A run may go on from one column's end into the next column.
    return Runs(edges[::2], edges[1::2], *size.shape)


@contextmanager
def runs_by_class(labels: Array, context: Work) -> Iterator[dict[int, Runs]]:
    """The classes that are present. The memory to encode their runs is reserved for the block."""
    flat = cv2.transpose(labels).ravel()
    changes = flat[1:] != flat[:-1]
    with context.reserving(_BYTES_PER_RUN * int(np.count_nonzero(changes))):
        edges = np.concatenate([[0], np.flatnonzero(changes) + 1, [len(flat)]])
        ids = flat[edges[:-1]]
        order = np.argsort(ids, kind="stable")
        yield {
            int(ids[own[0]]): Runs(edges[own], edges[own + 1], *labels.shape)
            for own in np.split(order, np.flatnonzero(np.diff(ids[order])) + 1)
        }


@contextmanager
def runs_of(mask: Mask, size: Size, context: Work) -> Iterator[Runs]:
    """The runs of a mask in an image of this size, found within its bounds alone.

    All the memory for them is reserved for the block.
    """
    left, top, width, height = mask.bounds
    with ExitStack() as held:
        # The mask is unpacked, turned and padded, in three arrays of bytes.
        held.enter_context(context.reserving(3 * width * (height + 2)))
        columns = np.zeros((width, height + 2), np.uint8)
        if mask.pixels:
            columns[:, 1:-1] = cv2.transpose(mask.crop())
        changes = columns[:, 1:] != columns[:, :-1]
        held.enter_context(context.reserving(_BYTES_PER_RUN * int(np.count_nonzero(changes))))
        x, y = np.divmod(np.flatnonzero(changes), height + 1)
        edges = (x + left) * size.height + y + top
        seams = np.flatnonzero(edges[1:] == edges[:-1])  # A run goes on in the next column there.
        edges = np.delete(edges, np.concatenate([seams, seams + 1]))
        yield Runs(edges[::2], edges[1::2], *size.shape)
