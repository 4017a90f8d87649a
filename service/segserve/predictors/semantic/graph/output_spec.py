"""A graph's output: its layout, what its values mean, and reading it as class planes."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Enum
from typing import Literal, get_args

import numpy as np

from segserve.errors import ModelError
from segserve.geometry import Size
from segserve.imaging.arrays import Array, id_type, sigmoid, softmax
from segserve.imaging.resampler import Alignment
from segserve.imaging.scores import RawOutput, Upsample
from segserve.runtime.graph.verify import finite
from segserve.runtime.input_spec import InputSpec

OutputLayout = Literal["NCHW", "NHWC", "CHW", "HWC"]
"""NCHW also stands for one channel that has no axis of its own: NHW and HW."""
LAYOUTS: tuple[OutputLayout, ...] = get_args(OutputLayout)
DEFAULT_LABEL_COUNT = 256


class Kind(Enum):
    """What a network's output holds."""

    CLASS_LOGITS = "logits"
    """A channel for each class."""
    CLASS_WEIGHTS = "weights"
    """A channel for each class, never negative. A class's probability is its share of the sum."""
    BINARY_LOGIT = "logit"
    """One channel: the log-odds of class 1 against class 0."""
    PROBABILITY = "probability"
    """One channel: the probability of class 1, or an alpha."""
    MULTILABEL = "multilabel"
    """An independent logit for each class."""
    LABELS = "labels"
    """Class ids, with no scores behind them."""

    @property
    def has_winner(self) -> bool:
        """Whether the classes compete, each with a channel of its own."""
        return self in (Kind.CLASS_LOGITS, Kind.CLASS_WEIGHTS)


def layout_of(output: Array, spec: InputSpec, size: Size) -> OutputLayout:
    """Where an output keeps its channels: the other two axes are the image's, evenly scaled."""
    unbatched = output.ndim == 3 and len(output) != (spec.batch or 1)
    if not (output.ndim == 4 or unbatched) or not output.size:
        return "NCHW"
    a, b, c = output.shape[-3:]
    # How far each reading is from the input's aspect ratio: channels first, and channels last.
    first = abs(math.log(b / size.height * size.width / c))
    last = abs(math.log(a / size.height * size.width / b))
    if abs(first - last) < 1e-9:
        channels_last = spec.layout == "NHWC"
    else:
        channels_last = last < first and (spec.layout == "NHWC" or last < 0.1)
    if unbatched:
        return "HWC" if channels_last else "CHW"
    return "NHWC" if channels_last else "NCHW"


def planes(output: Array, layout: OutputLayout) -> Array:
    """The first image of a batch, as (channels, height, width)."""
    if output.ndim == 4 or (output.ndim == 3 and layout in ("CHW", "HWC")):
        first: Array = output[0] if output.ndim == 4 else output
        return first.transpose(2, 0, 1) if layout.endswith("C") else first
    if output.ndim in (2, 3):
        return output.reshape(-1, *output.shape[-2:])[:1]
    raise ModelError(f"the graph's output has shape {list(output.shape)}, which is not an image")


def upsample(
    values: Array, target: Array, layout: OutputLayout, alignment: Alignment
) -> tuple[Upsample, Upsample]:
    """A Resize's `sizes` or `scales`, for the width and then the height."""
    if len(target) != 4:
        raise ModelError("the last Resize does not name all four axes")

    def along(cells: int, goal: Array) -> Upsample:
        if target.dtype.kind == "i":
            return Upsample(int(goal), alignment)
        return Upsample(int(np.float32(cells) * goal), alignment, float(goal))

    _, height, width = values.shape
    rows_axis = 2 if layout == "NCHW" else 1
    return along(width, target[rows_axis + 1]), along(height, target[rows_axis])


@dataclass(frozen=True)
class OutputSpec:
    """What a graph's output holds, and how to turn it into a `RawOutput`."""

    kind: Kind
    classes: int
    layout: OutputLayout
    alignment: Alignment | None = None
    """Set where the last Resize was cut; the second output is then its target."""
    convert: Callable[[Array], Array] | None = None
    """Turns the graph's values into those that `kind` names."""
    threshold: float = 0.5
    """The probability that the foreground of two classes must pass."""

    @property
    def has_scores(self) -> bool:
        return self.kind is not Kind.LABELS

    @property
    def multilabel(self) -> bool:
        return self.kind is Kind.MULTILABEL

    @property
    def hides_class_count(self) -> bool:
        """Whether `classes` is only the default for a graph that gives ids and no scores."""
        return not self.has_scores and self.classes == DEFAULT_LABEL_COUNT

    def read(self, outputs: list[Array]) -> RawOutput:
        values = planes(outputs[0], self.layout)
        if self.kind is Kind.LABELS:
            return RawOutput(
                self.checked_labels(finite(values) if values.dtype.kind == "f" else values)
            )
        values = finite(np.ascontiguousarray(values, np.float32))
        if self.convert:
            values = self.convert(values)
        if len(values) != self.classes and (len(values), self.classes) != (1, 2):
            raise ModelError(
                f"the graph gave {len(values)} channels, after {self.classes} at load, so they are "
                "not classes; an instance model needs the config that its exporter wrote"
            )
        if self.kind is Kind.BINARY_LOGIT and len(values) == 2:
            values = values[1:] - values[:1]  # A softmax over two is the sigmoid of this.
        if not self.alignment:
            return RawOutput(values)
        return RawOutput(values, upsample(values, outputs[1], self.layout, self.alignment))

    def blank(self) -> RawOutput:
        """An output of zeros, for a window that holds only nodata and so is not run."""
        if self.kind is Kind.LABELS:
            return RawOutput(np.zeros((1, 1, 1), id_type(self.classes)))
        single = self.kind in (Kind.BINARY_LOGIT, Kind.PROBABILITY)
        return RawOutput(np.zeros((1 if single else self.classes, 1, 1), np.float32))

    def with_least_output(self, level: float, activation: str | None, single: bool) -> "OutputSpec":
        """Make class 0 win wherever the uncut graph's output stays under a level.

        `activation` is the one that was cut off, and `single` is whether there is one channel.
        """
        if self.kind in (Kind.LABELS, Kind.MULTILABEL):
            return self
        if single:
            is_logit = self.kind is Kind.BINARY_LOGIT and not activation
            return replace(self, threshold=float(sigmoid(np.array(level))) if is_logit else level)
        restore = {"Softmax": softmax, "Sigmoid": sigmoid}.get(activation or "", np.asarray)

        def convert(values: Array) -> Array:
            unsure = restore(values).max(axis=0) < level
            scores = self.convert(values) if self.convert else values.copy()
            scores[0] = np.where(unsure, scores.max(axis=0), scores[0])  # Class 0 wins a tie.
            return scores

        return replace(self, convert=convert)

    def checked_labels(self, values: Array) -> Array:
        low, high = int(values.min()), int(values.max())
        if low < 0:
            raise ModelError(
                f"the graph gave the id {low}, and classes count from 0; export it again with its "
                "scores as the output"
            )
        if high >= self.classes:
            raise ModelError(
                f"the graph gave ids from {low} to {high}, but the model has {self.classes} "
                "classes; list every class under labels in serve.yaml"
            )
        return values.astype(id_type(self.classes))
