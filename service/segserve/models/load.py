"""A load, from the folder to the warm-up, for the server, the commands and Python alike."""

import logging
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from importlib import import_module

import cv2
import numpy as np
import simplejpeg

from segserve.configs.manifest import Manifest, about
from segserve.context import RequestContext
from segserve.errors import (
    AmbiguousModel,
    BadOption,
    DeadlinePassed,
    ModelError,
    OverLimit,
    UnsupportedSize,
)
from segserve.formats import outputs
from segserve.geometry import Size
from segserve.models.fingerprint import Contents, weight_names
from segserve.models.model import Model
from segserve.models.versions import Location
from segserve.options import Options
from segserve.pipeline.task import SegmentRequest, SegmentTask
from segserve.predictors.loading import Loaded
from segserve.predictors.predictor import Predictor
from segserve.predictors.recurrent.network import is_recurrent
from segserve.runtime.providers import Provider, ProviderConfig, check_precision
from segserve.settings import Settings
from segserve.system import progress
from segserve.system.allocator import mapping_large_blocks, release_idle_memory
from segserve.system.limits import MB

log = logging.getLogger(__name__)
_ROOMY = 2048 * MB
_PACKAGES = {"semantic": "semantic", "instance": "instances", "prompted": "prompted"}
"""The package under `predictors` that loads each task's models. It is imported when it is needed."""


@contextmanager
def as_load(name: str, context: RequestContext) -> Iterator[None]:
    """Wrap a step of a load, so that a limit that it meets is reported as the model's failure."""
    context.job.is_load = True
    with about(name), progress.loading(name, context):
        try:
            yield
        except (OverLimit, DeadlinePassed) as error:
            raise ModelError(f"it cannot be loaded, since {error}") from None


def load_model(
    location: Location,
    contents: Contents,
    settings: Settings,
    provider: Provider,
    context: RequestContext,
    one_request: bool = False,
) -> Model:
    """Load a model and warm it up. Every load, by the server, a command or Python, comes here.

    The load reserves its peak through `context`, and the model then counts until it is dropped.
    With `one_request`, the caller's only request stands for the warm-up, and reports its faults.
    That cannot be so where the graph gives ids, since one photo may hide that a label is missing.
    """
    manifest = contents.manifest
    name = location.name
    precision = manifest.serve.precision or settings.precision
    options = manifest.serve.provider_options
    target = ProviderConfig(provider, options, settings.threads, precision, one_request)
    # New pages are slow to fill, so a lone request with room to spare reuses those of the load.
    keeps_heap = one_request and context.reservable > _ROOMY
    with nullcontext() if keeps_heap else mapping_large_blocks(), as_load(name, context):
        progress.step("examining the graph")
        check_precision(provider, precision)
        predictor, findings = _loader_of(manifest)(manifest, name, settings, target, context)
        context.check_cancelled()  # A refusal must not have passed for a finding about the graph.
    if not keeps_heap:
        release_idle_memory()
    context.make_resident(predictor.network, predictor.resident_bytes)
    notes = [*manifest.config.notes, *findings["notes"]]
    for note in notes:
        log.info("%s: %s", name, note)
    findings |= {"precision": precision, "notes": notes}
    sha256 = contents.graph_hashes[0]
    if not one_request or predictor.gives_ids:
        with as_load(name, context):
            progress.step("warming up")
            _warm_up(predictor, settings, context)
    return Model(location.version, manifest, sha256, contents.fingerprint, predictor, findings)


def _loader_of(manifest: Manifest) -> Callable[..., Loaded]:
    package = _PACKAGES[manifest.task]
    if manifest.task == "semantic" and is_recurrent(manifest.onnx):
        package = "recurrent"
    elif manifest.serve.downsample_ratio:
        raise ModelError(
            "downsample_ratio in serve.yaml applies only to recurrent matting models; leave it out"
        )
    load: Callable[..., Loaded] = import_module(f"segserve.predictors.{package}.load").load
    return load


def load_to_serve(
    location: Location,
    settings: Settings,
    provider: Provider,
    context: RequestContext,
    edit_manifest: Callable[[Manifest], Manifest] = lambda manifest: manifest,
) -> Model:
    """Read and load a folder that nothing else writes to."""
    manifest = edit_manifest(location.manifest())
    with as_load(location.name, context):
        contents = Contents.of(manifest, weight_names(manifest, context))
    return load_model(location, contents, settings, provider, context)


def _warm_up(predictor: Predictor, settings: Settings, context: RequestContext) -> None:
    """Raise unless a request with no options succeeds, for a photo of some size."""
    # A device may compile for minutes, and the trials have shown that the graph returns.
    timeout = None if predictor.networks[0].provider.is_device else settings.load_timeout
    refusals = []
    for size in _photo_sizes(predictor):
        try:
            return context.call_within(
                timeout, partial(_request, predictor, size, settings, context)
            )
        except AmbiguousModel:  # The network has run, and a real photo may not be refused.
            return None
        except (BadOption, OverLimit, UnsupportedSize) as error:
            context.check_cancelled()  # A lack of memory ends the load, and is its cause.
            refusals.append(f"a request for a {size} photo fails: {error}")
    raise ModelError(refusals[0])


def _photo_sizes(predictor: Predictor) -> Iterator[Size]:
    """Yield a small photo's size, and then others for a network or a limit that refuses it."""
    if predictor.input.preprocessor.usual_size and not getattr(predictor, "tile", None):
        yield Size(640, 360)
    yield predictor.network.known_size
    yield Size(64, 48)


def _request(predictor: Predictor, size: Size, settings: Settings, context: RequestContext) -> None:
    # Many colours bring out many classes, so that a list of labels that is too short shows.
    colours = np.random.default_rng(0).integers(0, 256, (9, 16, 3), np.uint8)
    with context.reserving(4 * size.pixels):
        photo = simplejpeg.encode_jpeg(cv2.resize(colours, size))
    # The photo stands in for whatever bands, depth and scale the model is meant for.
    given = predictor.example_options(size) | {"range": (0, 255)}
    channels = predictor.input.spec.channels
    if channels not in (1, 3) or predictor.input.bands:
        given["bands"] = tuple(1 + i % 3 for i in range(channels))
    # An ambiguous model is listed all the same, and its requests name the fix.
    predictor = replace(predictor, ambiguity=None)
    request = SegmentRequest(predictor, photo, Options.read(given.items()), outputs.choose)
    # The limit on users' images says nothing of the model, and a raster read by window may exceed it.
    limit = max(settings.max_megapixels, math.ceil(size.pixels / 1e6))
    lifted = settings.model_copy(update={"max_megapixels": limit})
    context.scheduler.run(SegmentTask(lambda: request, lifted, context))
