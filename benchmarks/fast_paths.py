"""What OpenVINO, int8, reduced decoding and more workers gain over the default server. Prints Markdown.

OPENVINO_PYTHON names the interpreter of an environment that has segserve and OpenVINO's wheel.
"""

import argparse
import os
import shutil
import subprocess
import tempfile
from contextlib import ExitStack
from pathlib import Path
from statistics import median

import cv2
import numpy as np

from benchmarks import workloads
from benchmarks.contenders import form, png_labels
from benchmarks.driving import SEGSERVE, segserve
from segserve.system.limits import has_bfloat16


def compare(name: str, photo: bytes, usual: list, other: list, rounds: int, seconds: float) -> None:
    """`usual` and `other` are each a model folder, followed by the server's flags."""
    with ExitStack() as stack:
        servers = [stack.enter_context(segserve(*arguments)) for arguments in (usual, other)]
        masks = [png_labels(server.ask(form(photo))) for server in servers]
        rates = [[s.load(form(photo), 4, seconds)[0] for s in servers] for _ in range(rounds)]
    gain, agreement = median(new / old for old, new in rates), (masks[0] == masks[1]).mean()
    print(f"| {name} | {gain:.2f} | {agreement:.2%} |", flush=True)


def openvino(workload: workloads.Workload, rounds: int, seconds: float) -> None:
    for precision in ("float32", "bfloat16"):
        name = f"OpenVINO in {precision}: {workload.folder.name}"
        if "OPENVINO_PYTHON" not in os.environ:
            print(f"| {name} | not measured: set OPENVINO_PYTHON | |")
        elif precision == "bfloat16" and not has_bfloat16():
            print(f"| {name} | not measured: this processor lacks it | |")
        else:
            other = [workload.folder, "--provider", "openvino", "--precision", precision]
            compare(name, workload.photo, [workload.folder], other, rounds, seconds)


def quantized(workload: workloads.Workload, scratch: Path) -> Path:
    """The networks are fitted to one photo, so crops of it stand in for a user's photos."""
    pixels = cv2.imdecode(np.frombuffer(workload.photo, np.uint8), cv2.IMREAD_COLOR)
    (crops := scratch / "crops").mkdir()
    for index in range(1, 7):
        (crops / f"{index}.jpg").write_bytes(workloads.jpeg(pixels[4 * index :, 8 * index :]))
    command = [*SEGSERVE, "quantize", workload.folder, crops, "-o", scratch / "int8"]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return scratch / "int8"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, help="the workloads, for the int8 row")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=6, help="of each measurement")
    arguments, _ = parser.parse_known_args()
    timing, portrait = (arguments.rounds, arguments.seconds), workloads.PORTRAIT
    print("\n| | Throughput / the default's | Agreement |\n|---|--:|--:|")
    with tempfile.TemporaryDirectory() as name:
        scratch, sample = Path(name), (portrait / "astronaut.jpg").read_bytes()
        reduced = shutil.copytree(portrait, scratch / "reduced")
        with (reduced / "serve.yaml").open("a") as file:
            file.write("jpeg_decode: reduced\n")
        large, small = workloads.resized(sample, 4000, 3000), workloads.resized(sample, 640, 480)
        compare("Reduced decoding: portrait, 12 megapixels", large, [portrait], [reduced], *timing)
        compare(
            "Two workers: portrait, 640x480", small, [portrait], [portrait, "--workers", 2], *timing
        )
        for workload in workloads.prepare(arguments.folder, scratch) if arguments.folder else ():
            openvino(workload, *timing)
            if workload.folder.name == "liteseg-19":
                copy = quantized(workload, scratch)
                compare("int8: liteseg-19", workload.photo, [workload.folder], [copy], *timing)


if __name__ == "__main__":
    main()
