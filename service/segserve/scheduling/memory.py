"""The one memory budget: the process, its models, and everything that jobs hold."""

from weakref import WeakKeyDictionary

from segserve.errors import OverLimit
from segserve.system import allocator
from segserve.system.cache import CACHE_BYTES
from segserve.system.limits import MB

_UNCOUNTED = 24 * MB  # Sockets, thread stacks and code that is paged in later need this much.
_LIBRARIES = 160 * MB  # Python and our libraries take less than this.


class MemoryBudget:
    """Shares out `limit` bytes. The scheduler's lock guards it."""

    def __init__(self, limit: float, baseline: float) -> None:
        self.limit, self._baseline = limit, baseline
        self.reserved = 0
        """The bytes that jobs hold."""
        self._resident: WeakKeyDictionary[object, int] = WeakKeyDictionary()

    @staticmethod
    def of_process(limit: float) -> "MemoryBudget":
        """A budget for our own commands, where the limit covers the whole process."""
        return MemoryBudget(limit, allocator.resident_memory() + _UNCOUNTED + CACHE_BYTES)

    @staticmethod
    def of_library(limit: float) -> "MemoryBudget":
        """A budget inside somebody else's program, whose own data must not use it up."""
        ours = min(allocator.resident_memory(), _LIBRARIES) + _UNCOUNTED + CACHE_BYTES
        return MemoryBudget(limit, min(ours, 0.75 * limit))

    @property
    def capacity(self) -> float:
        """The most that jobs can hold together."""
        return self.limit - self._baseline - sum(self._resident.values())

    @property
    def free(self) -> float:
        return self.capacity - self.reserved

    def add_resident(self, owner: object, size: int) -> None:
        """Count these bytes for as long as `owner` is alive."""
        self._resident[owner] = size

    def make_room(self) -> None:
        """Give back the freed blocks that allocators keep, if jobs may need their space."""
        try:
            tight = allocator.resident_memory() + self.reserved > self.limit
        except OSError:  # Reading the size takes a file descriptor, and there may be none left.
            tight = True
        if tight:
            allocator.release_idle_memory()


def memory_refusal(needed: float, capacity: float) -> OverLimit:
    return OverLimit(
        "memory_limit",
        f"this needs about {needed / MB:.0f} MB of memory, and {max(0, capacity) / MB:.0f} MB is the "
        "most that max_memory_mb leaves for it; raise that limit, or for a request, send a smaller "
        "image or use tile, size=model or fewer classes",
    )
