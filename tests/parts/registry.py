"""A registry in the test's own process, which polls when the test says so."""

import gc
from contextlib import contextmanager

import numpy as np
import yaml

from parts.graphs import NORMALIZE, Net
from parts.pictures import RED, flat
from parts.server import wait_for
from segserve.library import Segmenter
from segserve.models.registry import Registry
from segserve.models.store import Store
from segserve.runtime.providers import CPU
from segserve.scheduling.memory import MemoryBudget
from segserve.scheduling.scheduler import Scheduler
from segserve.settings import Settings
from segserve.system.limits import MB


def saying(answer):
    """A model that gives this class for red."""
    return Net().mix(np.roll(np.eye(3), answer, axis=0))


def add_version(model, number, answer):
    """A version with no configs of its own."""
    (model / str(number)).mkdir(parents=True, exist_ok=True)
    (model / f"{number}/model.onnx").write_bytes(saying(answer).model().SerializeToString())
    if not (model / "deploy.yaml").exists():
        (model / "deploy.yaml").write_text(yaml.safe_dump({"Deploy": {"transforms": [NORMALIZE]}}))


def write_serve(model, **keys):
    (model / ".next").write_text(yaml.safe_dump(keys))
    (model / ".next").replace(model / "serve.yaml")


class Polled:
    """A store's registry, and requests to it."""

    def __init__(self, store, memory_mb=4096, **settings):
        self.settings = Settings.read(store=store, threads=1, optimize=False, **settings)
        self.scheduler = Scheduler(1, MemoryBudget(memory_mb * MB, 0))
        self.registry = Registry(Store.of(self.settings), self.settings, CPU, self.scheduler)

    def __enter__(self):
        gc.freeze()  # Each reload collects garbage, which is slow among all that pytest holds.
        return self

    def __exit__(self, *_):
        self.registry.stop()
        self.finish_loads()
        gc.unfreeze()

    def finish_loads(self):
        entries = self.registry.entries.values()
        wait_for(lambda: not any(v.load for entry in entries for v in entry.every_version))

    def settle(self):
        """Poll until all that has changed is taken up."""
        for _ in range(3):
            self.registry.refresh()
            self.finish_loads()

    @contextmanager
    def asking(self, name):
        """Gives a function that waits for the model, as a request does."""
        entry, number = self.registry.named(name)
        with self.registry.using(entry, number) as lease:

            def model():
                wait_for(lambda: lease.settled.done() or self.registry.refresh())
                return self.registry.get(entry, lease)

            yield model

    def answer_of(self, model):
        """The version, and the id and name of the class that it gives for red."""
        found = Segmenter(model, self.settings, self.scheduler).segment(flat(RED)).mask[0, 0]
        return model.version, found, model.classes[found].name

    def ask(self, name):
        with self.asking(name) as model:
            return self.answer_of(model())

    def error(self, name):
        return self.registry.entries[name].error

    def states(self):
        return {name: entry.state for name, entry in self.registry.entries.items()}

    def evict_all(self):
        while self.registry.evict_one():
            pass
