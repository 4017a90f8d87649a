"""A FIFO lock whose wait can be given up."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass


@dataclass(eq=False)
class _Place:
    alone: bool
    turn: threading.Event


class FifoLock:
    """The first in the queue holds the lock. Neighbours that need not be alone hold it together."""

    def __init__(self) -> None:
        self._places: list[_Place] = []
        self._lock = threading.Lock()

    @contextmanager
    def queued(self, alone: bool = True) -> Iterator[threading.Event]:
        """Stand in the queue for a block. The event is set when the caller may start."""
        place = _Place(alone, threading.Event())
        with self._lock:
            self._places.append(place)
            self._let_in()
        try:
            yield place.turn
        finally:
            with self._lock:
                self._places.remove(place)
                self._let_in()

    def _let_in(self) -> None:
        for place in self._places:
            if place is self._places[0] or not place.alone:
                place.turn.set()
            if place.alone:
                return
