"""Adds to uvicorn's connection the limits that it lacks: on headers, and on stalled clients."""

import asyncio
from typing import Any

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from segserve.api.http.upload import STALL_SECONDS

_MOST_HEADER_BYTES = 1 << 16
UNTIL_LOST = "segserve.until_lost"
"""A key of the scope. Unlike `receive`, its function waits for the client to leave and reads no body."""


class Connection(HttpToolsProtocol):
    """An HTTP/1.1 connection that is dropped if its headers are too long or it stalls."""

    def __init__(self, timeout: float, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._timeout = timeout
        self._header_bytes = self._unparsed_bytes = 0
        self._timer: asyncio.TimerHandle | None = None
        self._lost = asyncio.Event()

    def _abort_after(self, seconds: float) -> None:
        self._timer = self._timer or self.loop.call_later(seconds, self.transport.abort)

    def _cancel_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._abort_after(min(self._timeout, STALL_SECONDS))

    def connection_lost(self, exc: Exception | None) -> None:
        self._cancel_timer()
        self._lost.set()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        # The parser keeps a header or a trailer to itself until its line ends.
        if self._unparsed_bytes > _MOST_HEADER_BYTES:
            self.transport.abort()
            return
        self._unparsed_bytes += len(data)
        if self.cycle is None or self.cycle.response_complete:  # A request's headers come next.
            self._abort_after(min(self._timeout, STALL_SECONDS))
        self._unset_keepalive_if_required()
        while data:
            data = self._parse(data)

    def _parse(self, data: bytes) -> bytes:
        """Returns the bytes that must be parsed again."""
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserError:
            self.send_400_response("Invalid HTTP request received.")
        except httptools.HttpParserUpgrade as upgrade:
            if self._opens_stream():
                self.scope["method"] = self.parser.get_method().decode()
                self.handle_websocket_upgrade()
                return b""
            # Java's client offers HTTP/2 unasked, and the parser skips the body of any such request.
            if self._offers_upgrade():
                head = self._head_without_upgrade()
                self.parser = httptools.HttpRequestParser(self)
                self.parser.set_dangerous_leniencies(lenient_data_after_close=True)
                return head + data[upgrade.args[0] :]
        return b""

    def _offers_upgrade(self) -> bool:
        return self.parser.should_upgrade() and any(name == b"upgrade" for name, _ in self.headers)

    def _opens_stream(self) -> bool:
        """Whether the upgrade is to a WebSocket at the one path that has any."""
        is_idle = self.cycle is None or self.cycle.response_complete
        is_stream = self.url.isascii() and self.url.partition(b"?")[0] == b"/stream"
        return is_idle and is_stream and self._should_upgrade()

    def _head_without_upgrade(self) -> bytes:
        version = self.parser.get_http_version().encode()
        lines = [b"%s %s HTTP/%s" % (self.parser.get_method(), self.url, version)]
        lines += [b"%s: %s" % header for header in self.headers if header[0] != b"upgrade"]
        return b"\r\n".join(lines) + b"\r\n\r\n"

    def on_url(self, url: bytes) -> None:
        self._header_bytes += len(url)
        super().on_url(url)

    def on_header(self, name: bytes, value: bytes) -> None:
        self._header_bytes += len(name) + len(value) + len(b": \r\n")
        super().on_header(name, value)

    def on_headers_complete(self) -> None:
        if self._header_bytes > _MOST_HEADER_BYTES:
            raise OverflowError  # This stops the parser, and uvicorn calls send_400_response.
        self._unparsed_bytes = 0
        self._cancel_timer()
        self.scope[UNTIL_LOST] = self._lost.wait  # type: ignore[literal-required]
        if not self._offers_upgrade():
            super().on_headers_complete()

    def on_message_complete(self) -> None:
        self._header_bytes = 0
        if not self._offers_upgrade():
            super().on_message_complete()

    def send_400_response(self, msg: str) -> None:
        too_long = self._header_bytes > _MOST_HEADER_BYTES
        super().send_400_response("The URL and the headers are over 64 KB." if too_long else msg)

    def on_body(self, body: bytes) -> None:
        self._unparsed_bytes = 0
        super().on_body(body)

    def pause_writing(self) -> None:
        # Closing waits for the buffer to empty, which it never does for a client that will not read.
        self._abort_after(self._timeout)
        super().pause_writing()

    def resume_writing(self) -> None:
        self._cancel_timer()
        super().resume_writing()
