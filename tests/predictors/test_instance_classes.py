"""What an instance model's classes and channels mean, and choosing among its classes in a crowd."""

import json
import re

import cv2
import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import segserve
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
from parts.pictures import clouds, decode, encode

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:pycocotools")
YOLO, RCNN, QUERIES = "yolo-seg", "torchvision-maskrcnn", "hf-mask2former-instance"
IMAGE = clouds(64, 64)
ULTRALYTICS = {"task": "segment", "imgsz": "[64, 64]", "stride": "32", "names": "{0: 'a', 1: 'b'}"}


def yolo(folder, table, **metadata):
    outputs = [np.array([table]), np.ones((1, 1, 16, 16))]
    return segserve.load(constant_outputs(folder, outputs, ULTRALYTICS | metadata, side=64))


def names(result):
    return [item["name"] for item in result.instances]


@pytest.mark.parametrize("name", ["void", "background", "bg"])
def test_ultralytics_class_is_an_object_whatever_its_name(tmp_path, name):
    model = segserve.load(copied(YOLO, tmp_path / "m", f"labels: [{name}, square, triangle]"))
    wanted = answers(YOLO, "wide")
    anywhere = np.any([mask_of(item) for item in wanted], axis=0)
    assert iou(model.segment(photo_of(YOLO)).mask != 3, anywhere) > 0.999
    chosen = model.segment(photo_of(YOLO), classes=name).instances
    assert_same_instances(chosen, [item for item in wanted if item["category_id"] == 0])


@pytest.mark.parametrize(
    ("fixture", "serve", "void", "rest"), [(RCNN, "", 1, 0), (QUERIES, "task: instance", 0, 3)]
)
def test_void_is_an_object_in_the_other_families_too(tmp_path, fixture, serve, void, rest):
    model = segserve.load(copied(fixture, tmp_path / "m", f"{serve}\nlabels: [void, b, c]"))
    result = model.segment(photo_of(fixture))
    assert (result.classes[void].name, result.mask[0, 0]) == ("void", rest)


