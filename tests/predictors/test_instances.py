"""Instance models, against their frameworks' answers."""

import base64
import json
import shutil

import numpy as np
import onnx
import pytest
from onnxruntime.quantization import QuantType, quantize_dynamic
from pycocotools.coco import COCO

import segserve
from parts import dense
from parts.instances import (
    FIXTURES,
    answers,
    assert_same_instances,
    constant_outputs,
    copied,
    iou,
    mask_of,
    photo_of,
)
from parts.pictures import b64, clouds, decode, encode
from parts.rasters import UTM, geotiff, rasterised
from parts.server import Server, cli, refused

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:pycocotools")
YOLO, RCNN, QUERIES = "yolo-seg", "torchvision-maskrcnn", "hf-mask2former-instance"
MODELS = {name: (name, "", "expected") for name in (YOLO, "yolo-seg-nms", "yolo-seg-e2e", RCNN)}
MODELS["instance"] = QUERIES, "task: instance", "expected"
MODELS["panoptic"] = QUERIES, "task: panoptic", "expected-panoptic"
PHOTO = photo_of(YOLO)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    store = tmp_path_factory.mktemp("store")
    for name, (fixture, serve, _) in MODELS.items():
        copied(fixture, store / name, serve)
    copied(QUERIES, store / "unstated")
    running = Server(store)
    yield running
    running.stop()


@pytest.fixture(scope="module")
def found(server):
    return server.result(PHOTO, YOLO)["instances"]


@pytest.mark.parametrize("name", MODELS)
def test_instances_are_the_frameworks(server, name):
    fixture, _, folder = MODELS[name]
    assert server.model(name)["task"] == "instance"
    photos = sorted((FIXTURES / fixture / "photos").iterdir())
    assert len(photos) >= 3
    for photo in photos:
        options = {"min_score": 0} if name == RCNN else {}
        ours = server.result(photo.read_bytes(), name, **options)["instances"]
        assert_same_instances(ours, answers(fixture, photo.stem, folder))


def test_every_output_shows_the_same_instances(server, found):
    masks, ids = np.array([mask_of(item) for item in found]), [item["class_id"] for item in found]
    anywhere, best = masks.any(axis=0), masks.argmax(axis=0)
    for form in ("png", "npy"):
        assert (server.result(PHOTO, YOLO, format=form) == anywhere * (best + 1)).all()
    assert (
        server.result(PHOTO, YOLO, output="mask") == np.where(anywhere, np.take(ids, best), 3)
    ).all()
    assert (
        server.result(PHOTO, YOLO, output="mask", format="json")["classes"][-1]["name"]
        == "background"
    )
    assert (server.result(PHOTO, YOLO, output="cutout")[..., 3] == 255 * anywhere).all()
    overlay = server.result(PHOTO, YOLO, output="overlay", opacity=1)
    # Each instance has a colour, and the outlines add black.
    assert len(np.unique(overlay[anywhere], axis=0)) == len(found) + 1
    assert (overlay[~anywhere] == decode(PHOTO)[~anywhere]).all()
    features = server.result(PHOTO, YOLO, output="polygons")["features"]
    regions = server.result(PHOTO, YOLO, output="regions")["regions"]
    for item, mask, feature, region in zip(found, masks, features, regions, strict=True):
        assert ((rasterised({"features": [feature]}, mask.shape) != 255) == mask).all()
        assert [feature["properties"]["score"], region["score"]] == pytest.approx(
            [item["score"]] * 2, abs=1e-5
        )
        assert region["pixels"] == item["pixels"]


def test_options_drop_instances_and_keep_the_photos_coordinates(server, found):
    def listed(image=PHOTO, **options):
        return server.result(image, YOLO, **options)["instances"]

    score, area = found[2]["score"] - 1e-5, sorted(item["pixels"] for item in found)[3]
    assert listed(min_score=score) == found[:3] and listed(min_score=1) == []
    assert listed(min_area=area) == [item for item in found if item["pixels"] >= area]
    assert listed(classes="square") == [item for item in found if item["name"] == "square"]
    assert len(listed(iou=0.99)) > len(found)
    framed = encode(np.pad(decode(PHOTO), ((7, 0), (30, 5), (0, 0))))
    moved = listed(framed, roi="30,7,641,427")
    np.testing.assert_allclose(moved[0]["bbox"], np.add(found[0]["bbox"], [30, 7, 0, 0]), atol=2e-3)
    polygons = server.result(geotiff(decode(PHOTO)), YOLO, output="polygons")
    assert (
        (rasterised(polygons, (427, 641), UTM["transform"]) != 255)
        == sum(map(mask_of, found)).astype(bool)
    ).all()


