"""Keeps the files that describe a whole folder of annotations up to date.

Such a file, as annotations.json or data.yaml, is made from the ledger, and not from one run. So it
also covers what earlier runs made, and the images that fail in this one.
"""

import hashlib
import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from segserve.cli.segmenting import ledger, namesakes
from segserve.cli.segmenting.inputs import Destination
from segserve.cli.segmenting.ledger import Provenance
from segserve.cli.segmenting.segment_run import SegmentRun
from segserve.errors import SetupError
from segserve.formats.annotations.labelling_tools import TOOLS, Project
from segserve.formats.annotations.shapes import Category
from segserve.results.spec import ResultSpec
from segserve.system.files import when_free
from segserve.system.on_disk import DiskMap

Targets = DiskMap[Destination]
"""A run's images, in their order, each under its result's path."""
Results = DiskMap[tuple[Path, Provenance]]
"""Results that the ledger knows, each under its path."""


def annotation_recipe(tool_name: str, spec: ResultSpec) -> dict[str, str]:
    """Annotations can share a folder only if they agree on `classes`."""
    classes = json.dumps([(index, spec.classes[index].name) for index in sorted(spec.ids)])
    if isinstance(spec.classes[0], Category) and 0 in spec.ids:
        classes += " from 0"  # A model's classes with these ids would be written from 1.
    return {"annotations": tool_name, "classes": hashlib.sha256(classes.encode()).hexdigest()}


class AnnotationFolder:
    """What both kinds of folder do: find their results, and write the files that describe them."""

    def __init__(self, tool_name: str, job: SegmentRun) -> None:
        self.tool_name = tool_name
        self.tool = TOOLS[tool_name]
        self.job = job
        self.hidden = job.out / ledger.FOLDER / tool_name
        self._classes = annotation_recipe(tool_name, job.batch.spec)["classes"]

    def targets(self, folder: Path, keep_ending: bool = False) -> Targets:
        return by_result(self.job.inputs.targets(folder, self.tool.suffix, keep_ending))

    def results(self, folder: Path) -> Iterator[tuple[Path, Provenance]]:
        for path, origin in ledger.results_in(folder):
            if origin.recipe.get("annotations") == self.tool_name:
                yield path, origin

    def own(self, targets: Targets) -> Iterator[Destination]:
        return (target for target in targets if self.job.shard.holds(target.turn))

    def is_own(self, result: Path, targets: Targets) -> bool:
        target = targets.get(result)
        return target is not None and self.job.shard.holds(target.turn)

    def has_other_classes(self, origin: Provenance) -> bool:
        return bool(origin.recipe["classes"] != self._classes)

    def refuse_to_mix(self, staying: Iterable[tuple[Path, Provenance]]) -> None:
        """Results with other classes are allowed only if this run makes them all again."""
        name = min((made.name for _, made in staying if self.has_other_classes(made)), default=None)
        if name:
            raise SetupError(
                f"{self.job.out} holds annotations with other classes, which this run would not "
                f"replace, such as those of {name}; use the same model and "
                "--classes, or choose another -o"
            )

    def report_name_clashes(self, earlier: Results, targets: Targets) -> None:
        """A result must not give way to that of another photo with the same name."""
        for target in self.own(targets):
            other = self.namesake_of(target, earlier)
            if other:
                self.job.batch.report(target.image, namesakes.refusal(self.job.out, other))

    def namesake_of(self, target: Destination, earlier: Results) -> Path | None:
        found = earlier.get(target.result)
        return self.job.namesake_of(target, found[1]) if found else None

    def project_files(self, images: list[str]) -> dict[Path, bytes]:
        files = self.tool.project(Project(self.job.batch.spec, images))
        return {self.job.out / name: content for name, content in files.items()}

    def changed_project_files(self, images: list[str]) -> dict[Path, bytes]:
        """Every shard makes the same files, so one that is already right is left alone."""
        return {
            path: content
            for path, content in self.project_files(images).items()
            if not path.is_file() or when_free(path.read_bytes) != content
        }

    def write_project(self, images: list[str]) -> None:
        if self.job.shard.total == 1:  # Otherwise another shard may be writing these files.
            ledger.remove_leftovers(self.project_files(images))
        for path, content in self.changed_project_files(images).items():
            ledger.write(path, [content], None, self.job.overwrite)


def by_result(targets: Iterable[Destination]) -> Targets:
    return DiskMap((target.result, target) for target in targets)


def by_path(results: Iterable[tuple[Path, Provenance]]) -> Results:
    return DiskMap((path, (path, origin)) for path, origin in results)


def real_path(path: Path) -> Path:
    return Path(os.path.realpath(path.parent), path.name)
