"""The server's record of one model in the store, and of each of its versions."""

import logging
from concurrent.futures import Future
from dataclasses import dataclass, field
from time import monotonic
from typing import Any

from segserve.context import RequestContext
from segserve.errors import Cancelled
from segserve.models import watch
from segserve.models.fingerprint import Contents, WeightNames
from segserve.models.layout import Layout
from segserve.models.model import Model
from segserve.models.versions import Location

log = logging.getLogger(__name__)
_FIRST_RETRY = 2.0
_LONGEST_RETRY = 300.0


@dataclass(frozen=True)
class LoadedFrom:
    """What a version was loaded from. It outlives the model, so that it can be loaded again."""

    contents: Contents
    own_configs: watch.ConfigValues | None
    """The configs of its numbered folder, if it has one."""
    shared_configs: watch.ConfigValues | None
    """The configs of the model's folder, if they could be read."""


@dataclass(eq=False)
class Version:
    """One version: its model, if it is loaded, and its last load. The registry's lock guards it."""

    location: Location
    model: Model | None = None
    origin: LoadedFrom | None = None
    detached: bool = False
    """Whether the shared configs have been rewritten for another version, so that it keeps its own."""
    error: str | None = None
    """Why the last load failed. An earlier model, if there is one, goes on serving."""
    weights: WeightNames = ()
    """The files of external weights that its graph named at the last load."""
    seen: watch.Snapshot | None = None
    tried: watch.Stats | None = None
    """The files as the last load found them."""
    load: RequestContext | None = None
    waiting: list[Future[None]] = field(default_factory=list)
    """It holds a future for each request that waits for a load to end."""
    users: int = 0
    last_used: float | None = None
    """When a request last asked for it by its number."""
    retry_at: float = 0
    _back_off: float = 0

    @property
    def state(self) -> str:
        if self.model:
            return "ready"
        return "failed" if self.error else "loading"

    @property
    def retry_is_due(self) -> bool:
        return bool(self.error) and monotonic() > self.retry_at

    def snapshot(self) -> watch.Snapshot:
        return watch.snapshot(self.location, self.weights)

    def fail(self, error: str, files: watch.Stats) -> None:
        """Record a failed load. It is tried again, less and less often, since its cause may pass."""
        again = bool(self.error) and self.tried == files
        self._back_off = min(2 * self._back_off, _LONGEST_RETRY) if again else _FIRST_RETRY
        self.error = error
        self.tried = files
        self.retry_at = monotonic() + self._back_off

    def cancel_load(self, reason: str) -> None:
        if self.load:
            self.load.cancel(Cancelled(reason))

    def wake_requests(self) -> None:
        while self.waiting:
            self.waiting.pop().set_result(None)

    def close(self) -> None:
        """Drop the model. Its memory is freed when the last request that holds the model ends."""
        self.model = self.tried = self.last_used = self.error = None

    def describe(self) -> dict[str, Any]:
        model = self.model
        about = {"state": self.state, "error": self.error}
        return about | {"version": self.location.version} | (model.describe() if model else {})


@dataclass(eq=False)
class ModelEntry:
    """One folder of the store. `versions` is always replaced whole, so readers need no lock."""

    name: str
    layout: Layout | None = None
    shared_configs: watch.ConfigValues | None = None
    """What the folder's own configs said when they could last be read."""
    versions: dict[int, Version] = field(default_factory=dict)
    """The versions that a request may name."""
    held_back: dict[int, Version] = field(default_factory=dict)
    wanted: Version | None = None
    """The version that the folder says should answer to the bare name."""
    serving: Version | None = None
    """The version that answers to the bare name now. It gives way once `wanted` has loaded."""

    @property
    def model(self) -> Model | None:
        return self.serving.model if self.serving else None

    @property
    def folder_error(self) -> str | None:
        return self.layout.error if self.layout else None

    @property
    def error(self) -> str | None:
        return self.folder_error or (self.wanted.error if self.wanted else None)

    @property
    def state(self) -> str:
        if self.model:
            return "ready"
        return "failed" if self.error else "loading"

    @property
    def every_version(self) -> list[Version]:
        """Every version, including the one that serves even if its folder has gone."""
        versions = (*self.versions.values(), *self.held_back.values(), self.serving)
        return list(dict.fromkeys(filter(None, versions)))

    def files_of(self, version: Version, own: watch.Stats) -> watch.Stats:
        """All the files whose change makes a version load again."""
        if self.layout and not version.detached:
            return own | self.layout.listing.configs
        return own

    def follow(self, layout: Layout) -> None:
        """Take up what the folder says now."""
        self.layout = layout
        if layout.listing.error:  # Nothing is known of the versions, so they stay as they are.
            for version in self.every_version:
                version.wake_requests()
            return
        records = {version.location.version: version for version in self.every_version}
        versions = {}
        for number, location in layout.listing.versions.items():
            versions[number] = records.get(number) or Version(location)
            versions[number].location = location
        self.versions = {n: v for n, v in versions.items() if n not in layout.held_back}
        self.held_back = {n: v for n, v in versions.items() if n in layout.held_back}
        wanted = None if layout.default is None else versions[layout.default]
        settled = wanted is self.wanted and wanted is self.serving
        self.wanted = wanted
        if layout.values not in (None, self.shared_configs):
            self.shared_configs = layout.values
            self._share_configs(settled)
        for version in records.values():
            if version not in self.versions.values():
                version.cancel_load("it is no longer served")
                version.wake_requests()
                if version is not self.serving:
                    version.close()
        self.promote()

    def _share_configs(self, settled: bool) -> None:
        """An edit of the shared configs during a rollout is meant for the incoming version alone."""
        for version in self.every_version:
            version.cancel_load("its configs have changed")
            origin = version.origin
            if version is self.wanted or not origin or origin.shared_configs == self.shared_configs:
                version.detached = False
            elif not settled and not version.detached:
                version.detached = True
                version.error = None
                # Changes to its own files that came with this edit do not reload it either.
                version.tried = version.snapshot().read if version.model else None
                log.info(
                    "model %s@%d keeps the configs that it was loaded with, until the server "
                    "stops; to keep them for good, put them in its own folder",
                    self.name,
                    version.location.version,
                )

    def promote(self) -> None:
        """Give the bare name to the wanted version, if it has loaded."""
        old = self.serving
        new = self.wanted
        if not (new and new.model) or new is old or self._is_outdated(new):
            return
        self.serving = new
        if old:
            log.info("model %s is now version %d", self.name, new.location.version)
            if old.last_used is None or old not in self.versions.values():
                old.close()

    def _is_outdated(self, version: Version) -> bool:
        """Whether it was loaded on request before the edit of the configs that rolls it out."""
        if version.detached or not version.origin:
            return False
        return version.origin.shared_configs != self.shared_configs

    def describe(self, version: Version | None = None) -> dict[str, Any]:
        shown = version or self.serving or self.wanted
        about = {"name": self.name, "versions": list(self.versions)}
        about |= shown.describe() if shown else {}
        return about if version else about | {"state": self.state, "error": self.error}
