"""Keeps the files that describe a whole folder of annotations up to date.

Such a file, as annotations.json or data.yaml, is made from the ledger, and not from one run. So it
also covers what earlier runs made, and the images that fail in this one.
"""

import hashlib
import json
import logging
import os
import re
import shutil
from collections.abc import Callable, Container, Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import count
from pathlib import Path

import yaml

from segserve.cli.segmenting import ledger
from segserve.cli.segmenting.inputs import Destination, Shard
from segserve.cli.segmenting.ledger import Provenance
from segserve.cli.segmenting.segment_run import IMAGE, Product, SegmentRun
from segserve.errors import SetupError
from segserve.formats.annotations.labelling_tools import TOOLS, Joined, Project
from segserve.models.fingerprint import sha256_of
from segserve.results.spec import ResultSpec
from segserve.system.files import path_from, walk, when_free, whole_file

log = logging.getLogger(__name__)
_YOLO_LINE = re.compile(rb"\s*\d+(\s+[-+.\deE]+){4}")  # A class id, and then coordinates.


def annotation_recipe(tool_name: str, spec: ResultSpec) -> dict[str, str]:
    """Annotations can share a folder only if they agree on `classes`."""
    classes = json.dumps([(index, spec.classes[index].name) for index in sorted(spec.ids)])
    return {"annotations": tool_name, "classes": hashlib.sha256(classes.encode()).hexdigest()}


class _Folder:
    """What both kinds of folder do: find their results, and write the files that describe them."""

    def __init__(self, tool_name: str, job: SegmentRun) -> None:
        self.tool_name = tool_name
        self.tool = TOOLS[tool_name]
        self.job = job
        self.hidden = job.out / ledger.FOLDER / tool_name
        self._classes = annotation_recipe(tool_name, job.batch.spec)["classes"]

    def results(self, folder: Path) -> dict[Path, Provenance]:
        return {
            path: origin
            for path, origin in ledger.results_in(folder)
            if origin.recipe.get("annotations") == self.tool_name
        }

    def own(self, targets: list[Destination]) -> list[Destination]:
        return [target for target in targets if self.job.shard.holds(target.turn)]

    def with_other_classes(self, results: dict[Path, Provenance]) -> set[Path]:
        return {path for path, made in results.items() if made.recipe["classes"] != self._classes}

    def refuse_to_mix(self, results: dict[Path, Provenance], targets: list[Destination]) -> None:
        """Results with other classes are allowed only if this run makes them all again."""
        left = self.with_other_classes(results) - {target.result for target in self.own(targets)}
        if left:
            raise SetupError(
                f"{self.job.out} holds annotations with other classes, which this run would not "
                f"replace, such as those of {results[min(left)].name}; use the same model and "
                "--classes, or choose another -o"
            )

    def report_name_clashes(
        self, earlier: dict[Path, Provenance], targets: list[Destination]
    ) -> None:
        """A result must not give way to that of another photo with the same name."""
        for target in self.own(targets):
            if target.result in earlier and not self.job.overwrite:
                try:
                    self._check_same_image(target, earlier[target.result])
                except (SetupError, OSError) as error:
                    self.job.batch.report(target.image, error)

    def _check_same_image(self, target: Destination, earlier: Provenance) -> None:
        places = earlier.places(target.result)
        other = earlier.find_image(target.result)
        if other == _real(target.image) or not target.image.is_file():
            return
        if other and other.is_file():
            sha256: str | None = sha256_of(other)
        elif any(map(self.job.inputs.is_in_folder, places)):
            return  # The photo has left one of this run's own folders.
        else:
            sha256 = earlier.hashes.get(IMAGE)
        if sha256 and sha256 != sha256_of(target.image):
            raise SetupError(
                f"{self.job.out} has the annotations of {other or places[-1]} under the same name; "
                "choose another -o, or replace them with --overwrite"
            )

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
        for path, content in self.changed_project_files(images).items():
            ledger.write(path, [content], None, self.job.overwrite)


