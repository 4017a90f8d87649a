"""Many image files through one model, on every core and within the memory limit."""

import logging
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from tqdm import tqdm

from segserve.context import RequestContext, run_each
from segserve.errors import SegserveError, SetupError, printable
from segserve.formats.writer import Writer
from segserve.imaging.io.formats import images_in
from segserve.models.store import open_model, provider_for
from segserve.options import Options
from segserve.pipeline.example import example_spec
from segserve.pipeline.task import Outcome, SegmentRequest, SegmentTask
from segserve.results.spec import Spec
from segserve.scheduling.scheduler import Scheduler
from segserve.settings import Settings
from segserve.system.on_disk import DiskSet
from segserve.video.run import VideoRequest, VideoRun

log = logging.getLogger(__name__)
T = TypeVar("T")
_TILED = (
    "tiled, since it does not fit one pass of the network, so the result may differ from its "
    "framework's; see --max-network-megapixels and --max-memory-mb, or choose a --tile"
)
# tqdm's monitor is a daemon thread that wakes just as Python shuts down, which can crash the process.
tqdm.monitor_interval = 0
tqdm.set_lock(threading.RLock())  # Its own lock is for several processes, and slow to make.


class InputChanged(SetupError):
    """A file was written while it was being segmented."""

    retries = 2


def photos_in(paths: Sequence[Path]) -> list[Path]:
    found = [image for path in paths for image in images_in(path)]
    if not found:
        raise SetupError("there are no images there")
    return found


class _Progress:
    """Shows a bar on a terminal. Elsewhere, as in a cluster's log, it logs a line for each tenth."""

    def __init__(self, path: Path, unit: str) -> None:
        self._path = path
        self._unit = unit
        self._tenths = 0
        self._bar: Any = None
        self._begun = False

    def __call__(self, done: int, total: int) -> None:
        if done == total and not self._begun:  # An image done in one pass needs no bar of its own.
            return
        self._begun = True
        if not sys.stderr.isatty():
            if 10 * done // total > self._tenths:
                self._tenths = 10 * done // total
                log.info("%s: %d%% done", self._path, 100 * done // total)
            return
        if self._bar is None:
            name = printable(self._path.name)
            self._bar = tqdm(
                desc=name,
                total=total,
                unit=self._unit,
                unit_scale=total > 9999,
                miniters=1,
                leave=False,
            )
        self._bar.update(done - self._bar.n)
        if done == total:
            self.close()

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()


class Batch:
    """Runs image files through one model, and counts those that fail."""

    def __init__(
        self, model: str | None, options: Options, settings: Settings, one_request: bool = False
    ) -> None:
        provider = provider_for(settings, model)
        self._scheduler = Scheduler.of_process(settings, provider.is_device)
        self.settings = settings
        self.model = open_model(model, settings, provider, self._scheduler, one_request=one_request)
        self.use(options)
        self.failed = DiskSet()

    def use(self, options: Options) -> None:
        """Take these options. A bad one is refused here, and not once for each file."""
        self.options = options
        self.spec = example_spec(self.model.predictor, options, self.settings)

    def each(
        self, paths: Sequence[Path], choose_writer: Callable[[Path, Spec], Writer[T]]
    ) -> Iterator[T]:
        """Yield each file's result as it is done. A file that fails is reported, and the rest go on."""
        if not paths:
            raise SetupError("there are no images there")

        def make_task(path: Path, context: RequestContext) -> SegmentTask[T]:
            request = self.request(path, partial(choose_writer, path))
            return SegmentTask(lambda: request, self.settings, context)

        return self.run(paths, len(paths), make_task)

    def request(
        self, path: Path, choose_writer: Callable[[Spec], Writer[T]], may_stream: bool = False
    ) -> SegmentRequest[T]:
        progress = _Progress(path, "px")
        return SegmentRequest(
            self.model.predictor, path, self.options, choose_writer, may_stream, progress
        )

    def run(
        self,
        paths: Iterable[Path],
        count: int,
        make_task: Callable[[Path, RequestContext], SegmentTask[T]],
    ) -> Iterator[T]:
        """Do as `each` does, for a caller that makes its own tasks."""

        def start(path: Path, context: RequestContext) -> Future[Outcome[T]]:
            return self._scheduler.submit(make_task(path, context))

        with (
            tqdm(total=count, unit="image", miniters=1, disable=None) as progress,
            closing(run_each(self._scheduler, paths, start)) as finished,
        ):
            for path, future in finished:
                try:
                    outcome = future.result()
                except (SegserveError, OSError) as error:
                    self.report(path, error)
                    # Its traceback holds the file's arrays, in a cycle with the future.
                    error.__traceback__ = error.__context__ = None
                else:
                    if self.tiled_unasked(outcome.headers):
                        _say(path, _TILED)
                    yield outcome.value
                progress.update()
        self._scheduler.workers.join()

    @contextmanager
    def open_video(self, path: Path) -> Iterator[VideoRun]:
        with (
            closing(_Progress(path, "frame")) as progress,
            RequestContext(self._scheduler) as context,
        ):
            request = VideoRequest(self.model.predictor, path, self.options, progress=progress)
            with closing(VideoRun(request, self.settings, context)) as video:
                video.open()
                if self.tiled_unasked(video.headers):
                    _say(path, _TILED)
                yield video
        self._scheduler.workers.join()

    def recipe_of(self, path: Path) -> dict[str, Any]:
        """What this image's result depends on, beside the files, the model and the options."""
        return {}

    def tiled_unasked(self, headers: dict[str, str]) -> bool:
        serve = self.model.manifest.serve
        return "X-Tiled" in headers and not (self.options.tile or serve.tile or serve.resolution)

    def report(self, path: Path, error: Exception) -> None:
        self.failed.add(path)
        _say(path, getattr(error, "strerror", None) or str(error))


def _say(path: Path, text: str) -> None:
    tqdm.write(printable(f"{path}: {text}"), sys.stderr)
