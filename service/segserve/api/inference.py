"""The one inference handler, which every protocol calls: admit, receive, run, answer."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Future
from urllib.parse import quote

from starlette.requests import Request
from starlette.responses import Response

from segserve.api.http import bodies, upload
from segserve.api.service import state_of
from segserve.context import RequestContext
from segserve.errors import Busy, ClientGone, DeadlinePassed
from segserve.models.model import Model
from segserve.pipeline.task import Outcome, SegmentRequest, SegmentTask

_COPIES = 3  # While it is unpacked, an upload is held as sent, as parsed and as decoded.


def model_for(request: Request, name: str | None) -> Model:
    state = state_of(request)
    state.model = state.service.registry.entry(name).name
    return state.service.registry.get(state.model)


async def answer(
    request: Request, read: Callable[[bytes], SegmentRequest[bytes]], bare: bool = False
) -> Response:
    """`read` runs on a worker thread. `bare` says that the body is the image itself."""
    state = state_of(request)
    service, settings = state.service, state.service.settings
    declared = int(request.headers.get("content-length", "").lstrip("0") or 0)
    upload.check_size(declared, settings.max_upload_mb)
    copies = 1 if bare else _COPIES
    reservation = service.admission.admit(declared * copies)
    state.held.callback(service.admission.release, reservation)
    context = state.context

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
        return read(body)

    service.admission.enter_queue(reservation)
    task = SegmentTask(unpack, settings, context, settings.max_response_mb)
    outcome = await _result(request, service.scheduler.submit(task), context, settings.timeout)
    service.admission.release(reservation)  # The upload is gone, though the reply is still to send.
    state.seconds = context.seconds
    service.admission.record(sum(state.seconds.values()) - state.seconds["queue"])
    timings = (f"{stage};dur={seconds * 1000:.2f}" for stage, seconds in state.seconds.items())
    headers = {"X-Model": quote(state.model, safe=""), "Server-Timing": ", ".join(timings)}
    headers |= {"X-Tiled": "true"} if outcome.tiled else {}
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
