"""What an editor cut out stays out, and what a fault took out is an error."""

import struct

import av
import numpy as np
import pytest

import segserve
from parts import videos
from parts.graphs import Net
from parts.pictures import noise

NOISY = [np.roll(noise(96, 64), index, axis=1) for index in range(8)]
FRAGMENTED = {"movflags": "frag_every_frame+empty_moov"}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rgb")
    Net().mix().save(folder)
    return segserve.load(folder, threads=2)


def with_edits(boxes, starts, rate=None):
    """The boxes of a MOV that plays one second from each start, as QuickTime saves a cut."""
    result = b""
    while boxes:
        length, name = struct.unpack_from(">I4s", boxes)
        body, boxes = boxes[8:length], boxes[length:]
        if name == b"trak":
            [rate] = struct.unpack_from(">I", body, body.index(b"mdhd") + 16)
        if name in (b"moov", b"trak", b"edts"):
            body = with_edits(body, starts, rate)
        if name == b"elst":
            edits = [struct.pack(">III", 1000, start * rate, 0x10000) for start in starts]
            body = struct.pack(">II", 0, len(edits)) + b"".join(edits)
        result += struct.pack(">I4s", len(body) + 8, name) + body
    return result


@pytest.mark.parametrize("form", ["mp4", "webm", "mkv"])
@pytest.mark.parametrize("starts", [(0, 3), (2,)])
def test_sound_that_was_cut_out_stays_out(model, tmp_path, form, starts):
    video = videos.write(
        tmp_path / "a.mov",
        [videos.scene(index) for index in range(20)],
        times=range(0, 4000, 200),
        options={"g": "1"},
        sound="aac",
        seconds=4,
    )
    video.write_bytes(with_edits(video.read_bytes(), starts))
    result = tmp_path / f"b.{form}"
    model.save(video, result, output="overlay")
    assert videos.read(result)[0] == list(range(0, 1000 * len(starts), 200))
    with videos.opened(result) as file:
        packets = [packet for packet in file.demux(audio=0) if packet.size]
        held = sum(packet.duration * packet.time_base for packet in packets)
    assert float(held) == pytest.approx(len(starts), abs=0.15)
    assert videos.tone_in(result)[1] == pytest.approx(len(starts), abs=0.06)


def assert_damaged(model, video, data):
    video.write_bytes(data)
    with pytest.raises(segserve.SegserveError) as caught:
        list(model.frames(video))
    assert caught.value.code == "damaged_image"


@pytest.mark.parametrize(("name", "muxing"), [("a.mp4", FRAGMENTED), ("a.avi", {}), ("a.ts", {})])
def test_a_download_whose_last_frame_is_still_zeros(model, tmp_path, name, muxing):
    video = videos.write(tmp_path / name, NOISY, muxing=muxing, options={"g": "1"})
    data = video.read_bytes()
    with av.open(str(video)) as file:
        last = [packet.pos for packet in file.demux(video=0) if packet.size][-1]
    start = {"a.mp4": data.rfind(b"moof") - 4, "a.avi": last - 8, "a.ts": last}[name]
    assert_damaged(model, video, data[:start].ljust(len(data), b"\0"))


@pytest.mark.parametrize(
    ("name", "muxing", "marker"),
    [("a.mp4", FRAGMENTED, b"moof"), ("a.mp4", FRAGMENTED, b"trun"), ("a.avi", {}, b"00dc")],
)
def test_one_lost_frame(model, tmp_path, name, muxing, marker):
    video = videos.write(tmp_path / name, NOISY, muxing=muxing, options={"g": "1"})
    data = bytearray(video.read_bytes())
    start = data.index(marker, len(data) // 2)
    data[start : start + 4] = bytes(4)
    assert_damaged(model, video, data)


def test_a_broadcast_that_was_joined_within_a_frame(model, tmp_path):
    video = videos.write(tmp_path / "a.ts", NOISY, options={"g": "1"})
    rest = video.read_bytes()[5 * 188 :]
    assert len(list(model.frames(rest))) == len(NOISY) - 1


def test_an_unknown_colour_space_is_not_called_damage(model, tmp_path):
    video = videos.write(tmp_path / "a.mp4", options={"x264-params": "colormatrix=YCgCo"})
    with pytest.raises(segserve.SegserveError, match="colour space") as caught:
        list(model.frames(video))
    assert caught.value.code == "unsupported_image"


def test_an_avi_that_was_written_to_a_pipe(model, tmp_path):
    data = bytearray(videos.write(tmp_path / "a.avi", NOISY).read_bytes())
    data[4:8] = b"\xff" * 4
    struct.pack_into("<I", data, data.index(b"strh") + 40, 1 << 30)
    assert len(list(model.frames(data))) == len(NOISY)
    assert_damaged(model, tmp_path / "a.avi", data[: len(data) // 2])
