"""Instances in tiles, with the YOLO fixture. Prints Markdown.

python -m benchmarks.tiled_instances large     # memory and time, up to 20,000 x 20,000 pixels
python -m benchmarks.tiled_instances slicer    # beside supervision, which must be installed
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from itertools import product
from pathlib import Path

import numpy as np
import rasterio
from tests.parts.scenes import NAMES, f1, scene, tally

import segserve

_MODEL = Path(__file__).parents[1] / "tests/fixtures/yolo-seg"
_TILE, _SIDE = 256, 2000
_GRID = {"crs": "EPSG:32633", "transform": rasterio.Affine(0.1, 0, 500_000, 0, -0.1, 5_200_000)}


def _write_mosaic(path: Path, across: int, down: int, objects: int) -> None:
    """A raster of one scene, repeated."""
    planes = scene(_SIDE, _SIDE, objects)[0].transpose(2, 0, 1)
    size = across * _SIDE, down * _SIDE
    layout = {"tiled": True, "blockxsize": 400, "blockysize": 400, "compress": "zstd"}
    with rasterio.open(
        path, "w", "GTiff", *size, 3, dtype="uint8", zstd_level=1, **layout, **_GRID
    ) as file:
        for row, column in product(range(down), range(across)):
            window = rasterio.windows.Window(column * _SIDE, row * _SIDE, _SIDE, _SIDE)
            file.write(planes, window=window)


def _to_layer(raster: Path, out: Path) -> tuple[float, float]:
    """The command's CPU seconds, and its peak in MB."""
    flags = ["--model", _MODEL, "--tile", _TILE, "--output", "polygons", "--threads", 1]
    command = [sys.executable, "-m", "segserve", "segment", raster, "-o", out, *flags]
    process = subprocess.Popen(list(map(str, command)))
    peak = 0
    # The peak that wait4 reports would start from this process's own.
    while True:
        status = Path(f"/proc/{process.pid}/status").read_text()
        if "VmHWM" not in status:
            break
        peak = int(status.partition("VmHWM:")[2].split()[0])
        time.sleep(0.2)
    _, code, usage = os.wait4(process.pid, 0)
    assert code == 0
    return usage.ru_utime + usage.ru_stime, peak / 1024


def large() -> None:
    print("| Raster | Drawn | Found | CPU s | Peak MB |\n|---|--:|--:|--:|--:|")
    for across, down, objects in ((5, 2, 150), (10, 10, 150)):
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            _write_mosaic(folder / "ortho.tif", across, down, objects)
            seconds, peak = _to_layer(folder / "ortho.tif", folder / "out")
            found = len(json.loads((folder / "out/ortho.geojson").read_text())["features"])
        size, drawn = f"{across * _SIDE}x{down * _SIDE}", across * down * objects
        print(f"| {size} | {drawn} | {found} | {seconds:.1f} | {peak:.0f} |", flush=True)


def slicer() -> None:
    import supervision as sv

    model = segserve.load(_MODEL, threads=1)
    pixels, numbers, names = scene(3072, 3072, 700)

    def in_one_tile(tile: np.ndarray) -> "sv.Detections":
        found = model.segment(np.ascontiguousarray(tile)).instances
        if not found:
            return sv.Detections.empty()
        return sv.Detections(
            sv.xywh_to_xyxy(np.array([item["bbox"] for item in found])),
            np.array([item["mask"] for item in found]),
            np.array([item["score"] for item in found]),
            np.array([item["class_id"] for item in found]),
        )

    def report(title: str, seconds: float, found: list[dict]) -> None:
        right, count, drawn = counts = tally(found, numbers, names)
        print(f"| {title} | {drawn} | {count} | {right} | {f1(counts):.3f} | {seconds:.1f} |")

    print("| Merge | Drawn | Found | Right | F1 | CPU s |\n|---|--:|--:|--:|--:|--:|")
    start = time.process_time()
    found = model.segment(pixels, tile=_TILE).instances
    report("segserve", time.process_time() - start, found)
    for rule, metric in (("non_max_suppression", "IOU"), ("non_max_merge", "IOS")):
        start = time.process_time()
        theirs = sv.InferenceSlicer(
            in_one_tile, _TILE, _TILE // 4, rule, overlap_metric=metric, compact_masks=True
        )(pixels)
        seconds = time.process_time() - start
        found = [
            {"name": NAMES[class_id], "mask": np.divmod(np.flatnonzero(theirs.mask[index]), 3072)}
            for index, class_id in enumerate(theirs.class_id)
        ]
        report(f"supervision {sv.__version__}, {rule} by {metric}", seconds, found)


if __name__ == "__main__":
    {"large": large, "slicer": slicer}[sys.argv[1]]()
