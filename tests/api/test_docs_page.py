"""/docs, in real Chromium and Firefox."""

import io
import json

import numpy as np
import pytest

from parts import PORTRAIT
from parts.graphs import Net
from parts.pictures import clouds, encode, flag
from parts.server import wait_for

pytest_plugins = ["parts.browser"]
pytestmark = pytest.mark.tools
IMAGE, IDS = flag()
REPLY, BODY = ".live-responses-table", "textarea.body-param__text"
JSON, FILE = "application/json", "application/octet-stream"


@pytest.fixture
def photo(tmp_path):
    (path := tmp_path / "photo.png").write_bytes(encode(IMAGE))
    return path


def open_route(page, path, body_type=None):
    if page.all(".opblock.is-open"):
        page.click(".opblock.is-open .opblock-summary-control")
        wait_for(lambda: not page.all("button.execute"))
    page.click(f".opblock-summary-path[data-path='{path}']")
    page.find("button.execute")
    if body_type:
        page.choose(".body-param-content-type select", body_type)


def field(name):
    return f"[data-param-name='{name}'] :is(input, select)"


def execute(page):
    page.click("button.execute")
    return wait_for(lambda: page.text(f"{REPLY} tbody .response-col_status"), 30).split()[0]


def fill(page, name, text):
    page.type(field(name), text)
    # Swagger UI takes in what was typed after a pause.
    taken = (
        "return JSON.stringify(ui.getState().getIn(['spec', 'meta']) ?? '').includes(arguments[0])"
    )
    wait_for(lambda: page.run(taken, json.dumps(text)), 30)


def test_every_example_runs_untouched(page, serve, mixed, tmp_path):
    for name in ("first", "道路 1"):
        Net().mix().save(tmp_path / name)
    # Label Studio's routes need an address. Their examples have no tasks, so nothing is fetched.
    server = serve(tmp_path, "--default-model", "道路 1", "--label-studio-url", mixed.url)
    paths = server.get("/openapi.json").json()["paths"]
    page.open(f"{server.url}/docs")
    for path in paths:
        open_route(page, path, JSON if path == "/segment" else None)
        assert execute(page) == "200", path
    assert len(paths) >= 20 and server.metric("segserve_requests_total", model="道路 1") >= 5


def test_examples_name_a_model_once_the_key_is_given(page, serve, tmp_path):
    Net().mix().save(tmp_path / "mine")
    page.open(f"{serve(tmp_path, '--api-key', 'sesame').url}/docs")
    open_route(page, "/hf/{name}")
    assert execute(page) == "401"
    page.click("button.authorize")
    page.type(".auth-container input", "sesame")
    page.click(".auth-container button.authorize")
    page.click(".auth-container button.btn-done")
    wait_for(lambda: page.value(field("name")) == "mine", 30)
    open_route(page, "/fd/{name}")
    assert page.value(field("name")) == "mine" and execute(page) == "200"


def test_mixed_store_gives_a_mask_which_goes_when_the_next_request_is_refused(page, mixed):
    page.open(f"{mixed.url}/docs")
    for path in ("/hf/{name}", "/fd/{name}", "/v2/models/{name}/infer"):
        open_route(page, path)
        assert execute(page) == "200", path
    open_route(page, "/segment")
    page.upload("input[type=file]", PORTRAIT / "astronaut.jpg")
    assert execute(page) == "200"
    wait_for(lambda: page.find(f"{REPLY} img").get_property("naturalWidth") == 512)
    fill(page, "threshold", "2")
    page.click("button.execute")
    page.sees(".validation-errors", "threshold")
    assert not page.all(f"{REPLY}, .curl-command")


def test_reset_forgets_the_backdrop_and_the_options(page, mixed, photo):
    page.open(f"{mixed.url}/docs")
    open_route(page, "/segment")
    page.upload("[data-property-name=image] input", photo)
    page.upload("[data-property-name=background_image] input[type=file]", photo)
    page.choose(field("output"), "cutout")
    fill(page, "model", "rgb")
    fill(page, "roi", "0,0,4,4")
    assert execute(page) == "200" and "background_image=@" in page.text(".curl-command")
    page.click("button.reset")
    wait_for(lambda: not page.value(field("roi")) and not page.text(REPLY), 30)
    page.upload("[data-property-name=image] input", photo)
    assert execute(page) == "200"
    command = page.text(".curl-command")
    assert "/segment?model=portrait'" in command and "background_image=@" not in command


def test_json_body_may_name_the_model_and_the_query_the_format(page, mixed):
    page.open(f"{mixed.url}/docs")
    open_route(page, "/segment", JSON)
    page.type(BODY, json.dumps(json.loads(page.value(BODY)) | {"model": "yolo-seg"}))
    page.choose(field("format"), "npy")
    assert execute(page) == "200"
    page.sees(REPLY, "instances.npy")


