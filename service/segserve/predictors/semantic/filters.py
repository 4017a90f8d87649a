"""The filters on a finished plane of labels: the median, and `min_area`.

`min_area` gives a small region the class of its largest neighbour. Regions are numbered block by
block and joined across the seams, so the result does not depend on how the plane is cut into blocks.
"""

from collections.abc import Iterator
from contextlib import ExitStack
from itertools import chain

import cv2
import numpy as np

from segserve.geometry import Size, Window
from segserve.imaging.arrays import Array, row_bands
from segserve.predictors.semantic.block_store import Plane
from segserve.work import Work

SIEVE_BYTES_PER_PIXEL = 14
_BYTES_PER_REGION = 80
_BYTES_PER_SEAM_PIXEL = 24
_STEPS = {4: ((0, 1), (1, 0)), 8: ((0, 1), (1, 0), (1, 1), (1, -1))}  # down, across


def median_filter(plane: Plane, side: int, context: Work) -> None:
    """Replace each label by the median of the square around it. Nodata counts as class 0.

    QGIS Deepness smooths its masks in this way.
    """

    def filtered(window: Window) -> Array:
        context.check_cancelled()
        grown = Window(0, 0, window.width + side - 1, window.height + side - 1)
        around = grown.moved(window.left - side // 2, window.top - side // 2)
        inside = around.overlap(Window.whole(plane.size))
        assert inside
        labels = np.empty(inside.size.shape, np.uint8)
        for index, other in enumerate(plane.windows):
            part = other.overlap(inside)
            if part:
                own, valid = plane.read(index)
                own = own if valid is None else own * valid
                labels[part.within(inside)] = own[part.within(other)]
        return cv2.medianBlur(labels, side)[window.within(inside)]

    plane.rewrite(map(filtered, plane.windows))


def sieve(plane: Plane, least: int, connectivity: int, context: Work) -> None:
    """Change the labels until no small region has a neighbour. Nodata is nobody's neighbour."""
    while True:
        with ExitStack() as held:
            if not _Round(plane, connectivity, context, held).merge(least):
                return


class _Round:
    """Every region of a plane as it now is. Number 0 stands for nodata."""

    def __init__(self, plane: Plane, connectivity: int, context: Work, held: ExitStack) -> None:
        self._plane = plane
        self._connectivity = connectivity
        self._context = context
        self._last: tuple[int, Array] | None = None
        self._starts = [0]
        """For each block, the regions that come before its own."""
        self._seams: dict[tuple[int, int], Array] = {}
        """For each border between blocks, as an axis and a place: the regions on its two sides."""
        columns: list[tuple[Array, ...]] = [(np.zeros(1, int),) * 3]
        for index, window in enumerate(plane.windows):
            self._last = None
            regions, counts = _numbered(*plane.read(index), self._starts[-1], connectivity, context)
            self._last = index, regions
            count = sum(counts.values())
            seams = _BYTES_PER_SEAM_PIXEL * sum(window.size) if len(plane.windows) > 1 else 0
            held.enter_context(context.reserving(_BYTES_PER_REGION * count + seams))
            measures = _measured(regions, self._starts[-1], count, window, plane.size, context)
            columns.append((np.repeat(np.array([*counts], int), [*counts.values()]), *measures))
            self._starts.append(self._starts[-1] + count)
            self._note_seams(regions, window)
        self._classes, self._areas, self._firsts = map(np.concatenate, zip(*columns, strict=True))

    def _note_seams(self, regions: Array, window: Window) -> None:
        for axis, lines in enumerate((regions.T, regions)):
            start = window[axis]
            length = self._plane.size[1 - axis]
            for side, place, line in ((1, start, lines[0]), (0, start + len(lines), lines[-1])):
                if place not in (0, self._plane.size[axis]):
                    if (axis, place) not in self._seams:
                        self._seams[axis, place] = np.zeros((2, length), np.int32)
                    self._seams[axis, place][side, window.slices[axis]] = line

    def _regions(self, index: int) -> Array:
        if not self._last or self._last[0] != index:
            self._last = None
            labels, valid = self._plane.read(index)
            start = self._starts[index]
            self._last = (
                index,
                _numbered(labels, valid, start, self._connectivity, self._context)[0],
            )
        return self._last[1]

    def _pairs(self, regions: Array) -> Iterator[tuple[Array, Array]]:
        return _neighbours(regions, self._connectivity, self._context)

    def _joined(self) -> Array:
        """For each region, the least number among the parts that it has in other blocks."""
        roots = np.arange(len(self._classes))
        links = []
        for ours, theirs in (pair for seam in self._seams.values() for pair in self._pairs(seam)):
            same = (self._classes[ours] == self._classes[theirs]) & (ours > 0) & (theirs > 0)
            links.append(np.unique([ours[same], theirs[same]], axis=1))
        ours, theirs = np.hstack(links) if links else np.zeros((2, 0), int)
        while (roots[ours] != roots[theirs]).any():
            np.minimum.at(roots, roots[ours], roots[theirs])
            roots = _followed(roots)
        return roots

    def merge(self, least: int) -> bool:
        """Merge the small regions once. Returns whether another round is needed."""
        roots = self._joined()
        blocks = range(len(self._plane.windows))
        areas = np.bincount(roots, self._areas, len(roots))
        np.minimum.at(self._firsts, roots, self._firsts)
        # Regions rank by area. Ties go by class and place, which no cut into blocks changes.
        order = np.lexsort((self._firsts, self._classes, areas))
        ranks = np.argsort(order)[roots]
        small = (areas < least)[roots]
        ranks[0] = -1
        small[0] = False
        # Each small region takes the highest rank that it touches, or its own.
        best = ranks.copy()
        for regions in chain(map(self._regions, blocks), self._seams.values()):
            for ours, theirs in self._pairs(regions):
                np.maximum.at(best, roots[ours[small[ours]]], ranks[theirs[small[ours]]])
        if (best == ranks).all():
            return False
        owners = order[best[roots]]
        owners[0] = 0
        owners = _followed(owners)
        classes = self._classes.astype(self._plane.read(0)[0].dtype)[owners]
        self._plane.rewrite(self._looked_up(classes, self._regions(index)) for index in blocks)
        return bool(small[owners].any())

    def _looked_up(self, table: Array, regions: Array) -> Array:
        labels = np.empty(regions.shape, table.dtype)
        for rows in _bands(regions, self._context):
            labels[rows] = table[regions[rows]]
        return labels


def _followed(links: Array) -> Array:
    """Where each chain of links ends."""
    while True:
        further = links[links]
        if (further == links).all():
            return links
        links = further


def _measured(
    regions: Array, start: int, count: int, window: Window, size: Size, context: Work
) -> tuple[Array, Array]:
    """The area of each region of a block, and the place of its first pixel in the whole plane."""
    areas = np.zeros(count + 1, int)
    firsts = np.full(count + 1, size.pixels)
    for rows in _bands(regions, context):
        band = regions[rows].ravel()
        runs = np.flatnonzero(np.diff(band, prepend=-1))
        owners = np.maximum(band[runs] - start, 0)
        y, x = np.divmod(runs, window.width)
        np.add.at(areas, owners, np.diff(runs, append=len(band)))
        np.minimum.at(firsts, owners, (y + rows.start + window.top) * size.width + x + window.left)
    return areas[1:], firsts[1:]


def _numbered(
    labels: Array, valid: Array | None, first: int, connectivity: int, context: Work
) -> tuple[Array, dict[int, int]]:
    """A number after `first` for each region, and how many regions each class has."""
    regions = np.zeros(labels.shape, np.int32)
    counts = {}
    present = np.zeros(int(labels.max()) + 1, bool)
    for rows in _bands(labels, context):
        present[labels[rows]] = True
    for class_id in np.flatnonzero(present).tolist():
        context.check_cancelled()
        plane = labels == class_id
        if valid is not None:
            plane &= valid
        left, top, width, height = cv2.boundingRect(plane.view(np.uint8))
        if width:
            box = np.s_[top : top + height, left : left + width]
            count, own = cv2.connectedComponents(
                plane[box].view(np.uint8), connectivity=connectivity
            )
            np.add(own, first, out=regions[box], where=plane[box])
            counts[class_id] = count - 1
            first += count - 1
            del own
    return regions, counts


def _neighbours(regions: Array, connectivity: int, context: Work) -> Iterator[tuple[Array, Array]]:
    """The regions on the two sides of each border, both ways round."""
    width = regions.shape[1]
    for rows in _bands(regions, context):
        band = regions[rows.start : rows.stop + 1]
        for down, across in _STEPS[connectivity]:
            here = band[: len(band) - down, max(0, -across) : width - max(0, across)]
            there = band[down:, max(0, across) : width - max(0, -across)]
            differ = here != there
            ours, theirs = here[differ], there[differ]
            yield ours, theirs
            yield theirs, ours


def _bands(image: Array, context: Work) -> Iterator[slice]:
    for rows in row_bands(image):
        context.check_cancelled()
        yield rows
