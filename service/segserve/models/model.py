"""A loaded model: everything that a request needs, in one object that never changes."""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from segserve.context import RequestContext
from segserve.errors import DeadlinePassed, ModelError, OverLimit
from segserve.formats.outputs import on_offer
from segserve.geometry import Size
from segserve.imaging.arrays import sigmoid
from segserve.imaging.classes import Class, Kind, make_classes
from segserve.imaging.preprocess.preprocessor import Affine, Preprocessor
from segserve.imaging.preprocess.transforms import (
    AddMultiLabelAuxiliaryCategory,
    Normalize,
    Resize,
    Standardize,
    Transform,
)
from segserve.imaging.resampler import Alignment
from segserve.models.configs.config import Postprocess
from segserve.models.configs.serve import Serve
from segserve.models.fingerprint import fingerprint, sha256_of
from segserve.models.manifest import Manifest, about
from segserve.models.versions import Location
from segserve.runtime.graph import edit, files, queries
from segserve.runtime.graph.analysis import Analysis, analyse, with_folded_normalize
from segserve.runtime.graph.edit import Graph
from segserve.runtime.graph.probe import Hints
from segserve.runtime.input_spec import InputSpec
from segserve.runtime.network import Network
from segserve.runtime.optimize import optimize
from segserve.runtime.output_spec import OutputSpec
from segserve.runtime.providers import Provider
from segserve.runtime.trials import Trials
from segserve.settings import Settings
from segserve.system.allocator import mapping_large_blocks, release_idle_memory

log = logging.getLogger(__name__)
_ALWAYS_TRIED = 4.2e6  # A low limit on requests must not keep a graph of this size from loading.
_BACKGROUNDS = ("background", "bg", "unlabeled", "unlabelled", "void")


@dataclass(frozen=True)
class Model:
    """A network on its provider, with its preprocessing and classes."""

    name: str
    version: int
    manifest: Manifest
    sha256: str
    preprocessor: Preprocessor
    classes: tuple[Class, ...]
    network: Network
    findings: dict[str, Any]
    """What the graph turned out to be, and what was done about it."""
    fingerprint: str
    """A hash of every file that the load read."""
    ambiguity: str | None
    """What the folder leaves open. Until that is settled, every request is refused with this."""

    @property
    def has_background(self) -> bool:
        """Whether class 0 stands for no object, by its name or by the config."""
        name = self.classes[0].name.strip("_ ").lower()
        if self.network.output.kind is not Kind.MULTILABEL:
            return len(self.classes) == 2 or name in ("0", *_BACKGROUNDS)
        steps = map(type, self.preprocessor.steps)
        return name in _BACKGROUNDS or AddMultiLabelAuxiliaryCategory in steps

    def describe(self) -> dict[str, Any]:
        network, spec, serve = self.network, self.network.input, self.manifest.serve
        transforms = [step.describe() for step in self.preprocessor.steps]
        free = Preprocessor(self.preprocessor.steps, spec.channels)
        if any(spec.fixed) and (free.usual_size or (None, None)) != spec.fixed:
            transforms.append({"type": "StretchToGraph", "target_size": list(spec.fixed)})
        return {
            "provider": network.provider.name,
            "provider_options": network.options,
            "cpu_nodes": network.cpu_nodes,
            "sha256": self.sha256,
            "fingerprint": self.fingerprint,
            "ambiguity": self.ambiguity,
            "config": self.manifest.config.source,
            "input": spec.describe() | {"channel_order": "bgr" if self.preprocessor.bgr else "rgb"},
            "classes": [vars(item) for item in self.classes],
            "transforms": transforms,
            "tile": serve.tile and list(serve.tile),
            "pad_to": list(map(list, serve.pad_to)),
            "bands": serve.bands and list(serve.bands),
            "range": list(serve.range) if isinstance(serve.range, tuple) else serve.range,
            "resolution": serve.resolution,
            "jpeg_decode": serve.jpeg_decode,
            "outputs": on_offer(network.output.kind),
            **self.findings,
            "description": serve.description,
            "license": serve.license,
        }


