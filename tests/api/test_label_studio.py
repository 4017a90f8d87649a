"""Label Studio's ML back end, against a stand-in for Label Studio on loopback."""

import asyncio
import base64
import shutil
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from parts.graphs import Net
from parts.instances import FIXTURES, answers, copied, iou, mask_of, photo_of
from parts.label_studio import (
    LEGACY,
    PERSONAL,
    MockStudio,
    decode_brush,
    labelling_xml,
    region_mask,
    turned,
)
from parts.pictures import encode, flag, noise
from parts.server import Server, wait_for
from segserve.api.label_studio.files import TaskFiles
from segserve.api.label_studio.regions import brush_rle
from segserve.errors import SegserveError
from segserve.geometry import Size
from segserve.settings import Settings

KEY = "key:with a colon"
COLOURS = ["red", "green", "blue"]
SHAPES = ["circle", "square", "triangle"]
FLAG, WIDE = "/data/upload/1/flag.png", "/data/upload/1/wide.png"
IMAGE, IDS = flag()


@pytest.fixture(scope="module")
def running_studio():
    mock = MockStudio()
    yield mock
    mock.stop()


@pytest.fixture
def studio(running_studio):
    running_studio.files = {FLAG: encode(IMAGE), WIDE: photo_of("yolo-seg")}
    running_studio.redirects, running_studio.requests = {}, []
    running_studio.personal, running_studio.expires_at_once = PERSONAL, False
    return running_studio


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    Net().mix().save(root / "rgb", labels=COLOURS)
    Net().mix().save(root / "multi", labels=COLOURS, scores="multilabel")
    Net().mix().argmax().save(root / "street", labels=["traffic_light", "car, auto", "Bus"])
    (root / "things").symlink_to(FIXTURES / "yolo-seg")
    copied("hf-sam", root / "sam")
    decoder = root / "sam/prompt_encoder_mask_decoder.onnx"
    decoder.unlink()
    shutil.copy(root / "sam/extra/decoder_with_boxes.onnx", decoder)
    return root


@pytest.fixture(scope="module")
def backend(models, running_studio):
    """With no queue, a batch would be refused if it held a place beside its own image's."""
    flags = ["--threads", 1, "--max-queue", 0, "--max-upload-mb", 2, "--max-response-mb", 0.5]
    flags += ["--label-studio-url", running_studio.url, "--log-level", "debug", "--no-optimize"]
    secrets = {"SEGSERVE_API_KEY": KEY, "SEGSERVE_LABEL_STUDIO_TOKEN": PERSONAL}
    server = Server(models, *flags, env=secrets)
    server.http.headers["X-API-Key"] = KEY
    yield server
    assert "secret" not in server.log and "PRIVATE" not in server.log
    server.stop()


def post(backend, model, xml, *data, clicks=None):
    tasks = [
        {"id": number, "data": {"image": item} if isinstance(item, str) else item}
        for number, item in enumerate(data, 1)
    ]
    params = {"context": clicks and {"result": clicks}}
    body = {"tasks": tasks, "label_config": xml, "project": "1.1", "params": params}
    return backend.post(f"/label-studio/{model}/predict", json=body)


def regions(backend, model, xml, data=FLAG, clicks=None):
    reply = post(backend, model, xml, data, clicks=clicks)
    assert reply.status_code == 200, reply.text
    return reply.json()["results"][0]["result"]


def setup(backend, model, xml, **more):
    return backend.post(f"/label-studio/{model}/setup", json={"schema": xml, **more})


def labels_of(found):
    return [region["value"][region["type"]][0] for region in found]


def assert_refused(reply, status, *words):
    assert reply.status_code == status, reply.text
    assert "secret" not in reply.text and "PRIVATE" not in reply.text
    for word in words:
        assert word in reply.json()["error"]


def click(x, y, label="circle", **more):
    """At a pixel of the wide photo."""
    value = {"x": x / 6.41, "y": y / 4.27, "width": 0.23, "keypointlabels": [label]}
    return {"type": "keypointlabels", "to_name": "image", "value": value, **more}


