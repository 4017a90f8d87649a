"""The try-it page, in real Chromium and Firefox."""

import json
import os
import shutil
import subprocess

import numpy as np
import pillow_heif
import pytest
from PIL import ExifTags, Image

from parts import PORTRAIT
from parts.graphs import Net
from parts.pictures import b64, clouds, decode, encode, flag
from parts.proxy import haproxy
from parts.server import wait_for

pytest_plugins = ["parts.browser"]
pytestmark = pytest.mark.tools
IMAGE, IDS = flag(300, 200)
COLORS = np.array([[128, 0, 0], [0, 128, 0], [128, 128, 0]])
LEFT, RIGHT, HOME = "\ue012", "\ue014", "\ue011"


@pytest.fixture
def photo(tmp_path):
    (path := tmp_path / "it's mine.png").write_bytes(encode(IMAGE))
    return path


def run_copied(page, folder, **variables):
    page.click("#copy")
    page.sees("#done", "Copied")
    environment = {"PATH": os.environ["PATH"], **variables}
    return subprocess.run(
        page.clipboard(), shell=True, cwd=folder, env=environment, capture_output=True, text=True
    )


def wait_for_polls(page):
    count = "return performance.getEntriesByName(new URL('models', location).href).length"
    before = page.run(count)
    wait_for(lambda: page.run(count) >= before + 2)


def drawn_mask(page):
    return page.canvas("#mask")[..., :3]


def test_what_a_folder_leaves_open_is_shown(page, serve, tmp_path):
    shutil.copy(PORTRAIT / "model.onnx", tmp_path)
    (tmp_path / "deploy.yaml").write_text("Deploy: {model: model.onnx}")
    page.open(serve(tmp_path).url)
    page.sees("#notes", "lists no transforms")


def test_mask_legend_pointer_opacity_and_timings(page, server, photo):
    page.segment(server, "rgb", photo)
    assert page.text("#legend").split() == ["red", "58.3%", "blue", "25.0%", "green", "16.7%"]
    assert (drawn_mask(page) == COLORS[IDS]).all()
    page.gesture("#mask", (0.07, 0.1))
    page.sees("#pointer", "green (id 1)")
    page.find("#opacity").send_keys(LEFT * 20)
    assert page.run("return getComputedStyle(mask).opacity") == "0.2"
    assert "infer" in page.text("#timings")


def turned(pixels, form, **options):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    return encode(np.rot90(pixels), form, exif=exif, **options)


def check_photo_on_screen(page, server, path, upright):
    page.segment(server, "rgb", path)
    page.find("#opacity").send_keys(HOME)
    # At its own size and on whole pixels, the screenshot is not resampled.
    place = f"position: fixed; left: 0; top: 0; z-index: 2; width: {upright.shape[1]}px"
    page.run("document.body.append(picture); picture.style.cssText += arguments[0]", place)
    decoded = server.result(path.read_bytes(), "rgb", output="overlay", opacity=0)
    assert (page.screenshot("#picture") == decoded).all() and (decoded == upright).all()


@pytest.mark.parametrize(
    "save",
    [
        lambda pixels: encode(pixels, "TIFF"),
        lambda pixels: turned(pixels, "WEBP", lossless=True),
        lambda pixels: turned(pixels, "PNG"),
    ],
    ids=["tiff", "turned webp", "turned png"],
)
def test_photo_on_screen_is_what_the_server_decoded(page, server, tmp_path, save):
    (path := tmp_path / "photo").write_bytes(save(upright := clouds(300, 200)))
    check_photo_on_screen(page, server, path, upright)


@pytest.mark.outside
def test_heic_photo_is_on_screen(page, server, outside):
    path = outside / "images/heic/hopper.heif"
    check_photo_on_screen(page, server, path, np.array(pillow_heif.open_heif(path).to_pillow()))


