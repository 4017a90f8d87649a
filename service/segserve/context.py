"""What one piece of work shares with whoever runs it: timings, cancellation and resources."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from time import perf_counter

from segserve.errors import SegserveError

STAGES = ("queue", "decode", "preprocess", "infer", "postprocess", "encode")


@dataclass
class RequestContext:
    """The defaults suit work that has the machine to itself."""

    alone: Callable[[], bool] = lambda: True
    """Whether the network may take every core."""
    yield_slot: Callable[[], None] = lambda: None
    """Called between the runs of long work, so that others get a turn."""
    claim: Callable[[int], None] = lambda _: None
    """Asks for bytes that the plan could not foresee, since they depend on the mask."""
    interrupt: Callable[[], None] | None = None
    """Set by the network while it runs."""

    seconds: dict[str, float] = field(default_factory=lambda: dict.fromkeys(STAGES, 0.0))
    _cancelled: SegserveError | None = None

    def cancel(self, reason: SegserveError) -> None:
        self._cancelled = reason
        if interrupt := self.interrupt:
            interrupt()

    def check_cancelled(self) -> None:
        if self._cancelled:
            # A fresh error: the stored one would tie this frame's arrays into a cycle.
            raise type(self._cancelled)(*self._cancelled.args)

    @contextmanager
    def timed(self, name: str) -> Iterator[None]:
        """Time a stage, less the stages inside it."""
        self.check_cancelled()
        start, counted = perf_counter(), sum(self.seconds.values())
        try:
            yield
        finally:
            inside = sum(self.seconds.values()) - counted
            self.seconds[name] += perf_counter() - start - inside
