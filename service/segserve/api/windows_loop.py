"""The server's event loop on Windows, which has no uvloop.

Neither of asyncio's own loops will do. The selector loop crashes at 512 connections. The proactor
loop closes its listener for good if a client gives up while it is being accepted, and it cannot
share a listener between workers. So this is the proactor loop, with its accepting done on threads.
"""

import asyncio
import select
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

_POLL_SECONDS = 0.2  # A thread learns this soon that its listener has been closed.


class _Connection(socket.socket):
    """The proactor loop would leak a connection that fails to shut down, as one that was reset does."""

    def shutdown(self, how: int) -> None:
        with suppress(OSError):
            super().shutdown(how)


def next_connection(listener: socket.socket) -> tuple[socket.socket, object]:
    """Wait for a client. This raises once the listener is closed."""
    while True:
        select.select([listener], [], [], _POLL_SECONDS)
        # Nobody may have come, another worker may have been quicker, or the client may have left.
        with suppress(BlockingIOError, ConnectionError):
            accepted, address = listener.accept()
            connection = _Connection(accepted.family, fileno=accepted.detach())
            connection.setblocking(False)
            return connection, address


if sys.platform == "win32":
    _threads = ThreadPoolExecutor(thread_name_prefix="accept")

    class _Proactor(asyncio.IocpProactor):
        def accept(self, listener: socket.socket) -> asyncio.Future[tuple[socket.socket, object]]:
            return asyncio.get_running_loop().run_in_executor(_threads, next_connection, listener)

    def new_loop() -> asyncio.AbstractEventLoop:
        return asyncio.ProactorEventLoop(_Proactor())
