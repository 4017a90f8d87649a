"""Loads versions in the background, and swaps each in once it has answered a request."""

import gc
import logging
import threading

from pydantic_core import to_json

from segserve.context import RequestContext
from segserve.errors import Cancelled, ModelError, SegserveError, printable
from segserve.imaging.preprocess.transforms import Normalize
from segserve.models import watch
from segserve.models.entry import Entry, Version
from segserve.models.fingerprint import fingerprint, weight_files
from segserve.models.loading.load import load_to_serve
from segserve.models.manifest import about
from segserve.models.model import Model
from segserve.runtime.providers import Provider
from segserve.scheduling.scheduler import Scheduler
from segserve.settings import Settings
from segserve.system.allocator import trim_heap

log = logging.getLogger(__name__)


class Loader:
    """Runs each load on a thread of its own. Its lock guards every `Entry` and `Version`."""

    def __init__(self, settings: Settings, provider: Provider, scheduler: Scheduler) -> None:
        self._settings, self._provider = settings, provider
        self._scheduler = scheduler
        self.lock, self.stopping = threading.RLock(), threading.Event()
        self._loads: set[RequestContext] = set()

    def stop(self) -> None:
        with self.lock:
            self.stopping.set()
            loads = list(self._loads)
        for context in loads:
            context.cancel(Cancelled("the server is stopping"))

    def start(self, entry: Entry, version: Version) -> threading.Thread | None:
        with self.lock:
            if version.load or self.stopping.is_set():
                return None
            context = RequestContext(self._scheduler)
            thread = threading.Thread(
                target=self._load, args=(entry, version, context), name="load"
            )
            thread.start()  # It cannot end before it is listed, since that takes the lock.
            version.load = context
            self._loads.add(context)
            return thread

    def _load(self, entry: Entry, version: Version, context: RequestContext) -> None:
        first = not (version.model or entry.model)
        try:
            with context:
                self._attempt(entry, version, context)
        finally:
            with self.lock:
                self._loads.discard(context)
                version.load = None
                promote(entry)
                if version.state != "loading" or self.stopping.is_set():
                    while version.waiting:
                        version.waiting.pop().set_result(None)
        # Where nothing was dropped, the first request should find the warm-up's memory still mapped.
        if not first or version.error:
            free_memory()

    def _attempt(self, entry: Entry, version: Version, context: RequestContext) -> None:
        location, old = version.location, version.model
        label = entry.name + (f"@{location.version}" if location.shared else "")
        files = version.snapshot().read
        try:
            manifest = location.manifest()
            with about(entry.name):
                named = weight_files(manifest, context)
                version.weights = tuple(graph.parent / name for graph, name in named)
                files = _with_weights(files, version)
                same = old and old.fingerprint == fingerprint(manifest, context)
            model = old if old and same else self._new_model(entry, version, context)
        except Cancelled:
            return
        except Exception as error:  # No folder may take the others down.
            with self.lock:
                _fail(version, label, files, error)
            return
        if version.snapshot().read != files:
            return  # It changed while it was being read, and the next polls will see that.
        if model is not old:
            network = model.predictor.networks[0]
            fields = {"version": model.version, "fingerprint": model.fingerprint}
            fields |= {"provider": network.provider.name, "provider_options": network.options}
            log.info("model %s is ready", entry.name, extra={"fields": fields})
        with self.lock:
            version.model, version.error, version.tried = model, None, files

    def _new_model(self, entry: Entry, version: Version, context: RequestContext) -> Model:
        model = load_to_serve(version.location, self._settings, self._provider, context)
        if version.model:
            _refuse_cut_config(version.model, model)
        replaced = version.model or entry.model
        if model.ambiguity and replaced and not replaced.ambiguity:
            raise ModelError(f"{entry.name}: {model.ambiguity}")
        to_json(model.describe())  # What /models could not list would fail it for all.
        return model


def promote(entry: Entry) -> None:
    """Give the bare name to the wanted version, if it has loaded. Call this with the lock held."""
    old, new = entry.serving, entry.wanted
    if not (new and new.model) or new is old:
        return
    entry.serving = new
    if old:
        log.info("model %s is now version %d", entry.name, new.location.version)
        if old.last_used is None:
            old.close()


def free_memory() -> None:
    gc.collect()
    trim_heap()


def _with_weights(before: watch.Stats, version: Version) -> watch.Stats:
    """The weights' names are known only now. A change to any other file must still show."""
    now = version.snapshot().read
    return before | {stat for stat in now if stat[0] in version.weights}


def _fail(version: Version, label: str, files: watch.Stats, error: Exception) -> None:
    out_of_memory = isinstance(error, MemoryError)
    message = "the system is out of memory" if out_of_memory else printable(str(error))
    if (version.error, version.tried) != (message, files):
        known = out_of_memory or isinstance(error, SegserveError | OSError)
        log.error("model %s failed to load: %s", label, message, exc_info=not known and error)
    version.fail(message, files)


def _refuse_cut_config(old: Model, new: Model) -> None:
    """Half a deploy.yaml can be valid YAML. Its sign is a list that stops short of Normalize."""
    before, after = (
        [] if m.manifest.config.assumed else [*map(type, m.manifest.config.steps)]
        for m in (old, new)
    )
    folded = new.predictor.input.spec.takes_pixels and new.sha256 != old.sha256
    if before[: len(after)] == after and Normalize in before[len(after) :] and not folded:
        raise ModelError(
            f"{new.name}/deploy.yaml now ends before its Normalize, so it looks half copied; copy it "
            "again, or restart the server if that is meant"
        )
