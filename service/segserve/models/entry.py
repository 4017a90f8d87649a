"""The server's record of one model in the store, and of each of its versions."""

import logging
from collections.abc import Iterable
from concurrent.futures import Future
from dataclasses import dataclass, field
from pathlib import Path
from time import monotonic
from typing import Any

from segserve.context import RequestContext
from segserve.errors import Cancelled
from segserve.models import watch
from segserve.models.fingerprint import Contents, WeightNames
from segserve.models.layout import FolderListing, Layout
from segserve.models.model import Model
from segserve.models.versions import Location, version_number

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


@dataclass(frozen=True)
class LostConfigs:
    """Shared configs that were rewritten for another version, before this one was ever loaded."""

    files: frozenset[Path]
    values: watch.ConfigValues | None
    """What the shared configs said until then, if that is known."""


@dataclass(eq=False)
class Version:
    """One version: its model, if it is loaded, and its last load. The registry's lock guards it."""

    location: Location
    model: Model | None = None
    origin: LoadedFrom | None = None
    detached: bool = False
    """Whether the shared configs have been rewritten for another version, so that it keeps its own."""
    lost: LostConfigs | None = None
    error: str | None = None
    """Why the last load failed. An earlier model, if there is one, goes on serving."""
    weights: WeightNames = ()
    """The files of external weights that its graph named at the last load."""
    seen: watch.Snapshot | None = None
    tried: watch.Stats | None = None
    """The files as the last load found them."""
    load: RequestContext | None = None
    last_used: float = 0
    was_named: bool = False
    """Whether a request has asked for it by its number, since it was last closed."""
    is_draining: bool = False
    """Whether new requests wait, so that it can be closed for other work once its own have ended."""
    retry_at: float = 0
    _back_off: float = 0

    @property
    def label(self) -> str:
        """Its name in the scheduler and the memory budget."""
        return f"{self.location.name}@{self.location.version}"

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

    def close(self) -> None:
        """Drop the model. Its memory is freed when the last request that holds the model ends."""
        self.model = None
        self.was_named = self.is_draining = False
        self.retry_at = 0
        if not self.error:
            self.tried = None


@dataclass(eq=False)
class Lease:
    """One request's claim on a model. It waits for the model, and then keeps it from being closed."""

    number: str | None
    """The version that the request names, if it names one."""
    loads: bool = True
    """If not, it only waits until the model's folder has been looked at."""
    is_streaming: bool = False
    model: Model | None = None
    settled: Future[None] = field(default_factory=Future)
    """It is done once the lease has its model, or cannot have it."""

    def __post_init__(self) -> None:
        self.settled.set_running_or_notify_cancel()  # asyncio can then not cancel it.


