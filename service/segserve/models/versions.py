"""A model's numbered versions, as Triton lays them out: road/1/, road/2/."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from segserve.configs import serve
from segserve.configs.manifest import Manifest, about
from segserve.configs.names import first_file
from segserve.configs.yaml_file import read_yaml
from segserve.errors import ModelError, UnknownModel, quoted
from segserve.models import triton
from segserve.models.folder import has_graph, read_manifest


@dataclass(frozen=True)
class Location:
    """Where one version of a model lies."""

    name: str
    version: int
    folder: Path
    shared: Path | None = None
    """The model's folder, whose configs serve each version that has none."""

    @property
    def model_folder(self) -> Path:
        return self.shared or self.folder

    def manifest(self) -> Manifest:
        return read_manifest(self.folder, self.name, self.shared)


def version_number(text: str) -> int | None:
    return int(text) if re.fullmatch("0|[1-9][0-9]{0,17}", text) else None


def numbered_folders(folder: Path) -> dict[int, Path]:
    """Find the version folders. Beside a model's own graph, only a folder with a graph is one."""
    is_version = has_graph if has_graph(folder) else _has_files
    numbers = ((version_number(path.name), path) for path in folder.iterdir())
    return {n: path for n, path in numbers if n is not None and path.is_dir() and is_version(path)}


def _has_files(folder: Path) -> bool:
    return any(not path.name.startswith(".") for path in folder.iterdir())


def find_versions(name: str, folder: Path) -> dict[int, Location]:
    """Return the versions in rising order. A plain folder is version 1."""
    found = {n: Location(name, n, path, folder) for n, path in numbered_folders(folder).items()}
    if not found or has_graph(folder):
        found[1] = Location(name, 1, folder)
    return dict(sorted(found.items()))


def choose_versions(
    name: str, folder: Path, versions: Collection[int]
) -> tuple[int, frozenset[int]]:
    """The version that the bare name means, and those that Triton's policy holds back.

    That is the version that serve.yaml names, else the highest that the policy allows.
    """
    pinned = _pinned_version(name, folder, versions)
    if pinned is not None:
        return pinned, frozenset()
    policy = first_file(folder, (triton.FILE,))
    if not policy:
        return max(versions), frozenset()
    with about(f"{name}/{policy.name}"):
        allowed = triton.allowed_versions(policy, versions)
        if not allowed:
            raise ModelError(f"its version_policy allows no version, and {_listed(versions)}")
    return max(allowed), frozenset(versions).difference(allowed)


def default_version(name: str, folder: Path, versions: Collection[int]) -> int:
    return choose_versions(name, folder, versions)[0]


def _pinned_version(name: str, folder: Path, versions: Collection[int]) -> int | None:
    path = first_file(folder, serve.FILES)
    if not path:
        return None
    with about(f"{name}/{path.name}"):
        content = read_yaml(path, words=serve.TEXT_KEYS)
        serve.parse_serve(content)  # A misspelt key must not pass for no version.
        named = (content or {}).get(serve.VERSION_KEY)
        if named is None:
            return None
        number = version_number(str(named))
        if number not in versions:
            raise ModelError(f"version is {quoted(named)}, but {_listed(versions)}")
        return number


def split_name(text: str, names: Collection[str]) -> tuple[str, str | None]:
    """The model and the version that NAME@VERSION means. A model that is really named so wins."""
    name, at, version = text.rpartition("@")
    return (name, version) if at and text not in names and name in names else (text, None)


def existing_version(
    name: str, text: str, versions: Collection[int], held_back: Collection[int] = ()
) -> int:
    number = version_number(text)
    if number in held_back:
        raise UnknownModel(
            f"version {number} of model {quoted(name)} is held back by the version_policy in its "
            f"{triton.FILE}; change that policy, or name a version in serve.yaml"
        )
    if number is None or number not in versions:
        raise UnknownModel(
            f"model {quoted(name)} has no version {quoted(text)}; {_listed(versions)}"
        )
    return number


def _listed(versions: Collection[int]) -> str:
    return f"the versions are: {', '.join(map(str, versions))}"
