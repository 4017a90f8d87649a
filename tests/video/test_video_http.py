"""POST /segment with a video."""

import base64
import json

import httpx
import numpy as np
import pytest

from parts import videos
from parts.graphs import Net, slow
from parts.pictures import encode
from parts.server import refused, wait_for

TIMES = [0, 33, 66, 300, 333, 550]


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    path = tmp_path_factory.mktemp("clip") / "clip.mp4"
    return videos.write(path, times=TIMES, sound="aac").read_bytes()


@pytest.mark.parametrize(
    ("options", "media_type"),
    [
        ({}, "video/x-matroska"),
        ({"output": "overlay"}, "video/mp4"),
        ({"output": "cutout"}, "video/webm"),
        ({"output": "cutout", "background": "blur"}, "video/mp4"),
        ({"output": "overlay", "headers": {"Accept": "video/webm"}}, "video/webm"),
    ],
)
def test_a_streamed_reply_has_every_frame_and_the_sound(server, clip, options, media_type):
    reply = server.segment(clip, "portrait", **options)
    assert reply.status_code == 200, reply.text
    assert reply.headers["content-type"] == media_type
    assert reply.headers["transfer-encoding"] == "chunked"
    assert reply.headers["x-model"] == "portrait"
    assert videos.read(reply.content)[0] == TIMES
    assert videos.tone_in(reply.content) == pytest.approx((0.1, 0.59), abs=0.01)


def test_each_line_is_the_json_of_that_frame_as_a_photo(server, clip):
    lines = server.segment(clip, "rgb", format="jsonl").text.splitlines()
    frames = zip(lines, *videos.read(clip), strict=True)
    for number, (line, time, picture) in enumerate(frames):
        photo = server.result(encode(picture), "rgb", format="json")
        assert json.loads(line) == {"frame": number, "time": time / 1000, **photo}


def test_a_video_comes_in_a_form_or_in_json(server, clip):
    bare = server.segment(clip, "rgb").content
    assert server.post("/segment", files={"image": clip}, data={"model": "rgb"}).content == bare
    body = {"image": base64.b64encode(clip).decode(), "model": "rgb"}
    assert server.post("/segment", json=body).content == bare


def test_refusals_come_before_the_reply_starts(server, clip):
    refused(server.segment(clip, "rgb", format="mp4"), 422, "invalid_option", "lossy", "mkv")
    refused(
        server.segment(clip, "rgb", output="overlay", format="mov"), 422, "invalid_option", "webm"
    )
    refused(server.segment(clip[:-200], "rgb"), 422, "damaged_image", "cut short")
    refused(
        server.segment(encode(videos.scene()), "rgb", format="mkv"), 422, "invalid_option", "png"
    )


def test_a_playlist_is_no_video(server, tmp_path):
    videos.write(tmp_path / "private.ts")
    playlist = (
        f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{tmp_path}/private.ts\n#EXT-X-ENDLIST\n"
    )
    for text in (playlist, f"ffconcat version 1.0\nfile {tmp_path}/private.ts\n"):
        refused(server.segment(text.encode(), "rgb"), 415, "not_an_image")


def test_a_failure_after_the_start_breaks_the_connection(server, tmp_path):
    video = videos.growing(tmp_path / "growing.ts").read_bytes()
    with pytest.raises(httpx.RemoteProtocolError):
        server.segment(video, "rgb", format="jsonl")
    assert "unsupported_image" in server.log


@pytest.mark.slow
def test_a_long_video_shares_the_core_and_ends_when_its_client_leaves(serve, tmp_path):
    slow(10).save(tmp_path / "store/slow")
    Net().mix().save(tmp_path / "store/quick")
    server = serve(tmp_path / "store", "--threads", 1, "--max-frames", 3000, "--timeout", 20)
    picture = np.zeros((240, 320, 3), np.uint8)
    quick = {"preset": "ultrafast"}
    video = videos.write(tmp_path / "a.mp4", [picture] * 3000, options=quick).read_bytes()

    with httpx.stream(
        "POST", f"{server.url}/segment?model=slow", content=video, timeout=60
    ) as reply:
        chunks = reply.iter_raw()
        next(chunks)
        for model in ("slow", "quick"):
            assert server.segment(encode(picture), model).status_code == 200
        assert server.metric("segserve_reserved_bytes") > 0
    wait_for(lambda: "client_gone" in server.log)
    # The frame that was running keeps its memory until the network has stopped.
    wait_for(lambda: server.metric("segserve_reserved_bytes") == 0)

    for name in ("counted.mp4", "uncounted.mkv"):
        path = videos.write(tmp_path / name, [picture[:16, :16]] * 3001, options=quick)
        refused(server.segment(path.read_bytes(), "quick"), 413, "too_many_frames", "max_frames")
