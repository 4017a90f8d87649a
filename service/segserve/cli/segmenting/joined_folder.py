"""A folder of annotations that a tool imports as one file, such as COCO's annotations.json."""

import logging
import os
import re
from collections.abc import Callable, Container, Iterator
from functools import partial
from itertools import count
from pathlib import Path

from segserve.cli.segmenting import ledger
from segserve.cli.segmenting.annotation_folder import AnnotationFolder, real_path
from segserve.cli.segmenting.inputs import Destination, Shard
from segserve.cli.segmenting.ledger import Provenance
from segserve.cli.segmenting.segment_run import IMAGE, Product
from segserve.errors import SetupError
from segserve.formats.annotations.labelling_tools import Joined

log = logging.getLogger(__name__)


class JoinedFolder(AnnotationFolder):
    """For a tool that imports one file. Each image's part of that file is kept in a hidden folder."""

    def fill(self, product: Callable[[Destination], Product]) -> None:
        job = self.job
        targets = job.inputs.targets(self.hidden, self.tool.suffix, keep_ending=True)
        files = self._joined_files()
        for path in (*files, *self.changed_project_files([])):
            job.check_replaceable(path)
        earlier = self.results(self.hidden)
        outdated = self._outdated(earlier, targets, {t.result for t in self.own(targets)})
        self.refuse_to_mix({path: earlier[path] for path in earlier.keys() - outdated}, targets)
        self._refuse_second_root(earlier, targets)
        self.report_name_clashes(earlier, targets)

        ledger.remove_leftovers(path for path, shard in files.items() if shard == job.shard)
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
        redone = {real_path(target.image) for target in targets if target.result in done}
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
        images = {real_path(target.image) for target in targets}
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
