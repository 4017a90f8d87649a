"""`segserve segment` with videos."""

import subprocess
import sys

import pytest

from parts import videos
from parts.commands import segment
from parts.pictures import encode


@pytest.fixture
def inputs(work, monkeypatch):
    monkeypatch.chdir(work)
    (work / "in/day").mkdir(parents=True)
    for name in ("a.mp4", "b.MOV", "day/c.mkv"):
        videos.write(work / "in" / name)
    (work / "in/photo.png").write_bytes(encode(videos.scene()))
    return work / "in"


def results(folder):
    found = (path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())
    return sorted(name for name in found if ".segserve" not in name)


@pytest.mark.parametrize(
    ("flags", "wanted"),
    [
        ([], ["a.mkv", "photo.png"]),
        (["--output", "overlay"], ["a.mp4", "photo.png"]),
        (["--output", "cutout"], ["a.webm", "photo.png"]),
        (["--output", "regions"], ["a.jsonl", "photo.json"]),
    ],
)
def test_a_named_video_gets_its_outputs_default_format(inputs, work, flags, wanted):
    segment("in/a.mp4", "in/photo.png", "-o", "out", *flags)
    assert results(work / "out") == wanted


def test_the_format_chooses_between_a_folders_videos_and_its_images(inputs, work):
    segment("in", "-o", "stills")
    assert results(work / "stills") == ["photo.png"]
    segment("in", "-o", "films", "--format", "mkv")
    assert results(work / "films") == ["a.mkv", "b.mkv", "day/c.mkv"]
    assert "--format" in segment("in/day", "-o", "none", ok=False)


def test_shards_share_the_videos(inputs, work):
    for place in (0, 1):
        segment("in", "-o", f"out{place}", "--format", "jsonl", "--shard", f"{place}/2")
    first, second = results(work / "out0"), results(work / "out1")
    assert first and second
    assert sorted(first + second) == ["a.jsonl", "b.jsonl", "day/c.jsonl"]


def test_the_ledger_decides_what_is_kept_and_what_may_be_replaced(inputs, work):
    command = ["in", "-o", "out", "--format", "mkv", "--skip-existing"]
    segment(*command)
    videos.write(inputs / "a.mp4", [videos.scene()])
    assert "1 written to out, 2 skipped" in segment(*command)
    (work / "out/b.mkv").write_text("my own cut")
    assert "--overwrite" in segment(*command, ok=False)
    assert (work / "out/b.mkv").read_text() == "my own cut"


def test_an_input_is_never_replaced_and_a_result_is_no_input(inputs):
    before = (inputs / "a.mp4").read_bytes()
    said = segment("in/a.mp4", "-o", "in", "--output", "overlay", "--overwrite", ok=False)
    assert "replace the input" in said
    assert (inputs / "a.mp4").read_bytes() == before
    (inputs / "day/c.mkv").unlink()
    for _ in range(2):
        assert "2 written" in segment("in", "-o", "in", "--format", "mkv")


def test_a_bad_video_fails_alone(inputs, work):
    (inputs / "a.mp4").write_bytes((inputs / "a.mp4").read_bytes()[:-100])
    said = segment("in", "-o", "out", "--format", "mkv", ok=False)
    assert "a.mp4: the video is damaged" in said
    assert results(work / "out") == ["b.mkv", "day/c.mkv"]


@pytest.mark.slow
def test_without_the_extra_a_video_is_refused_and_an_image_is_not(inputs, work):
    script = """
import sys
sys.modules["av"] = None
import segserve.api.app, segserve.cli.segment
model = segserve.load("road")
model.segment("in/photo.png")
try:
    model.save("in/a.mp4", "a.mkv")
except segserve.SegserveError as error:
    print(error)
"""
    said = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert "pip install '.[video]'" in said
