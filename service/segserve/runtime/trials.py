"""Sessions and runs of a graph while it loads, within the load's memory and time."""

import math
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import astuple, dataclass, field
from functools import partial

import numpy as np
import onnxruntime as ort

from segserve.context import RequestContext
from segserve.errors import ModelError, OverLimit
from segserve.imaging.arrays import Array
from segserve.runtime import failures, outcomes, session
from segserve.runtime.graph import memory
from segserve.runtime.graph.lookup import Graph
from segserve.runtime.graph.memory import SessionBytes
from segserve.runtime.graph.weights import Weights
from segserve.runtime.providers import CPU
from segserve.system import disk_cache
from segserve.system.allocator import release_idle_memory

Feed = session.Feed
Run = Callable[[Feed], list[Array]]
_BYTES_PER_VALUE = 400  # Where shapes are unknown, each value of the input counts this much.
_MOST_SCALED = 2  # An estimate serves for another input that needs at most this many times more.


@dataclass(frozen=True)
class Trials:
    """Opens sessions on a model's graph, or on edited copies of it, which share its weights."""

    weights: Weights
    context: RequestContext
    timeout: float
    is_optional: bool = False
    """Whether the load can do without this work. An OverLimit then leaves it able to go on."""
    remembers: bool = False
    """Whether outcomes are kept on disk for later loads. Runs on a user's images must not be."""
    kept_keys: list[bytes] = field(default_factory=list, compare=False)
    """The outcomes that this load has put on disk. Copies share the list."""

    def reserve(self, size: int) -> None:
        with self._needing(size):
            self.context.reserve(size)

    @contextmanager
    def reserving(self, size: int) -> Iterator[None]:
        with self._needing(size), self.context.reserving(size):
            yield

    @contextmanager
    def running(self, size: int) -> Iterator[None]:
        """Reserve bytes for runs in the shared arena, which must then give them back."""
        with self.reserving(size):
            try:
                yield
            finally:
                release_idle_memory()

    @contextmanager
    def keeping(self, size: int) -> Iterator[None]:
        """Reserve bytes for what a block makes. They stay reserved unless it fails."""
        self.reserve(size)
        try:
            yield
        except BaseException:
            self.context.mark_unused(size)
            raise

    @contextmanager
    def opening(self, needs: SessionBytes) -> Iterator[None]:
        """Reserve bytes for a block that opens a session. What the session keeps stays reserved."""
        with self.keeping(needs.peak):
            yield
        self.context.mark_unused(needs.peak - needs.kept)

    def run_bytes(self, model: Graph, feed: Feed, as_served: bool = False) -> int:
        needs = memory.run(model, feed, as_served)
        if needs.is_complete:
            return needs.peak
        guess = _BYTES_PER_VALUE * sum(array.size for array in feed.values())
        # A mere guess must not take all the memory, since requests would wait behind it.
        return int(max(needs.peak, min(guess, self.context.reservable / 2)))

    def open(self, model: Graph) -> Run:
        """A function that runs the graph as written, on the CPU. Its memory is freed with it.

        A graph that has opened in an earlier load opens only for a run whose outcome is not known.
        """
        key = self._key_of(model, "as written")
        opened: list[Run] = []
        if self._recall(key) is None:
            opened.append(self._open(model))
            self._keep(key, [])

        def run(feed: Feed) -> list[Array]:
            run_key = key and outcomes.key_of_run(key, feed)
            outputs = self._recall(run_key)
            if outputs is None:
                if not opened:
                    opened.append(self._open(model))
                outputs = opened[0](feed)
                self._keep(run_key, outputs)
            return outputs

        return run

    def session_bytes(self, model: Graph) -> SessionBytes:
        """The memory of a session that serves this graph."""

        def estimate() -> list[Array]:
            return [np.array(astuple(memory.session_as_served(model)), float)]

        (sizes,) = self.remembered(model, "session bytes", estimate)
        return SessionBytes(*map(int, sizes))

    def remembered(
        self, model: Graph, question: str, answer: Callable[[], list[Array]]
    ) -> list[Array]:
        """A few numbers that follow from a graph. `question` must state all else that they need."""
        key = self._key_of(model, question)
        arrays = self._recall(key)
        if arrays is None:
            arrays = answer()
            self._keep(key, arrays)
        return arrays

    def _key_of(self, model: Graph, manner: str) -> bytes | None:
        """The key of what a graph gives when it is used in this manner, if that is remembered."""
        if not self.remembers:
            return None
        # With less memory or time, a load leaves out work that an earlier one could do.
        conditions = f"{manner}, {self.context.scheduler.memory.limit} bytes, {self.timeout} s"
        return outcomes.key_of_graph(model, conditions)

    def _recall(self, key: bytes | None) -> list[Array] | None:
        if not key:
            return None
        with self.reserving(2 * disk_cache.size(key)):
            arrays = outcomes.recall(key)
        return None if arrays is None else self.counted(arrays)

    def _keep(self, key: bytes | None, arrays: list[Array]) -> None:
        """Remember a result. A failure is never remembered, since it may pass."""
        if key:
            outcomes.keep(key, arrays)
            self.kept_keys.append(key)

    def _open(self, model: Graph) -> Run:
        options = session.session_options(1, self.weights)
        # The session keeps its own arena, since glibc cannot reuse aligned blocks between small ones.
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.execution_order = ort.ExecutionOrder.PRIORITY_BASED  # This keeps the written order.
        # With reuse, a dead tensor would be held for a later one of its shape.
        options.enable_mem_reuse = False
        needs = memory.session_as_written(model)
        with self.opening(needs):
            try:
                opened = session.Session(model.SerializeToString(), options, [CPU.ort_name])
            except Exception as error:  # onnxruntime's errors share no base class.
                failure = failures.of_opening(error, CPU.name)
                if isinstance(failure, failures.OpenError):
                    failure = ModelError(f"{failure}; export or convert it again")
                raise failure from None
        weakref.finalize(opened, self.context.mark_unused, needs.kept)

        known: list[tuple[list[int], int]] = []

        def needed(feed: Feed) -> int:
            """The bytes for a run. A load tries many close sizes, so an estimate is used again."""
            sides = [side for array in feed.values() for side in array.shape]
            for other, size in known:
                factor = _most_growth(other, sides)
                if factor <= _MOST_SCALED:
                    return int(factor * size)
            known.append((sides, self.run_bytes(model, feed)))
            return known[-1][1]

        def run(feed: Feed) -> list[Array]:
            with self.reserving(needed(feed)):
                call = partial(session.run, opened, feed, self.context)
                try:
                    # An output that stayed in the arena would keep a whole region of it.
                    outputs = [each.copy() for each in self.context.call_within(self.timeout, call)]
                except ModelError:
                    session.shrink(opened, feed, session.HOST_ARENA)
                    raise
                session.shrink(opened, feed, session.HOST_ARENA)
            return self.counted(outputs)

        return run

    def counted(self, outputs: list[Array]) -> list[Array]:
        """Reserve twice each output's bytes while it is alive: once for it, and once to compare it."""
        for output in outputs:
            if isinstance(output, np.ndarray):
                self.reserve(2 * output.nbytes)
                weakref.finalize(output, self.context.mark_unused, 2 * output.nbytes)
        return outputs

    @contextmanager
    def _needing(self, size: int) -> Iterator[None]:
        """A load that runs out of memory leaves no outcomes, or the next one would end otherwise."""
        try:
            if self.is_optional and size > self.context.reservable:
                raise OverLimit("memory_limit", "max_memory_mb leaves too little for this")
            yield
        except OverLimit:
            while self.kept_keys:
                disk_cache.remove(self.kept_keys.pop())
            raise


def _most_growth(before: list[int], after: list[int]) -> float:
    """The most that any tensor can grow by when the input's sides change from `before` to `after`.

    None grows faster than the square of a side, or of its inverse where a graph resizes.
    """
    if len(before) != len(after):
        return math.inf
    pairs = zip(before, after, strict=True)
    return math.prod(max(pair) / max(1, min(pair)) for pair in pairs) ** 2
