"""A default request at load: it proves that a model can serve, and readies its code and memory."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import cv2
import numpy as np
import simplejpeg

from segserve.context import RequestContext
from segserve.errors import AmbiguousModel, BadOption, ModelError, OverLimit, UnsupportedSize
from segserve.formats import outputs
from segserve.geometry import Size
from segserve.options import Options
from segserve.pipeline.task import SegmentRequest, SegmentTask
from segserve.predictors.predictor import Predictor
from segserve.settings import Settings


def warm_up(predictor: Predictor, settings: Settings, context: RequestContext) -> None:
    """Raises unless a request with no options succeeds, for a photo of some size."""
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
    """A usual photo first. The others are for networks, and limits on photos, that refuse its size."""
    if predictor.input.preprocessor.usual_size and not getattr(predictor, "tile", None):
        yield Size(1920, 1080)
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
    context.scheduler.run(SegmentTask(lambda: request, settings, context))
