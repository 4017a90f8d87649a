"""Runs of a graph while it is being examined, within a load's memory and time."""

from collections.abc import Callable
from dataclasses import dataclass

import onnxruntime as ort

from segserve.context import RequestContext
from segserve.imaging.arrays import Array
from segserve.runtime import session
from segserve.runtime.graph.edit import Graph
from segserve.runtime.graph.files import Weights
from segserve.runtime.providers import CPU

Feed = session.Feed
_BYTES_PER_VALUE = 400  # Until a graph has been measured, each value of its input counts this much.


@dataclass(frozen=True)
class Trials:
    """Opens sessions on a model's graph, or on edited copies of it, which share its weights."""

    weights: Weights
    context: RequestContext
    timeout: float

    def open(self, model: Graph) -> Callable[[Feed], list[Array]]:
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

        def run(feed: Feed) -> list[Array]:
            guess = _BYTES_PER_VALUE * sum(array.size for array in feed.values())
            # A mere guess must not take all the memory, since requests would wait behind it.
            with self.context.reserving(max(0, int(min(guess, self.context.reservable / 2)))):
                return self.context.call_within(
                    self.timeout, lambda: session.run(opened, feed, self.context)
                )

        return run