def open_graph(path: Path, settings: Settings, context: RequestContext) -> tuple[Graph, Trials]:
    model, weights = files.read_apart(path, context)
    return model, Trials(weights, context, settings.load_timeout)


def examine(
    manifest: Manifest,
    name: str,
    settings: Settings,
    context: RequestContext,
    cut_resize: bool = True,
) -> tuple[Analysis, Preprocessor]:
    """Read a folder's graph, and fit its transforms to it."""
    config, serve = manifest.config, manifest.serve
    steps, postprocess = config.steps, config.postprocess
    listed = [len(serve.bands or ()), *(count for step in steps for count in step.value_counts)]
    channels = max(listed) if max(listed) > 1 else None
    with about(name):
        usual = Preprocessor(steps, channels or 3).network_size(Size(640, 480))
    sizes = [usual, config.input_size, serve.tile, *serve.pad_to]
    hints = Hints(
        serve.graph_output,
        manifest.scores,
        len(manifest.labels) or None,
        [size for size in sizes if size],
        max(settings.max_network_megapixels * 1e6, _ALWAYS_TRIED),
        lambda channels: Affine.of(steps, channels),
        postprocess.threshold,
        channels,
    )
    with about(name):
        graph, trials = open_graph(manifest.onnx, settings, context)
        if postprocess.mask_queries:
            queries.append_class_scores(graph, postprocess.mask_queries.size)
        whole_output = postprocess.min_max or postprocess.least_output
        analysis = analyse(graph, hints, trials, cut_resize and not whole_output)
        if postprocess.min_max and (analysis.channels > 1 or analysis.output.kind is Kind.LABELS):
            raise ModelError(
                "min_max, which the background removers' presets set, needs one channel of scores, "
                "and this graph gives classes; use another preset"
            )
        spec = analysis.input
        for step in steps if spec.channels == 1 else ():
            if isinstance(step, Normalize) and len(set(step.mean)) + len(set(step.std)) > 2:
                raise ModelError("the graph takes one channel; give Normalize one mean and one std")
        if spec.takes_pixels and Standardize in map(type, steps):
            raise ModelError(
                "the graph takes bytes, which cannot hold a z-score; use --preset unscaled"
            )
        _check_serve(serve, spec)
    steps = tuple(_upright(step, spec) for step in steps)
    alignment: Alignment = "align_corners" if postprocess.align_corners else "half_pixel"
    bgr = manifest.bgr and spec.channels in (1, 3)
    return analysis, Preprocessor(steps, spec.channels, bgr, spec.fixed, alignment)


def _upright(step: Transform, spec: InputSpec) -> Transform:
    """Exporters disagree on the order of a size's sides, and a fixed graph shows the right one."""
    if isinstance(step, Resize) and step.target_size == spec.fixed[::-1] and not step.keep_ratio:
        return step.model_copy(update={"target_size": spec.fitted(Size(1, 1))})
    return step


def _check_serve(serve: Serve, spec: InputSpec) -> None:
    if serve.bands and len(serve.bands) != spec.channels:
        raise ModelError(
            f"bands in serve.yaml has {len(serve.bands)} numbers, but the graph takes "
            f"{spec.channels} channels; give one for each"
        )
    for size in serve.pad_to:
        if (runs := spec.fitted(spec.sizes.padded(size))) != size:
            raise ModelError(
                f"pad_to in serve.yaml has {size}, which the graph does not take; use {runs}"
            )


def optimized(analysis: Analysis, usual: Size | None, on_cpu: bool) -> Analysis:
    # In an int8 graph the least change to a sum can round another way, so no rewrite is exact.
    if edit.is_quantized(analysis.model):
        return analysis
    result, context = optimize(analysis, usual, on_cpu), analysis.trials.context
    growth = max(0, files.load_bytes(result.model) - files.load_bytes(analysis.model))
    if growth > context.reservable:
        return replace(
            analysis, notes=(*analysis.notes, "max_memory_mb is too low to optimise the graph")
        )
    context.reserve(growth)
    return replace(
        analysis,
        model=result.model,
        trials=replace(analysis.trials, weights=result.weights),
        notes=(*analysis.notes, *result.notes),
        rewrites=result.rewrites,
    )