def fetch(studio, address, token=LEGACY, url=None):
    async def run():
        given = Settings.read(label_studio_url=url or studio.url, label_studio_token=token)
        async with TaskFiles(given) as files:
            return await files.fetch(address, 7, lambda size: asyncio.sleep(0))

    return asyncio.run(run())


def test_our_reader_of_brushes_reads_what_label_studios_sdk_wrote():
    recorded = [0, 0, 0, 24, 57, 27, 252, 96, 19, 255, 206, 1, 31, 248]
    assert decode_brush(recorded).tolist() == np.repeat([0, 255, 255, 0, 0, 255], 4).tolist()


@settings(max_examples=25)
@given(arrays(bool, array_shapes(min_dims=2, max_dims=2, max_side=6)), st.data())
def test_brush_holds_the_mask_wherever_it_lies(crop, data):
    left, top, right, bottom = (data.draw(st.sampled_from([0, 1, 150])) for _ in range(4))
    whole = np.pad(crop, ((top, bottom), (left, right)))
    work = SimpleNamespace(reserving=nullcontext)
    rle = brush_rle(crop.view(np.uint8), left, top, Size(*whole.shape[::-1]), work)
    assert np.array_equal(decode_brush(rle), np.repeat(whole * 255, 4))


def test_with_no_url_every_route_names_the_setting(server):
    for route in ("health", "versions"):
        assert_refused(server.get(f"/label-studio/rgb/{route}"), 422, "label_studio_url")
    for route in ("setup", "predict", "webhook"):
        assert_refused(server.post(f"/label-studio/rgb/{route}", json={}), 422, "label_studio_url")


def test_basic_password_is_the_key_and_only_the_webhook_needs_none(backend):
    health = "/label-studio/rgb/health"
    no_key = {"X-API-Key": ""}
    assert backend.get(health, headers=no_key, auth=("any", KEY)).json() == {"status": "UP"}
    assert_refused(backend.get(health, headers=no_key, auth=(KEY, "wrong")), 401, "Basic")
    assert_refused(backend.get(health, headers=no_key | {"Authorization": "Basic ?a"}), 401)
    assert_refused(backend.post("/label-studio/rgb/predict", headers=no_key, json={}), 401)
    event = {"action": "ANNOTATION_CREATED"}
    assert backend.post("/label-studio/rgb/webhook", headers=no_key, json=event).is_success


def test_model_version_holds_the_fingerprint_on_every_route(backend, studio):
    xml = labelling_xml(COLOURS)
    version = setup(backend, "rgb", xml).json()["model_version"]
    assert backend.model("rgb")["fingerprint"] in version
    assert backend.get("/label-studio/rgb/versions").json() == {"versions": [version]}
    assert post(backend, "rgb", xml, FLAG).json()["results"][0]["model_version"] == version
    assert_refused(backend.get("/label-studio/rbg/health"), 404, "rbg")


@pytest.mark.parametrize("model", ["rgb", "multi"])
@pytest.mark.parametrize("tag", ["BrushLabels", "PolygonLabels"])
def test_each_class_is_drawn_under_the_projects_name_for_it(backend, studio, model, tag):
    labels = ["RED", 'value="Sky" alias="s" predicted_values="blue"']
    found = regions(backend, model, labelling_xml(labels, tag))
    masks = dict(zip(labels_of(found), map(region_mask, found), strict=True))
    assert masks.keys() == {"RED", "s"}
    assert np.array_equal(masks["RED"], IDS == 0) and np.array_equal(masks["s"], IDS == 2)
    assert {(r["from_name"], r["to_name"], r["type"]) for r in found} == {
        ("mask", "image", tag.lower())
    }
    assert all(0.5 < region["score"] <= 1 for region in found)


