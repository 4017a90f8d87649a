"""The one memory budget: the process, its models, and everything that jobs hold."""

import math
import weakref
from contextlib import suppress
from typing import Protocol

from segserve.errors import Busy, OverLimit
from segserve.system import allocator
from segserve.system.cache import CACHE_BYTES
from segserve.system.limits import MB

# No work reserves for sockets, thread stacks, code that is paged in later, or the cache of tables.
_UNCOUNTED = 24 * MB + CACHE_BYTES
_LIBRARIES = 160 * MB  # Python and our libraries take less than this.


class Evictable(Protocol):
    """Holds memory that is given up when it is short."""

    @property
    def evictable_bytes(self) -> int: ...

    def evict_one(self) -> bool:
        """Give up one idle thing, and return whether there was any."""


class MemoryBudget:
    """Shares out `limit` bytes. The scheduler's lock guards it."""

    def __init__(self, limit: float, baseline: float) -> None:
        self.limit = limit
        self._baseline = baseline
        self.reserved = 0
        """The bytes that jobs hold."""
        self.evictable: Evictable | None = None
        self._resident: dict[object, int] = {}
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
        return self.ceiling - sum(self._resident.copy().values())

    @property
    def free(self) -> float:
        return self.capacity - self.reserved

    def evict_for(self, size: float) -> None:
        """Try to have this much free. Call it without the scheduler's lock."""
        if not self.evictable or size <= self.free:
            return
        if size > self.capacity + self.evictable.evictable_bytes:
            return  # It could not fit even then.
        while size > self.free and self.evictable.evict_one():
            pass

    def refusal(self, needed: float, advice: str = "", is_load: bool = False) -> Busy | OverLimit:
        """Return the error for work that needs more than the capacity."""
        if self.evictable and needed <= self.capacity + self.evictable.evictable_bytes:
            return Busy("other versions that are in use hold the memory that this needs")
        if is_load:
            return OverLimit("memory_limit", self._why_no_load(needed))
        fix = f"raise that limit, or {advice}" if advice else "raise that limit"
        return OverLimit(
            "memory_limit",
            f"this needs about {needed / MB:.0f} MB of memory, and {max(0, self.capacity) / MB:.0f} MB "
            f"is the most that max_memory_mb leaves for it; {fix}",
        )

    def _why_no_load(self, needed: float) -> str:
        closable = self.evictable.evictable_bytes if self.evictable else 0
        room = max(0, self.capacity + closable)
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

    def add_resident(self, owner: object, size: int) -> None:
        """Count these bytes for as long as `owner` is alive."""
        # The finalizer may run on any thread, even one that holds the lock, so it does one pop.
        key = object()
        self._resident[key] = size
        weakref.finalize(owner, self._resident.pop, key)

    def add_permanent(self, name: str, size: int) -> None:
        self._resident[name] = size

    def make_room(self) -> None:
        """Give back the freed blocks that allocators keep, if jobs may need their space."""
        if self._size_bound > self.limit:
            # Measuring takes a file descriptor, and there may be none left.
            with suppress(OSError):
                self._size_bound = allocator.resident_memory() + self.reserved
        if self._size_bound > self.limit:
            allocator.free_promptly()
            allocator.release_idle_memory()
