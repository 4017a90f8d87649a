"""One run of `segserve segment`: for each image, keep its result, make it, or refuse to."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

from segserve.cli.batch import Batch, InputChanged
from segserve.cli.segmenting import ledger, namesakes
from segserve.cli.segmenting.inputs import Destination, Inputs, Shard
from segserve.cli.segmenting.ledger import BACKDROP, Content, Provenance
from segserve.context import RequestContext
from segserve.errors import SegserveError, SetupError
from segserve.formats.writer import Writer, outdated_sidecars
from segserve.imaging.geo import sidecars
from segserve.models.fingerprint import sha256_of
from segserve.pipeline.task import Outcome, SegmentRequest, SegmentTask
from segserve.results.spec import Spec
from segserve.system.files import whole_file
from segserve.system.on_disk import DiskMap

IMAGE = "image"
"""The key of the image's own hash, among an origin's hashes."""
_DECIDING_SETTINGS = {"precision", "preprocess", "optimize"}
_TILING_SETTINGS = {"max_network_megapixels", "max_memory_mb"}
# A GIS writes only these tags into an .aux.xml when it merely shows a raster.
_STATISTICS = re.compile(r"PAM\w+|Metadata|MDI|Hist\w+|BucketCount|IncludeOutOfRange|Approximate")


@dataclass(frozen=True)
class Product:
    """What to make of one image."""

    choose_writer: Callable[[Spec], Writer[Any]]
    recipe: dict[str, Any] = field(default_factory=dict)
    """What the file depends on, beside the image, the model, the options and the settings."""


@dataclass
class SegmentRun:
    """The command's arguments, and a count of what it has done."""

    batch: Batch
    inputs: Inputs
    out: Path
    shard: Shard
    skip_existing: bool
    overwrite: bool
    written: int = 0
    skipped: int = 0

    def run(
        self,
        targets: Iterable[Destination],
        product: Callable[[Destination], Product],
        may_stream: bool = False,
    ) -> None:
        """Give this shard's images their results. Those that fail are reported to the batch."""
        own = self._own(targets)
        recipe = _recipe(self.batch)

        def make_task(image: Path, context: RequestContext) -> SegmentTask[Any]:
            return _ImageTask(self, own[image], product, recipe, may_stream, context)

        for was_kept in self.batch.run((target.image for target in own), len(own), make_task):
            self._count(was_kept)

    def run_videos(self, targets: Iterable[Destination]) -> None:
        """As `run`, for videos. They go one at a time, since each one's frames take every core."""
        recipe = _recipe(self.batch)
        for target in self._own(targets):
            try:
                self._count(self._segment_video(target, recipe))
            except (SegserveError, OSError) as error:
                self.batch.report(target.image, error)

    def _segment_video(self, target: Destination, recipe: dict[str, Any]) -> bool:
        """Return whether the file that was there is kept."""
        entry = _Entry(self, target, recipe)
        with self.batch.open_video(target.image) as video:
            if entry.settle(video.headers):
                return True
            entry.remove_link()
            with whole_file(target.result) as written:
                video.save(written)
                entry.record(written)
        return False

    def _own(self, targets: Iterable[Destination]) -> DiskMap[Destination]:
        """This shard's targets, cleared of what a killed run left of them."""
        own = DiskMap(
            (target.image, target)
            for target in targets
            if self.shard.holds(target.turn) and target.image not in self.batch.failed
        )
        ledger.remove_leftovers(target.result for target in own)
        return own

    def _count(self, was_kept: bool) -> None:
        if was_kept:
            self.skipped += 1
        else:
            self.written += 1

    def check_replaceable(self, path: Path) -> Content | None:
        """Refuse to replace somebody's work, or an input even with --overwrite."""
        backdrop = self.batch.options.background_image
        if self.inputs.includes(path) or (backdrop and path.exists() and path.samefile(backdrop)):
            raise SetupError(
                f"its result would replace the input {path}, which not even --overwrite allows; "
                "choose another -o"
            )
        return ledger.check_replaceable(path, self.overwrite)

    def namesake_of(self, target: Destination, earlier: Provenance) -> Path | None:
        """The other image that keeps the name of this target's result, if there is one."""
        return None if self.overwrite else namesakes.namesake_of(target, earlier, self.inputs)


def _recipe(batch: Batch) -> dict[str, Any]:
    """All that decides a result but the image. The number of threads, for one, does not."""
    model = batch.model
    return {
        "segserve": version("segserve"),
        "model": model.name,
        "fingerprint": model.fingerprint,
        "provider": model.predictor.networks[0].provider.name,
        "options": batch.spec.options.model_dump(mode="json", exclude_defaults=True),
        "settings": batch.settings.model_dump(include=_DECIDING_SETTINGS),
    }


