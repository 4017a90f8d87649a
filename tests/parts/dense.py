"""The oracle: the inverse transform as predict.py does it, on whole arrays, sharing no code with segserve."""

import cv2
import numpy as np
import onnxruntime as ort


def run(folder, tensor):
    options = ort.SessionOptions()
    options.log_severity_level = 3
    session = ort.InferenceSession(folder / "model.onnx", options, ["CPUExecutionProvider"])
    return session.run(None, {session.get_inputs()[0].name: np.ascontiguousarray(tensor)})[0]


def normalized(pixels, mean=0.5, std=0.5):
    """RGB to NCHW."""
    values = (pixels.astype(np.float32) / 255 - np.array(mean)) / np.array(std)
    return values.astype(np.float32).transpose(2, 0, 1)[None]


def resized(planes, width, height):
    return np.stack([cv2.resize(np.ascontiguousarray(plane), (width, height)) for plane in planes])


def softmax(logits):
    values = np.exp(logits - logits.max(axis=0))
    return values / values.sum(axis=0)


def assert_same_winners(mask, logits):
    """Equal, but for ties that float rounding decides."""
    assert mask.shape == logits.shape[1:]
    chosen = np.take_along_axis(logits, mask[None].astype(int), axis=0)[0]
    assert (logits.max(axis=0) - chosen).max() < 2e-4
