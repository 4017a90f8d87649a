"""A folder with a label file for each image and a data.yaml, as Ultralytics trains on."""

import logging
import os
import re
import shutil
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import chain
from pathlib import Path

import yaml

from segserve.cli.segmenting import ledger
from segserve.cli.segmenting.annotation_folder import (
    AnnotationFolder,
    Results,
    Targets,
    by_path,
    by_result,
    real_path,
)
from segserve.cli.segmenting.inputs import Destination
from segserve.cli.segmenting.segment_run import IMAGE, Product
from segserve.errors import SetupError
from segserve.models.fingerprint import sha256_of
from segserve.system.files import path_from, walk, whole_file
from segserve.system.on_disk import DiskMap, DiskSet

log = logging.getLogger(__name__)
_YOLO_LINE = re.compile(rb"\s*\d+(\s+[-+.\deE]+){4}")  # A class id, and then coordinates.


class LabelFolder(AnnotationFolder):
    """For a tool that finds each image's label file by the image's path, as Ultralytics does."""

    def fill(self, product: Callable[[Destination], Product]) -> None:
        job = self.job
        targets = self.targets(job.out)
        self._refuse_unfindable(targets)
        earlier = self._labels()
        for path in self.changed_project_files(self._image_folders(targets, earlier)):
            ledger.check_replaceable(path, job.overwrite)
        self.refuse_to_mix((path, made) for path, made in earlier if not self.is_own(path, targets))
        self._refuse_other_class_lists(earlier)
        self.report_name_clashes(earlier, targets)

        if not any(self.has_other_classes(made) for _, made in earlier):
            job.run(targets, product)
        elif not self._renumber(by_result(self.own(targets)), product):
            log.warning("%s keeps its earlier classes until every image is done", job.out)
            return

        self._copy_images(by_result(self._done(targets)))
        self._remove_renamed(targets)
        labels = self._labels()
        self.refuse_to_mix(labels)
        if labels:
            self.write_project(self._image_folders(targets, labels))

    def _done(self, targets: Targets) -> Iterator[Destination]:
        return (target for target in self.own(targets) if target.image not in self.job.batch.failed)

    def _labels(self) -> Results:
        results = self.results(self.job.out)
        return by_path((path, made) for path, made in results if path.suffix == self.tool.suffix)

    def _refuse_other_class_lists(self, labels: Results) -> None:
        """A data.yaml in a folder above or below this one describes some of the same labels."""
        out = self.job.out.resolve()
        above_labels = (folder for label, _ in labels for folder in real_path(label).parents)
        folders = DiskSet(str(f) for f in chain(above_labels, out.parents) if f != out)
        for own, content in self.project_files([]).items():
            for path in (Path(folder, own.name) for folder in folders.sorted()):
                if not (path.is_file() and ledger.has_record(path)):
                    continue
                if _class_names(path.read_bytes()) != _class_names(content):
                    raise SetupError(
                        f"{path} lists other classes, and would be wrong for the labels in {out}; "
                        "use the same model and --classes, choose another -o, or delete that file"
                    )

    def _refuse_unknown_labels(self, known: Targets) -> None:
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

    def _renumber(self, targets: Targets, product: Callable[[Destination], Product]) -> bool:
        """Change the classes of all the label files, or of none. Returns whether they changed."""
        job = self.job
        for target in targets:
            job.check_replaceable(target.result)
        self._refuse_unknown_labels(targets)
        staged = by_result(
            replace(t, result=self.hidden / t.result.relative_to(job.out)) for t in targets
        )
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
            ledger.remove(new.result)  # rmtree would list them all at once.
        shutil.rmtree(self.hidden)
        return True

    def _is_found(self, target: Destination) -> bool:
        """Whether the tool gets from the image to its label file."""
        assert self.tool.label_of
        return self.tool.label_of(real_path(target.image)) == real_path(target.result)

    def _refuse_unfindable(self, targets: Targets) -> None:
        """The tool must get to each label file from its image, or from a copy beside the label."""
        for target in targets:
            if self._is_found(target):
                continue
            self._refuse_second_label(target)
            if not self._is_found(replace(target, image=_copy_of(target.result, target.image))):
                raise SetupError(
                    f"Ultralytics would not find {real_path(target.result)}, since it looks in labels "
                    "for what belongs to a folder named images; choose an -o outside any such "
                    "folder, and give each input folder named images a run of its own, as in "
                    "segserve segment data/images -o data/labels"
                )

    def _refuse_second_label(self, target: Destination) -> None:
        """A copy is no help where the tool also reads the image itself, with a stale label or none."""
        assert self.tool.label_of
        out = self.job.out.resolve()
        label = self.tool.label_of(real_path(target.image))
        if out not in label.parents:
            return
        if label == real_path(out / target.name.with_suffix(self.tool.suffix)):
            raise SetupError(
                f"Ultralytics would read {label} both for {target.image} and for another image of "
                "that name; rename one of them"
            )
        if label.is_file() and ledger.has_record(label):
            raise SetupError(
                f"Ultralytics would go on reading {label} for {target.image}, beside its new "
                f"{target.result}; give the same input folder as before, or choose another -o"
            )

    def _copy_images(self, done: Targets) -> None:
        """Put images beside the label files that the tool would not find from where they are."""
        ledger.remove_leftovers(_copy_of(target.result, target.image) for target in done)
        copies = DiskSet()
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
        for path, _ in by_path(self.results(self.job.out)):
            if path in done or path in copies:
                continue
            is_stale = path.with_suffix(self.tool.suffix) in done and ledger.entry_of(path)
            if is_stale and not self.job.inputs.includes(path):
                ledger.remove(path)

    def _remove_renamed(self, targets: Targets) -> None:
        """An image that is done under a new name must not be trained on under its old one too."""
        images = DiskSet(real_path(target.image) for target in self._done(targets))
        for old in _earlier_targets(self._labels(), targets):
            if old.image not in images or self._is_found(old) or not ledger.entry_of(old.result):
                continue
            copy = _copy_of(old.result, old.image)
            if ledger.entry_of(copy) and not self.job.inputs.includes(copy):
                ledger.remove(copy)
            if not os.path.lexists(copy):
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

    def _image_folders(self, targets: Targets, labels: Results) -> list[str]:
        """The folders in which the tool must look for images, as paths from the output folder."""
        out = self.job.out.resolve()
        folders = DiskMap[Path]()
        # A mistyped or unmounted input has no labels, and says nothing of where the images are.
        present = by_result(target for target in targets if os.path.lexists(target.image))
        for target in chain(present, _earlier_targets(labels, present)):
            is_found = self._is_found(target)
            folder = self.job.inputs.folder_of(target.image).resolve() if is_found else out
            folders.add(folder, folder)
        outermost = (f for f in folders if not any(parent in folders for parent in f.parents))
        return sorted(path_from(out, folder) for folder in outermost)


def _class_names(data_yaml: bytes) -> object:
    try:
        return yaml.safe_load(data_yaml)["names"]
    except (yaml.YAMLError, KeyError, TypeError):
        return None


def _copy_of(label: Path, image: Path) -> Path:
    return label.with_suffix(image.suffix or ".png")  # The tool goes by a file's bytes.


def _earlier_targets(labels: Results, targets: Targets) -> Iterable[Destination]:
    """The images that earlier runs labelled, and that this one does not name."""
    for label, origin in labels:
        if label in targets:
            continue
        image = origin.find_image(label) or origin.places(label)[0]
        yield Destination(image, Path(origin.name), origin.turn, label)
