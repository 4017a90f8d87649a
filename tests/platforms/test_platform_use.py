"""A user's day with the server and the commands. Emulation is slow, so few processes start."""

import os
import shutil
import socket
from http.client import HTTPResponse
from urllib.parse import quote

import numpy as np
import pytest

from parts import GOLDEN, commands
from parts.graphs import Net
from parts.pictures import agreement, decode, encode, flag, put
from parts.server import Server, ask_to_stop, cli, start, wait_for

pytestmark = pytest.mark.full
PIXELS, IDS = flag()
PHOTO = encode(PIXELS)
NAME = "道路 é"  # No code page of Windows holds all of this.


def shifted_by(count):
    """A model whose mask of the flag is `(IDS + count) % 3`."""
    return Net().mix(np.roll(np.eye(3), count, axis=0))


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    root = tmp_path_factory.mktemp("platform") / "模型 [1]"
    shutil.copytree(GOLDEN / "models/fixed_resize", root / "golden")
    for name in (NAME, "reloaded", "replaced"):
        shifted_by(0).save(root / name, labels=["红", "é", "blue"])
    return root


@pytest.fixture(scope="module")
def server(store):
    running = Server(store, "--threads", 1, "--timeout", 120, "--drain-seconds", 0)
    try:
        names = [folder.name for folder in store.iterdir()]
        wait_for(lambda: all(running.model(name)["state"] == "ready" for name in names), 400)
        yield running
    finally:
        running.stop()


def finish(connection, rest):
    """The mask that a request from `Server.begin` gets, once the rest of it is sent."""
    with connection, HTTPResponse(connection) as reply:
        connection.sendall(rest)
        reply.begin()
        assert reply.status == 200
        return decode(reply.read())


def test_server_gives_paddlesegs_mask(server):
    mask = server.result((GOLDEN / "images/chelsea.png").read_bytes(), "golden")
    expected = decode((GOLDEN / "expected/fixed_resize/chelsea.predict.png").read_bytes())
    assert agreement(mask, expected) >= 0.9998


def test_names_and_pages_are_whole(server):
    assert (server.result(PHOTO, NAME) == IDS).all()
    assert [each["name"] for each in server.model(NAME)["classes"]] == ["红", "é", "blue"]
    for path in ("/", "/docs", "/static/sample.jpg", "/metrics"):
        assert server.get(path).status_code == 200


def shift_of(mask):
    """Which `shifted_by` made all of this mask."""
    [shift] = np.unique((mask + 3 - IDS) % 3)
    return shift


def test_model_is_reloaded_under_requests(server, store, tmp_path):
    padded = PHOTO + bytes(10_000)
    held = server.begin("/segment?model=reloaded", len(padded), PHOTO)
    shifts = [shift_of(server.result(PHOTO, "reloaded"))]
    shutil.copyfile(shifted_by(1).save(tmp_path) / "model.onnx", store / "reloaded/model.onnx")

    def is_new():
        held.sendall(b"\0")  # An upload that stalls would be dropped.
        shifts.append(shift_of(server.result(PHOTO, "reloaded")))
        return shifts[-1] == 1

    wait_for(is_new)
    assert set(shifts[:-1]) == {0}
    assert shift_of(finish(held, bytes(10_001 - len(shifts)))) in (0, 1)


def test_weights_of_the_same_size_and_mtime_are_reloaded(server, store, tmp_path):
    served = store / "reloaded/model.onnx"
    before = served.stat()
    shutil.copyfile(shifted_by(2).save(tmp_path) / "model.onnx", served)
    os.utime(served, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert served.stat().st_size == before.st_size
    wait_for(lambda: shift_of(server.result(PHOTO, "reloaded")) == 2)


def test_add_force_replaces_a_model_that_is_served(server, store, tmp_path):
    source = tmp_path / "训练"
    shifted_by(0).save(source / "1")
    shifted_by(1).save(source / "2")
    (source / "2/deploy.yaml").rename(source / "deploy.yaml")
    (store / "replaced/notes.txt").write_text("mine")
    (store / "replaced/model.onnx").chmod(0o444)
    cli("add", source, "--name", "replaced", "--store", store, "--force")
    wait_for(lambda: shift_of(server.result(PHOTO, "replaced")) == 1)
    kept = {path.name for path in (store / "replaced").iterdir()}
    assert kept == {"model.onnx", "deploy.yaml", "serve.yaml", "notes.txt"}
    assert not list(store.glob(".*"))


def test_server_finishes_its_request_and_stops(server):
    held = server.begin(f"/segment?model={quote(NAME)}", len(PHOTO), PHOTO[:50])
    assert server.get("/readyz").status_code == 200  # So the earlier connection is accepted.
    ask_to_stop(server.process)
    wait_for(lambda: not is_listening(server))
    assert (finish(held, PHOTO[50:]) == IDS).all()
    assert server.process.wait(60) == 0 and "stopped" in server.log


def is_listening(server):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", server.port)) == 0


def test_segment_that_is_killed_resumes(store, tmp_path):
    photos, out = tmp_path / "照片 é", tmp_path / "结果"
    names = [f"{folder}/图 {number}.png" for folder in "ab" for number in range(40)]
    for number, name in enumerate(names):
        put(photos / name, encode(np.roll(PIXELS, number, axis=1)))
    arguments = [photos, "-o", out, "--model", store / NAME, "--skip-existing"]
    first = start("segment", *arguments, "--threads", 1)
    try:
        wait_for(lambda: any(out.glob("*/*.png")), 200)
    finally:
        first.kill()
        first.wait()
    done = {path: path.stat().st_mtime_ns for path in out.glob("*/*.png")}
    assert len(done) < len(names)

    said = commands.segment(*arguments)
    assert f"{len(names) - len(done)} written" in said and f"{len(done)} skipped" in said
    assert done == {path: path.stat().st_mtime_ns for path in done}
    for number, name in enumerate(names):
        assert (decode((out / name).read_bytes()) == np.roll(IDS, number, axis=1)).all()
    assert not list(out.rglob("*.part"))
