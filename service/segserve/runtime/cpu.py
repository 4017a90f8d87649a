"""A graph's sessions on the processor: one thread for each request under load, and all for a lone one."""

from collections import deque
from collections.abc import Callable, Hashable
from functools import partial
from time import perf_counter

from segserve.context import RequestContext
from segserve.imaging.arrays import Array
from segserve.runtime import session
from segserve.runtime.graph.memory import SessionBytes
from segserve.runtime.providers import ProviderConfig
from segserve.runtime.session import Feed, Session
from segserve.runtime.trials import Trials
from segserve.system.limits import MB

_WORTH_THREADS = 0.004  # A run of fewer seconds loses more in waking threads than it gains.
_HEAVY = 32 * MB  # A run whose tensors take more than this is worth threads on any processor.
_MOST_COPIED = 8 * MB  # A session for each core may hold this many bytes of weights in all.
_SLOW = 0.05  # A run of more seconds need not be timed twice.


class CpuSessions:
    """Sessions of one thread for a busy server, and one of all threads for a lone request.

    A session's thread count is fixed when it opens. All the sessions share one arena.
    """

    def __init__(
        self,
        model: bytes,
        trials: Trials,
        target: ProviderConfig,
        options: dict[str, str],
        needs: SessionBytes,
    ) -> None:
        provider = target.provider
        threads = target.threads
        weight_bytes = len(model) + sum(map(len, trials.weights.values()))
        session_per_core = provider.prefers_own_sessions and threads * weight_bytes <= _MOST_COPIED

        def opened(own_threads: int) -> Session:
            with trials.opening(needs):
                callers = 1 if session_per_core else threads // own_threads
                return session.open_session(
                    model, trials.weights, provider, options, own_threads, callers
                )

        self._open = opened
        self._needs = needs
        self._target = target
        self._count = threads if session_per_core and not target.one_request else 1
        self._one_thread = self._all_threads = self._open(threads if target.one_request else 1)
        self._idle = deque([self._one_thread, *(self._open(1) for _ in range(self._count - 1))])

    @property
    def cpu_operators(self) -> list[str]:
        """One entry for each node that the provider leaves to onnxruntime's own kernels."""
        return session.placement(self._one_thread)[0]

    def warm_up(
        self,
        feed: Callable[[], Feed],
        trials: Trials,
        peak: int,
        is_usual: bool,
    ) -> int:
        """Open the session for lone requests if it pays and fits. Returns how many there are in all.

        onnxruntime's own kernels are ready once they are open, so they run here only to be timed.
        """
        context = trials.context
        target = self._target
        compiles = not target.provider.is_reference

        def seconds_on(opened: Session) -> float:
            def timed() -> float:
                given = feed()
                start = perf_counter()
                session.run(opened, given, context)
                return perf_counter() - start

            with trials.running(peak):
                first = context.call_within(trials.timeout, timed)
                if first > _SLOW:
                    return first
                return min(first, context.call_within(trials.timeout, timed))

        if not target.one_request:
            if peak > _HEAVY and not compiles:
                slow = True
            else:
                slow = seconds_on(self._one_thread) > _WORTH_THREADS or not is_usual
            # Once it is open, there must be room for a run and for another model of this size.
            needed = max(self._needs.peak, 2 * self._needs.kept + peak)
            if target.threads > 1 and slow and needed < context.reservable:
                self._all_threads = self._open(target.threads)
                if compiles:
                    seconds_on(self._all_threads)
        del self._open  # It holds the graph and its weights.
        return self._count + (self._all_threads is not self._one_thread)

    def run(
        self, feed: Feed, shape: Hashable, context: RequestContext, shrink: bool, outputs: list[str]
    ) -> list[Array]:
        """Run on an idle session. `shape` is there only because `DeviceSession.run` needs it."""
        run = partial(session.run, feed=feed, context=context, shrink=shrink, outputs=outputs)
        if context.alone:
            return run(self._all_threads)
        try:
            chosen = self._idle.pop()
        except IndexError:  # Any session may be run by several threads at once.
            return run(self._one_thread)
        try:
            return run(chosen)
        finally:
            self._idle.append(chosen)
