"""The FastAPI + onnxruntime server that people write: python plain_server.py FOLDER WAY PORT.

`nearest` resizes bytes and then labels. `logits` does what predict.py does, on whole arrays.
"""

import sys
from pathlib import Path

import cv2
import numpy as np
import onnxruntime as ort
import uvicorn
import yaml
from fastapi import FastAPI, Response, UploadFile

folder, way, port = Path(sys.argv[1]), sys.argv[2], int(sys.argv[3])
resize, normalize = yaml.safe_load((folder / "deploy.yaml").read_text())["Deploy"]["transforms"]
mean, std = (np.array(normalize.get(key, 0.5), np.float32) for key in ("mean", "std"))
session = ort.InferenceSession(
    folder / ("model.onnx" if way == "nearest" else "graphs/logits.onnx")
)
app = FastAPI()


def winners(scores: np.ndarray) -> np.ndarray:
    return scores[0] > 0.5 if len(scores) == 1 else scores.argmax(axis=0)


@app.post("/segment")
def segment(image: UploadFile) -> Response:
    pixels = cv2.imdecode(np.frombuffer(image.file.read(), np.uint8), cv2.IMREAD_COLOR)
    size = pixels.shape[1::-1]
    small = cv2.resize(
        pixels if way == "nearest" else pixels.astype(np.float32), resize["target_size"]
    )
    tensor = ((small[..., ::-1].astype(np.float32) / 255 - mean) / std).transpose(2, 0, 1)[None]
    output = session.run(None, {session.get_inputs()[0].name: tensor})[0][0]
    if way == "nearest":
        labels = (output if output.ndim == 2 else winners(output)).astype(np.uint8)
        mask = cv2.resize(labels, size, interpolation=cv2.INTER_NEAREST)
    else:
        mask = winners(np.stack([cv2.resize(plane, size) for plane in output])).astype(np.uint8)
    return Response(cv2.imencode(".png", mask)[1].tobytes(), media_type="image/png")


uvicorn.run(app, port=port, log_level="warning")
