"""From a new process to one mask, beside a script that only runs the graph. Prints Markdown."""

import argparse
import compileall
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import yaml

import segserve
from benchmarks import workloads
from benchmarks.driving import SEGSERVE

_COLD_TARGET, _WARM_TARGET = 6, 2.5
_PLAIN = """
import sys
import cv2, onnxruntime
graph, photo, width, height = sys.argv[1:]
session = onnxruntime.InferenceSession(graph, providers=["CPUExecutionProvider"])
pixels = cv2.imread(photo)
tensor = cv2.dnn.blobFromImage(pixels, 1 / 255, (int(width), int(height)), swapRB=True)
session.run(None, {session.get_inputs()[0].name: tensor})
"""


@dataclass(frozen=True)
class Case:
    """A model's folder and a photo, with the graph that the plain script runs, and at what size."""

    folder: Path
    photo: bytes
    graph: str
    size: tuple[int, int]
    flags: tuple[str, ...] = ()


def _semantic(workload: workloads.Workload) -> Case:
    deploy = yaml.safe_load((workload.folder / "deploy.yaml").read_text())["Deploy"]
    width, height = deploy["transforms"][0]["target_size"]
    return Case(workload.folder, workload.photo, "model.onnx", (width, height))


def _sam(folder: Path) -> Case:
    """The plain script runs the encoder alone, and segserve also decodes one click."""
    photo = workloads.resized((workloads.PORTRAIT / "astronaut.jpg").read_bytes(), 1920, 1080)
    return Case(folder, photo, "encoder.onnx", (1024, 1024), ("--points", "960,540"))


def _seconds(command: list[object], cache: Path) -> float:
    environment = os.environ | {"XDG_CACHE_HOME": str(cache), "ORT_DISABLE_TELEMETRY": "1"}
    start = time.perf_counter()
    done = subprocess.run(list(map(str, command)), env=environment, capture_output=True, text=True)
    seconds = time.perf_counter() - start
    if done.returncode:
        raise SystemExit(done.stderr)
    return seconds


def _round(case: Case) -> tuple[float, float, float]:
    """The seconds with an empty cache, of the plain script, and with the cache that the first left."""
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        photo = scratch / "photo.jpg"
        photo.write_bytes(case.photo)
        cache = scratch / "cache"
        ours = [
            *SEGSERVE,
            "segment",
            photo,
            "--model",
            case.folder,
            "--provider",
            "cpu",
            *case.flags,
        ]
        plain = [sys.executable, "-c", _PLAIN, case.folder / case.graph, photo, *case.size]
        return (
            _seconds([*ours, "-o", scratch / "cold"], cache),
            _seconds(plain, cache),
            _seconds([*ours, "-o", scratch / "warm"], cache),
        )


def report(case: Case, rounds: int) -> None:
    """Each ratio is the median of the rounds' own ratios."""
    times = [_round(case) for _ in range(rounds)]
    cold, plain, warm = (median(column) for column in zip(*times, strict=True))
    cold_ratio = median(first / script for first, script, _ in times)
    warm_ratio = median(again / script for _, script, again in times)
    print(
        f"| {case.folder.name} | {plain:.2f} | {cold:.2f} | {warm:.2f} "
        f"| {cold_ratio:.1f} | {warm_ratio:.1f} |",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "folder", nargs="?", type=Path, help="the workloads; else the built-in model"
    )
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    # An install compiles the package, as it has the plain script's libraries. A checkout may not.
    compileall.compile_dir(Path(segserve.__file__).parent, quiet=1)
    with tempfile.TemporaryDirectory() as scratch:
        cases = [_semantic(each) for each in workloads.prepare(arguments.folder, Path(scratch))]
        sam_folder = os.environ.get("SAM_FOLDER")
        if sam_folder:
            cases.append(_sam(Path(sam_folder)))
        print("\n### From a new process to one mask\n")
        print(
            "| Model | Plain script, s | Empty cache, s | Warm cache, s "
            f"| Empty / plain (target {_COLD_TARGET}) | Warm / plain (target {_WARM_TARGET}) |"
        )
        print("|---|--:|--:|--:|--:|--:|")
        for case in cases:
            report(case, arguments.rounds)


if __name__ == "__main__":
    main()
