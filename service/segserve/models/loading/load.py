"""A load, from the folder to the warm-up, for the server, the commands and Python alike."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from segserve.context import RequestContext
from segserve.errors import DeadlinePassed, ModelError, OverLimit
from segserve.models.fingerprint import Contents, weight_names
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


@contextmanager
def as_load(name: str, context: RequestContext) -> Iterator[None]:
    """For a step of a load: a limit that it meets is the model's failure, and not a request's."""
    context.job.is_load = True
    with about(name):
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
) -> Model:
    """The load reserves its peak through `context`, and the model then counts until it is dropped."""
    manifest, name = contents.manifest, location.name
    precision = manifest.serve.precision or settings.precision
    target = Target(provider, manifest.serve.provider_options, settings.threads, precision)
    with mapping_large_blocks(), as_load(name, context):
        check_precision(provider, precision)
        predictor, findings = _LOADERS[manifest.task](manifest, name, settings, target, context)
        context.check_cancelled()  # A refusal must not have passed for a finding about the graph.
    release_idle_memory()
    context.make_resident(predictor.network, predictor.resident_bytes)
    notes = [*manifest.config.notes, *findings["notes"]]
    for note in notes:
        log.info("%s: %s", name, note)
    findings |= {"precision": precision, "notes": notes}
    sha256 = contents.graph_hashes[0]
    return Model(location.version, manifest, sha256, contents.fingerprint, predictor, findings)


def prove(model: Model, settings: Settings, context: RequestContext) -> None:
    """Raises unless a request with no options succeeds."""
    with as_load(model.name, context):
        warm_up(model.predictor, settings, context)


def load_to_serve(
    location: Location,
    settings: Settings,
    provider: Provider,
    context: RequestContext,
    edit_manifest: Callable[[Manifest], Manifest] = lambda manifest: manifest,
) -> Model:
    """Load a folder that nothing else writes to, and prove it, as a server would."""
    manifest = edit_manifest(location.manifest())
    with as_load(location.name, context):
        contents = Contents.of(manifest, weight_names(manifest, context))
    model = load_model(location, contents, settings, provider, context)
    prove(model, settings, context)
    return model
