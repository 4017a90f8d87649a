"""`segment --files-from`, and memory that does not grow with the number of files."""

import gc
import json
import os
import subprocess
import sys
import tracemalloc
from dataclasses import replace
from pathlib import Path

import pytest

import segserve
from parts.commands import segment
from parts.graphs import Net
from parts.pictures import GREEN, RED, decode, encode, flat, put
from segserve.cli.segmenting import ledger

PHOTO = encode(flat(GREEN))
NAMES = ["a", "two words", "道路", "-o", "#1", "a,b\u2028c", " padded"]
LISTED = ("--files-from", "list.txt", "-o", "out")


@pytest.fixture(autouse=True)
def photos(work, monkeypatch):
    monkeypatch.chdir(work)
    for name in NAMES:
        put(Path(f"{name}.png"), PHOTO)


def results(folder="out"):
    return sorted(path.relative_to(folder).as_posix() for path in Path(folder).rglob("*.png"))


@pytest.mark.parametrize(
    ("line", "encoding"),
    [
        ("{}\n", "utf-8"),
        ("{}\r\n\r\n \t\r\n", "utf-8-sig"),
        ("{}\r\n", "utf-16"),
        ("{}\r", "utf-8"),
        ('"{}" \n', "utf-8"),
    ],
)
def test_list_gives_the_same_results_however_it_was_saved(line, encoding):
    text = "".join(line.format(f"{name}.png") for name in [*NAMES, "./a"])
    Path("list.txt").write_bytes(text.removesuffix("\n").encode(encoding))
    assert f"{len(NAMES)} written to out, 0 failed" in segment(*LISTED)
    assert results() == sorted(f"{name}.png" for name in NAMES)


def test_list_on_stdin_adds_to_the_paths_and_may_name_folders_and_missing_files():
    put(Path("set/b.png"), PHOTO)
    put(Path(os.fsdecode(b"caf\xe9.png")), PHOTO)
    command = [sys.executable, "-m", "segserve", "segment", "a.png", "--files-from", "-", "-o", "o"]
    done = subprocess.run(command, input=b"set\ncaf\xe9.png\ngone.png\n", capture_output=True)
    assert done.returncode == 1 and b"3 written to o, 1 failed" in done.stderr
    assert sorted(os.listdir(b"o")) == [b".segserve", b"a.png", b"b.png", b"caf\xe9.png"]


def test_shards_of_a_list_share_it_out_and_agree_on_clashing_names():
    names = ["x/p.png", "y/p.png", "y/q.png", "x/p.png"]
    for name in names:
        put(Path(name), PHOTO)
    Path("list.txt").write_text("\n".join(names))
    assert "2 written" in segment(*LISTED, "--shard", "0/2")
    assert "1 written" in segment(*LISTED, "--shard", "1/2")
    assert results() == ["q.png", "x/p.png.png", "y/p.png.png"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [(None, "cannot read"), (b"\r\n", "names no files"), (b"a.png\0-o.png\0", "-print0")],
)
def test_list_that_is_none_is_refused(content, cause):
    if content:
        Path("list.txt").write_bytes(content)
    assert cause in segment(*LISTED, ok=False) and not Path("out").exists()


@pytest.mark.parametrize("flags", [(), ("--skip-existing",), ("--annotations", "labelme")])
@pytest.mark.parametrize("named_as", ["list", "file", "folder"])
def test_second_run_does_not_replace_the_result_of_a_namesake(flags, named_as):
    def run(text, *more, ok=True):
        Path("list.txt").write_text(text)
        source = Path(text) if named_as == "file" else Path(text).parent
        inputs = LISTED if named_as == "list" else (source, "-o", "out")
        return segment(*inputs, "--model", "m", *flags, *more, ok=ok)

    Net().mix().save(Path("m"))
    put(Path("x/a.png"), encode(flat(RED)))
    put(Path("first/a.png"), PHOTO)
    put(Path("copy/a.png"), PHOTO)
    run("first/a.png")
    [result] = Path("out").glob("a.*")
    first = result.read_bytes()
    assert f"read from {Path('first/a.png').resolve()}" in run("x/a.png", ok=False)
    assert result.read_bytes() == first
    run("copy/a.png")
    run("x/a.png", "--overwrite")
    assert result.read_bytes() != first
    put(Path("x/a.png"), encode(flat(RED, 20, 20)))
    run("x/a.png")


