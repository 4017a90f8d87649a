"""Load cases: python -m benchmarks.stress [CASE...]. Each prints what it measured."""

import io
import json
import re
import shutil
import struct
import subprocess
import sys
import tempfile
import threading
import time
import zlib
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import cv2
import numpy as np
import onnx
import psutil
from onnx import helper, numpy_helper

from benchmarks.driving import SEGSERVE, Call, Running, segserve
from benchmarks.workloads import PORTRAIT, jpeg, resized

DYNAMIC = PORTRAIT.parents[1] / "tests/golden/models/argmax_dynamic"
PHOTO = (PORTRAIT / "astronaut.jpg").read_bytes()


def _camera(width: int, height: int) -> bytes:
    """With a sensor's noise, so that the file is as large as a real one."""
    pixels = cv2.resize(cv2.imread(str(PORTRAIT / "astronaut.jpg")), (width, height))
    return jpeg(cv2.add(pixels, np.random.default_rng(0).integers(0, 24, pixels.shape, np.uint8)))


@contextmanager
def _traffic(server: Running, call: Call, clients: int):
    """Clients that honour Retry-After. Yields a count of their statuses and exceptions."""
    outcomes, done = Counter(), threading.Event()

    def client() -> None:
        connection = server.connect()
        while not done.is_set():
            try:
                reply, _ = call.send(connection)
            except OSError as error:
                outcomes[type(error).__name__] += 1
                connection = server.connect()
            else:
                outcomes[reply.status] += 1
                done.wait(int(reply.getheader("Retry-After", 0)))

    with ThreadPoolExecutor(clients) as pool:
        for _ in range(clients):
            pool.submit(client)
        try:
            yield outcomes
        finally:
            done.set()


def _slowest_probe(server: Running, seconds: float) -> float:
    slowest, start = 0.0, time.perf_counter()
    while (now := time.perf_counter()) - start < seconds:
        server.ask(Call("/readyz"))
        slowest = max(slowest, time.perf_counter() - now)
        time.sleep(0.05)
    return slowest


def burst() -> str:
    call, seconds = Call("/segment", _camera(4000, 3000)), 30
    # Probes come from their own process, as the kubelet's do, and not from among 200 threads.
    with segserve(PORTRAIT) as server, ProcessPoolExecutor(1) as kubelet:
        calm = server.load(call, 4, 10)[0]
        probing = kubelet.submit(_slowest_probe, server, seconds)
        with _traffic(server, call, 200) as outcomes:
            slowest = probing.result()
            rate = outcomes[200] / seconds
        return (
            f"200 clients, 12 megapixels ({len(call.body) / 1e6:.1f} MB): {dict(outcomes)}; "
            f"{rate / calm:.0%} of the calm {calm:.1f}/s; slowest probe {slowest:.2f} s; "
            f"peak {server.peak_mb:.0f} MB"
        )


def fairness() -> str:
    """The same network serves as the slow model, with large photos, and as the fast one."""
    slow, fast = (
        Call("/segment?model=slow", resized(PHOTO, 2000, 2000)),
        Call("/segment?model=fast", PHOTO),
    )
    with tempfile.TemporaryDirectory() as store:
        for name in ("slow", "fast"):
            shutil.copytree(DYNAMIC, f"{store}/{name}")
        with segserve(store) as server:
            rate, runs = server.load(slow, psutil.cpu_count(), 8)
            at_rest = max(server.load(fast, 1, 2)[1])
            with _traffic(server, slow, 80) as outcomes:
                time.sleep(5)
                done, cpu = outcomes[200], server.cpu_seconds
                time.sleep(10)
                alone, cores = (outcomes[200] - done) / 10, (server.cpu_seconds - cpu) / 10
                depth = re.search(rb"\nsegserve_queue_depth (\d+)", server.ask(Call("/metrics")))[1]
                waits = server.load(fast, 1, 15)[1]  # This raises at any 503.
    return (
        f"80 clients of one model: {alone / rate:.0%} of its calm rate, on {cores:.1f} cores, with "
        f"{int(depth)} queued; {len(waits)} requests for another beside them: no 503, and the "
        f"longest wait is {(max(waits) - at_rest) / np.median(runs):.1f} of the slow model's runs"
    )


def _growth(peaks: list[float], early: int) -> str:
    then, now = peaks[early - 1], peaks[-1]
    return (
        f"peak {then:.0f} MB after {early}, {now:.0f} MB after {len(peaks)}: {now / then:.2f} times"
    )


def sizes() -> str:
    peaks = []
    with segserve(DYNAMIC) as server:
        for size in np.random.default_rng(0).integers(200, 1400, (300, 2)).tolist():
            server.ask(Call("/segment", resized(PHOTO, *size)))
            peaks.append(server.peak_mb)
    return _growth(peaks, 100)


