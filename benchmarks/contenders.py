"""The servers that are compared, and how each is asked for a mask."""

import base64
import io
import json
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.driving import SEGSERVE, Call
from benchmarks.workloads import Workload

_HERE = Path(__file__).parent
_JSON = {"Content-Type": "application/json"}
OURS, NEAREST, EXACT = "segserve", "Plain, labels by nearest", "Plain, logits as predict.py"


@dataclass(frozen=True)
class Contender:
    """A server to measure, and how to call it."""

    name: str
    command: list
    ready: str
    call: Callable[[bytes], Call]
    labels: Callable[[bytes], np.ndarray]


def form(photo: bytes) -> Call:
    head = b'--frontier\r\nContent-Disposition: form-data; name="image"; filename="a.jpg"\r\n\r\n'
    return Call(
        "/segment",
        head + photo + b"\r\n--frontier--\r\n",
        {"Content-Type": "multipart/form-data; boundary=frontier"},
    )


def _fastdeploy(photo: bytes) -> Call:
    return Call(
        "/fd/model",
        json.dumps({"data": {"image": base64.b64encode(photo).decode()}}).encode(),
        _JSON,
    )


def _paddlex(photo: bytes) -> Call:
    content = {"image": base64.b64encode(photo).decode(), "visualize": False}
    return Call("/semantic-segmentation", json.dumps(content).encode(), _JSON)


def png_labels(reply: bytes) -> np.ndarray:
    return np.array(Image.open(io.BytesIO(reply))).ravel()


_PEERS = {
    "FastDeploy": (
        _fastdeploy,
        lambda reply: np.array(json.loads(json.loads(reply)["result"])["label_map"]),
    ),
    "PaddleX": (_paddlex, lambda reply: np.array(json.loads(reply)["result"]["labelMap"])),
}


def contenders(workload: Workload, cores: int) -> list[Contender]:
    """The peers take part where FASTDEPLOY_PYTHON and PADDLEX_PYTHON name their interpreters."""
    # The model takes the name by which FastDeploy's route calls it.
    ours = [*SEGSERVE, "serve", workload.folder, "--default-model", "model", "--port"]
    plain = [sys.executable, _HERE / "plain_server.py", workload.folder]
    found = [
        Contender(OURS, ours, "/readyz", form, png_labels),
        Contender(
            "segserve --no-optimize",
            [*ours[:-1], "--no-optimize", "--port"],
            "/readyz",
            form,
            png_labels,
        ),
        Contender(NEAREST, [*plain, "nearest"], "/docs", form, png_labels),
        Contender(EXACT, [*plain, "logits"], "/docs", form, png_labels),
    ]
    for peer, protocol in _PEERS.items():
        python = os.environ.get(f"{peer.upper()}_PYTHON")
        if python and (workload.source / "model.pdmodel").exists():
            command = [python, _HERE / "peer_server.py", peer.lower(), workload.source, cores]
            found.append(Contender(f"segserve, {peer}'s protocol", ours, "/readyz", *protocol))
            found.append(Contender(peer, command, "/docs", *protocol))
    return found
