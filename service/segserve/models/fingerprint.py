"""A hash that tells which model is served."""

import hashlib
from pathlib import Path

from segserve.context import RequestContext
from segserve.models.manifest import Manifest
from segserve.runtime.graph import files


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def weight_files(manifest: Manifest, context: RequestContext) -> tuple[tuple[Path, str], ...]:
    """Each graph that has external weights, with the name of each of their files."""
    with context.reserving(2 * max(graph.stat().st_size for graph in manifest.graphs)):
        return tuple(
            (graph, name) for graph in manifest.graphs for name in files.external_files(graph)
        )


def fingerprint(manifest: Manifest, context: RequestContext) -> str:
    """Of the graph, its weight files and its configs. A copy in another place has the same one."""
    weights = (files.weight_file(*named) for named in weight_files(manifest, context))
    hashes = map(sha256_of, (*manifest.graphs, *weights, *manifest.config_files))
    # serve.yaml counts by its values, so pinning a version changes no version's fingerprint.
    settings = manifest.serve.model_dump_json(exclude_defaults=True)
    return hashlib.sha256("".join((*hashes, settings)).encode()).hexdigest()
