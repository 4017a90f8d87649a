"""The threads that carry out jobs, once the scheduler has let them go on."""

import threading
from collections import deque
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

from segserve.errors import Busy
from segserve.scheduling.job import Job

_MOST_THREADS = 20_000  # Callers bound their own jobs, and a thread starts only when none is idle.


class Workers:
    """Runs each job's next step on a thread, or resumes the caller that waits for the job."""

    def __init__(self) -> None:
        self._pool = ThreadPoolExecutor(_MOST_THREADS, "request")

    def wake(self, jobs: Iterable[Job], on_worker: bool = False) -> None:
        """Resume these jobs, or start their steps.

        A worker keeps one step for itself. Waking another thread for it would leave the core idle
        and its cache cold, which costs a small model about a twelfth of its throughput.
        """
        todo = deque(jobs)
        own = None
        while todo:
            job = todo.popleft()
            if not job.step:
                assert job.resumed
                job.resumed.set_result(None)
            elif job.error:  # Its step ends at once, so it needs no thread of its own.
                todo += _take_step(job)
            elif on_worker and not own:
                own = job
            elif not self._start_thread(job):
                job.error = Busy("the system has no thread to spare")
                todo.append(job)
            if own and not todo:
                todo += _take_step(own)
                own = None

    def join(self) -> None:
        """Wait for every thread to end. Later jobs start new ones."""
        pool = self._pool
        self._pool = ThreadPoolExecutor(_MOST_THREADS, "request")
        pool.shutdown()

    def _start_thread(self, job: Job) -> bool:
        """Return whether a thread has taken the job, or will take it."""
        # A pool that fails to start a thread still queues the call, so the job must be claimed.
        claim = threading.Lock()

        def work() -> None:
            if claim.acquire(blocking=False):
                self.wake([job], on_worker=True)

        try:
            self._pool.submit(work)
        except (RuntimeError, MemoryError):
            return not claim.acquire(blocking=False)
        return True


def _take_step(job: Job) -> list[Job]:
    step = job.step
    assert step
    job.step = None
    return step()