def test_instances_are_the_frameworks_own(backend, studio):
    found = regions(backend, "things", labelling_xml(SHAPES), WIDE)
    theirs = sorted(answers("yolo-seg", "wide"), key=lambda item: -item["score"])
    assert labels_of(found) == [SHAPES[item["category_id"]] for item in theirs]
    for region, item in zip(found, theirs, strict=True):
        assert iou(region_mask(region), mask_of(item)) > 0.99
        assert region["score"] == pytest.approx(item["score"], abs=1e-3)
    between = (theirs[1]["score"] + theirs[2]["score"]) / 2
    strict = labelling_xml(SHAPES, attributes=f'model_score_threshold="{between}"')
    assert len(regions(backend, "things", strict, WIDE)) == 2


@pytest.mark.parametrize("tag", ["BrushLabels", "PolygonLabels"])
def test_regions_of_a_roi_lie_where_they_are_in_the_image(backend, studio, tag):
    (region,) = regions(backend, "rgb", labelling_xml(["green"], tag, 'model_roi="8,4,50,40"'))
    expected = np.zeros_like(IDS, bool)
    expected[4:32, 8:32] = True
    assert np.array_equal(region_mask(region), expected)


@pytest.mark.parametrize("form", ["JPEG", "PNG"])
def test_regions_are_on_the_upright_photo(backend, studio, form):
    studio.files[FLAG] = turned(IMAGE, form)
    (region,) = regions(backend, "rgb", labelling_xml(["green"]))
    assert iou(region_mask(region), np.rot90(IDS == 1, -1)) > 0.95


@pytest.mark.parametrize(("form", "by"), [("WEBP", "exif"), ("JPEG", "xmp"), ("PNG", "last chunk")])
def test_photo_that_chromium_would_not_turn_is_refused(backend, studio, form, by):
    studio.files[FLAG] = turned(IMAGE, form, by)
    assert_refused(post(backend, "rgb", labelling_xml(COLOURS), FLAG), 422, "Chromium", "upright")


def test_every_image_of_a_task_is_labelled(backend, studio):
    studio.files["/data/upload/1/turned.png"] = encode(np.rot90(IMAGE))
    xml = """
    <?xml version="1.0" encoding="UTF-8"?>
    <View>
      <!-- A list, and a nested key. -->
      <Style>.a &gt; b { color: red }</Style>
      <View><image name="pages" valueList="$pages"/><Image name="back" value="$files.sides[1]"/></View>
      <brushlabels name="a" toname="pages"><View><Label value="green"/></View></brushlabels>
      <Polygon name="b" toName="back"/><Labels name="c" toName="back"><Label value="blue"/></Labels>
    </View>"""
    data = {"pages": [FLAG, "/data/upload/1/turned.png"], "files": {"sides": [None, FLAG]}}
    first, second, polygon, label = regions(backend, "rgb", xml, data)
    assert (first["item_index"], second["item_index"]) == (0, 1)
    assert np.array_equal(region_mask(second), np.rot90(IDS == 1))
    assert (polygon["type"], polygon["from_name"], polygon["to_name"]) == ("polygon", "b", "back")
    assert (label["id"], label["from_name"], labels_of([label])) == (polygon["id"], "c", ["blue"])
    assert len({first["id"], second["id"], polygon["id"]}) == 3


def test_a_class_goes_to_the_first_control_that_lists_it(backend, studio):
    polygons = '<PolygonLabels name="p" toName="image"><Label value="red"/><Label value="blue"/>'
    polygons += "</PolygonLabels>"
    data = {"$undefined$": FLAG}
    found = regions(backend, "rgb", labelling_xml(["red"], more=polygons), data)
    assert ([r["from_name"] for r in found], labels_of(found)) == (["mask", "p"], ["red", "blue"])
    skipped = labelling_xml(["red"], attributes='model_skip="true"', more=polygons)
    assert [region["from_name"] for region in regions(backend, "rgb", skipped)] == ["p", "p"]


def test_names_match_as_people_write_them(backend, studio):
    labels = ["Traffic Light", 'value="V" predicted_values="car, auto"', "bus", "Pothole"]
    xml = labelling_xml([*labels, 'value="Busy" predicted_values=""'])
    assert labels_of(regions(backend, "street", xml)) == ["Traffic Light", "V", "bus"]
    (warning,) = setup(backend, "street", xml, extra_params="{}").json()["warnings"]
    assert "Pothole" in warning and "Busy" not in warning


