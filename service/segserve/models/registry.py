"""The models that are loaded, kept in step with the store: load the new, swap, drop the old."""

import gc
import logging
import threading
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from time import monotonic
from typing import Any

from pydantic_core import to_json

from segserve.context import RequestContext
from segserve.errors import (
    BadOption,
    Cancelled,
    ModelError,
    NotReady,
    SegserveError,
    UnknownModel,
    printable,
    quoted,
)
from segserve.imaging.preprocess.transforms import Normalize
from segserve.models.model import Model, load_model
from segserve.models.store import Fingerprint, Store, fingerprint
from segserve.runtime.providers import Provider
from segserve.scheduling.scheduler import Scheduler
from segserve.settings import Settings
from segserve.system.allocator import trim_heap

log = logging.getLogger(__name__)
_POLL_SECONDS = 1.0
_HEAD_START = 2.0  # A load has this many seconds to itself, before the next one starts beside it.
_STUCK_SECONDS = 4.0  # A first load stops delaying readiness when one run takes longer.
_FIRST_RETRY, _LONGEST_RETRY = 2.0, 300.0


@dataclass(frozen=True)
class Entry:
    """One folder of the store: its model, if it has loaded, and its last error."""

    name: str
    model: Model | None = None
    error: str | None = None
    """Why the last load failed. An earlier model, if there is one, goes on serving."""
    tried: Fingerprint | None = None
    failed_at: float = 0
    back_off: float = 0
    """The seconds from a failed load to the next try, since its cause may pass."""

    @property
    def state(self) -> str:
        return "ready" if self.model else "failed" if self.error else "loading"

    @property
    def retry_is_due(self) -> bool:
        return bool(self.error) and monotonic() > self.failed_at + self.back_off

    def describe(self) -> dict[str, Any]:
        details = self.model.describe() if self.model else {}
        return {"name": self.name, "state": self.state, "error": self.error, **details}


