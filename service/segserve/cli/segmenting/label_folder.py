"""A folder with a label file for each image and a data.yaml, as Ultralytics trains on."""

import logging
import os
import re
import shutil
from collections.abc import Callable, Container, Iterable
from dataclasses import replace
from pathlib import Path

import yaml

from segserve.cli.segmenting import ledger
from segserve.cli.segmenting.annotation_folder import AnnotationFolder, real_path
from segserve.cli.segmenting.inputs import Destination
from segserve.cli.segmenting.ledger import Provenance
from segserve.cli.segmenting.segment_run import IMAGE, Product
from segserve.errors import SetupError
from segserve.models.fingerprint import sha256_of
from segserve.system.files import path_from, walk, whole_file

log = logging.getLogger(__name__)
_YOLO_LINE = re.compile(rb"\s*\d+(\s+[-+.\deE]+){4}")  # A class id, and then coordinates.


class LabelFolder(AnnotationFolder):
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

        done = [target for target in self.own(targets) if target.image not in job.batch.failed]
        self._copy_images(done)
        self._remove_renamed(targets, [t for t in done if t.image not in job.batch.failed])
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
        above_labels = {folder for label in labels for folder in real_path(label).parents}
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
        ledger.remove_leftovers(target.result for target in targets)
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
        return self.tool.label_of(real_path(target.image)) == real_path(target.result)

    def _refuse_unfindable(self, targets: list[Destination]) -> None:
        """The tool must get to each label file from its image, or from a copy beside the label."""
        for target in targets:
            beside = replace(target, image=_copy_of(target.result, target.image))
            if not self._is_found(target) and not self._is_found(beside):
                raise SetupError(
                    f"Ultralytics would not find {real_path(target.result)}, since it looks in labels "
                    "for what belongs to a folder named images; choose an -o outside any such "
                    "folder, and give each input folder named images a run of its own, as in "
                    "segserve segment data/images -o data/labels"
                )

    def _copy_images(self, done: list[Destination]) -> None:
        """Put images beside the label files that the tool would not find from where they are."""
        ledger.remove_leftovers(_copy_of(target.result, target.image) for target in done)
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

    def _remove_renamed(self, targets: list[Destination], done: list[Destination]) -> None:
        """An image that is `done` under a new name must not be trained on under its old one too."""
        images = {real_path(target.image) for target in done}
        for old in _earlier_targets(self._labels(), targets):
            if old.image not in images or self._is_found(old) or not ledger.entry_of(old.result):
                continue
            copy = _copy_of(old.result, old.image)
            if ledger.entry_of(copy) and not self.job.inputs.includes(copy):
                ledger.remove(copy)
                ledger.remove(old.result)

    def _copy_image(self, target: Destination, copy: Path) -> None:
        """A link would not survive an upload of the folder, and needs a privilege on Windows."""
        origin = ledger.last_origin(target.result)
        assert origin
        if copy.exists() and copy.samefile(target.image):
            return
        entry = self.job.check_replaceable(copy)
        if entry and entry.sha256 == origin.hashes.get(IMAGE):
            return
        ledger.remove_link(copy, origin, self.job.overwrite)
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