@pytest.mark.parametrize(
    ("name", "option", "value"),
    [
        *(
            (YOLO, *pair)
            for pair in {
                "flip": "both",
                "scales": 2,
                "threshold": 0.3,
                "points": "1,1",
            }.items()
        ),
        (YOLO, "output", "probabilities"),
        (YOLO, "classes", "background"),
        (RCNN, "classes", "0,1"),
        ("yolo-seg-nms", "iou", 0.5),
        (RCNN, "iou", 0.5),
    ],
)
def test_option_that_does_not_apply_is_refused(server, name, option, value):
    refused(server.segment(PHOTO, name, **{option: value}), 422, "invalid_option", option)


def test_instance_checkpoint_is_not_served_as_semantic(server, tmp_path):
    refused(server.segment(photo_of(QUERIES), "unstated"), 422, "ambiguous_model", "task")
    assert "--task" in cli("add", FIXTURES / QUERIES, cwd=tmp_path, ok=False).stderr
    cli("add", FIXTURES / QUERIES, "--task", "panoptic", "--name", "m", cwd=tmp_path)
    assert (tmp_path / "model_store/m/serve.yaml").read_text() == "task: panoptic\n"


def test_size_flag_keeps_an_instance_checkpoints_answers(tmp_path):
    cli(
        "add",
        FIXTURES / QUERIES,
        "--task",
        "instance",
        "--size",
        "128x128",
        "--name",
        "m",
        cwd=tmp_path,
    )
    ours = segserve.load(tmp_path / "model_store/m").segment(photo_of(QUERIES)).instances
    assert_same_instances(ours, answers(QUERIES, "wide"))


def test_other_protocols(server, found):
    segments = server.post(f"/hf/{YOLO}", content=PHOTO).json()
    for segment, item in zip(segments, found, strict=True):
        assert (segment["label"], round(segment["score"], 6)) == (item["name"], item["score"])
        assert (decode(base64.b64decode(segment["mask"])) == 255 * mask_of(item)).all()
    tensor = {"name": "image", "shape": [1], "datatype": "BYTES", "data": [b64(PHOTO)]}
    (output,) = server.post(f"/v2/models/{YOLO}/infer", json={"inputs": [tensor]}).json()["outputs"]
    assert output["data"] == server.result(PHOTO, YOLO, output="mask").ravel().tolist()
    assert server.post(f"/fd/{YOLO}", json={"data": {"image": b64(PHOTO)}}).status_code == 422


def test_bare_mask_rcnn_is_added_as_it_is_and_python_lists_its_instances(tmp_path):
    shutil.copy(FIXTURES / RCNN / "model.onnx", tmp_path / "m.onnx")
    assert (
        "own preprocessing"
        in cli("add", "m.onnx", "--preset", "imagenet", cwd=tmp_path, ok=False).stderr
    )
    cli("add", "m.onnx", "--labels", "circle,square,triangle", cwd=tmp_path)
    result = segserve.load(tmp_path / "model_store/m").segment(photo_of(RCNN))
    assert_same_instances(result.instances, [a for a in answers(RCNN, "wide") if a["score"] > 0.5])
    assert result.classes[result.mask[0, 0]].name == "background"


def test_mask_rcnn_of_a_fixed_size_answers_in_the_photos_coordinates(tmp_path):
    """The photo is doubled, so that the graph is fed the very pixels of the framework's answers."""
    photo, model = decode(photo_of(RCNN)), onnx.load(FIXTURES / RCNN / "model.onnx")
    for side, length in zip(
        model.graph.input[0].type.tensor_type.shape.dim[1:], photo.shape[:2], strict=True
    ):
        side.dim_value = length
    onnx.save(model, tmp_path / "model.onnx")
    ours = segserve.load(tmp_path).segment(photo.repeat(2, 0).repeat(2, 1)).instances
    for mine, wanted in zip(
        ours, (a for a in answers(RCNN, "wide") if a["score"] > 0.5), strict=True
    ):
        np.testing.assert_allclose(mine["bbox"], np.multiply(wanted["bbox"], 2), atol=0.1)
        assert iou(mine["mask"], mask_of(wanted).repeat(2, 0).repeat(2, 1)) > 0.9


def test_mask_rcnn_labels_that_start_with_background_are_not_shifted(tmp_path):
    with pytest.raises(segserve.SegserveError, match="4 classes, but there are 3 labels"):
        segserve.load(copied(RCNN, tmp_path / "m", "labels: [background, circle, square]"))


def test_quantised_mask_rcnn_finds_the_frameworks_best_instance(tmp_path):
    quantize_dynamic(
        FIXTURES / RCNN / "model.onnx", tmp_path / "model.onnx", weight_type=QuantType.QUInt8
    )
    ours, best = segserve.load(tmp_path).segment(photo_of(RCNN)).instances, answers(RCNN, "wide")[0]
    assert max(iou(mine["mask"], mask_of(best)) for mine in ours) > 0.9


