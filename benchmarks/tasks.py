"""Instances beside Ultralytics, a second click beside the first, and defringe. Prints Markdown."""

import json
import os
import subprocess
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
    if python := os.environ.get("ULTRALYTICS_PYTHON"):
        with tempfile.TemporaryDirectory() as scratch:
            instances(python, Path(scratch))
    if folder := os.environ.get("SAM_FOLDER"):
        clicks(folder)
    defringe()


if __name__ == "__main__":
    main()
