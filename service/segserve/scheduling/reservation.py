"""One admitted request: what it holds, from its first byte to the last of its reply."""

from collections.abc import Callable
from concurrent.futures import Future
from time import monotonic

from segserve.context import RequestContext
from segserve.errors import OverLimit, SegserveError
from segserve.pipeline.task import SegmentRequest, Task, memory_refusal
from segserve.runtime.session import release_idle_memory
from segserve.scheduling.admission import AdmissionController
from segserve.scheduling.scheduler import Job
from segserve.system.allocator import resident_memory
from segserve.system.limits import MB

_TURN_SECONDS = 0.25  # how long tiled work keeps a core that others wait for
Outcome = tuple[Task[bytes], bytes]


class Reservation:
    """The queue slot and memory that one admitted request holds."""

    def __init__(self, admission: AdmissionController, declared_bytes: int) -> None:
        admission.admit(self, declared_bytes)
        self._admission, self._scheduler, self._job = admission, admission.scheduler, Job()
        self._future: Future[Outcome] | None = None
        self._upload_bytes = self._planned = 0
        self._since = 0.0
        self.context = RequestContext(self._scheduler.has_one, self._give_way, self._claim)

    def hold_upload(self, size: int) -> None:
        self._admission.hold_upload(self, self._upload_bytes, size)
        self._upload_bytes = size

    def start(self, read: Callable[[], SegmentRequest[bytes]]) -> Future[Outcome]:
        """Reading and planning come before the queue, so that a refusal does not wait in it."""
        future: Future[Outcome] = Future()
        future.set_running_or_notify_cancel()

        def enter() -> None:
            if self._plan(read, future):
                self._scheduler.run(self._job)

        self._admission.submit(self, enter)
        self._future = future
        return future

    def cancel(self, reason: SegserveError) -> None:
        self.context.cancel(reason)
        self._scheduler.drop(self._job)

    def close(self) -> None:
        """Memory counts until the work has really let go of it."""
        self._admission.forget(self)
        if self._future:
            self._future.add_done_callback(lambda _: self._release())
        else:
            self._release()

    def _release(self) -> None:
        # The progress refers back to this ticket, and the reply must not wait for a collection.
        self._future = None
        self.hold_upload(0)
        self._scheduler.resize(self._job, 0)

    def _plan(self, read: Callable[[], SegmentRequest[bytes]], future: Future[Outcome]) -> bool:
        try:
            with self.context.timed("decode"):
                request = read()
                self.hold_upload(min(self._upload_bytes, len(request.image)))
                task = Task(request, self._admission.settings)
            self._check_reply(task.reply_bytes, "would be about")
            self._job.needs = self._planned = task.memory_within(self._scheduler.budget)
        except Exception as error:
            self._fail(future, error)
            return False
        self._job.work = lambda: self._work(task, future)
        self._since = monotonic()
        return True

    def _work(self, task: Task[bytes], future: Future[Outcome]) -> None:
        try:
            start = monotonic()
            self.context.seconds["queue"], self._since = start - self._since, start
            self._make_room()
            reply = task.run(self.context)
            self._check_reply(len(reply), "is")
        except Exception as error:
            self._fail(future, error)
        else:
            self._scheduler.resize(self._job, min(len(reply), self._job.holds))
            self._admission.finished(monotonic() - start)
            future.set_result((task, reply))

    def _fail(self, future: Future[Outcome], error: Exception) -> None:
        if isinstance(error, SegserveError):
            error.__traceback__ = error.__context__ = None  # their frames hold the arrays
        self._admission.finished(None)
        future.set_exception(error)

    def _check_reply(self, size: int, verb: str) -> None:
        limit = self._admission.settings.max_response_mb
        if size > limit * MB:
            raise OverLimit(
                "reply_too_large",
                f"the reply {verb} {size / MB:.4g} MB, over the limit of {limit:g} MB "
                "(max_response_mb); ask for fewer classes, size=model or a PNG",
            )

    def _make_room(self) -> None:
        # Freed blocks are kept for the next request, which is fast while there is room for them.
        if (
            resident_memory() + self._scheduler.reserved
            > self._admission.settings.max_memory_mb * MB
        ):
            release_idle_memory()

    def _give_way(self) -> None:
        if self._scheduler.waiting and monotonic() - self._since > _TURN_SECONDS:
            with self.context.timed("queue"):
                self._scheduler.yield_slot(self._job)
            self._since = monotonic()

    def _claim(self, size: int) -> None:
        total = self._planned + size
        if total > self._scheduler.budget:
            raise memory_refusal(total, self._scheduler.budget)
        if total > self._job.holds:
            if not self._scheduler.resize(self._job, total):
                raise self._admission.busy("other requests hold the memory that this reply needs")
            self._make_room()
