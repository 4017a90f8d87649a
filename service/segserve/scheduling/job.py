"""What the scheduler knows of one piece of work."""

import copy
import itertools
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Protocol, TypeVar

from segserve.errors import SegserveError
from segserve.scheduling.timeline import Timeline

T = TypeVar("T", covariant=True)
_TICKS = itertools.count()


def next_tick() -> int:
    """Return a number that is higher than all before it, to put arrivals and starts in order."""
    return next(_TICKS)


@dataclass(eq=False)
class Job:
    """The scheduler's record of one request or one model load. Work changes it through its context."""

    model: str = ""
    """The model and version that a request is for, once known. They share the cores equally."""
    is_load: bool = False
    advice: str = ""
    """How the sender of a request could make it need less memory."""
    waits: bool = True
    """Whether it may wait for memory. If not, it is refused when too little is free."""
    held: int = 0
    wanted: int = 0
    """The further bytes that it is waiting for."""
    wants_slot: bool = False
    error: SegserveError | None = None
    """Why it must stop, once it has been cancelled or refused."""
    step: Callable[[], list["Job"]] | None = None
    """What a worker does when the wait ends. It must not raise, and returns the jobs that it woke."""
    resumed: Future[None] | None = None
    """Set in place of `step` where the caller is itself waiting."""
    closed: bool = False
    arrival: int = field(default_factory=next_tick)
    started: int = 0
    """When it last got a CPU slot, counted as `arrival` is."""
    blocked: bool = False
    """Whether it is waiting for a device."""
    timeline: Timeline = field(default_factory=Timeline)

    def check(self) -> None:
        """Raise the job's error, if it has been cancelled or refused."""
        if self.error:
            # The stored error would tie the caller's frames, and their arrays, into a cycle.
            raise copy.copy(self.error)


class Steps(Protocol[T]):
    """Work in two steps. Planning needs no CPU slot, so a refusal does not wait in the queue."""

    @property
    def job(self) -> Job: ...

    def plan(self) -> int:
        """Return the further bytes that `run` needs."""

    def run(self) -> T: ...
