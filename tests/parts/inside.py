"""segserve's own steps, for the tests that compare one of them with an oracle."""

from segserve.context import RequestContext
from segserve.geometry import Window
from segserve.imaging.io.bands import select_bands
from segserve.imaging.io.opening import open_source
from segserve.imaging.io.reader import ImageReader
from segserve.models.store import open_model
from segserve.runtime.providers import CPU
from segserve.scheduling.memory import MemoryBudget
from segserve.scheduling.scheduler import Scheduler
from segserve.settings import Settings


def _unlimited():
    return Scheduler(1, MemoryBudget(2**40, 0))


def loaded(folder, **settings):
    return open_model(str(folder), Settings.read(**settings), CPU, _unlimited())


def source_of(data, by_window=False):
    return open_source(data, RequestContext(_unlimited()), None, lambda size: by_window)


def pixels_of(data, grey=False, by_window=False):
    source = source_of(data, by_window)
    selection = select_bands(source.bands, 1 if grey else 3, False, None, None)
    return ImageReader(source, selection).read(Window.whole(source.size))