def test_large_photo_is_shown_too(page, server, tmp_path):
    (path := tmp_path / "large.png").write_bytes(encode(flag(3000, 2000)[0]))
    page.segment(server, "rgb", path)
    assert page.run("return [photo.hidden, photo.naturalWidth]") == [False, 3000]
    assert (drawn_mask(page) == COLORS[flag(2048, 1366)[1]]).all(-1).mean() > 0.998


def test_every_output_downloads_what_its_copied_command_gives(page, server, photo):
    page.segment(server, "portrait", photo)
    page.set_option("min_area", "9")
    page.choose("[name=connectivity]", "8: sides and corners")
    labels = [option.text for option in page.all("#output option")]
    assert len(labels) == 15
    for label in labels:
        page.choose("#output", label)
        name, content = page.download("#download")
        page.sees("#done", f"Downloaded {name}")
        assert run_copied(page, photo.parent).returncode == 0
        assert (photo.parent / name).read_bytes() == content, label


def test_downloaded_npy_loads(page, server, photo):
    page.segment(server, "道路 1", photo)
    page.choose("#output", "Mask (npy)")
    name, _ = page.download("#download")
    assert (np.load(page.downloads / name) == IDS).all()


def test_overlay_file_follows_the_slider(page, server, photo):
    page.segment(server, "rgb", photo)
    page.choose("#output", "Overlay (PNG)")
    page.find("#opacity").send_keys(RIGHT * 35)
    overlay = decode(page.download("#download")[1])
    assert np.abs(overlay - (0.25 * IMAGE + 0.75 * COLORS[IDS])).max() <= 1


def test_options_reach_the_picture_and_the_file(page, server, photo):
    page.segment(server, "rgb", photo)
    page.set_option("roi", "50,60,120,130")
    page.sees("#status", "120 × 130")
    assert (drawn_mask(page) == COLORS[IDS[60:190, 50:170]]).all()
    assert page.run("return [photo.naturalWidth, photo.naturalHeight]") == [120, 130]
    page.set_option("min_area", "2500")  # The region holds 2000 green pixels.
    wait_for(lambda: page.text("#legend").split()[::2] == ["red", "blue"])
    page.choose("#output", "Regions (JSON)")
    regions = json.loads(page.download("#download")[1])["regions"]
    assert sorted(region["pixels"] for region in regions) == [120 * 40, 120 * 90]


def test_each_output_shows_only_its_own_options(page, server, photo):
    page.segment(server, "道路 1", photo)
    assert not page.text("#output-options label")
    page.choose("#output", "Cut-out (PNG)")
    page.type("[name=background]", "#102030")
    assert tuple(decode(page.download("#download")[1])[0, -1, :3]) != (255, 0, 0)
    page.choose("#output", "Polygons (GeoJSON)")
    page.type("[name=simplify]", "2")
    assert "simplify=2" in page.text("#curl") and "background" not in page.text("#curl")


def test_refusal_is_shown_until_its_fix_is_given(page, server, tmp_path):
    (path := tmp_path / "camera.png").write_bytes(encode(IDS.astype(np.uint16) * 2000))
    page.segment(server, "rgb", path, sees=("body", "range=0,4095"))
    page.set_option("range", "0,4095")
    wait_for(lambda: "×" in page.text("#status"))


def test_copied_command_needs_no_sample_and_names_the_keys_variable(page, serve, tmp_path):
    page.open(serve(PORTRAIT, "--api-key", "sesame").url)
    page.sees("#error", "needs an API key")
    page.type("#key", "sesame\n")
    page.click("#sample")
    page.sees("#legend", "person")
    assert "SEGSERVE_API_KEY" in page.text("#needs") and "sesame" not in page.text("#curl")
    unset, wrong = run_copied(page, tmp_path), run_copied(page, tmp_path, SEGSERVE_API_KEY="no")
    assert unset.returncode and "SEGSERVE_API_KEY" in unset.stderr
    assert wrong.returncode and "401" in wrong.stderr and not list(tmp_path.iterdir())
    assert run_copied(page, tmp_path, SEGSERVE_API_KEY="sesame").returncode == 0
    assert decode((tmp_path / "mask-astronaut.png").read_bytes()).shape == (512, 512)


