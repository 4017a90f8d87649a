"""The model that each name means: lending it to a request, and closing it when memory is short."""

import logging
import threading
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import islice
from time import monotonic

from segserve.errors import BadOption, Busy, NotReady, UnknownModel, quoted
from segserve.models.entry import Lease, ModelEntry, Version
from segserve.models.model import Model
from segserve.models.polling import Poller, logging_errors
from segserve.models.reloading import Loader, free_memory
from segserve.models.store import Store
from segserve.models.versions import existing_version, split_name
from segserve.runtime.network import Network
from segserve.runtime.providers import Provider
from segserve.scheduling.scheduler import Scheduler
from segserve.settings import Settings

log = logging.getLogger(__name__)
_POLL_SECONDS = 1.0
_STUCK_SECONDS = 4.0  # A first load stops delaying readiness when one run takes longer.
_MOST_NAMES = 30


class Registry:
    """A server's models. Every request gets its model through `using`, whether it is loaded or not."""

    def __init__(
        self, store: Store, settings: Settings, provider: Provider, scheduler: Scheduler
    ) -> None:
        self._store = store
        self._scheduler = scheduler
        self._most_awaited = scheduler.slots + settings.max_queue
        self._loader = Loader(settings, provider, scheduler, self._after_load)
        self._poller = Poller(store, settings, self._loader)
        self._errands = ThreadPoolExecutor(1, "registry")
        """It reads folders and closes models for requests, which must not block their event loop."""
        self._staying_bytes = 0
        self.scanned = False
        scheduler.memory.evictable = self

    def start(self) -> None:
        threading.Thread(target=self._poll, name="store").start()
        threading.Thread(target=self._poller.note_first_settings, name="first settings").start()

    def stop(self) -> None:
        self._loader.stop()

    @property
    def entries(self) -> dict[str, ModelEntry]:
        return self._poller.entries

    @property
    def models(self) -> list[Model]:
        """The model of every version that is loaded."""
        models = filter(None, (version.model for _, version in self._active_versions()))
        return sorted(models, key=lambda model: (model.name, model.version))

    @property
    def networks(self) -> list[Network]:
        return [network for model in self.models for network in model.predictor.networks]

    @property
    def default(self) -> str | None:
        return self._store.default_among(self.entries)

    @property
    def can_serve(self) -> bool:
        """Whether any model is loaded, or would be loaded for a request."""
        return any(not entry.stays for entry in self.entries.values()) or bool(self.models)

    def unready(self) -> dict[str, str]:
        """The state of each required model that cannot serve."""
        states = {}
        for name in self._poller.required:
            try:
                entry, version = self.find(name)
            except UnknownModel:
                states[name] = "missing"
                continue
            except NotReady:  # Its versions are not known.
                states[name] = "failed" if self.named(name)[0].error else "loading"
                continue
            model = (version or entry).model
            if not model:
                states[name] = entry.state_of(version) if version else entry.state
            elif model.ambiguity:
                states[name] = "ambiguous"
        return states

    def named(self, text: str | None, number: str | None = None) -> tuple[ModelEntry, str | None]:
        """The model that a request names, and its version's number, from `number` or after an @."""
        entries = self.entries
        name = text or self.default
        if not name and entries:
            raise BadOption(f"say which model to use; the models are: {_listed(entries)}")
        if not name:
            raise NotReady("the store has no models; copy a model folder into it")
        if number is None:
            name, number = split_name(name, entries)
        if name not in entries:
            raise UnknownModel(
                f"there is no model {quoted(name)}; the models are: {_listed(entries)}"
            )
        return entries[name], number

    def find(
        self, text: str | None, number: str | None = None
    ) -> tuple[ModelEntry, Version | None]:
        """As `named`, with the version itself."""
        entry, number = self.named(text, number)
        if number is None:
            return entry, None
        versions = entry.versions
        if not versions:
            raise _not_ready(entry.name, entry.error)
        return entry, versions[existing_version(entry.name, number, versions, entry.held_back)]

    @contextmanager
    def using(self, entry: ModelEntry, number: str | None, loads: bool = True) -> Iterator[Lease]:
        """Have a model loaded, and keep it open for a block. Call `get` once the lease is settled."""
        lease = Lease(number, loads)
        with self._loader.lock:
            entry.grant([lease])
            if not lease.settled.done():
                self._ask_for(entry, lease)
            entry.leases += (lease,)
            if entry not in self._poller.active:
                self._poller.active |= {entry}
        try:
            yield lease
        finally:
            self._release(entry, lease)

    def get(self, entry: ModelEntry, lease: Lease) -> Model:
        with self._loader.lock:
            if lease.model:
                return lease.model
            if not lease.settled.done():
                raise _not_ready(entry.name, None)
            self.named(entry.name)  # It may have gone while the request waited for it.
            if lease.number is not None:
                self.find(entry.name, lease.number)
            version = entry.version_for(lease.number)
            raise _not_ready(entry.name, (version and version.error) or entry.folder_error)

    def _ask_for(self, entry: ModelEntry, lease: Lease) -> None:
        # A model that stays is loaded by the polls, and its requests do not wait for that.
        if entry.is_removed or (entry.stays and lease.number is None):
            lease.settled.set_result(None)
            return
        awaited = [other for other in self._poller.active if other.waiting]
        if lease.loads and entry not in awaited and len(awaited) >= self._most_awaited:
            raise Busy(f"requests wait for {len(awaited)} other models to load (max_queue)")
        self._errands.submit(self._look, entry)

    def _look(self, entry: ModelEntry) -> None:
        with self._loader.lock:
            if not entry.waiting:
                return
        with logging_errors(f"cannot look at model {entry.name} now"):
            self._poller.look(entry)
        with self._loader.lock:
            if self._loader.stopping.is_set() and not any(v.load for v in entry.awaited):
                for lease in entry.waiting:  # No poll will come for them.
                    lease.settled.set_result(None)

    def _release(self, entry: ModelEntry, lease: Lease) -> None:
        with self._loader.lock:
            entry.leases = tuple(other for other in entry.leases if other is not lease)
            version = entry.versions.get(lease.model.version) if lease.model else None
            lease.model = None
            if version:
                version.last_used = monotonic()
            if self._loader.stopping.is_set():
                self._loader.stop()  # A load may have lost its last request.
            if version and entry.keeps(version):
                return
        if self._scheduler.short_of_memory():
            self._errands.submit(self._scheduler.evict_for_waiting)

    def _after_load(self, entry: ModelEntry, version: Version) -> None:
        self._scheduler.evict_for_waiting()
        if version.error:  # An earlier version may answer in its place.
            self._look(entry)

    @property
    def staying(self) -> dict[str, int]:
        kept = ((v.label, v.model) for entry, v in self._active_versions() if entry.keeps(v))
        return {label: model.predictor.resident_bytes for label, model in kept if model}

    @property
    def streaming(self) -> set[str]:
        leases = (lease for entry in self._poller.active for lease in entry.leases)
        models = (lease.model for lease in leases if lease.is_streaming)
        return {f"{model.name}@{model.version}" for model in models if model}

    def evict_one(self) -> bool:
        """Close the model that has been unused the longest, of those that no request holds."""
        with self._loader.lock:
            unused = [(e, v) for e, v in self._closable() if not e.holders(v)]
            if not unused:
                return False
            entry, oldest = unused[0]
            oldest.close()
            self._loader.note_shortage()
            if entry.waiting:
                self._errands.submit(self._look, entry)
        log.info("model %s is closed, to free memory", oldest.label)
        free_memory()
        return True

    def _active_versions(self) -> list[tuple[ModelEntry, Version]]:
        return [(entry, v) for entry in self._poller.active for v in entry.every_version]

    def _closable(self) -> list[tuple[ModelEntry, Version]]:
        """The loaded versions that need not stay, with the least recently used first."""
        found = [
            (e, v) for e, v in self._active_versions() if v.model and not (v.load or e.keeps(v))
        ]
        return sorted(found, key=lambda pair: pair[1].last_used)

    def _drain_for_waiting(self) -> None:
        """Hold new requests back from enough models, so that busy ones cannot starve other work.

        Only a poll does this. So models that do not fit together each serve for a while in turn.
        """
        capacity = self._scheduler.capacity
        jobs = [
            job for job in self._scheduler.short_of_memory() if job.held + job.wanted > capacity
        ]
        missing = max((job.held + job.wanted - capacity for job in jobs), default=0)
        spared = self.streaming | {job.model for job in jobs}
        with self._loader.lock:
            draining = set()
            for _, version in self._closable():
                if missing > 0 and version.model and version.label not in spared:
                    draining.add(version)
                    missing -= version.model.predictor.resident_bytes
            for entry, version in self._active_versions():
                version.is_draining = version in draining
                entry.grant(entry.waiting)
        if jobs:
            free_memory()  # A closed model may be alive in a cycle that its last request left.

    def refresh(self) -> None:
        """Poll the store once, and see to the work that waits for memory."""
        self._poller.poll()
        self._retry_if_memory_was_freed()
        self._drain_for_waiting()
        self._scheduler.evict_for_waiting()
        for network in self.networks:
            with logging_errors("cannot check a device now"):
                network.recheck_device(self._scheduler)

    def _retry_if_memory_was_freed(self) -> None:
        """Retry failed loads at once when a model has gone, since they may fit now."""
        before = self._staying_bytes
        self._staying_bytes = sum(self.staying.values())
        if self._staying_bytes < before:
            for entry in self.entries.values():
                for version in entry.every_version:
                    version.retry_at = 0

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

    def _first_loads_remain(self) -> bool:
        now = monotonic()
        default, _ = split_name(self.default or "", self.entries)
        loads = ((e.name, v.load) for e, v in self._active_versions() if e.keeps(v) and not v.model)
        return any(
            name == default or now - (load.call_began or now) < _STUCK_SECONDS
            for name, load in loads
            if load
        )

    def _log_what_is_missing(self) -> None:
        if not self.can_serve:
            log.error("no model is ready in %s", self._store.root)
        for name, state in self.unready().items():
            setting = "default_model is" if name == self._store.default else "required_models has"
            names = _listed(self.entries)
            log.error("%s %s, which is %s; the models are: %s", setting, name, state, names)


def _listed(names: Collection[str]) -> str:
    first = ", ".join(islice(names, _MOST_NAMES)) or "none"
    more = len(names) - _MOST_NAMES
    return f"{first} and {more} more, which /models lists" if more > 0 else first


def _not_ready(name: str, error: str | None) -> NotReady:
    if error:
        return NotReady(f"model {quoted(name)} failed to load: {error}")
    return NotReady(f"model {quoted(name)} is still loading")
