"""The instance and prompted fixtures, and comparing results with their frameworks' answers."""

import json
import shutil

import numpy as np
import onnx
import pytest
from pycocotools import mask as coco_mask

from parts import ROOT
from parts.graphs import Net

FIXTURES = ROOT / "tests/fixtures"


def answers(fixture, photo, folder="expected"):
    return json.loads((FIXTURES / fixture / folder / f"{photo}.json").read_text())


def photo_of(fixture, name="wide"):
    return (FIXTURES / fixture / f"photos/{name}.png").read_bytes()


def copied(fixture, target, serve=""):
    shutil.copytree(FIXTURES / fixture, target)
    (target / "serve.yaml").write_text(serve)
    return target


def constant_outputs(folder, outputs, metadata, side=32):
    net = Net((1, 3, side, side))
    zero = net.node("Mul", net.node("ReduceMean", "x", keepdims=0), 0.0)
    model = net.model([net.node("Add", values.astype(np.float32), zero) for values in outputs])
    onnx.helper.set_model_props(model, metadata)
    folder.mkdir(exist_ok=True)
    onnx.save(model, folder / "model.onnx")
    return folder


def mask_of(item):
    if "mask" in item:
        return item["mask"]
    return coco_mask.decode(item.get("rle") or item["segmentation"]).astype(bool)


def iou(a, b):
    return (a & b).sum() / (a | b).sum() if (a | b).any() else 1


def assert_same_instances(ours, theirs):
    assert len(ours) == len(theirs)
    for mine, wanted in zip(ours, sorted(theirs, key=lambda item: -item["score"]), strict=True):
        assert mine["class_id"] == wanted["category_id"]
        assert mine["score"] == pytest.approx(wanted["score"], abs=2e-3)
        assert iou(mask_of(mine), mask_of(wanted)) >= 0.99
        assert mine["pixels"] == mask_of(mine).sum()
        np.testing.assert_allclose(mine["bbox"], wanted["bbox"], atol=0.05)
