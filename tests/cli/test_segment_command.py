"""segserve segment."""

import json
import os
import pty
import subprocess
import sys
import termios

import pytest

from parts import PORTRAIT
from parts.pictures import BLUE, GREEN, RED, decode, encode, flat, put
from parts.server import cli


def test_folder_keeps_its_tree_and_carries_on_past_a_bad_file(work):
    files = {"a.png": RED, "a.BMP": GREEN, "深/b c.png": BLUE, "no-ending": GREEN}
    for name, color in files.items():
        put(work / "in" / name, encode(flat(color)))
    put(work / "in/bad.jpg", b"junk")
    put(work / "in/notes.txt", b"not meant")
    done = cli("segment", "in", "-o", "in/out", cwd=work, ok=False)
    assert "bad.jpg" in done.stderr and "notes" not in done.stderr and "4 written" in done.stderr
    (work / "in/bad.jpg").unlink()
    cli("segment", "in", "-o", "in/out", cwd=work)
    out = work / "in/out"
    found = {str(p.relative_to(out)): decode(p.read_bytes())[0, 0] for p in out.rglob("*.png")}
    assert found == {"a.png.png": 0, "a.BMP.png": 1, "深/b c.png": 2, "no-ending.png": 1}


def test_linked_folders_are_followed_once(work):
    put(work / "elsewhere/a.png", encode(flat(RED)))
    (work / "in").mkdir()
    (work / "in/linked").symlink_to("../elsewhere")
    (work / "in/loop").symlink_to(".")
    cli("segment", "in", "-o", "out", cwd=work)
    assert list((work / "out").rglob("*.png")) == [work / "out/linked/a.png"]


def test_an_input_is_never_overwritten(work):
    put(work / "a.png", file := encode(flat(RED)))
    (work / "here").symlink_to(".")
    assert "overwrite" in cli("segment", "a.png", "-o", "here", cwd=work, ok=False).stderr
    assert (work / "a.png").read_bytes() == file


def test_options_of_segment_apply(work):
    put(work / "a.png", encode(flat(GREEN)))
    cli(
        "segment",
        "a.png",
        "-o",
        "out",
        "--model",
        "road",
        "--output",
        "polygons",
        "--tile",
        16,
        cwd=work,
    )
    assert (
        json.loads((work / "out/a.geojson").read_text())["features"][0]["properties"]["class_id"]
        == 1
    )
    (line,) = cli(
        "segment", "a.png", "-o", "out", "--classes", 9, cwd=work, ok=False
    ).stderr.splitlines()
    assert "unknown class" in line


@pytest.mark.slow
def test_shards_take_every_nth_file_and_skip_existing_resumes(work):
    for name in "abcde":
        put(work / f"in/{name}.png", encode(flat(GREEN)))
    cli("segment", "in", "-o", "out", "--shard", "1/3", cwd=work)
    assert sorted(path.name for path in (work / "out").glob("*.png")) == ["b.png", "e.png"]
    done = cli("segment", "in", "-o", "out", "--skip-existing", cwd=work)
    assert "3 written to out, 2 skipped" in done.stderr
    assert (
        "from 0" in cli("segment", "in", "-o", "out", "--shard", "3/3", cwd=work, ok=False).stderr
    )


@pytest.mark.slow
@pytest.mark.parametrize("form", ["png", "jpeg", "webp", "tiff"])
def test_second_run_into_the_input_folder_leaves_the_first_runs_results_alone(work, form):
    put(work / "in/a.bmp", encode(flat(GREEN), "BMP"))
    flags = ("--format", form, "--output", "mask" if form == "tiff" else "overlay")
    for _ in range(2):
        assert "1 written" in cli("segment", "in", "-o", "in", *flags, cwd=work).stderr
    assert len(list((work / "in").glob("[!.]*"))) == 2


def test_rarer_formats_are_read_and_an_unreadable_image_is_never_passed_over(work):
    for name, form in {"a.ppm": "PPM", "b.jp2": "JPEG2000", "c.tga": "TGA"}.items():
        put(work / "in" / name, encode(flat(BLUE), form))
    said = cli("segment", "in", "-o", "out", cwd=work, ok=False).stderr
    assert "c.tga" in said and "2 written to out, 1 failed" in said
    assert [decode(path.read_bytes())[0, 0] for path in (work / "out").glob("[!.]*")] == [2, 2]


@pytest.mark.slow
def test_progress_bar_appears_only_on_a_terminal(work):
    put(work / "a.png", encode(flat(RED)))
    command = ("segment", "a.png", "-o", "out")
    said = cli(*command, cwd=work).stderr
    assert "image/s" not in said and "%" not in said
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 80))
    subprocess.run(
        [sys.executable, "-m", "segserve", *command], cwd=work, stderr=theirs, check=True
    )
    assert b"image/s" in os.read(ours, 10_000)


def test_built_in_model_works_beside_a_store_that_lacks_it(work):
    cli("segment", PORTRAIT / "astronaut.jpg", "-o", "out", "--model", "portrait", cwd=work)
    assert 0.3 < decode((work / "out/astronaut.png").read_bytes()).mean() < 0.7
