"""The process: listen at once, load in the background, and drain on SIGTERM."""

import gc
import logging
import signal
import socket
import sys
from functools import partial
from importlib.util import find_spec
from typing import Any

import uvicorn
from uvicorn.server import HANDLED_SIGNALS

from segserve import tracing
from segserve.api.app import make_app
from segserve.api.http.connection import Connection
from segserve.api.http.websocket import WebSocketConnection
from segserve.dataplane.plane import DataPlane
from segserve.errors import SetupError
from segserve.models.store import Store, provider_for
from segserve.runtime.providers import Provider
from segserve.settings import Settings
from segserve.system.limits import MB

log = logging.getLogger(__name__)
_BACKLOG = 2048
_ACCEPTS = 16
_KEEP_ALIVE = 75  # This many seconds is longer than proxies wait, so that they close first.


def listen(settings: Settings) -> tuple[list[socket.socket], Settings]:
    """The listening sockets, and the settings with the ports that they got."""
    first = _bound(settings.host, settings.port, "--port")
    listeners = [first]
    # libuv accepts one connection for each socket and turn of its loop, so in a stampede a probe
    # would wait behind hundreds of turns. Windows has no uvloop, and refuses such copies.
    if find_spec("uvloop"):
        listeners += [first.dup() for _ in range(_ACCEPTS // settings.workers - 1)]
    ports = {"port": first.getsockname()[1]}
    if settings.metrics_port is not None:
        listeners.append(_bound(settings.host, settings.metrics_port, "--metrics-port"))
        ports["metrics_port"] = listeners[-1].getsockname()[1]
    return listeners, settings.model_copy(update=ports)


def _bound(host: str, port: int, flag: str) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=_BACKLOG)
    except (OSError, TypeError) as error:
        cause = "no such address"
        if isinstance(error, OSError) and (error.errno or 0) > 0:
            cause = str(error.strerror).partition(" (while attempting")[0]
        raise SetupError(
            f"cannot listen on {host}:{port} ({cause}); choose another --host or {flag}"
        ) from None


def configure(app: Any, settings: Settings, **more: Any) -> uvicorn.Config:
    return uvicorn.Config(
        app,
        loop="segserve.api.windows_loop:new_loop" if sys.platform == "win32" else "auto",
        http=partial(Connection, settings.timeout),  # type: ignore[arg-type]
        ws=partial(WebSocketConnection, settings.timeout),  # type: ignore[arg-type]
        ws_max_size=int(settings.max_upload_mb * MB),
        ws_per_message_deflate=False,  # Images are compressed already, and it would block the loop.
        lifespan="on" if tracing.wanted() else "off",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        backlog=_BACKLOG,
        timeout_keep_alive=_KEEP_ALIVE,
        timeout_lame_duck=settings.drain_seconds,  # type: ignore[arg-type]
        timeout_graceful_shutdown=int(2 * settings.timeout) + 1,
        **more,
    )


def announce(settings: Settings, store: Store, provider: Provider) -> None:
    host = f"[{settings.host}]" if ":" in settings.host else settings.host
    fields = {
        "store": str(store.root),
        "provider": provider.name,
        "workers": settings.workers,
        "threads": settings.threads,
        "max_memory_mb": round(settings.max_memory_mb),
        "tracing": tracing.wanted(),
    }
    if settings.metrics_port:
        log.info("metrics are at http://%s:%d/metrics", host, settings.metrics_port)
    log.info("listening on http://%s:%d", host, settings.port, extra={"fields": fields})


def start_loading(plane: DataPlane) -> None:
    gc.freeze()  # Imported objects are permanent, so the collector need not walk them.
    plane.registry.start()


def serve(settings: Settings) -> None:
    store = Store.to_serve(settings)
    provider = provider_for(settings)
    listeners, settings = listen(settings)
    plane = DataPlane(store, settings, provider)
    server = uvicorn.Server(configure(make_app(plane), settings))
    plane.draining = lambda: server.should_exit
    # uvicorn raises the signal again once it has stopped; these make that an exit with 0.
    for number in HANDLED_SIGNALS:
        signal.signal(number, lambda *_: setattr(server, "should_exit", True))
    announce(settings, store, provider)
    start_loading(plane)
    try:
        server.run(listeners)
    finally:
        plane.registry.stop()
    log.info("stopped")
