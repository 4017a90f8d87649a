"""A folder of annotations that a tool imports as one file, such as COCO's annotations.json."""

import logging
import os
import re
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import count
from pathlib import Path

from segserve.cli.segmenting import ledger
from segserve.cli.segmenting.annotation_folder import (
    AnnotationFolder,
    Results,
    Targets,
    by_path,
    real_path,
)
from segserve.cli.segmenting.inputs import Destination, Shard
from segserve.cli.segmenting.ledger import Provenance
from segserve.cli.segmenting.segment_run import IMAGE, Product
from segserve.errors import SetupError
from segserve.formats.annotations.labelling_tools import Joined
from segserve.system.on_disk import DiskMap, DiskSet

log = logging.getLogger(__name__)


class JoinedFolder(AnnotationFolder):
    """For a tool that imports one file. Each image's part of that file is kept in a hidden folder."""

    def fill(self, product: Callable[[Destination], Product]) -> None:
        job = self.job
        targets = self.targets(self.hidden, keep_ending=True)
        by_image = DiskMap((real_path(target.image), target) for target in targets)
        files = self._joined_files()
        for path in (*files, *self.changed_project_files([])):
            job.check_replaceable(path)
        self._check_earlier_parts(targets, by_image)

        ledger.remove_leftovers(path for path, shard in files.items() if shard == job.shard)
        job.run(targets, product)

        parts = by_path(self.results(self.hidden))
        outdated = self._outdated(parts, targets, by_image, lambda result: result in parts)
        kept = partial(_without, parts, outdated)
        if job.batch.failed and (
            len(outdated) == len(parts) or any(self.has_other_classes(made) for _, made in kept())
        ):
            log.warning("%s is not written until every image is done", next(iter(files)))
            return
        self.refuse_to_mix(kept())
        turns = _turns(parts, (t for t in targets if not self.namesake_of(t, parts)), by_image)
        for path, shard in files.items():
            own = (part for part, turn in turns if shard.holds(turn) and part not in outdated)
            self._join(path, by_path(parts[part] for part in own), shard)
        self.write_project([])
        for path, origin in outdated:
            _, turn = turns[path]
            if job.shard.holds(turn):
                log.info("no input is named %s any more, so its entry is dropped", origin.name)
                ledger.remove(path)

    def _check_earlier_parts(self, targets: Targets, by_image: DiskMap[Destination]) -> None:
        earlier = by_path(self.results(self.hidden))
        is_own = partial(self.is_own, targets=targets)
        outdated = self._outdated(earlier, targets, by_image, is_own)
        self.refuse_to_mix((p, made) for p, made in _without(earlier, outdated) if not is_own(p))
        self._refuse_second_root(earlier, targets, by_image)
        self.report_name_clashes(earlier, targets)

    def _joined_files(self) -> dict[Path, Shard]:
        """This run's file, and those of other splits, which it must bring up to date as well."""
        out = self.job.out
        own = self.job.shard
        stem = self.tool.joined_name
        part = f"-{own.place}-of-{own.total}" if own.total > 1 else ""
        files = {out / f"{stem}{part}.json": own}
        pattern = re.compile(rf"{stem}(?:-([0-9]+)-of-([1-9][0-9]*))?\.json")
        matches = (pattern.fullmatch(entry.name) for entry in ledger.entries_in(out))
        for found in sorted(filter(None, matches), key=lambda found: found[0]):
            path = out / found[0]
            if not ledger.entry_of(path):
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
        self,
        parts: Results,
        targets: Targets,
        by_image: DiskMap[Destination],
        is_done: Callable[[Path], bool],
    ) -> Results:
        """The parts of images that have left this run's folders, or are done under another name."""
        hashes = DiskSet(
            origin.hashes[IMAGE]
            for path, origin in parts
            if path in targets and IMAGE in origin.hashes
        )

        def is_outdated(path: Path, origin: Provenance) -> bool:
            image = origin.find_image(path)
            if image and image in by_image and is_done(by_image[image].result):
                return True
            # After a failure, an image that seems to be gone may only be out of reach.
            if self.job.batch.failed:
                return False
            place = next(filter(self.job.inputs.is_in_folder, origin.places(path)), None)
            is_deleted = place is not None and not os.path.lexists(place)
            is_renamed = not image and origin.hashes.get(IMAGE, "") in hashes
            return is_deleted or is_renamed

        return by_path(part for part in _without(parts, targets) if is_outdated(*part))

    def _refuse_second_root(
        self, parts: Results, targets: Targets, by_image: DiskMap[Destination]
    ) -> None:
        """The images of one input folder must all keep names that start from that folder."""
        renamed, staying = DiskSet(), DiskSet()
        for path, origin in _without(parts, targets):
            image = origin.find_image(path)
            if image:
                folder = Path(*image.parts[: -len(Path(origin.name).parts)])
                if image in by_image:
                    renamed.add(folder)
                else:
                    staying.add(folder)
        root = next((folder for folder in renamed.sorted() if folder in staying), None)
        if root:
            raise SetupError(
                f"{self.job.out} names its images from {root}, and this run would rename only some "
                "of them; give that whole folder, with --skip-existing, or choose another -o"
            )

    def _join(self, path: Path, parts: Results, shard: Shard) -> None:
        def contents() -> Iterator[bytes]:
            for part, _ in parts:
                if not ledger.entry_of(part):
                    raise SetupError(f"{part} is damaged; delete it, and run again")
                yield part.read_bytes()

        assert self.tool.join
        spec = self.job.batch.spec
        models = sorted({origin.recipe["model"] for _, origin in parts} or {spec.model})
        joined = Joined(spec, contents, models, partial(count, shard.place + 1, shard.total))
        ledger.write(path, self.tool.join(joined), None, self.job.overwrite)


def _without(parts: Results, left_out: Results | Targets) -> Iterator[tuple[Path, Provenance]]:
    return ((path, origin) for path, origin in parts if path not in left_out)


def _turns(
    parts: Results, targets: Iterable[Destination], by_image: DiskMap[Destination]
) -> DiskMap[tuple[Path, int]]:
    """Each part, with the turn that decides its shard. The run's images come first and in order.

    Adding images may have changed their turns and their names. A part with an old name goes to its
    image's new shard too, since only that one knows when the image is done.
    """
    turns = DiskMap((t.result, (t.result, t.turn)) for t in targets if t.result in parts)
    for path, origin in parts.sorted():
        if path not in turns:
            image = origin.find_image(path)
            target = by_image.get(image) if image else None
            turns[path] = path, target.turn if target else origin.turn
    return turns
