"""A hash that tells which model is served."""

import hashlib
from pathlib import Path

from segserve.models.manifest import Manifest
from segserve.runtime.graph import files


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def fingerprint(manifest: Manifest) -> str:
    """Of the graph, its weight files and its configs. A copy in another place has the same one."""
    names = files.external_files(manifest.onnx)
    weights = (files.weight_file(manifest.onnx, name) for name in names)
    hashes = map(sha256_of, (manifest.onnx, *weights, *manifest.config_files))
    return hashlib.sha256("".join(hashes).encode()).hexdigest()
