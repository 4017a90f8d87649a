"""CPU slots and memory for every piece of work: over HTTP, on the command line and from Python."""

import threading
from collections import Counter
from concurrent.futures import Future
from contextvars import Context, copy_context
from functools import partial
from typing import Any, TypeVar

from segserve.errors import Busy, SegserveError
from segserve.scheduling.job import Job, Steps, next_tick
from segserve.scheduling.memory import MemoryBudget
from segserve.scheduling.workers import Workers
from segserve.settings import Settings
from segserve.system.limits import MB

T = TypeVar("T")


class Scheduler:
    """A job starts when a CPU slot is free and its memory fits.

    Each model's jobs are FIFO, and a free slot goes to the model that has the fewest running.

    A job that fits overtakes one that waits for memory, until the jobs that overtook are all that
    is in the earlier one's way. So no core idles behind a slow client, and large jobs do not starve.
    """

    def __init__(self, cores: int, memory: MemoryBudget, on_device: bool = False) -> None:
        self._cores = cores
        self.memory = memory
        self.slots = cores + 1 if on_device else cores
        """The jobs that can work at once: one on each core, and one on the device."""
        self._off_core: set[Job] = set()
        """The jobs that have given their CPU slot up for a device, and will want one again."""
        self._waiting: list[Job] = []
        self._parked: list[Job] = []
        self._running: set[Job] = set()
        self._submitted: set[Job] = set()
        self._last_started: dict[str, int] = {}
        self._lock = threading.Lock()
        self.workers = Workers()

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
            on_device = [job for job in self._off_core - set(self._waiting) if not job.blocked]
            return self.running + len(on_device)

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

    def submit(self, task: Steps[T]) -> Future[T]:
        """Run a task on a worker thread. Its job holds its memory until `close`."""
        future: Future[T] = _uncancellable()
        with self._lock:
            self._submitted.add(task.job)
        # The caller's context variables go with the task, so that its log lines name its trace.
        task.job.step = partial(self._plan_step, task, future, copy_context())
        self.workers.wake([task.job])
        return future

    def run(self, task: Steps[T]) -> T:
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
            fits = size <= self.memory.free and not job.closed
            if fits:
                self._hold(job, job.held + size)
            return fits

    def acquire(self, job: Job, size: int, slot: bool | None = None) -> Future[None]:
        """Join the back of the queue for more memory, giving up any slot for the wait.

        The job comes back with a slot if it had one, unless `slot` says otherwise. The wait also
        ends if the job is cancelled or refused, so call `Job.check` afterwards.
        """
        job.resumed = resumed = _uncancellable()
        self.workers.wake(self._enqueue(job, size, self.has_slot(job) if slot is None else slot))
        return resumed

    def park(self, job: Job) -> Future[None]:
        """Let a job keep its memory while it waits for a load, but only until other work needs it.

        The future is done if the job is refused for that reason.
        """
        job.resumed = refused = _uncancellable()
        with self._lock:
            self._parked.append(job)
            woken = self._dispatch()
        self.workers.wake(woken)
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
        self.workers.wake(woken)

    def return_to_core(self, job: Job) -> Future[None]:
        """Wait for a CPU slot ahead of new work, which would only lengthen the device's queue."""
        job.resumed = resumed = _uncancellable()
        with self._lock:
            job.wanted = 0
            job.wants_slot = True
            returning = self._off_core.intersection(self._waiting)
            self._waiting.insert(len(returning), job)
            woken = self._dispatch()
        self.workers.wake(woken)
        return resumed

    def shrink(self, job: Job, size: int) -> None:
        """Release all but `size` bytes of a job's memory."""
        with self._lock:
            self._hold(job, min(size, job.held))
            woken = self._dispatch()
        self.workers.wake(woken)

    def make_resident(self, job: Job, owner: object, size: int) -> None:
        """Exchange a load's memory for that of its result, which counts while `owner` is alive."""
        with self._lock:
            self._hold(job, 0)
            self.memory.add_resident(owner, size, job.model)
            woken = self._dispatch()
        self.workers.wake(woken)

    def short_of_memory(self) -> list[Job]:
        """The waiting jobs that want more memory than is free."""
        with self._lock:
            free = max(0, self.memory.free)
            return [job for job in self._waiting if job.wanted > free]

    def evict_for_waiting(self) -> None:
        """Close unused models for the jobs that wait for memory, and start those that then fit."""
        for job in self.short_of_memory():
            self.memory.evict_for(job.wanted, job.model)
        with self._lock:
            woken = self._dispatch()
        self.workers.wake(woken)

    def cancel(self, job: Job, reason: SegserveError) -> None:
        with self._lock:
            job.error = job.error or reason
            woken = self._dispatch()
        self.workers.wake(woken)

    def close(self, job: Job) -> None:
        """Release all that a job holds: now, or when the worker that has it is done."""
        with self._lock:
            job.closed = True
            if job not in self._submitted:
                self._release(job)
            woken = self._dispatch()
        self.workers.wake(woken)

    def forget_jobs(self) -> None:
        """Start afresh in a child of fork, which lacks the threads that held the jobs and the lock."""
        self._lock = threading.Lock()
        self._waiting = []
        self._running = set()
        self.memory.change(-self.memory.reserved)

    def _plan_step(self, task: Steps[Any], future: Future[Any], variables: Context) -> list[Job]:
        try:
            task.job.check()
            size = variables.run(task.plan)
        except BaseException as error:
            return self._finish(task.job, future, error)
        task.job.step = partial(self._run_step, task, future, variables)
        task.job.timeline.enter("queue")
        return self._enqueue(task.job, size, slot=True)

    def _run_step(self, task: Steps[Any], future: Future[Any], variables: Context) -> list[Job]:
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
        self.memory.evict_for(size, job.model)
        with self._lock:
            self._running.discard(job)
            job.wanted = size
            job.wants_slot = slot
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
        woken = []
        capacity = self.memory.capacity
        overtaking = True
        for job in self._in_fair_order():
            needed = job.held + job.wanted
            is_over = not job.error and job.wanted and needed > capacity
            if is_over and needed > self.memory.room_soon([job.model]):
                job.error = self.memory.refusal(needed, job)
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
                    job.started = self._last_started[job.model] = next_tick()
            self._waiting.remove(job)
            self._off_core.discard(job)
            woken.append(job)
        return woken + self._break_deadlock(capacity)

    def _in_fair_order(self) -> list[Job]:
        """Put the jobs that return from a device first, and then let the models take turns."""
        if len({job.model for job in self._waiting}) == 1:
            return list(self._waiting)
        ahead = Counter(job.model for job in self._running)
        keys = {}
        for job in self._waiting:
            last = self._last_started.get(job.model, 0)
            keys[job] = job not in self._off_core, ahead[job.model], last
            ahead[job.model] += 1
        return sorted(keys, key=keys.__getitem__)

    def _only_overtakers_block(self, job: Job, free: float) -> bool:
        """Return whether the job would fit, but for the jobs that have overtaken it."""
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
            all_stuck, one_stuck = self._stuck(capacity)
            if all_stuck or one_stuck:  # Models that only other jobs use will be closed in time.
                in_use = {job.model for job in (*self._waiting, *self._parked)}
                all_stuck, one_stuck = self._stuck(self.memory.room_soon(in_use))
            if self._parked and (all_stuck or one_stuck):
                queue = self._parked
            elif all_stuck:
                queue = self._waiting
            else:
                break
            # A load gives way first, since it starts again by itself.
            youngest = max(queue, key=lambda job: (job.held > 0, job.is_load, job.arrival))
            youngest.error = Busy("other requests hold the memory that this one needs")
            queue.remove(youngest)
            refused.append(youngest)
        return refused

    def _stuck(self, capacity: float) -> tuple[bool, bool]:
        """Whether no waiting job could start if all running ones ended, and whether one never could."""
        unparked = capacity - sum(job.held for job in self._parked)
        left = unparked - sum(job.held for job in self._waiting)
        all_stuck = all(job.wanted > max(0, left) for job in self._waiting)
        one_stuck = any(job.wanted and job.held + job.wanted > unparked for job in self._waiting)
        return all_stuck, one_stuck


def _uncancellable() -> Future[Any]:
    """Return a future that asyncio cannot cancel, so that setting its result never fails."""
    future: Future[Any] = Future()
    future.set_running_or_notify_cancel()
    return future
