"""What running work may ask of the scheduler, and the loop that runs work outside a server."""

import atexit
import copy
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from itertools import islice
from time import monotonic
from typing import Self, TypeVar

from segserve.errors import Busy, Cancelled, DeadlinePassed, SegserveError
from segserve.scheduling.fifo_lock import FifoLock
from segserve.scheduling.job import Job
from segserve.scheduling.scheduler import Scheduler
from segserve.system.limits import MB
from segserve.system.signals import wait_for_any

T = TypeVar("T")
Item = TypeVar("Item")
_EXIT_SECONDS = 5  # An operator that never returns delays the exit by no more than this.
_LEAST_RESERVATION = 2 * MB  # Many small reservations then cost few calls to the scheduler.
_TIME_SLICE = 0.25  # Long work keeps a CPU slot that others wait for this many seconds at a time.


class RequestContext:
    """One request's or one model load's hold on the process. Closing it releases everything.

    Any thread may call `cancel`. The other methods are for the thread that does the work.
    """

    def __init__(self, scheduler: Scheduler, waits: bool = True) -> None:
        """Unless it `waits`, work that finds too little memory free is refused."""
        self.scheduler = scheduler
        self.job = Job(waits=waits)
        self.call_began: float | None = None
        """When the `call_within` that is under way began."""
        self._unused = 0
        self._slice_began: float | None = None
        self._interrupts: list[Callable[[], None]] = []
        self._lock = threading.Lock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self.scheduler.close(self.job)

    def cancel(self, reason: SegserveError) -> None:
        self.scheduler.cancel(self.job, reason)
        with self._lock:
            for interrupt in self._interrupts:
                interrupt()

    def check_cancelled(self) -> None:
        self.job.check()

    @contextmanager
    def interruptible(self, interrupt: Callable[[], None]) -> Iterator[None]:
        """Have `cancel` call this function, for work that cannot check by itself."""
        with self._lock:
            self._interrupts.append(interrupt)
        try:
            self.check_cancelled()
            yield
        finally:
            with self._lock:
                self._interrupts.remove(interrupt)

    def call_within(self, seconds: float | None, function: Callable[[], T]) -> T:
        """Call a function that may never return, and cancel the work if it takes too long.

        It runs on another thread, so that this one can also be stopped by Ctrl-C.
        """
        future = Future[T]()

        def call() -> None:
            try:
                future.set_result(function())
            except BaseException as error:
                future.set_exception(error)

        thread = threading.Thread(target=call, name="trial")
        thread.start()
        reason: SegserveError = Cancelled("the command was stopped")
        self.call_began = monotonic() if seconds else None
        try:
            if not wait_for_any([future], seconds):
                reason = DeadlinePassed(
                    f"one run of the network took over {seconds:g} s (timeout); check that the "
                    "graph has no endless loop, or raise the timeout"
                )
                raise reason
            thread.join()
            return future.result()
        finally:
            self.call_began = None
            if not future.done():
                self.cancel(reason)

    @property
    def reservable(self) -> float:
        """The most that `reserve` could be given, if all other work ended."""
        room = self.scheduler.memory.room_soon([self.job.model])
        return room - self.job.held + self._unused - _LEAST_RESERVATION

    def reserve(self, size: int) -> None:
        """Add bytes to those that the work holds. This waits for them, or raises if waiting is futile."""
        self.check_cancelled()
        if size > self._unused:
            more = max(size - self._unused, _LEAST_RESERVATION)
            if not self.scheduler.try_reserve(self.job, more):
                self._wait_for(more)
            self._unused += more
            self.scheduler.memory.make_room()
        self._unused -= size

    def mark_unused(self, size: int) -> None:
        """Say that reserved bytes are not in use. They stay with this work, for its next `reserve`."""
        self._unused += size

    @contextmanager
    def reserving(self, size: int) -> Iterator[None]:
        """Reserve bytes for a block. If it takes many more for that, it gives those back."""
        spare = min(size, self._unused)
        self.reserve(size)
        try:
            yield
        finally:
            if size - spare > _LEAST_RESERVATION:
                self.scheduler.shrink(self.job, max(0, self.job.held - (size - spare)))
                self.mark_unused(spare)
            else:
                self.mark_unused(size)

    def keep_only(self, size: int) -> None:
        """Give all but these bytes back to other work."""
        self._unused = 0
        self.scheduler.shrink(self.job, size)

    def make_resident(self, owner: object, size: int) -> None:
        """End a load: in place of what it reserved, these bytes count while `owner` is alive."""
        self._unused = 0
        self.scheduler.make_resident(self.job, owner, size)

    def count_once(self, library: str, size: int) -> None:
        """Count memory that a library keeps from its first use until the process ends."""
        self.scheduler.memory.add_permanent(library, size)

    @property
    def alone(self) -> bool:
        """Whether no other work wants a core, so that the network may take them all."""
        own_slots = 1 if self.scheduler.has_slot(self.job) else 0
        return self.scheduler.running <= own_slots and not self.scheduler.waiting

    def yield_slot(self) -> None:
        """Call this between the parts of long work, so that waiting requests get the CPU slot."""
        self._slice_began = self._slice_began or monotonic()
        if self.scheduler.waiting and monotonic() - self._slice_began > _TIME_SLICE:
            self._wait_for(0)
            self._slice_began = monotonic()

    @contextmanager
    def without_slot(self) -> Iterator[None]:
        """Let other work have the CPU slot, for a block that waits for a device or runs on one."""
        if not self.scheduler.has_slot(self.job):
            yield
            return
        self.scheduler.leave_core(self.job)
        try:
            yield
        finally:
            resumed = self.scheduler.return_to_core(self.job)
            if not resumed.done():
                with self.timed("queue"):
                    resumed.result()
        self.check_cancelled()

    @contextmanager
    def holding(self, lock: FifoLock) -> Iterator[None]:
        """Hold a lock for a block. The wait counts as queueing, and ends if the work is cancelled."""
        with lock.queued() as turn:
            if not turn.is_set():
                self.job.blocked = True
                with self.timed("queue"), self.interruptible(turn.set):
                    turn.wait()
                self.job.blocked = False
            self.check_cancelled()
            yield

    def _wait_for(self, size: int) -> None:
        with self.timed("queue"):
            self.scheduler.acquire(self.job, size).result()
        self.check_cancelled()

    @contextmanager
    def timed(self, stage: str) -> Iterator[None]:
        """Time a stage, less the stages inside it."""
        self.check_cancelled()
        outer = self.job.timeline.enter(stage)
        try:
            yield
        finally:
            self.job.timeline.enter(outer)


