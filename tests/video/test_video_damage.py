"""A bad video is an error that names its cause, and leaves nothing behind."""

import struct

import av
import numpy as np
import pytest

import segserve
from parts import videos
from parts.graphs import Net
from parts.pictures import noise

NOISY = [np.roll(noise(96, 64), index, axis=1) for index in range(8)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rgb")
    Net().mix().save(folder)
    return folder


@pytest.fixture(scope="module")
def model(folder):
    return segserve.load(folder, threads=2)


def assert_refused(model, video, code, words):
    with pytest.raises(segserve.SegserveError, match=words) as caught:
        model.save(video, video.parent / "out/result.mkv")
    assert caught.value.code == code
    assert list(video.parent.iterdir()) == [video]


def edit(path, marker, offset, new):
    """Overwrite the bytes that lie this far after a marker."""
    data = bytearray(path.read_bytes())
    start = data.index(marker) + offset
    data[start : start + len(new)] = new
    path.write_bytes(data)
    return path


@pytest.mark.parametrize(
    ("name", "muxing"),
    [
        ("a.mp4", {}),
        ("a.mp4", {"movflags": "faststart"}),
        ("a.mp4", {"movflags": "frag_every_frame+empty_moov"}),
        ("a.mkv", {}),
        ("a.mkv", {"live": "1"}),
        ("a.avi", {}),
        ("a.ts", {}),
    ],
)
def test_a_cut_file(model, tmp_path, name, muxing):
    video = videos.write(tmp_path / name, NOISY, muxing=muxing)
    whole = video.read_bytes()
    assert len(list(model.frames(video))) == len(NOISY)
    for share in (0.2, 0.55, 0.9):
        video.write_bytes(whole[: int(share * len(whole)) | 1])
        assert_refused(model, video, "damaged_image", "cut short")


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.avi", "a.ts"])
def test_a_file_whose_middle_is_lost(model, tmp_path, name):
    video = videos.write(tmp_path / name, NOISY, options={"g": "1"})
    data = bytearray(video.read_bytes())
    third = len(data) // 3
    data[third : 2 * third] = bytes(third)
    video.write_bytes(data)
    assert_refused(model, video, "damaged_image", "damaged")


def test_a_file_with_no_video(model, tmp_path):
    with av.open(str(tmp_path / "a.mp4"), "w") as file:
        videos.add_tone(file, "aac", 0.2)
    assert_refused(model, tmp_path / "a.mp4", "not_an_image", "no video")


@pytest.mark.parametrize("content", [b"", b"#EXTM3U\n#EXTINF:1,\nother.ts\n"])
def test_a_file_that_is_a_video_only_by_name(model, tmp_path, content):
    (tmp_path / "a.mp4").write_bytes(content)
    assert_refused(model, tmp_path / "a.mp4", "not_an_image", "MP4, MOV")


def test_a_size_that_changes(model, tmp_path):
    video = videos.growing(tmp_path / "a.ts")
    assert_refused(model, video, "unsupported_image", "from 96x64 to 128x96 at frame 40")


def test_a_header_that_claims_more_time(model, tmp_path):
    video = edit(videos.write(tmp_path / "a.mkv"), b"\x44\x89\x88", 3, struct.pack(">d", 3.6e6))
    assert_refused(model, video, "damaged_image", "says 3600.0 s")


@pytest.mark.parametrize("name", ["a.mp4", "a.avi"])
def test_a_header_that_claims_more_frames(model, tmp_path, name):
    video = videos.write(tmp_path / name, codec="mpeg4")
    if name == "a.mp4":
        edit(video, b"stsz", 12, struct.pack(">I", 9000))
    else:
        edit(video, b"strh", 40, struct.pack("<I", 9000))
    assert_refused(model, video, "damaged_image", "damaged")


@pytest.mark.parametrize(
    ("side", "code"),
    [(16_000, "image_too_large"), (60_000, "image_too_large"), (2000, "damaged_image")],
)
def test_a_header_that_claims_larger_frames(model, tmp_path, side, code):
    video = videos.write(tmp_path / "a.avi", codec="huffyuv", pixels="rgb24")
    edit(video, b"strf", 12, struct.pack("<II", side, side))
    assert_refused(model, video, code, None)


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.ts"])
def test_frames_over_the_limit(folder, tmp_path, name):
    video = videos.write(tmp_path / name, [videos.scene(0, 640, 480)])
    assert_refused(segserve.load(folder, max_megapixels=0.3), video, "image_too_large", "640x480")


def test_the_codecs_count_in_the_memory_budget(folder, tmp_path):
    picture = np.zeros((1440, 2560, 3), np.uint8)
    model = segserve.load(folder, max_memory_mb=600, threads=1)
    model.segment(picture, output="overlay")
    video = videos.write(tmp_path / "a.mp4", [picture], options={"preset": "ultrafast"})
    with pytest.raises(segserve.SegserveError, match="smaller frames") as caught:
        model.save(video, tmp_path / "b.webm", output="overlay")
    assert caught.value.code == "memory_limit"
    assert list(tmp_path.iterdir()) == [video]
