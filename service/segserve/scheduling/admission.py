"""Whether the server takes a request: a bounded queue, a bound on uploads, and Retry-After."""

import math
import threading
from collections import Counter
from dataclasses import dataclass, field, replace
from time import monotonic

from segserve.errors import Busy
from segserve.scheduling.job import Job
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

    job: Job
    declared: int
    received: int = 0
    began: float = field(default_factory=monotonic)


class AdmissionController:
    """Refuses a request if the queue is full: before its body is read, where its model is known by then.

    One model may fill the queue. A request for a model that has less of it then displaces the
    newest request of the model that has most. Each version counts as a model of its own.
    """

    def __init__(self, scheduler: Scheduler, settings: Settings) -> None:
        self._scheduler = scheduler
        self._settings = settings
        self._queue_slots = scheduler.slots + settings.max_queue
        self._uploading: set[Reservation] = set()
        self._admitted: set[Reservation] = set()
        self._lock = threading.Lock()
        self._usual_seconds = 0.1
        self._booked_until = 0.0

    @property
    def shortage(self) -> str | None:
        """Why no request could be served, if the memory limit is that low."""
        missing = _LEAST_CAPACITY - self._scheduler.memory.room()
        if missing <= 0:
            return None
        limit = self._settings.max_memory_mb
        return (
            f"the memory limit of {limit:.0f} MB leaves nothing for requests; raise max_memory_mb, "
            f"or the container's limit, well above {limit + missing / MB:.0f} MB"
        )

    def admit(self, job: Job, declared_bytes: int) -> Reservation:
        reservation = Reservation(job, declared_bytes)
        slots = self._scheduler.slots
        self._check_capacity(job, declared_bytes)
        with self._lock:
            coming = {r for r in self._uploading if reservation.began - r.began < _UPLOAD_GRACE}
            ahead = [*self._scheduler.unfinished_jobs(), *(r.job for r in coming)]
            # This refuses now what would otherwise be refused halfway through its upload.
            sizes = {r: r.received for r in self._admitted}
            sizes |= {r: max(r.received, r.declared) for r in coming}
            self._check_uploads(job.model, declared_bytes, sizes)
            self._check_backlog(job.model, ahead, sizes)
            if len(ahead) >= self._queue_slots and not self._greedier_model(job.model, ahead):
                raise self.busy("the queue is full")
            self._uploading.add(reservation)
            self._admitted.add(reservation)
        if len(ahead) < slots:
            self._booked_until = reservation.began
        return reservation

    def count_upload(self, reservation: Reservation, size: int) -> None:
        """Note the bytes that an upload has reached, or refuse them."""
        self._check_capacity(reservation.job, size)
        with self._lock:
            self._check_uploads(reservation.job.model, size, self._received_beside(reservation))
            reservation.received = size

    def end_upload(self, reservation: Reservation) -> None:
        with self._lock:
            self._uploading.remove(reservation)

    def enter_queue(self, reservation: Reservation, model: str) -> None:
        """Call this from any thread, once the upload is complete and its model is known."""
        job = reservation.job
        displaced = None
        with self._lock:
            jobs = self._scheduler.unfinished_jobs()
            ahead = [
                other for other in jobs if other.model and other is not job and not other.error
            ]
            if not job.model:  # Until now it counted among the requests that name no model.
                sizes = self._received_beside(reservation)
                self._check_uploads(model, reservation.received, sizes)
                self._check_backlog(model, ahead, sizes)
            if len(ahead) >= self._queue_slots:
                greedy = self._greedier_model(model, ahead)
                waiting = (other for other in ahead if other.model == greedy and not other.started)
                displaced = max(waiting, key=lambda other: other.arrival, default=None)
                if not displaced:
                    raise self.busy("the queue is full")
                displaced.error = self.busy("the queue is full")
            job.model = model
        if displaced and displaced.error:
            self._scheduler.cancel(displaced, displaced.error)

    def release(self, reservation: Reservation) -> None:
        with self._lock:
            self._uploading.discard(reservation)
            self._admitted.discard(reservation)

    def _greedier_model(self, model: str, ahead: list[Job]) -> str | None:
        """The model that has the most requests, if it would still have no fewer after losing one."""
        counts = Counter(job.model for job in ahead if job.model or job.model == model)
        most = max(counts, key=counts.__getitem__, default=None)
        if most and counts[most] > counts[model] + 1 and self._settings.max_queue:
            return most
        return None

    def _received_beside(self, reservation: Reservation) -> dict[Reservation, int]:
        return {r: r.received for r in self._admitted if r is not reservation}

    def _check_capacity(self, job: Job, size: int) -> None:
        memory = self._scheduler.memory
        if size > memory.capacity and size > memory.room_soon([job.model]):
            raise memory.refusal(size, replace(job, advice="send a smaller file"))

    def _check_uploads(self, model: str, size: int, others: dict[Reservation, int]) -> None:
        every = [size, *others.values()]
        # The largest is left out, so that one large upload is neither refused nor locks others out.
        waiting = sum(every) - max(every)
        if not waiting:
            return
        enough = 3 * self._settings.max_upload_mb * MB + _QUEUED_BYTES * self._scheduler.slots
        share = min(self._scheduler.memory.room([model]) / 4, enough)
        if waiting > share:
            own = [size, *(held for r, held in others.items() if r.job.model == model)]
            models = {model, *(r.job.model for r in others)}
            if sum(own) - max(own) > share / len(models):
                raise self.busy("waiting uploads fill their share of memory")

    def _check_backlog(self, model: str, ahead: list[Job], sizes: dict[Reservation, int]) -> None:
        slots = self._scheduler.slots
        held = sum(size for r, size in sizes.items() if r.job.model == model)
        own_jobs = [job for job in ahead if job.model == model]
        if held > _QUEUED_BYTES * slots and len(own_jobs) >= 2 * slots:
            raise self.busy("the queue is full")

    def record(self, seconds: float) -> None:
        """Note how long a request's work took, for Retry-After."""
        self._usual_seconds += (seconds - self._usual_seconds) / 8

    def busy(self, reason: str) -> Busy:
        # Refused clients are told to come back one after another, a little faster than they can
        # be served. If they all came at once, their uploads alone would take the cores.
        now = monotonic()
        step = 0.7 * self._usual_seconds / self._scheduler.slots
        self._booked_until = min(max(self._booked_until, now) + step, now + _LONGEST_WAIT)
        wait = max(1, min(_LONGEST_WAIT, math.ceil(self._booked_until - now)))
        return Busy(f"{reason}; try again in {wait} s", wait)
