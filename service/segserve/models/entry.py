"""The server's record of one model in the store, and of each of its versions."""

from concurrent.futures import Future
from dataclasses import dataclass, field
from pathlib import Path
from time import monotonic
from typing import Any

from segserve.context import RequestContext
from segserve.models import watch
from segserve.models.model import Model
from segserve.models.versions import Location

_FIRST_RETRY, _LONGEST_RETRY = 2.0, 300.0


@dataclass(eq=False)
class Version:
    """One version: its model, if it is loaded, and its last load. The registry's lock guards it."""

    location: Location
    model: Model | None = None
    error: str | None = None
    """Why the last load failed. An earlier model, if there is one, goes on serving."""
    weights: tuple[Path, ...] = ()
    """The files of external weights that its graph named at the last load."""
    seen: watch.Snapshot | None = None
    tried: watch.Stats | None = None
    """The files as the last load found them."""
    load: RequestContext | None = None
    waiting: list[Future[None]] = field(default_factory=list)
    """One for each request that waits for a load to end."""
    users: int = 0
    last_used: float | None = None
    """When a request last asked for it by its number."""
    retry_at: float = 0
    _back_off: float = 0

    @property
    def state(self) -> str:
        return "ready" if self.model else "failed" if self.error else "loading"

    @property
    def retry_is_due(self) -> bool:
        return bool(self.error) and monotonic() > self.retry_at

    def snapshot(self) -> watch.Snapshot:
        return watch.snapshot(self.location, self.weights)

    def fail(self, error: str, files: watch.Stats) -> None:
        """The load will be tried again, less and less often, since its cause may pass."""
        again = bool(self.error) and self.tried == files
        self._back_off = min(2 * self._back_off, _LONGEST_RETRY) if again else _FIRST_RETRY
        self.error, self.tried, self.retry_at = error, files, monotonic() + self._back_off

    def close(self) -> None:
        """Its memory is freed when the last request that holds the model ends."""
        self.model = self.tried = self.last_used = None

    def describe(self) -> dict[str, Any]:
        model, about = self.model, {"state": self.state, "error": self.error}
        return about | {"version": self.location.version} | (model.describe() if model else {})


@dataclass(eq=False)
class Entry:
    """One folder of the store. `versions` is always replaced whole, so readers need no lock."""

    name: str
    versions: dict[int, Version] = field(default_factory=dict)
    wanted: Version | None = None
    """The version that the folder says should answer to the bare name."""
    serving: Version | None = None
    """The version that does. It gives way once `wanted` has loaded."""
    folder_error: str | None = None

    @property
    def model(self) -> Model | None:
        return self.serving.model if self.serving else None

    @property
    def error(self) -> str | None:
        return self.folder_error or (self.wanted.error if self.wanted else None)

    @property
    def state(self) -> str:
        return "ready" if self.model else "failed" if self.error else "loading"

    @property
    def every_version(self) -> list[Version]:
        """With the one that serves, even if its folder has gone."""
        return list(dict.fromkeys(filter(None, (*self.versions.values(), self.serving))))

    def describe(self, version: Version | None = None) -> dict[str, Any]:
        shown = version or self.serving or self.wanted
        about = {"name": self.name, "versions": list(self.versions)}
        about |= shown.describe() if shown else {}
        return about if version else about | {"state": self.state, "error": self.error}
