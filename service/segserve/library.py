"""segserve from Python, through the same pipeline as HTTP."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import orjson

from segserve.context import RequestContext
from segserve.errors import UnsupportedImage
from segserve.formats import outputs, polygons
from segserve.formats.writer import Writer
from segserve.imaging.arrays import Array
from segserve.imaging.classes import Class
from segserve.imaging.postprocess import paint, prediction
from segserve.imaging.postprocess.prediction import Prediction, ResultSpec
from segserve.models.model import Model
from segserve.models.store import open_model
from segserve.options import Options
from segserve.pipeline.task import SegmentRequest, Task
from segserve.settings import Settings
from segserve.system.limits import MB

_SECOND_LAYER = {
    "probabilities": prediction.probabilities,
    "confidence": prediction.confidence,
    "cutout": prediction.alpha,
}


@dataclass(frozen=True, eq=False)
class Result:
    """The mask, and whichever other field `output` named."""

    mask: Array
    """Class ids as (height, width). A multilabel model gives (classes, height, width) of 0 and 1."""
    classes: tuple[Class, ...]
    probabilities: Array | None = None
    confidence: Array | None = None
    overlay: Array | None = None
    cutout: Array | None = None
    polygons: dict[str, Any] | None = None


class Segmenter:
    """A loaded model. Threads may share it."""

    def __init__(self, model: Model, settings: Settings) -> None:
        self._model, self._settings = model, settings

    @property
    def classes(self) -> tuple[Class, ...]:
        return self._model.classes

    def segment(self, image: str | os.PathLike[str] | bytes | Array, **options: Any) -> Result:
        """Segment a path, a file's bytes or a uint8 RGB array, with the options of POST /segment."""
        parsed = Options.read(
            (k, v.tolist() if isinstance(v, np.ndarray) else v) for k, v in options.items()
        )
        parsed.require_arrays()
        request = SegmentRequest(
            self._model, _source(image), parsed, lambda spec: _writer(spec, parsed)
        )
        task = Task(request, self._settings)
        task.memory_within(self._settings.max_memory_mb * MB)
        return task.run(RequestContext())


def load(folder: str | os.PathLike[str], **settings: Any) -> Segmenter:
    """Load a model folder, or a name in the store. Settings override SEGSERVE_* variables."""
    chosen = Settings.read(**settings)
    return Segmenter(open_model(os.fspath(folder), chosen), chosen)


def _source(image: str | os.PathLike[str] | bytes | Array) -> bytes | Array:
    if isinstance(image, str | os.PathLike):
        return Path(image).read_bytes()
    if isinstance(image, bytes | bytearray | memoryview):
        return bytes(image)
    if not isinstance(array := image, np.ndarray):
        raise UnsupportedImage(
            f"a {type(image).__name__} is no image; pass a path, bytes or a uint8 RGB array"
        )
    if (
        array.dtype != np.uint8
        or not array.size
        or array.ndim < 2
        or array.shape[2:] not in ((), (1,), (3,), (4,))
    ):
        raise UnsupportedImage(
            f"the array is {array.dtype} {array.shape}; pass uint8 RGB as (height, width, 3)"
        )
    if array.shape[2:] in ((), (1,)):
        return cv2.cvtColor(array, cv2.COLOR_GRAY2RGB)
    return np.ascontiguousarray(array[..., :3])


def _writer(spec: ResultSpec, options: Options) -> Writer[Result]:
    outputs.check(spec, options.output)
    output = options.output
    first = prediction.chosen_mask if output == "mask" else prediction.mask
    second = [_SECOND_LAYER[output](spec)] if output in _SECOND_LAYER else []

    def write(done: Prediction, mask: Array, *values: Array) -> Result:
        extra: dict[str, Any] = {output: values[0]} if values else {}
        if done.photo is not None:
            photo = done.photo
            extra[output] = (
                paint.cutout(photo, values[0]) if values else paint.overlay(photo, mask, spec)
            )
        elif output == "polygons":
            extra[output] = orjson.loads(polygons.feature_collection(mask, spec, done.context))
        return Result(mask, tuple(spec.classes[i] for i in spec.ids), **extra)

    shows_photo = output in ("overlay", "cutout")
    return Writer((first(spec), *second), write, scratch_bytes=4, needs_photo=shows_photo)