@pytest.mark.parametrize(
    ("xml", "words"),
    [
        (labelling_xml(["cat", "dog"]), ['"cat" matches no class', "red, green, blue"]),
        (labelling_xml(["red", "gren"]), ['"gren" matches no class', 'mean "green"']),
        (labelling_xml(["red", 'value="a" predicted_values="blue,pink"']), ['"pink"']),
        (labelling_xml([f'value="{n}" predicted_values="red"' for n in "ab"]), ["two labels"]),
        (labelling_xml([], attributes='value="$labels"'), ["no <Label>"]),
        (labelling_xml(COLOURS, "RectangleLabels"), ["<BrushLabels>"]),
        (labelling_xml(COLOURS, attributes='model_path="a.pt"'), ["model_path", "model_min_area"]),
        (labelling_xml(COLOURS, attributes='model_size="model"'), ["model_size"]),
        (labelling_xml(COLOURS, attributes='model_score_threshold="50"'), ["threshold", "50"]),
        ("<View><Image></View>", ["cannot be read"]),
        ('<!DOCTYPE a [<!ENTITY b "c">]><View/>', ["entities"]),
    ],
)
def test_xml_that_cannot_work_is_refused_with_its_cause(backend, studio, xml, words):
    assert_refused(setup(backend, "rgb", xml), 422, *words)
    assert_refused(post(backend, "rgb", xml, FLAG), 422, *words)
    assert not studio.requests


def test_setup_refuses_extra_params_and_logs_why(backend):
    reply = setup(backend, "rgb", labelling_xml(COLOURS), extra_params='{"min_score": 0.4}')
    assert_refused(reply, 422, "extra_params", "model_score_threshold", "predicted_values")
    wait_for(lambda: "extra_params is not read" in backend.log)


def test_clicks_give_the_mask_of_those_pixels_under_their_label(backend, studio):
    clicks = [click(243, 213, "Square"), click(500, 340, "Square", is_positive=False)]
    (region,) = regions(backend, "sam", labelling_xml(SHAPES), WIDE, clicks)
    expected = backend.result(
        studio.files[WIDE], "sam", output="mask", points="243,213", negative_points="500,340"
    )
    assert expected.any() and iou(region_mask(region), expected == 1) > 0.999
    assert labels_of([region]) == ["square"]


def test_each_box_keeps_its_label_and_a_turned_one_its_place(backend, studio):
    upright = {"x": 160 / 6.41, "y": 136 / 4.27, "width": 160 / 6.41, "height": 120 / 4.27}
    turned = {"x": 320 / 6.41, "y": 136 / 4.27, "width": 120 / 6.41, "height": 160 / 4.27}
    boxes = [
        {"type": "rectanglelabels", "value": upright | {"rectanglelabels": ["circle"]}},
        {"type": "rectangle", "id": "b", "value": turned | {"rotation": 90}},
        {"type": "labels", "id": "b", "value": turned | {"labels": ["square"]}},
    ]
    found = regions(backend, "sam", labelling_xml(SHAPES), WIDE, boxes)
    expected = backend.result(studio.files[WIDE], "sam", output="mask", boxes="160,136,160,120")
    assert labels_of(found) == ["circle", "square"]
    assert all(iou(region_mask(region), expected == 1) > 0.999 for region in found)


def test_prompted_model_draws_nothing_unasked_and_names_a_stray_label(backend, studio):
    xml = labelling_xml(SHAPES)
    assert regions(backend, "sam", xml, WIDE) == []
    assert regions(backend, "sam", xml, WIDE, [click(9, 9, is_positive=False)]) == []
    assert_refused(post(backend, "sam", xml, WIDE, clicks=[click(9, 9, "dog")]), 422, '"dog"')
    assert not studio.requests


