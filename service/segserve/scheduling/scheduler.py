"""Turns on the cores, given to the longest waiting work whose memory fits.

A thread that finishes a job goes straight on to the next. Waking another one for it would leave
the core idle and its cache cold, which costs a small model about a twelfth of its throughput.
"""

import itertools
import threading
from collections.abc import Callable
from dataclasses import dataclass, field

_ARRIVALS = itertools.count()


@dataclass(eq=False)
class Job:
    """A piece of work in the scheduler."""

    needs: int = 0
    work: Callable[[], None] | None = None
    """Until it starts. It must not raise."""
    holds: int = 0
    running: bool = False
    dropped: bool = False
    arrival: int = field(default_factory=lambda: next(_ARRIVALS))
    resumed: threading.Event = field(default_factory=threading.Event)


class Scheduler:
    """FIFO scheduler: a job starts when a CPU slot is free and its memory fits."""

    def __init__(self, slots: int) -> None:
        self.slots = slots
        self.budget = 0.0
        """Bytes that all jobs together may hold."""
        self.running = self.reserved = 0
        self.waiting: list[Job] = []
        self._holders: set[Job] = set()
        self._lock = threading.Lock()

    def has_one(self) -> bool:
        return self.running == 1 and not self.waiting

    def run(self, job: Job) -> None:
        """Work on this thread if there is a turn; else return, and leave the job in the queue."""
        with self._lock:
            self.waiting.append(job)
            called = self._call()
        self._drive(called)

    def yield_slot(self, job: Job) -> None:
        """From inside a job: go to the back of the queue, keeping the memory."""
        with self._lock:
            self._leave(job)
            job.resumed.clear()
            self.waiting.append(job)
            self._start(self._call())
        job.resumed.wait()

    def drop(self, job: Job) -> None:
        """Let a cancelled job through with no turn, to reach its checkpoint and end."""
        with self._lock:
            job.dropped = True
            self._start(self._call())

    def resize(self, job: Job, size: int) -> bool:
        """Change what a job holds, unless that would pass the budget."""
        with self._lock:
            if size > job.holds and self.reserved + size - job.holds > self.budget:
                return False
            self._hold(job, size)
            self._start(self._call())
            return True

    def _drive(self, called: list[Job]) -> None:
        while called:
            job, *others = called
            self._start(others)
            work, job.work = job.work, None
            assert work
            work()
            del work  # and with it the image
            with self._lock:
                self._leave(job)
                called = self._call()

    def _start(self, jobs: list[Job]) -> None:
        for job in jobs:
            threading.Thread(target=self._drive, args=([job],), name="request").start()

    def _leave(self, job: Job) -> None:
        self.running -= job.running
        job.running = False

    def _hold(self, job: Job, size: int) -> None:
        self.reserved += size - job.holds
        job.holds = job.needs = size
        (self._holders.add if size else self._holders.discard)(job)

    def _call(self) -> list[Job]:
        """Hand out the free turns. Returns the jobs that now need a thread."""
        called, blocked = [], None
        for job in list(self.waiting):
            if not job.dropped:
                if self.running >= self.slots:
                    continue
                if not (job.holds or self._fits(job, blocked)):
                    blocked = blocked or job
                    continue
                self._hold(job, job.needs)
                self.running += 1
                job.running = True
            self.waiting.remove(job)
            job.resumed.set()
            called += [job] if job.work else []
        return called

    def _fits(self, job: Job, blocked: Job | None) -> bool:
        if self.reserved and self.reserved + job.needs > self.budget:
            return False
        if not blocked:
            return True
        # A job may pass one that waits for memory, but never take what that one will need.
        passed = sum(other.holds for other in self._holders if other.arrival > blocked.arrival)
        return passed + job.needs + blocked.needs <= self.budget
