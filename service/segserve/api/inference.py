"""The one inference handler, which every protocol calls: admit, receive, run, answer."""

import asyncio
from collections.abc import Callable
from urllib.parse import quote

from starlette.requests import Request
from starlette.responses import Response

from segserve.api.http import upload
from segserve.api.service import state_of
from segserve.errors import ClientGone, DeadlinePassed
from segserve.models.model import Model
from segserve.pipeline.task import SegmentRequest
from segserve.scheduling.reservation import Outcome, Reservation

_COPIES = 3  # While it is unpacked, an upload is held as sent, as parsed and as decoded.


def model_for(request: Request, name: str | None) -> Model:
    state = state_of(request)
    state.model = state.service.registry.entry(name).name
    return state.service.registry.get(state.model)


async def answer(
    request: Request, read: Callable[[bytes], SegmentRequest[bytes]], bare: bool = False
) -> Response:
    """`read` runs on the request's own thread. `bare` says that the body is the image itself."""
    state = state_of(request)
    limit, timeout = state.service.settings.max_upload_mb, state.service.settings.timeout
    declared = int(request.headers.get("content-length", "").lstrip("0") or 0)
    upload.check_size(declared, limit)
    copies = 1 if bare else _COPIES
    reservation = Reservation(state.service.admission, declared * copies)
    state.held.callback(reservation.close)

    def hold(size: int) -> None:
        reservation.hold_upload(size * copies)

    received = await upload.receive(request, limit, timeout, hold)
    encoding = request.headers.get("content-encoding", "identity").lower()

    def unpack() -> SegmentRequest[bytes]:
        with received:  # Closing it leaves only the image waiting in the queue.
            body = received.getvalue()
        return read(body if encoding == "identity" else upload.inflate(body, encoding, limit, hold))

    task, reply = await _finish(request, reservation, unpack, timeout)
    state.seconds = reservation.context.seconds
    timings = (f"{stage};dur={seconds * 1000:.2f}" for stage, seconds in state.seconds.items())
    headers = {"X-Model": quote(state.model, safe=""), "Server-Timing": ", ".join(timings)}
    headers |= {"X-Tiled": "true"} if task.plan.tiled else {}
    return Response(reply, 200, headers | task.writer.headers, task.writer.media_type)


async def _finish(
    request: Request,
    reservation: Reservation,
    read: Callable[[], SegmentRequest[bytes]],
    timeout: float,
) -> Outcome:
    work = asyncio.wrap_future(reservation.start(read))
    gone = asyncio.ensure_future(request.receive())  # After the body, only a disconnect can come.
    try:
        await asyncio.wait((work, gone), timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
        if work.done():
            return work.result()
        work.add_done_callback(
            asyncio.Future.exception
        )  # This keeps asyncio from logging the error.
        late = DeadlinePassed(
            f"the request was not done within {timeout:g} s (timeout); send a smaller image, ask "
            "for less, or try again when the server is less busy"
        )
        reason = ClientGone("the client left") if gone.done() else late
        reservation.cancel(reason)
        raise reason
    finally:
        gone.cancel()
