"""segserve from Python, through the same pipeline and scheduler as HTTP."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from segserve.context import RequestContext
from segserve.errors import BadOption, UnsupportedImage, quoted
from segserve.formats import masks, outputs
from segserve.formats.writer import Writer, for_any_result, together
from segserve.imaging.arrays import Array
from segserve.imaging.classes import Class
from segserve.imaging.io.opening import Image
from segserve.models.in_process import Loaded, Reference, folder_of, load_here, load_once
from segserve.models.model import Model
from segserve.options import Options
from segserve.pipeline.task import SegmentRequest, run_request
from segserve.predictors.frame_state import FrameState
from segserve.results import Prediction
from segserve.results.spec import Spec
from segserve.scheduling.scheduler import Scheduler
from segserve.settings import Settings
from segserve.system.blas import blas_threads
from segserve.system.files import whole_file
from segserve.video.containers import is_video
from segserve.video.run import VideoRequest, VideoRun
from segserve.work import Work

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class Result:
    """The mask, and whichever other field the option `output` named. The rest are None.

    >>> result = segserve.load("portrait").segment("photo.jpg", output="probabilities")
    >>> result.classes[result.mask[120, 225]].name
    'person'
    >>> result.probabilities.shape
    (2, 512, 512)
    >>> result.cutout is None
    True
    """

    mask: Array
    """Class ids as (height, width). A multilabel model gives (classes, height, width) of 0 and 1."""
    classes: tuple[Class, ...]
    """Every class, by its id, whichever ones the option `classes` chose."""
    probabilities: Array | None = None
    """Each class's probability, as (classes, height, width)."""
    confidence: Array | None = None
    """The probability of each pixel's own class, as (height, width)."""
    overlay: Array | None = None
    """The image with the classes' colours painted over it."""
    cutout: Array | None = None
    """The image with its background made transparent, or replaced."""
    polygons: dict[str, Any] | None = None
    """The outlines of the regions, as a GeoJSON FeatureCollection."""
    regions: dict[str, Any] | None = None
    """The measurements of the regions, as in the JSON of POST /segment."""
    instances: list[dict[str, Any]] | None = None
    """As in the JSON, with a boolean `mask` in place of each `rle`."""