def _is_derived(sidecar: Path) -> bool:
    """Whether a GIS can make this sidecar again: true of overviews and statistics only."""
    if sidecar.suffix != ".xml":
        return sidecar.suffix == ".ovr"
    tags = re.findall(r"<(\w+)", sidecar.read_text("latin-1"))
    return bool(tags) and all(map(_STATISTICS.fullmatch, tags))


class _ImageTask(SegmentTask[Any]):
    """Segments one image into its file. Its value is true if it kept the file that was there.

    Only a plan tells whether an image would be tiled, so even a result that is kept has one.
    """

    def __init__(
        self,
        job: SegmentRun,
        target: Destination,
        product: Callable[[Destination], Product],
        recipe: dict[str, Any],
        may_stream: bool,
        context: RequestContext,
    ) -> None:
        super().__init__(partial(self._request, may_stream), job.batch.settings, context)
        self._owner = job
        self._target = target
        self._product_of = product
        self._recipe = recipe

    def plan(self) -> int:
        self._product = self._product_of(self._target)
        self._entry = _Entry(self._owner, self._target, self._recipe | self._product.recipe)
        peak = super().plan()
        assert self._planned
        self._keeps = self._entry.settle(self._planned.plan.headers)
        return 0 if self._keeps else peak

    def run(self) -> Outcome[Any]:
        if self._keeps:
            self._planned = None
            return Outcome(True, "", {})
        self._entry.remove_link()
        return super().run()

    def _request(self, may_stream: bool) -> SegmentRequest[None]:
        def to_file(spec: Spec) -> Writer[None]:
            return self._product.choose_writer(spec).to_file(
                self._target.result, self._entry.record
            )

        return self._owner.batch.request(self._target.image, to_file, may_stream)


class _Entry:
    """One result's entry in the ledger, from before its input is read until its file is written."""

    def __init__(self, job: SegmentRun, target: Destination, recipe: dict[str, Any]) -> None:
        self._owner = job
        self._target = target
        self._recipe = recipe
        self._before = self._read_inputs()
        self._existing = job.check_replaceable(target.result)
        self._refuse_namesake(self._existing)

    def settle(self, headers: dict[str, str]) -> bool:
        """Take the headers of the plan, and return whether the file that is there can stay."""
        self._origin = self._origin_with(headers)
        existing = self._existing
        is_same = existing and existing.origin == self._origin and IMAGE in self._before
        return self._owner.skip_existing and bool(is_same)

    def remove_link(self) -> None:
        ledger.remove_link(self._target.result, self._origin, self._owner.overwrite)

    def record(self, written: Path) -> None:
        # The readers open the files themselves, so the hashes hold only if nothing has changed.
        if self._read_inputs() != self._before:
            raise InputChanged("it kept changing while it was read; run again once it is written")
        for sidecar in outdated_sidecars(self._target.result, written):
            if not _is_derived(sidecar):
                self._owner.check_replaceable(sidecar)
        # Another run may have taken the name meanwhile.
        self._refuse_namesake(ledger.entry_of(self._target.result))
        ledger.record(self._target.result, written, self._origin, self._owner.overwrite)

    def _refuse_namesake(self, existing: Content | None) -> None:
        job, target = self._owner, self._target
        other = existing and existing.origin and job.namesake_of(target, existing.origin)
        if other and other not in job.inputs.images:  # One of this run gets a result of its own.
            raise namesakes.refusal(target.result, other)

    def _read_inputs(self) -> dict[str, tuple[str, int]]:
        """The hash of each file that the result depends on, and when it was last written."""
        image, backdrop = self._target.image, self._owner.batch.options.background_image
        image.stat()  # An image that is missing is reported as that, whatever else is wrong.
        files = {file.name: file for file in sidecars.files_of(image)}
        if image.is_file():  # A pipe can be read only once, so its result is never kept.
            files[IMAGE] = image
        if backdrop and backdrop.is_file():
            files[BACKDROP] = backdrop
            files |= {f"{BACKDROP}/{file.name}": file for file in sidecars.files_of(backdrop)}
        try:
            return {key: (sha256_of(file), file.stat().st_mtime_ns) for key, file in files.items()}
        except OSError as error:
            raise SetupError(f"cannot read {error.filename}: {error.strerror}") from None

    def _origin_with(self, headers: dict[str, str]) -> Provenance:
        batch, target = self._owner.batch, self._target
        recipe = self._recipe | batch.recipe_of(target.image)
        if batch.tiled_unasked(headers):  # These then decide the size of a tile.
            recipe["tiling"] = batch.settings.model_dump(include=_TILING_SETTINGS)
        return Provenance(
            name=target.name.as_posix(),
            hashes={key: sha256 for key, (sha256, _) in self._before.items()},
            recipe=recipe,
            tiled="X-Tiled" in headers,
            paths=ledger.paths_to(target.image, target.result),
            turn=target.turn,
        )