def test_grid_pre_labels_with_a_prompted_model_and_leaves_clicks_alone(backend, studio):
    options = 'model_grid="2" model_min_stability="0" model_score_threshold="0"'
    xml = labelling_xml(["thing"], attributes=options)
    expected = backend.result(studio.files[WIDE], "sam", grid=2, min_stability=0, min_score=0)
    count = len(expected["instances"])
    assert count and labels_of(regions(backend, "sam", xml, WIDE)) == ["thing"] * count
    assert len(regions(backend, "sam", xml, WIDE, [click(243, 213, "thing")])) == 1


def test_a_task_that_fails_gets_its_cause_and_harms_no_other(backend, studio):
    studio.files["/data/upload/1/text.png"] = b"PRIVATE words"
    studio.files["/data/upload/1/cut.png"] = encode(noise(64, 64))[:2000]
    studio.files["/data/upload/1/huge.png"] = bytes(3 << 20)
    bad = [f"/data/upload/1/{name}.png" for name in ("gone", "text", "cut", "huge")]
    reply = post(backend, "rgb", labelling_xml(COLOURS), bad[0], FLAG, *bad[1:], {"a": 1}, FLAG)
    gone, first, text, cut, huge, keyless, last = reply.json()["results"]
    assert len(first["result"]) == len(last["result"]) == 3
    causes = ["404", "not an image", "damaged", "max_upload_mb", 'no "image"']
    for failed, cause in zip([gone, text, cut, huge, keyless], causes, strict=True):
        assert cause in failed["error"] and "result" not in failed
    assert "PRIVATE" not in reply.text and "task 1: " in backend.log
    assert_refused(post(backend, "rgb", labelling_xml(COLOURS), bad[0]), 502, "gone.png", "404")
    wait_for(lambda: backend.metric("segserve_reserved_bytes") == 0)


def test_too_large_a_batch_gets_one_result_so_that_it_comes_task_by_task(backend, studio):
    reply = post(backend, "rgb", labelling_xml(COLOURS), *[FLAG] * 1000)
    assert len(reply.json()["results"]) == 1 and studio.paths.count(FLAG) == 1


def test_earlier_predictions_in_a_task_may_be_long(backend, studio):
    task = {"id": 1, "data": {"image": FLAG}, "predictions": [{"rle": [1] * 300_000}]}
    body = {"tasks": [task], "label_config": labelling_xml(COLOURS)}
    assert backend.post("/label-studio/rgb/predict", json=body).json()["results"][0]["result"]
    assert_refused(backend.post("/label-studio/rgb/predict", json={"tasks": 1}), 400, "tasks")


def test_wrong_token_is_named_once_for_the_batch(backend, studio):
    studio.personal = "another"
    reply = post(backend, "rgb", labelling_xml(COLOURS), FLAG, FLAG)
    assert_refused(reply, 502, "refuses label_studio_token")
    assert studio.paths == ["/api/token/refresh/"]


def test_access_token_is_bought_once_and_again_when_it_runs_out(backend, studio):
    post(backend, "rgb", labelling_xml(COLOURS), FLAG, FLAG)
    assert studio.paths == ["/api/token/refresh/", FLAG, FLAG]
    studio.expires_at_once = True
    results = post(backend, "rgb", labelling_xml(COLOURS), FLAG, FLAG).json()["results"]
    assert [len(entry["result"]) for entry in results] == [3, 3]


@pytest.mark.parametrize(("token", "cause"), [("wrong", "refuses"), (None, "needs")])
def test_wrong_or_missing_legacy_token_is_named(studio, token, cause):
    with pytest.raises(SegserveError, match=f"{cause} label_studio_token"):
        fetch(studio, FLAG, token)


@pytest.mark.parametrize(
    ("address", "path"),
    [
        ("{url}/data/upload/1/a.png?x=1#y", "/data/upload/1/a.png"),
        ("/data/upload/2/../1/./a b é.png", "/data/upload/1/a%20b%20%C3%A9.png"),
        ("upload/1/a..png", "/data/upload/1/a..png"),
        ("/data/local-files/?d=a%20b/c%2Bd%26.png", "/data/local-files/?d=a%20b/c%2Bd%26.png"),
        ("/data/local-files?d=a.png", "/data/local-files?d=a.png"),
        (
            "/storage-data/uploaded/?filepath=upload/1/a",
            "/storage-data/uploaded/?filepath=upload/1/a",
        ),
        ("s3://b/a.png", f"/tasks/7/resolve/?fileuri={base64.b64encode(b's3://b/a.png').decode()}"),
    ],
)
def test_each_kind_of_task_file_is_fetched(studio, address, path):
    studio.files[path] = b"found"
    assert fetch(studio, address.format(url=studio.url)) == b"found"


