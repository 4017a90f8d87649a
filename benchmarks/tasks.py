"""Instances beside Ultralytics, SAM beside plain onnxruntime, clicks and defringe. Prints Markdown.

Name parts to run only those, as in `SAM_FOLDER=sam2-tiny python -m benchmarks.tasks sam`.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from statistics import median

from pycocotools import mask as coco_mask

from benchmarks.contenders import form
from benchmarks.driving import Call, Running, segserve, started
from benchmarks.workloads import PORTRAIT, resized

_PHOTO = (PORTRAIT / "astronaut.jpg").read_bytes()
_INSTANCES, _ROUNDS, _SECONDS = 24, 3, 4
_PARTS = ("instances", "sam", "clicks", "defringe")
# For each line that it reads, this runs the encoder and prints the seconds and its peak in MB.
_PLAIN_ENCODER = r"""
import re, sys, time
import numpy, onnxruntime
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = int(sys.argv[2])
options.add_session_config_entry("session.force_spinning_stop", "1")
session = onnxruntime.InferenceSession(sys.argv[1], options, ["CPUExecutionProvider"])
pixels = numpy.random.default_rng(0).standard_normal((1, 3, 1024, 1024), numpy.float32)
for _ in sys.stdin:
    start = time.perf_counter()
    session.run(None, {session.get_inputs()[0].name: pixels})
    seconds = time.perf_counter() - start
    peak = re.search(r"VmHWM:\s+(\d+)", open("/proc/self/status").read())[1]
    print(seconds, int(peak) / 1024, flush=True)
"""


def _with(photo: bytes, query: str) -> Call:
    return replace(form(photo), path=f"/segment?{query}")


def _seconds(server: Running, call: Call) -> float:
    start = time.perf_counter()
    server.ask(call)
    return time.perf_counter() - start


def instances(python: str, folder: Path) -> None:
    peer = [python, Path(__file__).with_name("ultralytics_server.py"), folder]
    (folder / "photo.jpg").write_bytes(photo := resized(_PHOTO, 1920, 1080))
    subprocess.run(peer, cwd=folder, check=True, capture_output=True)
    with segserve(folder) as ours:
        found = json.loads(ours.ask(_with(photo, "min_score=0.0001")))["instances"]
        score = (found[_INSTANCES - 1]["score"] + found[_INSTANCES]["score"]) / 2
        call = _with(photo, f"min_score={score}")
        with started([*peer, score], "/docs") as theirs:
            servers = {"segserve": ours, "Ultralytics": theirs}
            mine, wanted = (json.loads(s.ask(call))["instances"] for s in servers.values())
            rates = [
                [s.load(call, 4, _SECONDS)[0] for s in servers.values()] for _ in range(_ROUNDS)
            ]
            print(f"\n### YOLO11n-seg, {len(wanted)} instances on 1080p\n")
            for index, (name, server) in enumerate(servers.items()):
                rate = median(own[index] for own in rates)
                print(f"- {name}: {rate:.3g} images/s, peak {server.peak_mb:.0f} MB")
    pairs = zip(mine, wanted, strict=True)
    least = min(coco_mask.iou([a["rle"]], [b["rle"]], [0])[0, 0] for a, b in pairs if a["pixels"])
    print(f"- throughput / Ultralytics': {median(a / b for a, b in rates):.2f}")
    print(f"- least IoU with Ultralytics' masks: {least:.4f}")


def sam(folder: Path) -> None:
    """A whole server, from its start to a click on each of a few photos, beside the encoder alone."""
    threads = len(os.sched_getaffinity(0))
    command = [sys.executable, "-c", _PLAIN_ENCODER, folder / "encoder.onnx", str(threads)]
    with (
        segserve(folder, "--timeout", 300, "--threads", threads) as server,
        subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        ) as plain,
    ):

        def run_plain() -> list[float]:
            print(file=plain.stdin, flush=True)
            return [float(word) for word in plain.stdout.readline().split()]

        run_plain()  # The server has warmed up too.
        times = []
        for index in range(_ROUNDS):
            # Each photo is new, since the server keeps the embeddings of those that it has seen.
            photo = resized(_PHOTO, 1920, 1080 + index)
            first, further = (_seconds(server, _with(photo, f"points={x},540")) for x in (960, 970))
            theirs, plain_mb = run_plain()
            times.append((first, further, theirs))
        peak_mb = server.peak_mb
    first, further, theirs = (median(column) for column in zip(*times, strict=True))
    print("\n### SAM: a server's clicks on 1080p photos, beside the encoder in onnxruntime\n")
    print(f"- segserve: first click {first:.2f} s, further {further:.2f} s, peak {peak_mb:.0f} MB")
    print(f"- plain onnxruntime: {theirs:.2f} s, peak {plain_mb:.0f} MB")
    print(f"- peak memory / plain's (target 0.7): {peak_mb / plain_mb:.2f}")
    # A further click does all that the first does, but for reading the photo and encoding it.
    encoding = median((a - b) / c for a, b, c in times)
    print(f"- time to read and encode a photo / plain's to encode it (target 1): {encoding:.2f}")


def clicks(folder: str) -> None:
    photo = resized(_PHOTO, 4000, 3000)
    with segserve(Path(folder), "--timeout", 300) as server:
        first, *further = (
            _seconds(server, _with(photo, f"points={1500 + 9 * i},1500")) for i in range(6)
        )
    print(f"\n### Clicks on 12 megapixels\n\n- first: {first:.2f} s")
    print(f"- further / first: {median(further) / first:.3f}")


def defringe() -> None:
    print("\n### Cut-outs\n")
    with segserve(PORTRAIT) as server:
        for size in ((1920, 1080), (4000, 3000)):
            calls = [_with(resized(_PHOTO, *size), f"output=cutout&defringe={on}") for on in (1, 0)]
            ratio = median(
                _seconds(server, calls[0]) / _seconds(server, calls[1]) for _ in range(5)
            )
            print(f"- defringe / the rest of the request, {size[0]} x {size[1]}: {ratio - 1:.2f}")


def main() -> None:
    parts = sys.argv[1:] or _PARTS
    if not set(parts) <= set(_PARTS):
        raise SystemExit(f"the parts are {', '.join(_PARTS)}")
    python = os.environ.get("ULTRALYTICS_PYTHON")
    folder = os.environ.get("SAM_FOLDER")
    if python and "instances" in parts:
        with tempfile.TemporaryDirectory() as scratch:
            instances(python, Path(scratch))
    if folder and "sam" in parts:
        sam(Path(folder))
    if folder and "clicks" in parts:
        clicks(folder)
    if "defringe" in parts:
        defringe()


if __name__ == "__main__":
    main()
