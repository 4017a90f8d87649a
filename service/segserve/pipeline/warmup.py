"""A default request at load: it proves that a model can serve, and readies its code and memory."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import cv2
import numpy as np
import simplejpeg

from segserve.context import RequestContext
from segserve.errors import BadOption, ModelError, OverLimit, UnsupportedSize
from segserve.formats import outputs
from segserve.geometry import Size
from segserve.models.model import Model
from segserve.options import Options
from segserve.pipeline.task import SegmentRequest, SegmentTask
from segserve.settings import Settings


def warm_up(model: Model, settings: Settings, context: RequestContext) -> None:
    """Raises unless a request with no options succeeds, for a photo of some size."""
    # A device may compile for minutes, and the trials have shown that the graph returns.
    timeout = None if model.network.provider.is_device else settings.load_timeout
    refusals = []
    for size in _photo_sizes(model):
        try:
            return context.call_within(timeout, partial(_request, model, size, settings, context))
        except (BadOption, OverLimit, UnsupportedSize) as error:
            refusals.append(f"a request for a {size} photo fails: {error}")
        except ModelError as error:
            raise ModelError(f"{model.name}: {error}") from None
    raise ModelError(f"{model.name}: {refusals[0]}")


def _photo_sizes(model: Model) -> Iterator[Size]:
    """A usual photo first. The others are for networks, and limits on photos, that refuse its size."""
    if model.preprocessor.usual_size and not model.manifest.serve.tile:
        yield Size(1920, 1080)
    yield model.network.known_size
    yield Size(64, 48)


def _request(model: Model, size: Size, settings: Settings, context: RequestContext) -> None:
    # Many colours bring out many classes, so that a list of labels that is too short shows.
    colours = np.random.default_rng(0).integers(0, 256, (9, 16, 3), np.uint8)
    with context.reserving(4 * size.pixels):
        photo = simplejpeg.encode_jpeg(cv2.resize(colours, size))
    serve, channels = model.manifest.serve, model.preprocessor.channels
    # The photo stands in for whatever bands, depth and scale the model is meant for.
    options = Options(range=(0, 255), pixel_size=serve.resolution)
    if channels not in (1, 3) or serve.bands:
        options = options.model_copy(update={"bands": tuple(1 + i % 3 for i in range(channels))})
    model = replace(model, ambiguity=None)  # Such a model is listed, and its requests name the fix.
    request = SegmentRequest(model, photo, options, lambda spec: outputs.choose(spec, options))
    task = SegmentTask(lambda: request, settings, context)
    context.scheduler.run(task)