def test_label_studio_may_live_under_a_path(studio):
    studio.files["/ls/data/upload/a.png"] = b"found"
    for address in ("/data/upload/a.png", "/ls/data/upload/a.png"):
        assert fetch(studio, address, PERSONAL, f"{studio.url}/ls/") == b"found"
    assert all(path.startswith("/ls/") for path in studio.paths)


@pytest.fixture
def other():
    mock = MockStudio()
    yield mock
    mock.stop()


def test_no_other_origin_or_path_is_opened_even_by_a_redirect(backend, studio, other):
    here, there = (mock.url.removeprefix("http://") for mock in (studio, other))
    addresses = [
        f"{other.url}{FLAG}",
        f"//{there}{FLAG}",
        f"http://{here}@{there}{FLAG}",
        f"https://{here}{FLAG}",
        f"file://{FLAG}",
        "/api/projects/",
        "/data/export/1.json",
        "/data/upload/../../api/projects/",
        "/data/upload/%2e%2e/%2E%2E/api/projects/",
        "/data/upload/%252e%252e/%252e%252e/api/projects/",
        "/data/upload/..%2f..%2fapi/projects/",
        "/data/upload/..%5c..%5capi/projects/",
        "/data/upload/..;/..;/api/projects/",
        "/data/local-files/?d=../secrets.png",
        "/storage-data/uploaded/?filepath=avatars/a.png",
        "/api/projects/?x=/data/upload/a.png",
    ]
    direct = post(backend, "rgb", labelling_xml(COLOURS), FLAG, *addresses).json()["results"]
    assert [entry.get("code") for entry in direct] == [None] + ["invalid_option"] * len(addresses)
    studio.redirects = {f"/data/upload/{n}": to for n, to in enumerate([FLAG, *addresses])}
    led = post(backend, "rgb", labelling_xml(COLOURS), *studio.redirects).json()["results"]
    assert led[0]["result"] and all("redirects" in entry["error"] for entry in led[1:])
    assert set(studio.paths) == {"/api/token/refresh/", FLAG, *studio.redirects}
    setup(backend, "rgb", labelling_xml(COLOURS), hostname=other.url, access_token="a")
    assert not other.requests


def test_proxy_of_the_environment_never_sees_the_token(studio, other, monkeypatch):
    monkeypatch.setenv("http_proxy", other.url)
    monkeypatch.setenv("no_proxy", "")
    assert fetch(studio, FLAG) == studio.files[FLAG] and not other.requests


def test_endless_redirects_and_a_stopped_server_are_named(studio, other):
    studio.redirects[FLAG] = FLAG
    with pytest.raises(SegserveError, match="over 5 times"):
        fetch(studio, FLAG)
    other.stop()
    with pytest.raises(SegserveError, match=r"cannot be reached .* label_studio_url"):
        fetch(other, FLAG)


@pytest.mark.parametrize(
    ("attributes", "status", "words"),
    [
        ('model_stride="100"', 422, "stride applies only with tile"),
        ('model_tile="64" model_stride="100"', 422, "would skip pixels"),
        ('model_classes="cirle"', 422, "unknown class"),
        ('model_classes="square"', 422, "nothing would be drawn"),
        ('model_tile="256" model_roi="100,100,300,300" model_classes="circle"', 200, "things@"),
    ],
)
def test_setup_checks_the_options_together(backend, attributes, status, words):
    xml = labelling_xml(["circle"], "PolygonLabels", attributes)
    reply = setup(backend, "things", xml)
    assert reply.status_code == status and words in reply.text, reply.text
