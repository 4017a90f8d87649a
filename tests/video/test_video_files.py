"""Videos from Python: their frames, times, colours and sound."""

import json
import shutil
import subprocess
from fractions import Fraction

import numpy as np
import pytest
from PIL import Image

import segserve
from parts import videos
from parts.graphs import UNSCALED, Net, many_classes
from parts.instances import FIXTURES
from parts.pictures import clouds
from parts.videos import RED, scene

TIMES = [0, 33, 66, 300, 333, 550]
AS_IT_IS = {"output": "overlay", "opacity": 0}
BT709 = {"colorspace": 1, "color_primaries": 1, "color_trc": 1}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rgb")
    Net().mix(16 * np.eye(3)).save(folder, [UNSCALED], labels=["red", "green", "blue"])
    return segserve.load(folder, threads=2)


def shown(model, video):
    return [result.overlay for result in model.frames(video, **AS_IT_IS)]


def near(pixels, wanted, levels):
    return np.abs(np.asarray(pixels, int) - wanted).max() <= levels


def test_a_frames_mask_is_that_photos(model, tmp_path):
    video = videos.write(tmp_path / "a.mp4", [clouds(96, 64, seed) for seed in range(12)])
    pictures = videos.read(video)[1]
    wanted = [model.segment(picture).mask for picture in pictures]
    model.save(video, tmp_path / "mask.mkv")
    assert np.array_equal(videos.read(tmp_path / "mask.mkv", "gray")[1], wanted)
    for source in (video, video.read_bytes(), iter(pictures), np.array(pictures)):
        assert np.array_equal([result.mask for result in model.frames(source)], wanted)


@pytest.mark.parametrize(
    "options",
    [{"classes": "green"}, {"output": "confidence"}, {"output": "probabilities", "classes": "red"}],
)
def test_a_grey_video_holds_what_each_photos_png_does(model, tmp_path, options):
    picture = clouds(96, 64)
    video = videos.write(tmp_path / "a.mkv", [picture], "ffv1", "bgr0")
    model.save(video, tmp_path / "b.mkv", **options)
    model.save(picture, tmp_path / "b.png", **options)
    wanted = np.asarray(Image.open(tmp_path / "b.png"))
    assert wanted.min() < wanted.max()
    assert np.array_equal(videos.read(tmp_path / "b.mkv", "gray")[1], [wanted])


def test_instances_of_each_frame_are_that_photos(tmp_path):
    model = segserve.load(FIXTURES / "yolo-seg", threads=2)
    photo = FIXTURES / "yolo-seg/photos/wide.png"
    picture = np.asarray(Image.open(photo).convert("RGB"))
    video = videos.write(tmp_path / "a.mkv", [picture] * 2, "ffv1", "bgr0")
    for name in ("a.json", "a.npy"):
        model.save(photo, tmp_path / name)
    model.save(video, tmp_path / "a.jsonl")
    model.save(video, tmp_path / "numbers.mkv")
    wanted = json.loads((tmp_path / "a.json").read_text())
    assert wanted["instances"]
    last = json.loads((tmp_path / "a.jsonl").read_text().splitlines()[1])
    assert last == {"frame": 1, "time": 0.04, **wanted}
    numbers = videos.read(tmp_path / "numbers.mkv", "gray16le")[1]
    assert np.array_equal(numbers[1], np.load(tmp_path / "a.npy"))


def test_ids_above_a_byte_are_kept(tmp_path):
    many_classes(300).argmax().save(tmp_path / "wide")
    model = segserve.load(tmp_path / "wide")
    picture = clouds(96, 64)
    model.save(videos.write(tmp_path / "a.mkv", [picture], "ffv1", "bgr0"), tmp_path / "b.mkv")
    wanted = model.segment(picture).mask
    assert wanted.max() > 255
    assert np.array_equal(videos.read(tmp_path / "b.mkv", "gray16le")[1], [wanted])