class Segmenter:
    """A loaded model, which `load` returns. Threads may share it.

    It can be pickled, as its folder, version, settings and fingerprint. Another process loads it
    once, at its first use there, and refuses it if the files differ.

    >>> from concurrent.futures import ThreadPoolExecutor
    >>> model = segserve.load("portrait")
    >>> with ThreadPoolExecutor() as threads:
    ...     results = list(threads.map(model.segment, ["photo.jpg", "photo.jpg"]))
    >>> [result.mask.shape for result in results]
    [(512, 512), (512, 512)]
    """

    def __init__(
        self, model: Model, settings: Settings, scheduler: Scheduler, folder: str = ""
    ) -> None:
        self._here: Loaded | None = Loaded(model, settings, scheduler)
        folder = folder or os.path.abspath(model.manifest.graphs[0].parent)
        self._reference = Reference.to(folder, model, settings)

    def __getstate__(self) -> dict[str, Any]:
        # Unpickling loads nothing, since a pool whose worker cannot unpickle its task hangs.
        return {"_reference": self._reference, "_here": None}

    @property
    def _loaded(self) -> Loaded:
        if not self._here:
            self._here = load_once(self._reference)
        return self._here

    @property
    def _model(self) -> Model:
        return self._loaded.model

    @property
    def _settings(self) -> Settings:
        return self._loaded.settings

    @property
    def _scheduler(self) -> Scheduler:
        return self._loaded.scheduler

    @property
    def classes(self) -> tuple[Class, ...]:
        """The model's classes, in the order of their ids.

        >>> [item.name for item in segserve.load("portrait").classes]
        ['background', 'person']
        """
        return self._model.classes

    def segment(self, image: str | os.PathLike[str] | bytes | Array, **options: Any) -> Result:
        """Segment a path, a file's bytes or an RGB array, with the options of POST /segment.

        >>> result = segserve.load("portrait").segment("photo.jpg", output="cutout")
        >>> result.mask.shape, result.cutout.shape
        ((512, 512), (512, 512, 4))
        """
        parsed = _options(options)
        parsed.require_arrays()
        return self._run(SegmentRequest(self._model.predictor, _image(image), parsed, _writer))

    def frames(
        self, source: str | os.PathLike[str] | bytes | Iterable[Any], **options: Any
    ) -> Iterator[Result]:
        """Yield a result for each frame of a video's path or bytes, or of any iterable of images.

        Each call has a state of its own, for `smooth` and for recurrent models. An iterable is
        read one image at a time, so it may be a camera.

        >>> model = segserve.load("portrait")
        >>> [result.mask.shape for result in model.frames(["photo.jpg"] * 2, smooth=0.5)]
        [(512, 512), (512, 512)]
        """
        parsed = _options(options)
        parsed.require_arrays()
        self._model.predictor.check_takes_frames()
        if isinstance(source, str | os.PathLike | bytes | bytearray | memoryview):
            video = Path(source) if isinstance(source, str | os.PathLike) else bytes(source)
            return self._video_frames(VideoRequest(self._model.predictor, video, parsed))
        if isinstance(source, np.ndarray) and source.ndim != 4:
            raise UnsupportedImage(
                f"the array is {source.shape}; pass (frames, height, width, bands), or a list of images"
            )
        return self._image_frames(source, parsed)

    def _video_frames(self, request: VideoRequest) -> Iterator[Result]:
        with blas_threads(self._settings.threads), RequestContext(self._scheduler) as context:
            yield from VideoRun(request, self._settings, context).results(_writer)

    def _image_frames(self, images: Iterable[Any], options: Options) -> Iterator[Result]:
        state = FrameState()
        for image in images:
            yield self._run(
                SegmentRequest(self._model.predictor, _image(image), options, _writer, state=state)
            )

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
        large raster, and once for any other image. For a video, it is told the frames.

        >>> import json, pathlib
        >>> segserve.load("portrait").save("photo.jpg", "person.geojson")
        >>> json.loads(pathlib.Path("person.geojson").read_text())["type"]
        'FeatureCollection'
        """
        source = _image(image)
        path = Path(target)
        for given in (source, options.get("background_image")):
            if isinstance(given, str | os.PathLike) and path.exists() and path.samefile(given):
                raise BadOption(
                    f"the result would overwrite the image {quoted(path)}; choose another"
                )
        suffix = path.suffix[1:].lower()
        implied = {"output": "polygons"} if suffix == "geojson" else {"format": suffix}
        parsed = _options(implied | options)
        if "model" in parsed.model_fields_set:
            raise BadOption("model does not apply here, where the model is given")
        if not isinstance(source, np.ndarray) and is_video(source):
            # Without a format, a target such as .geojson would get JSON lines under its name.
            parsed = parsed.model_copy(update={"format": parsed.format or "json"})
            self._save_video(
                VideoRequest(self._model.predictor, source, parsed, (), progress), path
            )
            return

        def to_file(spec: Spec) -> Writer[None]:
            return outputs.choose(spec).to_file(path)

        self._run(
            SegmentRequest(
                self._model.predictor, source, parsed, to_file, outputs.by_block(parsed), progress
            )
        )

    def _save_video(self, request: VideoRequest, path: Path) -> None:
        with (
            blas_threads(self._settings.threads),
            RequestContext(self._scheduler) as context,
            closing(VideoRun(request, self._settings, context)) as run,
        ):
            run.open()
            with whole_file(path) as partial:
                run.save(partial)

    def _run(self, request: SegmentRequest[T]) -> T:
        with blas_threads(self._settings.threads):
            return run_request(request, self._settings, self._scheduler).value


def load(folder: str | os.PathLike[str], **settings: Any) -> Segmenter:
    """Load a model folder, or a name in the store. Settings override SEGSERVE_* variables.

    >>> model = segserve.load("portrait", threads=1, max_megapixels=20)
    >>> model.segment("photo.jpg").mask.dtype
    dtype('uint8')
    """
    name = os.fspath(folder)
    loaded = load_here(name, Settings.read(**settings))
    return Segmenter(*loaded, folder_of(name, loaded))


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
    plain = {name: _plain(value) for name, value in given.items() if name != "background_image"}
    backdrop = given.get("background_image")
    if isinstance(backdrop, np.ndarray):
        backdrop = backdrop.view()
        backdrop.flags.writeable = False  # A cut-out is painted on its backdrop, where it can be.
    if backdrop is not None:
        plain["background_image"] = _image(backdrop)
    return Options.read(plain.items())


def _plain(value: Any) -> Any:
    """Turn NumPy's arrays and numbers into Python's, at any depth of lists and tuples."""
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return value


def _writer(spec: Spec) -> Writer[Result]:
    output = spec.options.output
    value_of = outputs.writers_for(spec, output).value
    fields = {"mask": for_any_result(masks.as_array, replace(spec, chosen=None))}
    if output != "mask":
        fields[output] = value_of(spec)
    both = together(*fields.values())

    def write(prediction: Prediction, work: Work) -> Result:
        values = dict(zip(fields, both.write(prediction, work), strict=True))
        return Result(classes=spec.classes, **values)

    return Writer(
        both.layers, write, scratch_bytes=both.scratch_bytes, needs_photo=both.needs_photo
    )
