"""Turns on the cores, given in order of arrival to work whose memory fits."""

import itertools
import threading
from dataclasses import dataclass, field

_ARRIVALS = itertools.count()


@dataclass(eq=False)
class Job:
    needs: int = 0
    holds: int = 0
    running: bool = False
    dropped: bool = False
    arrival: int = field(default_factory=lambda: next(_ARRIVALS))
    called: threading.Event = field(default_factory=threading.Event)


class Gate:
    def __init__(self, turns: int) -> None:
        self.turns = turns
        self.budget = 0.0
        """Bytes that all jobs together may hold."""
        self.running = self.reserved = 0
        self.waiting: list[Job] = []
        self._holders: set[Job] = set()
        self._lock = threading.Lock()

    def enter(self, job: Job) -> None:
        """Block until it is this job's turn, or it is dropped."""
        with self._lock:
            if job.dropped:
                return
            job.called.clear()
            self.waiting.append(job)
            self._call_next()
        job.called.wait()

    def leave(self, job: Job) -> None:
        """Give up the core, and keep the memory."""
        with self._lock:
            self.running -= job.running
            job.running = False
            self._call_next()

    def drop(self, job: Job) -> None:
        with self._lock:
            job.dropped = True
            if job in self.waiting:
                self.waiting.remove(job)
                self._call_next()
            job.called.set()

    def resize(self, job: Job, size: int) -> bool:
        """Change what a job holds, unless that would pass the budget."""
        with self._lock:
            if size > job.holds and self.reserved + size - job.holds > self.budget:
                return False
            self._hold(job, size)
            self._call_next()
            return True

    def _hold(self, job: Job, size: int) -> None:
        self.reserved += size - job.holds
        job.holds = job.needs = size
        (self._holders.add if size else self._holders.discard)(job)

    def _call_next(self) -> None:
        blocked: Job | None = None
        for job in list(self.waiting):
            if self.running >= self.turns:
                return
            if job.holds or self._fits(job, blocked):
                self.waiting.remove(job)
                self._hold(job, job.needs)
                self.running += 1
                job.running = True
                job.called.set()
            else:
                blocked = blocked or job

    def _fits(self, job: Job, blocked: Job | None) -> bool:
        if self.reserved and self.reserved + job.needs > self.budget:
            return False
        if not blocked:
            return True
        # A job may pass one that waits for memory, but never take what that one will need.
        passed = sum(other.holds for other in self._holders if other.arrival > blocked.arrival)
        return passed + job.needs + blocked.needs <= self.budget
