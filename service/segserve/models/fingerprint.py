"""What a version's files hold, and the hash that tells which model is served."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

from segserve.configs.manifest import Manifest
from segserve.context import RequestContext
from segserve.runtime.graph import files

WeightNames = tuple[tuple[Path, str], ...]
"""Each graph that has external weights, with the name of each of their files."""


@dataclass(frozen=True)
class Contents:
    """A version's weights, configs and labels, as one value. It holds the weights by their hashes."""

    manifest: Manifest
    graph_hashes: tuple[str, ...]
    """The hashes of the graphs, and then of their weight files."""
    config_hashes: tuple[str, ...]

    @staticmethod
    def of(manifest: Manifest, weights: WeightNames) -> "Contents":
        configs = tuple(map(sha256_of, manifest.config_files))
        return Contents(manifest, graph_hashes(manifest, weights), configs)

    @property
    def fingerprint(self) -> str:
        """A hash of all the contents. A copy of the folder in another place has the same one."""
        # serve.yaml counts by its values, so pinning a version changes no version's fingerprint.
        settings = self.manifest.serve.model_dump_json(exclude_defaults=True)
        text = "".join((*self.graph_hashes, *self.config_hashes, settings))
        return hashlib.sha256(text.encode()).hexdigest()


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def weight_names(manifest: Manifest, context: RequestContext) -> WeightNames:
    with context.reserving(2 * max(graph.stat().st_size for graph in manifest.graphs)):
        # A graph names a weight file under this key, and a search is far quicker than a parse.
        graphs = [graph for graph in manifest.graphs if files.mentions(graph, "location")]
        return tuple((graph, name) for graph in graphs for name in files.external_files(graph))


def graph_hashes(manifest: Manifest, weights: WeightNames) -> tuple[str, ...]:
    paths = (*manifest.graphs, *(files.weight_file(graph, name) for graph, name in weights))
    return tuple(map(sha256_of, paths))
