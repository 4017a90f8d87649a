"""When a job was in each stage, for its trace."""

import threading
from dataclasses import dataclass, replace
from time import time_ns

_MOST_VISITS = 100  # Tiled work can change its stage tens of thousands of times.


@dataclass(frozen=True)
class Visit:
    """A stay in one stage, in nanoseconds since the epoch; or several, with others between them."""

    stage: str
    start: int
    end: int
    count: int = 1


class Timeline:
    """A job is in one stage at a time. After the first hundred visits, each stage's are merged."""

    def __init__(self) -> None:
        self._visits: list[Visit] = []
        self._merged: dict[str, Visit] = {}
        self._stage: str | None = None
        self._since = 0
        self._lock = threading.Lock()

    def enter(self, stage: str | None) -> None:
        with self._lock:
            left, start, now = self._stage, self._since, time_ns()
            self._stage, self._since = stage, now
            if left and len(self._visits) < _MOST_VISITS:
                self._visits.append(Visit(left, start, now))
            elif left:
                earlier = self._merged.get(left, Visit(left, start, now, 0))
                self._merged[left] = replace(earlier, end=now, count=earlier.count + 1)

    def finish(self) -> list[Visit]:
        """The visits so far. A request may time out in a stage, and that visit ends now."""
        self.enter(None)
        with self._lock:
            return [*self._visits, *self._merged.values()]
