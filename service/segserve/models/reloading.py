"""Loads versions in the background, and swaps each in once it has answered a request."""

import gc
import logging
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress

from pydantic_core import to_json

from segserve.context import RequestContext
from segserve.errors import Busy, Cancelled, ModelError, OverLimit, SegserveError, printable
from segserve.imaging.preprocess.transforms import Normalize
from segserve.models import watch
from segserve.models.entry import LoadedFrom, ModelEntry, Version
from segserve.models.fingerprint import Contents, graph_hashes, weight_names
from segserve.models.layout import Layout, list_folder, read_layout
from segserve.models.load import as_load, load_model
from segserve.models.model import Model
from segserve.runtime.providers import Provider
from segserve.scheduling.fifo_lock import FifoLock
from segserve.scheduling.scheduler import Scheduler
from segserve.settings import Settings
from segserve.system.allocator import trim_heap

log = logging.getLogger(__name__)
_FIRST_PAUSE = 0.1
_LONGEST_PAUSE = 5.0


class Loader:
    """Runs each load on a thread of its own. Its lock guards every `ModelEntry` and `Version`.

    Loads run side by side, and then never wait for memory. One that finds too little gives up all
    that it holds, and starts again once it can run alone. So no load can wait for another's memory.
    """

    def __init__(
        self,
        settings: Settings,
        provider: Provider,
        scheduler: Scheduler,
        is_needed: Callable[[ModelEntry, Version], bool],
    ) -> None:
        self._settings = settings
        self._provider = provider
        self._scheduler = scheduler
        self._is_needed = is_needed
        self.lock = threading.RLock()
        self.stopping = threading.Event()
        self._loading: set[Version] = set()
        self._turns = FifoLock()
        self._alive: dict[object, int] = {}

    @property
    def alive_bytes(self) -> int:
        """The memory of every model that it has loaded and that something still holds."""
        return sum(self._alive.copy().values())

    def stop(self) -> None:
        with self.lock:
            self.stopping.set()
            for version in self._loading:
                version.cancel_load("the server is stopping")

    def start(self, entry: ModelEntry, version: Version) -> threading.Thread | None:
        with self.lock:
            if version.load or self.stopping.is_set():
                return None
            context = RequestContext(self._scheduler, waits=False)
            thread = threading.Thread(
                target=self._load, args=(entry, version, context), name="load"
            )
            thread.start()  # It cannot end before it is listed, since that takes the lock.
            version.load = context
            self._loading.add(version)
            return thread

    def fail(self, version: Version, files: watch.Stats, error: Exception) -> None:
        out_of_memory = isinstance(error, MemoryError)
        message = "the system is out of memory" if out_of_memory else printable(str(error))
        if (version.error, version.tried) != (message, files):
            known = out_of_memory or isinstance(error, SegserveError | OSError)
            trace = None if known else error
            log.error("model %s failed to load: %s", _label(version), message, exc_info=trace)
        with self.lock:
            version.fail(message or repr(error), files)

    def _load(self, entry: ModelEntry, version: Version, context: RequestContext) -> None:
        first = not (version.model or entry.model)
        try:
            self._take_turns(entry, version, context)
        except Exception as error:
            self.fail(version, frozenset(), error)
        finally:
            with self.lock:
                self._loading.discard(version)
                version.load = None
                entry.promote()
                if version.state != "loading" or self.stopping.is_set():
                    version.wake_requests()
        # Where nothing was dropped, the first request should find the warm-up's memory still mapped.
        if not first or version.error:
            free_memory()

    def _take_turns(self, entry: ModelEntry, version: Version, context: RequestContext) -> None:
        pause = _FIRST_PAUSE
        while True:
            alone = context.job.waits
            with self._turns.queued(alone) as turn, context:
                with suppress(Cancelled), context.interruptible(turn.set):
                    turn.wait()
                was_crowded = self._attempt(entry, version, context)
                if not was_crowded:
                    return
                free_memory()
            if alone:  # Requests hold the memory, or the versions that they use do.
                self.stopping.wait(pause)
                pause = min(2 * pause, _LONGEST_PAUSE)
            with self.lock:
                if self.stopping.is_set() or not self._is_needed(entry, version):
                    return
                version.load = context = RequestContext(self._scheduler)
            if not alone:
                log.info("model %s waits for its turn, since memory is short", _label(version))

    def _attempt(self, entry: ModelEntry, version: Version, context: RequestContext) -> bool:
        """Try one load. Return whether other work held the memory, in which case nothing has failed."""
        folder = version.location.model_folder
        with self.lock:
            watched = self._settings.watch or not entry.model
            layout = entry.layout if watched else None
            kept = version.origin if version.detached or not watched else None
        layout = layout or read_layout(entry.name, list_folder(entry.name, folder))
        snapshot = version.snapshot()
        version.seen = version.seen or snapshot
        own = snapshot.read
        if snapshot.arriving:
            return False
        try:
            context.check_cancelled()
            origin, weights = _unchanged(kept, version, context) or _read(version, layout, context)
            own |= weights
            if watch.config_stats(folder) != layout.listing.configs:
                return False  # The registry has yet to see which version that edit is meant for.
            model = self._model(entry, version, origin.contents, context)
            context.check_cancelled()
        except Exception as error:  # No folder may take the others down.
            if _was_crowded(context, error):
                return True
            own |= watch.weight_stats(version.weights)
            with self.lock:
                is_current = watch.config_stats(folder) == layout.listing.configs
                if is_current and not isinstance(context.job.error, Cancelled):
                    self.fail(version, entry.files_of(version, own), error)
            return False
        values = read_layout(entry.name, list_folder(entry.name, folder)).values
        if version.snapshot().read != own or values != layout.values:
            return False  # It changed while it was being read, and the next polls will see that.
        with self.lock:
            if not context.job.error:
                version.detached = version.detached and origin is kept
                version.origin = origin
                version.error = None
                version.tried = own if version.detached else own | layout.listing.configs
                self._publish(version, model)
        return False

    def _model(
        self, entry: ModelEntry, version: Version, contents: Contents, context: RequestContext
    ) -> Model:
        old = version.model
        if old and version.origin and version.origin.contents == contents:
            return old
        model = load_model(version.location, contents, self._settings, self._provider, context)
        if old:
            _refuse_cut_config(old, model)
        replaced = old or entry.model
        if model.ambiguity and replaced and not replaced.ambiguity:
            raise ModelError(f"{entry.name}: {model.ambiguity}")
        to_json(model.describe())  # What /models could not list would fail it for all.
        return model

    def _publish(self, version: Version, model: Model) -> None:
        is_new = model is not version.model
        version.model = model
        network = model.predictor.networks[0]
        key = id(model.predictor.network)
        if key not in self._alive:
            self._alive[key] = model.predictor.resident_bytes
            weakref.finalize(model.predictor.network, self._alive.pop, key)
        if is_new:
            fields = {"version": model.version, "fingerprint": model.fingerprint}
            fields |= {"provider": network.provider.name, "provider_options": network.options}
            log.info("model %s is ready", model.name, extra={"fields": fields})


