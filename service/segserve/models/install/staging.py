"""Making a model folder, which appears whole and working or not at all."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from segserve.errors import SetupError
from segserve.models.model import load_model
from segserve.models.store import name_of
from segserve.runtime.providers import CPU
from segserve.settings import Settings

_CREDITS = ("license", "licence", "notice", "readme", "copying")


def refuse_existing(target: Path, cure: str) -> None:
    if target.is_file() or (target.is_dir() and any(target.iterdir())):
        raise SetupError(f"{target} exists already; {cure}")


@contextmanager
def staged(target: Path, settings: Settings, replace: bool = False) -> Iterator[Path]:
    """An empty folder to fill. If it then loads, it becomes `target`."""
    target.parent.mkdir(parents=True, exist_ok=True)
    # It lies beside the target, so that the move is a rename. A server ignores names with a dot.
    with TemporaryDirectory(prefix=".new-", dir=target.parent) as scratch:
        folder = Path(scratch, "new")
        folder.mkdir()
        yield folder
        # The CPU is used, since models are often prepared away from the device that serves them.
        load_model(folder, name_of(target), settings, CPU)
        if replace and target.exists():
            target.rename(Path(scratch, "old"))
        if target.exists():  # It is empty, but may be a mount point or a working directory.
            shutil.copytree(folder, target, dirs_exist_ok=True)
        else:
            folder.rename(target)


def copy_credits(source: Path, target: Path) -> None:
    for path in source.iterdir():
        if path.is_file() and path.name.lower().startswith(_CREDITS):
            shutil.copyfile(path, target / path.name)
