"""How much memory a run of a graph needs at any input size, and how much a device allows.

Every tensor's size is worked out for a large input, a wider one and a taller one, which tells how it
grows with each side: not at all, in proportion, or with its square, as attention does. A tensor
whose shape only a run can tell is measured in small runs. The peak is the largest set alive at once.
"""

import math
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np

from segserve.errors import ModelError
from segserve.geometry import Size
from segserve.imaging.arrays import Array
from segserve.imaging.preprocess.preprocessor import Affine
from segserve.runtime.graph import lookup, memory, shapes
from segserve.runtime.graph.editor import ending_at
from segserve.runtime.graph.image_graph import ImageGraph
from segserve.runtime.graph.memory import BLOCK, RUN_OVERHEAD
from segserve.runtime.graph.shapes import Step, Tensor
from segserve.runtime.providers import ProviderConfig

_LARGE_SIDE = 2048  # At this size, padding to whole windows no longer hides how a tensor grows.
_MOST_MEASURED = 256 * 512
_UNMEASURED = 1000  # A graph that cannot be measured counts this many bytes for each pixel.
_Key = str | tuple[int, int]
"""A tensor's name, or for a scratch buffer its node's place and its own."""


@dataclass(frozen=True, eq=False)
class Footprint:
    """The memory that a graph's tensors need, as a function of the input size."""

    terms: Array
    """The bytes alive at each node in each order, as factors of the sides to the powers 0 to 2."""
    cells: float
    """Bytes of output for each input pixel."""
    widest: Array
    """The bytes of the largest tensor for each pair of powers."""

    def largest(self, size: Size) -> int:
        """The bytes of the largest single tensor."""
        return round(float((self.widest * _powers(size)).max()))

    def at_any_size(self, measured: Size, pixel_bytes: int, extra: int) -> "Footprint":
        """The footprint of a graph that resizes its input, at most to the size `measured`."""
        terms = np.diag([self.peak(measured) + extra, pixel_bytes, 0]) / RUN_OVERHEAD
        return Footprint(terms[None], 0, np.diag([self.largest(measured), pixel_bytes / 3, 0]))

    def peak(self, size: Size) -> int:
        return int(RUN_OVERHEAD * (self.terms.reshape(-1, 9) @ _powers(size).ravel()).max())


@lru_cache(64)
def _powers(size: Size) -> Array:
    return np.outer(*(float(side) ** np.arange(3) for side in size))


@dataclass(frozen=True)
class _Growth:
    """Some bytes, as a factor of the width and the height to these powers."""

    factor: float
    powers: tuple[int, int]
    extra: float = 0
    """What a small input needs beyond that, since it is padded."""


def measure(graph: ImageGraph) -> Footprint:
    def as_arrays() -> list[Array]:
        found = _measure(graph)
        return [found.terms, np.array(found.cells), found.widest]

    question = f"footprint of {graph.input} from {graph.trial_size}"
    terms, cells, widest = graph.trials.remembered(graph.model, question, as_arrays)
    return Footprint(terms, float(cells), widest)


def _measure(graph: ImageGraph) -> Footprint:
    steps = _steps(graph, graph.trial_size)
    growths = _inferred(graph, steps)
    unknown = [name for step in steps for name in step.node.output if name and name not in growths]
    try:
        if unknown:
            growths |= _measured(graph, unknown)
    except ModelError:  # The Size operator refuses a graph that has sequences.
        guess = np.diag([0, _UNMEASURED, 0])
        terms = _terms(steps, growths) + guess
        return Footprint(terms, _UNMEASURED / 4, np.maximum(guess, _widest(graph, growths)))
    first = growths[lookup.output_names(graph.model)[0]]
    cells = (
        first.factor * _powers(graph.trial_size)[first.powers] + first.extra
    ) / graph.trial_size.pixels
    return Footprint(_terms(steps, growths), cells, _widest(graph, growths))


def _terms(steps: list[Step], growths: dict[_Key, _Growth]) -> Array:
    orders = list(range(len(steps))), memory.served_order(steps)
    return np.concatenate([_terms_in_order(steps, order, growths) for order in orders])


def _terms_in_order(written: list[Step], order: list[int], growths: dict[_Key, _Growth]) -> Array:
    steps = [written[place] for place in order]
    terms = np.zeros((len(steps) + 1, 3, 3))
    early = memory.made_first(steps)
    last_read = {name: i for i, step in enumerate(steps) for name in lookup.reads(step.node)}

    def add(growth: _Growth | None, start: int, end: int, share: float = 1) -> None:
        if growth:
            terms[(slice(start, end + 1), *growth.powers)] += share * growth.factor
            terms[start : end + 1, 0, 0] += share * growth.extra

    for index, step in enumerate(steps):
        for buffer in range(len(memory.scratch_bytes(step))):
            add(growths.get((order[index], buffer)), index, index)
        for name in step.node.output:
            add(growths.get(name), 0 if step in early else index, last_read.get(name, len(steps)))
        filters = step.inputs[1] if step.node.op_type == "Conv" else None
        if filters and filters.shape and filters.shape[0] % BLOCK:
            padded = math.ceil(filters.shape[0] / BLOCK) * BLOCK / filters.shape[0]
            add(growths.get(step.node.output[0]), index, index, padded / RUN_OVERHEAD)
    return terms


