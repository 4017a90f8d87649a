"""Adds to uvicorn's WebSocket what it lacks: counted uploads, flow control, and a gentle shutdown."""

import asyncio
from typing import Any

from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol
from websockets.protocol import State

from segserve.system.limits import MB

# These are our own ASGI messages.
RECEIVING = "segserve.receiving"
"""To the application: a message has reached `size` bytes, and is not yet whole."""
DRAIN = "segserve.drain"
"""To the application: the server is stopping, so send the replies that are owed, and close."""
REPLY = "segserve.reply"
"""From the application: send `body` as one message, which `is_text` or is not."""
_STEP = MB // 4  # An unfinished message is reported each time that it has grown by this much.


class WebSocketConnection(WebSocketsSansIOProtocol):
    """A WebSocket that holds little that the application does not know of."""

    def __init__(self, timeout: float, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._timeout = timeout
        self._unfinished = self._reported = 0
        self._stall_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self.transport.set_write_buffer_limits(0)  # Writable then means that all has been sent.

    def connection_lost(self, exc: Exception | None) -> None:
        self.resume_writing()
        super().connection_lost(exc)
        self.conn.reader.buffer.clear()  # The parser is in a cycle, which is freed much later.

    def _tell(self, message: dict[str, Any]) -> None:
        self.queue.put_nowait(message)  # type: ignore[arg-type]

    def data_received(self, data: bytes) -> None:
        if self.close_sent and (self._reported or self.conn.parser_exc):
            # Closing with an upload unread would reset the connection, and lose the close code.
            self.conn.reader.buffer.clear()
            self.frames = []
            self.transport.write_eof()
            return
        self._unfinished += len(data)
        super().data_received(data)
        if not self.frames:
            self._unfinished = len(self.conn.reader.buffer)
        if self._unfinished >= self._reported + _STEP:
            self._reported = self._unfinished
            if not self.close_sent:
                self._tell({"type": RECEIVING, "size": self._unfinished})
                self.read_paused = True
                self.transport.pause_reading()

    def send_receive_event_to_app(self) -> None:
        self._unfinished = self._reported = 0
        if self.curr_msg_data_type == "text":  # Text is refused whatever it says.
            self.frames = [b""]
        super().send_receive_event_to_app()

    def handle_parser_exception(self) -> None:
        """Send the parser's close code, as for a message that is too large, and let the client read it."""
        self._tell({"type": "websocket.disconnect"})
        self.transport.write(b"".join(self.conn.data_to_send()))
        self.transport.write_eof()
        self.close_sent = True
        self.stop_keepalive()
        self.close_timer = self.loop.call_later(self.close_timeout, self.transport.close)

    def handle_ping(self) -> None:
        if self.writable.is_set():
            super().handle_ping()
        else:  # Pongs would pile up for a client that does not read.
            self.conn.data_to_send()

    def pause_writing(self) -> None:
        self._stall_timer = self.loop.call_later(self._timeout, self.transport.abort)
        super().pause_writing()

    def resume_writing(self) -> None:
        if self._stall_timer:
            self._stall_timer.cancel()
        super().resume_writing()

    def shutdown(self) -> None:
        if self.close_sent:
            super().shutdown()
        else:
            self.close_timeout = 1.0
            self._tell({"type": DRAIN})

    async def send(self, message: Any) -> None:
        if message["type"] == REPLY:
            await self._send_in_parts(memoryview(message["body"]), message["is_text"])
        elif not (self.close_sent or self.transport.is_closing()):
            await super().send(message)

    async def _send_in_parts(self, body: memoryview, is_text: bool) -> None:
        """Send a megabyte at a time, or the transport would copy all that a slow client has not read."""
        begin = self.conn.send_text if is_text else self.conn.send_binary
        deadline = self.loop.call_later(self._timeout, self.transport.abort)
        try:
            for start in range(0, len(body), MB):
                if self.conn.state is not State.OPEN or self.transport.is_closing():
                    return
                send = self.conn.send_continuation if start else begin
                send(bytes(body[start : start + MB]), fin=start + MB >= len(body))
                self.transport.write(b"".join(self.conn.data_to_send()))
                await self.writable.wait()
        finally:
            deadline.cancel()
