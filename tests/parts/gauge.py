"""Work done in a process of its own, with what it reserved beside what it really took.

It reads a list of cases as JSON, and prints each one's result.
"""

import json
import re
import sys
from dataclasses import replace
from pathlib import Path

from segserve import library
from segserve.api.compat import huggingface, open_inference_tensors, paddlex
from segserve.context import RequestContext
from segserve.errors import SegserveError
from segserve.formats import outputs
from segserve.imaging.scores import PIECE_BYTES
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


def measuring(writer, scheduler, result):
    """A writer whose own memory becomes the result, so that no other step's estimate hides it."""

    def write(prediction, work):
        values, held = [], scheduler.memory.reserved
        own = measured(scheduler, lambda: values.append(writer.write(prediction, work)))
        # A writer may also use some of the room that each plan has for its pieces of scores.
        planned = writer.memory_bytes * prediction.spec.size.pixels + PIECE_BYTES / 3
        result.update(own, reserved=planned / MB + max(0, own["reserved"] - held / MB))
        return values[0]

    return replace(writer, write=write)


def run(case, scheduler, models):
    settings = Settings.read(threads=case.get("threads", 1), optimize=case.get("optimize"))
    folder = case["model"]

    def load():
        models[folder] = open_model(folder, settings, CPU, scheduler)

    def segment():
        options, choose = Options.read(case["options"].items()), WRITERS[case["via"]]

        def choose_writer(spec):
            writer = choose(spec, options)
            return measuring(writer, scheduler, alone) if case.get("writer_alone") else writer

        request = SegmentRequest(models[folder].predictor, image, options, choose_writer)
        with RequestContext(scheduler) as context:
            scheduler.run(SegmentTask(lambda: request, settings, context))

    if "image" not in case:
        capacity, result = scheduler.capacity, measured(scheduler, load)
        return result | {"resident": (capacity - scheduler.capacity) / MB}
    if folder not in models:
        load()
    image, alone = Path(case["image"]), {}
    return measured(scheduler, segment) | alone


if __name__ == "__main__":
    allocator.tune_process()
    scheduler, models = Scheduler(1, RecordingBudget(8000 * MB, 0)), {}
    print(json.dumps([run(case, scheduler, models) for case in json.load(sys.stdin)]))
