"""Whether the files that a load reads have changed, or are still being written."""

import hashlib
import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from time import time

from segserve.configs import serve
from segserve.configs.manifest import read_serve
from segserve.configs.names import is_like, tidied
from segserve.models import triton
from segserve.models.fingerprint import WeightNames, sha256_of
from segserve.models.folder import CONFIG_NAMES
from segserve.models.versions import Location
from segserve.system.files import changed_ns

_CONFIGS = {*CONFIG_NAMES, *serve.FILES, triton.FILE}
_GRAPH_FOLDERS = ("onnx", "model.onnx")
_STALLED_SECONDS = 10  # A partial file that has not grown for this long has been abandoned.
_QUIET_SECONDS = 2  # Two polls in a row would have agreed on a file that is this old.

Stats = frozenset[tuple[Path, int, int, int, int]]
ConfigValues = frozenset[tuple[str, str]]
"""What a folder's configs say of a version. Which version is served is no part of it."""


@dataclass(frozen=True)
class Snapshot:
    """One look at a version's own files. Two equal ones in a row show that they are still.

    The configs in the model's folder are left out, since they belong to its `Layout`.
    """

    read: Stats
    """The state of the files that a load would read, or choose among."""
    partial: Stats
    """The state of the files that may be copies of those on their way in."""
    arriving: bool
    """Whether one is hidden under the name of the weights, as rsync writes it, and is fresh."""


def snapshot(location: Location, weights: WeightNames = ()) -> Snapshot:
    folder = location.folder
    beside = _listed(folder)
    for name in _GRAPH_FOLDERS:
        if os.path.isdir(folder / name):
            beside += _listed(folder / name)
    large = {path for path in beside if _is_graph(path)} | _weight_paths(weights)
    configs = set(_config_files(folder))
    names = {path.name for path in large | configs}
    partial = _stats(
        path
        for path in set(beside) - large - configs
        if path.name.startswith(".") or any(name in path.name for name in names)
    )
    prefixes = tuple(f".{path.name}." for path in large)
    arriving = _any_fresh(stat[0] for stat in partial if stat[0].name.startswith(prefixes))
    return Snapshot(_stats(large | configs if location.shared else large), partial, arriving)


def version_is_arriving(folder: Path) -> bool:
    """Whether rsync is writing a graph into a numbered folder, as it does after the shared configs."""
    return _any_fresh(folder.glob("[0-9]*/.*.onnx.*"))


def weight_stats(weights: WeightNames) -> Stats:
    return _stats(_weight_paths(weights))


def config_stats(folder: Path) -> Stats:
    return _stats(_config_files(folder))


def folder_stats(folder: Path) -> Stats:
    """The state of a folder itself, which changes when a name in it comes or goes."""
    return _stats([folder])


def file_stats(path: Path) -> Stats:
    return _stats([path])


def settings_hash(path: Path) -> bytes:
    """A hash of a serve.yaml's lines but its `version`. It is far quicker than reading the YAML."""
    lines = path.read_bytes().splitlines() if path.is_file() else []
    pin = f"{serve.VERSION_KEY}:".encode()
    return hashlib.sha256(b"\n".join(line for line in lines if not line.startswith(pin))).digest()


def is_quiet(stats: Stats) -> bool:
    """Whether these files are so old that one look shows them to be still."""
    return not changed_since(stats, time() - _QUIET_SECONDS)


def changed_since(stats: Stats, moment: float) -> frozenset[Path]:
    """The files that were written after a moment. An archive's dates may lie far in the future."""
    latest = time() + _QUIET_SECONDS
    return frozenset(
        path
        for path, _, _, *times in stats
        if any(moment < nanoseconds / 1e9 < latest for nanoseconds in times)
    )


def config_values(name: str, folder: Path) -> ConfigValues:
    values = {}
    for path in _config_files(folder):
        if tidied(path.name) in CONFIG_NAMES:
            values[path.name] = sha256_of(path)
    values["serve"] = read_serve(folder, name).model_dump_json(exclude_defaults=True)
    return frozenset(values.items())


def _any_fresh(paths: Iterable[Path]) -> bool:
    return any(abs(time() - changed / 1e9) < _STALLED_SECONDS for *_, changed in _stats(paths))


def _is_graph(path: Path) -> bool:
    return path.suffix.lower() == ".onnx" and not path.name.startswith(".") and os.path.isfile(path)


def _weight_paths(weights: WeightNames) -> set[Path]:
    """List where the weights may lie: beside each graph, or beside its target if it is a link."""
    beside_links = {graph.parent / name for graph, name in weights}
    return beside_links | {Path(os.path.realpath(graph)).parent / name for graph, name in weights}


@lru_cache(4096)
def _may_be_config(name: str) -> bool:
    """A file that is nearly named as a config is read, or makes its model ambiguous."""
    return any(is_like(name, config) for config in _CONFIGS)


def _config_files(folder: Path) -> list[Path]:
    return [path for path in _listed(folder) if _may_be_config(path.name) and os.path.isfile(path)]


def _listed(folder: Path) -> list[Path]:
    try:
        return list(folder.iterdir())
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return []


def _stats(paths: Iterable[Path]) -> Stats:
    """Return each file's identity, size and times. Links are followed, since Kubernetes swaps them."""
    found = set()
    for path in paths:
        with suppress(OSError):  # The link may dangle, or the file may have just gone.
            info = os.stat(path)
            found.add((path, info.st_ino, info.st_size, info.st_mtime_ns, changed_ns(path, info)))
    return frozenset(found)
