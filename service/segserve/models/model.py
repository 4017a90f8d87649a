"""A loaded model: one version of one folder, in an object that never changes."""

from dataclasses import dataclass
from typing import Any

from segserve.configs.manifest import Manifest
from segserve.imaging.classes import Class
from segserve.predictors.predictor import Predictor


@dataclass(frozen=True)
class Model:
    """A predictor, and where it came from."""

    version: int
    manifest: Manifest
    sha256: str
    fingerprint: str
    """A hash of every file that the load read."""
    predictor: Predictor
    findings: dict[str, Any]
    """What the graph turned out to be, and what was done about it."""

    @property
    def name(self) -> str:
        return self.predictor.name

    @property
    def classes(self) -> tuple[Class, ...]:
        return self.predictor.classes

    @property
    def ambiguity(self) -> str | None:
        return self.predictor.ambiguity

    def describe(self) -> dict[str, Any]:
        predictor = self.predictor
        serve = self.manifest.serve
        network = predictor.networks[0]
        return {
            "task": predictor.task,
            "provider": network.provider.name,
            "provider_options": network.options,
            "cpu_nodes": network.cpu_nodes,
            "sha256": self.sha256,
            "fingerprint": self.fingerprint,
            "ambiguity": self.ambiguity,
            "config": self.manifest.config.source,
            **predictor.input.describe(),
            "classes": [vars(item) for item in self.classes],
            "tile": serve.tile and list(serve.tile),
            "pad_to": list(map(list, serve.pad_to)),
            "resolution": serve.resolution,
            "jpeg_decode": serve.jpeg_decode,
            "outputs": list(predictor.outputs),
            "options": sorted(predictor.options),
            **self.findings,
            "description": serve.description,
            "license": serve.license,
        }
