"""From a request to a reply, for every protocol: admit, receive, run, answer."""

import asyncio
from collections.abc import Callable
from urllib.parse import quote

from starlette.requests import Request
from starlette.responses import Response

from segserve.api import upload
from segserve.api.service import visit_of
from segserve.errors import ClientGone, DeadlinePassed
from segserve.models.model import Model
from segserve.pipeline import Order
from segserve.ticket import Outcome, Ticket

_COPIES = 3  # of an upload, while it is unpacked: as sent, as parsed and as decoded


def model_for(request: Request, name: str | None) -> Model:
    visit = visit_of(request)
    visit.model = visit.service.registry.entry(name).name
    return visit.service.registry.get(visit.model)


async def answer(
    request: Request, read: Callable[[bytes], Order[bytes]], bare: bool = False
) -> Response:
    """`read` runs on the request's own thread. `bare` says that the body is the image itself."""
    visit = visit_of(request)
    limit, timeout = visit.service.settings.max_upload_mb, visit.service.settings.timeout
    declared = int(request.headers.get("content-length", "").lstrip("0") or 0)
    upload.check_size(declared, limit)
    copies = 1 if bare else _COPIES
    ticket = Ticket(visit.service.scheduler, declared * copies)
    visit.held.callback(ticket.close)

    def hold(size: int) -> None:
        ticket.hold_upload(size * copies)

    received = await upload.receive(request, limit, timeout, hold)
    encoding = request.headers.get("content-encoding", "identity").lower()

    def unpack() -> Order[bytes]:
        with received:  # closed, so that only the image waits in the queue
            body = received.getvalue()
        return read(body if encoding == "identity" else upload.inflate(body, encoding, limit, hold))

    task, reply = await _finish(request, ticket, unpack, timeout)
    visit.seconds = ticket.progress.seconds
    timings = (f"{stage};dur={seconds * 1000:.2f}" for stage, seconds in visit.seconds.items())
    headers = {"X-Model": quote(visit.model, safe=""), "Server-Timing": ", ".join(timings)}
    headers |= {"X-Tiled": "true"} if task.plan.tiled else {}
    return Response(reply, 200, headers | task.writer.headers, task.writer.media_type)


async def _finish(
    request: Request, ticket: Ticket, read: Callable[[], Order[bytes]], timeout: float
) -> Outcome:
    work = asyncio.wrap_future(ticket.start(read))
    gone = asyncio.ensure_future(request.receive())  # after the body, only a disconnect can come
    try:
        await asyncio.wait((work, gone), timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
        if work.done():
            return work.result()
        work.add_done_callback(asyncio.Future.exception)  # nobody is left to hear it
        late = DeadlinePassed(
            f"the request was not done within {timeout:g} s (timeout); send a smaller image, ask "
            "for less, or try again when the server is less busy"
        )
        reason = ClientGone("the client left") if gone.done() else late
        ticket.cancel(reason)
        raise reason
    finally:
        gone.cancel()
