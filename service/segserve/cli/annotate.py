"""Implements `segserve segment --annotations`."""

import os
from collections.abc import Iterator
from itertools import count
from pathlib import Path

from segserve.cli import stamps
from segserve.cli.batch import Batch
from segserve.cli.targets import Shard, Target
from segserve.errors import SetupError
from segserve.formats import outputs
from segserve.formats.annotations.shapes import shapes_of
from segserve.formats.annotations.tools import TOOLS, Annotated, Project
from segserve.formats.writer import Writer, encoder
from segserve.models.model import Model
from segserve.options import Options
from segserve.results.prediction import Prediction
from segserve.results.spec import ResultSpec
from segserve.results.vectors import contours, finding
from segserve.settings import flag
from segserve.system.files import whole_file

_DEFAULTS = {"simplify": 1.5, "min_area": 100}


class Annotator:
    """Writes a labelling tool's files for a batch."""

    def __init__(self, tool: str, batch: Batch, inputs: list[Path], out: Path) -> None:
        self._name, self._tool, self._out = tool, TOOLS[tool], out
        batch.use(_with_defaults(batch.options, batch.model))
        outputs.check(batch.spec, "polygons")
        self._spec = batch.spec
        folders = dict.fromkeys(path if path.is_dir() else path.parent for path in inputs)
        images = [Path(os.path.relpath(f.resolve(), out.resolve())).as_posix() for f in folders]
        self._project_files = self._tool.project(Project(batch.spec, images))
        self.suffix = self._tool.suffix
        # Where a tool imports one file, each image's part is kept, so that a run can be resumed.
        self.folder = out / f".{tool}" if self._tool.join else out

    def writer(self, path: Path, target: Target, spec: ResultSpec) -> Writer[bytes]:
        def parts(prediction: Prediction) -> Iterator[bytes]:
            shapes = shapes_of(prediction)
            from_result = Path(os.path.relpath(path, target.result.resolve().parent))
            folder = Path(path.parts[-1 - len(target.name.parts)])
            names = _as_text(folder), _as_text(target.name), _as_text(from_result)
            yield self._tool.image(Annotated(*names, spec, shapes, prediction.context))

        arrays = finding.arrays_for(spec, scored=self._name == "label-studio")
        return encoder(arrays, parts, scratch_bytes=contours.BYTES_PER_PIXEL)

    def finish(self, done: list[Target], shard: Shard) -> None:
        """`done` are the images whose results this run has written, or has found to be its own."""
        tool = self._tool
        files = {name: iter([content]) for name, content in self._project_files.items()}
        if tool.join:
            part = f"-{shard.place}-of-{shard.total}" if shard.total > 1 else ""
            files[f"{tool.joined_name}{part}.json"] = tool.join(
                lambda: ((target.number, target.result.read_bytes()) for target in done),
                self._spec,
                count(shard.place + 1, shard.total),  # No two shards use the same id.
            )
        for name, content in files.items():
            with whole_file(self._out / name) as partial:
                with partial.open("wb") as file:
                    file.writelines(content)
                stamps.refuse_to_lose(self._out / name, partial)
                stamps.stamp(partial)


def _with_defaults(options: Options, model: Model) -> Options:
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
        update["classes"] = tuple(
            str(c.id) for c in model.classes[model.predictor.has_background :]
        )
    return options.model_copy(update={"output": "polygons", "crs": "pixels", **update})


def _as_text(path: Path) -> str:
    try:
        return os.fsencode(path.as_posix()).decode()
    except UnicodeError:
        raise SetupError("its name is not UTF-8, which annotation files are; rename it") from None
