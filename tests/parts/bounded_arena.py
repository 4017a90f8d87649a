"""CUDA's rules on a CPU arena with CUDA's settings: FOLDER MEGABYTES SIDE..., one run for each side.

It is a process of its own, since onnxruntime takes only one shared arena.
"""

import json
import sys
from dataclasses import replace

import onnxruntime

from parts.pictures import flag
from segserve.errors import SegserveError
from segserve.library import Segmenter
from segserve.models.store import open_model
from segserve.runtime.providers import CPU, PROVIDERS
from segserve.scheduling.scheduler import Scheduler
from segserve.settings import Settings


def outcome(segmenter, side):
    image, ids = flag(side, side)
    try:
        return "right" if (segmenter.segment(image).mask == ids).all() else "wrong"
    except SegserveError as error:
        return error.code


def main(folder, megabytes, *sides):
    unbounded = onnxruntime.OrtArenaCfg
    onnxruntime.OrtArenaCfg = lambda ours: unbounded(ours | {"max_mem": int(megabytes) << 20})
    provider = replace(PROVIDERS["cuda"], ort_name=CPU.ort_name, arena_name="cpu")
    settings = Settings.read(optimize=False)
    scheduler = Scheduler.of_process(settings)
    segmenter = Segmenter(open_model(folder, settings, provider, scheduler), settings, scheduler)
    print(json.dumps([outcome(segmenter, int(side)) for side in sides]))


if __name__ == "__main__":
    main(*sys.argv[1:])