def reloads() -> str:
    peaks = []
    with (
        tempfile.TemporaryDirectory() as store,
        segserve(shutil.copytree(DYNAMIC, f"{store}/road")) as server,
    ):
        for number in range(50):
            Path(store, "road/serve.yaml").write_text(f"description: copy {number}.")
            while b"copy %d." % number not in server.ask(Call("/models")):
                server.ask(Call("/segment", PHOTO))
            peaks.append(server.peak_mb)
    return _growth(peaks, 5)


def overwrite() -> str:
    new = (DYNAMIC.with_name("logits_dynamic") / "model.onnx").read_bytes()
    with (
        tempfile.TemporaryDirectory() as store,
        segserve(shutil.copytree(DYNAMIC, f"{store}/road")) as server,
    ):
        with _traffic(server, Call("/segment", PHOTO), 4) as outcomes:
            for content, sign in ((new[: len(new) // 2], b"copy it again"), (new, b'"error":null')):
                Path(store, "road/model.onnx").write_bytes(content)
                start = time.perf_counter()
                while sign not in server.ask(Call("/models")):
                    time.sleep(0.1)
            seconds = time.perf_counter() - start
        return f"half a file, then a whole one: {dict(outcomes)}; the new model served after {seconds:.1f} s"


def _fleet_model(folder: Path, answer: int, megabytes: int) -> None:
    """Every pixel gets the class `answer`. The large weights do little work."""
    weights = {
        "zeros": np.zeros((3, 3, 1, 1), np.float32),
        "bias": np.eye(3, dtype=np.float32)[answer],
        "widen": np.ones((512, 3, 1, 1), np.float32),
        "large": np.random.default_rng(0).random((512 * megabytes, 512, 1, 1), np.float32) / 1e3,
    }
    nodes = [
        helper.make_node("Conv", ["x", "zeros", "bias"], ["scores"]),
        helper.make_node("GlobalAveragePool", ["x"], ["pixel"]),
        helper.make_node("Conv", ["pixel", "widen"], ["wide"]),
        helper.make_node("Relu", ["wide"], ["positive"]),
        helper.make_node("Conv", ["positive", "large"], ["wider"]),
        helper.make_node("ReduceMean", ["wider"], ["offset"], axes=[1]),
        helper.make_node("Add", ["scores", "offset"], ["y"]),
    ]
    x, y = (helper.make_tensor_value_info(name, 1, [1, 3, "h", "w"]) for name in "xy")
    tensors = [numpy_helper.from_array(array, name) for name, array in weights.items()]
    graph = helper.make_graph(nodes, "fleet", [x], [y], tensors)
    folder.mkdir()
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 13)])
    onnx.save(model, folder / "model.onnx")


def _fleet_store(root: Path, count: int, megabytes: int) -> Path:
    """Model N gives the class N % 3, which it calls by its own name."""
    for answer in range(3):
        _fleet_model(root / str(answer), answer, megabytes)
    for number in range(count):
        folder = root / f"store/m{number}"
        folder.mkdir(parents=True)
        (folder / "model.onnx").hardlink_to(root / f"{number % 3}/model.onnx")
        (folder / "deploy.yaml").write_text("Deploy: {transforms: [{type: Normalize}]}")
        (folder / "serve.yaml").write_text(f"labels: {[f'm{number}-{i}' for i in range(3)]}")
    return root / "store"


def fleet() -> str:
    """1,000 models on demand. Half of the requests go to five of them, and the rest to any."""
    megabytes, requests, limit = 10, 60, 400
    flags = "--load", "on-demand", "--max-memory-mb", limit
    random, photo = np.random.default_rng(0), resized(PHOTO, 320, 240)
    numbers = random.integers(0, random.choice([5, 1000], requests)).tolist()

    def ask(number: int) -> tuple[object, float]:
        start = time.perf_counter()
        call = Call(f"/segment?model=m{number}&format=json", photo)
        reply, body = call.send(server.connect())
        if reply.status != 200:
            return reply.status, time.perf_counter() - start
        names = [item["name"] for item in json.loads(body)["classes"]]
        is_right = names == [f"m{number}-{number % 3}"]
        return "right" if is_right else "WRONG", time.perf_counter() - start

    with tempfile.TemporaryDirectory() as root:
        store = _fleet_store(Path(root), 1000, megabytes)
        start = time.perf_counter()
        with segserve(store / "m0", *flags):
            one = time.perf_counter() - start
        start = time.perf_counter()
        with segserve(store, *flags) as server, ThreadPoolExecutor(8) as clients:
            ready, cpu = time.perf_counter() - start, server.cpu_seconds
            time.sleep(3)
            polling = (server.cpu_seconds - cpu) / 3
            outcomes, seconds = zip(*clients.map(ask, numbers), strict=True)
            loaded = server.ask(Call("/models")).count(b'"state":"ready"')
            return (
                f"1000 models of {megabytes} MB: ready in {ready:.1f} s, and one in {one:.1f} s; "
                f"polling takes {polling:.1%} of a core; 8 clients ask for {len(set(numbers))} models: "
                f"{dict(Counter(outcomes))}, median {np.median(seconds):.2f} s, slowest "
                f"{max(seconds):.1f} s; {loaded} loaded at the end; peak {server.peak_mb:.0f} of {limit} MB"
            )


