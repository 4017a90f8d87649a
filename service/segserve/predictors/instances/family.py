"""The interface of an instance family: recognise its export, cut its graph and decode its outputs."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from segserve.configs.config import Config, Section
from segserve.configs.manifest import Manifest
from segserve.errors import BadOption, ModelError
from segserve.imaging.arrays import Array
from segserve.predictors import loading
from segserve.predictors.instances.frame import Frame
from segserve.results.instances import Instance
from segserve.runtime.footprint import Footprint
from segserve.runtime.graph.image_graph import ImageGraph
from segserve.runtime.graph.lookup import Graph
from segserve.work import Work

Shapes = list[tuple[int, ...]]
RunTrial = Callable[[Graph], tuple[ImageGraph, Shapes]]
"""Runs a graph once, and gives it back with the shapes of its outputs in that trial."""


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


@dataclass(frozen=True)
class Decoding:
    """The function that reads a graph's outputs, with its framework's defaults."""

    decode: Callable[[list[Array], Frame, Criteria, Work], Iterator[Instance]]
    """It is given the outputs of the cut graph, as float32."""
    min_score: float = 0.5
    iou: float | None = None
    """None where the graph needs no non-maximum suppression from us."""


@dataclass(frozen=True)
class FamilyGraph:
    """A graph that its family has cut and checked, and what the family learnt of it."""

    graph: ImageGraph
    decoding: Decoding
    class_count: int
    labels: tuple[str, ...]
    has_background: bool = False
    ordered: bool = False
    """Whether each output keeps its order. Only then can a rewritten graph be compared with it."""
    footprint: Footprint | None = None
    """The memory of a run, where a trial on a blank image would not show it."""
    own_sides: tuple[int, int] | None = None
    """For a graph that resizes its own input: its limits on the short side and on the long one."""


@dataclass(frozen=True, kw_only=True)
class Family:
    """A kind of instance model. Each of its three readers gives None for another family's export."""

    title: str
    """What messages call its models."""
    names: tuple[str, ...] = ()
    """The values of `family` in a config that stand for it."""
    keys: type[Section] = Section
    """The keys of its own that a config's `postprocess` may hold."""
    load: Callable[[Manifest, Graph, RunTrial], FamilyGraph]

    read_metadata: Callable[[dict[str, str], str], Config | None] | None = None
    """Makes a config from an ONNX file's metadata. The second argument is the config's `source`."""
    recognise_graph: Callable[[Path], Config | None] | None = None
    """Makes a config for an ONNX file that has no metadata."""
    read_processor: Callable[[Config], Config | None] | None = None
    """Adds the family to the config that a Hugging Face processor gave."""

    class_scores: Callable[[Manifest, Graph], Graph] | None = None
    """For a graph that also serves the semantic task: edits it to give a score for each class."""
    task_doubt: str | None = None
    """For such a graph: the message that asks which task it was trained for."""
    preprocesses_itself: bool = False
    """Whether the graph resizes and normalises its input, so that no flag or limit on that applies."""
    reserves_class_0: bool = False
    """Whether class 0 is never an instance's, so that the others are a data set's category ids."""


def ranks(shapes: Shapes) -> list[int]:
    return [len(shape) for shape in shapes]


def check_shapes(fits: bool, shapes: Shapes, whose: str) -> None:
    if not fits:
        listed = " and ".join(str(list(shape)) for shape in shapes)
        raise ModelError(
            f"the graph gives {listed}, which is not what {whose} gives; export it again"
        )


def names_no_object(label: str) -> bool:
    """Whether a label means the background. "void" does not, since it is a defect of a weld."""
    return loading.is_background(label) and "void" not in label.lower()


def best_pairs(scores: Array, count: int, criteria: Criteria) -> Iterator[tuple[int, int, float]]:
    """The query, class and score of each of the best pairs among the chosen classes."""
    chosen = np.flatnonzero(criteria.chooses(np.arange(scores.shape[1])))
    scores = scores[:, chosen]
    for index in np.argsort(-scores.ravel(), kind="stable")[:count]:
        query, column = divmod(int(index), len(chosen))
        score = float(scores[query, column])
        if score >= criteria.min_score:
            yield query, int(chosen[column]), score


def exact_sigmoid(logits: Array) -> Array:
    """Far from every object the winner rests on values near underflow, so nothing is clipped."""
    with np.errstate(over="ignore"):
        probabilities: Array = 1 / (1 + np.exp(-logits))
    return probabilities
