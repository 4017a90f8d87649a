"""A request's points and boxes, checked against its photo and its decoder."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from segserve.errors import BadOption
from segserve.geometry import Window
from segserve.imaging.arrays import Array
from segserve.options import Options
from segserve.predictors.instances.frame import Frame

OBJECT = 1
"""The class of a prompted model's masks."""


@dataclass(frozen=True)
class Prompt:
    """One object, in the pixels of the encoder's input until it is scaled to the decoder's frame."""

    points: Array
    labels: Array
    """1 for a point on the object, and 0 for one that is not."""
    box: Array | None
    """Its top left and bottom right corners."""

    @property
    def kind(self) -> str:
        """Prompts of one kind give the decoder inputs of the same shapes."""
        return f"{len(self.points)}-point{'' if self.box is None else ' and box'}"

    def scaled(self, factors: Array) -> "Prompt":
        box = None if self.box is None else self.box * factors
        return Prompt(self.points * factors, self.labels, box)


def _are_fractions(points: Sequence[Sequence[float]], boxes: Sequence[Sequence[float]]) -> bool:
    """Whether the coordinates are shares of the photo's sides. A click on pixel 0 or 1 is not."""
    values = np.concatenate([np.ravel(points), np.ravel(boxes)])
    if values.min() < 0 or values.max() > 1:
        return False
    return bool(boxes) or not np.isin(values, (0, 1)).all()


def read_prompts(options: Options, window: Window, frame: Frame, takes_boxes: bool) -> list[Prompt]:
    """One prompt for each box, or else one for the points."""
    inside, outside = options.points or (), options.negative_points or ()
    boxes = options.boxes or ()
    if options.boxes == () and not inside:
        return []
    if not (inside or boxes):
        other = ", or boxes=x,y,width,height" if takes_boxes else ""
        raise BadOption(f"this model needs a prompt; send points=x,y on the object{other}")
    if len(boxes) > 1 and (inside or outside):
        raise BadOption("points go with at most one box; send boxes alone, or a request for each")
    if _are_fractions([*inside, *outside], boxes) and max(window.right, window.bottom) > 2:
        raise BadOption(
            "every coordinate is from 0 to 1; give them in pixels, by multiplying x by the "
            "photo's width and y by its height"
        )
    where = (
        f"the {'roi' if options.roi else 'upright photo'}; send x from {window.left} to "
        f"{window.right} and y from {window.top} to {window.bottom}"
    )
    points = np.reshape([*inside, *outside], (-1, 2)) - window[:2]
    strays = points[((points < 0) | (points > window.size)).any(axis=1)]
    if len(strays):
        x, y = strays[0] + window[:2]
        raise BadOption(f"the point {x:g},{y:g} is outside {where}")
    corners: list[Array | None] = []
    for x, y, width, height in boxes:
        own = np.array([[x, y], [x + width, y + height]]) - window[:2]
        if not (width > 0 and height > 0):
            raise BadOption(
                "boxes are x,y,width,height, and their width and height must be above 0"
            )
        # A box may overhang the photo, as a drag does, but by no more than the photo's own size.
        far = (np.abs(own / window.size - 0.5) > 1.5).any()
        if far or (own[0] >= window.size).any() or (own[1] <= 0).any():
            raise BadOption(f"the box at {x:g},{y:g} reaches outside {where}")
        corners.append(frame.to_input(own))
    labels = np.repeat([1, 0], [len(inside), len(outside)])
    return [Prompt(frame.to_input(points), labels, box) for box in corners or [None]]