def bomb() -> str:
    file = bytearray(cv2.imencode(".png", np.zeros((8, 8), np.uint8))[1])
    file[16:24] = struct.pack(">II", 40_000, 40_000)
    file[29:33] = struct.pack(">I", zlib.crc32(file[12:29]))
    with segserve(PORTRAIT) as server:
        before, start = server.resident_mb, time.perf_counter()
        status = Call("/segment", bytes(file)).send(server.connect())[0].status
        elapsed = time.perf_counter() - start
        return f"{status} in {elapsed * 1000:.0f} ms, {server.resident_mb - before:+.1f} MB"


def huge() -> str:
    with segserve(DYNAMIC) as server:
        call, start = Call("/segment", _camera(9000, 9000)), time.perf_counter()
        width, height = struct.unpack(">II", server.ask(call)[16:24])
        return f"a {width}x{height} mask in {time.perf_counter() - start:.1f} s; peak {server.peak_mb:.0f} MB"


def _raster_run(folder: Path, side: int, tiled: bool) -> tuple[float, float]:
    """The seconds and the peak megabytes in which a GeoTIFF becomes a GeoTIFF."""
    import rasterio

    photo = cv2.resize(cv2.imread(str(PORTRAIT / "astronaut.jpg")), (2048, 2048))
    band = np.tile(photo.transpose(2, 0, 1) & 0xF0, side // 2048 + 1)[..., :side]
    grid = {"crs": "EPSG:32633", "transform": rasterio.Affine(0.1, 0, 5e5, 0, -0.1, 5e6)}
    layout = {
        "dtype": "uint8",
        "tiled": tiled,
        "compress": "zstd",
        "zstd_level": 1,
        "bigtiff": "yes",
    }
    with rasterio.open(folder / "a.tif", "w", "GTiff", side, side, 3, **grid, **layout) as file:
        for top in range(0, side, 2048):
            file.write(band[:, : side - top], window=((top, min(side, top + 2048)), (0, side)))
    command = [*SEGSERVE, "segment", "a.tif", "-o", "out", "--model", DYNAMIC, "--format", "tiff"]
    start, peak = time.perf_counter(), 0
    with subprocess.Popen([*command, "--log-level", "error"], cwd=folder) as process:
        while process.poll() is None:
            found = re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text())
            peak = int(found[1]) if found else peak
            time.sleep(0.05)
    seconds = time.perf_counter() - start
    with rasterio.open(folder / "out/a.tif") as result:
        assert not process.returncode and result.shape == (side, side)
    return seconds, peak / 1024


def raster() -> str:
    lines = []
    for name, tiled in (("tiles", True), ("strips", False)):
        with tempfile.TemporaryDirectory() as folder:
            (small, _), (large, peak) = (
                _raster_run(Path(folder), n, tiled) for n in (12_649, 40_000)
            )
        lines.append(
            f"in {name}, {large:.0f} s, {large / small:.1f} times a tenth's; peak {peak:.0f} MB"
        )
    return "40000x40000 " + "; ".join(lines)


def rounding() -> str:
    """What preprocess=graph costs, by sending bytes where floats were resized."""
    shares = []
    for model in (
        PORTRAIT,
        DYNAMIC,
        *map(DYNAMIC.with_name, ("softmax", "logits", "fixed_resize")),
    ):
        masks = []
        for way in ("opencv", "graph"):
            with segserve(model, "--preprocess", way) as server:
                masks.append(np.load(io.BytesIO(server.ask(Call("/segment?format=npy", PHOTO)))))
        shares.append(f"{model.name} {np.mean(masks[0] == masks[1]):.2%}")
    return ", ".join(shares)


CASES = {
    case.__name__: case
    for case in (burst, fairness, sizes, reloads, overwrite, fleet, bomb, huge, raster, rounding)
}

if __name__ == "__main__":
    for name in sys.argv[1:] or CASES:
        print(f"{name}: {CASES[name]()}", flush=True)