def _widest(graph: ImageGraph, growths: dict[_Key, _Growth]) -> Array:
    widest = np.diag([0, 4.0 * graph.input.channels * (graph.input.batch or 1), 0])
    for name, growth in growths.items():
        if isinstance(name, str):
            widest[growth.powers] = max(widest[growth.powers], growth.factor)
    return widest


def _steps(graph: ImageGraph, size: Size) -> list[Step]:
    spec = replace(graph.input, batch=graph.input.batch or 1, fixed=size)
    given = Tensor.like(np.broadcast_to(np.zeros((), spec.dtype), [n or 1 for n in spec.shape]))
    return shapes.infer(graph.model, {spec.name: given})


def _doubled(graph: ImageGraph, size: Size) -> list[Size]:
    """A wider size and a taller one, as far as the graph takes them."""
    sizes = Size(2 * size.width, size.height), Size(size.width, 2 * size.height)
    return [_runnable(graph, each) for each in sizes]


def _runnable(graph: ImageGraph, size: Size) -> Size:
    """A close size that the graph takes. It ignores pad_to, which could make two sizes the same."""
    return graph.input.fitted(graph.input.sizes._replace(preferred=()).padded(size))


def _power(before: float, after: float, stretch: float) -> int:
    if stretch == 1:  # The side is fixed, so any power would do.
        return 0
    growth = math.log(max(1, after) / max(1, before), stretch)
    return min(2, max(0, round(growth)))


def _inferred(graph: ImageGraph, steps: list[Step]) -> dict[_Key, _Growth]:
    """How each tensor of known shape grows, and each scratch buffer."""
    trial_size = graph.trial_size
    times = math.ceil(_LARGE_SIDE / min(trial_size))
    large = _runnable(graph, Size(times * trial_size.width, times * trial_size.height))
    wider, taller = _doubled(graph, large)
    found = {trial_size: _bytes_of(steps)}
    for size in {large, wider, taller} - {trial_size}:
        found[size] = _bytes_of(_steps(graph, size))
    growths = {}
    for name, small in found[trial_size].items():
        if all(name in each for each in found.values()):
            taken = found[large][name]
            powers = (
                _power(taken, found[wider][name], wider.width / large.width),
                _power(taken, found[taller][name], taller.height / large.height),
            )
            factor = taken / _powers(large)[powers]
            growths[name] = _Growth(
                factor, powers, max(0, small - factor * _powers(trial_size)[powers])
            )
    return growths


def _bytes_of(steps: list[Step]) -> dict[_Key, int]:
    found: dict[_Key, int] = {}
    for index, step in enumerate(steps):
        for buffer, size in enumerate(memory.scratch_bytes(step)):
            found[index, buffer] = size
        for name, tensor in zip(step.node.output, step.outputs, strict=False):
            if tensor:
                found[name] = 0 if tensor.is_constant else memory.tensor_bytes(tensor)
    return found


def _measured(graph: ImageGraph, names: list[str]) -> dict[_Key, _Growth]:
    spec = graph.input
    trial_size = graph.trial_size
    run = graph.trials.open(ending_at(graph.model, names, "Size"))

    def sizes(size: Size) -> list[float]:
        tensor = spec.tensor(spec.test_image(size), Affine.of((), spec.channels))
        return [4.0 * max(1, int(count)) for count in run({spec.name: tensor})]

    first = sizes(trial_size)
    powers = [[1] * len(names), [1] * len(names)]
    for side, size in enumerate(_doubled(graph, trial_size)):
        stretch = size[side] / trial_size[side]
        if stretch != 1 and size.pixels <= _MOST_MEASURED:
            with suppress(ModelError):  # The graph runs at few sizes, so growth hardly matters.
                powers[side] = [
                    _power(*pair, stretch) for pair in zip(first, sizes(size), strict=True)
                ]
    return {
        name: _Growth(size / _powers(trial_size)[across, down], (across, down))
        for name, size, across, down in zip(names, first, *powers, strict=True)
    }


@dataclass(frozen=True)
class DeviceLimits:
    """The bytes of a run's largest tensor, and of all its tensors together."""

    tensor: float = math.inf
    memory: float = math.inf

    @staticmethod
    def of(target: ProviderConfig) -> "DeviceLimits":
        provider = target.provider
        options = target.options()
        return DeviceLimits(provider.largest_tensor(options), provider.device_memory(options))

    def allow(self, footprint: Footprint, size: Size) -> bool:
        return footprint.largest(size) <= self.tensor and footprint.peak(size) <= self.memory
