"""segserve from Python, through the same pipeline and scheduler as HTTP."""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from segserve.context import RequestContext
from segserve.errors import BadOption, UnsupportedImage, quoted
from segserve.formats import outputs, tensors
from segserve.formats.writer import Writer
from segserve.imaging.arrays import Array
from segserve.imaging.classes import Class
from segserve.imaging.io.sources import Image
from segserve.imaging.postprocess import paint, prediction
from segserve.imaging.postprocess.blocks import Block
from segserve.imaging.postprocess.prediction import Prediction, ResultSpec
from segserve.imaging.vectors import finding, tracing
from segserve.models.model import Model
from segserve.models.store import open_model
from segserve.options import Options
from segserve.pipeline.task import SegmentRequest, run_request
from segserve.runtime.session import working_provider
from segserve.scheduling.memory import MemoryBudget
from segserve.scheduling.scheduler import Scheduler
from segserve.settings import Settings
from segserve.system.limits import MB

T = TypeVar("T")
_OBJECT_BYTES = 24  # Python's lists and numbers take this much for each byte of their JSON.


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
    regions: dict[str, Any] | None = None


class Segmenter:
    """A loaded model. Threads may share it."""

    def __init__(self, model: Model, settings: Settings, scheduler: Scheduler) -> None:
        self._model, self._settings, self._scheduler = model, settings, scheduler

    @property
    def classes(self) -> tuple[Class, ...]:
        return self._model.classes

    def segment(self, image: str | os.PathLike[str] | bytes | Array, **options: Any) -> Result:
        """Segment a path, a file's bytes or an RGB array, with the options of POST /segment."""
        parsed = _options(options)
        parsed.require_arrays()
        return self._run(SegmentRequest(self._model, _image(image), parsed, _writer))

    def save(
        self,
        image: str | os.PathLike[str] | bytes | Array,
        target: str | os.PathLike[str],
        progress: Callable[[int, int], None] = lambda done, total: None,
        **options: Any,
    ) -> None:
        """Write the file that POST /segment would answer, in the format of the target's suffix.

        From a TIFF's path to a TIFF, polygons or regions, the image may be larger than memory.
        `progress` is told the pixels that are done, and how many there are: after each block of a
        large raster, and once for any other image.
        """
        source, path = _image(image), Path(target)
        if isinstance(source, Path) and path.exists() and path.samefile(source):
            raise BadOption(f"the result would overwrite the image {quoted(path)}; choose another")
        suffix = path.suffix[1:].lower()
        implied = {"output": "polygons"} if suffix == "geojson" else {"format": suffix}
        if "model" in (parsed := _options(implied | options)).model_fields_set:
            raise BadOption("model does not apply here, where the model is given")

        def to_file(spec: ResultSpec) -> Writer[None]:
            return outputs.choose(spec, parsed).to_file(path)

        self._run(
            SegmentRequest(self._model, source, parsed, to_file, outputs.by_block(parsed), progress)
        )

    def _run(self, request: SegmentRequest[T]) -> T:
        return run_request(request, self._settings, self._scheduler).value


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


def _options(given: dict[str, Any]) -> Options:
    return Options.read(
        (k, v.tolist() if isinstance(v, np.ndarray) else v) for k, v in given.items()
    )


def _writer(spec: ResultSpec) -> Writer[Result]:
    outputs.check(spec, name := spec.options.output)
    output = outputs.OUTPUTS[name]
    if output.document:
        arrays = finding.arrays_for(spec, scored=name == "regions")
    else:
        # A cut-out chooses classes unasked, but the mask beside it has those that the user chose.
        beside = prediction.mask(spec if spec.options.classes else replace(spec, chosen=None))
        alone = name == "mask" or output.array is prediction.mask
        arrays = (output.array(spec),) if alone else (beside, output.array(spec))

    def write(done: Prediction, blocks: Iterator[Block]) -> Result:
        (block,) = blocks
        value: Any = block.arrays[-1]
        if output.draw and done.photo:
            value = output.draw(done.photo, value, spec)
        elif output.document:
            value = _plain(output.document([block], spec, done.context), done.context)
        classes = tuple(spec.classes[i] for i in spec.ids) if spec.options.classes else spec.classes
        return Result(classes=classes, **{"mask": block.arrays[0], name: value})

    scratch = (
        tracing.BYTES_PER_PIXEL if output.document else paint.BYTES_PER_PIXEL * bool(output.draw)
    )
    return Writer(
        arrays, write, scratch_bytes=scratch, needs_photo=bool(output.draw), by_block=True
    )


def _plain(document: dict[str, Any], context: RequestContext) -> dict[str, Any]:
    """What a client would parse from the document's JSON."""

    def parsed(item: object) -> Any:
        text = tensors.dumps(item)
        context.reserve(_OBJECT_BYTES * len(text))
        return tensors.loads(text)

    return {k: list(map(parsed, v)) if isinstance(v, Iterator) else v for k, v in document.items()}