def free_memory() -> None:
    gc.collect()
    trim_heap()


def _label(version: Version) -> str:
    location = version.location
    return f"{location.name}@{location.version}" if location.shared else location.name


def _own_configs(version: Version) -> watch.ConfigValues | None:
    location = version.location
    return watch.config_values(location.name, location.folder) if location.shared else None


def _read(
    version: Version, layout: Layout, context: RequestContext
) -> tuple[LoadedFrom, watch.Stats]:
    """What a version's files hold now, and the state of its weight files before they were read."""
    manifest = version.location.manifest()
    with as_load(version.location.name, context):
        version.weights = weight_names(manifest, context)
        stats = watch.weight_stats(version.weights)
        contents = Contents.of(manifest, version.weights)
    return LoadedFrom(contents, _own_configs(version), layout.values), stats


def _unchanged(
    origin: LoadedFrom | None, version: Version, context: RequestContext
) -> tuple[LoadedFrom, watch.Stats] | None:
    """Return what a version was loaded from, as `_read` would, if its own files still hold that."""
    if not origin:
        return None
    manifest = origin.contents.manifest
    with suppress(ModelError, OSError):  # Reading it afresh will give the cause.
        version.weights = weight_names(manifest, context)
        stats = watch.weight_stats(version.weights)
        same_graphs = graph_hashes(manifest, version.weights) == origin.contents.graph_hashes
        if same_graphs and _own_configs(version) == origin.own_configs:
            return origin, stats
    return None


def _was_crowded(context: RequestContext, error: Exception) -> bool:
    """Return whether other work caused this error. Only a lone load can tell that it never fits."""
    refusal = context.job.error
    if context.job.waits:
        return isinstance(refusal, Busy)
    return isinstance(refusal or error, Busy | OverLimit)


def _transform_types(model: Model) -> list[type]:
    config = model.manifest.config
    return [] if config.assumed else [type(step) for step in config.steps]


def _refuse_cut_config(old: Model, new: Model) -> None:
    """Refuse a half-copied deploy.yaml, which is valid YAML whose list stops short of Normalize."""
    before = _transform_types(old)
    after = _transform_types(new)
    folded = new.predictor.input.spec.takes_pixels and new.sha256 != old.sha256
    if before[: len(after)] == after and Normalize in before[len(after) :] and not folded:
        raise ModelError(
            f"{new.name}/deploy.yaml now ends before its Normalize, so it looks half copied; copy it "
            "again, or restart the server if that is meant"
        )
