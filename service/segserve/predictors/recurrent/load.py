"""Loading a recurrent matting model, which needs no config."""

from pathlib import Path

import numpy as np

from segserve.configs.config import Config
from segserve.configs.manifest import Manifest
from segserve.context import RequestContext
from segserve.errors import ModelError
from segserve.geometry import Size
from segserve.imaging.preprocess.preprocessor import Affine
from segserve.imaging.preprocess.transforms import Normalize
from segserve.predictors import loading
from segserve.predictors.recurrent.network import RecurrentNetwork, is_recurrent
from segserve.predictors.recurrent.predictor import RecurrentPredictor
from segserve.predictors.semantic.graph.output_spec import Kind
from segserve.runtime.providers import ProviderConfig
from segserve.settings import Settings

_CONFIG = Config("the graph", (Normalize(mean=(0,), std=(1,)),))
_SERVE_KEYS = {
    "task",
    "precision",
    "labels",
    "colors",
    "channel_order",
    "bands",
    "range",
    "downsample_ratio",
    "provider_options",
    "description",
    "license",
}


def recognise_graph(path: Path) -> Config | None:
    return _CONFIG if is_recurrent(path) else None


def load(
    manifest: Manifest,
    name: str,
    settings: Settings,
    target: ProviderConfig,
    context: RequestContext,
) -> loading.Loaded:
    normalize = Affine.of(_CONFIG.steps, 3)
    _check_config(manifest, normalize)
    model, trials = loading.open_graph(manifest.onnx, settings, context)
    side = int((settings.max_network_megapixels * 1e6) ** 0.5)
    network = RecurrentNetwork(model, trials, target, normalize, Size(side, side))
    labels = manifest.labels or ("person",)
    if len(labels) == 1:  # The one name is the foreground's.
        labels = ("background", *labels)
    predictor = RecurrentPredictor(
        name=name,
        classes=loading.classes_of(manifest, 2, labels),
        has_background=True,
        input=loading.fitted_input(manifest, network.input),
        network=network,
        ambiguity=manifest.ambiguity,
        downsample_ratio=manifest.serve.downsample_ratio,
    )
    return predictor, {"scores": Kind.PROBABILITY.value, "cut": [], "rewrites": [], "notes": []}


def _check_config(manifest: Manifest, normalize: Affine) -> None:
    """Refuse what would otherwise be ignored."""
    config = manifest.config
    stated = Affine.of(config.steps, 3)
    is_own = (
        all(isinstance(step, Normalize) for step in config.steps)
        and np.allclose(stated.scale, normalize.scale)
        and np.allclose(stated.offset, normalize.offset)
    )
    if not is_own or manifest.bgr or config.postprocess != _CONFIG.postprocess:
        raise ModelError(
            "a recurrent matting graph takes RGB from 0 to 1 at the frame's own size, and needs no "
            "config; remove it, and give segserve add no --preset, --size, --mean or --std"
        )
    wrong = manifest.serve.model_dump(exclude_defaults=True).keys() - _SERVE_KEYS
    if wrong:
        raise ModelError(
            f"{min(wrong)} in serve.yaml does not apply to a recurrent matting model; leave it out"
        )
