"""The recipes of docs/labelling.md, with the real Label Studio, Chromium and CVAT's SDK."""

import io
import json
import os
import re
import shutil
import socket
import subprocess
from contextlib import suppress
from types import SimpleNamespace

import httpx
import numpy as np
import pytest
from PIL import Image

from parts import ROOT
from parts.browser import Browser
from parts.graphs import Net
from parts.instances import FIXTURES, answers, iou, mask_of, photo_of
from parts.label_studio import labelling_xml, region_mask, turned
from parts.pictures import encode, flag
from parts.server import Server, wait_for

pytestmark = [pytest.mark.label_studio, pytest.mark.timeout(900)]
KEY, USER, PASSWORD = "the-api-key", "user@example.com", "password-123"
SHAPES = ["circle", "square", "triangle"]
_CALLS_NOBODY = {
    "COLLECT_ANALYTICS": "false",
    "LATEST_VERSION_CHECK": "false",
    "SENTRY_DSN": "",
    "FRONTEND_SENTRY_DSN": "",
    "AWS_EC2_METADATA_DISABLED": "true",
}


def recipe(language):
    return re.search(rf"```{language}\n(.*?)```", (ROOT / "docs/labelling.md").read_text(), re.S)[1]


class Studio:
    """A client of Label Studio, logged in as its user."""

    def __init__(self, url):
        self.url = url
        self.http = httpx.Client(base_url=url, timeout=300, trust_env=False)

    def is_up(self):
        with suppress(httpx.TransportError):
            return self.http.get("/health").is_success

    def log_in(self):
        self.http.get("/user/login/")
        form = {"email": USER, "password": PASSWORD}
        self.http.post("/user/login/", data=form, headers=self._csrf())
        self.token = self.post("/api/token/")["token"]

    def _csrf(self):
        return {"X-CSRFToken": self.http.cookies["csrftoken"]}

    def get(self, path, **query):
        reply = self.http.get(path, params=query)
        assert reply.is_success, reply.text
        return reply.json()

    def post(self, path, **arguments):
        reply = self.http.post(path, headers=self._csrf(), **arguments)
        assert reply.is_success, reply.text
        return reply.json()

    def project(self, xml, files):
        project = self.post("/api/projects/", json={"title": "test", "label_config": xml})["id"]
        for name, content in files.items():
            self.post(f"/api/projects/{project}/import", files={name: (name, content)})
        return project

    def connect(self, project, backend, model, password=KEY):
        body = {"project": project, "title": model, "url": f"{backend.url}/label-studio/{model}"}
        body |= {"auth_method": "BASIC_AUTH", "basic_auth_user": "any", "basic_auth_pass": password}
        reply = self.http.post(
            "/api/ml/", json=body | {"is_interactive": True}, headers=self._csrf()
        )
        # It saves a back end on loopback, and then refuses to add the webhook, which is not needed.
        assert reply.is_success or "reserved network address" in reply.text, reply.text
        (saved,) = self.get("/api/ml/", project=project)
        assert self.get(f"/api/ml/{saved['id']}")["state"] == "CO"

    def tasks(self, project):
        listed = self.get("/api/tasks/", project=project, fields="all")["tasks"]
        return sorted(listed, key=lambda task: task["id"])

    def pre_label(self, project):
        """Each task's predictions."""
        action = f"/api/dm/actions?id=retrieve_tasks_predictions&project={project}"
        self.post(action, json={"selectedItems": {"all": True, "excluded": []}})
        return [task["predictions"] for task in self.tasks(project)]


@pytest.fixture(scope="module")
def studio(tmp_path_factory):
    """Its first start takes minutes, unless TEST_LABEL_STUDIO_DATA names a data folder to copy."""
    program = shutil.which("label-studio")
    assert program, "label-studio is not on PATH; .ci/full shows how to install it"
    folder = tmp_path_factory.mktemp("studio")
    if "TEST_LABEL_STUDIO_DATA" in os.environ:
        shutil.copytree(os.environ["TEST_LABEL_STUDIO_DATA"], folder, dirs_exist_ok=True)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [
        program,
        "start",
        "--no-browser",
        "--internal-host",
        "127.0.0.1",
        "--port",
        str(port),
    ]
    command += ["--data-dir", folder, "--username", USER, "--password", PASSWORD]
    files = {"LOCAL_FILES_SERVING_ENABLED": "true", "LOCAL_FILES_DOCUMENT_ROOT": str(FIXTURES)}
    environment = os.environ | _CALLS_NOBODY | files | {"ML_BLOCK_LOCAL_IP": "false"}
    # A busy machine may take over its usual second to answer a check.
    environment |= {"ML_TIMEOUT_HEALTH": "30", "ML_TIMEOUT_SETUP": "30"}
    with (folder / "log").open("w") as log:
        process = subprocess.Popen(command, env=environment, stdout=log, stderr=log)
    try:
        client = Studio(f"http://127.0.0.1:{port}")
        wait_for(lambda: process.poll() is not None or client.is_up(), 600)
        assert process.poll() is None, (folder / "log").read_text()
        client.log_in()
        yield client
    finally:
        process.kill()
        process.wait()


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    Net().mix().save(root / "rgb", labels=["red", "green", "blue"])
    Net().mix().save(root / "multi", labels=["red", "green", "blue"], scores="multilabel")
    (root / "things").symlink_to(FIXTURES / "yolo-seg")
    (root / "sam").symlink_to(FIXTURES / "hf-sam")
    return root


