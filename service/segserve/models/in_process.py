"""Models inside somebody else's program: loading one, and finding it again in another process."""

import os
import threading
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from segserve.errors import ModelError, UnknownModel
from segserve.models import watch
from segserve.models.model import Model
from segserve.models.store import Store, is_any_model, open_model, provider_for
from segserve.scheduling.memory import MemoryBudget
from segserve.scheduling.scheduler import Scheduler
from segserve.scheduling.workers import Workers
from segserve.settings import SERVER_ONLY, Settings
from segserve.system.blas import blas_threads
from segserve.system.limits import MB, usable_cores


class Loaded(NamedTuple):
    """A model, with what its requests need."""

    model: Model
    settings: Settings
    scheduler: Scheduler


def load_here(name: str, settings: Settings) -> Loaded:
    provider = provider_for(settings, name)
    scheduler = _scheduler(settings.max_memory_mb)
    with blas_threads(settings.threads):
        return Loaded(open_model(name, settings, provider, scheduler), settings, scheduler)


@cache
def _scheduler(max_memory_mb: float) -> Scheduler:
    """Models that are loaded with the same limit share it."""
    scheduler = Scheduler(usable_cores(), MemoryBudget.of_library(max_memory_mb * MB))

    def start_afresh() -> None:
        scheduler.forget_jobs()
        scheduler.workers = Workers()

    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=start_afresh)
    return scheduler


def folder_of(name: str, loaded: Loaded) -> str:
    """What means this very version from any working folder, with no store, after any rollout."""
    location = Store.of(loaded.settings).find(name)
    if location.shared and Path(name).resolve() == location.folder.resolve():
        return os.path.abspath(name)  # Its own path reaches a version that a policy holds back.
    return f"{os.path.abspath(location.model_folder)}@{loaded.model.version}"


@dataclass(frozen=True)
class Reference:
    """All that is pickled of a model."""

    folder: str
    """With its version."""
    settings: tuple[tuple[str, Any], ...]
    fingerprint: str

    @staticmethod
    def to(folder: str, model: Model, settings: Settings) -> "Reference":
        """Keys stay behind. Cores and memory that nobody chose are those of the other machine."""
        unchosen = {"threads", "max_memory_mb"} - settings.model_fields_set
        left_out = {*SERVER_ONLY, "store", "default_model", *unchosen}
        kept = settings.model_dump(exclude=left_out)
        return Reference(folder, tuple(kept.items()), model.fingerprint)


@dataclass
class _Slot:
    """Where a process keeps the model of one folder and settings. New files take the old ones' place."""

    lock: threading.Lock = field(default_factory=threading.Lock)
    loaded: Loaded | None = None
    files: watch.Stats = frozenset()
    """Their state before that load. While it lasts, another load would find the same model."""


_slots: dict[object, _Slot] = {}


def load_once(reference: Reference) -> Loaded:
    """The process keeps the model, since each task of a worker brings a new copy of the reference."""
    # A forked process may have inherited a slot whose lock another thread held.
    slot = _slots.setdefault((os.getpid(), reference.folder, reference.settings), _Slot())
    with slot.lock:
        if not slot.loaded or slot.loaded.model.fingerprint != reference.fingerprint:
            files = _files_of(reference)
            if not slot.loaded or files != slot.files:
                slot.loaded = None
                slot.loaded = load_here(reference.folder, Settings.read(**dict(reference.settings)))
                slot.files = files
        loaded = slot.loaded
    if loaded.model.fingerprint != reference.fingerprint:
        raise ModelError(
            f"{reference.folder} has the fingerprint {loaded.model.fingerprint} here, and had "
            f"{reference.fingerprint} where it was loaded; give every machine the same files, or "
            "load it again"
        )
    return loaded


def _files_of(reference: Reference) -> watch.Stats:
    """Every file in the folder counts, since a graph may keep its weights in any of them."""
    folder = Path(reference.folder)
    if not folder.is_dir():
        folder = Path(reference.folder.rpartition("@")[0] or folder)
    if not is_any_model(folder):
        raise UnknownModel(
            f"the model was loaded from {folder}, which is no model folder here; give every "
            "machine the same files at that path"
        )
    location = Store(folder).find(reference.folder)
    own = (watch.file_stats(path) for path in location.folder.rglob("*"))
    return watch.config_stats(location.model_folder).union(*own)
