"""One request to a server, over any transport: get a model, be admitted, run, and be counted."""

import asyncio
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from functools import cached_property
from time import perf_counter
from typing import Any, Generic, Self, TypeVar

from segserve.context import RequestContext
from segserve.dataplane.plane import DataPlane
from segserve.errors import Busy, ClientGone, DeadlinePassed, NotReady
from segserve.models.entry import Lease, ModelEntry
from segserve.models.model import Model
from segserve.pipeline.task import Outcome, SegmentRequest, SegmentTask
from segserve.scheduling.admission import Reservation
from segserve.scheduling.timeline import Timeline

T = TypeVar("T")
UntilGone = Callable[[], Awaitable[object]]
"""A function that a transport gives, which waits until the client has left."""


@dataclass(frozen=True)
class Deferred(Generic[T]):
    """A request whose body names a model that is not loaded yet."""

    loaded: Future[None]
    held_bytes: int
    resume: Callable[[], SegmentRequest[T]]


class Call:
    """One request's way through the data plane. Closing it releases all that the request holds.

    A transport takes these steps in order, on its event loop:

        with Call(plane, request_id) as call:
            model = await call.get_model(name)
            call.admit(len(image))
            await call.hold_upload(len(image))
            outcome = await call.run(lambda: SegmentRequest(model.predictor, image, ...))
            ...  # The reply is sent here, while its memory still counts.
        call.count(route, status)
    """

    def __init__(self, plane: DataPlane, request_id: str) -> None:
        self.plane = plane
        self.id = request_id
        self.client_id: str | None = None
        """The client's own id for the request, for the protocols that echo one."""
        self.model_name = ""
        """This labels metrics, so it is never a name that only the client knows."""
        self.version: int | None = None
        self.fingerprint = ""
        self.timeline = Timeline()
        self.stage_seconds: dict[str, float] = {}
        """The time spent in each stage. It is empty until the request has a result."""
        self.until_lost: UntilGone = asyncio.Future
        """A transport may set this, so that a client that leaves ends its wait for a model."""
        self._began = perf_counter()
        self._reservation: Reservation | None = None
        self._leased: tuple[ModelEntry, Lease] | None = None
        self._held = ExitStack()
        self._closed = False
        self._lock = threading.Lock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        with self._lock:
            self._closed = True
        self._held.close()

    @cached_property
    def context(self) -> RequestContext:
        context = self._hold(RequestContext(self.plane.scheduler))
        self._held.callback(self.plane.scheduler.unpark, context.job)
        context.job.timeline = self.timeline
        return context

    @property
    def seconds(self) -> float:
        """The time since the request arrived."""
        return perf_counter() - self._began

    async def get_model(self, name: str | None, version: str | None = None) -> Model:
        """Return the model of this name, which stays open until the call closes.

        One that is not loaded yet is waited for.
        """
        await self._wait_for(self._lease(name, version))
        return self._model()

    async def look_at(self, name: str) -> ModelEntry:
        """Return what is known of a model, with no load. An idle one's folder is read afresh."""
        registry = self.plane.registry
        entry, number = registry.named(name)
        self.model_name = entry.name
        with registry.using(entry, number, loads=False) as lease:
            await self._wait_for(lease)
        return registry.named(entry.name)[0]

    def begin_streaming(self) -> None:
        """Say that a video or a stream uses the model, so that no work waits for its memory."""
        if self._leased:
            self._leased[1].is_streaming = True

    def request_for(
        self, name: str | None, held_bytes: int, make: Callable[[Model], SegmentRequest[T]]
    ) -> SegmentRequest[T] | Deferred[T]:
        """Make the request for a model that its body names.

        This is for the `read` of `run`, whose worker thread must not wait for a model to load.
        """
        lease = self._lease(name, None)
        if not lease.settled.done():
            return Deferred(lease.settled, held_bytes, lambda: make(self._model()))
        return make(self._model())

    def admit(self, declared_bytes: int) -> None:
        """Take a place in the queue before the upload is read, or raise if there is no room."""
        self.plane.scheduler.unpark(self.context.job)
        self.context.job.model = self._queue_name()
        self._reservation = self.plane.admission.admit(self.context.job, declared_bytes)
        self._held.callback(self.plane.admission.release, self._reservation)

    async def hold_upload(self, size: int) -> None:
        """Reserve memory for an upload that has reached this size, without blocking the loop."""
        assert self._reservation, "admit comes first"
        self.plane.admission.count_upload(self._reservation, size)
        await self._reserve(size)

    async def hold_unqueued(self, size: int) -> Future[None]:
        """Reserve memory for an upload that has no place in the queue yet.

        It may keep that only until other work needs it. The future is then done, and the caller
        must close the call.
        """
        context = self.context
        context.scheduler.unpark(context.job)
        await self._reserve(size)
        return context.scheduler.park(context.job)

    async def _reserve(self, size: int) -> None:
        scheduler = self.plane.scheduler
        job = self.context.job
        more = size - job.held
        if scheduler.try_reserve(job, more):
            return
        granted = asyncio.wrap_future(scheduler.acquire(job, more))
        await asyncio.wait([granted], timeout=self.plane.settings.timeout)
        if not granted.done():
            raise Busy("other requests hold the memory that this upload needs")
        self.context.check_cancelled()

    async def run(
        self,
        read: Callable[[], SegmentRequest[T] | Deferred[T]],
        until_gone: UntilGone = asyncio.Future,
    ) -> Outcome[T]:
        """Queue the request, and wait for its result. `read` is called on a worker thread."""
        admission = self.plane.admission
        reservation = self._reservation
        assert reservation, "admit comes first"
        known_queue = self.context.job.model
        deferred: list[Deferred[T]] = []

        def read_and_queue() -> SegmentRequest[T]:
            request = read()
            if isinstance(request, Deferred):
                deferred.append(request)
                raise NotReady("its model is still loading")  # This frees the worker thread.
            if not known_queue:
                admission.enter_queue(reservation, self._queue_name())
            return request

        admission.end_upload(reservation)
        if known_queue:
            admission.enter_queue(reservation, known_queue)
        try:
            outcome = await self._submit(read_and_queue, until_gone)
        except NotReady:
            if not deferred:
                raise
            self.context.job.model = self._queue_name()
            await self._wait_for_load(deferred[0], until_gone)
            self._model()  # This tells the version, whose share of the queue the request takes.
            admission.enter_queue(reservation, self._queue_name())
            outcome = await self._submit(deferred.pop().resume, until_gone)
        admission.release(reservation)  # The upload is gone, though the reply is still to send.
        self.stage_seconds = self.timeline.seconds
        admission.record(sum(self.stage_seconds.values()) - self.stage_seconds["queue"])
        return outcome

    def count(self, route: str, status: int) -> None:
        """Add the finished request to the metrics. Every transport uses HTTP's status numbers."""
        self.plane.metrics.count(route, self.model_name, status)
        if self.stage_seconds and status < 400:
            self.plane.metrics.time(self.model_name, self.seconds, self.stage_seconds)

    def _hold(self, resource: AbstractContextManager[T]) -> T:
        """Keep a resource until the call closes. A worker thread may get here after that."""
        with self._lock:
            if self._closed:
                raise ClientGone("the request has ended")
            return self._held.enter_context(resource)

    def _lease(self, name: str | None, number: str | None) -> Lease:
        registry = self.plane.registry
        entry, number = registry.named(name, number)
        if self._leased and self._leased[0] is entry and self._leased[1].number == number:
            return self._leased[1]
        self.model_name = entry.name
        self.version = None
        lease = self._hold(registry.using(entry, number))
        self._leased = entry, lease
        return lease

    async def _wait_for(self, lease: Lease) -> None:
        if not lease.settled.done():
            await self._wait_for_any([lease.settled], self.until_lost)

    async def _wait_for_any(self, futures: list[Future[None]], until_gone: UntilGone) -> None:
        """Return when one of these is done or the timeout has passed. Raise if the client leaves."""
        awaited: list[asyncio.Future[Any]] = [asyncio.wrap_future(future) for future in futures]
        gone = asyncio.ensure_future(until_gone())
        awaited.append(gone)
        try:
            await asyncio.wait(
                awaited, timeout=self.plane.settings.timeout, return_when=asyncio.FIRST_COMPLETED
            )
            if gone.done():
                raise ClientGone("the client left")
        finally:
            gone.cancel()

    def _model(self) -> Model:
        assert self._leased
        model = self.plane.registry.get(*self._leased)
        self.version = model.version
        self.fingerprint = model.fingerprint
        return model

    def _queue_name(self) -> str:
        """The model and version whose share of the queue this takes, or "" until that is known."""
        if self.model_name:
            return f"{self.model_name}@{self.version}"
        entries = self.plane.registry.entries
        versions = next(iter(entries.values())).versions if len(entries) == 1 else {}
        if len(versions) == 1:
            return next(iter(versions.values())).label
        return ""

    async def _wait_for_load(self, deferred: Deferred[T], until_gone: UntilGone) -> None:
        """Wait with no CPU slot and no thread. The request is refused if others need its memory."""
        context = self.context
        context.keep_only(deferred.held_bytes)
        refused = context.scheduler.park(context.job)
        try:
            await self._wait_for_any([deferred.loaded, refused], until_gone)
        finally:
            context.scheduler.unpark(context.job)
        context.check_cancelled()

    async def _submit(
        self, read: Callable[[], SegmentRequest[T]], until_gone: UntilGone
    ) -> Outcome[T]:
        """Run the task on a worker, and cancel it as soon as nobody waits for its result."""
        settings = self.plane.settings
        task = SegmentTask(read, settings, self.context, settings.max_response_mb)
        work = asyncio.wrap_future(self.plane.scheduler.submit(task))
        gone = asyncio.ensure_future(until_gone())
        reason: ClientGone | DeadlinePassed = ClientGone("the client left")
        try:
            await asyncio.wait(
                (work, gone), timeout=settings.timeout, return_when=asyncio.FIRST_COMPLETED
            )
            if work.done():
                return work.result()
            if not gone.done():
                reason = DeadlinePassed(
                    f"the request was not done within {settings.timeout:g} s (timeout); send a "
                    "smaller image, ask for less, or try again when the server is less busy"
                )
            raise reason
        finally:
            gone.cancel()
            if not work.done():
                # Without this, asyncio would log the error that the cancelled work ends with.
                work.add_done_callback(asyncio.Future.exception)
                self.context.cancel(reason)
