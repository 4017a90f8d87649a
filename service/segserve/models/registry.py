"""The models that are loaded, kept in step with the store, and the one that each name means."""

import logging
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from pathlib import Path
from time import monotonic
from typing import NamedTuple

from segserve.errors import (
    BadOption,
    Cancelled,
    ModelError,
    NotReady,
    UnknownModel,
    printable,
    quoted,
)
from segserve.models.entry import Entry, Version
from segserve.models.model import Model
from segserve.models.reloading import Loader, free_memory, promote
from segserve.models.store import Store, check_name
from segserve.models.versions import (
    Location,
    default_version,
    existing_version,
    find_versions,
    split_name,
)
from segserve.runtime.network import Network
from segserve.runtime.providers import Provider
from segserve.scheduling.scheduler import Scheduler
from segserve.settings import ALL, Settings

log = logging.getLogger(__name__)
_POLL_SECONDS = 1.0
_HEAD_START = 2.0  # A load has this many seconds to itself, before the next one starts beside it.
_STUCK_SECONDS = 4.0  # A first load stops delaying readiness when one run takes longer.


class _Layout(NamedTuple):
    """What a model's folder says of its versions."""

    versions: dict[int, Location]
    default: int | None
    error: str | None = None


class Registry:
    """Polls the store. `entries` is always replaced by a new dict, so readers need no lock."""

    def __init__(
        self, store: Store, settings: Settings, provider: Provider, scheduler: Scheduler
    ) -> None:
        self._store, self._watch, self._scheduler = store, settings.watch, scheduler
        self._loader = Loader(settings, provider, scheduler)
        self._layouts: dict[str, _Layout | None] = {}
        self.entries = {name: Entry(name) for name in store.scan()}
        named = [name for name in settings.required if name != ALL]
        found = self.entries if ALL in settings.required else ()
        self.required = list(dict.fromkeys(filter(None, (store.default, *named, *found))))
        self.known_names = {*self.entries, *self.required}
        """Every name that has been a model's here, or should be."""
        self.scanned = False
        scheduler.memory.evictable = self

    def start(self) -> None:
        threading.Thread(target=self._poll, name="store").start()

    def stop(self) -> None:
        self._loader.stop()

    @property
    def models(self) -> list[Model]:
        """Every version that is loaded."""
        versions = (v for entry in self.entries.values() for v in entry.every_version)
        return list(filter(None, (version.model for version in versions)))

    @property
    def networks(self) -> list[Network]:
        return [network for model in self.models for network in model.predictor.networks]

    @property
    def default(self) -> str | None:
        return self._store.default_among(self.entries)

    def unready(self) -> dict[str, str]:
        """The state of each required model that cannot serve."""
        states = {}
        for name in self.required:
            try:
                entry, version = self.find(name)
            except UnknownModel:
                states[name] = "missing"
                continue
            if not (model := (found := version or entry).model) or model.ambiguity:
                states[name] = "ambiguous" if model else found.state
        return states

    def find(self, text: str | None, number: str | None = None) -> tuple[Entry, Version | None]:
        """The model that a request names, and the version, if it names one by `number` or by @."""
        entries, text = self.entries, text or self.default
        names = ", ".join(entries) or "none"
        if not text and entries:
            raise BadOption(f"say which model to use; the models are: {names}")
        if not text:
            raise NotReady("the store has no models; copy a model folder into it")
        name, number = split_name(text, entries) if number is None else (text, number)
        if not (entry := entries.get(name)):
            raise UnknownModel(f"there is no model {quoted(name)}; the models are: {names}")
        if number is None:
            return entry, None
        if not (versions := entry.versions):
            raise _not_ready(name, entry.error)
        return entry, versions[existing_version(name, number, versions)]

    @contextmanager
    def using(self, entry: Entry, version: Version) -> Iterator[Future[None]]:
        """Keep a version loaded for a block. The future is done once it has loaded, or has failed to."""
        loaded = Future[None]()
        loaded.set_running_or_notify_cancel()
        with self._loader.lock:
            version.users += 1
            version.last_used = monotonic()
            if version.model or (version.error and not version.retry_is_due):
                loaded.set_result(None)
            else:
                version.waiting.append(loaded)
                if not (version.seen and version.seen.arriving):
                    self._loader.start(entry, version)
        try:
            yield loaded
        finally:
            with self._loader.lock:
                version.users -= 1
                if loaded in version.waiting:
                    version.waiting.remove(loaded)

    def get(self, entry: Entry, version: Version | None) -> Model:
        with self._loader.lock:
            if not (model := (version or entry).model):
                raise _not_ready(entry.name, (version or entry).error)
            return model

    @property
    def evictable_bytes(self) -> int:
        return sum(v.model.predictor.resident_bytes for v in self._on_request() if v.model)

    def evict_one(self) -> bool:
        """Close the idle version that was loaded on request and has been unused the longest."""
        with self._loader.lock:
            idle = [v for v in self._on_request() if v.model and not (v.users or v.load)]
            if not idle:
                return False
            oldest = min(idle, key=lambda version: version.last_used or 0)
            oldest.close()
        log.info(
            "model %s@%d is closed, to free memory", oldest.location.name, oldest.location.version
        )
        free_memory()
        return True

    def _on_request(self) -> list[Version]:
        entries = self.entries.values()
        return [v for e in entries for v in e.versions.values() if not self._is_kept(e, v)]

    def _is_kept(self, entry: Entry, version: Version) -> bool:
        named = f"{entry.name}@{version.location.version}"
        return version in (entry.wanted, entry.serving) or named in self.required

    def _poll(self) -> None:
        stopping = self._loader.stopping
        self._refresh()
        while self._first_loads_remain() and not stopping.wait(0.02):
            pass
        self.scanned = True
        if not self.models:
            log.error("no model is ready in %s", self._store.root)
        for name, state in self.unready().items():
            setting = "default_model is" if name == self._store.default else "required_models has"
            log.error(
                "%s %s, which is %s; the models are: %s",
                setting,
                name,
                state,
                ", ".join(self.entries),
            )
        while not stopping.wait(_POLL_SECONDS):
            self._refresh()
            self._recheck_devices()

    def _recheck_devices(self) -> None:
        for network in self.networks:
            network.recheck_device(self._scheduler)

    def _first_loads_remain(self) -> bool:
        now = monotonic()
        loads = ((e.name, v.load) for e in self.entries.values() for v in e.every_version)
        return any(
            name == self.default or now - (load.call_began or now) < _STUCK_SECONDS
            for name, load in loads
            if load
        )

    def _refresh(self) -> None:
        try:
            self._follow_store()
        except (OSError, MemoryError, RuntimeError) as error:
            log.warning("cannot follow the store now, so its models stay as they are: %r", error)

    def _follow_store(self) -> None:
        if self._watch or not all(entry.model for entry in self.entries.values()):
            before, folders = self._layouts, self._store.scan()
            self._layouts = dict.fromkeys(self.entries)
            self._layouts |= {name: _layout(name, folder) for name, folder in folders.items()}
            for name, layout in self._layouts.items():
                # A change counts only once two polls agree on it, since a copy may be under way.
                still = not self.scanned or before.get(name, ()) == layout
                entry = self.entries.get(name)
                if still and (self._watch or (layout and entry and not entry.model)):
                    self._apply(name, layout)
        for entry in self.entries.values():
            for version in entry.versions.values():
                self._follow_version(entry, version)

    def _apply(self, name: str, layout: _Layout | None) -> None:
        with self._loader.lock:
            entry = self.entries.get(name) or Entry(name)
            loaded, before = _loaded(entry), entry.every_version
            self._arrange(entry, layout or _Layout({}, None))
            self.entries = {
                n: e for n, e in (self.entries | {name: entry}).items() if layout or e is not entry
            }
            self.known_names.add(name)
            dropped = not layout or _loaded(entry) < loaded
            for version in set(before) - set(entry.versions.values()):
                while version.waiting:
                    version.waiting.pop().set_result(None)
                if version.load:
                    version.load.cancel(Cancelled("its folder has gone"))
        if not layout:
            log.info("model %s is removed", name)
        del entry, before
        if dropped:
            free_memory()

    def _arrange(self, entry: Entry, layout: _Layout) -> None:
        versions = {}
        for number, location in layout.versions.items():
            versions[number] = entry.versions.get(number) or Version(location)
            versions[number].location = location
        if layout.error and layout.error != entry.folder_error:
            log.error("model %s failed to load: %s", entry.name, layout.error)
        entry.versions, entry.folder_error = versions, layout.error
        entry.wanted = None if layout.default is None else versions[layout.default]
        promote(entry)

    def _follow_version(self, entry: Entry, version: Version) -> None:
        if not (version.model or version.waiting or self._is_kept(entry, version)):
            version.seen = None
            return
        if version.model and not self._watch:
            return
        before, now = version.seen, version.snapshot()
        version.seen = now
        if load := version.load:
            if self._watch and before and not before.read <= now.read:
                load.cancel(Cancelled("its folder has changed"))
            return
        still = (before == now or not self.scanned) and not now.arriving
        due = still and (now.read != version.tried or version.retry_is_due)
        if due and (thread := self._loader.start(entry, version)):
            thread.join(_HEAD_START)


def _layout(name: str, folder: Path) -> _Layout:
    versions: dict[int, Location] = {}
    try:
        check_name(name, folder)
        versions = find_versions(name, folder)
        return _Layout(versions, default_version(name, folder, versions))
    except (ModelError, PermissionError, FileNotFoundError) as error:
        return _Layout(versions, None, printable(str(error)))


def _loaded(entry: Entry) -> int:
    return sum(bool(version.model) for version in entry.every_version)


def _not_ready(name: str, error: str | None) -> NotReady:
    return NotReady(
        f"model {quoted(name)} {f'failed to load: {error}' if error else 'is still loading'}"
    )