class Registry:
    """Polls the store, and loads each folder on a thread of its own.

    `entries` is always replaced by a new dict, so readers need no lock.
    """

    def __init__(
        self,
        store: Store,
        settings: Settings,
        provider: Provider,
        scheduler: Scheduler,
        warm_up: Callable[[Model, Settings, RequestContext], None],
    ) -> None:
        self._store, self._settings, self._provider = store, settings, provider
        self._scheduler, self._warm_up = scheduler, warm_up
        self._seen: dict[str, Fingerprint | None] = {}
        self._loads: dict[str, tuple[RequestContext, Fingerprint]] = {}
        self._lock, self._stopping = threading.Lock(), threading.Event()
        self.entries = {name: Entry(name) for name in store.scan()}
        self.scanned = False

    def start(self) -> None:
        threading.Thread(target=self._poll, name="store").start()

    def stop(self) -> None:
        with self._lock:
            self._stopping.set()
        for context, _ in list(self._loads.values()):
            context.cancel(Cancelled("the server is stopping"))

    @property
    def models(self) -> list[Model]:
        return [entry.model for entry in self.entries.values() if entry.model]

    @property
    def default(self) -> str | None:
        return self._store.default_among(self.entries)

    def entry(self, name: str | None) -> Entry:
        entries, name = self.entries, name or self.default
        if name in entries:
            return entries[name]
        names = ", ".join(entries) or "none"
        if name:
            raise UnknownModel(f"there is no model {quoted(name)}; the models are: {names}")
        if not entries:
            raise NotReady("the store has no models; copy a model folder into it")
        raise BadOption(f"say which model to use; the models are: {names}")

    def get(self, name: str | None) -> Model:
        entry = self.entry(name)
        if not entry.model:
            state = f"failed to load: {entry.error}" if entry.error else "is still loading"
            raise NotReady(f"model {quoted(entry.name)} {state}")
        return entry.model

    def _poll(self) -> None:
        self._refresh()
        while self._first_loads_remain() and not self._stopping.wait(0.02):
            pass
        self.scanned = True
        if not self.models:
            log.error("no model is ready in %s", self._store.root)
        elif self.default and self.default not in self.entries:
            log.warning(
                "default_model is %s, but the models are: %s", self.default, ", ".join(self.entries)
            )
        while not self._stopping.wait(_POLL_SECONDS):
            if self._settings.watch or any(e.state != "ready" for e in self.entries.values()):
                self._refresh()

    def _first_loads_remain(self) -> bool:
        now = monotonic()
        return any(
            name == self.default or now - (context.call_began or now) < _STUCK_SECONDS
            for name, (context, _) in list(self._loads.items())
        )

    def _refresh(self) -> None:
        try:
            self._follow_store()
        except (OSError, MemoryError, RuntimeError) as error:
            log.warning("cannot follow the store now, so its models stay as they are: %r", error)

    def _follow_store(self) -> None:
        folders, before, watch = self._store.scan(), self._seen, self._settings.watch
        self._seen = dict.fromkeys(self.entries) | {n: fingerprint(f) for n, f in folders.items()}
        for name, files in self._seen.items():
            # A change counts only once two polls agree on it, since a copy may be under way.
            if self.scanned and before.get(name, ()) != files:
                continue
            if load := self._loads.get(name):
                if watch and load[1] != files:
                    load[0].cancel(Cancelled("its folder has changed"))
            elif files is None:
                if watch:
                    log.info("model %s is removed", name)
                    self._publish(name, None)
                    _tidy()
            elif self._should_load(name, files):
                self._start_load(name, folders[name], files)

    def _should_load(self, name: str, files: Fingerprint) -> bool:
        if not (entry := self.entries.get(name)):
            return self._settings.watch
        changed = files != entry.tried and (self._settings.watch or entry.tried is None)
        return changed or entry.retry_is_due

    def _start_load(self, name: str, folder: Path, files: Fingerprint) -> None:
        context = RequestContext(self._scheduler)
        thread = threading.Thread(
            target=self._load, args=(name, folder, files, context), name="load"
        )
        with self._lock:
            if self._stopping.is_set():
                return
            thread.start()  # It cannot end before it is listed, since that takes the lock.
            self._loads[name] = context, files
            self.entries = self.entries | {name: self.entries.get(name, Entry(name))}
        thread.join(_HEAD_START)

    def _load(self, name: str, folder: Path, files: Fingerprint, context: RequestContext) -> None:
        first = not self._current(name).model
        try:
            with context:
                self._publish(name, self._attempt(self._current(name), folder, files, context))
        finally:
            with self._lock:
                del self._loads[name]
        # Where nothing was dropped, the first request should find the warm-up's memory still mapped.
        if not first or self.entries.get(name, Entry(name)).error:
            _tidy()

    def _current(self, name: str) -> Entry:
        with self._lock:
            return self.entries[name]

    def _publish(self, name: str, entry: Entry | None) -> None:
        with self._lock:
            self.entries = {n: e for n, e in (self.entries | {name: entry}).items() if e}

    def _attempt(
        self, old: Entry, folder: Path, files: Fingerprint, context: RequestContext
    ) -> Entry:
        try:
            model = load_model(folder, old.name, self._settings, self._provider, context)
            if old.model:
                _refuse_cut_config(old.model, model)
            to_json(model.describe())  # What /models could not list would fail it for all.
            self._warm_up(model, self._settings, context)
        except Cancelled:
            return old
        except Exception as error:  # No folder may take the others down.
            return _failed(old, files, error)
        if old.model and fingerprint(folder) != files:
            return old  # It changed while it was being read, and the next polls will see that.
        network = model.network
        fields = {"provider": network.provider.name, "provider_options": network.options}
        log.info("model %s is ready", old.name, extra={"fields": fields})
        return Entry(old.name, model, None, files)


def _failed(old: Entry, files: Fingerprint, error: Exception) -> Entry:
    out_of_memory = isinstance(error, MemoryError)
    message = "the system is out of memory" if out_of_memory else printable(str(error))
    again = bool(old.error) and old.tried == files
    if not again or message != old.error:
        known = out_of_memory or isinstance(error, SegserveError | OSError)
        log.error("model %s failed to load: %s", old.name, message, exc_info=not known and error)
    back_off = min(2 * old.back_off, _LONGEST_RETRY) if again else _FIRST_RETRY
    return replace(old, error=message, tried=files, failed_at=monotonic(), back_off=back_off)


def _refuse_cut_config(old: Model, new: Model) -> None:
    """Half a deploy.yaml can be valid YAML. Its sign is a list that stops short of Normalize."""
    before, after = (
        [] if m.manifest.config.assumed else [*map(type, m.preprocessor.steps)] for m in (old, new)
    )
    folded = new.network.input.takes_pixels and new.sha256 != old.sha256
    if before[: len(after)] == after and Normalize in before[len(after) :] and not folded:
        raise ModelError(
            f"{new.name}/deploy.yaml now ends before its Normalize, so it looks half copied; copy it "
            "again, or restart the server if that is meant"
        )


def _tidy() -> None:
    gc.collect()
    trim_heap()
