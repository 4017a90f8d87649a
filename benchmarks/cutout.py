"""A 720p cut-out on a blurred background over HTTP, beside an earlier release. Prints Markdown."""

import argparse
import io
import subprocess
import sys
import tarfile
import tempfile
import venv
from contextlib import ExitStack
from pathlib import Path
from statistics import median

import numpy as np
from PIL import Image

from benchmarks.driving import Call, Running, started
from benchmarks.workloads import PORTRAIT, resized

_RELEASE = "235af8e"
_ROOT = Path(__file__).parents[1]
_PHOTO = resized((PORTRAIT / "astronaut.jpg").read_bytes(), 1280, 720)


def _cutout(form: str) -> Call:
    path = f"/segment?output=cutout&background=blur&format={form}"
    return Call(path, _PHOTO, {"Content-Type": "image/jpeg"})


def _installed(folder: Path) -> Path:
    """The Python of an environment that has the release, with the libraries that it pinned."""
    archive = subprocess.check_output(["git", "archive", _RELEASE], cwd=_ROOT)
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(folder, filter="data")
    venv.create(folder / "venv", symlinks=True)
    python = folder / "venv/bin/python"
    pip = [sys.executable, "-m", "pip", "--python", python]
    install = ["install", "-q", "--no-compile", "-c", "requirements/cpu.txt", "."]
    subprocess.run([*pip, *install], cwd=folder, check=True)
    return python


def _serving(python: Path | str):
    # With -I, PYTHONPATH cannot put this checkout in the release's place.
    return started([python, "-I", "-m", "segserve", "serve", PORTRAIT, "--port"], "/readyz")


def _picture(server: Running) -> np.ndarray:
    """As a PNG, since a JPEG's noise would hide a small difference."""
    return np.asarray(Image.open(io.BytesIO(server.ask(_cutout("png")))), int)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=3, help="of each measurement")
    arguments = parser.parse_args()
    with ExitStack() as stack:
        released = _installed(Path(stack.enter_context(tempfile.TemporaryDirectory())))
        servers = [stack.enter_context(_serving(python)) for python in (sys.executable, released)]
        difference = np.abs(np.subtract(*map(_picture, servers)))
        rounds = [
            [server.load(_cutout("jpeg"), 4, arguments.seconds)[0] for server in servers]
            for _ in range(arguments.rounds)
        ]
    ours, theirs = np.median(rounds, axis=0)
    print("\n### A 720p cut-out on a blurred background, as JPEG\n")
    print(f"- segserve: {ours:.1f} images/s; {_RELEASE}: {theirs:.1f}")
    print(f"- throughput / {_RELEASE}'s: {median(a / b for a, b in rounds):.2f}")
    print(f"- difference in levels: {difference.mean():.2f} on average, {difference.max()} at most")


if __name__ == "__main__":
    main()
