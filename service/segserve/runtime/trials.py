"""Runs of a graph while it is being examined, within a load's memory and time."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import onnxruntime as ort

from segserve.context import RequestContext
from segserve.imaging.arrays import Array
from segserve.runtime import session
from segserve.runtime.graph.files import Weights
from segserve.runtime.graph.lookup import Graph
from segserve.runtime.providers import CPU

Feed = session.Feed
_BYTES_PER_VALUE = 400  # Until a graph has been measured, each value of its input counts this much.
_TENSORS_HELD = 4


@dataclass(frozen=True)
class Trials:
    """Opens sessions on a model's graph, or on edited copies of it, which share its weights."""

    weights: Weights
    context: RequestContext
    timeout: float
    growth: float = 0
    """The values in the graph's largest tensor for each value of its input, once that is known."""

    def needed_bytes(self, feed: Feed, growth: float | None = None) -> int:
        """An operator holds its input and its output, and the caller an earlier run's to compare."""
        values = sum(array.size for array in feed.values())
        known = _TENSORS_HELD * 4 * values * (self.growth if growth is None else growth)
        # A mere guess must not take all the memory, since requests would wait behind it.
        return int(max(known, min(_BYTES_PER_VALUE * values, self.context.reservable / 2)))

    def open(self, model: Graph) -> Callable[..., list[Array]]:
        """The graph as written, on the CPU. Its memory is freed with the function."""
        self.context.check_cancelled()
        options = session.session_options(1, self.weights)
        # The session keeps its own arena, since glibc cannot reuse aligned blocks between small ones.
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.execution_order = ort.ExecutionOrder.PRIORITY_BASED  # This keeps the written order.
        try:
            opened = session.Session(model.SerializeToString(), options, [CPU.ort_name])
        except Exception as error:
            message = f"onnxruntime cannot load the graph: {session.cause(error)}"
            raise session.failure(error, f"{message}; export or convert it again") from None

        def run(feed: Feed, growth: float | None = None) -> list[Array]:
            with self.context.reserving(self.needed_bytes(feed, growth)):
                # The arena would otherwise keep the regions of every size that is tried.
                call = partial(session.run, opened, feed, self.context, shrink=True)
                return self.context.call_within(self.timeout, call)

        return run
