"""A median filter on class ids, with which QGIS Deepness smooths its masks."""

import cv2
import numpy as np

from segserve.geometry import Window
from segserve.imaging.arrays import Array
from segserve.predictors.semantic.block_store import Plane
from segserve.work import Work


def median_filter(plane: Plane, side: int, context: Work) -> None:
    """Replace each label by the median of the square around it. Nodata counts as class 0."""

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
