"""The process: listen at once, load in the background, and drain on SIGTERM."""

import gc
import logging
import os
import re
import signal
import socket

import uvicorn
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from segserve.api.app import make_app
from segserve.api.metrics import Metrics
from segserve.api.service import Service
from segserve.errors import SetupError
from segserve.models.registry import Registry
from segserve.models.store import Store
from segserve.pipeline import rehearse
from segserve.resources import MB
from segserve.runtime.session import working_provider
from segserve.scheduler import Scheduler
from segserve.settings import Settings

log = logging.getLogger(__name__)
_BACKLOG, _ACCEPTS = 2048, 16
_KEEP_ALIVE = 75  # seconds; longer than proxies keep theirs, so that they close first
_H2C = re.compile(rb"\r\nupgrade: *h2c(?=\r\n)", re.IGNORECASE)


class _Connection(HttpToolsProtocol):
    _head_bytes = 0

    def data_received(self, data: bytes) -> None:
        if self.cycle is None or not self.cycle.more_body:  # a request's head comes next
            if self._head_bytes > MB // 16:
                self.send_400_response("The request's headers are too long.")
                return
            self._head_bytes += len(data)
            # Java's client offers HTTP/2 unasked, and the parser would then skip the body.
            if offer := _H2C.search(data, 0, data.find(b"\r\n\r\n") + 2):
                data = data[: offer.start()] + data[offer.end() :]
        super().data_received(data)

    def on_headers_complete(self) -> None:
        self._head_bytes = 0
        super().on_headers_complete()


def _listen(settings: Settings) -> socket.socket:
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    try:
        return socket.create_server((settings.host, settings.port), family=family, backlog=_BACKLOG)
    except (OSError, TypeError) as error:
        code = getattr(error, "errno", None) or 0
        raise SetupError(
            f"cannot listen on {settings.host}:{settings.port} "
            f"({os.strerror(code) if code > 0 else 'no such address'}); choose another --host or --port"
        ) from None


def serve(settings: Settings) -> None:
    store, provider = Store.of(settings), working_provider(settings.provider)
    listener = _listen(settings)
    registry = Registry(store, settings, provider, rehearse)
    scheduler = Scheduler(
        settings, provider.is_device, lambda: sum(m.network.resident_bytes for m in registry.models)
    )
    service = Service(settings, registry, scheduler, Metrics(registry, scheduler))
    config = uvicorn.Config(
        make_app(service),
        http=_Connection,
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        backlog=_BACKLOG,
        timeout_keep_alive=_KEEP_ALIVE,
        timeout_lame_duck=settings.drain_seconds,  # type: ignore[arg-type]
        timeout_graceful_shutdown=int(2 * settings.timeout) + 1,
    )
    server = uvicorn.Server(config)
    service.draining = lambda: server.should_exit
    # uvicorn raises the signal again once it has stopped; these make that an exit with 0.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: setattr(server, "should_exit", True))

    host = f"[{settings.host}]" if ":" in settings.host else settings.host
    fields = {
        "store": str(store.root),
        "provider": provider.name,
        "threads": settings.threads,
        "max_memory_mb": round(settings.max_memory_mb),
    }
    log.info("listening on http://%s:%d", host, listener.getsockname()[1], extra={"fields": fields})
    gc.freeze()  # what the imports made is permanent, and need not be walked again
    registry.start()
    try:
        # libuv accepts one connection for each socket and turn of its loop, so in a stampede a
        # probe would wait behind hundreds of turns.
        server.run([listener, *(listener.dup() for _ in range(_ACCEPTS - 1))])
    finally:
        registry.stop()
        scheduler.close()
    log.info("stopped")
