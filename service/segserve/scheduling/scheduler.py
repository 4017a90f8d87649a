"""CPU slots and memory for every piece of work: over HTTP, on the command line and from Python."""

import copy
import itertools
import threading
from collections import Counter, deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import Context, copy_context
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol, TypeVar

from segserve.errors import Busy, SegserveError
from segserve.scheduling.memory import MemoryBudget
from segserve.scheduling.timeline import Timeline
from segserve.settings import Settings
from segserve.system.limits import MB

T = TypeVar("T", covariant=True)
_ARRIVALS = itertools.count()
_MOST_THREADS = 20_000  # Callers bound their own jobs, and a thread starts only when none is idle.


@dataclass(eq=False)
class Job:
    """The scheduler's record of one request or one model load. Work changes it through its context."""

    model: str = ""
    """The model and version that a request is for, once known. They share the cores equally."""
    is_load: bool = False
    advice: str = ""
    """How the sender of a request could make it need less memory."""
    waits: bool = True
    """Whether it may wait for memory. If not, it is refused when too little is free."""
    held: int = 0
    wanted: int = 0
    """The further bytes that it is waiting for."""
    wants_slot: bool = False
    error: SegserveError | None = None
    """Why it must stop, once it has been cancelled or refused."""
    step: Callable[[], list["Job"]] | None = None
    """What a worker does when the wait ends. It must not raise, and returns the jobs that it woke."""
    resumed: Future[None] | None = None
    """Set in place of `step` where the caller is itself waiting."""
    closed: bool = False
    arrival: int = field(default_factory=lambda: next(_ARRIVALS))
    started: int = 0
    """When it last got a CPU slot, counted as `arrival` is."""
    blocked: bool = False
    """Whether it is waiting for a device."""
    timeline: Timeline = field(default_factory=Timeline)

    def check(self) -> None:
        if self.error:
            # The stored error would tie the caller's frames, and their arrays, into a cycle.
            raise copy.copy(self.error)


class Task(Protocol[T]):
    """Work in two steps. Planning needs no CPU slot, so a refusal does not wait in the queue."""

    @property
    def job(self) -> Job: ...

    def plan(self) -> int:
        """Return the further bytes that `run` needs."""

    def run(self) -> T: ...