@dataclass(eq=False)
class ModelEntry:
    """One folder of the store. Its dicts and tuples are replaced whole, so readers need no lock."""

    name: str
    folder: Path
    stays: bool = True
    """Whether the version for its bare name is loaded with no request, and is never closed."""
    required: frozenset[str] = frozenset()
    """The numbers of the versions that stay in the same way."""
    leases: tuple[Lease, ...] = ()
    listed: FolderListing | None = None
    """What the last poll of its folder saw."""
    polled_at: float = 0
    is_removed: bool = False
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
    superseded: Version | None = None
    """`serving`, if another version was wanted by the time it was loaded on demand."""

    @property
    def model(self) -> Model | None:
        """The model that answers to the bare name. A superseded one only stands in for a failure."""
        if self.serving is self.superseded and not self.error:
            return None
        return self.serving.model if self.serving else None

    @property
    def folder_error(self) -> str | None:
        return self.layout.error if self.layout else None

    @property
    def error(self) -> str | None:
        return self.folder_error or (self.wanted.error if self.wanted else None)

    @property
    def state(self) -> str:
        version = self.version_for(None)
        if self.model:
            return "ready"
        if self.folder_error:
            return "failed"
        if version:
            return self.state_of(version)
        return "loading" if self.stays else "idle"

    def state_of(self, version: Version) -> str:
        if version.model:
            return "ready"
        if version.error:
            return "failed"
        return "loading" if version.load or self.needs(version) else "idle"

    @property
    def is_active(self) -> bool:
        """Whether anything of it is loaded or asked for, so that each poll must look at it."""
        if self.stays or self.required or self.leases:
            return True
        return any(version.model or version.load for version in self.every_version)

    @property
    def every_version(self) -> list[Version]:
        """Every version, including the one that serves even if its folder has gone."""
        versions = (*self.versions.values(), *self.held_back.values(), self.serving)
        return list(dict.fromkeys(filter(None, versions)))

    def version_for(self, number: str | None) -> Version | None:
        """The version that would answer a request now, once it is loaded."""
        if number is not None:
            parsed = version_number(number)
            return None if parsed is None else self.versions.get(parsed)
        serving = self.serving
        if self.model:
            return serving
        # A version that has served goes on while the next one fails, even if it was closed meanwhile.
        has_served = serving and serving.origin and self.can_load(serving)
        if has_served and self.wanted and self.wanted.error:
            return serving
        return self.wanted

    def keeps(self, version: Version) -> bool:
        """Whether it is loaded with no request, and is never closed for its memory."""
        if self.stays and version in (self.wanted, self.serving):
            return True
        return str(version.location.version) in self.required

    def can_load(self, version: Version) -> bool:
        is_listed = bool(self.layout and not self.layout.listing.error)
        return is_listed and self.versions.get(version.location.version) is version

    def may_serve(self, version: Version) -> bool:
        """Whether it is worth waiting for. A failed load is not repeated for each request."""
        if version.is_draining or version.load:
            return True
        return self.can_load(version) and (not version.error or version.retry_is_due)

    def is_next(self, version: Version) -> bool:
        """Whether it is to take the bare name over from a model that is loaded."""
        return bool(self.model) and version is self.wanted

    def needs(self, version: Version) -> bool:
        """Whether it should be loaded now, and follow its files."""
        in_use = version.model or self.is_next(version) or self.keeps(version)
        return bool(in_use or version in self.awaited) and self.can_load(version)

    @property
    def waiting(self) -> list[Lease]:
        return [lease for lease in self.leases if not lease.settled.done()]

    @property
    def awaited(self) -> set[Version]:
        versions = (self.version_for(lease.number) for lease in self.waiting if lease.loads)
        return set(filter(None, versions))

    def holders(self, version: Version) -> list[Lease]:
        return [lease for lease in self.leases if lease.model and lease.model is version.model]

    def grant(self, leases: Iterable[Lease]) -> None:
        """Give each of these waiting leases its model, if that is loaded."""
        for lease in leases:
            version = self.version_for(lease.number)
            # A version that was loaded by its number may not have taken the bare name over yet.
            if not (version and version.model and (lease.number or version is self.serving)):
                continue
            if lease.loads:
                if version.is_draining:
                    continue
                lease.model = version.model
                version.last_used = monotonic()
                version.was_named = version.was_named or lease.number is not None
            lease.settled.set_result(None)

    def files_of(self, version: Version, own: watch.Stats) -> watch.Stats:
        """All the files whose change makes a version load again."""
        if self.layout and not version.detached:
            return own | self.layout.listing.configs
        return own

    def follow(self, layout: Layout) -> None:
        """Take up what the folder says now."""
        before = self.layout
        self.layout = layout
        if layout.listing.error:  # Nothing is known of the versions, so they stay as they are.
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
        outgoing = [] if settled or self.stays else [self.wanted, self.serving]
        self.wanted = wanted
        if wanted is self.superseded:
            self.superseded = None
        if not (self.stays or self.serving):
            self.serving = wanted
        if layout.values not in (None, self.shared_configs):
            if before and self.shared_configs:
                edited = before.listing.configs ^ layout.listing.configs
                self.lose_configs(filter(None, outgoing), frozenset(path for path, *_ in edited))
            self.shared_configs = layout.values
            self._share_configs(settled)
        for version in records.values():
            if version not in self.versions.values():
                version.cancel_load("it is no longer served")
                if version is not self.serving:
                    version.close()
        self.promote()

    def lose_configs(self, versions: Iterable[Version], files: frozenset[Path]) -> None:
        """Note that these files were rewritten for the wanted version. Others have no copy of them."""
        for version in versions:
            if version is self.wanted or version.origin:
                continue
            earlier = version.lost or LostConfigs(frozenset(), self.shared_configs)
            version.lost = LostConfigs(earlier.files | files, earlier.values)

    def _share_configs(self, settled: bool) -> None:
        """An edit of the shared configs during a rollout is meant for the incoming version alone."""
        for version in self.every_version:
            version.cancel_load("its configs have changed")
            lost = version.lost
            if lost and (version is self.wanted or lost.values == self.shared_configs):
                version.lost = None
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
            new.last_used = max(new.last_used, old.last_used)
            log.info("model %s is now version %d", self.name, new.location.version)
            if not old.was_named or old not in self.versions.values():
                old.close()

    def _is_outdated(self, version: Version) -> bool:
        """Whether it was loaded on request before the edit of the configs that rolls it out."""
        if version.detached or not version.origin:
            return False
        return version.origin.shared_configs != self.shared_configs

    def describe(self, version: Version | None = None) -> dict[str, Any]:
        shown = version or self.version_for(None)
        about: dict[str, Any] = {"name": self.name, "versions": list(self.versions)}
        if shown:
            model = shown.model
            about |= {"version": shown.location.version} | (model.describe() if model else {})
        if version:
            return about | {"state": self.state_of(version), "error": version.error}
        return about | {"state": self.state, "error": self.error}
