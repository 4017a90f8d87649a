"""Commands that are stopped, or run out of disk, leave whole results or none."""

import resource
import signal
import socket
import subprocess
import sys

import pytest

from parts import graphs
from parts.graphs import Net
from parts.pictures import RED, encode, flat, noise
from parts.server import cli, wait_for


def start(folder, *arguments, **options):
    command = [sys.executable, "-m", "segserve", *map(str, arguments)]
    return subprocess.Popen(command, cwd=folder, stderr=subprocess.PIPE, text=True, **options)


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize(
    "command",
    [
        "segment a.png -o out --model m --output cutout --overwrite",
        "segment a.png -o new/out --model m --output cutout",
        "add m --store store --force",
        "add m --store new/store",
        "export m -o empty",
    ],
)
def test_full_disk_leaves_everything_as_it_was(tmp_path, command):
    graphs.heavy(1).save(tmp_path / "m")
    Net().mix().save(tmp_path / "store/m")
    (tmp_path / "a.png").write_bytes(encode(noise(300, 300)))
    for name in ("out", "empty"):
        (tmp_path / name).mkdir()
    (tmp_path / "out/a.png").write_bytes(b"an earlier result")
    before = contents(tmp_path)
    process = start(
        tmp_path,
        *command.split(),
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000)),
    )
    assert "File too large" in process.communicate()[1] and process.returncode == 1
    assert contents(tmp_path) == before


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_add_that_is_stopped_in_a_download_leaves_nothing(tmp_path, number):
    with socket.create_server(("127.0.0.1", 0)) as web:
        url = f"http://127.0.0.1:{web.getsockname()[1]}/m.zip"
        # A shell's background job ignores SIGINT, and its children would too.
        process = start(
            tmp_path, "add", url, preexec_fn=lambda: signal.signal(number, signal.SIG_DFL)
        )
        with web.accept()[0]:
            process.send_signal(number)
            assert process.wait(30) == 128 + number
    assert contents(tmp_path) == {}


def test_add_of_a_graph_that_never_returns_can_be_stopped(tmp_path):
    process = start(tmp_path, "add", graphs.endless().save(tmp_path / "m"))
    wait_for(lambda: any(tmp_path.glob("model_store/.new-*/new/model.onnx")))
    process.terminate()
    assert process.wait(30) == 143 and not (tmp_path / "model_store").exists()


SWALLOWS_A_STOP = """
import contextlib, signal, time
from segserve.system.signals import exiting_on_signals

with exiting_on_signals():
    try:
        with contextlib.suppress(BaseException):
            signal.raise_signal(signal.SIGTERM)
        time.sleep(20)
    finally:
        time.sleep(1.2)
        print("cleaned up")
"""


def test_stop_that_a_library_swallows_comes_again_and_spares_the_clean_up():
    done = subprocess.run([sys.executable, "-c", SWALLOWS_A_STOP], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (143, "cleaned up\n")


@pytest.mark.slow
def test_segment_that_is_stopped_ends_its_work_and_keeps_what_was_done(tmp_path):
    graphs.slow().save(tmp_path / "m")
    (tmp_path / "a.png").write_bytes(encode(flat(RED)))
    (tmp_path / "b.png").write_bytes(encode(flat(RED, 6000, 6000)))
    process = start(
        tmp_path, "segment", "a.png", "b.png", "-o", "out", "--model", "m", "--tile", 512
    )
    wait_for((tmp_path / "out/a.png").exists)
    process.terminate()
    assert process.wait(30) == 143
    assert sorted(p.name for p in (tmp_path / "out").iterdir()) == [".segserve", "a.png"]


def test_export_fills_an_empty_working_directory(tmp_path):
    (here := tmp_path / "here").mkdir()
    identity = here.stat().st_ino
    cli("export", Net().mix().save(tmp_path / "m"), "-o", ".", cwd=here)
    assert sorted(p.name for p in here.iterdir()) == ["deploy.yaml", "model.onnx"]
    assert here.stat().st_ino == identity