@pytest.mark.parametrize("form", ["mp4", "webm", "mov", "mkv"])
@pytest.mark.parametrize("size", [(96, 64), (97, 65)])
def test_a_result_keeps_the_times_size_colours_and_sound(model, tmp_path, form, size):
    pictures = [scene(index, *size) for index in range(6)]
    video = videos.write(tmp_path / "a.mov", pictures, "png", "rgb24", TIMES, sound="aac")
    result = tmp_path / f"result.{form}"
    model.save(video, result, **AS_IT_IS)
    times, written = videos.read(result)
    assert times == TIMES
    assert written[5].shape == pictures[5].shape
    assert near(written[5][24:40, 24:], RED, 0 if form == "mkv" else 5)
    assert near(written[5][-8, 48], pictures[5][-8, 48], 8)
    assert videos.tone_in(result) == pytest.approx((0.1, 0.59), abs=0.01)


@pytest.mark.parametrize(
    ("name", "codec", "sound"),
    [
        ("a.webm", "libvpx-vp9", "libopus"),
        ("a.mkv", "libx264", "flac"),
        ("a.mov", "libx264", "pcm_s16le"),
        ("a.avi", "mpeg4", "pcm_s16le"),
        ("a.avi", "libx264", "pcm_s16le"),
        ("a.ts", "libx264", "aac"),
        ("a.m2ts", "libx264", "ac3"),
    ],
)
@pytest.mark.parametrize("form", ["mp4", "mkv"])
def test_each_container_is_read_with_its_sound_in_step(model, tmp_path, name, codec, sound, form):
    pictures = [scene(index) for index in range(10)]
    video = videos.write(tmp_path / name, pictures, codec, sound=sound)
    result = tmp_path / f"result.{form}"
    model.save(video, result, **AS_IT_IS)
    times, written = videos.read(result)
    assert list(np.diff(times)) == [40] * 9
    assert all(near(written[index][-8, 8 * index + 8], (30, 190, 50), 30) for index in range(10))
    assert videos.tone_in(result)[0] - times[0] / 1000 == pytest.approx(0.1, abs=0.025)


@pytest.mark.skipif(not shutil.which("ffprobe"), reason="needs ffprobe")
def test_another_program_reads_the_same_times_and_tags(model, tmp_path):
    video = videos.write(tmp_path / "a.mp4", times=TIMES, sound="aac", tags=BT709)
    model.save(video, tmp_path / "b.mp4", output="overlay")
    command = ["ffprobe", "-v", "error", "-of", "json", "-show_streams", "-show_frames"]
    found = json.loads(subprocess.check_output([*command, tmp_path / "b.mp4"]))
    frames = [frame for frame in found["frames"] if frame["media_type"] == "video"]
    assert [round(1000 * float(frame["pts_time"])) for frame in frames] == TIMES
    picture, sound = found["streams"]
    assert (picture["codec_name"], picture["pix_fmt"], sound["codec_name"]) == (
        "h264",
        "yuv420p",
        "aac",
    )
    assert {picture[tag] for tag in ("color_space", "color_primaries", "color_transfer")} == {
        "bt709"
    }


@pytest.mark.parametrize("tags", [{}, BT709 | {"color_range": 1}, BT709 | {"color_range": 2}])
@pytest.mark.parametrize("height", [64, 720])
def test_colours_follow_the_sources_matrix_and_range(model, tmp_path, tags, height):
    video = videos.write(tmp_path / "a.mp4", [scene(0, 96, height)], tags=tags)
    assert near(shown(model, video)[0][32, 48], RED, 3)
    model.save(video, tmp_path / "b.mp4", **AS_IT_IS)
    assert near(videos.read(tmp_path / "b.mp4")[1][0][32, 48], RED, 5)


