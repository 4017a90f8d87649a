"""Which input sizes a graph runs, and which part of the input its output covers.

Unpadded convolutions crop a rim off the output, pooling rounds its size, and some exports leave
their padding on. Stretching such an output over the input would misplace it, so the input is padded
to suit.
"""

import math
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from operator import sub

from segserve.errors import ModelError
from segserve.geometry import Margins, Size, SizeRule
from segserve.predictors.semantic.graph import margins as measuring
from segserve.predictors.semantic.graph.behaviour import result_size
from segserve.predictors.semantic.graph.output_spec import OutputLayout
from segserve.predictors.semantic.graph.tail import Tail
from segserve.runtime.graph.image_graph import Trial
from segserve.runtime.graph.lookup import Graph

_PATCH = 14  # Some vision transformers have patches of this size, which is no power of two.
_MULTIPLES = (1, 2, 4, 8, 14, 16, 28, 32, 56, 64, 112, 128, 224, 256)
_STRIDES = (1, 2, 4, 8, 16, 32)
_USUAL_STRIDES = (2, 4, 8, 16, 32, 64, _PATCH)
_STRETCHED_CELLS = 2  # A coarse output that is fewer cells out is stretched, as its framework does.
_STEP = 64
_ASK_FOR_MARGINS = (
    "write output_margins: [left, top, right, bottom] in serve.yaml, with the input's pixels that "
    "the output leaves out: negative for padding, and all 0 for a resize"
)
_WRONG_MARGINS = (
    f"output_margins in serve.yaml does not fit the sizes of the graph's output; {_ASK_FOR_MARGINS}"
)
_CHANGING_MARGINS = (
    "the graph crops or pads its output by an amount that changes with the input's size; export it "
    "with a fixed size, or without that step"
)

ResultAt = Callable[[Size], Size | None]
"""Gives the output's size for an input size, unless the graph fails at it."""


@dataclass(frozen=True)
class _Fit:
    """How an output's size must follow from the input's, for the two to line up."""

    margins: Margins
    cell: tuple[float, float]
    """The input's pixels for each of the output's, across and down."""
    tolerance: float

    def error(self, size: Size, result: Size) -> float:
        """How far the result is from lining up, in the input's pixels."""
        trim = self.margins.trim
        return max(abs(size[s] - trim[s] - result[s] * self.cell[s]) for s in (0, 1))


def size_rule(
    model: Graph, trial: Trial, tail: Tail, layout: OutputLayout, stated: Margins | None
) -> tuple[SizeRule, str | None]:
    """The rule of a graph that ends before its tail, and what is in doubt about it, if anything."""
    fixed = trial.input.fixed

    @cache
    def result_at(size: Size) -> Size | None:
        outputs = trial.outputs if size == trial.size else trial.at(size)
        return result_size(outputs, tail, layout) if outputs else None

    follows, known = (True, trial.size) if any(fixed) else _exact_size(result_at, trial.size)
    result = result_at(known)
    assert result
    stride = None if follows and not any(fixed) else _stride(known, result)
    # An output of half the size may be a crop, and one of 16 cells for 224 pixels may be padded.
    may_mislead = any(fixed) and (stride in (2, _PATCH) or measuring.loses_a_rim(model))
    settled = result == known or (stride and not may_mislead)
    found = stated if stated or settled else measuring.measure(model, trial, known, layout)
    margins = found or Margins()
    doubt = None
    if not (found or stride or settled):
        doubt = (
            f"the graph gives {result} for an input of {known}, and a test mark does not show "
            f"whether that is cropped, padded or resized; {_ASK_FOR_MARGINS}"
        )
    if min(map(sub, known, margins.uncovered)) < 1:
        raise ModelError(
            f"output_margins in serve.yaml leaves nothing of an input of {known}; {_ASK_FOR_MARGINS}"
        )
    if all(fixed):
        return SizeRule(margins=margins), doubt

    covered = Size(*map(sub, known, margins.trim))
    exact = any(margins) or (follows and result == known)
    if exact:
        fit = _Fit(margins, (covered.width / result.width, covered.height / result.height), 0.5)
    elif stride:
        fit = _Fit(margins, (stride, stride), _STRETCHED_CELLS * stride)
    else:
        fit = _Fit(margins, (0, 0), math.inf)

    def runs(size: Size) -> bool:
        size = trial.input.fitted(size)
        cells = result_at(size)
        return bool(cells and fit.error(size, cells) < fit.tolerance)

    rule = _multiple(runs, known)
    if any(margins) and not rule:
        larger = trial.input.fitted(Size(known.width + _STEP, known.height + _STEP))
        cells = result_at(larger)
        if cells and fit.error(larger, cells) > max(fit.cell):
            doubt = _WRONG_MARGINS if stated else _CHANGING_MARGINS
    pixel_for_pixel = exact and covered == result and not any(fixed) and not doubt
    return (rule or SizeRule())._replace(margins=margins, pixel_for_pixel=pixel_for_pixel), doubt


