"""The store on disk: which folders are models, and whether they have changed."""

import os
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from segserve.configs import deploy, serve
from segserve.configs.manifest import Manifest
from segserve.configs.names import first_file
from segserve.context import RequestContext, run_inline
from segserve.errors import ModelError, SegserveError, SetupError, UnknownModel, quoted
from segserve.models import triton, watch
from segserve.models.fingerprint import Contents, weight_names
from segserve.models.folder import config_file, has_graph, onnx_files
from segserve.models.load import as_load, load_model
from segserve.models.model import Model
from segserve.models.versions import (
    Location,
    choose_versions,
    default_version,
    existing_version,
    find_versions,
    numbered_folders,
    split_name,
    version_number,
)
from segserve.runtime.providers import Provider, takes_device_id
from segserve.runtime.session import working_provider
from segserve.scheduling.scheduler import Scheduler
from segserve.settings import ALL, Settings
from segserve.system.built_in import BUILT_IN

LOCAL = Path("model_store")
_MOST_READS = 3


def name_of(folder: Path) -> str:
    """A folder's name as text that can go into JSON. Bytes that are not UTF-8 are escaped."""
    return os.fsencode(Path(os.path.abspath(folder)).name).decode(errors="backslashreplace")


def check_name(name: str, folder: Path) -> None:
    """Refuse a name that `name_of` had to escape, since no client could send it."""
    on_disk = os.fsencode(os.path.basename(os.path.abspath(folder)))
    if name == name_of(folder) and name.encode() != on_disk:
        raise ModelError(f"{name}: the folder's name is not UTF-8; rename it")


def is_model(folder: Path) -> bool:
    return bool(config_file(folder) or onnx_files(folder))


def is_one_model(store: Path) -> bool:
    """Whether a store is a model's folder by its config. Other tools also write a pipeline.json."""
    config = config_file(store)
    if config and (config.name in deploy.FILES or has_graph(store)):
        return True
    shared = config or first_file(store, (*serve.FILES, triton.FILE))
    return bool(shared and _holds_only_versions(store))


def _may_be_folder(path: os.DirEntry[str]) -> bool:
    """A link that cannot be followed is listed, so that its error shows as that model's."""
    try:
        return path.is_dir()
    except OSError:
        return True


def _may_be_model(folder: Path) -> bool:
    try:
        return is_any_model(folder)
    except OSError:
        return False


def _subfolders(store: Path) -> list[Path]:
    with os.scandir(store) as listed:  # This tells a folder from a file without a call for each.
        names = [path.name for path in listed if path.name[0] != "." and _may_be_folder(path)]
    return [store / name for name in sorted(names) if name not in ("lost+found", "__MACOSX")]


def _holds_only_versions(folder: Path) -> bool:
    numbers = [version_number(path.name) for path in _subfolders(folder)]
    return bool(numbers) and None not in numbers


@dataclass(frozen=True)
class Store:
    """A folder of model folders, or one model folder by itself."""

    root: Path
    default: str | None = None
    is_named: bool = False
    """Whether the user chose it, so that the built-in model must not stand in for any of its own."""

    @staticmethod
    def of(settings: Settings) -> "Store":
        if settings.store and not settings.store.is_dir():
            raise SetupError(
                f"the store {settings.store} is not a folder; check --store or SEGSERVE_STORE"
            )
        root = settings.store or (LOCAL if LOCAL.is_dir() else BUILT_IN)
        return Store(root, settings.default_model, bool(settings.store))

    @staticmethod
    def to_serve(settings: Settings) -> "Store":
        store = Store.of(settings)
        for name in (settings.default_model, *settings.required):
            if name and name != ALL:
                store._refuse_built_in(name)
        return store

    def _refuse_built_in(self, name: str) -> None:
        if self._is_built_in and name not in (BUILT_IN.name, f"{BUILT_IN.name}@1"):
            raise UnknownModel(
                f"there is no model {quoted(name)}, since there is no store: no ./{LOCAL}, and no "
                "other in --store or SEGSERVE_STORE. Check the working directory or the mount"
            )

    @property
    def _is_built_in(self) -> bool:
        return self.root.resolve() == BUILT_IN.resolve() and not self.is_named

    def scan(self) -> dict[str, Path]:
        """Return each model's folder, by its name."""
        if self._is_built_in:
            return {BUILT_IN.name: self.root}
        folders = {name_of(folder): folder for folder in _subfolders(self.root)}
        # KServe mounts one model's folder, and gives its name as the default.
        versioned = self._default_name not in (None, *folders) and _holds_only_versions(self.root)
        # A stray .onnx beside model folders does not make the store itself a model.
        is_bare = onnx_files(self.root) and not any(map(_may_be_model, folders.values()))
        if is_one_model(self.root) or is_bare or versioned:
            return {self._default_name or name_of(self.root): self.root}
        return folders

    @property
    def _default_name(self) -> str | None:
        """The default model without its @VERSION, unless the store is really named so."""
        name, _, version = (self.default or "").rpartition("@")
        if name and version_number(version) is not None and self.default != name_of(self.root):
            return name
        return self.default

    def default_among(self, names: Collection[str]) -> str | None:
        return self.default or (next(iter(names)) if len(names) == 1 else None)

    def find(self, model: str | None) -> Location:
        """Find what a command's MODEL argument means: a folder or a name, with or without @VERSION."""
        paths = (model, model.rpartition("@")[0]) if model else ()
        folders = {text: Path(text) for text in paths if text and is_any_model(Path(text))}
        if model and folders:
            path, version = split_name(model, folders)
            return location_at(folders[path], version)
        folders = self.scan()
        if not self.is_named and model and model.partition("@")[0] == BUILT_IN.name:
            folders.setdefault(BUILT_IN.name, BUILT_IN)
        names = ", ".join(folders) or "none"
        text = model or self.default_among(folders)
        if text is None:
            raise SetupError(f"name a model with --model; {self.root} has: {names}")
        name, version = split_name(text, folders)
        self._refuse_built_in(name)
        if name not in folders:
            raise UnknownModel(
                f"{quoted(name)} is not a model folder, and {self.root} has: {names}"
            )
        return _chosen(name, folders[name], version)


