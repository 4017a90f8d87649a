"""The interface of an instance family: how its outputs are decoded, and its framework's defaults."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from segserve.errors import BadOption
from segserve.imaging.arrays import Array
from segserve.predictors.instances.frame import Frame
from segserve.results.instances import Instance
from segserve.work import Work


@dataclass(frozen=True)
class Criteria:
    """What a request asks of its instances, with the family's defaults filled in."""

    min_score: float
    iou: float
    classes: tuple[int, ...] | None
    """None where the request chooses none. A family applies them before it caps its instances."""

    def chooses(self, class_ids: Array) -> Array:
        if self.classes is None:
            return np.ones(class_ids.shape, bool)
        return np.isin(class_ids, self.classes)

    def check_graph_cap(self, class_ids: Array, scores: Array, cap: int, export: str) -> None:
        """Refuse where other classes may have crowded the chosen ones out of a graph's own cap.

        `export` says how to export a graph that has more room.
        """
        is_full = np.count_nonzero(scores > self.min_score) >= cap
        if is_full and not self.chooses(class_ids).all():
            enough = min(1, np.floor(float(scores.min()) * 1000 + 1) / 1000)
            raise BadOption(
                f"the graph keeps only its best {cap} instances of all classes, and this image "
                "fills them, so some of the chosen classes may be missing; raise min_score to "
                f"{enough:g}, segment a part at a time with roi, or export the model {export}"
            )


Decode = Callable[[list[Array], Frame, Criteria, Work], Iterator[Instance]]
"""Is given the graph's outputs in the family's order, as float32."""


@dataclass(frozen=True)
class Family:
    """The function that reads a graph's outputs, with its framework's defaults."""

    decode: Decode
    min_score: float = 0.5
    iou: float | None = None
    """None where the graph needs no non-maximum suppression from us."""
    resizes_inside: bool = False
    """Whether the graph shrinks its input itself, so that the limit on networks does not apply."""
