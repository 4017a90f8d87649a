"""torchvision's Mask R-CNN, cut before it pastes its masks. Each is small, and belongs to a box."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from segserve.geometry import Window
from segserve.imaging.arrays import Array
from segserve.imaging.resampler import Resampler1D
from segserve.imaging.scores import LazyResize, ScoreRegion
from segserve.predictors import decision
from segserve.predictors.instances.family import Criteria, Family
from segserve.predictors.instances.frame import Frame, box_of
from segserve.results.instances import Instance, Mask
from segserve.work import Work


def family(cap: int) -> Family:
    """`cap` is the most detections that the graph keeps."""
    return Family(partial(_decode, cap), resizes_inside=True)


def _decode(
    cap: int, outputs: list[Array], frame: Frame, criteria: Criteria, work: Work
) -> Iterator[Instance]:
    _, labels, scores, _ = outputs
    criteria.check_graph_cap(labels, scores, cap, "with a higher box_detections_per_img")
    for box, label, score, probabilities in zip(*outputs, strict=True):
        if score > criteria.min_score:
            # torchvision truncates float32 corners, so the type decides where a mask is pasted.
            corners = frame.to_photo(box.reshape(2, 2)).ravel().astype(np.float32)
            mask = _pasted(probabilities, corners, Window.whole(frame.size))
            yield Instance(int(label), float(score), mask, box_of(corners))


def _pasted(probabilities: Array, corners: Array, photo: Window) -> Mask:
    """The mask gets a rim of zeros, and its box grows to match and is truncated to whole pixels."""
    cells = np.pad(probabilities, ((0, 0), (1, 1), (1, 1)))
    side, low, high = cells.shape[-1], corners[:2], corners[2:]
    centre, half = (low + high) / 2, (high - low) / 2 * np.float32(side / (side - 2))
    (left, top), (right, bottom) = ((centre + sign * half).astype(int).tolist() for sign in (-1, 1))
    box = Window(left, top, max(1, right - left + 1), max(1, bottom - top + 1))
    if not (shown := box.overlap(photo)):
        return Mask.of(np.zeros((0, 0), np.uint8))
    rows, columns = shown.within(box)
    resized = LazyResize(
        cells,
        Resampler1D.linear(side, box.height)[rows],
        Resampler1D.linear(side, box.width)[columns],
    )
    return Mask.of(decision.above(ScoreRegion((resized,)), 0.5), shown.left, shown.top)