def _stride(size: Size, result: Size) -> int | None:
    """The usual stride by which the size is divided to give the result, rounded either way."""
    for stride in _USUAL_STRIDES:
        if all(abs(gap) < stride for gap in _shortfall(size, result.scaled(stride))):
            return stride
    return None


def _shortfall(size: Size, covered: Size) -> tuple[int, int]:
    return size.width - covered.width, size.height - covered.height


def _is_crop(shortfall: tuple[int, int], stride: int) -> bool:
    return any(shortfall) if stride == 1 else max(map(abs, shortfall)) >= _STRETCHED_CELLS * stride


def _exact_size(result_at: ResultAt, start: Size) -> tuple[bool, Size]:
    """Whether a free graph's output follows its input, less a rim; and a size that is not rounded.

    An output that is simply stretched over the input does not count as following it.
    """

    def grown(by: int) -> Size | None:
        return result_at(Size(start.width + by, start.height + by))

    first = grown(0)
    larger = grown(_STEP)
    assert first
    if first == start:
        return larger != first, start
    growth = set(map(sub, larger, first)) if larger else {0}
    whole = next((stride for stride in _STRIDES if growth == {_STEP // stride}), 0)
    stride = whole
    if not whole and all(abs(each - _STEP) < _PATCH for each in growth):
        stride = 1
    if not stride or not _is_crop(_shortfall(start, first.scaled(stride)), stride):
        return False, start

    def unrounded(side: int) -> tuple[int, int]:
        """The output grows at an exact size if the network rounds down, and just past one if up."""
        by = bisect_left(range(_STEP), True, key=lambda n: (grown(n) or first)[side] > first[side])
        rims = []
        for growth in (by, by - 1):
            result = grown(growth)
            if result:
                rims.append((growth, start[side] + growth - stride * result[side]))
        # An even rim is preferred, since a network crops both ends alike.
        by, rim = min(rims, key=lambda found: found[1] % 2, default=(0, 0))
        return start[side] + by, rim

    width, across = unrounded(0)
    height, down = unrounded(1)
    known = Size(width, height)
    if (whole or across == down) and result_at(known):
        return True, known
    return False, start


def _multiple(runs: Callable[[Size], bool], known: Size) -> SizeRule | None:
    """The steps in which the sides may change, if there are any. `known` is a size that runs."""

    def runs_at(across: int, down: int) -> bool:
        return runs(Size(known.width + across, known.height + down))

    for multiple in (m for m in _MULTIPLES if known.width % m == known.height % m):
        # A network that rounds its halves up fails just above a multiple, one that rounds them down
        # fails just below the next, and one that does both fails in between.
        span = max(2, 64 // multiple) * multiple
        low, high, third, between = (multiple * steps % span for steps in (1, -1, 11, 21))
        if all(runs_at(*offsets) for offsets in {(low, high), (high, low), (third, between)}):
            break
    else:
        return None

    def leeway(sign: int) -> int:
        """How many pixels a side may lie above a multiple, or below it, and still run."""
        offsets = range(1, multiple)
        if not offsets or not runs_at(sign, sign):
            return 0
        return bisect_left(
            offsets, True, key=lambda offset: not runs_at(sign * offset, sign * offset)
        )

    return SizeRule(multiple, leeway(-1), leeway(1), remainder=known.width % multiple)
