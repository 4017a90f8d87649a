"""Loading an instance model. Its family cuts and checks the graph, and the rest is the same for all."""

from segserve.configs.manifest import Manifest
from segserve.context import RequestContext
from segserve.errors import ModelError
from segserve.geometry import Size
from segserve.predictors import loading
from segserve.predictors.image_input import ImageInput
from segserve.predictors.instances.families import family_of
from segserve.predictors.instances.family import Family, FamilyGraph
from segserve.predictors.instances.predictor import InstancePredictor
from segserve.runtime import footprint
from segserve.runtime.graph.image_graph import try_graph
from segserve.runtime.image_network import ExpectedInputs, ImageNetwork
from segserve.runtime.providers import ProviderConfig
from segserve.settings import Settings

_USUAL_TILE = Size(1024, 1024)


def load(
    manifest: Manifest,
    name: str,
    settings: Settings,
    target: ProviderConfig,
    context: RequestContext,
) -> loading.Loaded:
    loading.refuse_semantic_keys(manifest)
    model, trials = loading.open_graph(manifest.onnx, settings, context)
    hints = loading.hints_of(manifest, settings)
    family = family_of(manifest.config)
    if not family:
        raise ModelError("its config is for an encoder and a decoder; put both in the folder")
    found = family.load(manifest, model, lambda edited: try_graph(edited, hints, trials))
    graph = found.graph
    classes = loading.classes_of(manifest, found.class_count, found.labels)
    image_input = loading.fitted_input(manifest, graph.input)
    usual = image_input.preprocessor.usual_size
    if settings.optimize and found.ordered:
        graph = loading.optimized(graph, usual, target)
    largest = loading.largest_input(graph.input, settings)
    expected = ExpectedInputs(
        image_input.preprocessor.normalize, [usual] if usual else [], largest, ordered=found.ordered
    )
    predictor = InstancePredictor(
        name=name,
        classes=classes,
        has_background=found.has_background,
        input=image_input,
        network=ImageNetwork(graph, found.footprint or footprint.measure(graph), target, expected),
        ambiguity=manifest.ambiguity,
        family=family,
        decoding=found.decoding,
        own_sides=found.own_sides,
        tile=_tile(manifest, family, found, image_input),
        stride=manifest.serve.stride,
        resolution=manifest.serve.resolution,
    )
    return predictor, graph.describe() | {"min_score": found.decoding.min_score}


def _tile(
    manifest: Manifest, family: Family, found: FamilyGraph, image_input: ImageInput
) -> Size | None:
    """A resize would undo `resolution`, so that implies a tile of a size that nothing resizes."""
    serve = manifest.serve
    if serve.tile or not serve.resolution:
        return serve.tile
    if not family.preprocesses_itself:
        return image_input.preprocessor.network_size(_USUAL_TILE)
    if all(image_input.spec.fixed):
        return image_input.spec.fitted(_USUAL_TILE)
    if not found.own_sides:
        raise ModelError(
            "the graph resizes its input, which would undo resolution in serve.yaml; add tile, "
            "the size of the images that it was trained on"
        )
    short_side, _ = found.own_sides
    return Size(short_side, short_side)
