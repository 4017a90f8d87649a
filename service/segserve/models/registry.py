"""The models that are loaded, kept in step with the store: load the new, swap, drop the old."""

import gc
import logging
import threading
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from segserve.errors import BadOption, ModelError, NotReady, UnknownModel, printable, quoted
from segserve.imaging.preprocess.transforms import Normalize
from segserve.models.model import Model, load_model
from segserve.models.store import Fingerprint, Store, fingerprint
from segserve.runtime.providers import Provider
from segserve.settings import Settings
from segserve.system.allocator import trim_heap

log = logging.getLogger(__name__)
_POLL_SECONDS = 1.0


@dataclass(frozen=True)
class Entry:
    """One folder of the store: its model, if it has loaded, and its last error."""

    name: str
    model: Model | None = None
    error: str | None = None
    """Why the last load failed. An earlier model, if there is one, goes on serving."""
    tried: Fingerprint | None = None

    @property
    def state(self) -> str:
        return "ready" if self.model else "failed" if self.error else "loading"

    def describe(self) -> dict[str, Any]:
        details = self.model.describe() if self.model else {}
        return {"name": self.name, "state": self.state, "error": self.error, **details}


class Registry:
    """One thread writes `entries`, always as a new dict, so readers need no lock."""

    def __init__(
        self,
        store: Store,
        settings: Settings,
        provider: Provider,
        warm_up: Callable[[Model, Settings], None],
    ) -> None:
        self._warm_up = warm_up
        self._store, self._settings, self._provider = store, settings, provider
        self._seen: dict[str, Fingerprint | None] = {}
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._work, name="loader", daemon=True)
        self.entries = {name: Entry(name) for name in store.scan()}
        self.scanned = False

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        self._stopping.set()
        self._thread.join()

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

    def _work(self) -> None:
        self._refresh()
        self.scanned = True
        if not self.models:
            log.error("no model is ready in %s", self._store.root)
        elif self.default and self.default not in self.entries:
            log.warning(
                "default_model is %s, but the models are: %s", self.default, ", ".join(self.entries)
            )
        while self._settings.watch and not self._stopping.wait(_POLL_SECONDS):
            self._refresh()

    def _refresh(self) -> None:
        try:
            folders = self._store.scan()
        except OSError as error:
            log.warning("cannot read the store, so its models stay as they are: %s", error)
            return
        # Act only on what two polls agree on: a copy or a rename may be under way.
        before = self._seen
        self._seen = dict.fromkeys(self.entries) | {n: fingerprint(f) for n, f in folders.items()}
        for name, now in self._seen.items():
            entry = self.entries.get(name, Entry(name))
            if self._stopping.is_set() or (self.scanned and before.get(name, ()) != now):
                continue
            if now is None:
                log.info("model %s is removed", name)
                self.entries = {n: e for n, e in self.entries.items() if n != name}
            elif now != entry.tried:
                self.entries = self.entries | {name: entry}
                self.entries = self.entries | {name: self._load(entry, folders[name], now)}
            else:
                continue
            if entry.model:
                del entry
                _tidy()

    def _load(self, old: Entry, folder: Path, files: Fingerprint) -> Entry:
        try:
            model = load_model(folder, old.name, self._settings, self._provider)
            if old.model:
                _refuse_cut_config(old.model, model)
            _tidy()
            self._warm_up(model, self._settings)
        except Exception as error:  # no folder may take the others down
            known = isinstance(error, ModelError | OSError)
            log.error("model %s failed to load: %s", old.name, error, exc_info=not known)
            return replace(old, error=printable(str(error)), tried=files)
        if old.model and fingerprint(folder) != files:
            return old  # it changed while being read, and the next polls will see that
        network = model.network
        fields = {"provider": network.provider.name, "provider_options": network.options}
        log.info("model %s is ready", old.name, extra={"fields": fields})
        return Entry(old.name, model, None, files)


def _refuse_cut_config(old: Model, new: Model) -> None:
    """Half a deploy.yaml can be valid YAML. Its sign is a list that stops short of Normalize."""
    before, after = (
        [] if m.manifest.deploy.assumed else [*map(type, m.preprocessor.steps)] for m in (old, new)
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
