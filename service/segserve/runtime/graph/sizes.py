"""Which input sizes a graph runs, and which part of the input its output covers.

Unpadded convolutions crop a rim off the output, and pooling rounds its size. Stretching such an
output over the input would misplace it, so the input is padded to suit.
"""

from bisect import bisect_left
from collections.abc import Callable
from functools import cache
from operator import sub

import numpy as np
from onnx import NodeProto

from segserve.geometry import Size, SizeRule
from segserve.imaging.arrays import Array
from segserve.runtime import output_spec
from segserve.runtime.graph import lookup
from segserve.runtime.graph.lookup import Graph
from segserve.runtime.graph.probe import Probe, result_size
from segserve.runtime.graph.tail import Tail
from segserve.runtime.input_spec import Layout

_PATCH = 14  # Some vision transformers have patches of this size, which is no power of two.
_MULTIPLES = (1, 2, 4, 8, 14, 16, 28, 32, 56, 64, 112, 128, 224, 256)
_STRIDES = (1, 2, 4, 8, 16, 32)
_STEP = 64

ResultAt = Callable[[Size], Size | None]
"""Gives the output's size for an input size, unless the graph fails at it."""


def size_rule(model: Graph, probe: Probe, tail: Tail, layout: Layout) -> SizeRule:
    fixed, first = probe.input.fixed, result_size(probe.outputs, tail, layout)

    @cache
    def result_at(size: Size) -> Size | None:
        if size == probe.size:
            return first
        outputs = probe.at(size)
        return result_size(outputs, tail, layout) if outputs else None

    if not any(fixed):
        stride, known = _free_stride(result_at, probe.size)
        covered = (result_at(known) or first).scaled(stride)
    elif first == probe.size:
        stride, known, covered = 1, probe.size, first
    else:
        cells, known = output_spec.planes(probe.outputs[0], layout), probe.size
        stride = _fixed_stride(probe, layout)
        covered = Size(*cells.shape[:0:-1]).scaled(stride)
        stride = stride and round(covered.width / first.width)
    trim = _shortfall(known, covered) if stride else (0, 0)

    def runs(size: Size) -> bool:
        size = probe.input.fitted(size)
        result = result_at(size)
        return bool(result and (not stride or _shortfall(size, result.scaled(stride)) == trim))

    centred = not any(fixed) or not _is_rounding(model, covered, trim)
    rule = SizeRule() if all(fixed) else _multiple(runs, known)
    lead = (trim[0] // 2, trim[1] // 2) if centred else (0, 0)
    return rule._replace(trim=trim, lead=lead, pixel_for_pixel=stride == 1 and not any(fixed))


def _shortfall(size: Size, covered: Size) -> tuple[int, int]:
    return size.width - covered.width, size.height - covered.height


def _is_crop(shortfall: tuple[int, int], stride: int) -> bool:
    """A coarse output may be a cell short, and is then stretched, as its framework does."""
    return any(shortfall) if stride == 1 else max(shortfall) >= 2 * stride


def _free_stride(result_at: ResultAt, probe: Size) -> tuple[int, Size]:
    """The input pixels for each output pixel, and an input size of which nothing is rounded off.

    The stride is 0 for an output that is simply stretched over the input.
    """

    def grown(by: int) -> Size | None:
        return result_at(Size(probe.width + by, probe.height + by))

    first, larger = grown(0), grown(_STEP)
    assert first
    if first == probe:
        return int(larger != first), probe
    growth = set(map(sub, larger, first)) if larger else {0}
    whole = next((stride for stride in _STRIDES if growth == {_STEP // stride}), 0)
    stride = whole or int(all(abs(each - _STEP) < _PATCH for each in growth))
    if not stride or not _is_crop(_shortfall(probe, first.scaled(stride)), stride):
        return 0, probe

    def unrounded(side: int) -> tuple[int, int]:
        """The output grows at an exact size if the network rounds down, and just past one if up."""
        by = bisect_left(range(_STEP), True, key=lambda n: (grown(n) or first)[side] > first[side])
        rims = ((n, probe[side] + n - stride * r[side]) for n in (by, by - 1) if (r := grown(n)))
        by, rim = min(rims, key=lambda found: found[1] % 2, default=(0, 0))
        return probe[side] + by, rim

    (width, across), (height, down) = unrounded(0), unrounded(1)
    known = Size(width, height)
    return (stride, known) if (whole or across == down) and result_at(known) else (0, probe)


def _fixed_stride(probe: Probe, layout: Layout) -> int:
    """As `_free_stride`, for a graph that runs at one size.

    A crop and a reduction can have the same shape. When the input is shifted, though, a crop moves
    by just as many pixels.
    """

    def planes(output: Array) -> Array:
        return output_spec.planes(output, layout)[:8].astype(np.float32)

    before, shift = planes(probe.outputs[0]), 32 if min(probe.size) >= 128 else 8
    cells = Size(*before.shape[:0:-1])
    strides = [
        stride
        for stride in _STRIDES
        if _is_crop(_shortfall(probe.size, cells.scaled(stride)), stride)
        and 2 * stride <= shift < stride * (min(cells) - 2)
        and probe.size.width / 4 < cells.width * stride < probe.size.width + 2 * _STEP
    ]
    if not strides:
        return 0
    axes = (2, 3) if probe.input.layout == "NCHW" else (1, 2)
    after = planes(probe.run({probe.input.name: np.roll(probe.tensor, shift, axes)})[0])

    def error(by: int) -> float:
        return float(np.abs(after[:, by:, by:] - before[:, :-by, :-by]).mean())

    for stride in strides:
        by = shift // stride
        if 2 * error(by) < min(error(by - 1), error(by + 1)):
            return stride
    return 0


def _is_rounding(model: Graph, covered: Size, trim: tuple[int, int]) -> bool:
    """Whether a fixed graph's output differs only at its right and bottom, as after pooling."""

    def crops(node: NodeProto) -> bool:
        weight = node.op_type == "Conv" and shapes.get(node.input[1])
        kernel = lookup.attribute(node, "kernel_shape", weight[2:] if weight else [1])[0]
        overhang = kernel - lookup.attribute(node, "strides", [1])[0]
        padded = any(lookup.attribute(node, "pads", [])) or "SAME" in lookup.attribute(
            node, "auto_pad", ""
        )
        return overhang > 0 and not padded and node.op_type != "ConvTranspose"

    shapes = {tensor.name: list(tensor.dims) for tensor in model.graph.initializer}
    # Pooling takes off less than the power of two of which it makes the side a multiple.
    small = all(abs(gap) < side & -side for gap, side in zip(trim, covered, strict=True))
    return small and not any(map(crops, model.graph.node))


def _multiple(runs: Callable[[Size], bool], known: Size) -> SizeRule:
    """The steps in which the sides may change. `known` is a size that runs."""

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
        return SizeRule()

    def leeway(sign: int) -> int:
        """How many pixels a side may lie above a multiple, or below it, and still run."""
        offsets = range(1, multiple)
        if not offsets or not runs_at(sign, sign):
            return 0
        return bisect_left(
            offsets, True, key=lambda offset: not runs_at(sign * offset, sign * offset)
        )

    return SizeRule(multiple, leeway(-1), leeway(1), remainder=known.width % multiple)
