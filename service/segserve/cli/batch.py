"""Many image files through one model, on every core and within the memory limit."""

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from tqdm import tqdm

from segserve.errors import SegserveError, SetupError, printable
from segserve.formats.writer import Writer
from segserve.gate import Gate, Job
from segserve.geometry import Size
from segserve.imaging.header import looks_like_image
from segserve.imaging.prediction import Outline
from segserve.models.model import Model
from segserve.options import Options
from segserve.pipeline import Order, Task
from segserve.plan import make_plan
from segserve.progress import Progress
from segserve.resources import MB, resident_memory
from segserve.settings import Settings

T = TypeVar("T")


def images_in(path: Path) -> list[Path]:
    """A file itself; or, under a folder, what is an image by its name or by its bytes."""
    if not path.is_dir():
        return [path]
    found, seen = [], set()
    for parent, folders, files in os.walk(path, followlinks=True):
        if (real := os.path.realpath(parent)) in seen:  # a link that leads back
            files, folders[:] = [], []
        seen.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        found += [Path(parent, name) for name in sorted(files) if not name.startswith(".")]
    return [file for file in found if file.is_file() and looks_like_image(file)]


class Batch:
    def __init__(self, model: Model, options: Options, settings: Settings) -> None:
        self._model, self._options, self._settings = model, options, settings
        self._gate = Gate(settings.threads)
        self._gate.budget = settings.max_memory_mb * MB - resident_memory()
        self.outline = make_plan(model, Size(64, 64), options, settings).outline
        """Of a stand-in image, so that a bad option is reported once and not for every file."""
        self.failures = 0

    def segment(self, path: Path, choose_writer: Callable[[Outline], Writer[T]]) -> T:
        task = Task(
            Order(self._model, path.read_bytes(), self._options, choose_writer), self._settings
        )
        gate, future = self._gate, Future[T]()
        job = Job(task.memory_within(gate.budget))

        def claim(size: int) -> None:
            task.memory_within(gate.budget - size)

        def work() -> None:
            try:
                future.set_result(task.run(Progress(gate.has_one, claim=claim)))
            except Exception as error:
                future.set_exception(error)
            gate.resize(job, 0)

        job.work = work
        gate.run(job)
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
