"""The one inference handler, which every protocol calls: admit, receive, run, answer."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from urllib.parse import quote

from starlette.requests import Request
from starlette.responses import Response

from segserve.api.http import bodies, upload
from segserve.api.service import RequestState, service_of, state_of
from segserve.context import RequestContext
from segserve.errors import Busy, ClientGone, DeadlinePassed, NotReady
from segserve.models.model import Model
from segserve.pipeline.task import Outcome, SegmentRequest, SegmentTask

_COPIES = 3  # While it is unpacked, an upload is held as sent, as parsed and as decoded.


@dataclass(frozen=True)
class Deferred:
    """An unpacked request whose body names a version that is not loaded yet."""

    loaded: Future[None]
    held_bytes: int
    resume: Callable[[], SegmentRequest[bytes]]


async def model_for(request: Request, name: str | None, version: str | None = None) -> Model:
    """The model that a request names. A version that is not loaded yet is waited for."""
    loaded, get = _look_up(request, name, version)
    if loaded and not loaded.done():
        await asyncio.wait(
            [asyncio.wrap_future(loaded)], timeout=service_of(request).settings.timeout
        )
    return get()


def for_model_in_body(
    request: Request,
    name: str | None,
    held_bytes: int,
    make: Callable[[Model], SegmentRequest[bytes]],
) -> SegmentRequest[bytes] | Deferred:
    """As `model_for`, on the worker thread that reads the body, which must not wait."""
    loaded, get = _look_up(request, name, None)
    if loaded and not loaded.done():
        return Deferred(loaded, held_bytes, lambda: make(get()))
    return make(get())


def _look_up(
    request: Request, name: str | None, number: str | None
) -> tuple[Future[None] | None, Callable[[], Model]]:
    state, registry = state_of(request), service_of(request).registry
    entry, version = registry.find(name, number)
    state.model = entry.name
    state.version = version.location.version if version else None
    loaded = state.hold(registry.using(entry, version)) if version else None

    def get() -> Model:
        model = registry.get(entry, version)
        state.version, state.fingerprint = model.version, model.fingerprint
        return model

    return loaded, get


def _share(state: RequestState) -> str:
    """The model and version whose share of the queue a request takes, or "" until that is known."""
    if state.model:
        return f"{state.model}@{state.version}"
    entries = list(state.service.registry.entries.values())
    if len(entries) == 1 and len(entries[0].versions) == 1:
        return f"{entries[0].name}@{max(entries[0].versions, default=1)}"
    return ""


async def answer(
    request: Request, read: Callable[[bytes], SegmentRequest[bytes] | Deferred], bare: bool = False
) -> Response:
    """`read` runs on a worker thread. `bare` says that the body is the image itself."""
    state = state_of(request)
    service, settings = state.service, state.service.settings
    declared = int(request.headers.get("content-length", "").lstrip("0") or 0)
    upload.check_size(declared, settings.max_upload_mb)
    copies = 1 if bare else _COPIES
    context = state.context
    context.job.model = known = _share(state)
    reservation = service.admission.admit(context.job, declared * copies)
    state.held.callback(service.admission.release, reservation)

    async def hold(size: int) -> None:
        service.admission.count_upload(reservation, size * copies)
        await _reserve(context, size * copies - context.job.held, settings.timeout)

    received = await upload.receive(request, settings.max_upload_mb, settings.timeout, hold)
    encoding = request.headers.get("content-encoding", "identity").lower()
    deferred: list[Deferred] = []

    def unpack() -> SegmentRequest[bytes]:
        with received:  # Closing it leaves only the image waiting in the queue.
            body = received.getvalue()
        if encoding != "identity":
            body = upload.inflate(
                body, encoding, settings.max_upload_mb, lambda size: context.reserve(size * copies)
            )
        if not bare:
            context.reserve(bodies.wide_text_bytes(body))
        unpacked = read(body)
        if isinstance(unpacked, Deferred):
            deferred.append(unpacked)
            raise NotReady("its version is still loading")  # This frees the worker and the slot.
        if not known:
            service.admission.enter_queue(reservation, _share(state))
        return unpacked

    async def run(first_step: Callable[[], SegmentRequest[bytes]]) -> Outcome[bytes]:
        task = SegmentTask(first_step, settings, context, settings.max_response_mb)
        return await _result(request, service.scheduler.submit(task), context, settings.timeout)

    service.admission.end_upload(reservation)
    if known:
        service.admission.enter_queue(reservation, known)
    try:
        outcome = await run(unpack)
    except NotReady:
        if not deferred:
            raise
        context.job.model = _share(state)
        await _wait_for_load(request, deferred[0], context, settings.timeout)
        service.admission.enter_queue(reservation, _share(state))
        outcome = await run(deferred.pop().resume)
    service.admission.release(reservation)  # The upload is gone, though the reply is still to send.
    state.seconds = state.timeline.seconds
    service.admission.record(sum(state.seconds.values()) - state.seconds["queue"])
    timings = (f"{stage};dur={seconds * 1000:.2f}" for stage, seconds in state.seconds.items())
    headers = {"X-Model": quote(state.model, safe=""), "Server-Timing": ", ".join(timings)}
    headers |= {"X-Model-Version": str(state.version), "X-Model-Fingerprint": state.fingerprint}
    return Response(outcome.value, 200, headers | outcome.headers, outcome.media_type)


async def _reserve(context: RequestContext, size: int, timeout: float) -> None:
    """Add to a request's memory, and wait for it without blocking the event loop."""
    if not context.scheduler.try_reserve(context.job, size):
        granted = asyncio.wrap_future(context.scheduler.acquire(context.job, size))
        if not (await asyncio.wait([granted], timeout=timeout))[0]:
            raise Busy("other requests hold the memory that this upload needs")
        context.check_cancelled()


async def _wait_for_load(
    request: Request, deferred: Deferred, context: RequestContext, timeout: float
) -> None:
    """The request holds no slot and no thread meanwhile, and its memory only until that is needed."""
    context.keep_only(deferred.held_bytes)
    refused = asyncio.wrap_future(context.scheduler.park(context.job))
    gone = asyncio.ensure_future(request.receive())
    try:
        ends = (asyncio.wrap_future(deferred.loaded), refused, gone)
        await asyncio.wait(ends, timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
        if gone.done():
            raise ClientGone("the client left")
    finally:
        gone.cancel()
        context.scheduler.unpark(context.job)
    context.check_cancelled()


async def _result(
    request: Request, future: Future[Outcome[bytes]], context: RequestContext, timeout: float
) -> Outcome[bytes]:
    work = asyncio.wrap_future(future)
    gone = asyncio.ensure_future(request.receive())  # After the body, only a disconnect can come.
    try:
        await asyncio.wait((work, gone), timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
        if work.done():
            return work.result()
        # Without this, asyncio would log the error that the cancelled work ends with.
        work.add_done_callback(asyncio.Future.exception)
        late = DeadlinePassed(
            f"the request was not done within {timeout:g} s (timeout); send a smaller image, ask "
            "for less, or try again when the server is less busy"
        )
        reason = ClientGone("the client left") if gone.done() else late
        context.cancel(reason)
        raise reason
    finally:
        gone.cancel()
