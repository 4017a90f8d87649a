"""`min_area`: a small region takes the class of its largest neighbour."""

from collections.abc import Iterator

import cv2
import numpy as np

from segserve.context import RequestContext
from segserve.imaging.arrays import Array, row_bands

BYTES_PER_PIXEL = 13
_BYTES_PER_REGION = 56
_STEPS = {4: ((0, 1), (1, 0)), 8: ((0, 1), (1, 0), (1, 1), (1, -1))}  # down, across


def sieve(
    labels: Array, valid: Array | None, least: int, connectivity: int, context: RequestContext
) -> None:
    """Change `labels` until no small region has a neighbour. Nodata is nobody's neighbour."""
    while _merge_once(labels, valid, least, connectivity, context):
        pass


def _merge_once(
    labels: Array, valid: Array | None, least: int, connectivity: int, context: RequestContext
) -> bool:
    """Returns whether a region is still small, although some have merged."""
    regions, counts = _numbered(labels, valid, connectivity, context)
    total = sum(counts.values()) + 1
    with context.reserving(_BYTES_PER_REGION * total):
        areas = np.zeros(total, np.int64)
        for rows in _bands(regions, context):
            np.add.at(areas, regions[rows].ravel(), 1)
        small = areas < least
        areas[0], small[0] = 0, False
        # A key orders regions by area. Each small one takes the greatest that it touches, or its own.
        keys = areas * total + np.arange(total)
        best = keys.copy()
        for ours, theirs in _neighbours(regions, connectivity, context):
            np.maximum.at(best, ours[small[ours]], keys[theirs[small[ours]]])
        owners = best % total
        if (best == keys).all():
            return False
        while ((further := owners[owners]) != owners).any():
            owners = further
        classes = np.repeat([0, *counts], [1, *counts.values()]).astype(labels.dtype)[owners]
        for rows in _bands(regions, context):
            labels[rows] = classes[regions[rows]]
        return bool(small[owners].any())


def _numbered(
    labels: Array, valid: Array | None, connectivity: int, context: RequestContext
) -> tuple[Array, dict[int, int]]:
    """A number from 1 for each region, and how many regions each class has."""
    regions, counts, first = np.zeros(labels.shape, np.int32), {}, 0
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
            counts[class_id], first = count - 1, first + count - 1
            del own
    return regions, counts


def _neighbours(
    regions: Array, connectivity: int, context: RequestContext
) -> Iterator[tuple[Array, Array]]:
    """The regions on the two sides of each border, both ways round."""
    width = regions.shape[1]
    for rows in _bands(regions, context):
        band = regions[rows.start : rows.stop + 1]
        for down, across in _STEPS[connectivity]:
            here = band[: len(band) - down, max(0, -across) : width - max(0, across)]
            there = band[down:, max(0, across) : width - max(0, -across)]
            differ = here != there
            pair = here[differ], there[differ]
            yield from (pair, pair[::-1])


def _bands(image: Array, context: RequestContext) -> Iterator[slice]:
    for rows in row_bands(image):
        context.check_cancelled()
        yield rows
