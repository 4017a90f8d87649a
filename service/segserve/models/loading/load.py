"""A load, from the folder to the warm-up, for the server, the commands and Python alike."""

import logging
from collections.abc import Callable

from segserve.context import RequestContext
from segserve.errors import DeadlinePassed, ModelError, OverLimit
from segserve.models.fingerprint import fingerprint, sha256_of
from segserve.models.loading import dense, instances, prompted
from segserve.models.loading.warm_up import warm_up
from segserve.models.manifest import Manifest, about
from segserve.models.model import Model
from segserve.models.versions import Location
from segserve.runtime.providers import Provider, Target, check_precision
from segserve.settings import Settings
from segserve.system.allocator import mapping_large_blocks, release_idle_memory

log = logging.getLogger(__name__)
_LOADERS = {"semantic": dense.load, "instance": instances.load, "prompted": prompted.load}


def load_model(
    location: Location,
    settings: Settings,
    provider: Provider,
    context: RequestContext,
    edit_manifest: Callable[[Manifest], Manifest] = lambda manifest: manifest,
) -> Model:
    """The load reserves its peak through `context`, and the model then counts until it is dropped."""
    manifest, name = edit_manifest(location.manifest()), location.name
    precision = manifest.serve.precision or settings.precision
    target = Target(provider, manifest.serve.provider_options, settings.threads, precision)
    with mapping_large_blocks(), about(name):
        check_precision(provider, precision)
        try:
            digest = fingerprint(manifest, context)
            predictor, findings = _LOADERS[manifest.task](manifest, name, settings, target, context)
        except (OverLimit, DeadlinePassed) as error:
            raise ModelError(f"it cannot be loaded, since {error}") from None
    release_idle_memory()
    context.make_resident(predictor.network, predictor.resident_bytes)
    notes = [*manifest.config.notes, *findings["notes"]]
    for note in notes:
        log.info("%s: %s", name, note)
    findings |= {"precision": precision, "notes": notes}
    return Model(location.version, manifest, sha256_of(manifest.onnx), digest, predictor, findings)


def load_to_serve(
    location: Location,
    settings: Settings,
    provider: Provider,
    context: RequestContext,
    edit_manifest: Callable[[Manifest], Manifest] = lambda manifest: manifest,
) -> Model:
    """Also prove that a request with no options succeeds. The server and `segserve add` both need that."""
    model = load_model(location, settings, provider, context, edit_manifest)
    with about(model.name):
        warm_up(model.predictor, settings, context)
    return model
