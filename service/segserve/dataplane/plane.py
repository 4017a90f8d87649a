"""The long-lived parts of a server, which know nothing of how requests reach it."""

import hmac
from collections.abc import Callable, Iterable

from segserve.dataplane.metrics import Metrics
from segserve.dataplane.stream_limits import StreamLimits
from segserve.errors import SetupError, Unauthorized
from segserve.imaging.io import formats
from segserve.models.registry import Registry
from segserve.models.store import Store
from segserve.runtime import device
from segserve.runtime.providers import Provider
from segserve.scheduling.admission import AdmissionController
from segserve.scheduling.scheduler import Scheduler
from segserve.settings import Settings
from segserve.system.limits import MB

# Where models come and go, the process was measured to take a few MB more than they count for.
_TURNOVER_BYTES = 12 * MB


class DataPlane:
    """A server's models, scheduler, queue and metrics. A transport opens a `Call` for each request."""

    def __init__(self, store: Store, settings: Settings, provider: Provider) -> None:
        self.settings = settings
        # A request may come when no file can be opened, so it must not be the first to import these.
        # They come before the budget, which counts the process at its present size.
        for name in formats.FORMATS:
            formats.plugin(name)
        self.scheduler = Scheduler.of_process(settings, provider.is_device)
        if settings.on_demand:
            self.scheduler.memory.add_permanent("turnover", _TURNOVER_BYTES)
        self.admission = AdmissionController(self.scheduler, settings)
        if self.admission.shortage:
            raise SetupError(self.admission.shortage)
        self.registry = Registry(store, settings, provider, self.scheduler)
        self.streams = StreamLimits(self.scheduler, settings)
        self.metrics = Metrics(self.registry, self.scheduler, among_workers=settings.workers > 1)
        self.draining: Callable[[], bool] = lambda: False
        self.peers_loading: Callable[[], bool] = lambda: False

    def check_key(self, offered: Iterable[bytes], advice: str) -> None:
        """Raise if a key is set and none of these is it. `advice` tells the client how to send one."""
        if not self.settings.api_key:
            return
        wanted = self.settings.api_key.get_secret_value().encode()
        if not any(hmac.compare_digest(key, wanted) for key in offered):
            raise Unauthorized(f"the API key is missing or wrong; {advice}")

    @property
    def why_dead(self) -> str | None:
        """Why the process must be restarted, if a device has hung or failed."""
        hung = device.why_hung(self.settings.load_timeout)
        if hung:
            return hung
        for network in self.registry.networks:
            if network.device_error:
                return network.device_error
        return None

    @property
    def why_unready(self) -> str | None:
        """Why the server should be sent no requests now, if there is a reason."""
        if self.draining():
            return "the server is shutting down"
        if not self.registry.scanned or self.peers_loading():
            return "models are still loading"
        unready = self.registry.unready()
        if unready:
            states = (
                f"{name} is {state.replace('loading', 'still loading')}"
                for name, state in unready.items()
            )
            return f"of the required models, {', '.join(states)}; see /models"
        if not self.registry.can_serve:
            return "no model is ready; see /models"
        return self.why_dead or self.admission.shortage
