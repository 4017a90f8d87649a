"""Running paddle2onnx and Paddle as child processes, which end with us and leave no files."""

import ctypes
import os
import re
import shutil
import signal
import subprocess
import sys
from dataclasses import dataclass
from functools import partial
from pathlib import Path

_SET_PARENT_DEATH_SIGNAL = 1
_HAS_PADDLE = "import importlib.util as u, sys; sys.exit(not u.find_spec('paddle'))"
_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
_LOG_TAG = re.compile(r"^[\d-]+ [\d:]+ |\[(ERROR|Paddle2ONNX)\]|\(at \S+\)")
_COMPLAINT = re.compile(r"\[ERROR\]|(?<!Fatal)Error: |Exception: |not supported yet")


@dataclass(frozen=True)
class Outcome:
    """A child's exit code, and all that it printed."""

    code: int
    printed: str

    @property
    def cause(self) -> str:
        """Its first complaints, on one plain line."""
        complaints = filter(_COMPLAINT.search, self.printed.splitlines())
        plain = (" ".join(_LOG_TAG.sub("", line).split()) for line in complaints)
        text = " ".join(list(dict.fromkeys(plain))[:2])[:400].rstrip(". ,")
        if self.code < 0 and not text:
            return f"it was ended by the signal {signal.strsignal(-self.code)}"
        return text or f"it gave no reason, and exited with {self.code}"


def run(scratch: Path, *command: str | Path) -> Outcome:
    """Temporary files and core dumps land in `scratch`, which the caller removes."""
    die_with_us = None
    if sys.platform == "linux":  # Even a SIGKILL of this process then takes the child along.
        die_with_us = partial(ctypes.CDLL(None).prctl, _SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
    done = subprocess.run(
        command,
        cwd=scratch,
        env=os.environ | {"TMPDIR": str(scratch)},
        preexec_fn=die_with_us,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    )
    return Outcome(done.returncode, _COLOUR.sub("", done.stdout))


def python_with_paddle(converter: Path, scratch: Path) -> Path | None:
    """The converter's Python if it has Paddle, else our own if that has."""
    with converter.open("rb") as file:
        first_line = os.fsdecode(file.readline(4096)).strip()
    pythons = [Path(first_line[2:])] if re.fullmatch(r"#!/\S*/python[\d.]*", first_line) else []
    pythons += [converter.resolve().with_name("python"), Path(sys.executable)]
    for python in dict.fromkeys(pythons):
        if shutil.which(python) and run(scratch, python, "-c", _HAS_PADDLE).code == 0:
            return python
    return None


def run_in_paddle(python: Path, scratch: Path, *arguments: str | Path) -> Outcome:
    """Run a command of paddle_child.py."""
    # It runs from a copy, since the paddle.py beside the original would hide Paddle's own module.
    script = shutil.copy(Path(__file__).with_name("paddle_child.py"), scratch)
    return run(scratch, python, script, *arguments)
