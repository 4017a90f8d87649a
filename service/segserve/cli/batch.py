"""Many image files through one model, on every core and within the memory limit."""

import os
import sys
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from functools import partial
from pathlib import Path
from typing import TypeVar

from tqdm import tqdm

from segserve.context import RequestContext
from segserve.errors import Busy, Cancelled, SegserveError, SetupError, printable
from segserve.formats.writer import Writer
from segserve.geometry import Size
from segserve.imaging.io.header import looks_like_image
from segserve.imaging.postprocess.prediction import ResultSpec
from segserve.models.store import open_model
from segserve.options import Options
from segserve.pipeline.plan import make_plan
from segserve.pipeline.task import Outcome, SegmentRequest, SegmentTask
from segserve.runtime.session import working_provider
from segserve.scheduling.scheduler import Scheduler
from segserve.settings import Settings

T = TypeVar("T")
_MOST_TRIES = 50


def images_in(path: Path) -> list[Path]:
    """A file itself; or, under a folder, what is an image by its name or by its bytes."""
    if not path.is_dir():
        return [path]
    found, seen = [], set()
    for parent, folders, files in os.walk(path, followlinks=True):
        real = os.path.realpath(parent)
        if real in seen:  # A link has led back to a folder that was already read.
            files, folders[:] = [], []
        seen.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        found += [Path(parent, name) for name in sorted(files) if not name.startswith(".")]
    return [file for file in found if file.is_file() and looks_like_image(file)]


def photos_in(paths: Sequence[Path]) -> list[Path]:
    if not (found := [image for path in paths for image in images_in(path)]):
        raise SetupError("there are no images there")
    return found


class Batch:
    """Runs image files through one model, and counts those that fail."""

    def __init__(self, model: str | None, options: Options, settings: Settings) -> None:
        provider = working_provider(settings.provider)
        self._scheduler = Scheduler.of_process(settings, provider.is_device)
        self._options, self._settings = options, settings
        self.model = open_model(model, settings, provider, self._scheduler)
        self.spec = make_plan(self.model, Size(64, 64), options, settings).spec
        """The result of a stand-in image, so that a bad option is reported once and not per file."""
        self.failures = 0

    def each(
        self, paths: Sequence[Path], choose_writer: Callable[[Path, ResultSpec], Writer[T]]
    ) -> Iterator[T]:
        """Yield each file's result as it is done. A file that fails is reported, and the rest go on."""
        if not paths:
            raise SetupError("there are no images there")
        todo, tries = deque(paths), Counter[Path]()
        under_way: dict[Future[Outcome[T]], tuple[Path, RequestContext]] = {}
        try:
            with tqdm(total=len(paths), unit="image") as progress:
                while todo or under_way:
                    # One file waits, so that a worker that finishes has the next at hand.
                    while todo and len(under_way) <= self._scheduler.slots:
                        path, context = todo.popleft(), RequestContext(self._scheduler)
                        future = self._submit(path, partial(choose_writer, path), context)
                        under_way[future] = path, context
                    for future in wait(under_way, return_when=FIRST_COMPLETED).done:
                        path, context = under_way.pop(future)
                        try:
                            with context:
                                yield future.result().value
                        except (SegserveError, OSError) as error:
                            # An earlier file needed this one's memory, or no thread could start.
                            if isinstance(error, Busy) and tries[path] < _MOST_TRIES:
                                tries[path] += 1
                                todo.appendleft(path)
                                wait(under_way, return_when=FIRST_COMPLETED)
                                continue
                            self._report(path, error)
                        progress.update()
        finally:
            for _, context in under_way.values():
                context.cancel(Cancelled("the command was stopped"))

    def _submit(
        self, path: Path, choose_writer: Callable[[ResultSpec], Writer[T]], context: RequestContext
    ) -> Future[Outcome[T]]:
        request = SegmentRequest(self.model, path, self._options, choose_writer)
        return self._scheduler.submit(SegmentTask(lambda: request, self._settings, context))

    def _report(self, path: Path, error: Exception) -> None:
        self.failures += 1
        tqdm.write(printable(f"{path}: {getattr(error, 'strerror', None) or error}"), sys.stderr)