class Scheduler:
    """A job starts when a CPU slot is free and its memory fits.

    Each model's jobs are FIFO, and a free slot goes to the model that has the fewest running.

    A job that fits overtakes one that waits for memory, until the jobs that overtook are all that
    is in the earlier one's way. So no core idles behind a slow client, and large jobs do not starve.
    """

    def __init__(self, cores: int, memory: MemoryBudget, on_device: bool = False) -> None:
        self._cores, self.memory = cores, memory
        self.slots = cores + on_device
        """The jobs that can work at once: one on each core, and one on the device."""
        self._off_core: set[Job] = set()
        """The jobs that have given their CPU slot up for a device, and will want one again."""
        self._waiting: list[Job] = []
        self._parked: list[Job] = []
        self._running: set[Job] = set()
        self._submitted: set[Job] = set()
        self._last_started: dict[str, int] = {}
        self._lock = threading.Lock()
        self._pool = ThreadPoolExecutor(_MOST_THREADS, "request")

    @staticmethod
    def of_process(settings: Settings, on_device: bool = False) -> "Scheduler":
        memory = MemoryBudget.of_process(settings.max_memory_mb * MB)
        return Scheduler(settings.threads, memory, on_device)

    @property
    def running(self) -> int:
        return len(self._running)

    @property
    def working(self) -> int:
        """The jobs that are on a core or on a device."""
        with self._lock:
            return self.running + sum(not job.blocked for job in self._off_core - {*self._waiting})

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    @property
    def unfinished(self) -> int:
        """The submitted tasks that are being planned, are waiting or are running."""
        return len(self._submitted)

    def unfinished_jobs(self) -> list[Job]:
        with self._lock:
            return list(self._submitted)

    @property
    def capacity(self) -> float:
        return self.memory.capacity

    def has_slot(self, job: Job) -> bool:
        return job in self._running

    def submit(self, task: Task[T]) -> Future[T]:
        """Run a task on a worker thread. Its job holds its memory until `close`."""
        future: Future[T] = _uncancellable()
        with self._lock:
            self._submitted.add(task.job)
        # The caller's context variables go with the task, so that its log lines name its trace.
        task.job.step = partial(self._plan_step, task, future, copy_context())
        self._wake([task.job])
        return future

    def run(self, task: Task[T]) -> T:
        """Run a task on the caller's thread, which needs memory but no CPU slot.

        A program that calls segserve chooses its own number of threads, and a load whose graph
        never returns must not keep a slot from requests.
        """
        self.acquire(task.job, task.plan(), slot=False).result()
        task.job.check()
        self.memory.make_room()
        return task.run()

    def try_reserve(self, job: Job, size: int) -> bool:
        """Add to a job's memory, if that much is free."""
        with self._lock:
            if fits := size <= self.memory.free and not job.closed:
                self._hold(job, job.held + size)
            return fits

    def acquire(self, job: Job, size: int, slot: bool | None = None) -> Future[None]:
        """Join the back of the queue for more memory, giving up any slot for the wait.

        The job comes back with a slot if it had one, unless `slot` says otherwise. The wait also
        ends if the job is cancelled or refused, so call `Job.check` afterwards.
        """
        job.resumed = resumed = _uncancellable()
        self._wake(self._enqueue(job, size, self.has_slot(job) if slot is None else slot))
        return resumed

    def park(self, job: Job) -> Future[None]:
        """Let a job keep its memory while it waits for a load, but only until other work needs it.

        The future is done if the job is refused for that reason.
        """
        job.resumed = refused = _uncancellable()
        with self._lock:
            self._parked.append(job)
            woken = self._dispatch()
        self._wake(woken)
        return refused

    def unpark(self, job: Job) -> None:
        with self._lock:
            if job in self._parked:
                self._parked.remove(job)

    def leave_core(self, job: Job) -> None:
        """Give a job's CPU slot to other work, while it waits for a device and runs there."""
        with self._lock:
            self._running.remove(job)
            self._off_core.add(job)
            woken = self._dispatch()
        self._wake(woken)

    def return_to_core(self, job: Job) -> Future[None]:
        """Wait for a CPU slot ahead of new work, which would only lengthen the device's queue."""
        job.resumed = resumed = _uncancellable()
        with self._lock:
            job.wanted, job.wants_slot = 0, True
            self._waiting.insert(sum(other in self._off_core for other in self._waiting), job)
            woken = self._dispatch()
        self._wake(woken)
        return resumed

    def shrink(self, job: Job, size: int) -> None:
        """Release all but `size` bytes of a job's memory."""
        with self._lock:
            self._hold(job, min(size, job.held))
            woken = self._dispatch()
        self._wake(woken)

    def make_resident(self, job: Job, owner: object, size: int) -> None:
        """Exchange a load's memory for that of its result, which counts while `owner` is alive."""
        with self._lock:
            self._hold(job, 0)
            self.memory.add_resident(owner, size)
            woken = self._dispatch()
        self._wake(woken)

    def cancel(self, job: Job, reason: SegserveError) -> None:
        with self._lock:
            job.error = job.error or reason
            woken = self._dispatch()
        self._wake(woken)

    def close(self, job: Job) -> None:
        """Release all that a job holds: now, or when the worker that has it is done."""
        with self._lock:
            job.closed = True
            if job not in self._submitted:
                self._release(job)
            woken = self._dispatch()
        self._wake(woken)

    def forget_jobs(self) -> None:
        """For a child of fork, where the threads that held the jobs and the lock do not exist."""
        self._lock, self._waiting, self._running = threading.Lock(), [], set()
        self.memory.change(-self.memory.reserved)

    def _plan_step(self, task: Task[Any], future: Future[Any], variables: Context) -> list[Job]:
        try:
            task.job.check()
            size = variables.run(task.plan)
        except BaseException as error:
            return self._finish(task.job, future, error)
        task.job.step = partial(self._run_step, task, future, variables)
        task.job.timeline.enter("queue")
        return self._enqueue(task.job, size, slot=True)

    def _run_step(self, task: Task[Any], future: Future[Any], variables: Context) -> list[Job]:
        try:
            task.job.check()
            self.memory.make_room()
            task.job.timeline.enter(None)
            result = variables.run(task.run)
        except BaseException as error:
            return self._finish(task.job, future, error)
        return self._finish(task.job, future, result)

    def _finish(self, job: Job, future: Future[Any], outcome: object) -> list[Job]:
        if isinstance(outcome, SegserveError):
            outcome.__traceback__ = outcome.__context__ = None  # Their frames hold the arrays.
        with self._lock:
            self._submitted.remove(job)
            self._running.discard(job)
            if job.closed:
                self._release(job)
            woken = self._dispatch()
        if isinstance(outcome, BaseException):
            future.set_exception(outcome)
        else:
            future.set_result(outcome)
        return woken

    def _enqueue(self, job: Job, size: int, slot: bool) -> list[Job]:
        self.memory.evict_for(size)
        with self._lock:
            self._running.discard(job)
            job.wanted, job.wants_slot = size, slot
            self._waiting.append(job)
            return self._dispatch()

    def _hold(self, job: Job, size: int) -> None:
        self.memory.change(size - job.held)
        job.held = size

    def _release(self, job: Job) -> None:
        self._hold(job, 0)
        self._running.discard(job)
        if job in self._waiting:
            self._waiting.remove(job)

    def _dispatch(self) -> list[Job]:
        """Take from the queue every job that can start, or that must stop."""
        if not self._waiting:
            return []
        woken, capacity, overtaking = [], self.memory.capacity, True
        for job in self._in_fair_order():
            if not job.error and job.wanted and job.held + job.wanted > capacity:
                job.error = self.memory.refusal(job.held + job.wanted, job.advice, job.is_load)
            if not job.error and not job.waits and job.wanted > max(0, self.memory.free):
                job.error = Busy(
                    "other work holds the memory that this needs; try again, or raise max_memory_mb"
                )
            if not job.error:
                free = capacity - self.memory.reserved
                if job.wants_slot and self.running >= self._cores:
                    continue
                if job.wanted and job.waits and not (overtaking and job.wanted <= free):
                    overtaking = overtaking and not self._only_overtakers_block(job, free)
                    continue
                self._hold(job, job.held + job.wanted)
                if job.wants_slot:
                    self._running.add(job)
                    job.started = self._last_started[job.model] = next(_ARRIVALS)
            self._waiting.remove(job)
            self._off_core.discard(job)
            woken.append(job)
        return woken + self._break_deadlock(capacity)

    def _in_fair_order(self) -> list[Job]:
        if len({job.model for job in self._waiting}) == 1:
            return list(self._waiting)
        ahead, keys = Counter(job.model for job in self._running), {}
        for job in self._waiting:
            last = self._last_started.get(job.model, 0)
            keys[job] = job not in self._off_core, ahead[job.model], last
            ahead[job.model] += 1
        return sorted(keys, key=keys.__getitem__)

    def _only_overtakers_block(self, job: Job, free: float) -> bool:
        later = sum(
            other.held
            for other in self._running | self._off_core
            if (other.arrival if other.model == job.model else other.started) > job.arrival
        )
        return job.wanted <= free + later

    def _break_deadlock(self, capacity: float) -> list[Job]:
        """Refuse the youngest jobs, while they hold memory that others would wait for in vain."""
        refused = []
        while self._waiting:
            unparked = capacity - sum(job.held for job in self._parked)
            left = unparked - sum(job.held for job in self._waiting)
            all_stuck = all(job.wanted > max(0, left) for job in self._waiting)
            one_stuck = any(
                job.wanted and job.held + job.wanted > unparked for job in self._waiting
            )
            if self._parked and (all_stuck or one_stuck):
                queue = self._parked
            elif all_stuck:
                queue = self._waiting
            else:
                break
            youngest = max(queue, key=lambda job: (job.held > 0, job.arrival))
            youngest.error = Busy("other requests hold the memory that this one needs")
            queue.remove(youngest)
            refused.append(youngest)
        return refused

    def _wake(self, jobs: Iterable[Job], on_worker: bool = False) -> None:
        """Resume these jobs, or start their steps.

        A worker keeps one step for itself. Waking another thread for it would leave the core idle
        and its cache cold, which costs a small model about a twelfth of its throughput.
        """
        todo, own = deque(jobs), None
        while todo or own:
            if own and not todo:
                todo, own = deque(_take_step(own)), None
            elif not (job := todo.popleft()).step:
                assert job.resumed
                job.resumed.set_result(None)
            elif job.error:  # Its step ends at once, so it needs no thread of its own.
                todo += _take_step(job)
            elif on_worker and not own:
                own = job
            elif not self._start_worker(job):
                job.error = Busy("the system has no thread to spare")
                todo.append(job)

    def _start_worker(self, job: Job) -> bool:
        # A pool that fails to start a thread still queues the call, so the job must be claimed.
        claim = threading.Lock()

        def work() -> None:
            if claim.acquire(False):
                self._wake([job], on_worker=True)

        try:
            self._pool.submit(work)
        except (RuntimeError, MemoryError):
            return not claim.acquire(False)
        return True


def _take_step(job: Job) -> list[Job]:
    step, job.step = job.step, None
    assert step
    return step()


def _uncancellable() -> Future[Any]:
    future: Future[Any] = Future()
    future.set_running_or_notify_cancel()
    return future
