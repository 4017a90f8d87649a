"""The state that routes share: the service's, and each request's."""

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field
from functools import cached_property
from typing import TypeVar

from starlette.requests import Request

from segserve.api.metrics import Metrics
from segserve.context import RequestContext
from segserve.errors import ClientGone
from segserve.models.registry import Registry
from segserve.runtime import device
from segserve.scheduling.admission import AdmissionController
from segserve.scheduling.scheduler import Scheduler
from segserve.scheduling.timeline import Timeline
from segserve.settings import Settings
from segserve.tracing import Tracer

T = TypeVar("T")


@dataclass
class Service:
    """The long-lived objects that every route shares."""

    settings: Settings
    registry: Registry
    scheduler: Scheduler
    admission: AdmissionController
    metrics: Metrics
    tracer: Tracer | None = None
    draining: Callable[[], bool] = lambda: False
    peers_loading: Callable[[], bool] = lambda: False

    @property
    def why_dead(self) -> str | None:
        failures = (network.device_error for network in self.registry.networks)
        return device.why_hung(self.settings.load_timeout) or next(filter(None, failures), None)

    @property
    def why_unready(self) -> str | None:
        if self.draining():
            return "the server is shutting down"
        if not self.registry.scanned or self.peers_loading():
            return "models are still loading"
        if unready := self.registry.unready():
            states = (
                f"{name} is {state.replace('loading', 'still loading')}"
                for name, state in unready.items()
            )
            return f"of the required models, {', '.join(states)}; see /models"
        if not self.registry.models:
            return "no model is ready; see /models"
        return self.why_dead or self.admission.shortage


@dataclass
class RequestState:
    """What the middleware and the routes know of one HTTP request."""

    service: Service
    id: str
    model: str = ""
    """This labels metrics, so it is never a name that only the client knows."""
    version: int | None = None
    fingerprint: str = ""
    seconds: dict[str, float] = field(default_factory=dict)
    log_id: str | None = None
    """The client's own id, for the protocols that echo one."""
    held: ExitStack = field(default_factory=ExitStack)
    """The request's reservations, which are released once the reply has been sent."""
    timeline: Timeline = field(default_factory=Timeline)
    _ended: bool = False
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def hold(self, resource: AbstractContextManager[T]) -> T:
        """Add to `held` from a worker thread, which may outlive the request."""
        with self._lock:
            if self._ended:
                raise ClientGone("the request has ended")
            return self.held.enter_context(resource)

    def end(self) -> None:
        with self._lock:
            self._ended = True
        self.held.close()

    @cached_property
    def context(self) -> RequestContext:
        context = self.held.enter_context(RequestContext(self.service.scheduler))
        context.job.timeline = self.timeline
        return context


def state_of(request: Request) -> RequestState:
    state: RequestState = request.scope["segserve"]
    return state


def service_of(request: Request) -> Service:
    return state_of(request).service
