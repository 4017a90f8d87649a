"""The store on disk: which folders are models, and whether they have changed."""

import os
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from segserve.context import run_inline
from segserve.errors import SetupError, UnknownModel, quoted
from segserve.models.configs import deploy
from segserve.models.manifest import Manifest, config_file, onnx_files
from segserve.models.model import Model, load_model
from segserve.runtime.providers import Provider
from segserve.scheduling.scheduler import Scheduler
from segserve.settings import Settings

LOCAL = Path("model_store")
_PACKAGE = Path(__file__).parents[1]
# The wheel carries a copy of the checkout's folder, which an editable install reads in place.
_BUILT_IN = next(
    (p for p in (_PACKAGE / "portrait", _PACKAGE.parents[1] / LOCAL / "portrait") if p.is_dir()),
    _PACKAGE / "portrait",
)
SAMPLE_PHOTO = _BUILT_IN / "astronaut.jpg"
Fingerprint = frozenset[tuple[str, int, int, int, int]]


def name_of(folder: Path) -> str:
    """A folder's name as text that can go into JSON, whatever its bytes."""
    return os.fsencode(Path(os.path.abspath(folder)).name).decode(errors="replace")


def is_model(folder: Path) -> bool:
    return bool(config_file(folder) or onnx_files(folder))


def is_one_model(store: Path) -> bool:
    """Whether a store is a model's folder by its config. Other tools also write a pipeline.json."""
    if not (config := config_file(store)):
        return False
    return config.name in deploy.FILES or bool(onnx_files(store) or any(store.glob("onnx/*.onnx")))


@dataclass(frozen=True)
class Store:
    """A folder of model folders, or one model folder by itself."""

    root: Path
    default: str | None = None

    @staticmethod
    def of(settings: Settings) -> "Store":
        if settings.store and not settings.store.is_dir():
            raise SetupError(
                f"the store {settings.store} is not a folder; check --store or SEGSERVE_STORE"
            )
        if settings.store or LOCAL.is_dir():
            return Store(settings.store or LOCAL, settings.default_model)
        return Store(_BUILT_IN, settings.default_model)

    def scan(self) -> dict[str, Path]:
        """Folders by model name."""
        folders = [
            p for p in sorted(self.root.iterdir()) if p.is_dir() and not p.name.startswith(".")
        ]
        # A stray .onnx beside model folders does not make the store itself a model.
        if is_one_model(self.root) or (onnx_files(self.root) and not folders):
            return {self.default or name_of(self.root): self.root}
        return {name_of(p): p for p in folders if p.name not in ("lost+found", "__MACOSX")}

    def default_among(self, names: Collection[str]) -> str | None:
        return self.default or (next(iter(names)) if len(names) == 1 else None)

    def find(self, model: str | None) -> tuple[Path, str]:
        """The folder and name that a command's MODEL argument means."""
        if model and Path(model).is_dir() and is_model(Path(model)):
            return Path(model), name_of(Path(model))
        folders = self.scan()
        name = model or self.default_among(folders)
        names = ", ".join(folders) or "none"
        if name is None:
            raise SetupError(f"name a model with --model; {self.root} has: {names}")
        if name not in folders and name == _BUILT_IN.name:
            return _BUILT_IN, name
        if name not in folders:
            raise UnknownModel(
                f"{quoted(name)} is not a model folder, and {self.root} has: {names}"
            )
        return folders[name], name


def open_model(
    model: str | None,
    settings: Settings,
    provider: Provider,
    scheduler: Scheduler,
    edit_manifest: Callable[[Manifest], Manifest] = lambda manifest: manifest,
) -> Model:
    folder, name = Store.of(settings).find(model)
    return run_inline(
        scheduler,
        lambda context: load_model(folder, name, settings, provider, context, edit_manifest),
    )


def fingerprint(folder: Path) -> Fingerprint:
    """Changes when any file does. Links are followed, which is how Kubernetes swaps a volume."""
    found = set()
    for parent, folders, files in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith(".")]
        for name in files:
            with suppress(OSError):  # The link may dangle, or the file may have just gone.
                if not name.startswith("."):
                    info = os.stat(path := os.path.join(parent, name))
                    found.add((path, info.st_ino, info.st_size, info.st_mtime_ns, info.st_ctime_ns))
    return frozenset(found)
