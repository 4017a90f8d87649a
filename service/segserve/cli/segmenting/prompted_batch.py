"""`segserve segment --prompts`: each image goes through the model with its own prompts."""

import hashlib
from collections.abc import Callable
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, TypeVar

from segserve.cli.batch import Batch
from segserve.cli.segmenting.coco_prompts import read_boxes
from segserve.cli.segmenting.inputs import Inputs
from segserve.cli.segmenting.prompt_file import ImagePrompts, Placer, PromptFile
from segserve.context import RequestContext
from segserve.errors import SetupError, quoted
from segserve.formats import outputs
from segserve.formats.annotations.shapes import Category
from segserve.formats.writer import Writer
from segserve.geometry import Size, Window
from segserve.imaging.classes import Class, paddleseg_color
from segserve.imaging.geo.extra import require_geo
from segserve.imaging.io.reader import ImageReader
from segserve.imaging.io.source import Source
from segserve.options import Options
from segserve.pipeline.example import example_spec
from segserve.pipeline.task import SegmentRequest, open_for
from segserve.predictors import placement
from segserve.predictors.prompted.listed import Listed, ListedPredictor
from segserve.predictors.prompted.predictor import PromptedPredictor
from segserve.results.spec import Spec
from segserve.settings import Settings
from segserve.tools.dataset.json_file import read_json

T = TypeVar("T")
_READ_AT_ONCE = Size(1024, 1024)


class PromptedBatch(Batch):
    """A batch whose classes and prompts come from a COCO or GeoJSON file."""

    def __init__(
        self, model: str | None, options: Options, settings: Settings, path: Path, inputs: Inputs
    ) -> None:
        # A model may take a minute to load, so a file that is no JSON is refused first.
        content = _json_in(path)
        inputs.protect(path)
        self._predictor: ListedPredictor | None = None
        super().__init__(model, options, settings, inputs.is_one_image)
        loaded = self.model.predictor
        if not isinstance(loaded, PromptedPredictor):
            raise SetupError(
                f"--prompts needs a prompted model, such as SAM, and {quoted(loaded.name)} is "
                f"{loaded.task}; choose another with --model"
            )
        try:
            self._file = self._read(content, path, inputs)
        except SetupError as error:
            raise SetupError(f"{path}: {error}") from None
        names = self._file.names
        same = {field.name: getattr(loaded, field.name) for field in fields(loaded)}
        self._predictor = replace(
            ListedPredictor(**same), classes=_classes(names), has_background=0 not in names
        )
        self._names_hash = _hash(sorted(names.items()))
        self.use(options)
        if self._file.strays:
            self.report(path, _astray(self._file.strays))

    def _read(self, content: dict[str, Any], path: Path, inputs: Inputs) -> PromptFile:
        if "annotations" in content:
            return read_boxes(content, path, inputs.images)
        require_geo("--prompts with GeoJSON")
        from segserve.cli.segmenting.map_prompts import read_features

        return read_features(content, (found.image for found in inputs.images), self._prompts_on)

    def _prompts_on(self, image: Path, place: Placer) -> tuple[Listed, ...]:
        """Rasters may overlap, so a prompt on this one's nodata may belong to its neighbour."""
        with RequestContext(self._scheduler) as context:
            source = open_for(image, self.options, self.settings, context, may_stream=True)
            placed = place(source)
            if not placed or not placement.has_nodata(source, self.options):
                return placed
            reader = ImageReader(source, self.model.predictor.input.select(source, self.options))
            has_data = _data_finder(source, reader, context)
            kept = (listed.on_data(source.size, has_data) for listed in placed)
            return tuple(filter(None, kept))

    def use(self, options: Options) -> None:
        self.options = options
        if self._predictor:  # Until the file is read, the classes are unknown.
            self.spec = example_spec(self._predictor, options, self.settings)

    def request(
        self, path: Path, choose_writer: Callable[[Spec], Writer[T]], may_stream: bool = False
    ) -> SegmentRequest[T]:
        assert self._predictor
        own = self._prompts_of(path)
        # Annotations are polygons too, so they need no whole raster in memory either.
        request = super().request(path, choose_writer, may_stream or outputs.by_block(self.options))
        predictor = replace(self._predictor, prompts=own.prompts, size=own.size)
        return replace(request, predictor=predictor)

    def recipe_of(self, path: Path) -> dict[str, Any]:
        own = self._prompts_of(path)
        return {"prompts": _hash((self._names_hash, own)), "image_id": own.id}

    def _prompts_of(self, path: Path) -> ImagePrompts:
        own = self._file.images[path]
        if isinstance(own, Exception):
            raise own
        return own


def _data_finder(
    source: Source, reader: ImageReader, context: RequestContext
) -> Callable[[Window], bool]:
    """Tells whether a window has any data. A source that cannot read a window is decoded once."""
    if not source.block_height:
        whole = Window.whole(source.size)
        context.reserve(reader.peak_bytes(whole, True, False))
        everywhere = reader.valid(whole)
        return lambda window: everywhere is None or bool(everywhere[window.slices].any())

    def has_data(part: Window) -> bool:
        with context.reserving(reader.peak_bytes(part, True, False)):
            valid = reader.valid(part)
        return valid is None or bool(valid.any())

    return lambda window: any(map(has_data, window.split(_READ_AT_ONCE)))


def _astray(strays: tuple[Listed, ...]) -> SetupError:
    names = ", ".join(map(str, strays[:10])) + (", ..." if len(strays) > 10 else "")
    return SetupError(
        f"{len(strays)} of its prompts lie outside the images or on nodata, and get no mask: those "
        f"with {names}; move or remove them, or give their rasters too"
    )


def _json_in(path: Path) -> dict[str, Any]:
    content = read_json(path)
    keys = content if isinstance(content, dict) else {}
    if "annotations" in keys or keys.get("type") in ("FeatureCollection", "Feature"):
        return keys
    raise SetupError(
        f"{path} is neither a COCO data set, with images, annotations and categories, nor a GeoJSON "
        "FeatureCollection; give one of those"
    )


def _classes(names: dict[int, str]) -> tuple[Class, ...]:
    """Classes are listed by id, so the ids that the file skips get a class too."""
    classes: list[Class] = []
    for index in range(max(names) + 1):
        if index in names:
            classes.append(Category(index, names[index], paddleseg_color(index)))
        else:
            classes.append(Class(index, f"unused {index}", (0, 0, 0)))
    if 0 not in names:
        name = "no instance" if "background" in names.values() else "background"
        classes[0] = Class(0, name, (0, 0, 0))
    return tuple(classes)


def _hash(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()
