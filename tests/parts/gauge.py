"""Work done in a process of its own, with what it reserved beside what it really took.

It reads a list of cases as JSON, and prints each one's result.
"""

import json
import re
import sys
from pathlib import Path

from segserve import library
from segserve.api.compat import huggingface, open_inference_tensors, paddlex
from segserve.context import RequestContext
from segserve.errors import SegserveError
from segserve.formats import outputs
from segserve.models.store import open_model
from segserve.options import Options
from segserve.pipeline.task import SegmentRequest, SegmentTask
from segserve.runtime.providers import CPU
from segserve.scheduling.memory import MemoryBudget
from segserve.scheduling.scheduler import Scheduler
from segserve.settings import Settings
from segserve.system import allocator
from segserve.system.limits import MB

WRITERS = {
    "http": lambda spec, _: outputs.choose(spec),
    "python": lambda spec, _: library._writer(spec),
    "hf": lambda spec, _: huggingface._writer(spec),
    "paddlex": lambda spec, _: paddlex._writer(spec, True, {}),
    "v2": lambda spec, options: open_inference_tensors._writer(spec, {options.output: False}, 1),
}


class RecordingBudget(MemoryBudget):
    """A budget that remembers the most that was reserved."""

    most = 0

    def __setattr__(self, name, value):
        if name == "reserved":
            self.most = max(self.most, value)
        super().__setattr__(name, value)


def status_mb(key):
    return int(re.search(rf"{key}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def measured(scheduler, work):
    allocator.release_idle_memory()
    Path("/proc/self/clear_refs").write_text("5")
    before, scheduler.memory.most, error = status_mb("VmRSS"), 0, None
    try:
        work()
    except SegserveError as refusal:
        error = refusal.code
    used = status_mb("VmHWM") - before
    allocator.release_idle_memory()
    kept = status_mb("VmRSS") - before
    return {"used": used, "kept": kept, "reserved": scheduler.memory.most / MB, "error": error}


def run(case, scheduler, models):
    settings = Settings.read(threads=case.get("threads", 1), optimize=case.get("optimize"))
    folder = case["model"]

    def load():
        models[folder] = open_model(folder, settings, CPU, scheduler)

    def segment():
        options, choose = Options.read(case["options"].items()), WRITERS[case["via"]]
        request = SegmentRequest(
            models[folder].predictor, image, options, lambda s: choose(s, options)
        )
        with RequestContext(scheduler) as context:
            scheduler.run(SegmentTask(lambda: request, settings, context))

    if "image" not in case:
        capacity, result = scheduler.capacity, measured(scheduler, load)
        return result | {"resident": (capacity - scheduler.capacity) / MB}
    if folder not in models:
        load()
    image = Path(case["image"])
    return measured(scheduler, segment)


if __name__ == "__main__":
    allocator.tune_process()
    scheduler, models = Scheduler(1, RecordingBudget(8000 * MB, 0)), {}
    print(json.dumps([run(case, scheduler, models) for case in json.load(sys.stdin)]))
