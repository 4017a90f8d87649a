"""Ultralytics' own predict in a plain FastAPI server: python ultralytics_server.py FOLDER SCORE PORT.

With FOLDER alone, it exports an untrained YOLO11n-seg there, which costs what a trained one does.
"""

import shutil
import sys
import threading
from pathlib import Path

import cv2
import numpy as np
import torch
import uvicorn
from fastapi import FastAPI, UploadFile
from pycocotools import mask as coco_mask
from ultralytics import YOLO, settings

settings.update(sync=False)
graph = Path(sys.argv[1]) / "model.onnx"


def export() -> None:
    torch.manual_seed(0)
    model = YOLO("yolo11n-seg.yaml")
    photo = cv2.resize(cv2.imread(str(graph.with_name("photo.jpg"))), (640, 384))
    batch = torch.from_numpy(photo[..., ::-1].copy()).permute(2, 0, 1).repeat(2, 1, 1, 1) / 255
    # Untrained, it would find nothing: its activations fade, and its scores are all alike.
    for module in model.model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1
    with torch.no_grad():
        model.model.train()(batch)
        for name, weights in model.model.eval().named_parameters():
            if name.endswith(".2.weight") and ("cv3." in name or "cv4." in name):
                weights.normal_(0, 0.05)
    shutil.move(model.export(format="onnx"), graph)


def serve(score: float, port: int) -> None:
    app, model, lock = FastAPI(), YOLO(graph, task="segment"), threading.Lock()

    @app.post("/segment")
    def segment(image: UploadFile) -> dict:
        pixels = cv2.imdecode(np.frombuffer(image.file.read(), np.uint8), cv2.IMREAD_COLOR)
        with lock:  # A model's predictor is not safe to share between threads.
            (found,) = model.predict(pixels, conf=score, retina_masks=True, verbose=False)
        masks = found.masks.data.numpy().astype(np.uint8, copy=False) if found.masks else []
        encoded = (coco_mask.encode(np.asfortranarray(mask)) for mask in masks)
        return {
            "instances": [
                {
                    "class_id": int(row[5]),
                    "score": row[4],
                    "rle": {**rle, "counts": rle["counts"].decode()},
                }
                for row, rle in zip(found.boxes.data.tolist(), encoded, strict=True)
            ]
        }

    uvicorn.run(app, port=port, log_level="warning")


if len(sys.argv) == 2:
    export()
else:
    serve(float(sys.argv[2]), int(sys.argv[3]))