def is_any_model(folder: Path) -> bool:
    return folder.is_dir() and (
        is_model(folder) or any(map(has_graph, numbered_folders(folder).values()))
    )


def location_at(folder: Path, version: str | None) -> Location:
    parent = Path(os.path.abspath(folder)).parent
    if not version and version_number(name_of(folder)) is not None and is_one_model(parent):
        # A version's own path reaches it even where a policy holds it back.
        name = name_of(parent)
        versions = find_versions(name, parent)
        return versions[existing_version(name, name_of(folder), versions)]
    return _chosen(name_of(folder), folder, version)


def _chosen(name: str, folder: Path, version: str | None) -> Location:
    versions = find_versions(name, folder)
    if version is None:
        return versions[default_version(name, folder, versions)]
    held_back: Collection[int] = ()
    with suppress(ModelError):  # A bad choice of the default version fails only the bare name.
        held_back = choose_versions(name, folder, versions)[1]
    return versions[existing_version(name, version, versions, held_back)]


def provider_for(settings: Settings, model: str | None = None) -> Provider:
    """Return the provider, after checking it on the device of this model, or of the store's first."""
    if not takes_device_id(settings.provider):
        return working_provider(settings.provider)
    ids: list[object] = []
    folders: dict[str, Path] = {}
    with suppress(SegserveError, OSError):  # The load will report these.
        store = Store.of(settings)
        folders = {} if model else store.scan()
    for name in [model] if model else folders:
        with suppress(Exception):  # This folder's load will report it.
            location = store.find(name) if model else _chosen(name, folders[name], None)
            options = location.manifest().serve.provider_options
            ids.append(
                next((own["device_id"] for own in options.values() if "device_id" in own), None)
            )
        if None in ids or (ids and settings.on_demand):
            break
    return working_provider(settings.provider, str(ids[0]) if ids and None not in ids else None)


def open_model(
    model: str | None,
    settings: Settings,
    provider: Provider,
    scheduler: Scheduler,
    edit_manifest: Callable[[Manifest], Manifest] = lambda manifest: manifest,
    one_request: bool = False,
) -> Model:
    """Load a model for a command or for Python. Files that change meanwhile are read again."""
    store = Store.of(settings)

    def load(context: RequestContext) -> Model | None:
        location = store.find(model)
        before = _stats_of(location)
        manifest = edit_manifest(location.manifest())
        with as_load(location.name, context):
            weights = weight_names(manifest, context)
            weight_stats = watch.weight_stats(weights)
            contents = Contents.of(manifest, weights)
        loaded = load_model(location, contents, settings, provider, context, one_request)
        unchanged = (before, weight_stats) == (_stats_of(location), watch.weight_stats(weights))
        return loaded if unchanged and store.find(model) == location else None

    for _ in range(_MOST_READS):
        loaded = run_inline(scheduler, load)
        if loaded:
            return loaded
    raise ModelError(
        f"{store.find(model).name}: its files keep changing while they are read; try again when "
        "the copy is complete"
    )


def _stats_of(location: Location) -> watch.Stats:
    return watch.snapshot(location).read | watch.config_stats(location.model_folder)
