"""A slow load says what it is doing on a terminal, and nowhere else."""

import os
import pty
import re
import subprocess
import sys
from contextlib import contextmanager, suppress

import pytest

from parts import graphs
from parts.graphs import Net
from segserve.system import progress
from segserve.system.built_in import SAMPLE_PHOTO

# To this program every load is a slow one.
IMPATIENT = """
from segserve.system import progress
progress._QUIET_SECONDS = 0
import segserve.__main__
"""


@contextmanager
def on_terminal(*arguments):
    """Yields the lines that a Python process writes to a terminal, as they come."""
    ours, theirs = pty.openpty()
    process = subprocess.Popen([sys.executable, *arguments], stderr=theirs)
    os.close(theirs)

    def lines(screen):
        with suppress(OSError):  # Linux raises at the end of a terminal's output.
            yield from screen

    try:
        with open(ours) as screen:
            yield lines(screen)
    finally:
        process.kill()
        process.wait()


@pytest.mark.slow
@pytest.mark.parametrize("command", ["segment", "serve"])
def test_load_that_is_stuck_says_where(command, tmp_path):
    model = tmp_path / "stuck"
    graphs.endless().save(model)
    arguments = {
        "segment": [SAMPLE_PHOTO, "--model", model, "-o", tmp_path / "out"],
        "serve": [model, "--port", "0"],
    }
    with on_terminal("-m", "segserve", command, *arguments[command]) as lines:
        found = (re.search(r"stuck: loading for (\d+) s: (.+)", line) for line in lines)
        seconds, _ = next(m.groups() for m in found if m and m[2] != "reading its files")
    assert int(seconds) >= 2


def test_only_text_on_a_terminal_shows_progress(tmp_path):
    Net().mix().save(tmp_path / "tiny")
    command = ["-c", IMPATIENT, "segment", SAMPLE_PHOTO, "--model", tmp_path / "tiny"]
    command += ["-o", tmp_path / "out"]
    with on_terminal(*command) as lines:
        assert "tiny: loading for" in "".join(lines)
    with on_terminal(*command, "--log-format", "json") as lines:
        as_json = "".join(lines)
    piped = subprocess.run([sys.executable, *command], capture_output=True, text=True).stderr
    for said in (as_json, piped):
        assert "1 written" in said and "loading for" not in said


def test_parts_of_a_load_share_one_clock(monkeypatch, caplog):
    class Owner:
        pass

    monkeypatch.setattr(progress, "_is_shown", True)
    monkeypatch.setattr(progress, "monotonic", lambda: now)
    caplog.set_level("INFO")
    slow, quick = Owner(), Owner()
    now = 100
    with progress.loading("slow", slow):
        progress.step("warming up")
    now = 103
    with progress.loading("quick", quick):
        pass
    for _ in range(2):
        with progress.loading("slow", slow):
            pass
    assert caplog.messages == ["slow: loading for 3 s: warming up"]
