"""The edits that a graph gets for a device, run on the CPU against the graph as it was."""

import cv2
import numpy as np
import onnx
import onnxruntime as ort
import pytest

from parts import GOLDEN
from parts.graphs import Net
from parts.instances import FIXTURES, photo_of
from parts.pictures import agreement, clouds, decode
from segserve.predictors.instances import mask_rcnn
from segserve.runtime.graph import for_device
from segserve.runtime.graph.editor import ending_at
from segserve.runtime.graph.weights import embed

TENSOR = clouds(96, 64).transpose(2, 0, 1)[None].astype(np.float32) / 127.5 - 1


def run(model, tensor=TENSOR, **more):
    session = ort.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
    return session.run(None, {session.get_inputs()[0].name: tensor, **more})


def test_float16_copy_of_a_paddle_export_gives_nearly_its_labels():
    model = onnx.load(GOLDEN / "models/argmax_dynamic/model.onnx")
    halved, weights = for_device.in_float16(model, {})
    embed(halved, weights)
    assert any(t.data_type == onnx.TensorProto.FLOAT16 for t in halved.graph.initializer)
    assert agreement(run(halved)[0], run(model)[0]) >= 0.99


@pytest.mark.parametrize("name", ["yolo-seg-nms", "torchvision-maskrcnn"])
def test_float16_copy_of_a_graph_that_suppresses_keeps_its_boxes(name):
    model, photo = onnx.load(FIXTURES / name / "model.onnx"), decode(photo_of(name))
    if name == "yolo-seg-nms":
        tensor = cv2.resize(photo, (256, 256)).transpose(2, 0, 1)[None]
    else:
        model, tensor = (
            ending_at(model, mask_rcnn.find_head(model).outputs),
            photo.transpose(2, 0, 1),
        )
    halved, weights = for_device.in_float16(model, {})
    embed(halved, weights)
    kernels = [t.data_type for t in halved.graph.initializer if len(t.dims) == 4]
    assert kernels.count(onnx.TensorProto.FLOAT16) > len(kernels) / 2
    ours, theirs = (run(each, tensor.astype(np.float32) / 255)[0] for each in (halved, model))
    assert np.count_nonzero(theirs[..., 2]) > 3
    np.testing.assert_allclose(ours[..., :4], theirs[..., :4], atol=0.5)


@pytest.mark.parametrize("as_bytes", [True, False])
def test_labels_are_the_argmax_of_the_resized_scores(tmp_path, as_bytes):
    model = onnx.load(Net().mix().shrink(4).save(tmp_path) / "model.onnx")
    model = for_device.with_labels(model, as_bytes, resized=True)
    scores, labels, _ = run(model, **{for_device.LABEL_SIZE: np.array([1, 3, 101, 150])})
    wanted = np.argmax([cv2.resize(plane, (150, 101)) for plane in scores[0]], axis=0)
    assert labels.itemsize == (1 if as_bytes else 8) and agreement(labels[0], wanted) >= 0.9998


def test_output_that_is_a_constant_is_tied_to_the_input_and_keeps_its_value(tmp_path):
    model = onnx.load(Net().mix().save(tmp_path) / "model.onnx")
    model.graph.node.append(onnx.helper.make_node("Shape", ["x"], ["sides"]))
    model.graph.output.add(name="sides")
    tied = for_device.without_constant_outputs(model)
    assert tied.graph.node[-1].op_type == "Where"
    for ours, theirs in zip(run(tied), run(model), strict=True):
        np.testing.assert_array_equal(ours, theirs)
