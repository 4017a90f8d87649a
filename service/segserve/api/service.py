"""What the routes share: the one service, and what is known of the request in hand."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field

from starlette.requests import Request

from segserve.api.metrics import Metrics
from segserve.models.registry import Registry
from segserve.scheduler import Scheduler
from segserve.settings import Settings


@dataclass
class Service:
    settings: Settings
    registry: Registry
    scheduler: Scheduler
    metrics: Metrics
    draining: Callable[[], bool] = lambda: False

    @property
    def why_dead(self) -> str | None:
        return next(filter(None, (m.network.device_error for m in self.registry.models)), None)

    @property
    def why_unready(self) -> str | None:
        if self.draining():
            return "the server is shutting down"
        if not self.registry.scanned:
            return "models are still loading"
        if not self.registry.models:
            return "no model is ready; see /models"
        return self.why_dead or self.scheduler.shortage


@dataclass
class Visit:
    service: Service
    id: str
    model: str = ""
    """Only ever the name of a model in the store, since it labels metrics."""
    seconds: dict[str, float] = field(default_factory=dict)
    log_id: str | None = None
    """The client's own id, for the protocols that echo one."""
    held: ExitStack = field(default_factory=ExitStack)
    """Let go once the reply has been sent."""


def visit_of(request: Request) -> Visit:
    visit: Visit = request.scope["segserve"]
    return visit


def service_of(request: Request) -> Service:
    return visit_of(request).service
