"""Flow control for request and reply bodies, so that a slow client cannot hold the server."""

import asyncio
from contextlib import suppress

from starlette.datastructures import Headers
from starlette.types import Message, Receive, Send

from segserve.errors import ClientGone
from segserve.system.limits import MB

_DRAIN_SECONDS = 120
_DRAIN_PAUSE = 5
_BODY = "http.response.body"


class UploadThrottle:
    """Lets a few uploads read in each turn of the event loop, so that turns stay short for probes."""

    def __init__(self) -> None:
        self._places = asyncio.Semaphore(8)

    async def wait(self) -> None:
        async with self._places:
            await asyncio.sleep(0)


class HttpStream:
    """One request's ASGI `receive` and `send`, with flow control and our own headers."""

    def __init__(
        self,
        headers: Headers,
        receive: Receive,
        send: Send,
        request_id: str,
        timeout: float,
        throttle: UploadThrottle,
    ) -> None:
        self._receive = receive
        self._send = send
        self._id = request_id
        self._timeout = timeout
        self._throttle = throttle
        self._unread = "transfer-encoding" in headers or headers.get("content-length", "0") != "0"
        self.status: int | None = None

    async def receive(self) -> Message:
        if self._unread:
            await self._throttle.wait()
        message = await self._receive()
        self._unread = message.get("more_body", False)
        return message

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self.status = message["status"]
            headers = [
                (b"x-request-id", self._id.encode()),
                (b"x-content-type-options", b"nosniff"),
            ]
            if self._unread:
                headers.append((b"connection", b"close"))
            await self._send({**message, "headers": [*message["headers"], *headers]})
        elif len(message.get("body", b"")) <= MB and not self._unread:
            await self._send(message)
        else:
            await self._send_in_parts(message.get("body", b""))
            if not message.get("more_body"):
                await self._drain()
                await self._send({"type": _BODY})

    async def _send_in_parts(self, body: bytes) -> None:
        """Send a megabyte at a time, or the transport would copy all that a slow client has not read."""
        try:
            async with asyncio.timeout(self._timeout):
                for start in range(0, len(body), MB):
                    part = body[start : start + MB]
                    await self._send({"type": _BODY, "body": part, "more_body": True})
        except TimeoutError:
            raise ClientGone("the client stopped reading its reply") from None

    async def _drain(self) -> None:
        """Read the rest of the upload. Closing with it unread would reset the connection, reply and all."""
        with suppress(TimeoutError):
            async with asyncio.timeout(_DRAIN_SECONDS):
                while self._unread:
                    async with asyncio.timeout(min(_DRAIN_PAUSE, self._timeout)):
                        await self.receive()
