"""What only Windows does: its event loop, its keys that stop a program, its shells and its names."""

import socket
import struct
import subprocess
import sys
import threading
import time
import zipfile
from contextlib import ExitStack

import pytest

from parts import GOLDEN, commands, graphs
from parts.pictures import encode, flag, put
from parts.server import WINDOWS, ask_to_stop, start, wait_for
from segserve.api.server import listen
from segserve.cli import make_parser
from segserve.errors import SetupError
from segserve.settings import Settings
from segserve.system.files import whole_file
from segserve.tools.install import sources, staging

pytestmark = [pytest.mark.full, pytest.mark.skipif(not WINDOWS, reason="needs Windows")]
PIXELS, IDS = flag()
PHOTO = encode(PIXELS)
# Wine cannot send Ctrl+Break, so the program raises its signal itself, once a file appears.
BREAKS_ITSELF = """
import pathlib, signal, sys, threading, time
from segserve.cli import main

def press():
    while not pathlib.Path("press").exists():
        time.sleep(0.1)
    signal.raise_signal(signal.SIGBREAK)

threading.Thread(target=press, daemon=True).start()
sys.exit(main())
"""


@pytest.mark.parametrize("workers", [1, 2])
def test_server_outlives_a_crowd_and_clients_that_give_up(serve, work, workers):
    server = serve(work / "model_store", "--workers", workers, "--drain-seconds", 0)
    address = ("127.0.0.1", server.port)
    for _ in range(50):
        with socket.create_connection(address) as client:
            client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("HH", 1, 0))
    with ExitStack() as stack:
        # select() takes 512 sockets, in each worker.
        crowd = [
            stack.enter_context(socket.create_connection(address, 60)) for _ in range(520 * workers)
        ]
        for client in crowd:
            client.sendall(b"GET /healthz HTTP/1.1\r\nHost: x\r\n\r\n")
        assert all(client.recv(12) == b"HTTP/1.1 200" for client in crowd)
    assert (server.result(PHOTO) == IDS).all()
    assert server.metric("segserve_requests_total") > 0


@pytest.mark.parametrize("workers", [1, 2])
def test_ctrl_break_stops_the_server_in_good_order(work, workers):
    """The workers get no signal here, so their supervisor has to stop them."""
    command = [sys.executable, "-c", BREAKS_ITSELF, "serve", "--port=0", f"--workers={workers}"]
    log = work / "log"
    with log.open("wb") as file:
        process = subprocess.Popen([*command, "--drain-seconds=0"], cwd=work, stderr=file)
    try:
        wait_for(lambda: log.read_text().count("is ready") == workers, 240)
        (work / "press").touch()
        assert process.wait(60) == 0
    finally:
        process.kill()
    assert "stopped" in log.read_text() and "Traceback" not in log.read_text()


def test_ctrl_c_stops_a_graph_that_never_returns(tmp_path):
    model = graphs.endless().save(tmp_path / "m")
    process = start("add", model, "--timeout", 3600, cwd=tmp_path)
    try:
        wait_for(lambda: any(tmp_path.glob("model_store/.new-*/new/model.onnx")))
        time.sleep(3)  # It has then most likely reached the graph. Any earlier moment must do too.
        ask_to_stop(process)
        assert process.wait(30) == 130
    finally:
        process.kill()
    assert not (tmp_path / "model_store").exists()


def test_taken_port_is_refused_with_its_cause(work):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        settings = Settings.read(port=taken.getsockname()[1])
        with pytest.raises(SetupError, match=r"cannot listen .* \((?!Unknown error)"):
            listen(settings)


def test_wildcards_are_expanded(work, monkeypatch):
    monkeypatch.chdir(work)
    for name in ("a.png", "B.PNG", "c.bmp", ".hidden.png"):
        put(work / "day [1]" / name, PHOTO)
    commands.segment(r"day [1]\*.png", "-o", "out")
    assert {path.name for path in work.glob("out/*.png")} == {"a.png", "B.png"}
    assert "*.gif" in commands.segment("*.gif", "-o", "out", ok=False)


def test_photos_may_lie_on_two_drives(work):
    if work.drive == GOLDEN.drive:
        pytest.skip("needs the temporary folder on another drive than the tests")
    put(work / "flag.png", PHOTO)
    photos = work / "flag.png", GOLDEN / "images/wide.png"
    commands.segment(*photos, "-o", work / "out", "--model", work / "model_store/road")
    assert {path.name for path in work.glob("out/*.png")} == {"flag.png", "wide.png"}


@pytest.mark.parametrize("name", ["D:road", "road:2", "road.", "road ", "NUL", "com1.v2", "a?"])
def test_name_that_windows_would_misread_is_refused(work, name):
    arguments = make_parser().parse_args(["add", str(work / "model_store/road"), "--name", name])
    with pytest.raises(SetupError, match="Windows allows no folder"):
        arguments.run(arguments, Settings.read(store=work / "new"))


def test_members_of_an_archive_stay_plain_files_in_its_folder(tmp_path):
    names = {"m/Q:x": "Q_x", "m/a.onnx:b": "a.onnx_b", "m/aux.txt": "_aux.txt", "m/c.": "c_"}
    with zipfile.ZipFile(tmp_path / "m.zip", "w") as archive:
        for name in names:
            archive.writestr(name, name)
    sources.unpack(tmp_path / "m.zip", tmp_path / "out")
    assert {path.read_text(): path.name for path in (tmp_path / "out/m").iterdir()} == names


def test_rename_waits_for_a_reader(tmp_path):
    put(tmp_path / "old", b"weights")
    reader = (tmp_path / "old").open("rb")
    threading.Timer(1.5, reader.close).start()
    staging.rename_all([(tmp_path / "old", tmp_path / "new")])
    assert reader.closed and (tmp_path / "new").read_bytes() == b"weights"


def test_result_that_a_viewer_holds_open_is_kept_and_the_fix_is_named(tmp_path):
    put(tmp_path / "mask.png", b"old")
    with (
        (tmp_path / "mask.png").open("rb"),
        pytest.raises(OSError, match="close any program"),
        whole_file(tmp_path / "mask.png") as partial,
    ):
        partial.write_bytes(b"new")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]
