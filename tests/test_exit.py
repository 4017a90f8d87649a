"""No thread of segserve's is left running when a command or a program ends."""

import subprocess
import sys

from parts import PORTRAIT
from segserve.system.built_in import SAMPLE_PHOTO


def run(program, *arguments):
    command = [sys.executable, "-c", program, *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


def test_command_leaves_no_thread_behind(tmp_path):
    program = """
import sys, threading
from segserve.cli import make_parser, segment
from segserve.cli.arguments import settings_from
model, photo, out = sys.argv[1:]
arguments = make_parser().parse_args(["segment", "--model", model, photo, "-o", out])
assert segment.run(arguments, settings_from(arguments)) == 0
print([thread.name for thread in threading.enumerate()])
"""
    ended = run(program, PORTRAIT, SAMPLE_PHOTO, tmp_path)
    assert ended.returncode == 0, ended.stderr
    assert ended.stdout.splitlines()[-1] == "['MainThread']"


def test_program_exits_cleanly_while_its_daemon_threads_segment():
    program = """
import atexit, sys, threading
# This is registered first, so it runs after segserve's own handler.
atexit.register(lambda: print(model.segment(sys.argv[2]).mask.shape))
import segserve
model = segserve.load(sys.argv[1], optimize=False)

def segment_for_ever():
    while True:
        model.segment(sys.argv[2])
        working.set()

working = threading.Event()
for _ in range(3):
    threading.Thread(target=segment_for_ever, daemon=True).start()
working.wait()
"""
    ended = run(program, PORTRAIT, SAMPLE_PHOTO)
    assert (ended.returncode, ended.stderr, ended.stdout) == (0, "", "(512, 512)\n")


def test_command_that_has_no_stdout_succeeds(tmp_path):
    program = "import sys; sys.stdout = None; from segserve import __main__"
    ended = run(program, "segment", "--model", PORTRAIT, SAMPLE_PHOTO, "-o", tmp_path)
    assert ended.returncode == 0, ended.stderr
    assert len(list(tmp_path.glob("*.png"))) == 1
