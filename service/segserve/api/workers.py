"""Several server processes on one port, under uvicorn's supervisor."""

import logging
import math
import multiprocessing
import os
import signal
import socket
import sys
import threading
import time
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from fastapi import FastAPI
from uvicorn.config import STARTUP_FAILURE, Config
from uvicorn.server import HANDLED_SIGNALS
from uvicorn.supervisors import Multiprocess

from segserve import logs
from segserve.api import server
from segserve.api.app import make_app
from segserve.dataplane.plane import DataPlane
from segserve.errors import SegserveError, SetupError
from segserve.models.store import Store, provider_for
from segserve.runtime import providers
from segserve.settings import Settings
from segserve.system.allocator import resident_memory, tune_process
from segserve.system.limits import MB

log = logging.getLogger(__name__)
_TRACKER_BYTES = 16 * MB  # multiprocessing starts one small process of its own.
_PING_SECONDS = 60  # A worker that does not answer the supervisor for this long is replaced.
_TICK_SECONDS = 0.2
_RETRY_SECONDS = 2
_STOP = "stop"  # A file of this name in the shared folder tells the workers to stop.


class _Supervisor(Multiprocess):
    def __init__(self, config: Config, listeners: list[socket.socket], shared: Path) -> None:
        super().__init__(config, listeners)
        self._shared = shared
        self.start_failed = False

    def keep_subprocess_alive(self) -> None:
        # With the worker's end of its pipe open here, a ping would wait for a worker that has died.
        for worker in self.processes:
            worker.child_conn.close()
        was_stopping = self.should_exit.is_set()
        super().keep_subprocess_alive()
        # Exit codes cannot tell this later: on Windows, a worker that is stopped gives the same one.
        self.start_failed = self.should_exit.is_set() and not was_stopping

    def terminate_all(self) -> None:
        # While this copy of the socket is open, connections queue that no worker will accept.
        for listener in self.sockets:
            listener.close()
        if sys.platform == "win32":
            # uvicorn would send Ctrl+Break, which needs a console and reaches every program on it.
            (self._shared / _STOP).touch()
        else:
            super().terminate_all()

    def handle_ttin(self) -> None:
        """The number of workers is fixed, since the memory limit has been shared out."""

    handle_ttou = handle_hup = handle_ttin


def serve(settings: Settings) -> None:
    store = Store.to_serve(settings)
    provider = providers.resolve(settings.provider)
    listeners, settings = server.listen(settings)
    with _shared_folder() as shared:
        # prometheus-client reads this as each worker imports it.
        os.environ["PROMETHEUS_MULTIPROC_DIR"] = shared
        app = partial(_start_worker, store, _share_of(settings), Path(shared))
        config = server.configure(
            app,
            settings,
            factory=True,
            workers=settings.workers,
            timeout_worker_healthcheck=_PING_SECONDS,
        )
        supervisor = _Supervisor(config, listeners, Path(shared))
        server.announce(settings, store, provider)
        supervisor.run()
    if supervisor.start_failed:
        raise SetupError("a worker could not start; its reason is above")
    log.info("stopped")


def _shared_folder() -> TemporaryDirectory[str]:
    try:
        return TemporaryDirectory(prefix="segserve-")
    except OSError:
        raise SetupError(
            "workers share their metrics through a temporary folder, and none can be written; "
            "mount one at /tmp (with Docker, --tmpfs /tmp), set TMPDIR, or use --workers 1"
        ) from None


def _share_of(settings: Settings) -> Settings:
    """Return the settings for one worker's part of the cores, the memory and the queue."""
    count = settings.workers
    memory = settings.max_memory_mb - (resident_memory() + _TRACKER_BYTES) / MB
    share = {
        "threads": max(1, settings.threads // count),
        "max_memory_mb": max(1, memory / count),
        "max_queue": math.ceil(settings.max_queue / count),
    }
    return settings.model_copy(update=share)


def _start_worker(store: Store, settings: Settings, shared: Path) -> FastAPI:
    """uvicorn calls this in each new process, and accepts connections once it returns."""
    logs.configure(settings)
    tune_process()
    peers_loading = _FirstScans(shared, settings.workers)
    replacement = not peers_loading()
    try:
        plane = DataPlane(store, settings, provider_for(settings))
        app = make_app(plane)
    except (SegserveError, OSError) as error:
        log.error(
            "a worker, with %.0f MB of the memory, cannot start: %s", settings.max_memory_mb, error
        )
        if not replacement:
            sys.exit(STARTUP_FAILURE)  # This status stops the other workers too.
        time.sleep(_RETRY_SECONDS)
        sys.exit(1)
    stopping = threading.Event()
    for number in HANDLED_SIGNALS:
        signal.signal(number, partial(_on_signal, stopping, signal.getsignal(number)))
    plane.draining = stopping.is_set
    plane.peers_loading = peers_loading
    server.start_loading(plane)
    threading.Thread(target=_report_and_watch_supervisor, args=(plane, shared), daemon=True).start()
    # The other workers are serving, so this one takes no requests until it can answer them.
    while replacement and plane.why_unready and not stopping.wait(0.05):
        pass
    return app


def _on_signal(stopping: threading.Event, uvicorns_own: Any, *details: Any) -> None:
    stopping.set()
    uvicorns_own(*details)


class _FirstScans:
    """Whether any of the first workers has yet to finish its first scan."""

    def __init__(self, shared: Path, workers: int) -> None:
        self._shared = shared
        self._workers = workers
        self._loading = True

    def __call__(self) -> bool:
        if self._loading:
            self._loading = len(list(self._shared.glob("*.scanned"))) < self._workers
        return self._loading


def _report_and_watch_supervisor(plane: DataPlane, shared: Path) -> None:
    """Share this worker's state with the others, and stop it when the supervisor stops or dies."""
    supervisor = multiprocessing.parent_process()
    marked = False
    assert supervisor
    while supervisor.is_alive() and not (shared / _STOP).exists():
        if plane.draining():
            plane.registry.stop()
        if plane.registry.scanned and not marked:
            (shared / f"{os.getpid()}.scanned").touch()
            marked = True
        plane.metrics.update_gauges()
        time.sleep(_TICK_SECONDS)
    plane.registry.stop()
    signal.raise_signal(signal.SIGTERM)  # On Windows, os.kill would cut its requests short.
