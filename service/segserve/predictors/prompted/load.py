"""Loading a prompted model: SAM's or SAM 2's encoder and decoder."""

import math
from dataclasses import replace

import numpy as np

from segserve.configs.manifest import Manifest
from segserve.context import RequestContext
from segserve.errors import ModelError
from segserve.geometry import Size
from segserve.imaging.arrays import Array
from segserve.imaging.classes import Class
from segserve.imaging.preprocess.preprocessor import Preprocessor
from segserve.imaging.preprocess.transforms import MinMaxScale, Transform
from segserve.predictors import loading
from segserve.predictors.prompted import sam
from segserve.predictors.prompted.predictor import Embeddings, PromptedPredictor
from segserve.predictors.prompted.sam_decoder import (
    Decoder,
    check_candidates,
    measure_frames,
    read_frame,
    takes_batches,
    with_optional_box,
)
from segserve.runtime import footprint
from segserve.runtime.graph.image_graph import infer_graph
from segserve.runtime.graph.lookup import output_names
from segserve.runtime.image_network import ExpectedInputs, ImageNetwork
from segserve.runtime.network import Example, Examples, open_network
from segserve.runtime.providers import ProviderConfig
from segserve.runtime.session import Feed
from segserve.settings import Settings
from segserve.system.limits import MB

_MOST_CACHED = 256 * MB
_CACHE_SHARE = 1 / 16
_DECODER_COPIES = 24  # The decoder's tensors take this many times its main embedding.
# On a processor, larger batches leave the cache, and are no faster.
_CPU_BATCH, _DEVICE_BATCH = 4, 16
_BATCH_SHARE = 1 / 8
_UNKNOWN_SCALING = (
    "neither a config nor the encoder says how pixels are normalised, and SAM and MedSAM have the "
    "same graphs; put preset: sam or preset: medsam in serve.yaml, or give segserve add --preset "
    "sam, --preset medsam, or --size, --mean and --std"
)
_UNKNOWN_FRAME = (
    "the frame of the prompts is unknown: neither the decoder nor a click on a drawn object shows "
    "its coordinates; if they are the encoder's pixels, put preset: sam in serve.yaml, or give "
    "segserve add --preset sam"
)
_OTHER_FRAME = (
    "the frame of the prompts is unknown: clicks on a drawn object find it in several frames, but "
    "not in the config's; export the model again with python -m segserve.tools.export_sam"
)


def load(
    manifest: Manifest,
    name: str,
    settings: Settings,
    target: ProviderConfig,
    context: RequestContext,
) -> loading.Loaded:
    decoder_file = manifest.decoder
    assert decoder_file
    loading.refuse_semantic_keys(manifest)
    classes = _classes(manifest)
    ambiguity = manifest.ambiguity
    has_config = bool(manifest.config.steps)

    model, trials = loading.open_graph(manifest.onnx, settings, context)
    encoded = output_names(model)
    is_sam_2 = sam.is_sam_2(encoded)
    layer = sam.first_layer(model, trials)
    if not (has_config or sam.shows_scaling(layer, is_sam_2)):
        ambiguity = ambiguity or _UNKNOWN_SCALING
    steps = sam.encoder_steps(manifest, layer, is_sam_2)
    manifest = replace(manifest, config=replace(manifest.config, steps=steps))
    graph, shapes = infer_graph(model, loading.hints_of(manifest, settings), trials)
    image_input = loading.fitted_input(manifest, graph.input)
    usual = image_input.preprocessor.usual_size
    scaling = image_input.preprocessor.normalize
    _check_size(usual, steps)
    fed = usual or graph.trial_size
    if settings.optimize:
        graph = loading.with_fused_attention(graph, target)

    second, trials = loading.open_graph(decoder_file, settings, context)
    second, spec = sam.read_decoder(second, encoded)
    each_bytes = 4 * sum(map(math.prod, shapes))
    peak = each_bytes + _DECODER_COPIES * 4 * math.prod(min(shapes, key=lambda shape: shape[-1]))
    is_medsam = any(isinstance(step, MinMaxScale) for step in steps)
    with context.reserving(3 * each_bytes):
        noise = _noise(shapes)
        decoder, second = with_optional_box(
            Decoder(spec, is_sam_2, is_medsam), second, noise, trials
        )
        scores, masks = trials.open(second)(decoder.feed(noise, decoder.example(30, 20)))
        check_candidates(scores, masks, fed)
        frame = read_frame(decoder, second, noise, trials)
        batch = _DEVICE_BATCH if target.provider.is_device else _CPU_BATCH
        batch = min(batch, int(_BATCH_SHARE * settings.max_memory_mb * MB // peak))
        with context.reserving(2 * peak if batch > 2 else 0):
            if batch <= 2 or not takes_batches(decoder, second, noise, trials):
                batch = 1
        del noise
        if not frame:
            found = measure_frames(decoder, second, trials, graph, fed, scaling)
            if len(found) == 1:
                frame = found[0]
            elif found and fed not in found:
                ambiguity = ambiguity or _OTHER_FRAME
            elif not has_config:
                ambiguity = ambiguity or _UNKNOWN_FRAME

    usage = ExpectedInputs(scaling, [usual] if usual else [], fed)
    encoder = ImageNetwork(graph, footprint.measure(graph), target, usage)
    cached = min(_MOST_CACHED, _CACHE_SHARE * settings.max_memory_mb * MB)
    embeddings = Embeddings(max(1, min(64, int(cached // each_bytes))), each_bytes)
    context.reserve(embeddings.bytes)
    example = _example(decoder, shapes, peak)
    predictor = PromptedPredictor(
        name=name,
        classes=classes,
        has_background=True,
        input=image_input,
        network=encoder,
        ambiguity=ambiguity,
        decoder=decoder,
        decoder_network=open_network(second, trials, target, Examples([example]), peak),
        decoder_bytes=peak,
        batch_size=batch,
        prompt_frame=frame,
        embeddings=embeddings,
    )
    return predictor, graph.describe()


def _classes(manifest: Manifest) -> tuple[Class, ...]:
    """A single label or colour is the object's."""
    labels = manifest.labels or ("object",)
    colors = manifest.serve.colors
    if colors and (len(colors) == 1 or len(manifest.labels) == 1):
        serve = manifest.serve.model_copy(update={"colors": ((0, 0, 0), colors[0])})
        manifest = replace(manifest, serve=serve)
    if len(labels) == 1:
        labels = ("no instance" if labels[0] == "background" else "background", *labels)
    return loading.classes_of(manifest, 2, labels)


def _check_size(usual: Size | None, steps: tuple[Transform, ...]) -> None:
    wanted = Preprocessor(steps).usual_size
    if wanted and usual != wanted:
        # Prompts and masks would no longer line up with what the encoder saw.
        raise ModelError(
            f"the encoder takes only {usual}, and SAM's preprocessing gives {wanted}; export it at "
            "that size, or with a free height and width"
        )


def _noise(shapes: list[tuple[int, ...]]) -> list[Array]:
    """Repeatable stand-ins for the encoder's outputs."""
    return [np.random.default_rng(0).normal(0, 0.2, shape).astype(np.float32) for shape in shapes]


def _example(decoder: Decoder, shapes: list[tuple[int, ...]], peak: int) -> Example:
    click = decoder.example(30, 20)

    def feed() -> Feed:
        return decoder.feed(_noise(shapes), click)

    return Example(click.kind, feed, peak)
