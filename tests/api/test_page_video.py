"""The try-it page with the browser's fake camera and with video files."""

import io
import re

import av
import numpy as np
import pytest

from parts import PORTRAIT, videos
from parts.pictures import encode, flag
from parts.server import wait_for

pytest_plugins = ["parts.browser"]
pytestmark = pytest.mark.tools
IMAGE, IDS = flag(96, 64)
FRAMES = 6
# The page keeps its stream to itself, so the test notes each one that the browser lends.
NOTE_TRACKS = """const lend = navigator.mediaDevices.getUserMedia.bind(navigator.mediaDevices);
navigator.mediaDevices.getUserMedia = async (wish) => (window.lent = await lend(wish));"""


@pytest.fixture
def clip(tmp_path):
    path = tmp_path / "clip.mp4"
    videos.write(path, [IMAGE] * FRAMES)
    return path


def wait_for_corner(page, color):
    """The fake camera shows nobody, so its corner is background."""
    wait_for(lambda: np.abs(page.canvas("#live")[-5, -5, :3] - np.array(color)).max() < 25, 30)


def test_camera_runs_behind_a_key_with_each_output(page, serve, tmp_path):
    server = serve(PORTRAIT, "--api-key", "sésame???>>>")
    page.open(server.url)
    page.type("#key", "sésame???>>>\n")
    page.sees("#about", "classes")
    page.run(NOTE_TRACKS)
    page.click("#camera")
    page.sees("#status", "frames a second")
    assert float(re.search(r"([\d.]+) frames", page.text("#status"))[1]) > 0
    page.find("#opacity").send_keys("\ue010")  # End gives the class's own colour.
    wait_for_corner(page, (128, 0, 0))
    page.choose("#output", "New background")
    page.type("[name=background]", "blue\n")
    wait_for_corner(page, (0, 0, 255))
    (backdrop := tmp_path / "wall.png").write_bytes(encode(np.full((4, 9, 3), 230, np.uint8)))
    page.upload("[name=background_image]", backdrop)
    wait_for_corner(page, (230, 230, 230))
    page.choose("#output", "Blurred background")
    page.sees("#status", "frames a second")
    assert (page.canvas("#live")[-5, -5, :3] != 230).any()
    page.click("#camera")
    page.sees("#hint", "Drop")
    assert page.run("return lent.getTracks()[0].readyState") == "ended"
    assert not page.find("#live").is_displayed() and not page.text("#status, #error")


def test_camera_says_why_it_cannot_run_and_goes_on_once_it_can(page, mixed):
    page.open(mixed.url)
    page.choose("#model", "hf-sam")
    page.click("#camera")
    page.sees("#error", "Choose another model")
    page.choose("#model", "yolo-seg")
    page.sees("#status", "frames a second")
    page.set_option("min_score", "2")
    page.sees("#error", "min_score")
    assert not page.find("#live").is_displayed() and not page.text("#status")
    page.set_option("min_score", "0.5")
    page.sees("#status", "frames a second")
    page.click("#sample")
    page.sees("#status", "astronaut.jpg, 512")
    assert not page.find("#live").is_displayed()


def test_video_is_played_and_downloaded(page, mixed, clip):
    page.open(mixed.url)
    page.choose("#model", "rgb")
    page.upload("#file", clip)
    page.choose("#output", "Overlay (WebM)")
    page.find("#opacity").send_keys("\ue010")
    page.sees("#status", "clip.mp4, 96 × 64")
    wait_for(lambda: page.run("return player.currentTime") > 0, 30)
    name, content = page.download("#download")
    with av.open(io.BytesIO(content)) as file:
        frames = [frame.to_ndarray(format="rgb24") for frame in file.decode(video=0)]
    assert name == "overlay-clip.webm" and len(frames) == FRAMES
    colors = np.array([[128, 0, 0], [0, 128, 0], [128, 128, 0]])
    assert np.median(np.abs(frames[-1] - colors[IDS])) < 8

    cut = clip.with_name("cut.mp4")
    cut.write_bytes(clip.read_bytes()[:600])
    page.upload("#file", cut)
    wait_for(lambda: page.text("#error"), 30)
    assert not page.find("#player").is_displayed() and not page.find("#download").is_enabled()
