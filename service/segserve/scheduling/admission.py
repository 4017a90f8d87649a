"""Admission for the server: a bounded queue, and a share of memory each for uploads and work."""

import math
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from time import monotonic

from segserve.errors import Busy
from segserve.pipeline.task import memory_refusal
from segserve.scheduling.scheduler import Scheduler
from segserve.settings import Settings
from segserve.system.allocator import resident_memory
from segserve.system.limits import MB

_SPARE_BYTES = 32 * MB  # for sockets and threads, and again as the least that is worth serving in
_QUEUED_BYTES = 128 * MB  # for each turn; more would only wait longer
_LONGEST_WAIT = 30
_UPLOAD_GRACE = 3.0  # seconds; a slower upload holds its bytes, but no place in the queue


class AdmissionController:
    """Decides whether the server takes a request, before its body is read."""

    def __init__(self, settings: Settings, on_device: bool, model_bytes: Callable[[], int]) -> None:
        self.settings, self._model_bytes = settings, model_bytes
        self._process_bytes = resident_memory() + _SPARE_BYTES
        # The spare turn keeps a device fed while every core decodes or encodes.
        self.scheduler = Scheduler(settings.threads + on_device)
        self._places = self.scheduler.slots + settings.max_queue
        self._pool = ThreadPoolExecutor(self._places, "request")
        self._lock = threading.RLock()
        self._uploading: dict[object, tuple[float, int]] = {}
        """When each began, and the bytes that it has yet to send."""
        self._working = self._upload_bytes = 0
        self._upload_budget = 0.0
        self._usual_seconds, self._booked_until = 0.1, 0.0

    @property
    def queued(self) -> int:
        return max(0, self._working - self.scheduler.running)

    @property
    def reserved(self) -> int:
        return self._upload_bytes + self.scheduler.reserved

    @property
    def _budget(self) -> float:
        return self.settings.max_memory_mb * MB - self._process_bytes - self._model_bytes()

    @property
    def shortage(self) -> str | None:
        if (missing := _SPARE_BYTES - self._budget) <= 0:
            return None
        limit = self.settings.max_memory_mb
        return (
            f"the memory limit of {limit:.0f} MB leaves nothing for requests; raise max_memory_mb, "
            f"or the container's limit, well above {limit + missing / MB:.0f} MB"
        )

    def _share_memory(self) -> None:
        """Anew for each request, since models come and go."""
        budget, enough = (
            self._budget,
            3 * self.settings.max_upload_mb * MB + _QUEUED_BYTES * self.scheduler.slots,
        )
        self._upload_budget = min(budget / 4, enough)
        self.scheduler.budget = budget - self._upload_budget

    def admit(self, reservation: object, declared_bytes: int) -> None:
        """Make a place for a request whose body has not been read yet."""
        self._share_memory()
        now, slots = monotonic(), self.scheduler.slots
        with self._lock:
            coming = [
                size for start, size in self._uploading.values() if now - start < _UPLOAD_GRACE
            ]
            # Refuse now what would otherwise be refused halfway through its upload.
            self._check_upload(declared_bytes, declared_bytes + sum(coming))
            ahead, held = self._working + len(coming), self._upload_bytes + sum(coming)
            if ahead >= self._places or (ahead >= 2 * slots and held > _QUEUED_BYTES * slots):
                raise self.busy("the queue is full")
            self._uploading[reservation] = now, declared_bytes
            if ahead < slots:
                self._booked_until = now

    def hold_upload(self, reservation: object, before: int, after: int) -> None:
        with self._lock:
            if after > before:
                self._check_upload(after, after - before)
            self._upload_bytes += after - before
            if reservation in self._uploading:
                start, to_come = self._uploading[reservation]
                self._uploading[reservation] = start, max(0, to_come - (after - before))

    def _check_upload(self, total: int, more: int) -> None:
        if total > self._upload_budget:
            raise memory_refusal(total, self._upload_budget)
        if self._upload_bytes + more > self._upload_budget:
            raise self.busy("waiting uploads fill their share of memory")

    def submit(self, reservation: object, work: Callable[[], None]) -> None:
        with self._lock:
            if self._working >= self._places:
                raise self.busy("the queue is full")
            del self._uploading[reservation]
            self._working += 1
        self._pool.submit(work)

    def finished(self, seconds: float | None) -> None:
        with self._lock:
            self._working -= 1
            if seconds is not None:
                self._usual_seconds += (seconds - self._usual_seconds) / 8

    def forget(self, reservation: object) -> None:
        with self._lock:
            self._uploading.pop(reservation, None)

    def busy(self, reason: str) -> Busy:
        # Those who are turned away are booked to come back one after another, a little faster
        # than they can be served. All at once, their uploads alone would take the cores.
        now, step = monotonic(), 0.7 * self._usual_seconds / self.scheduler.slots
        with self._lock:
            self._booked_until = min(max(self._booked_until, now) + step, now + _LONGEST_WAIT)
        wait = max(1, min(_LONGEST_WAIT, math.ceil(self._booked_until - now)))
        return Busy(f"{reason}; try again in {wait} s", wait)

    def close(self) -> None:
        self._pool.shutdown()
