"""Admission for the server: a bounded queue, and a share of memory each for uploads and work."""

import math
import random
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from time import monotonic

from segserve.errors import Busy
from segserve.gate import Gate
from segserve.pipeline import memory_refusal
from segserve.resources import MB
from segserve.settings import Settings

_PROCESS_BYTES = 160 * MB  # the interpreter, the libraries and the sockets
_UPLOAD_GRACE = 1.0  # seconds; a slower upload holds its bytes, but no place in the queue


class Scheduler:
    def __init__(self, settings: Settings, on_device: bool, model_bytes: Callable[[], int]) -> None:
        self.settings, self._model_bytes = settings, model_bytes
        # The spare turn keeps a device fed while every core decodes or encodes.
        self.gate = Gate(settings.threads + on_device)
        self._places = self.gate.turns + settings.max_queue
        self._pool = ThreadPoolExecutor(self._places, "request")
        self._lock = threading.Lock()
        self._uploading: dict[object, float] = {}
        self._working = self._upload_bytes = 0
        self._upload_budget = 0.0
        self._usual_seconds = 0.1

    @property
    def queued(self) -> int:
        return max(0, self._working - self.gate.running)

    @property
    def reserved(self) -> int:
        return self._upload_bytes + self.gate.reserved

    def admit(self, ticket: object, declared_bytes: int) -> None:
        """Make a place for a request whose body has not been read yet."""
        settings, now = self.settings, monotonic()
        budget = settings.max_memory_mb * MB - _PROCESS_BYTES - self._model_bytes()
        enough = (3 * settings.max_upload_mb + 32 * settings.threads) * MB
        self._upload_budget = min(budget / 4, enough)
        self.gate.budget = budget - self._upload_budget
        with self._lock:
            self._check_upload(declared_bytes, declared_bytes)
            fresh = sum(now - start < _UPLOAD_GRACE for start in self._uploading.values())
            if self._working + fresh >= self._places:
                raise self.busy("the queue is full")
            self._uploading[ticket] = now

    def hold_upload(self, before: int, after: int) -> None:
        with self._lock:
            if after > before:
                self._check_upload(after, after - before)
            self._upload_bytes += after - before

    def _check_upload(self, total: int, more: int) -> None:
        if total > self._upload_budget:
            raise memory_refusal(total, self._upload_budget)
        if self._upload_bytes + more > self._upload_budget:
            raise self.busy("waiting uploads fill their share of memory")

    def submit(self, ticket: object, work: Callable[[], None]) -> None:
        with self._lock:
            if self._working >= self._places:
                raise self.busy("the queue is full")
            del self._uploading[ticket]
            self._working += 1
        self._pool.submit(work)

    def finished(self, seconds: float | None) -> None:
        with self._lock:
            self._working -= 1
            if seconds is not None:
                self._usual_seconds += (seconds - self._usual_seconds) / 8

    def forget(self, ticket: object) -> None:
        with self._lock:
            self._uploading.pop(ticket, None)

    def busy(self, reason: str) -> Busy:
        # Spread out, so that those who are turned away do not all come back together.
        backlog = self._working * self._usual_seconds / self.gate.turns
        wait = min(30, max(1, math.ceil(backlog * random.uniform(0.5, 1.5))))
        return Busy(f"{reason}; try again in {wait} s", wait)

    def close(self) -> None:
        self._pool.shutdown()