def test_annotations_have_one_entry_for_each_instance(found, tmp_path):
    photo = FIXTURES / YOLO / "photos/wide.png"
    for tool in ("coco", "yolo"):
        cli("segment", photo, "-o", tmp_path, "--model", FIXTURES / YOLO, "--annotations", tool)
    coco = COCO(tmp_path / "annotations.json")
    entries = sorted(coco.anns.values(), key=lambda entry: -entry["score"])
    assert [entry["area"] for entry in entries] == [item["pixels"] for item in found]
    assert len((tmp_path / "wide.txt").read_text().splitlines()) == len(found)


@pytest.mark.parametrize(("name", "ap50"), [(YOLO, 0.9109), (RCNN, 1.0)], ids=["by name", "by id"])
def test_eval_gives_pycocotools_ap_of_the_frameworks_answers(name, ap50):
    folder = FIXTURES / name
    flags = ("--model", folder, "--json", *(("--min-score", 0.25) if name == YOLO else ()))
    report = json.loads(cli("eval", folder / "photos", folder / "truth.json", *flags).stdout)
    assert (report["ap"], report["ap50"]) == pytest.approx(
        ({YOLO: 0.753, RCNN: 0.7687}[name], ap50), abs=2e-3
    )
    assert len(report["classes"]) == 3


def test_rf_detr_takes_the_best_pairs_and_does_not_cut_masks_to_boxes(tmp_path):
    boxes, logits = (
        np.array([[[0.5, 0.5, 0.2, 0.4], [0.1, 0.1, 0.4, 0.1]]]),
        np.array([[[2, 1, -5], [-1, 3, -5]]]),
    )
    masks = np.random.default_rng(0).normal(size=(1, 2, 8, 8))
    about = {
        "task": "segment",
        "input_shape": [1, 3, 32, 32],
        "means": [0.5] * 3,
        "stds": [0.2] * 3,
    }
    about |= {"num_select": 2, "class_id_to_name": {"1": "cat"}}
    folder = constant_outputs(
        tmp_path, [boxes, logits, masks], {"rfdetr_inference": json.dumps(about)}
    )
    cat, other = segserve.load(folder).segment(clouds(100, 50)).instances
    assert (cat["name"], cat["bbox"], other["bbox"]) == ("cat", [0, 2.5, 30, 5], [40, 15, 20, 20])
    assert other["score"] == pytest.approx(1 / (1 + np.exp(-2)))
    assert iou(other["mask"], dense.resized(masks[0].astype(np.float32), 100, 50)[0] > 0) > 0.999


@pytest.mark.slow
def test_300_instances_that_each_fill_12_megapixels_stay_within_a_gigabyte(serve, tmp_path):
    rows = np.tile([0, 0, 32, 32, 0.9, 0, 1], (1, 300, 1))
    metadata = {
        "task": "segment",
        "imgsz": "[32, 32]",
        "stride": "32",
        "names": "{0: 'a'}",
        "end2end": "True",
    }
    server = serve(
        constant_outputs(tmp_path, [rows, np.ones((1, 1, 8, 8))], metadata), "--max-memory-mb", 1000
    )
    instances = server.result(encode(clouds(4000, 3000, cell=99), "JPEG"))["instances"]
    assert [item["pixels"] for item in instances] == [12_000_000] * 300 and server.peak_mb < 1000


def test_claims_of_panoptic_queries_count_in_the_budget(serve, tmp_path):
    """Each of 1,000 queries claims 384x384 cells, which is 590 MB however small the photo is."""
    classes = np.tile([0.9, 0, 0, 0], (1, 1000, 1))  # A score of 0.45 lets the load's request pass.
    folder = copied(QUERIES, tmp_path / "m", "task: panoptic")
    constant_outputs(folder, [classes, np.ones((1, 1000, 8, 8))], {}, side=128)
    server = serve(folder, "--max-memory-mb", 600)
    reply = server.segment(encode(clouds(64, 64)), min_score=0.4)
    assert reply.status_code == 413 and "max_memory_mb" in reply.text and server.peak_mb < 600


@pytest.mark.outside
def test_trained_yolo_gives_ultralytics_instances(outside):
    """The graph is int8, whose arithmetic differs a little between processors."""
    folder = outside / "instances/yolov8n-seg-int8"
    model, expected = segserve.load(folder), json.loads((folder / "expected.json").read_text())
    assert len(expected) == 3
    for photo, theirs in expected.items():
        ours = model.segment(outside.parent / photo).instances
        assert sorted(i["name"] for i in ours) == sorted(i["name"] for i in theirs)
        for wanted in theirs:
            alike = [item for item in ours if item["name"] == wanted["name"]]
            mine = max(alike, key=lambda item: iou(item["mask"], mask_of(wanted)))
            assert mine["score"] == pytest.approx(wanted["score"], abs=0.03)
            assert iou(mine["mask"], mask_of(wanted)) > 0.97
