"""The steps that the load of every task shares."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from segserve.configs import ultralytics
from segserve.configs.manifest import Manifest
from segserve.configs.serve import Serve
from segserve.context import RequestContext
from segserve.errors import ModelError
from segserve.geometry import Size
from segserve.imaging.classes import Class, make_classes
from segserve.imaging.preprocess.preprocessor import Affine, Preprocessor
from segserve.imaging.preprocess.transforms import Normalize, Resize, Standardize, Transform
from segserve.imaging.resampler import Alignment
from segserve.predictors.image_input import ImageInput
from segserve.predictors.predictor import Predictor
from segserve.runtime.graph import files, lookup
from segserve.runtime.graph.image_graph import ImageGraph, InputHints
from segserve.runtime.graph.lookup import Graph
from segserve.runtime.input_spec import InputSpec
from segserve.runtime.optimize import Optimized, fuse_attention, optimize
from segserve.runtime.providers import ProviderConfig
from segserve.runtime.trials import Trials
from segserve.settings import Settings

G = TypeVar("G", bound=ImageGraph)
Loaded = tuple[Predictor, dict[str, Any]]
"""A predictor, and what its graph turned out to be."""
_ALWAYS_TRIED = 4.2e6  # A low limit on requests must not keep a graph of this size from loading.
_BACKGROUNDS = ("background", "bg", "unlabeled", "unlabelled", "void")
_TILE_KEYS = {"tile", "stride", "resolution"}
_SEMANTIC_KEYS = {
    "pad_to",
    "jpeg_decode",
    "scores",
    "graph_output",
    "output_margins",
}


def open_graph(path: Path, settings: Settings, context: RequestContext) -> tuple[Graph, Trials]:
    model, weights = files.read_apart(path, context)
    trials = Trials(weights, context, settings.load_timeout, remembers=True)
    # The room to open a session stays reserved, as unused bytes. A load that cannot fit is then
    # refused at once, and one that must wait for others does so before its work.
    opening = trials.session_bytes(model).peak
    context.reserve(opening)
    context.mark_unused(opening)
    return model, trials


def hints_of(manifest: Manifest, settings: Settings) -> InputHints:
    config = manifest.config
    serve = manifest.serve
    steps = config.steps
    listed = [len(serve.bands or ()), *(count for step in steps for count in step.value_counts)]
    channels = max(listed) if max(listed) > 1 else None
    usual = Preprocessor(steps, channels or 3).network_size(Size(640, 480))
    sizes = [usual, config.input_size, serve.tile, *serve.pad_to]
    return InputHints(
        sizes=[size for size in sizes if size],
        most_pixels=max(settings.max_network_megapixels * 1e6, _ALWAYS_TRIED),
        normalize=lambda channels: Affine.of(steps, channels),
        channels=channels,
    )


def fitted_input(manifest: Manifest, spec: InputSpec) -> ImageInput:
    """The config's transforms, checked against the graph and fitted to it."""
    steps = manifest.config.steps
    serve = manifest.serve
    if spec.channels == 1 and any(_differs_by_channel(step) for step in steps):
        raise ModelError("the graph takes one channel; give Normalize one mean and one std")
    if spec.takes_pixels and Standardize in map(type, steps):
        raise ModelError(
            "the graph takes bytes, which cannot hold a z-score; use --preset unscaled"
        )
    _check_serve(serve, spec)
    steps = tuple(_upright(step, spec) for step in steps)
    alignment: Alignment = (
        "align_corners" if manifest.config.postprocess.align_corners else "half_pixel"
    )
    bgr = manifest.bgr and spec.channels in (1, 3)
    preprocessor = Preprocessor(steps, spec.channels, bgr, spec.fixed, alignment)
    reverses = preprocessor.decoding.reverse_tiff_bands and not serve.channel_order
    multiplies_alpha = ultralytics.takes_bgra(files.metadata(manifest.onnx))
    return ImageInput(spec, preprocessor, serve.bands, serve.range, reverses, multiplies_alpha)


def refuse_semantic_keys(manifest: Manifest) -> None:
    given = manifest.serve.model_dump(exclude_defaults=True).keys()
    if given & _SEMANTIC_KEYS:
        raise ModelError(
            f"{min(given & _SEMANTIC_KEYS)} in serve.yaml applies only to semantic models; "
            "leave it out"
        )
    if given & _TILE_KEYS and manifest.task == "prompted":
        raise ModelError(
            f"{min(given & _TILE_KEYS)} in serve.yaml applies only to semantic and instance "
            "models; leave it out"
        )


def largest_input(spec: InputSpec, settings: Settings) -> Size:
    side = math.isqrt(int(settings.max_network_megapixels * 1e6))
    return spec.fitted(Size(side, side))


def is_background(name: str) -> bool:
    return name.strip("_ ").lower() in _BACKGROUNDS


def _differs_by_channel(step: Transform) -> bool:
    return isinstance(step, Normalize) and (len(set(step.mean)) > 1 or len(set(step.std)) > 1)


def _upright(step: Transform, spec: InputSpec) -> Transform:
    """Exporters disagree on the order of a size's sides, and a fixed graph shows the right one."""
    width, height = spec.fixed
    if isinstance(step, Resize) and step.target_size == (height, width) and not step.keep_ratio:
        return step.model_copy(update={"target_size": spec.fitted(Size(1, 1))})
    return step


def _check_serve(serve: Serve, spec: InputSpec) -> None:
    if serve.bands and len(serve.bands) != spec.channels:
        raise ModelError(
            f"bands in serve.yaml has {len(serve.bands)} numbers, but the graph takes "
            f"{spec.channels} channels; give one for each"
        )
    for size in serve.pad_to:
        runs = spec.fitted(spec.sizes.padded(size))
        if runs != size:
            raise ModelError(
                f"pad_to in serve.yaml has {size}, which the graph does not take; use {runs}"
            )


def optimized(graph: G, usual: Size | None, target: ProviderConfig | None) -> G:
    """With no target, the graph gets only the rewrites that suit any runtime."""
    # In an int8 graph the least change to a sum can round another way, so no rewrite is exact.
    if lookup.is_quantized(graph.model):
        return graph
    if target:
        result = optimize(graph, usual, target.provider.name, target.is_exact)
    else:
        result = optimize(graph, usual, None)
    return _with_result(graph, result)


def with_fused_attention(graph: G, target: ProviderConfig) -> G:
    """The one rewrite for a graph that is too heavy to be run and compared at load."""
    if lookup.is_quantized(graph.model):
        return graph
    return _with_result(graph, fuse_attention(graph, target.provider.name))


def _with_result(graph: G, result: Optimized) -> G:
    return replace(
        graph,
        model=result.model,
        trials=replace(graph.trials, weights=result.weights),
        notes=(*graph.notes, *result.notes),
        rewrites=result.rewrites,
    )


def classes_of(manifest: Manifest, count: int, labels: tuple[str, ...]) -> tuple[Class, ...]:
    colors = manifest.serve.colors
    if (labels and len(labels) != count) or len(colors) > max(count, 256):
        source = "serve.yaml" if manifest.serve.labels or not labels else manifest.config.source
        hint = ", background included" if manifest.task == "semantic" else " of the graph"
        raise ModelError(
            f"{source}: the graph has {count} classes, but there are {len(labels)} labels "
            f"and {len(colors)} colors; in serve.yaml give one for each class{hint}"
        )
    return make_classes(count, labels, colors)