def test_crowd_does_not_hide_the_chosen_class_of_a_raw_graph(tmp_path):
    places = [(2 + 3 * (i % 20), 2 + 3 * (i // 20), 2, 2) for i in range(325)]
    scores = [(0.9, 0)] * 320 + [(0, 0.5)] * 5
    model = yolo(tmp_path, np.column_stack([places, scores, np.ones(325)]).T)
    assert names(model.segment(IMAGE)) == ["a"] * 300
    assert names(model.segment(IMAGE, classes="b")) == ["b"] * 5


def test_crowd_does_not_hide_the_chosen_class_of_queries(tmp_path):
    about = {"task": "segment", "input_shape": [1, 3, 32, 32], "means": [0] * 3, "stds": [1] * 3}
    about |= {"num_select": 2, "class_id_to_name": {"0": "void", "1": "b"}}
    outputs = [np.full((1, 2, 4), 0.5), np.array([[[4, 1], [3, -9]]]), np.ones((1, 2, 8, 8))]
    model = segserve.load(
        constant_outputs(tmp_path, outputs, {"rfdetr_inference": json.dumps(about)})
    )
    assert names(model.segment(IMAGE)) == ["void", "void"]
    assert names(model.segment(IMAGE, classes="b")) == ["b"]
    assert names(model.segment(IMAGE, classes="void")) == ["void", "void"]


def test_graph_whose_own_cap_is_full_refuses_classes_and_its_advice_works(tmp_path):
    rows = [[i, 0, i + 9, 9, 0.9 - i / 100, i == 3, 1] for i in range(20)]
    model = yolo(tmp_path, rows, end2end="True")
    assert len(model.segment(IMAGE, classes="a,b").instances) == 20
    with pytest.raises(segserve.SegserveError, match="best 20 instances") as raised:
        model.segment(IMAGE, classes="b")
    advised = re.search(r"min_score to ([\d.]+)", str(raised.value))[1]
    assert names(model.segment(IMAGE, classes="b", min_score=float(advised))) == ["b"]


def test_mask_rcnn_whose_own_cap_is_full_refuses_classes(tmp_path):
    model = onnx.load(FIXTURES / RCNN / "model.onnx")
    producers = {name: node for node in model.graph.node for name in node.output}
    producers[producers["scores"].input[1]].input[2] = "two"
    model.graph.initializer.append(numpy_helper.from_array(np.int64([2]), "two"))
    onnx.save(model, tmp_path / "model.onnx")
    with pytest.raises(segserve.SegserveError, match="best 2 instances"):
        segserve.load(tmp_path).segment(photo_of(RCNN), classes="3")


@pytest.mark.parametrize(
    ("metadata", "found"),
    [
        ({"head": "Segment"}, ["a", "b"]),
        ({"head": "YOLOESegment"}, ["a"]),
        ({"description": "Ultralytics YOLOe-11s-seg model"}, ["a"]),
    ],
)
def test_yoloe_gives_an_object_once_where_its_prompts_overlap(tmp_path, metadata, found):
    columns = np.transpose([[20, 20, 20, 20, 0.9, 0, 1], [21, 20, 20, 20, 0, 0.8, 1]])
    assert names(yolo(tmp_path / "raw", columns, **metadata).segment(IMAGE)) == found
    rows = [[9, 9, 30, 30, 0.9, 0, 1], [9, 9, 30, 30, 0.8, 1, 1]]
    assert names(yolo(tmp_path / "e2e", rows, end2end="True", **metadata).segment(IMAGE)) == found


def with_channels(folder, order):
    """The YOLO fixture, taking its red, green and blue from these channels."""
    model = onnx.load(FIXTURES / YOLO / "model.onnx")
    (given,) = model.graph.input
    channels = 4 if max(order) else 1
    model.graph.node.insert(0, helper.make_node("Gather", ["bands", "order"], [given.name], axis=1))
    model.graph.initializer.append(numpy_helper.from_array(np.int64(order), "order"))
    given.name, given.type.tensor_type.shape.dim[1].dim_value = "bands", channels
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    helper.set_model_props(model, metadata | {"channels": str(channels)})
    onnx.save(model, folder / "model.onnx")
    return segserve.load(folder)


def assert_fed_alike(ours, theirs):
    assert theirs.instances
    assert [i["score"] for i in ours.instances] == pytest.approx(
        [i["score"] for i in theirs.instances], abs=1e-4
    )


def test_one_channel_model_gets_the_grey_that_ultralytics_reads_from_a_file(tmp_path):
    grey = cv2.imdecode(np.frombuffer(photo_of(YOLO), np.uint8), cv2.IMREAD_GRAYSCALE)
    ours = with_channels(tmp_path, [0, 0, 0]).segment(photo_of(YOLO), min_score=1e-6)
    assert_fed_alike(ours, segserve.load(FIXTURES / YOLO).segment(grey, min_score=1e-6))


@pytest.mark.parametrize("form", ["PNG", "TIFF"])
def test_four_channel_model_gets_what_opencv_reads(tmp_path, form):
    photo = decode(photo_of(YOLO))
    file = encode(np.dstack([photo, np.full(photo.shape[:2], 220, np.uint8)]), form)
    read = cv2.imdecode(np.frombuffer(file, np.uint8), cv2.IMREAD_UNCHANGED)
    ours = with_channels(tmp_path, [2, 1, 0]).segment(file)
    assert_fed_alike(ours, segserve.load(FIXTURES / YOLO).segment(read[..., 2::-1]))


def named_outputs(folder, outputs, metadata):
    model = onnx.load(constant_outputs(folder, outputs.values(), metadata) / "model.onnx")
    for output, (name, values) in zip(model.graph.output, outputs.items(), strict=True):
        model.graph.node.append(helper.make_node("Identity", [output.name], [name]))
        output.CopyFrom(helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, values.shape))
    onnx.save(model, folder / "model.onnx")
    return folder


def test_rf_detr_from_before_its_metadata_is_refused_by_name(tmp_path):
    shapes = {"dets": [1, 9, 4], "labels": [1, 9, 3], "4245": [1, 9, 8, 8]}
    named_outputs(tmp_path, {name: np.zeros(shape) for name, shape in shapes.items()}, {})
    with pytest.raises(segserve.SegserveError, match=r"RF-DETR.*rfdetr 1\.13"):
        segserve.load(tmp_path)


def test_rf_detr_of_four_classes_from_transformers_keeps_them_apart_from_its_boxes(tmp_path):
    about = {"task": "segment", "input_shape": [1, 3, 32, 32], "means": [0] * 3, "stds": [1] * 3}
    outputs = {
        "logits": np.array([[[-9, -9, 3, -9]]]),
        "pred_boxes": np.full((1, 1, 4), 0.5),
        "pred_masks": np.ones((1, 1, 8, 8)),
    }
    named_outputs(tmp_path, outputs, {"rfdetr_inference": json.dumps(about | {"num_select": 1})})
    (found,) = segserve.load(tmp_path).segment(IMAGE).instances
    assert (found["class_id"], found["bbox"]) == (2, [16, 16, 32, 32])
