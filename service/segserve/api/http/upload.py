"""A request's body, read into memory within the limits."""

import asyncio
import io
import zlib
from collections.abc import Awaitable, Callable

from starlette.requests import Request

from segserve.errors import ClientGone, Malformed, OverLimit, StalledUpload, quoted
from segserve.system.limits import MB

STALL_SECONDS = 20


def check_size(size: int, limit_mb: float, subject: str = "the upload") -> None:
    if size > limit_mb * MB:
        raise OverLimit(
            "upload_too_large",
            f"{subject} is over the limit of {limit_mb:g} MB (max_upload_mb); send a smaller file",
        )


async def receive(
    request: Request, limit_mb: float, timeout: float, hold: Callable[[int], Awaitable[None]]
) -> io.BytesIO:
    """Read the body. `hold` is told the size so far, and may refuse it or wait for the memory."""
    body = io.BytesIO()
    loop = asyncio.get_running_loop()
    deadline = loop.time() + timeout
    pause = min(timeout, STALL_SECONDS)
    while True:
        try:
            async with asyncio.timeout_at(min(deadline, loop.time() + pause)):
                message = await request.receive()
        except TimeoutError:
            raise StalledUpload(
                f"the upload stalled after {body.tell()} bytes; it may take {timeout:g} s (timeout), "
                f"with no pause over {pause:g} s"
            ) from None
        if message["type"] == "http.disconnect":
            raise ClientGone("the client left during its upload")
        size = body.tell() + len(message["body"])
        check_size(size, limit_mb)
        await hold(size)
        body.write(message["body"])
        if not message.get("more_body"):
            return body


def inflate(data: bytes, encoding: str, limit_mb: float, reserve: Callable[[int], None]) -> bytes:
    """Undo a Content-Encoding, a megabyte at a time. `reserve` is told the size of each part."""
    if encoding not in ("gzip", "deflate"):
        raise Malformed(
            f"Content-Encoding {quoted(encoding)} is not read; use gzip, deflate or none"
        )
    inflater = zlib.decompressobj(32 + zlib.MAX_WBITS)
    body = io.BytesIO()
    source = io.BytesIO(data)
    try:
        while not inflater.eof:
            packed = inflater.unconsumed_tail or source.read(MB)
            part = inflater.decompress(packed, MB)
            reserve(len(part))
            if not body.write(part) and not packed:
                raise zlib.error("it is cut short")
            check_size(body.tell(), limit_mb, "the inflated upload")
    except zlib.error as error:
        raise Malformed(f"the body is not valid {encoding} ({error}); send it whole") from None
    return body.getvalue()
