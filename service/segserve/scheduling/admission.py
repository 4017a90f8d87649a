"""Whether the server takes a request: a bounded queue, a bound on uploads, and Retry-After."""

import math
from dataclasses import dataclass, field
from time import monotonic

from segserve.errors import Busy
from segserve.scheduling.memory import memory_refusal
from segserve.scheduling.scheduler import Scheduler
from segserve.settings import Settings
from segserve.system.limits import MB

_LEAST_CAPACITY = 16 * MB  # With less than this, no photo can be served.
_QUEUED_BYTES = 128 * MB  # More uploads than this for each CPU slot would only wait longer.
_LONGEST_WAIT = 30
_UPLOAD_GRACE = 3.0  # An upload that takes more seconds keeps its bytes, but not its queue slot.


@dataclass(eq=False)
class Reservation:
    """An admitted request's queue slot, and its part of the bound on uploads."""

    declared: int
    received: int = 0
    began: float = field(default_factory=monotonic)


class AdmissionController:
    """Refuses a request before its body is read, if the queue is full. Only the event loop calls it."""

    def __init__(self, scheduler: Scheduler, settings: Settings) -> None:
        self._scheduler, self._settings = scheduler, settings
        self._queue_slots = scheduler.slots + settings.max_queue
        self._uploading: set[Reservation] = set()
        self._admitted: set[Reservation] = set()
        self._usual_seconds, self._booked_until = 0.1, 0.0

    @property
    def shortage(self) -> str | None:
        """Why no request could be served, if the memory limit is that low."""
        if (missing := _LEAST_CAPACITY - self._scheduler.capacity) <= 0:
            return None
        limit = self._settings.max_memory_mb
        return (
            f"the memory limit of {limit:.0f} MB leaves nothing for requests; raise max_memory_mb, "
            f"or the container's limit, well above {limit + missing / MB:.0f} MB"
        )

    def admit(self, declared_bytes: int) -> Reservation:
        reservation, slots = Reservation(declared_bytes), self._scheduler.slots
        coming = {r for r in self._uploading if reservation.began - r.began < _UPLOAD_GRACE}
        sizes = [max(r.received, r.declared * (r in coming)) for r in self._admitted]
        ahead, held = self._scheduler.unfinished + len(coming), sum(sizes)
        # This refuses now what would otherwise be refused halfway through its upload.
        self._check_upload(declared_bytes, sizes)
        if ahead >= self._queue_slots or (ahead >= 2 * slots and held > _QUEUED_BYTES * slots):
            raise self.busy("the queue is full")
        self._uploading.add(reservation)
        self._admitted.add(reservation)
        if ahead < slots:
            self._booked_until = reservation.began
        return reservation

    def count_upload(self, reservation: Reservation, size: int) -> None:
        """Note the bytes that an upload has reached, or refuse them."""
        self._check_upload(size, [r.received for r in self._admitted if r is not reservation])
        reservation.received = size

    def _check_upload(self, size: int, others: list[int]) -> None:
        capacity = self._scheduler.capacity
        if size > capacity:
            raise memory_refusal(size, capacity)
        enough = 3 * self._settings.max_upload_mb * MB + _QUEUED_BYTES * self._scheduler.slots
        share = min(capacity / 4, enough)
        # The largest is left out, so that one large upload is neither refused nor locks others out.
        if sum(others) + size - max([size, *others]) > share:
            raise self.busy("waiting uploads fill their share of memory")

    def enter_queue(self, reservation: Reservation) -> None:
        """Call this when the upload is complete, just before its task is submitted."""
        self._uploading.remove(reservation)
        if self._scheduler.unfinished >= self._queue_slots:
            raise self.busy("the queue is full")

    def release(self, reservation: Reservation) -> None:
        self._uploading.discard(reservation)
        self._admitted.discard(reservation)

    def record(self, seconds: float) -> None:
        """Note how long a request's work took, for Retry-After."""
        self._usual_seconds += (seconds - self._usual_seconds) / 8

    def busy(self, reason: str) -> Busy:
        # Refused clients are told to come back one after another, a little faster than they can
        # be served. If they all came at once, their uploads alone would take the cores.
        now, step = monotonic(), 0.7 * self._usual_seconds / self._scheduler.slots
        self._booked_until = min(max(self._booked_until, now) + step, now + _LONGEST_WAIT)
        wait = max(1, min(_LONGEST_WAIT, math.ceil(self._booked_until - now)))
        return Busy(f"{reason}; try again in {wait} s", wait)
