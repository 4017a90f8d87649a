"""Many image files through one model, on every core and within the memory limit."""

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from tqdm import tqdm

from segserve.context import RequestContext
from segserve.errors import SegserveError, SetupError, printable
from segserve.formats.writer import Writer
from segserve.geometry import Size
from segserve.imaging.io.header import looks_like_image
from segserve.imaging.postprocess.prediction import ResultSpec
from segserve.models.model import Model
from segserve.options import Options
from segserve.pipeline.plan import make_plan
from segserve.pipeline.task import SegmentRequest, Task
from segserve.scheduling.scheduler import Job, Scheduler
from segserve.settings import Settings
from segserve.system.allocator import resident_memory
from segserve.system.limits import MB

T = TypeVar("T")


def images_in(path: Path) -> list[Path]:
    """A file itself; or, under a folder, what is an image by its name or by its bytes."""
    if not path.is_dir():
        return [path]
    found, seen = [], set()
    for parent, folders, files in os.walk(path, followlinks=True):
        if (
            real := os.path.realpath(parent)
        ) in seen:  # A link has led back to a folder that was already read.
            files, folders[:] = [], []
        seen.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        found += [Path(parent, name) for name in sorted(files) if not name.startswith(".")]
    return [file for file in found if file.is_file() and looks_like_image(file)]


class Batch:
    """Runs image files through one model, and counts those that fail."""

    def __init__(self, model: Model, options: Options, settings: Settings) -> None:
        self._model, self._options, self._settings = model, options, settings
        self._scheduler = Scheduler(settings.threads)
        self._scheduler.budget = settings.max_memory_mb * MB - resident_memory()
        self.spec = make_plan(model, Size(64, 64), options, settings).spec
        """The result of a stand-in image, so that a bad option is reported once and not per file."""
        self.failures = 0

    def segment(self, path: Path, choose_writer: Callable[[ResultSpec], Writer[T]]) -> T:
        task = Task(
            SegmentRequest(self._model, path.read_bytes(), self._options, choose_writer),
            self._settings,
        )
        scheduler, future = self._scheduler, Future[T]()
        job = Job(task.memory_within(scheduler.budget))

        def claim(size: int) -> None:
            task.memory_within(scheduler.budget - size)

        def work() -> None:
            try:
                future.set_result(task.run(RequestContext(scheduler.has_one, claim=claim)))
            except Exception as error:
                future.set_exception(error)
            scheduler.resize(job, 0)

        job.work = work
        scheduler.run(job)
        return future.result()

    def each(self, paths: Sequence[Path], work: Callable[[Path], T]) -> Iterator[T]:
        """Report a file that fails, and go on."""
        if not paths:
            raise SetupError("there are no images there")

        def attempt(path: Path) -> T | str:
            try:
                return work(path)
            except (SegserveError, OSError) as error:
                return printable(f"{path}: {getattr(error, 'strerror', None) or error}")

        pool = ThreadPoolExecutor(self._settings.threads)
        try:
            for result in tqdm(pool.map(attempt, paths), total=len(paths), unit="image"):
                if isinstance(result, str):
                    self.failures += 1
                    tqdm.write(result, sys.stderr)
                else:
                    yield result
        finally:
            pool.shutdown(cancel_futures=True)
