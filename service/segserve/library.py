"""segserve from Python, through the same pipeline and scheduler as HTTP."""

import os
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from segserve.errors import UnsupportedImage
from segserve.formats import outputs, polygons
from segserve.formats.writer import Writer
from segserve.imaging.arrays import Array
from segserve.imaging.classes import Class
from segserve.imaging.io.sources import Image
from segserve.imaging.postprocess import prediction
from segserve.imaging.postprocess.prediction import Prediction, ResultSpec
from segserve.models.model import Model
from segserve.models.store import open_model
from segserve.options import Options, Output
from segserve.pipeline.task import SegmentRequest, run_request
from segserve.runtime.session import working_provider
from segserve.scheduling.memory import MemoryBudget
from segserve.scheduling.scheduler import Scheduler
from segserve.settings import Settings
from segserve.system.limits import MB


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

    def __init__(self, model: Model, settings: Settings, scheduler: Scheduler) -> None:
        self._model, self._settings, self._scheduler = model, settings, scheduler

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
            self._model, _image(image), parsed, lambda spec: _writer(spec, parsed.output)
        )
        return run_request(request, self._settings, self._scheduler)


def load(folder: str | os.PathLike[str], **settings: Any) -> Segmenter:
    """Load a model folder, or a name in the store. Settings override SEGSERVE_* variables."""
    chosen = Settings.read(**settings)
    provider = working_provider(chosen.provider)
    scheduler = _scheduler(chosen.max_memory_mb)
    return Segmenter(open_model(os.fspath(folder), chosen, provider, scheduler), chosen, scheduler)


@cache
def _scheduler(max_memory_mb: float) -> Scheduler:
    """Models that are loaded with the same limit share it."""
    scheduler = Scheduler(1, MemoryBudget.of_library(max_memory_mb * MB))
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=scheduler.forget_jobs)
    return scheduler


def _image(image: object) -> Image:
    if isinstance(image, str | os.PathLike):
        return Path(image)
    if isinstance(image, bytes | bytearray | memoryview):
        return bytes(image)
    if not isinstance(image, np.ndarray):
        raise UnsupportedImage(
            f"a {type(image).__name__} is no image; pass a path, bytes or a uint8 RGB array"
        )
    return image


def _writer(spec: ResultSpec, name: Output) -> Writer[Result]:
    outputs.check(spec, name)
    output = outputs.OUTPUTS[name]
    makers = [output.array] if name == "mask" else dict.fromkeys([prediction.mask, output.array])

    def write(done: Prediction, *arrays: Array) -> Result:
        value: Any = arrays[-1]
        if output.draw and done.photo is not None:
            value = output.draw(done.photo, value, spec)
        elif name == "polygons":
            value = polygons.feature_collection(value, spec, done.context)
        classes = tuple(spec.classes[i] for i in spec.ids)
        return Result(classes=classes, **{"mask": arrays[0], name: value})

    return Writer(
        tuple(make(spec) for make in makers),
        write,
        scratch_bytes=polygons.BYTES_PER_PIXEL if name == "polygons" else output.channels,
        needs_photo=bool(output.draw),
    )