def test_phone_shows_the_file_first_and_nothing_spills(page, mixed):
    page.resize(360, 640)
    page.open(f"{mixed.url}/docs")
    open_route(page, "/segment")
    ((left, top, width, _),) = page.boxes(".opblock.is-open")
    assert page.boxes("input[type=file]")[0][1] - top < 500
    assert page.boxes("button.execute")[0][1] - top < 1200
    parts = page.boxes(".opblock.is-open :is(.response > td, input, button)")
    assert all(x + across <= left + width for x, _, across, _ in parts)
    assert page.run("return document.documentElement.scrollWidth") <= 360
    text = page.text(".opblock.is-open")
    for words in ("1 + the index", "Only for prompted models", "top left corner", "jsonl"):
        assert words in text


def test_downloaded_npy_loads(page, server, photo):
    page.open(f"{server.url}/docs")
    open_route(page, "/segment")
    fill(page, "model", "rgb")
    page.choose(field("format"), "npy")
    page.upload("input[type=file]", photo)
    assert execute(page) == "200"
    name, content = page.download(f"{REPLY} a[download]")
    assert name == "mask.npy" and (np.load(io.BytesIO(content)) == IDS).all()


def test_long_json_is_offered_as_a_file(page, serve, photo):
    photo.write_bytes(encode(clouds(800, 600)))
    page.open(f"{serve(PORTRAIT).url}/docs")
    open_route(page, "/segment")
    page.choose(field("output"), "probabilities")
    page.choose(field("encoding"), "array")
    page.upload("input[type=file]", photo)
    assert execute(page) == "200" and len(page.text(REPLY)) < 2000
    data = json.loads(page.download(f"{REPLY} a[download]")[1])["data"]
    assert np.array(data).shape == (2, 600, 800)


def test_json_example_is_whole_after_a_form_and_after_reset(page, server, photo):
    content = server.get("/openapi.json").json()["paths"]["/segment"]["post"]["requestBody"]
    example = content["content"][JSON]["example"]
    page.open(f"{server.url}/docs")
    open_route(page, "/segment")
    page.upload("input[type=file]", photo)
    page.choose(".body-param-content-type select", JSON)
    assert json.loads(page.value(BODY)) == example
    # The defaults that the fields show must not contradict the body.
    page.type(BODY, json.dumps(example | {"output": "polygons"}))
    assert page.value(field("encoding")) and execute(page) == "200"
    page.sees(REPLY, "FeatureCollection")
    page.click("button.reset")
    wait_for(lambda: json.loads(page.value(BODY)) == example, 30)


@pytest.mark.parametrize("body_type", ["multipart/form-data", FILE])
def test_reset_asks_for_a_file_again(page, server, photo, body_type):
    page.open(f"{server.url}/docs")
    open_route(page, "/segment", body_type)
    page.upload("input[type=file]", photo)
    page.click("button.reset")
    page.click("button.execute")
    assert not page.value("input[type=file]") and not page.all(".curl-command")
    page.upload("input[type=file]", photo)
    assert execute(page) == "200" and "photo.png" in page.text(".curl-command")


def test_v2_takes_a_file_with_its_header(page, server, photo):
    page.open(f"{server.url}/docs")
    open_route(page, "/v2/models/{name}/infer", FILE)
    fill(page, "name", "rgb")
    fill(page, "Inference-Header-Content-Length", "0")
    page.upload("input[type=file]", photo)
    assert execute(page) == "200"
    assert page.download(f"{REPLY} a[download]")[1].endswith(IDS.tobytes())


def test_authorizing_keeps_the_form(page, serve, tmp_path, photo):
    for name in ("first", "mine"):
        Net().mix().save(tmp_path / "store" / name)
    server = serve(tmp_path / "store", "--api-key", "sesame")
    page.open(f"{server.url}/docs/")
    open_route(page, "/segment")
    fill(page, "model", "mine")
    page.upload("input[type=file]", photo)
    assert execute(page) == "401"
    page.click("button.authorize")
    page.type(".auth-container input", "sesame")
    page.click(".auth-container button.authorize")
    page.click(".auth-container button.btn-done")
    wait_for(
        lambda: page.run("return JSON.stringify(ui.getState().getIn(['spec', 'meta']))").count(
            "first"
        )
    )
    page.click("button.execute")
    page.sees(f"{REPLY} tbody .response-col_status", "200")
    assert "model=mine" in page.text(".curl-command") and "photo.png" in page.text(".curl-command")
    page.click("button.reset")
    page.click("button.execute")
    page.sees("[role=alert]", "image is required")
    wait_for(lambda: not page.text(REPLY))