def start_backend(start, models, studio, token):
    secrets = {"SEGSERVE_API_KEY": KEY, "SEGSERVE_LABEL_STUDIO_TOKEN": token}
    flags = ["--label-studio-url", studio.url, "--log-level", "debug", "--no-optimize"]
    server = start(models, *flags, env=secrets)
    server.http.headers["X-API-Key"] = KEY
    return server


@pytest.fixture(scope="module")
def backend(models, studio):
    server = start_backend(Server, models, studio, studio.token)
    yield server
    server.stop()
    assert studio.token not in server.log and "eyJ" not in server.log


@pytest.fixture(scope="module")
def chromium(studio, tmp_path_factory):
    browser = Browser("chromium", tmp_path_factory.mktemp("downloads"))
    # The pages would call other hosts, and have Label Studio download its tips.
    browser.driver.execute_cdp_cmd("Network.enable", {})
    browser.driver.execute_cdp_cmd(
        "Network.setBlockedURLs", {"urls": ["https://*", "*heidi-tips*"]}
    )
    browser.resize(1200, 820)
    # The cookies come first, since any reply to an earlier request would replace the session.
    for name, value in studio.http.cookies.items():
        cookie = {"name": name, "value": value, "url": studio.url}
        browser.driver.execute_cdp_cmd("Network.setCookie", cookie)
    browser.open(f"{studio.url}/health")
    yield browser
    browser.driver.quit()


def sdk_mask(region):
    """A brush, as Label Studio's own SDK decodes it."""
    python = os.path.join(os.path.dirname(os.path.realpath(shutil.which("label-studio"))), "python")
    code = (
        "import sys; from label_studio_sdk.converter.brush import decode_rle;"
        "sys.stdout.buffer.write(decode_rle(sys.stdin.buffer.read()))"
    )
    rle = bytes(region["value"]["rle"])
    done = subprocess.run([python, "-c", code], input=rle, capture_output=True, check=True)
    shape = region["original_height"], region["original_width"], 4
    return np.frombuffer(done.stdout, np.uint8).reshape(shape)[..., 3] == 255


def test_project_is_pre_labelled_but_for_the_task_that_fails(studio, backend):
    names = ["wide", "tall"]
    project = studio.project(recipe("xml"), {f"{n}.png": photo_of("yolo-seg", n) for n in names})
    storage = {"project": project, "path": str(FIXTURES / "yolo-seg/photos")}
    studio.post("/api/storages/localfiles/", json=storage)
    local = [{"image": f"/data/local-files/?d=yolo-seg/photos/{n}.png"} for n in ("small", "gone")]
    studio.post(f"/api/projects/{project}/import", json=local)
    studio.connect(project, backend, "things")
    studio.pre_label(project)
    *predicted, failed = studio.pre_label(project)  # The second time adds none.

    assert not failed and "answers 404 for the image" in backend.log
    for name, (prediction,) in zip([*names, "small"], predicted, strict=True):
        theirs = [item for item in answers("yolo-seg", name) if item["score"] > 0.5]
        theirs.sort(key=lambda item: -item["score"])
        for region, item in zip(prediction["result"], theirs, strict=True):
            assert region["value"]["brushlabels"] == [
                "Angular" if item["category_id"] else "Circle"
            ]
            assert iou(region_mask(region), mask_of(item)) > 0.99
    assert np.array_equal(sdk_mask(region), region_mask(region))


@pytest.mark.parametrize("tag", ["Polygon", "Brush"])
def test_label_studio_takes_regions_whose_labels_are_in_another_tag(studio, backend, tag):
    labels = '<Labels name="l" toName="image"><Label value="Leaf" alias="green"/></Labels>'
    project = studio.project(labelling_xml([], tag, more=labels), {"a.png": encode(flag()[0])})
    studio.connect(project, backend, "rgb")
    ((prediction,),) = studio.pre_label(project)
    shape, label = prediction["result"]
    assert np.array_equal(region_mask(shape), flag()[1] == 1)
    assert label["value"]["labels"] == ["green"]


def test_wrong_key_or_label_stops_the_connection(studio, backend):
    project = studio.project(labelling_xml(["giraffe"]), {})
    with pytest.raises(AssertionError, match="authentication parameters"):
        studio.connect(project, backend, "things", "wrong")
    with pytest.raises(AssertionError, match="422"):
        studio.connect(project, backend, "things")
    assert re.search("giraffe.* matches no class", backend.log)


