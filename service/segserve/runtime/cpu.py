"""A graph's sessions on the processor: one thread for each request under load, and all for a lone one."""

from collections.abc import Callable
from time import perf_counter

from segserve.context import RequestContext
from segserve.imaging.arrays import Array
from segserve.runtime import session
from segserve.runtime.providers import Provider
from segserve.runtime.session import Feed, Session
from segserve.runtime.trials import Trials

_WORTH_THREADS = 0.004  # A run of fewer seconds loses more in waking threads than it gains.
_SLOW = 0.5  # A run of more seconds need not be timed twice.


class CpuSessions:
    """A session's thread count is fixed, so there may be two. They share one arena."""

    def __init__(
        self,
        model: bytes,
        trials: Trials,
        provider: Provider,
        options: dict[str, str],
        threads: int,
    ) -> None:
        self._open: Callable[[int], Session] = lambda own: session.open_session(
            model, trials.weights, provider, options, own, threads // own
        )
        self._threads = threads
        self.one_thread = self._all_threads = self._open(1)

    def warm_up(
        self,
        feed: Callable[[], Feed],
        trials: Trials,
        peak: int,
        is_usual: bool,
        session_bytes: int,
    ) -> int:
        """Open the second session if it pays and fits. Returns how many there are."""
        context = trials.context

        def seconds_on(opened: Session) -> float:
            def timed() -> float:
                given, start = feed(), perf_counter()
                session.run(opened, given, context)
                return perf_counter() - start

            with context.reserving(peak):
                first = context.call_within(trials.timeout, timed)
                return (
                    first
                    if first > _SLOW
                    else min(first, context.call_within(trials.timeout, timed))
                )

        slow = seconds_on(self.one_thread) > _WORTH_THREADS or not is_usual
        if self._threads > 1 and slow and 2 * session_bytes + peak < context.reservable:
            context.reserve(session_bytes)
            self._all_threads = self._open(self._threads)
            seconds_on(self._all_threads)
        del self._open  # It holds the graph and its weights.
        return 1 if self._all_threads is self.one_thread else 2

    def run(
        self, feed: Feed, context: RequestContext, shrink: bool, outputs: list[str]
    ) -> list[Array]:
        chosen = self._all_threads if context.alone else self.one_thread
        return session.run(chosen, feed, context, shrink, outputs=outputs)
