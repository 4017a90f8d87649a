"""The encoder's outputs for recent photos, and the runs of it that are under way."""

import threading
from collections.abc import Callable, Hashable
from contextlib import ExitStack
from dataclasses import dataclass, field

from cachetools import LRUCache

from segserve.context import RequestContext
from segserve.imaging.arrays import Array
from segserve.scheduling.fifo_lock import FifoLock


@dataclass
class _Run:
    """The request that runs the encoder holds the lock. The result stays None if it fails."""

    lock: FifoLock = field(default_factory=FifoLock)
    result: list[Array] | None = None


class Embeddings:
    """A cache of embeddings. Each load has its own, so a reload empties it."""

    def __init__(self, count: int, each_bytes: int) -> None:
        self.each_bytes, self.bytes = each_bytes, count * each_bytes
        self._kept = LRUCache[Hashable, list[Array]](count)
        self._under_way: dict[Hashable, _Run] = {}
        self._lock = threading.Lock()

    def get(self, key: Hashable) -> list[Array] | None:
        with self._lock:
            return self._kept.get(key)

    def share(
        self,
        key: Hashable,
        encode: Callable[[], list[Array]],
        encoding_bytes: int,
        context: RequestContext,
    ) -> tuple[list[Array], bool]:
        """A photo's embeddings, and whether another request computed them.

        `encoding_bytes` is the part of the request's memory that only `encode` needs. A request
        begins a run only while it has those bytes and its core, so a run never waits for a waiter.
        """
        while True:
            with ExitStack() as stack:
                with self._lock:
                    if key in self._kept:
                        return self._kept[key], True
                    other = self._under_way.get(key)
                    if not other:
                        own = self._under_way[key] = _Run()
                        stack.enter_context(own.lock.queued())
                if not other:
                    return self._run(key, own, encode), False
            context.keep_only(max(0, context.job.held - encoding_bytes))
            with context.without_slot(), context.holding(other.lock):
                pass
            if other.result:
                return other.result, True
            context.reserve(encoding_bytes)

    def _run(self, key: Hashable, run: _Run, encode: Callable[[], list[Array]]) -> list[Array]:
        try:
            run.result = encode()
            return run.result
        finally:
            with self._lock:
                del self._under_way[key]
                if run.result:
                    self._kept[key] = run.result
