"""The one memory budget: the process, its models, and everything that jobs hold."""

import math
import weakref
from collections.abc import Collection
from contextlib import suppress
from typing import Protocol

from segserve.errors import Busy, OverLimit
from segserve.scheduling.job import Job
from segserve.system import allocator
from segserve.system.cache import CACHE_BYTES
from segserve.system.limits import MB

# No work reserves for sockets, thread stacks, code that is paged in later, or the cache of tables.
_UNCOUNTED = 24 * MB + CACHE_BYTES
_LIBRARIES = 160 * MB  # Python and our libraries take less than this.


class Evictable(Protocol):
    """The models of a server, of which some may be closed. Each is named as in `Job.model`."""

    @property
    def staying(self) -> dict[str, int]:
        """The bytes of each model that is never closed for its memory."""

    @property
    def streaming(self) -> set[str]:
        """The models that a video or a stream keeps open, which may go on for hours."""

    def evict_one(self) -> bool:
        """Close one model that no request uses, and return whether there was any."""


class MemoryBudget:
    """Shares out `limit` bytes. The scheduler's lock guards it."""

    def __init__(self, limit: float, baseline: float) -> None:
        self.limit = limit
        self._baseline = baseline
        self.reserved = 0
        """The bytes that jobs hold."""
        self.evictable: Evictable | None = None
        self._resident: dict[object, tuple[str, int]] = {}
        """The size of each thing that outlives its job, after its name if it is a model."""
        self._size_bound = math.inf
        """The process's size and reservations when last measured, plus all that was reserved since."""

    @staticmethod
    def of_process(limit: float) -> "MemoryBudget":
        """A budget for our own commands, where the limit covers the whole process."""
        return MemoryBudget(limit, allocator.resident_memory() + _UNCOUNTED)

    @staticmethod
    def of_library(limit: float) -> "MemoryBudget":
        """A budget inside somebody else's program, whose own data must not use it up."""
        ours = min(allocator.resident_memory(), _LIBRARIES) + _UNCOUNTED
        return MemoryBudget(limit, min(ours, 0.75 * limit))

    @property
    def ceiling(self) -> float:
        """The capacity with no model loaded."""
        return self.limit - self._baseline

    @property
    def capacity(self) -> float:
        """The most that jobs can hold together."""
        return self.ceiling - sum(size for _, size in self._resident.copy().values())

    @property
    def free(self) -> float:
        return self.capacity - self.reserved

    def room(self, beside: Collection[str] = ()) -> float:
        """The capacity if every model were closed, other than these and those that stay."""
        if not self.evictable:
            return self.capacity
        staying = sum(size for model, size in self.evictable.staying.items() if model not in beside)
        resident = self._resident.copy().values()
        others = sum(size for model, size in resident if not model or model in beside)
        return self.ceiling - staying - others

    def room_soon(self, beside: Collection[str]) -> float:
        """The part of `room` that is worth waiting for, since only passing requests hold it."""
        streaming = self.evictable.streaming if self.evictable else ()
        return self.room({*beside, *streaming})

    def evict_for(self, size: float, model: str = "") -> None:
        """Try to have this much free for work on a model. Call it without the scheduler's lock."""
        if not self.evictable or size <= self.free:
            return
        if size > self.room_soon([model]):
            return  # It could not fit even then.
        while size > self.free and self.evictable.evict_one():
            pass

    def refusal(self, needed: float, job: Job) -> Busy | OverLimit:
        """Return the error for work that needs more than the capacity."""
        room = max(0, self.room([job.model]))
        if needed <= room:
            return Busy("other models that are in use hold the memory that this needs")
        if job.is_load:
            return OverLimit("memory_limit", self._why_no_load(needed, room))
        fix = f"raise that limit, or {job.advice}" if job.advice else "raise that limit"
        return OverLimit(
            "memory_limit",
            f"this needs about {needed / MB:.0f} MB of memory, and {room / MB:.0f} MB "
            f"is the most that max_memory_mb leaves for it; {fix}",
        )

    def _why_no_load(self, needed: float, room: float) -> str:
        reason = (
            f"it needs at least {needed / MB:.0f} MB of memory, and max_memory_mb leaves "
            f"{room / MB:.0f} MB"
        )
        staying = self.ceiling - room
        if staying < MB:
            return f"{reason}; raise that limit"
        return (
            f"{reason} beside the {staying / MB:.0f} MB of the models that are loaded; raise that "
            "limit, or load fewer models"
        )

    def change(self, size: int) -> None:
        """Reserve these bytes, or release them if the number is negative."""
        self.reserved += size
        self._size_bound += max(0, size)

    def add_resident(self, owner: object, size: int, model: str = "") -> None:
        """Count these bytes for as long as `owner` is alive."""
        # The finalizer may run on any thread, even one that holds the lock, so it does one pop.
        key = object()
        self._resident[key] = model, size
        weakref.finalize(owner, self._resident.pop, key)

    def add_permanent(self, name: str, size: int) -> None:
        self._resident[name] = "", size

    def make_room(self) -> None:
        """Give back the freed blocks that allocators keep, if jobs may need their space."""
        if self._size_bound > self.limit:
            # Measuring takes a file descriptor, and there may be none left.
            with suppress(OSError):
                self._size_bound = allocator.resident_memory() + self.reserved
        if self._size_bound > self.limit:
            allocator.free_promptly()
            allocator.release_idle_memory()
