"""Image files in, and replies out."""

import base64
import io
import zlib

import cv2
import numpy as np
from PIL import Image

RED, GREEN, BLUE = (255, 0, 0), (0, 255, 0), (0, 0, 255)


def encode(pixels, form="PNG", **options):
    file = io.BytesIO()
    (pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)).save(
        file, form, **options
    )
    return file.getvalue()


def decode(data):
    return np.array(Image.open(io.BytesIO(data)))


def put(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)


def png_chunk(name, data):
    return len(data).to_bytes(4) + name + data + zlib.crc32(name + data).to_bytes(4)


def noise(width, height, channels=3, dtype=np.uint8):
    shape = (height, width, channels)
    return np.random.default_rng(0).integers(0, np.iinfo(dtype).max, shape, dtype, endpoint=True)


def b64(data):
    return base64.b64encode(data).decode()


def flat(color, width=32, height=24):
    return np.full((height, width, 3), color, np.uint8)


def flag(width=96, height=64):
    """Red, with a green top left corner and a blue bottom edge, and so its own mask."""
    ids = np.zeros((height, width), np.uint8)
    ids[: height // 2, : width // 3] = 1
    ids[-height // 4 :] = 2
    return np.array([RED, GREEN, BLUE], np.uint8)[ids], ids


def clouds(width, height, seed=0, cell=12):
    coarse = np.random.default_rng(seed).integers(
        0, 256, (height // cell + 2, width // cell + 2, 3), np.uint8
    )
    return cv2.resize(coarse, (width, height), interpolation=cv2.INTER_CUBIC)


def agreement(ours, theirs):
    assert ours.shape == theirs.shape
    return (ours == theirs).mean()