def run_each(
    scheduler: Scheduler,
    items: Iterable[Item],
    start: Callable[[Item, RequestContext], Future[T]],
) -> Generator[tuple[Item, Future[T]], None, None]:
    """Start the work for each item in a context of its own, and yield its future once it is done.

    Work starts again after an error that has `retries`, as when earlier work needed its memory.
    Closing the generator cancels whatever is under way.
    """
    fresh = ((item, 0) for item in items)  # There may be more items than memory holds.
    todo = deque(islice(fresh, 1))
    under_way: dict[Future[T], tuple[Item, int, RequestContext]] = {}
    try:
        while todo or under_way:
            # One item more than the slots waits, so that a worker that finishes has the next at hand.
            while todo and len(under_way) <= scheduler.slots:
                item, retries = todo.popleft()
                if not todo:
                    todo.extend(islice(fresh, 1))
                context = RequestContext(scheduler)
                try:
                    under_way[start(item, context)] = item, retries, context
                except BaseException:
                    context.close()
                    raise
            for future in wait_for_any(under_way):
                item, retries, context = under_way.pop(future)
                error = future.exception()
                if isinstance(error, SegserveError) and retries < error.retries:
                    context.close()
                    todo.appendleft((item, retries + 1))
                    wait_for_any(under_way)
                else:
                    with context:
                        yield item, future
    finally:
        for _, _, context in under_way.values():
            context.cancel(Cancelled("the command was stopped"))
            context.close()


def run_inline(scheduler: Scheduler, work: Callable[[RequestContext], T]) -> T:
    """Do work on the caller's thread. If earlier work needs its memory, it starts again."""

    def start(_: None, context: RequestContext) -> Future[T]:
        future = Future[T]()
        try:
            with _ending_at_exit(context):
                future.set_result(work(context))
        except Busy as error:
            # The error's own traceback would keep the arrays of this try alive during the next.
            future.set_exception(copy.copy(error))
        return future

    [(_, future)] = run_each(scheduler, [None], start)
    return future.result()


_exiting = threading.Event()
_on_daemon_threads: dict[RequestContext, threading.Thread] = {}


@contextmanager
def _ending_at_exit(context: RequestContext) -> Iterator[None]:
    """End a daemon thread quietly, if the program exits while the thread is in this block.

    Python does not wait for such a thread, and killing it inside native code aborts the process.
    """
    thread = threading.current_thread()
    if not thread.daemon:
        yield
        return
    _on_daemon_threads[context] = thread
    try:
        if _exiting.is_set():
            raise SystemExit
        yield
    finally:
        del _on_daemon_threads[context]
        if _exiting.is_set():
            raise SystemExit


@atexit.register
def _end_daemon_threads() -> None:
    _exiting.set()
    under_way = _on_daemon_threads.copy()
    for context in under_way:
        context.cancel(Cancelled("the program is exiting"))
    deadline = monotonic() + _EXIT_SECONDS
    for thread in under_way.values():
        thread.join(max(0, deadline - monotonic()))