@pytest.mark.skipif(sys.platform == "win32", reason="Windows drops link/.. before it follows links")
def test_parent_of_a_link_is_that_of_its_target():
    Net().mix().save(Path("m"))
    put(Path("far/a.png"), encode(flat(RED)))
    Path("far/inner").mkdir()
    Path("link").symlink_to("far/inner")
    Path("list.txt").write_text("link/../a.png")
    segment(*LISTED, "--model", "m")
    assert decode(Path("out/a.png").read_bytes())[0, 0] == 0


def test_coco_file_of_a_list_names_every_photo_from_one_root():
    names = ["x/p.png", "y/deep/q.png", "y/p.png"]
    for name in names:
        put(Path("set", name), PHOTO)
    Path("list.txt").write_text("\n".join(f"set/{name}" for name in names))
    segment(*LISTED, "--annotations", "coco")
    images = json.loads(Path("out/annotations.json").read_bytes())["images"]
    assert sorted(image["file_name"] for image in images) == names


@pytest.mark.parametrize("out", ["set", "set/out"])
def test_list_that_is_made_again_does_not_turn_results_into_inputs(out):
    put(Path("set/p.jpg"), encode(flat(GREEN), "JPEG"))
    for summary in (f"1 written to {out}, 0 skipped", f"0 written to {out}, 1 skipped"):
        Path("list.txt").write_text("\n".join(map(str, Path("set").rglob("*.*g"))))
        said = segment("--files-from", "list.txt", "-o", out, "--skip-existing")
        assert summary in said.replace(os.sep, "/") and results(out) == ["p.png"]


def test_list_is_never_replaced_and_some_input_is_needed():
    Path("a.txt").write_text("a.png")
    given = ("--files-from", "a.txt", "-o", ".", "--annotations", "yolo", "--overwrite")
    assert "replace the input" in segment(*given, ok=False)
    with pytest.raises(SystemExit, match="2"):
        segment("-o", "out")


def peak_bytes(*arguments):
    """Python's own peak, and what the command said."""
    gc.freeze()  # A collection then looks only at what the command makes.
    tracemalloc.start()
    try:
        said = segment(*arguments, ok=None)
        return tracemalloc.get_traced_memory()[1], said
    finally:
        tracemalloc.stop()
        gc.unfreeze()


def listed_and_missing(count):
    Path("list.txt").write_text("".join(f"{count}/{LONG}{n}.png\n" for n in range(count)))
    return LISTED, f"{count} failed"


def one_shard_of_a_folder(count):
    os.mkdir(str(count))
    for number in range(count):
        os.link("a.png", f"{count}/{LONG}{number}.png")
    return (count, "-o", count, "--shard", f"0/{count}", "--output", "regions"), "1 written"


def annotated_earlier(tool, count):
    """A folder in which one result has been copied under many names."""
    arguments = ("a.png", "-o", f"out{count}", "--annotations", tool)
    segment(*arguments)
    path, origin = min(ledger.results_in(Path(f"out{count}", *HIDDEN[tool])), key=str)
    for number in range(count):
        other = replace(origin, name=f"{LONG}{number}", hashes={}, paths=["/elsewhere"])
        copy = path.with_stem(f"{LONG}{number}").with_suffix(".txt" if tool == "yolo" else ".json")
        copy.write_bytes(path.read_bytes())
        ledger.record(copy, copy, other, overwrite=True)
    return arguments, "1 written"


LONG = "n" * 240
HIDDEN = {"coco": (ledger.FOLDER, "coco"), "yolo": ()}
CASES = {
    "list": listed_and_missing,
    "folder": one_shard_of_a_folder,
    "coco": lambda count: annotated_earlier("coco", count),
    "yolo": lambda count: annotated_earlier("yolo", count),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_memory_does_not_grow_with_the_files(case, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)
    monkeypatch.setattr("segserve.imaging.geo.listing._LARGE_FOLDER", 100)
    # The peak of a load, or the messages that the test keeps, would hide the run's own memory.
    model = segserve.load("road")._model
    monkeypatch.setattr("segserve.cli.batch.open_model", lambda *_, **__: model)
    # Python 3.14 collects cycles late, so each message also has those of the failed files collected.
    monkeypatch.setattr("tqdm.tqdm.write", lambda *_: gc.collect())
    # pathlib interns names, and Python now and then rebuilds its table of them, which takes megabytes.
    monkeypatch.setattr(sys, "intern", str)
    peaks = {}
    for count in (1, 200, 600):  # The first run imports what the others need.
        arguments, outcome = CASES[case](count)
        peaks[count], said = peak_bytes(*arguments)
        assert outcome in said
    assert peaks[600] - peaks[200] < 400 * len(LONG)  # One more copy of the names would exceed it.
    if case == "coco":
        assert len(json.loads(Path("out600/annotations.json").read_bytes())["images"]) == 601
