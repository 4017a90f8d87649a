"""Admission for the server: a bounded queue, a memory budget, and work that can be called off.

Each admitted request has a thread, which parses and plans it and then waits at the gate. Only as
many as there are cores get past that.
"""

import math
import random
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from time import monotonic

from segserve.errors import Busy, OverLimit, SegserveError
from segserve.gate import Gate, Job
from segserve.pipeline import Order, Task, memory_refusal
from segserve.progress import Progress
from segserve.resources import MB, resident_memory
from segserve.runtime.session import release_idle_memory
from segserve.settings import Settings

_PROCESS_BYTES = 160 * MB  # the interpreter, the libraries and the sockets
_TURN_SECONDS = 0.25  # how long tiled work keeps a core that others wait for
_UPLOAD_GRACE = 1.0  # seconds; a slower upload holds its bytes, but no place in the queue
Outcome = tuple[Task[bytes], bytes]


class Scheduler:
    def __init__(self, settings: Settings, on_device: bool, model_bytes: Callable[[], int]) -> None:
        self.settings, self._model_bytes = settings, model_bytes
        # The spare turn keeps a device fed while every core decodes or encodes.
        self.gate = Gate(settings.threads + on_device)
        self._places = self.gate.turns + settings.max_queue
        self._pool = ThreadPoolExecutor(self._places, "request")
        self._lock = threading.Lock()
        self._uploading: dict[Ticket, float] = {}
        self._working = self._upload_bytes = 0
        self._upload_budget = 0.0
        self._usual_seconds = 0.1

    @property
    def queued(self) -> int:
        return max(0, self._working - self.gate.running)

    @property
    def reserved(self) -> int:
        return self._upload_bytes + self.gate.reserved

    def admit(self, declared_bytes: int) -> "Ticket":
        """A place for a request whose body has not been read yet."""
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
            ticket = Ticket(self)
            self._uploading[ticket] = now
        return ticket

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

    def submit(self, ticket: "Ticket", work: Callable[[], Outcome]) -> Future[Outcome]:
        with self._lock:
            if self._working >= self._places:
                raise self.busy("the queue is full")
            del self._uploading[ticket]
            self._working += 1
        return self._pool.submit(work)

    def finished(self, seconds: float | None) -> None:
        with self._lock:
            self._working -= 1
            if seconds is not None:
                self._usual_seconds += (seconds - self._usual_seconds) / 8

    def forget(self, ticket: "Ticket") -> None:
        with self._lock:
            self._uploading.pop(ticket, None)

    def busy(self, reason: str) -> Busy:
        # Spread out, so that those who are turned away do not all come back together.
        backlog = self._working * self._usual_seconds / self.gate.turns
        wait = min(30, max(1, math.ceil(backlog * random.uniform(0.5, 1.5))))
        return Busy(f"{reason}; try again in {wait} s", wait)

    def close(self) -> None:
        self._pool.shutdown()


class Ticket:
    """What one request holds, from its first byte to the last of its reply."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler, self._gate, self._job = scheduler, scheduler.gate, Job()
        self._future: Future[Outcome] | None = None
        self._upload_bytes = self._planned = 0
        self._turn_began = 0.0
        self.progress = Progress(self._alone, self._give_way, self._claim)

    def hold_upload(self, size: int) -> None:
        self._scheduler.hold_upload(self._upload_bytes, size)
        self._upload_bytes = size

    def start(self, read: Callable[[], Order[bytes]]) -> Future[Outcome]:
        self._future = self._scheduler.submit(self, lambda: self._work(read))
        return self._future

    def cancel(self, reason: SegserveError) -> None:
        self.progress.cancel(reason)
        self._gate.drop(self._job)

    def close(self) -> None:
        """Memory counts until the thread has really let go of it."""
        self._scheduler.forget(self)
        if self._future:
            self._future.add_done_callback(lambda _: self._release())
        else:
            self._release()

    def _release(self) -> None:
        # The progress refers back to this ticket, and the reply must not wait for a collection.
        self._future = None
        self.hold_upload(0)
        self._gate.resize(self._job, 0)

    def _work(self, read: Callable[[], Order[bytes]]) -> Outcome:
        seconds = None
        try:
            task = self._plan(read)
            self._wait_for_turn()
            start = monotonic()
            reply = task.run(self.progress)
            seconds = monotonic() - start
            self._check_reply(len(reply), "is")
            self._gate.resize(self._job, min(len(reply), self._job.holds))
            return task, reply
        finally:
            self._scheduler.finished(seconds)
            self._gate.leave(self._job)

    def _plan(self, read: Callable[[], Order[bytes]]) -> Task[bytes]:
        with self.progress.stage("decode"):
            order = read()
            self.hold_upload(min(self._upload_bytes, len(order.image)))
            task = Task(order, self._scheduler.settings)
        self._check_reply(task.reply_bytes, "would be about")
        task.check_memory(self._gate.budget)
        self._job.needs = self._planned = task.memory
        return task

    def _check_reply(self, size: int, verb: str) -> None:
        limit = self._scheduler.settings.max_response_mb
        if size > limit * MB:
            raise OverLimit(
                "reply_too_large",
                f"the reply {verb} {size / MB:.4g} MB, over the limit of {limit:g} MB "
                "(max_response_mb); ask for fewer classes, size=model or a PNG",
            )

    def _wait_for_turn(self) -> None:
        with self.progress.stage("queue"):
            self._gate.enter(self._job)
        self.progress.checkpoint()
        self._turn_began = monotonic()
        self._make_room()

    def _make_room(self) -> None:
        # Freed blocks are kept for the next request, which is fast while there is room for them.
        if resident_memory() + self._gate.reserved > self._scheduler.settings.max_memory_mb * MB:
            release_idle_memory()

    def _alone(self) -> bool:
        return self._gate.running == 1 and not self._gate.waiting

    def _give_way(self) -> None:
        if self._gate.waiting and monotonic() - self._turn_began > _TURN_SECONDS:
            self._gate.leave(self._job)
            self._wait_for_turn()

    def _claim(self, size: int) -> None:
        total = self._planned + size
        if total > self._gate.budget:
            raise memory_refusal(total, self._gate.budget)
        if total > self._job.holds:
            if not self._gate.resize(self._job, total):
                raise self._scheduler.busy("other requests hold the memory that this reply needs")
            self._make_room()
