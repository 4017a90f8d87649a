"""The bounds on live streams: how many may be open, and how much memory their states may hold."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from segserve.errors import Busy, OverLimit
from segserve.predictors.frame_state import FrameState
from segserve.scheduling.scheduler import Scheduler
from segserve.settings import Settings
from segserve.system.limits import MB

_SHARE = 1 / 3  # A state is held twice while its frame runs, and other requests need room too.


class StreamLimits:
    """Each stream has one frame in the queue at most, so as many may be open as the queue holds."""

    def __init__(self, scheduler: Scheduler, settings: Settings) -> None:
        self._scheduler = scheduler
        self._most = scheduler.slots + settings.max_queue
        self._state_bytes: dict[object, int] = {}
        self._lock = threading.Lock()

    @contextmanager
    def place(self) -> Iterator[FrameState]:
        """Count a stream for a block, and give it a state that stays within the streams' share."""
        stream = object()
        with self._lock:
            if len(self._state_bytes) >= self._most:
                raise Busy(
                    f"{self._most} streams are open, which is the most; close one, or raise max_queue"
                )
            self._state_bytes[stream] = 0
        try:
            yield FrameState(partial(self._claim, stream))
        finally:
            with self._lock:
                del self._state_bytes[stream]

    def _claim(self, stream: object, size: int) -> None:
        with self._lock:
            # A worker may plan a frame after its stream has closed.
            if stream not in self._state_bytes or size <= self._state_bytes[stream]:
                return
            held = sum(self._state_bytes.values())
            share = _SHARE * (self._scheduler.memory.room_soon(()) + held)
            if size > share:
                raise OverLimit(
                    "memory_limit",
                    f"this stream would keep {size / MB:.0f} MB between frames, and max_memory_mb "
                    f"leaves {share / MB:.0f} MB for streams; raise that limit, or send smaller frames",
                )
            if held - self._state_bytes[stream] + size > share:
                raise Busy("other streams hold the memory that this one needs between frames")
            self._state_bytes[stream] = size
