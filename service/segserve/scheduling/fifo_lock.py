"""A FIFO lock whose wait can be given up."""

import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager


class FifoLock:
    """The first in the queue holds the lock."""

    def __init__(self) -> None:
        self._turns: deque[threading.Event] = deque()
        self._lock = threading.Lock()

    @contextmanager
    def queued(self) -> Iterator[threading.Event]:
        """Stand in the queue for a block. The event is set when the lock is the caller's."""
        turn = threading.Event()
        with self._lock:
            self._turns.append(turn)
            self._turns[0].set()
        try:
            yield turn
        finally:
            with self._lock:
                self._turns.remove(turn)
                if self._turns:
                    self._turns[0].set()