class JoinedFolder(_Folder):
    """For a tool that imports one file. Each image's part of that file is kept in a hidden folder."""

    def fill(self, product: Callable[[Destination], Product]) -> None:
        job = self.job
        targets = job.inputs.targets(self.hidden, self.tool.suffix, keep_ending=True)
        files = self._joined_files()
        for path in (*files, *self.changed_project_files([])):
            ledger.check_replaceable(path, job.overwrite)
        earlier = self.results(self.hidden)
        outdated = self._outdated(earlier, targets, {t.result for t in self.own(targets)})
        self.refuse_to_mix({path: earlier[path] for path in earlier.keys() - outdated}, targets)
        self._refuse_second_root(earlier, targets)
        self.report_name_clashes(earlier, targets)

        job.run(targets, product)

        parts = self.results(self.hidden)
        outdated = self._outdated(parts, targets, parts)
        kept = {path: parts[path] for path in parts.keys() - outdated}
        if job.batch.failed and (not kept or self.with_other_classes(kept)):
            log.warning("%s is not written until every image is done", next(iter(files)))
            return
        self.refuse_to_mix(kept, [])
        # The run's images come first and in order. Adding images may have changed their turns.
        turns = {target.result: target.turn for target in targets if target.result in kept}
        turns |= {path: kept[path].turn for path in sorted(kept.keys() - turns.keys())}
        for path, shard in files.items():
            self._join(path, {p: kept[p] for p, turn in turns.items() if shard.holds(turn)}, shard)
        self.write_project([])
        for path in outdated:
            if job.shard.holds(parts[path].turn):
                log.info("no input is named %s any more, so its entry is dropped", parts[path].name)
                ledger.remove(path)

    def _joined_files(self) -> dict[Path, Shard]:
        """This run's file, and those of other splits, which it must bring up to date as well."""
        out = self.job.out
        own = self.job.shard
        stem = self.tool.joined_name
        part = f"-{own.place}-of-{own.total}" if own.total > 1 else ""
        files = {out / f"{stem}{part}.json": own}
        for path in sorted(out.glob(f"{stem}*.json")):
            found = re.fullmatch(rf"{stem}(?:-([0-9]+)-of-([1-9][0-9]*))?\.json", path.name)
            if not found or not ledger.entry_of(path):
                continue
            shard = Shard(int(found[1] or 0), int(found[2] or 1))
            if own.total == 1:
                files[path] = shard
            elif shard.total != own.total:  # No one shard knows when all the others are done.
                raise SetupError(
                    f"{path} is from a run with another --shard, and would go out of date; delete "
                    "it, since the new files will have its entries, or choose another -o"
                )
        return files

    def _outdated(
        self, parts: dict[Path, Provenance], targets: list[Destination], done: Container[Path]
    ) -> set[Path]:
        """The parts of images that have left this run's folders, or are `done` under another name."""
        wanted = {target.result for target in targets}
        redone = {_real(target.image) for target in targets if target.result in done}
        hashes = {parts[path].hashes.get(IMAGE) for path in wanted & parts.keys()} - {None}
        outdated = set()
        for path in parts.keys() - wanted:
            places = parts[path].places(path)
            place = next(filter(self.job.inputs.is_in_folder, places), None)
            image = parts[path].find_image(path)
            is_deleted = place and not os.path.lexists(place)
            is_renamed = not image and parts[path].hashes.get(IMAGE) in hashes
            # After a failure, an image that seems to be gone may only be out of reach.
            is_gone = (is_deleted or is_renamed) and not self.job.batch.failed
            if is_gone or image in redone:
                outdated.add(path)
        return outdated

    def _refuse_second_root(
        self, parts: dict[Path, Provenance], targets: list[Destination]
    ) -> None:
        """The images of one input folder must all keep names that start from that folder."""
        wanted = {target.result for target in targets}
        images = {_real(target.image) for target in targets}
        renamed, staying = set(), set()
        for path in parts.keys() - wanted:
            image = parts[path].find_image(path)
            if image:
                root = Path(*image.parts[: -len(Path(parts[path].name).parts)])
                if image in images:
                    renamed.add(root)
                else:
                    staying.add(root)
        if renamed & staying:
            root = min(renamed & staying)
            raise SetupError(
                f"{self.job.out} names its images from {root}, and this run would rename only some "
                "of them; give that whole folder, with --skip-existing, or choose another -o"
            )

    def _join(self, path: Path, parts: dict[Path, Provenance], shard: Shard) -> None:
        def contents() -> Iterator[bytes]:
            for part in parts:
                if not ledger.entry_of(part):
                    raise SetupError(f"{part} is damaged; delete it, and run again")
                yield part.read_bytes()

        assert self.tool.join
        spec = self.job.batch.spec
        models = sorted({origin.recipe["model"] for origin in parts.values()} or {spec.model})
        joined = Joined(spec, contents, models, partial(count, shard.place + 1, shard.total))
        ledger.write(path, self.tool.join(joined), None, self.job.overwrite)


