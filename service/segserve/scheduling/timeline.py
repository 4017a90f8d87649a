"""The time that a job spends in each stage, and for a trace, when it was in each."""

import threading
from dataclasses import dataclass, replace
from time import perf_counter_ns, time_ns

STAGES = ("queue", "decode", "preprocess", "infer", "postprocess", "encode")
_MOST_VISITS = 100  # Tiled work can change its stage tens of thousands of times.


@dataclass(frozen=True)
class Visit:
    """When a job entered and left a stage, in nanoseconds since the epoch. Visits can be merged."""

    stage: str
    start: int
    end: int
    count: int = 1


class Timeline:
    """A job is in one stage at a time. After the first hundred visits, each stage's are merged."""

    def __init__(self) -> None:
        self.seconds = dict.fromkeys(STAGES, 0.0)
        self.keeps_visits = False
        self._visits: list[Visit] = []
        self._merged: dict[str, Visit] = {}
        self._stage: str | None = None
        self._since = 0
        self._epoch = time_ns() - perf_counter_ns()
        self._lock = threading.Lock()

    def enter(self, stage: str | None) -> str | None:
        """Begin a stage, and return the stage that this ends."""
        with self._lock:
            left = self._stage
            start = self._since
            now = self._epoch + perf_counter_ns()
            self._stage = stage
            self._since = now
            if left:
                self.seconds[left] += (now - start) / 1e9
                if self.keeps_visits:
                    self._keep(Visit(left, start, now))
            return left

    def _keep(self, visit: Visit) -> None:
        if len(self._visits) < _MOST_VISITS:
            self._visits.append(visit)
        else:
            earlier = self._merged.get(visit.stage, replace(visit, count=0))
            self._merged[visit.stage] = replace(earlier, end=visit.end, count=earlier.count + 1)

    def finish(self) -> list[Visit]:
        """The visits so far. A request may time out in a stage, and that visit ends now."""
        self.enter(None)
        with self._lock:
            return [*self._visits, *self._merged.values()]
