"""The try-it page and /docs, in real Chromium."""

import json
import shutil
import subprocess

import pytest

from parts import PORTRAIT
from parts.pictures import b64, encode, flag
from parts.proxy import haproxy
from parts.server import cli

pytestmark = pytest.mark.tools
IMAGE, IDS = flag(300, 200)
PHOTO = {"name": "it's mine.png", "mimeType": "image/png", "buffer": encode(IMAGE)}
QUIET = ["--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
QUIET += ["--disable-component-update", "--disable-sync"]


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET)


@pytest.fixture
def page(browser):
    page, faults = browser.new_page(permissions=["clipboard-read", "clipboard-write"]), []
    page.on("pageerror", lambda error: faults.append(error))
    page.on("dialog", lambda dialog: faults.append(dialog.message))
    page.on(
        "request",
        lambda r: "//127.0.0.1:" in r.url or r.url.startswith("data:") or faults.append(r.url),
    )
    yield page
    page.close()
    assert not faults


def segment(page, server, model):
    page.goto(server.url)
    page.select_option("#model", model)
    page.set_input_files("#file", PHOTO)
    page.wait_for_selector("#legend li")


def test_guess_at_the_preprocessing_is_shown(page, serve, tmp_path):
    cli("add", shutil.copy(PORTRAIT / "model.onnx", tmp_path / "bare.onnx"), cwd=tmp_path)
    page.goto(serve(cwd=tmp_path).url)
    assert "is a guess" in page.wait_for_selector("#notes li").inner_text()


def test_mask_legend_pointer_opacity_and_timings(page, server):
    segment(page, server, "rgb")
    assert page.locator("#legend").inner_text().split() == [
        "red",
        "58.3%",
        "blue",
        "25.0%",
        "green",
        "16.7%",
    ]
    drawn = page.evaluate("() => [...mask.getContext('2d').getImageData(0, 0, 300, 200).data]")
    colors = [[128, 0, 0, 255], [0, 128, 0, 255], [128, 128, 0, 255]]
    assert drawn == [value for i in IDS.ravel() for value in colors[i]]
    page.hover("#mask", position={"x": 20, "y": 20})
    assert page.inner_text("#pointer") == "green (id 1)"
    page.fill("#opacity", "20")
    assert page.evaluate("() => getComputedStyle(mask).opacity") == "0.2"
    assert "infer" in page.inner_text("#timings")


def test_download_and_the_copied_command_give_the_same_file(page, server, tmp_path):
    segment(page, server, "道路 1")
    page.select_option("#output", label="Polygons (GeoJSON)")
    with page.expect_download() as download:
        page.click("#download")
    page.click("#copy")
    (tmp_path / PHOTO["name"]).write_bytes(PHOTO["buffer"])
    subprocess.run(
        page.evaluate("() => navigator.clipboard.readText()"), shell=True, cwd=tmp_path, check=True
    )
    saved = download.value.path().read_text()
    assert (
        saved == (tmp_path / "polygons.geojson").read_text()
        and len(json.loads(saved)["features"]) == 3
    )


def test_class_names_stay_text_and_failures_are_in_words(page, server):
    segment(page, server, "道路 1")
    assert "<img src=x onerror=alert(1)>" in page.inner_text("#legend")
    assert "adaptive pooling" in page.inner_text("#failures")
    page.set_input_files("#file", PHOTO | {"buffer": b"text"})
    assert "not an image" in page.wait_for_selector("#error").inner_text()


@pytest.mark.parametrize(
    "event",
    [
        "new DragEvent('drop', {dataTransfer: data})",
        "new ClipboardEvent('paste', {clipboardData: data})",
    ],
)
def test_photo_can_be_dropped_or_pasted(page, server, event):
    page.goto(server.url)
    page.select_option("#model", "rgb")
    page.evaluate(
        f"""text => {{
            const data = new DataTransfer();
            data.items.add(new File([Uint8Array.from(atob(text), c => c.charCodeAt())], "a.png"));
            document.dispatchEvent({event});
        }}""",
        b64(PHOTO["buffer"]),
    )
    assert "red" in page.wait_for_selector("#legend li").inner_text()


def test_phone_with_a_key_under_a_path_prefix(page, serve, tmp_path):
    server = serve(PORTRAIT, "--api-key", "sesame")
    rules = [
        "http-request deny unless { path_beg /ml/seg/ }",
        r"http-request replace-path /ml/seg(.*) \1",
    ]
    with haproxy(tmp_path, *rules, f"server one 127.0.0.1:{server.port}") as url:
        page.set_viewport_size({"width": 360, "height": 700})
        page.goto(f"{url}/ml/seg/")
        assert "API key" in page.wait_for_selector("#error").inner_text()
        page.fill("#key", "sesame")
        page.press("#key", "Enter")
        page.click("#sample")
        page.wait_for_selector("#legend >> text=person")
        assert page.evaluate("() => document.documentElement.scrollWidth") <= 360
        assert "sesame" not in page.inner_text("#curl")

        page.goto(f"{url}/ml/seg/docs")
        page.click("text=Readiness >> nth=0")
        with page.expect_response(f"{url}/ml/seg/readyz") as reply:
            page.click("button.execute")
        assert reply.value.status == 200


def test_docs_uploads_a_photo_and_shows_the_mask(page, serve):
    server = serve(PORTRAIT)
    page.goto(f"{server.url}/docs")
    page.click("text=Segment an image >> nth=0")
    page.set_input_files("input[type=file]", PORTRAIT / "astronaut.jpg")
    with page.expect_response("**/segment*") as reply:
        page.click("button.execute")
    page.wait_for_selector(".live-responses-table img")
    assert reply.value.status == 200
    assert page.evaluate(
        "() => document.querySelector('.live-responses-table img').decode().then(() => 1)"
    )
