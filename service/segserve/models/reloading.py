"""Loads versions in the background, and swaps each in once it has answered a request."""

import gc
import logging
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from time import monotonic

from pydantic_core import to_json

from segserve.configs import serve
from segserve.configs.manifest import Manifest
from segserve.configs.names import tidied
from segserve.context import RequestContext
from segserve.errors import (
    Busy,
    Cancelled,
    ModelError,
    OverLimit,
    SegserveError,
    is_out_of_memory,
    printable,
)
from segserve.imaging.preprocess.transforms import Normalize
from segserve.models import watch
from segserve.models.entry import LoadedFrom, ModelEntry, Version
from segserve.models.fingerprint import Contents, graph_hashes, weight_names
from segserve.models.folder import serve_folder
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
_MOST_ON_REQUEST = 4  # Further loads of models that do not stay wait in line.
_LONGEST_LEAD = 10.0  # While memory is short, one of them waits this long for the one before it.
_SHORT_SECONDS = 300.0


class Loader:
    """Runs loads in the background. Its lock guards every `ModelEntry` and `Version`.

    Loads run side by side, and then never wait for memory. One that finds too little gives up all
    that it holds, and starts again once it can run alone. So no load can wait for another's memory.
    """

    def __init__(
        self,
        settings: Settings,
        provider: Provider,
        scheduler: Scheduler,
        on_end: Callable[[ModelEntry, Version], None],
    ) -> None:
        self._settings = settings
        self._provider = provider
        self._scheduler = scheduler
        self._on_end = on_end
        self.lock = threading.RLock()
        self.stopping = threading.Event()
        self._loading: dict[Version, ModelEntry] = {}
        self._turns = FifoLock()
        self._on_request = ThreadPoolExecutor(_MOST_ON_REQUEST, "load")
        self._lining_up = threading.Lock()
        self._previous_ended: threading.Event | None = None
        self._short_until = 0.0

    def note_shortage(self) -> None:
        """Say that a model had to be closed for its memory."""
        self._short_until = monotonic() + _SHORT_SECONDS

    def stop(self) -> None:
        """From now on, load only for the requests that the server still has to finish."""
        with self.lock:
            self.stopping.set()
            for version, entry in self._loading.items():
                if version not in entry.awaited:
                    version.cancel_load("the server is stopping")

    def start(self, entry: ModelEntry, version: Version) -> threading.Thread | None:
        """Begin a load. A version that stays gets a thread of its own, which is returned."""
        with self.lock:
            if version.load or not self._is_needed(entry, version):
                return None
            context = self._context(version, waits=False)
            thread = None
            # The load cannot end before it is listed, since that takes the lock.
            if entry.keeps(version):
                thread = threading.Thread(
                    target=self._load, args=(entry, version, context), name="load"
                )
                thread.start()
            else:
                self._on_request.submit(self._load_on_request, entry, version, context)
            version.load = context
            self._loading[version] = entry
            return thread

    def _is_needed(self, entry: ModelEntry, version: Version) -> bool:
        if self.stopping.is_set() and version not in entry.awaited:
            return False
        return entry.needs(version)

    def _context(self, version: Version, waits: bool) -> RequestContext:
        context = RequestContext(self._scheduler, waits)
        context.job.model = version.label
        return context

    def fail(self, version: Version, files: watch.Stats, error: Exception) -> None:
        out_of_memory = is_out_of_memory(error)
        message = "the system is out of memory" if out_of_memory else printable(str(error))
        if (version.error, version.tried) != (message, files):
            known = out_of_memory or isinstance(error, SegserveError | OSError)
            trace = None if known else error
            log.error("model %s failed to load: %s", _label(version), message, exc_info=trace)
        with self.lock:
            version.fail(message or repr(error), files)

    def _load_on_request(
        self, entry: ModelEntry, version: Version, context: RequestContext
    ) -> None:
        """Go one by one while memory is short, since several peaks would close all other models."""
        ended = threading.Event()
        with self._lining_up:
            if self._previous_ended and monotonic() < self._short_until:
                self._previous_ended.wait(_LONGEST_LEAD)
            self._previous_ended = ended
        try:
            self._load(entry, version, context)
        finally:
            ended.set()

    def _load(self, entry: ModelEntry, version: Version, context: RequestContext) -> None:
        first = not (version.model or entry.model)
        try:
            self._take_turns(entry, version, context)
        except Exception as error:
            self.fail(version, frozenset(), error)
        finally:
            with self.lock:
                del self._loading[version]
                version.load = None
                entry.promote()
                entry.grant(entry.waiting)
                for lease in entry.waiting:
                    is_futile = version.error or self.stopping.is_set()
                    if is_futile and entry.version_for(lease.number) is version:
                        lease.settled.set_result(None)
        # Where nothing was dropped, the first request should find the warm-up's memory still mapped.
        if not first or version.error:
            free_memory()
        self._on_end(entry, version)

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
            if alone:  # Requests hold the memory, or the models that they use do.
                if not entry.keeps(version):
                    return  # It leaves its thread to other loads, and the next poll starts it again.
                self.stopping.wait(pause)
                pause = min(2 * pause, _LONGEST_PAUSE)
            with self.lock:
                if not self._is_needed(entry, version):
                    return
                version.load = context = self._context(version, waits=True)
            if not alone:
                log.info("model %s waits for its turn, since memory is short", _label(version))

    def _attempt(self, entry: ModelEntry, version: Version, context: RequestContext) -> bool:
        """Try one load. Return whether other work held the memory, in which case nothing has failed."""
        folder = version.location.model_folder
        with self.lock:
            if not self._is_needed(entry, version):
                return False  # Its requests left while it waited in line.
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
                version.lost = None
                version.error = None
                version.tried = own if version.detached else own | layout.listing.configs
                if not version.model and version is entry.serving and version is not entry.wanted:
                    entry.superseded = version
                self._publish(version, model)
        return False

    def _model(
        self, entry: ModelEntry, version: Version, contents: Contents, context: RequestContext
    ) -> Model:
        old = version.model
        if old and version.origin and version.origin.contents == contents:
            return old
        model = load_model(version.location, contents, self._settings, self._provider, context)
        if version.origin:
            _refuse_cut_config(version.origin.contents, model)
        replaced = old or entry.model
        if model.ambiguity and replaced and not replaced.ambiguity:
            raise ModelError(f"{entry.name}: {model.ambiguity}")
        to_json(model.describe())  # What /models could not list would fail it for all.
        return model

    def _publish(self, version: Version, model: Model) -> None:
        is_new = model is not version.model
        version.model = model
        network = model.predictor.networks[0]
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
    _refuse_lost_configs(version, manifest)
    with as_load(version.location.name, context):
        version.weights = weight_names(manifest, context)
        stats = watch.weight_stats(version.weights)
        contents = Contents.of(manifest, version.weights)
    return LoadedFrom(contents, _own_configs(version), layout.values), stats


