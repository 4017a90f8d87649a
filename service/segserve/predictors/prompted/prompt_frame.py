"""The frame of a decoder's prompts: the size that the encoder's input has in their coordinates.

It is usually the encoder's own size. But EfficientViT-SAM, for one, encodes 512 pixels and keeps
SAM's decoder, whose points run to 1024.
"""

import cv2
import numpy as np

from segserve.errors import ModelError
from segserve.geometry import Size
from segserve.imaging.arrays import Array
from segserve.imaging.preprocess.preprocessor import Affine
from segserve.predictors.prompted import sam
from segserve.predictors.prompted.decoder import Decoder
from segserve.runtime.graph.image_graph import ImageGraph
from segserve.runtime.graph.lookup import Graph
from segserve.runtime.trials import Trials

_STEP = 128
_USUAL_SIDES = (1, 256, 512, 1024, 2048)
# The drawn disc, in shares of the input's sides. A click at half or twice its place misses it.
_CENTRE, _RADIUS = np.array([0.45, 0.35]), 0.15
_CLICKS = (_CENTRE, 0.84 * _CENTRE, 1.16 * _CENTRE)
_DISC, _GROUND = (220, 40, 40), (40, 40, 220)
_LEAST_OVERLAP = 0.5


def read(decoder: Decoder, model: Graph, embeddings: list[Array], trials: Trials) -> Size | None:
    """SAM scales its frame to -1..1 before any layer, so two points there show the frame."""
    tensor = sam.scaled_points(model)
    if not tensor:
        return None
    feeds = [decoder.feed(embeddings, decoder.example(place, place)) for place in (0, _STEP)]
    try:
        start, end = (sam.value_of(model, tensor, feed, trials).astype(float) for feed in feeds)
    except ModelError:
        return None
    if start.shape[-1:] != (2,) or not start.size:
        return None
    start, end = start.reshape(-1, 2)[0], end.reshape(-1, 2)[0]
    if not np.all(end > start):
        return None
    sides = 2 * _STEP / (end - start)
    # The origin lies at -1, or half a pixel further.
    if not np.all(np.abs(start + 1) < 1.1 / sides + 1e-3):
        return None
    return Size(*(max(1, round(side)) for side in sides.tolist()))


def measure(
    decoder: Decoder, model: Graph, trials: Trials, encoder: ImageGraph, fed: Size, scaling: Affine
) -> list[Size]:
    """The likely frames in which clicks on a drawn disc find it."""
    colours = np.array([_DISC, _GROUND], np.uint8)[..., None, None]
    planes = np.where(_disc(fed), colours[0], colours[1])
    tensor = encoder.input.tensor(planes[: encoder.input.channels], scaling)
    embeddings = encoder.trials.open(encoder.model)({encoder.input.name: tensor})
    decode = trials.open(model)

    def finds_disc(x: float, y: float) -> bool:
        _, logits = decoder.answer(*decode(decoder.feed(embeddings, decoder.example(x, y))))
        found = cv2.resize(logits.astype(np.float32), (256, 256)) > 0
        disc = _disc(Size(256, 256))
        return bool((found & disc).sum() > _LEAST_OVERLAP * (found | disc).sum())

    frames = []
    for frame in dict.fromkeys((fed, *(Size(side, side) for side in _USUAL_SIDES))):
        try:
            if all(finds_disc(*(click * frame)) for click in _CLICKS):
                frames.append(frame)
        except ModelError:  # A decoder may fail on a point beyond its frame.
            continue
    return frames


def _disc(size: Size) -> Array:
    x = (np.arange(size.width) + 0.5) / size.width - _CENTRE[0]
    y = (np.arange(size.height) + 0.5) / size.height - _CENTRE[1]
    inside: Array = np.hypot(x[None], y[:, None]) < _RADIUS
    return inside
