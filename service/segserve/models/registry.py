"""The models that are loaded, kept in step with the store, and the one that each name means."""

import logging
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from pathlib import Path
from time import monotonic

from segserve.errors import BadOption, NotReady, UnknownModel, quoted
from segserve.models.entry import ModelEntry, Version
from segserve.models.layout import FolderListing, Layout, list_folder, read_layout
from segserve.models.model import Model
from segserve.models.reloading import Loader, free_memory
from segserve.models.store import Store
from segserve.models.versions import existing_version, split_name
from segserve.runtime.network import Network
from segserve.runtime.providers import Provider
from segserve.scheduling.scheduler import Scheduler
from segserve.settings import ALL, Settings

log = logging.getLogger(__name__)
_POLL_SECONDS = 1.0
_HEAD_START = 2.0  # A load has this many seconds to itself, before the next one starts beside it.
_STUCK_SECONDS = 4.0  # A first load stops delaying readiness when one run takes longer.


class Registry:
    """Polls the store. `entries` is always replaced by a new dict, so readers need no lock."""

    def __init__(
        self, store: Store, settings: Settings, provider: Provider, scheduler: Scheduler
    ) -> None:
        self._store = store
        self._watch = settings.watch
        self._scheduler = scheduler
        self._loader = Loader(settings, provider, scheduler, self._is_needed)
        self._listings: dict[str, FolderListing | None] = {}
        """What the last poll saw. None stands for a folder that has gone."""
        self._staying_bytes = 0
        self.entries = {name: ModelEntry(name) for name in store.scan()}
        named = [name for name in settings.required if name != ALL]
        found = self.entries if ALL in settings.required else ()
        self.required = list(dict.fromkeys(filter(None, (store.default, *named, *found))))
        self.scanned = False
        scheduler.memory.evictable = self

    def start(self) -> None:
        threading.Thread(target=self._poll, name="store").start()

    def stop(self) -> None:
        self._loader.stop()

    @property
    def models(self) -> list[Model]:
        """The model of every version that is loaded."""
        return list(filter(None, (version.model for version in self._every_version())))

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
            found = version or entry
            model = found.model
            if not model:
                states[name] = found.state
            elif model.ambiguity:
                states[name] = "ambiguous"
        return states

    def find(
        self, text: str | None, number: str | None = None
    ) -> tuple[ModelEntry, Version | None]:
        """The model that a request names, and the version, if it names one by `number` or by @."""
        entries = self.entries
        text = text or self.default
        names = ", ".join(entries) or "none"
        if not text and entries:
            raise BadOption(f"say which model to use; the models are: {names}")
        if not text:
            raise NotReady("the store has no models; copy a model folder into it")
        name = text
        if number is None:
            name, number = split_name(text, entries)
        entry = entries.get(name)
        if not entry:
            raise UnknownModel(f"there is no model {quoted(name)}; the models are: {names}")
        if number is None:
            return entry, None
        versions = entry.versions
        if not versions:
            raise _not_ready(name, entry.error)
        return entry, versions[existing_version(name, number, versions, entry.held_back)]

    @contextmanager
    def using(self, entry: ModelEntry, version: Version) -> Iterator[Future[None]]:
        """Keep a version loaded for a block. The future is done once it has loaded, or has failed to."""
        loaded = Future[None]()
        loaded.set_running_or_notify_cancel()
        with self._loader.lock:
            version.users += 1
            version.last_used = monotonic()
            has_failed = version.error and not version.retry_is_due
            if version.model or has_failed or not _can_load(entry, version):
                loaded.set_result(None)
            else:
                version.waiting.append(loaded)
                self._loader.start(entry, version)
        try:
            yield loaded
        finally:
            with self._loader.lock:
                version.users -= 1
                if loaded in version.waiting:
                    version.waiting.remove(loaded)

    def get(self, entry: ModelEntry, version: Version | None) -> Model:
        with self._loader.lock:
            model = (version or entry).model
            if model:
                return model
            if version:  # It may have gone while the request waited for it.
                self.find(entry.name, str(version.location.version))
            raise _not_ready(entry.name, (version or entry).error or entry.folder_error)

    @property
    def evictable_bytes(self) -> int:
        """The memory of versions that were loaded on request, and of closed ones that requests hold."""
        return self._loader.alive_bytes - _bytes_of(self._staying())

    def evict_one(self) -> bool:
        """Close the idle version that was loaded on request and has been unused the longest."""
        with self._loader.lock:
            staying = set(self._staying())
            idle = [v for v in self._every_version() if v.model and not (v.users or v in staying)]
            if not idle:
                return False
            oldest = min(idle, key=lambda version: version.last_used or 0)
            oldest.close()
        log.info(
            "model %s@%d is closed, to free memory", oldest.location.name, oldest.location.version
        )
        free_memory()
        return True

    def _every_version(self) -> list[Version]:
        return [version for entry in self.entries.values() for version in entry.every_version]

    def _staying(self) -> list[Version]:
        entries = self.entries.values()
        return [v for e in entries for v in e.every_version if v.load or self._is_kept(e, v)]

    def _is_kept(self, entry: ModelEntry, version: Version) -> bool:
        """Whether it is loaded with no request, and is never closed for its memory."""
        named = f"{entry.name}@{version.location.version}"
        return version in (entry.wanted, entry.serving) or named in self.required

    def _is_needed(self, entry: ModelEntry, version: Version) -> bool:
        in_use = version.model or version.waiting or self._is_kept(entry, version)
        return bool(in_use) and _can_load(entry, version)

    def _poll(self) -> None:
        stopping = self._loader.stopping
        polled = monotonic()
        self.refresh()
        while self._first_loads_remain() and not stopping.wait(0.02):
            if monotonic() - polled > _POLL_SECONDS:
                self.refresh()
                polled = monotonic()
        self.scanned = True
        self._log_what_is_missing()
        while not stopping.wait(_POLL_SECONDS):
            self.refresh()

    def _log_what_is_missing(self) -> None:
        if not self.models:
            log.error("no model is ready in %s", self._store.root)
        for name, state in self.unready().items():
            setting = "default_model is" if name == self._store.default else "required_models has"
            names = ", ".join(self.entries)
            log.error("%s %s, which is %s; the models are: %s", setting, name, state, names)

    def _first_loads_remain(self) -> bool:
        now = monotonic()
        default, _ = split_name(self.default or "", self.entries)
        loads = ((e.name, v.load) for e in self.entries.values() for v in self._first_loads(e))
        return any(
            name == default or now - (load.call_began or now) < _STUCK_SECONDS
            for name, load in loads
            if load
        )

    def _first_loads(self, entry: ModelEntry) -> list[Version]:
        return [v for v in entry.every_version if not v.model and self._is_kept(entry, v)]

    def refresh(self) -> None:
        """Poll the store once. No error ends the polling, and one folder's harms no other."""
        is_first = not self._listings and not self.scanned
        with _logging_errors("cannot follow the store now, so its models stay as they are"):
            if self._watch or not all(entry.model for entry in self.entries.values()):
                self._follow_folders(self._store.scan(), is_first)
        self._retry_if_memory_was_freed()
        # Where not all of them fit, the memory goes to the required models.
        required = {split_name(name, self.entries)[0] for name in self.required}
        for entry in sorted(self.entries.values(), key=lambda entry: entry.name not in required):
            for version in entry.versions.values():
                try:
                    self._follow_version(entry, version, is_first)
                except Exception as error:
                    self._loader.fail(version, frozenset(), error)
        for network in self.networks:
            with _logging_errors("cannot check a device now"):
                network.recheck_device(self._scheduler)

    def _follow_folders(self, folders: dict[str, Path], is_first: bool) -> None:
        before = self._listings
        self._listings = dict.fromkeys(self.entries)
        self._listings |= {name: list_folder(name, folder) for name, folder in folders.items()}
        for name, listing in self._listings.items():
            # A change counts only once two polls agree on it, since a copy may be under way.
            still = is_first or (name in before and before[name] == listing)
            entry = self.entries.get(name)
            if not still or not (self._watch or (listing and entry and not entry.model)):
                continue
            if listing:
                self._update(entry or ModelEntry(name), listing)
            elif entry:
                self._remove(entry)

    def _update(self, entry: ModelEntry, listing: FolderListing) -> None:
        old = entry.layout
        if old and old.listing == listing and not old.error:
            return
        layout = read_layout(entry.name, listing)
        if listing.arriving and old and old.values != layout.values:
            return
        if layout == old or list_folder(entry.name, listing.folder) != listing:
            return
        if layout.error and layout.error != entry.folder_error:
            log.error("model %s failed to load: %s", entry.name, layout.error)
        with self._loader.lock:
            loaded = _loaded(entry)
            entry.follow(layout)
            self.entries = self.entries | {entry.name: entry}
        if _loaded(entry) < loaded:
            free_memory()

    def _remove(self, entry: ModelEntry) -> None:
        with self._loader.lock:
            self.entries = {name: e for name, e in self.entries.items() if e is not entry}
            entry.serving = None
            entry.follow(Layout(FolderListing(self._store.root / entry.name)))
        log.info("model %s is removed", entry.name)
        free_memory()

    def _retry_if_memory_was_freed(self) -> None:
        """Retry failed loads at once when a model has gone, since they may fit now."""
        kept = [v for e in self.entries.values() for v in e.every_version if self._is_kept(e, v)]
        before = self._staying_bytes
        self._staying_bytes = _bytes_of(kept)
        if self._staying_bytes < before:
            for version in self._every_version():
                version.retry_at = 0

    def _follow_version(self, entry: ModelEntry, version: Version, is_first: bool) -> None:
        if not self._is_needed(entry, version):
            version.seen = None
            if version.error and entry.files_of(version, version.snapshot().read) != version.tried:
                version.retry_at = 0  # Its next request finds out whether it has been repaired.
            return
        if version.model and not self._watch:
            return
        before = version.seen
        now = version.snapshot()
        version.seen = now
        if version.load:
            if self._watch and before and not before.read <= now.read:
                version.cancel_load("its folder has changed")
            return
        still = (before == now or is_first) and not now.arriving
        due = entry.files_of(version, now.read) != version.tried or version.retry_is_due
        thread = self._loader.start(entry, version) if still and due else None
        if thread:
            thread.join(_HEAD_START)


@contextmanager
def _logging_errors(message: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        log.warning("%s: %r", message, error)


def _can_load(entry: ModelEntry, version: Version) -> bool:
    is_listed = bool(entry.layout and not entry.layout.listing.error)
    return is_listed and entry.versions.get(version.location.version) is version


def _bytes_of(versions: list[Version]) -> int:
    models = (version.model for version in versions)
    return sum(model.predictor.resident_bytes for model in models if model)


def _loaded(entry: ModelEntry) -> int:
    return len([version for version in entry.every_version if version.model])


def _not_ready(name: str, error: str | None) -> NotReady:
    if error:
        return NotReady(f"model {quoted(name)} failed to load: {error}")
    return NotReady(f"model {quoted(name)} is still loading")
