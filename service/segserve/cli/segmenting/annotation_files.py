"""`segserve segment --annotations`: what a labelling tool imports for each image."""

import os
from collections.abc import Iterator
from functools import partial

from segserve.cli.batch import Batch
from segserve.cli.segmenting.annotation_folder import annotation_recipe
from segserve.cli.segmenting.inputs import Destination
from segserve.cli.segmenting.joined_folder import JoinedFolder
from segserve.cli.segmenting.label_folder import LabelFolder
from segserve.cli.segmenting.segment_run import Product, SegmentRun
from segserve.errors import SetupError
from segserve.formats import outputs
from segserve.formats.annotations.labelling_tools import TOOLS, Annotated
from segserve.formats.annotations.shapes import Category, shapes_of
from segserve.formats.writer import Writer, encoder
from segserve.options import Options
from segserve.results import Prediction
from segserve.results.spec import Spec
from segserve.results.vectors import contours, finding
from segserve.settings import flag
from segserve.system.files import path_from
from segserve.work import Work

_DEFAULTS = {"simplify": 1.5, "min_area": 100}


def annotate(tool_name: str, job: SegmentRun) -> None:
    batch = job.batch
    tool = TOOLS[tool_name]
    batch.use(_with_defaults(batch))
    outputs.writers_for(batch.spec, "polygons")
    product = partial(_product, batch, tool_name, annotation_recipe(tool_name, batch.spec))
    if tool.join:
        JoinedFolder(tool_name, job).fill(product)
    elif tool.label_of:
        LabelFolder(tool_name, job).fill(product)
    else:
        job.run(job.inputs.targets(job.out, tool.suffix), product)


def _product(batch: Batch, tool_name: str, recipe: dict[str, str], target: Destination) -> Product:
    folder = _as_text(target.image.parts[-1 - len(target.name.parts)])
    name = _as_text(target.name.as_posix())
    from_result = _as_text(path_from(target.result.resolve().parent, target.image))

    image_id = batch.recipe_of(target.image).get("image_id")

    def choose_writer(spec: Spec) -> Writer[bytes]:
        def parts(prediction: Prediction, work: Work) -> Iterator[bytes]:
            shapes = shapes_of(prediction, work)
            image = Annotated(folder, name, from_result, spec, shapes, work, image_id)
            yield TOOLS[tool_name].image(image)

        layers = finding.layers_for(spec, scored=tool_name == "label-studio")
        return encoder(layers, parts, scratch_bytes=contours.BYTES_PER_PIXEL)

    # These two tools' files say where the image is, so a move makes them stale.
    place = {"labelme": from_result, "label-studio": folder}.get(tool_name)
    return Product(choose_writer, {**recipe, "place": place})


def _with_defaults(batch: Batch) -> Options:
    options, model = batch.options, batch.model
    for name in ("output", "format", "encoding", "palette", "size", "crs"):
        if name in options.model_fields_set and getattr(options, name) not in (
            "polygons",
            "pixels",
        ):
            raise SetupError(f"--annotations decides what is written, so leave out {flag(name)}")
    update: dict[str, object] = {
        k: v for k, v in _DEFAULTS.items() if k not in options.model_fields_set
    }
    if model.predictor.task != "semantic":  # A small instance is an object, and not noise.
        update.pop("min_area", None)
    if not options.classes:
        objects = model.classes[1:] if model.predictor.has_background else model.classes
        categories = [c for c in batch.spec.classes if isinstance(c, Category)]
        update["classes"] = tuple(str(c.id) for c in categories or objects)
    return options.model_copy(update={"output": "polygons", "crs": "pixels", **update})


def _as_text(path: str) -> str:
    try:
        return os.fsencode(path).decode()
    except UnicodeError:
        raise SetupError("its name is not UTF-8, which annotation files are; rename it") from None