def _refuse_lost_configs(version: Version, manifest: Manifest) -> None:
    """Refuse to pair a version's weights with configs that were written for another version."""
    location = version.location
    shares_serve = serve_folder(location.folder, location.shared) == location.model_folder
    for path in sorted(version.lost.files if version.lost else ()):
        if path in manifest.config_files or (shares_serve and tidied(path.name) in serve.FILES):
            raise ModelError(
                f"{location.name}: {path.name} was changed while this version was idle, and may "
                f"now be meant for another; give version {location.version} a {path.name} of its "
                f"own, in {location.name}/{location.version}, or restart the server if it suits both"
            )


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


def _transform_types(manifest: Manifest) -> list[type]:
    config = manifest.config
    return [] if config.assumed else [type(step) for step in config.steps]


def _refuse_cut_config(old: Contents, new: Model) -> None:
    """Refuse a half-copied deploy.yaml, which is valid YAML whose list stops short of Normalize."""
    before = _transform_types(old.manifest)
    after = _transform_types(new.manifest)
    folded = new.predictor.input.spec.takes_pixels and new.sha256 != old.graph_hashes[0]
    if before[: len(after)] == after and Normalize in before[len(after) :] and not folded:
        raise ModelError(
            f"{new.name}/deploy.yaml now ends before its Normalize, so it looks half copied; copy it "
            "again, or restart the server if that is meant"
        )