@pytest.mark.parametrize("degrees", [0, 90, 180, -90])
@pytest.mark.parametrize("mirrored", [False, True])
def test_frames_are_upright(model, tmp_path, degrees, mirrored):
    video = videos.write(tmp_path / "a.mov", [scene()], "png", "rgb24", turn=(degrees, mirrored))
    wanted = np.rot90(scene(), degrees // 90)
    assert np.array_equal(shown(model, video)[0], wanted[:, ::-1] if mirrored else wanted)


@pytest.mark.parametrize(
    ("aspect", "shape"), [(Fraction(4, 3), (64, 128)), (Fraction(1, 2), (128, 96))]
)
def test_pixels_become_square(model, tmp_path, aspect, shape):
    video = videos.write(tmp_path / "a.mp4", tags={"sample_aspect_ratio": aspect})
    assert next(model.frames(video)).mask.shape == shape


# BT.2408 gives the signals of 26, 203 and 1,000 nits, and BT.2390's formulas then give the levels.
@pytest.mark.parametrize(
    ("transfer", "signals"), [(18, (0.38, 0.75, 1)), (16, (0.38, 0.58, 0.752))]
)
def test_hdr_becomes_sdr(model, tmp_path, transfer, signals):
    greys = [np.full((64, 96, 3), round(65535 * signal), np.uint16) for signal in (0, *signals)]
    tags = {"colorspace": 9, "color_primaries": 9, "color_trc": transfer}
    video = videos.write(tmp_path / "a.mkv", greys, "ffv1", "yuv420p10le", tags=tags)
    assert near([picture[32, 48] for picture in shown(model, video)], [[0], [108], [230], [255]], 3)
    model.save(video, tmp_path / "b.mp4", **AS_IT_IS)
    with videos.opened(tmp_path / "b.mp4") as file:
        written = file.streams.video[0].codec_context
        assert {tag: getattr(written, tag) for tag in BT709} == BT709


@pytest.mark.parametrize(
    ("name", "codec", "pixels"),
    [("a.webm", "libvpx-vp9", "yuva420p"), ("a.mov", "prores_ks", "yuva444p10le")],
)
@pytest.mark.parametrize("form", ["webm", "mov", "mkv"])
def test_a_cutout_keeps_the_sources_alpha(model, tmp_path, name, codec, pixels, form):
    alpha = np.tile(np.linspace(0, 255, 96).astype(np.uint8), (64, 1))
    picture = np.dstack([np.full((64, 96, 3), RED, np.uint8), alpha])
    video = videos.write(tmp_path / name, [picture] * 2, codec, pixels)
    model.save(video, tmp_path / f"b.{form}", output="cutout", classes="red")
    assert near(videos.read(tmp_path / f"b.{form}", "rgba")[1][1][..., 3], alpha, 5)


def test_a_backdrop_is_that_of_a_photo(model, tmp_path):
    pictures = [scene(index) for index in range(5)]
    video = videos.write(tmp_path / "a.mkv", pictures, "ffv1", "bgr0")
    Image.fromarray(clouds(300, 100)).save(tmp_path / "beach.png")
    options = {"output": "cutout", "classes": "green", "background_image": tmp_path / "beach.png"}
    model.save(video, tmp_path / "b.mkv", **options)
    wanted = [model.segment(picture, **options).cutout for picture in pictures]
    assert np.array_equal(videos.read(tmp_path / "b.mkv")[1], wanted)


def test_a_callers_backdrop_is_not_painted_on(model):
    backdrop = np.zeros((64, 96, 3), np.uint8)
    list(model.frames([scene()], output="cutout", classes="green", background_image=backdrop))
    assert not backdrop.any()


def test_smoothing_follows_the_order_of_the_frames(model, tmp_path):
    pictures = [clouds(96, 64, seed) for seed in range(8)]
    video = videos.write(tmp_path / "a.mkv", pictures, "ffv1", "bgr0")
    wanted = model.segment(pictures[0], output="probabilities").probabilities
    results = model.frames(video, output="probabilities", smooth=0.6)
    for picture, result in zip(pictures, results, strict=True):
        wanted = 0.6 * wanted + 0.4 * model.segment(picture, output="probabilities").probabilities
        assert np.abs(result.probabilities - wanted).max() < 1e-3


@pytest.mark.parametrize(
    ("name", "options", "words"),
    [
        ("b.mp4", {}, "lossy"),
        ("b.webm", {}, "lossy"),
        ("b.mov", {}, "lossy"),
        ("b.png", {}, "format=mkv or jsonl"),
        ("b.geojson", {}, "format=jsonl"),
        ("b.mp4", {"output": "cutout"}, "cannot be transparent"),
        ("b.mkv", {"output": "probabilities"}, "one class"),
    ],
)
def test_a_format_that_cannot_hold_the_result_is_refused(model, tmp_path, name, options, words):
    video = videos.write(tmp_path / "a.mp4")
    with pytest.raises(segserve.SegserveError, match=words):
        model.save(video, tmp_path / name, **options)
    assert list(tmp_path.iterdir()) == [video]


def test_a_prompted_model_is_refused(tmp_path):
    model = segserve.load(FIXTURES / "hf-sam")
    with pytest.raises(segserve.SegserveError, match="prompted"):
        model.save(videos.write(tmp_path / "a.mp4"), tmp_path / "b.mkv", points=[1, 1])