class LabelFolder(_Folder):
    """For a tool that finds each image's label file by the image's path, as Ultralytics does."""

    def fill(self, product: Callable[[Destination], Product]) -> None:
        job = self.job
        targets = job.inputs.targets(job.out, self.tool.suffix)
        self._refuse_unfindable(targets)
        earlier = self._labels()
        for path in self.changed_project_files(self._image_folders(targets, earlier)):
            ledger.check_replaceable(path, job.overwrite)
        self.refuse_to_mix(earlier, targets)
        self._refuse_other_class_lists(earlier)
        self.report_name_clashes(earlier, targets)

        if not self.with_other_classes(earlier):
            job.run(targets, product)
        elif not self._renumber(self.own(targets), product):
            log.warning("%s keeps its earlier classes until every image is done", job.out)
            return

        self._copy_images([t for t in self.own(targets) if t.image not in job.batch.failed])
        labels = self._labels()
        self.refuse_to_mix(labels, [])
        if labels:
            self.write_project(self._image_folders(targets, labels))

    def _labels(self) -> dict[Path, Provenance]:
        results = self.results(self.job.out)
        return {path: made for path, made in results.items() if path.suffix == self.tool.suffix}

    def _refuse_other_class_lists(self, labels: dict[Path, Provenance]) -> None:
        """A data.yaml in a folder above or below this one describes some of the same labels."""
        out = self.job.out.resolve()
        above_labels = {folder for label in labels for folder in _real(label).parents}
        folders = (above_labels | set(out.parents)) - {out}
        for own, content in self.project_files([]).items():
            for path in sorted(folder / own.name for folder in folders):
                if not (path.is_file() and ledger.has_record(path)):
                    continue
                if _class_names(path.read_bytes()) != _class_names(content):
                    raise SetupError(
                        f"{path} lists other classes, and would be wrong for the labels in {out}; "
                        "use the same model and --classes, choose another -o, or delete that file"
                    )

    def _refuse_unknown_labels(self, known: Container[Path]) -> None:
        """A label file that somebody else made would keep the earlier classes' numbers."""
        for folder, names in walk(self.job.out):
            if isinstance(names, OSError):
                raise names
            for path in (folder / name for name in names if name.endswith(self.tool.suffix)):
                if path not in known and path.is_file() and _YOLO_LINE.match(path.read_bytes()):
                    raise SetupError(
                        f"{path} numbers the earlier classes, and this run would not replace it; "
                        "use the same model and --classes, move it away, or choose another -o"
                    )

    def _renumber(
        self, targets: list[Destination], product: Callable[[Destination], Product]
    ) -> bool:
        """Change the classes of all the label files, or of none. Returns whether they changed."""
        job = self.job
        for target in targets:
            job.check_replaceable(target.result)
        self._refuse_unknown_labels({target.result for target in targets})
        staged = [replace(t, result=self.hidden / t.result.relative_to(job.out)) for t in targets]
        job.run(staged, product)
        if job.batch.failed:
            return False
        for path in self.project_files([]):  # No list of classes is true while the files change.
            ledger.check_replaceable(path, job.overwrite)
            ledger.remove(path)
        for target, new in zip(targets, staged, strict=True):
            origin = ledger.last_origin(new.result)
            assert origin
            origin = replace(origin, paths=ledger.paths_to(target.image, target.result))
            ledger.write(target.result, [new.result.read_bytes()], origin, job.overwrite)
        shutil.rmtree(self.hidden)
        return True

    def _is_found(self, target: Destination) -> bool:
        """Whether the tool gets from the image to its label file."""
        assert self.tool.label_of
        return self.tool.label_of(_real(target.image)) == _real(target.result)

    def _refuse_unfindable(self, targets: list[Destination]) -> None:
        """The tool must get to each label file from its image, or from a copy beside the label."""
        for target in targets:
            beside = replace(target, image=_copy_of(target.result, target.image))
            if not self._is_found(target) and not self._is_found(beside):
                raise SetupError(
                    f"Ultralytics would not find {_real(target.result)}, since it looks in labels "
                    "for what belongs to a folder named images; choose an -o outside any such "
                    "folder, and give each input folder named images a run of its own, as in "
                    "segserve segment data/images -o data/labels"
                )

    def _copy_images(self, done: list[Destination]) -> None:
        """Put images beside the label files that the tool would not find from where they are."""
        copies = set()
        for target in done:
            if self._is_found(target):
                continue
            copy = _copy_of(target.result, target.image)
            copies.add(copy)
            try:
                self._copy_image(target, copy)
            except (SetupError, OSError) as error:
                self.job.batch.report(target.image, error)
        # A label file that has passed to another photo must not be paired with the earlier one.
        labels = {target.result for target in done}
        for path in self.results(self.job.out).keys() - labels - copies:
            is_stale = path.with_suffix(self.tool.suffix) in labels and ledger.entry_of(path)
            if is_stale and not self.job.inputs.includes(path):
                ledger.remove(path)

    def _copy_image(self, target: Destination, copy: Path) -> None:
        """A link would not survive an upload of the folder, and needs a privilege on Windows."""
        origin = ledger.last_origin(target.result)
        assert origin
        if copy.exists() and copy.samefile(target.image):
            return
        entry = self.job.check_replaceable(copy)
        if entry and entry.sha256 == origin.hashes.get(IMAGE):
            return
        with whole_file(copy) as written:
            shutil.copyfile(target.image, written)
            if sha256_of(written) != origin.hashes.get(IMAGE):
                raise SetupError("it has changed since it was segmented; run again")
            ledger.record(copy, written, origin, self.job.overwrite)

    def _image_folders(
        self, targets: list[Destination], labels: dict[Path, Provenance]
    ) -> list[str]:
        """The folders in which the tool must look for images, as paths from the output folder."""
        out = self.job.out.resolve()
        folders: set[Path] = set()
        # A mistyped or unmounted input has no labels, and says nothing of where the images are.
        present = [target for target in targets if os.path.lexists(target.image)]
        for target in (*present, *_earlier_targets(labels, present)):
            if self._is_found(target):
                named = (f for f in self.job.inputs.folders if f in target.image.parents)
                folders.add(next(named, target.image.parent).resolve())
            else:
                folders.add(out)
        outermost = (folder for folder in folders if folders.isdisjoint(folder.parents))
        return sorted(path_from(out, folder) for folder in outermost)


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path.parent), path.name)


def _class_names(data_yaml: bytes) -> object:
    try:
        return yaml.safe_load(data_yaml)["names"]
    except (yaml.YAMLError, KeyError, TypeError):
        return None


def _copy_of(label: Path, image: Path) -> Path:
    return label.with_suffix(image.suffix or ".png")  # The tool goes by a file's bytes.


def _earlier_targets(
    labels: dict[Path, Provenance], targets: list[Destination]
) -> Iterable[Destination]:
    """The images that earlier runs labelled, and that this one does not name."""
    for label in labels.keys() - {target.result for target in targets}:
        origin = labels[label]
        image = origin.find_image(label) or origin.places(label)[0]
        yield Destination(image, Path(origin.name), origin.turn, label)
