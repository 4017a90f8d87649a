"""`eval --baseline`: whether two models can be compared, and how their scores differ.

A gate that cannot fail is worse than none, so each way to that is refused.
"""

import logging
import math
from argparse import ArgumentTypeError
from contextlib import suppress
from dataclasses import dataclass

from segserve.cli.evaluating.instance_set import InstanceSet
from segserve.cli.evaluating.scores import Scores
from segserve.cli.evaluating.semantic_set import SemanticSet
from segserve.errors import SetupError, printable, quoted
from segserve.models.model import Model
from segserve.tools.dataset.coco_set import plain_name
from segserve.tools.dataset.label_map import IGNORED

log = logging.getLogger(__name__)
_ROUNDING = 1e-12  # In floats, 0.8 - 0.7 is more than 0.1.
_SCORE_NAMES = {"miou": "mIoU", "ap": "AP"}


def drop(text: str) -> float:
    """The value of --max-drop."""
    with suppress(ValueError):
        if 0 <= float(text) < 1:
            return float(text)
    raise ArgumentTypeError(
        "scores run from 0 to 1, so give a number from 0 and under 1; 0.01 is one point"
    )


@dataclass(frozen=True)
class Identity:
    """Which model an argument turned out to mean."""

    name: str
    version: int
    fingerprint: str
    graph: str
    """The graph's path, through any links to its folder."""

    @staticmethod
    def of(model: Model) -> "Identity":
        graph = model.manifest.graphs[0]
        path = graph.parent.resolve() / graph.name
        return Identity(model.name, model.version, model.fingerprint, str(path))

    def __str__(self) -> str:
        return f"{self.name}@{self.version}"


def check_differs(model: Identity, baseline: Identity, argument: str, is_gate: bool) -> None:
    """A model that has not changed may pass. One that is compared with itself by mistake may not."""
    if model.fingerprint != baseline.fingerprint:
        return
    # A name with no version means the newest one, which may be the copy that was just added.
    has_moved_on = baseline.version > 1 and not argument.endswith(f"@{baseline.version}")
    if is_gate and (model.graph == baseline.graph or has_moved_on):
        raise SetupError(
            f"--baseline {argument} is {baseline}, the very model that is scored, so --max-drop "
            "could not fail; name the earlier one, as in NAME@1"
        )
    log.warning("%s and its baseline %s have the same files", model, baseline)


def check_comparable(own: SemanticSet | InstanceSet, baseline: SemanticSet | InstanceSet) -> None:
    """Two instance models always are, since each must have a class for every annotated category."""
    if not isinstance(own, SemanticSet) or not isinstance(baseline, SemanticSet):
        return
    ids = _baseline_ids(own, baseline) | {IGNORED: IGNORED}
    legend, other = own.truth.legend, baseline.truth.legend
    meant = {value: ids[class_id] for value, class_id in legend.classes.items()}
    if legend.by_color != other.by_color or meant != other.classes:
        raise SetupError(
            "the model and its baseline give their classes other numbers or colours, so they would "
            "read the masks differently; name the class of each value in the masks, as in "
            f"--label-map {quoted(f'0={own.classes[0].name}')},..."
        )


def _baseline_ids(own: SemanticSet, baseline: SemanticSet) -> dict[int, int]:
    """The baseline's id for each class. Where a model has no names, ids are all there is to go by."""
    names = [plain_name(item.name) for item in own.classes]
    others = [plain_name(item.name) for item in baseline.classes]
    if len(names) != len(others):
        raise SetupError(
            f"the model has {len(names)} classes and its baseline has {len(others)}, so their means "
            "cannot be compared; score each by itself, and compare the classes that they share"
        )
    if names == others or not (own.has_names and baseline.has_names):
        return {item.id: item.id for item in own.classes}
    for item, name in zip(own.classes, names, strict=True):
        if others.count(name) != 1 or names.count(name) != 1:
            raise SetupError(
                f"the class {quoted(item.name)} matches no one class of the baseline; give the "
                "same classes the same names, as labels in serve.yaml"
            )
    return {class_id: others.index(name) for class_id, name in enumerate(names)}


def change_of(scores: Scores, baseline: Scores) -> float:
    for image in scores.images:
        if scores.rows[image].truth != baseline.rows[image].truth:
            raise SetupError(
                f"{image} has other nodata for the model than for its baseline, so they were scored "
                "on different pixels; give both the same --bands"
            )
    after, before = scores.report[scores.key], baseline.report[scores.key]
    if after is None or before is None or not math.isfinite(after - before):
        raise SetupError(
            f"the scores are {after} and {before}, which cannot be compared; check that the set "
            "has something to score"
        )
    return float(after - before)


def why_it_fails(baseline: Scores, change: float, max_drop: float) -> str | None:
    before = baseline.report[baseline.key]
    if before == 0 and change == 0:
        return (
            "both models score 0, so --max-drop could not fail; check that the set's classes and "
            "images are those of the models"
        )
    if -change > max_drop + _ROUNDING:
        return f"the score fell by {-change:.6g}, and --max-drop is {max_drop:g}"
    if -change > _ROUNDING and max_drop >= before:
        return (
            f"the score fell by {-change:.6g}, and --max-drop {max_drop:g} would allow any fall from "
            f"{before:.4f}; scores run from 0 to 1, so {max_drop:g} points are {max_drop / 100:g}"
        )
    return None


def as_text(scores: Scores, baseline: Scores, change: float) -> str:
    """The images that got worse, the worst first, and then the change of the whole set."""
    worse = []
    for row in scores.rows:
        after, before = row.scores[0], baseline.rows[row.image].scores[0]
        if after is not None and before is not None and before - after > _ROUNDING:
            worse.append((after - before, before, after, printable(str(row.image))))
    name, earlier = _SCORE_NAMES[scores.key], baseline.report
    lines = [f"{len(worse)} of {len(scores.images)} images got worse"]
    if worse:
        lines.append(f"{'change':>8} {'baseline':>8} {name:>7}  image")
    lines += ["{:>+8.4f} {:>8.4f} {:>7.4f}  {}".format(*entry) for entry in sorted(worse)]
    lines.append(
        f"baseline {printable(earlier['model'])}@{earlier['version']}  {name} {earlier[scores.key]:.4f}  "
        f"change {change:+.4f}  fingerprint {earlier['fingerprint']}"
    )
    return "\n".join(lines)
