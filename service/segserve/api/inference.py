"""The one inference handler, which every protocol calls: admit, receive, run, answer."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Future, wait
from urllib.parse import quote

from starlette.requests import Request
from starlette.responses import Response

from segserve.api.http import bodies, upload
from segserve.api.service import service_of, state_of
from segserve.context import RequestContext
from segserve.errors import Busy, ClientGone, DeadlinePassed
from segserve.models.model import Model
from segserve.pipeline.task import Outcome, SegmentRequest, SegmentTask

_COPIES = 3  # While it is unpacked, an upload is held as sent, as parsed and as decoded.


async def model_for(request: Request, name: str | None, version: str | None = None) -> Model:
    """The model that a request names. A version that is not loaded yet is waited for."""
    loaded, get = _look_up(request, name, version)
    if loaded and not loaded.done():
        await asyncio.wait(
            [asyncio.wrap_future(loaded)], timeout=service_of(request).settings.timeout
        )
    return get()


def model_named_in_body(request: Request, name: str | None) -> Model:
    """As `model_for`, on the worker thread that reads the body."""
    loaded, get = _look_up(request, name, None)
    if loaded:
        wait([loaded], service_of(request).settings.timeout)
    return get()


def _look_up(
    request: Request, name: str | None, number: str | None
) -> tuple[Future[None] | None, Callable[[], Model]]:
    state, registry = state_of(request), service_of(request).registry
    entry, version = registry.find(name, number)
    state.model = entry.name
    loaded = state.hold(registry.using(entry, version)) if version else None

    def get() -> Model:
        model = registry.get(entry, version)
        state.version, state.fingerprint = model.version, model.fingerprint
        return model

    return loaded, get


async def answer(
    request: Request, read: Callable[[bytes], SegmentRequest[bytes]], bare: bool = False
) -> Response:
    """`read` runs on a worker thread. `bare` says that the body is the image itself."""
    state = state_of(request)
    service, settings = state.service, state.service.settings
    declared = int(request.headers.get("content-length", "").lstrip("0") or 0)
    upload.check_size(declared, settings.max_upload_mb)
    copies = 1 if bare else _COPIES
    context, names = state.context, list(service.registry.entries)
    context.job.model = known = state.model or (names[0] if len(names) == 1 else "")
    reservation = service.admission.admit(context.job, declared * copies)
    state.held.callback(service.admission.release, reservation)

    async def hold(size: int) -> None:
        service.admission.count_upload(reservation, size * copies)
        await _reserve(context, size * copies - context.job.held, settings.timeout)

    received = await upload.receive(request, settings.max_upload_mb, settings.timeout, hold)
    encoding = request.headers.get("content-encoding", "identity").lower()

    def unpack() -> SegmentRequest[bytes]:
        with received:  # Closing it leaves only the image waiting in the queue.
            body = received.getvalue()
        if encoding != "identity":
            body = upload.inflate(
                body, encoding, settings.max_upload_mb, lambda size: context.reserve(size * copies)
            )
        if not bare:
            context.reserve(bodies.wide_text_bytes(body))
        segment_request = read(body)
        if not known:
            service.admission.enter_queue(reservation, state.model)
        return segment_request

    service.admission.end_upload(reservation)
    if known:
        service.admission.enter_queue(reservation, known)
    task = SegmentTask(unpack, settings, context, settings.max_response_mb)
    outcome = await _result(request, service.scheduler.submit(task), context, settings.timeout)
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
