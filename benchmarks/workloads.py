"""Models and photos to measure, and each bare network's rate."""

import subprocess
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import cv2
import numpy as np
import onnx
import onnxruntime as ort
import simplejpeg
import yaml

from benchmarks.driving import SEGSERVE

PORTRAIT = Path(__file__).parents[1] / "model_store/portrait"
_PERSON, _COLLAGE = "person-1920x1080.jpg", "collage-2048x1024.jpg"
# Each model's own photo, and one on which its mask is noisy.
_PHOTOS = {
    "humanseg-2": (_PERSON, _COLLAGE),
    "liteseg-19": (_COLLAGE, _PERSON),
    "segformer-150": (_COLLAGE, _PERSON),
}


@dataclass(frozen=True)
class Workload:
    """A model, its own photo, and one on which its mask is noisy."""

    source: Path
    folder: Path
    photo: bytes
    other_photo: bytes


def jpeg(pixels: np.ndarray) -> bytes:
    return cv2.imencode(".jpg", pixels, [cv2.IMWRITE_JPEG_QUALITY, 90])[1].tobytes()


def resized(photo: bytes, width: int, height: int) -> bytes:
    return jpeg(
        cv2.resize(cv2.imdecode(np.frombuffer(photo, np.uint8), cv2.IMREAD_COLOR), (width, height))
    )


def prepare(root: Path | None, scratch: Path) -> list[Workload]:
    if root:
        found = [
            (root / name, *((root / p).read_bytes() for p in photos))
            for name, photos in _PHOTOS.items()
        ]
    else:
        noise = np.random.default_rng(0).integers(0, 256, (27, 48, 3), np.uint8)
        photos = ((PORTRAIT / "astronaut.jpg").read_bytes(), jpeg(noise))
        found = [(PORTRAIT, *(resized(photo, 1920, 1080) for photo in photos))]
    workloads = []
    for source, *photos in found:
        subprocess.run(
            [*SEGSERVE, "add", source, "--store", scratch], check=True, stdout=subprocess.DEVNULL
        )
        _cut(scratch / source.name)
        workloads.append(Workload(source, scratch / source.name, *photos))
    return workloads


def _cut(folder: Path) -> None:
    """The graph up to its last Resize and up to its logits, found without segserve's code."""
    model = onnx.load(folder / "model.onnx")
    made_by = {name: node for node in model.graph.node for name in node.output}
    last = made_by[model.graph.output[0].name]
    while last.op_type in ("Cast", "ArgMax", "Softmax", "Transpose", "Identity"):
        last = made_by[last.input[0]]
    (folder / "graphs").mkdir()
    for file, end in (
        ("logits", last.output[0]),
        ("bare", last.input[0] if last.op_type == "Resize" else last.output[0]),
    ):
        needed, nodes = {end}, []
        for node in reversed(model.graph.node):
            if needed.intersection(node.output):
                needed.update(node.input)
                nodes.insert(0, node)
        outputs = [onnx.ValueInfoProto(name=end)]
        graph = onnx.helper.make_graph(
            nodes, file, model.graph.input, outputs, model.graph.initializer
        )
        onnx.save(
            onnx.helper.make_model(graph, ir_version=8, opset_imports=model.opset_import),
            folder / f"graphs/{file}.onnx",
        )


def _onnxruntime(graph: Path, tensor: np.ndarray) -> Callable[[], object]:
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 3  # The cut graph has unused weights, and each would be logged.
    session = ort.InferenceSession(graph, options)
    return partial(session.run, None, {session.get_inputs()[0].name: tensor})


def _one_core(workload: Workload, start: float, seconds: float) -> float:
    deploy = yaml.safe_load((workload.folder / "deploy.yaml").read_text())["Deploy"]
    width, height = deploy["transforms"][0]["target_size"]
    tensor = np.random.default_rng(0).random((1, 3, height, width), np.float32)
    run = _onnxruntime(workload.folder / "graphs/bare.onnx", tensor)

    def once() -> None:
        simplejpeg.decode_jpeg(workload.photo)
        run()

    once()
    while time.time() < start:  # This warms up, and lets every core start together.
        once()
    began, count = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - began) < seconds:
        once()
        count += 1
    return count / elapsed


def bare_rate(workload: Workload, cores: int, seconds: float) -> float:
    """Images a second when every core only decodes and runs the bare network."""
    with ProcessPoolExecutor(cores, get_context("spawn")) as pool:
        start = time.time() + 3
        return sum(
            f.result()
            for f in [pool.submit(_one_core, workload, start, seconds) for _ in range(cores)]
        )
