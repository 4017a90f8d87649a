"""Joins HTTP to the data plane. Every protocol's route ends in `answer`."""

from collections.abc import Callable
from urllib.parse import quote

from starlette.requests import Request
from starlette.responses import Response

from segserve.api.http import bodies, upload
from segserve.api.http.connection import UNTIL_LOST
from segserve.dataplane.call import Call, Deferred
from segserve.dataplane.plane import DataPlane
from segserve.pipeline.task import SegmentRequest

_COPIES = 3  # While it is unpacked, an upload is held as sent, as parsed and as decoded.


def call_of(request: Request) -> Call:
    """The call that the middleware opened for this request."""
    call: Call = request.scope["segserve"]
    call.until_lost = request.scope.get(UNTIL_LOST, call.until_lost)
    return call


def plane_of(request: Request) -> DataPlane:
    return call_of(request).plane


def model_headers(call: Call) -> dict[str, str]:
    return {
        "X-Model": quote(call.model_name, safe=""),
        "X-Model-Version": str(call.version),
        "X-Model-Fingerprint": call.fingerprint,
    }


async def answer(
    request: Request,
    read: Callable[[bytes], SegmentRequest[bytes] | Deferred[bytes]],
    bare: bool = False,
) -> Response:
    """Receive the body, run the request that `read` makes of it, and return the reply.

    `read` runs on a worker thread. `bare` says that the body is the image itself.
    """
    call = call_of(request)
    settings = call.plane.settings
    declared = int(request.headers.get("content-length", "").lstrip("0") or 0)
    upload.check_size(declared, settings.max_upload_mb)
    copies = 1 if bare else _COPIES
    call.admit(declared * copies)
    context = call.context
    received = await upload.receive(
        request, settings.max_upload_mb, settings.timeout, lambda n: call.hold_upload(n * copies)
    )
    encoding = request.headers.get("content-encoding", "identity").lower()

    def unpack() -> SegmentRequest[bytes] | Deferred[bytes]:
        with received:  # Closing it leaves only the image waiting in the queue.
            body = received.getvalue()
        if encoding != "identity":
            body = upload.inflate(
                body, encoding, settings.max_upload_mb, lambda size: context.reserve(size * copies)
            )
        if not bare:
            context.reserve(bodies.wide_text_bytes(body))
        return read(body)

    # After the body, the only message that can come is a disconnect.
    outcome = await call.run(unpack, until_gone=request.receive)
    timings = (f"{stage};dur={seconds * 1000:.2f}" for stage, seconds in call.stage_seconds.items())
    headers = model_headers(call) | {"Server-Timing": ", ".join(timings)}
    return Response(outcome.value, 200, headers | outcome.headers, outcome.media_type)