def test_copied_command_fails_and_saves_nothing_where_the_photo_is_not(page, server, photo):
    page.segment(server, "rgb", photo)
    photo.unlink()
    assert run_copied(page, photo.parent).returncode and not list(photo.parent.iterdir())


def test_right_key_after_wrong_ones_runs_the_waiting_photo(page, serve, photo):
    page.open(serve(PORTRAIT, "--api-key", "sésame").url)
    page.sees("#error", "needs an API key")
    page.upload("#file", photo)
    page.sees("#status", "waiting")
    page.type("#key", "“sesame”\n")
    page.sees("#error", "key is wrong. It holds “")
    page.type("#key", "sésame\n")
    page.sees("#status", "300 × 200")
    assert not page.text("#error, #login")


def test_page_follows_the_store_and_its_default_model(page, serve, tmp_path, photo):
    store = tmp_path / "store"
    for name in ("a", "b", "c"):
        Net().mix().save(store / name)
    (store / "c/model.onnx").write_text("cut")
    page.open(serve(store, "--default-model", "b").url)
    page.sees("#failures", "c failed to load")
    assert page.value("#model") == "b"
    page.upload("#file", photo)
    page.sees("#status", "×")
    page.gesture("#mask", (0.07, 0.1))
    page.sees("#pointer", "(id 1)")

    Net().mix().save(store / "b", labels=["rot", "grün", "blau"])
    Net().mix().save(store / "c")
    Net().mix().save(store / "d")
    shutil.rmtree(store / "a")
    page.sees("#legend", "grün")
    names = "return [...model.options].map((option) => option.text)"
    wait_for(lambda: page.run(names) == ["b", "c", "d"] and not page.text("#failures"))
    assert page.text("#pointer") in ("grün (id 1)", "Point to see a class")


def test_poll_leaves_an_error_alone_and_notices_a_dead_server(page, serve, photo):
    photo.write_text("text")
    server = serve(PORTRAIT)
    page.open(server.url)
    page.upload("#file", photo)
    page.sees("#error", "not an image")
    wait_for_polls(page)
    server.process.terminate()
    page.sees("#failures", "cannot be reached")
    assert "not an image" in page.text("#error")


def test_slider_and_mask_agree_after_back(page, server, photo):
    page.segment(server, "rgb", photo)
    page.find("#opacity").send_keys(RIGHT * 50)
    page.run("addEventListener('unload', () => {})")  # This keeps the page out of the cache.
    page.click("header a")
    page.find(".opblock")
    page.driver.back()
    page.upload("#file", photo)
    page.sees("#status", "×")
    assert float(page.run("return mask.style.opacity")) == int(page.value("#opacity")) / 100


def test_class_names_stay_text_and_failures_are_in_words(page, server, photo):
    page.segment(server, "道路 1", photo)
    assert "<img src=x onerror=alert(1)>" in page.text("#legend")
    assert "adaptive pooling" in page.text("#failures")
    page.set_option("roi", "<b>")
    page.sees("#error", "<b>")
    assert not page.text("#legend")


def test_moved_file_is_not_blamed_on_the_server(page, server, photo):
    page.segment(server, "rgb", photo)
    photo.rename(photo.with_name("elsewhere.png"))
    page.click("#download")
    page.sees("#output-error", "moved or changed")


@pytest.mark.parametrize("browser", ["chromium"], indirect=True, scope="module")
def test_dropped_folder_is_called_a_folder(page, server, tmp_path):
    page.open(server.url)
    page.choose("#model", "rgb")
    # Only Chromium's own protocol can drag from the desktop.
    dragged = {"items": [], "files": [str(tmp_path)], "dragOperationsMask": 1}
    for step in ("dragEnter", "dragOver", "drop"):
        event = {"type": step, "x": 200, "y": 200, "data": dragged}
        page.driver.execute_cdp_cmd("Input.dispatchDragEvent", event)
    page.sees("#error", "is a folder")


