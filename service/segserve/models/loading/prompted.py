"""Loading a prompted model: SAM's or SAM 2's encoder and decoder."""

import math
from dataclasses import replace
from functools import partial

import numpy as np

from segserve.context import RequestContext
from segserve.errors import ModelError
from segserve.geometry import Size
from segserve.imaging.preprocess.preprocessor import Preprocessor
from segserve.imaging.preprocess.transforms import Normalize, PadTo, Resize, Transform
from segserve.models.configs.config import IMAGENET
from segserve.models.configs.huggingface import longest_edge
from segserve.models.loading import parts
from segserve.models.manifest import Manifest
from segserve.predictors.prompted.decoder import Decoder, check_candidates
from segserve.predictors.prompted.predictor import Embeddings, PromptedPredictor
from segserve.predictors.prompted.prompts import Prompt
from segserve.runtime import footprint
from segserve.runtime.graph import sam
from segserve.runtime.graph.image_graph import tried
from segserve.runtime.graph.lookup import Graph, output_names
from segserve.runtime.image_network import ImageNetwork, Usage
from segserve.runtime.network import Example
from segserve.runtime.opening import Examples, open_network
from segserve.runtime.providers import Target
from segserve.runtime.session import Feed
from segserve.runtime.trials import Trials
from segserve.settings import Settings
from segserve.system.limits import MB

_MOST_CACHED, _CACHE_SHARE = 256 * MB, 1 / 16
_DECODER_COPIES = 24  # The decoder's tensors take this many times its main embedding.
_USUAL_SIDE = 1024
_LEVELS = (0, 200)


def load(
    manifest: Manifest, name: str, settings: Settings, target: Target, context: RequestContext
) -> parts.Loaded:
    decoder_file = manifest.decoder
    assert decoder_file
    parts.refuse_dense_keys(manifest)
    model, trials = parts.open_graph(manifest.onnx, settings, context)
    encoded = output_names(model)
    is_sam_2 = len(encoded) >= 3
    if not manifest.config.steps:
        manifest = replace(
            manifest, config=replace(manifest.config, steps=_steps(model, trials, is_sam_2))
        )
    graph, shapes = tried(model, parts.hints_of(manifest, settings), trials)
    image_input = parts.fitted_input(manifest, graph.input)
    usual = image_input.preprocessor.usual_size
    wanted = Preprocessor(manifest.config.steps).usual_size
    if wanted and usual != wanted:
        # Prompts and masks would no longer line up with what the encoder saw.
        raise ModelError(
            f"the encoder takes only {usual}, and SAM's preprocessing gives {wanted}; export it at "
            "that size, or with a free height and width"
        )
    usage = Usage(
        image_input.preprocessor.normalize, [usual] if usual else [], usual or graph.probe
    )
    encoder = ImageNetwork(graph, footprint.measure(graph), target, usage)

    second, trials = parts.open_graph(decoder_file, settings, context)
    second, spec = sam.read_decoder(second, encoded)
    decoder, each_bytes = Decoder(spec, is_sam_2), 4 * sum(map(math.prod, shapes))
    peak = each_bytes + _DECODER_COPIES * 4 * math.prod(min(shapes, key=lambda shape: shape[-1]))
    example = Example("1-point", partial(_example_feed, decoder, shapes), peak)
    check_candidates(*trials.open(second)(example.feed()))
    cached = min(_MOST_CACHED, _CACHE_SHARE * settings.max_memory_mb * MB)
    embeddings = Embeddings(max(1, min(64, int(cached // each_bytes))), each_bytes)
    context.reserve(embeddings.bytes)
    predictor = PromptedPredictor(
        name=name,
        classes=parts.classes_of(manifest, 1, manifest.labels or ("object",)),
        has_background=False,
        input=image_input,
        network=encoder,
        ambiguity=manifest.ambiguity,
        decoder=decoder,
        decoder_network=open_network(second, trials, target, Examples([example]), peak),
        decoder_bytes=peak,
        embeddings=embeddings,
    )
    return predictor, graph.describe()


def _example_feed(decoder: Decoder, shapes: list[tuple[int, ...]]) -> Feed:
    embeddings = [
        np.random.default_rng(0).normal(0, 0.2, shape).astype(np.float32) for shape in shapes
    ]
    return decoder.feed(embeddings, Prompt(np.array([[30.0, 20.0]]), np.array([1]), None))


def _steps(encoder: Graph, trials: Trials, is_sam_2: bool) -> tuple[Transform, ...]:
    """SAM's own preprocessing, less whatever this export of its encoder does by itself."""
    size, seen = sam.before_first_layer(encoder, trials, _LEVELS)
    side = size.width if size.width == size.height else _USUAL_SIDE
    levels, mean, std = np.array(_LEVELS), IMAGENET.mean[0], IMAGENET.std[0]
    if np.allclose(seen, levels):
        normalize = IMAGENET
    elif np.allclose(seen, (levels / 255 - mean) / std, rtol=0.01):
        normalize = Normalize(mean=(0,), std=(1,), divisor=1)
    elif np.allclose(seen, (levels - mean) / std, rtol=0.01):
        normalize = Normalize(mean=(0,), std=(1,))
    else:
        raise ModelError(
            "the encoder scales its pixels in another way than SAM does; export it without preprocessing"
        )
    if is_sam_2:
        return Resize(target_size=Size(side, side), interp="PILLOW_BILINEAR"), normalize
    # SAM pads with zeros after normalising, which is the mean colour before it.
    padding = PadTo(
        min_size=Size(side, side), im_padding_value=tuple(255 * v for v in IMAGENET.mean)
    )
    return longest_edge(side), padding, normalize