def _postprocessed(analysis: Analysis, postprocess: Postprocess) -> OutputSpec:
    output = analysis.output
    if postprocess.least_output and not analysis.tail.decides:
        activation, single = analysis.tail.activation, analysis.channels == 1
        output = output.with_least_output(postprocess.least_output, activation, single)
    if postprocess.min_max and output.kind is Kind.BINARY_LOGIT:
        output = replace(output, kind=Kind.PROBABILITY, convert=sigmoid)
    return replace(output, threshold=postprocess.threshold or output.threshold)


def _classes(manifest: Manifest, name: str, count: int) -> tuple[Class, ...]:
    labels, colors = manifest.labels, manifest.serve.colors
    if len(labels) == 1 and count == 2:
        labels = ("background", *labels)
    if (labels and len(labels) != count) or len(colors) > max(count, 256):
        source = "serve.yaml" if manifest.serve.labels or not labels else manifest.config.source
        raise ModelError(
            f"{name}/{source}: the graph has {count} classes, but there are {len(labels)} labels "
            f"and {len(colors)} colors; in serve.yaml give one for each class, background included"
        )
    return make_classes(count, labels, colors)


def load_model(
    location: Location,
    settings: Settings,
    provider: Provider,
    context: RequestContext,
    edit_manifest: Callable[[Manifest], Manifest] = lambda manifest: manifest,
) -> Model:
    """The load reserves its peak through `context`, and the model then counts until it is dropped."""
    with mapping_large_blocks():
        manifest, name = edit_manifest(location.manifest()), location.name
        try:
            model = _load(manifest, location, settings, provider, context)
        except (OverLimit, DeadlinePassed) as error:
            raise ModelError(f"{name}: it cannot be loaded, since {error}") from None
    release_idle_memory()
    context.make_resident(model.network, model.network.resident_bytes)
    return model


def _load(
    manifest: Manifest,
    location: Location,
    settings: Settings,
    provider: Provider,
    context: RequestContext,
) -> Model:
    with about(name := location.name):
        digest = fingerprint(manifest, context)
    analysis, preprocessor = examine(manifest, name, settings, context)
    serve, classes = manifest.serve, _classes(manifest, name, analysis.output.classes)
    analysis = replace(analysis, output=_postprocessed(analysis, manifest.config.postprocess))
    limit = settings.max_network_megapixels * 1e6
    usual, side = preprocessor.usual_size, math.isqrt(int(limit))
    if too_large := bool(usual and usual.pixels > limit and not serve.tile):
        note = (
            f"its input of {usual} is over max_network_megapixels, so only tiled requests can run"
        )
        analysis = replace(analysis, notes=(*analysis.notes, note))
    usual = serve.tile or (None if too_large else usual)
    usual = usual and analysis.input.fed(usual)
    if settings.optimize:
        analysis = optimized(analysis, usual, on_cpu=not provider.is_device)
    notes = [*manifest.config.notes, *analysis.notes]
    if settings.preprocess == "graph" and (serve.range or preprocessor.standardizes):
        notes.append("normalising on the host, since the graph would round the samples to 8 bits")
    elif settings.preprocess == "graph":
        try:
            analysis = with_folded_normalize(analysis, preprocessor.normalize)
        except ModelError as error:
            notes.append(f"normalising on the host, since doing it in the graph failed: {error}")
    with about(name):
        rule = analysis.input.sizes._replace(preferred=serve.pad_to)
        analysis = replace(analysis, input=replace(analysis.input, sizes=rule))
        sizes = [analysis.input.fitted(rule.padded(usual))] if usual else serve.pad_to
        expected = [size for size in sizes if size.pixels <= limit]
        largest = analysis.input.fitted(Size(side, side))
        network = Network(
            analysis, provider, serve.provider_options, settings.threads, expected, largest
        )
    for note in notes:
        log.info("%s: %s", name, note)
    return Model(
        name,
        location.version,
        manifest,
        sha256_of(manifest.onnx),
        preprocessor,
        classes,
        network,
        analysis.describe() | {"notes": notes},
        digest,
        manifest.ambiguity or analysis.ambiguity,
    )
