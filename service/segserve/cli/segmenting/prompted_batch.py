"""`segserve segment --prompts`: each image goes through the model with its own prompts."""

import hashlib
import json
from collections.abc import Callable
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, TypeVar

from segserve.cli.batch import Batch
from segserve.cli.segmenting.coco_prompts import read_boxes
from segserve.cli.segmenting.inputs import Inputs
from segserve.cli.segmenting.prompt_file import ImagePrompts, PromptFile
from segserve.context import RequestContext
from segserve.errors import SetupError, quoted
from segserve.formats import outputs
from segserve.formats.annotations.shapes import Category
from segserve.formats.writer import Writer
from segserve.imaging.classes import Class, paddleseg_color
from segserve.imaging.geo.extra import require_geo
from segserve.imaging.io.source import Source
from segserve.options import Options
from segserve.pipeline.example import example_spec
from segserve.pipeline.task import SegmentRequest, open_for
from segserve.predictors.prompted.listed import ListedPredictor
from segserve.predictors.prompted.predictor import PromptedPredictor
from segserve.results.spec import Spec
from segserve.settings import Settings

T = TypeVar("T")


class PromptedBatch(Batch):
    """A batch whose classes and prompts come from a COCO or GeoJSON file."""

    def __init__(
        self, model: str | None, options: Options, settings: Settings, path: Path, inputs: Inputs
    ) -> None:
        # A model may take a minute to load, so a file that is no JSON is refused first.
        content = _json_in(path)
        inputs.protect(path)
        self._predictor: ListedPredictor | None = None
        super().__init__(model, options, settings)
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

    def _read(self, content: dict[str, Any], path: Path, inputs: Inputs) -> PromptFile:
        if "annotations" in content:
            return read_boxes(content, path, inputs.images.values())
        require_geo("--prompts with GeoJSON")
        from segserve.cli.segmenting.map_prompts import read_features

        return read_features(content, path, inputs.images, self._open)

    def _open(self, image: Path) -> Source:
        with RequestContext(self._scheduler) as context:
            return open_for(image, self.options, self.settings, context, may_stream=True)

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


def _json_in(path: Path) -> dict[str, Any]:
    try:
        # Given bytes, this also reads UTF-16, and skips a byte order mark.
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise SetupError(f"cannot read the prompts in {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise SetupError(f"{path} is not UTF-8 text; give COCO or GeoJSON in UTF-8") from None
    except (ValueError, RecursionError) as error:
        raise SetupError(f"{path} is not JSON ({error}); give a COCO or GeoJSON file") from None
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