def test_legacy_token_is_named_until_the_organisation_allows_it(studio, models, serve):
    token = studio.get("/api/current-user/token")["token"]
    backend = start_backend(serve, models, studio, token)
    project = studio.project(
        labelling_xml(SHAPES, "PolygonLabels"), {"a.png": photo_of("yolo-seg")}
    )
    studio.connect(project, backend, "things")
    assert studio.pre_label(project) == [[]]
    assert "refuses label_studio_token" in backend.log
    allowed = {"api_tokens_enabled": True, "legacy_api_tokens_enabled": True}
    studio.post("/api/jwt/settings", json=allowed)
    ((prediction,),) = studio.pre_label(project)
    assert len(prediction["result"]) == len(answers("yolo-seg", "wide"))
    assert token not in backend.log


@pytest.mark.parametrize(
    ("form", "by"),
    [("JPEG", "exif"), ("PNG", "exif"), ("WEBP", "exif"), ("JPEG", "xmp"), ("PNG", "last chunk")],
)
def test_photo_is_labelled_only_if_the_browser_turns_it_too(studio, backend, chromium, form, by):
    photo = {f"a.{form.lower()}": turned(flag()[0], form, by)}
    project = studio.project(labelling_xml(["green"]), photo)
    studio.connect(project, backend, "rgb")
    (predictions,) = studio.pre_label(project)
    chromium.open(f"{studio.url}/health")
    address = studio.tasks(project)[0]["data"]["image"]
    show = "document.body.innerHTML = '<img>'; const i = document.images[0]; i.src = arguments[0];"
    chromium.run(f"{show} return i.decode()", address)
    shown = chromium.screenshot("img").argmax(axis=2) == 1
    if shown.shape == flag()[1].shape:
        assert not predictions and "Chromium ignores" in backend.log
    else:
        assert iou(region_mask(predictions[0]["result"][0]), shown) > 0.9


def test_click_in_the_browser_becomes_a_mask_with_its_label(studio, backend, chromium):
    from selenium.webdriver import ActionChains

    photo = photo_of("hf-sam")
    xml = recipe("xml").replace(' model_score_threshold="0.5"', "")
    project = studio.project(xml, {"wide.png": photo})
    studio.connect(project, backend, "sam")
    task = studio.tasks(project)[0]["id"]
    chromium.run("localStorage.autoAnnotation = localStorage.autoAcceptSuggestions = 'true'")
    chromium.open(f"{studio.url}/projects/{project}/data?task={task}")
    wait_for(lambda: chromium.all(".konvajs-content"), 120)
    chromium.click(".lsf-tool_smart")
    stage = chromium.find(".konvajs-content")
    across = (0.38 - 0.5) * stage.size["width"]
    actions = ActionChains(chromium.driver).send_keys("3")  # This is the clicks' first label.
    actions.move_to_element_with_offset(stage, across, 0).click().perform()
    wait_for(lambda: '"brushlabels"' in json.dumps(studio.get(f"/api/tasks/{task}/drafts")), 120)
    chromium.click("button[name=submit]")
    (annotation,) = wait_for(lambda: studio.tasks(project)[0]["annotations"])
    (region,) = [item for item in annotation["result"] if item["type"] == "brushlabels"]
    expected = backend.result(photo, "sam", output="mask", points=f"{0.38 * 641},{427 / 2}")
    assert region["value"]["brushlabels"] == ["Circle"]
    assert expected.any() and iou(region_mask(region), expected == 1) > 0.95


@pytest.mark.parametrize("model", ["things", "rgb", "multi"])
def test_cvat_function_gives_the_models_masks(models, model):
    from cvat_sdk.masks import decode_mask

    module = {}
    exec(recipe("python"), module)
    function = module["create"](model=str(models / model))
    if model == "things":
        photo = photo_of("yolo-seg")
        theirs = [item for item in answers("yolo-seg", "wide") if item["score"] >= 0.9]
        theirs.sort(key=lambda item: -item["score"])
        expected = [(SHAPES[item["category_id"]], mask_of(item)) for item in theirs]
    else:
        photo = encode(flag()[0])
        expected = [(name, flag()[1] == i) for i, name in enumerate(["red", "green", "blue"])]
    image = Image.open(io.BytesIO(photo))
    shapes = function.detect(SimpleNamespace(conf_threshold=0.9), image)
    names = {label.id: label.name for label in function.spec.labels}
    assert expected and [names[shape.label_id] for shape in shapes] == [n for n, _ in expected]
    for shape, (_, mask) in zip(shapes, expected, strict=True):
        ours = decode_mask(shape.points, image_width=image.width, image_height=image.height)
        assert iou(ours, mask) > 0.99