@pytest.mark.parametrize(("event", "field"), [("drop", "dataTransfer"), ("paste", "clipboardData")])
def test_photo_can_be_dropped_or_pasted(page, server, event, field):
    page.open(server.url)
    page.choose("#model", "rgb")
    page.run(
        """const [event, field, text] = arguments, data = new DataTransfer();
        data.items.add(new File([Uint8Array.from(atob(text), (c) => c.charCodeAt())], "a.png"));
        document.dispatchEvent(Object.assign(new Event(event), { [field]: data }));""",
        *(event, field, b64(encode(IMAGE))),
    )
    page.sees("#legend", "red")


def test_phone_under_a_path_prefix(page, serve, tmp_path):
    (path := tmp_path / f"{'long' * 50}.png").write_bytes(encode(IMAGE))
    rules = [
        "http-request deny unless { path_beg /ml/seg/ }",
        r"http-request replace-path /ml/seg(.*) \1",
        f"server one 127.0.0.1:{serve(PORTRAIT).port}",
    ]
    with haproxy(tmp_path, *rules) as url:
        page.resize(360, 640)
        page.open(f"{url}/ml/seg/")
        page.upload("#file", path)
        page.sees("#status", "×")
        page.choose("#output", "Polygons (GeoJSON)")
        page.choose("[name=crs]", "longitude, latitude")
        page.click("#download")
        page.sees("#output-error", "crs")
        assert page.on_screen("#output-error")
        assert page.run("return document.documentElement.scrollWidth") <= 360

        page.open(f"{url}/ml/seg/docs")
        page.click("[data-path='/readyz']")
        page.click("button.execute")
        page.sees(".live-responses-table", '"ok"')


def test_cutout_is_previewed_follows_min_area_and_spares_the_photo(page, server, tmp_path):
    (path := tmp_path / "cutout.png").write_bytes(
        original := (PORTRAIT / "astronaut.jpg").read_bytes()
    )
    page.segment(server, "portrait", path)
    page.choose("#output", "Cut-out (PNG)")
    wait_for(lambda: page.run("return !preview.hidden && preview.naturalWidth") == 512)
    assert run_copied(page, tmp_path).returncode == 0 and path.read_bytes() == original
    assert len(np.unique(decode(page.download("#download")[1])[..., 3])) > 2
    page.set_option("min_area", "50")
    page.sees("summary", "min_area=50")
    assert set(np.unique(decode(page.download("#download")[1])[..., 3])) == {0, 255}
    page.choose("#output", "Probabilities (npy)")
    page.sees("#unused", "min_area does not apply")
    assert "size" in page.text("#output-options") and "classes" in page.text("#options")


def test_refused_command_prints_the_reason_and_download_is_disabled(page, server, photo):
    page.segment(server, "rgb", photo)
    page.set_option("roi", "abc")
    page.sees("#error", "roi")
    assert "[" not in page.text("#error") and not page.find("#download").is_enabled()
    ran = run_copied(page, photo.parent)
    assert (
        ran.returncode
        and "invalid_option" in ran.stderr
        and list(photo.parent.iterdir()) == [photo]
    )


def test_pixels_under_transparency_stay_hidden(page, server, tmp_path):
    alpha = np.where(np.arange(300) < 150, 255, 0) * np.ones((200, 1))
    pixels = np.dstack([np.full((200, 300, 3), (255, 0, 0)), alpha]).astype(np.uint8)
    (path := tmp_path / "a.webp").write_bytes(encode(pixels, "WEBP", lossless=True, exact=True))
    page.segment(server, "rgb", path)

    def saturation(half):
        shown = np.ptp(page.screenshot("#picture"), axis=2)
        return np.array_split(shown, 2, axis=1)[half][10:-10, 10:-10]

    wait_for(lambda: saturation(1).max() == 0)
    assert saturation(0).min() > 100


