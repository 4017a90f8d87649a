"""The process: listen at once, load in the background, and drain on SIGTERM."""

import gc
import logging
import os
import signal
import socket
from functools import partial

import uvicorn

from segserve.api.app import make_app
from segserve.api.http.connection import Connection
from segserve.api.metrics import Metrics
from segserve.api.service import Service
from segserve.errors import SetupError
from segserve.models.registry import Registry
from segserve.models.store import Store
from segserve.pipeline.warmup import warm_up
from segserve.runtime.providers import Provider
from segserve.runtime.session import working_provider
from segserve.scheduling.admission import AdmissionController
from segserve.scheduling.scheduler import Scheduler
from segserve.settings import Settings

log = logging.getLogger(__name__)
_BACKLOG, _ACCEPTS = 2048, 16
_KEEP_ALIVE = 75  # This many seconds is longer than proxies wait, so that they close first.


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


def make_service(store: Store, settings: Settings, provider: Provider) -> Service:
    scheduler = Scheduler.of_process(settings, provider.is_device)
    registry = Registry(store, settings, provider, scheduler, warm_up)
    admission = AdmissionController(scheduler, settings)
    return Service(settings, registry, scheduler, admission, Metrics(registry, scheduler))


def serve(settings: Settings) -> None:
    store, provider = Store.of(settings), working_provider(settings.provider)
    listener, service = _listen(settings), make_service(store, settings, provider)
    if shortage := service.admission.shortage:
        raise SetupError(shortage)
    registry = service.registry
    config = uvicorn.Config(
        make_app(service),
        http=partial(Connection, settings.timeout),  # type: ignore[arg-type]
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
    gc.freeze()  # Imported objects are permanent, so the collector need not walk them.
    registry.start()
    try:
        # libuv accepts one connection for each socket and turn of its loop, so in a stampede a
        # probe would wait behind hundreds of turns.
        server.run([listener, *(listener.dup() for _ in range(_ACCEPTS - 1))])
    finally:
        registry.stop()
    log.info("stopped")