def test_removed_model_is_noted_and_a_photo_waits_for_the_server(page, serve, tmp_path, photo):
    for name in "ab":
        Net().mix().save(tmp_path / "store" / name)
    page.segment(serve(tmp_path / "store"), "b", photo)
    shutil.rmtree(tmp_path / "store/b")
    page.sees("#replaced", "b is no longer served, so a is chosen")
    page.run("window.up = fetch; window.fetch = () => Promise.reject(new TypeError())")
    page.upload("#file", photo)
    page.sees("#error", "cannot be reached")
    page.run("window.fetch = up")
    page.sees("#status", "×")
    assert not page.text("#error")


def test_picture_behind_a_cutout_reaches_the_stage_the_file_and_the_command(page, mixed, photo):
    backdrop = photo.with_name('a, "b";c.png')
    backdrop.write_bytes(encode(np.full((8, 8, 3), (10, 200, 250), np.uint8)))
    page.segment(mixed, "rgb", photo)
    page.set_option("classes", "1")
    page.choose("#output", "Cut-out (PNG)")
    page.click("[name=threshold]")
    page.type("[name=background]", "transparent")
    assert not decode(page.download("#download")[1])[IDS != 1].any()
    page.upload("[name=background_image]", backdrop)
    wait_for(lambda: (page.screenshot("#picture")[-20, -20] == (10, 200, 250)).all())
    name, content = page.download("#download")
    assert (decode(content) == np.where(IDS[..., None] == 1, IMAGE, (10, 200, 250))).all()
    assert run_copied(page, photo.parent).returncode == 0
    assert (photo.parent / name).read_bytes() == content
    page.type("[name=background]", "blur")
    assert "background=blur" in page.text("#curl") and "background_image" not in page.text("#curl")


@pytest.mark.parametrize("window", [(1100, 900), (360, 640)], ids=["desktop", "phone"])
def test_no_reply_moves_a_control_or_outlives_its_photo(page, mixed, photo, window):
    def layout():
        places = np.array(page.boxes("main :is(button, select, summary, #stage):not(#login *)"))
        return (places[:, :2] - page.boxes("body")[0][:2]).round()[places[:, 2] > 0].tolist()

    page.resize(*window)
    page.open(mixed.url)
    page.choose("#output", "Cut-out (PNG)")
    assert page.value("#model") == "portrait"
    empty = layout()
    page.click("#sample")
    wait_for(lambda: page.run("return !preview.hidden"))
    assert layout() == empty
    page.type("[name=background]", "no colour\n")
    page.sees("#output-error", "CSS colour")
    assert layout() == empty and page.on_screen("#output-error")
    page.type("[name=background]", "navy")
    assert tuple(decode(page.download("#download")[1])[0, -1]) == (0, 0, 128)
    wait_for(lambda: page.run("return !preview.hidden"))
    photo.write_text("text")
    page.upload("#file", photo)
    page.sees("#error", "not an image")
    assert layout() == empty and page.on_screen("#error")
    assert not page.text("#result, #done, #pointer").strip() and not page.text("#picture *")
    assert not page.find("#preview").is_displayed() and not page.find("#photo").is_displayed()
    page.click("#dismiss")
    assert not page.text("#alerts").strip()


def test_tiny_photo_is_enlarged_and_one_class_is_singular(page, mixed, photo):
    photo.write_bytes(encode(flag(12, 8)[0]))
    page.segment(mixed, "things", photo)
    ((_, _, width, height),) = page.boxes("#photo")
    assert width > 600 and width / height == pytest.approx(1.5, abs=0.01)
    assert page.text("#about").startswith("1 class,")
