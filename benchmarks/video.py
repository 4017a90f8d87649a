"""A blurred background at 720p, beside a bare pipeline, and its memory. Prints Markdown."""

import multiprocessing
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median

import av
import cv2
import numpy as np
import onnxruntime

import segserve
from benchmarks.workloads import PORTRAIT
from segserve.system.allocator import tune_process
from segserve.system.limits import usable_cores
from segserve.video.formats import FORMATS

_WIDTH, _HEIGHT, _RATE = 1280, 720, 30
_FRAMES, _ROUNDS = 150, 5
_BLUR = {"output": "cutout", "background": "blur"}


def write_clip(path: Path, frames: int) -> Path:
    """The portrait, as a swaying camera with a noisy sensor sees it."""
    photo = cv2.resize(cv2.imread(str(PORTRAIT / "astronaut.jpg")), (1400, 1400))
    noise = np.random.default_rng(0).normal(0, 2, (8, _HEIGHT, _WIDTH, 3)).astype(np.int8)
    with av.open(str(path), "w") as file:
        stream = file.add_stream("libx264", _RATE, {"preset": "veryfast"})
        stream.width, stream.height = _WIDTH, _HEIGHT
        for index in range(frames):
            left, top = round(60 + 50 * np.sin(index / 20)), round(40 + 30 * np.cos(index / 30))
            view = photo[top : top + _HEIGHT, left : left + _WIDTH]
            seen = cv2.add(view, noise[index % len(noise)], dtype=cv2.CV_8U)
            file.mux(stream.encode(av.VideoFrame.from_ndarray(seen, "bgr24")))
        file.mux(stream.encode(None))
    return path


def bare(session: onnxruntime.InferenceSession, clip: Path, target: Path) -> None:
    """Decode, run the network as exported, and encode the frame as it came. No mask is made."""
    form = FORMATS["mp4"]
    name = session.get_inputs()[0].name
    with av.open(str(clip)) as source, av.open(str(target), "w") as result:
        stream = result.add_stream(form.codec, _RATE, dict(form.codec_options))
        stream.width, stream.height = _WIDTH, _HEIGHT
        stream.thread_type = "AUTO"
        stream.thread_count = usable_cores()
        for frame in source.decode(video=0):
            small = cv2.resize(frame.to_ndarray(format="rgb24"), (256, 256))
            session.run(None, {name: small.transpose(2, 0, 1)[None] / np.float32(255)})
            frame.pict_type = av.video.frame.PictureType.NONE
            result.mux(stream.encode(frame))
        result.mux(stream.encode(None))


def _timed(run: Callable[[], None]) -> tuple[float, float]:
    """The frames in a second, and the CPU's milliseconds for each."""
    began, cpu = time.perf_counter(), time.process_time()
    run()
    return _FRAMES / (time.perf_counter() - began), 1000 * (time.process_time() - cpu) / _FRAMES


def speed(folder: Path) -> None:
    tune_process()  # Both run in a process that is set up as segserve's commands do it.
    clip = write_clip(folder / "clip.mp4", _FRAMES)
    target = folder / "result.mp4"
    model = segserve.load(PORTRAIT)
    options = onnxruntime.SessionOptions()
    # Threads that spin would take the cores from the encoder.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.intra_op_num_threads = usable_cores()
    session = onnxruntime.InferenceSession(PORTRAIT / "model.onnx", options)
    runs = {
        "segserve": lambda: model.save(clip, target, **_BLUR),
        "bare pipeline": lambda: bare(session, clip, target),
    }
    rounds = [{name: _timed(run) for name, run in runs.items()} for _ in range(_ROUNDS)]
    print("\n### A blurred background at 720p\n")
    for name in runs:
        rate, cpu = np.median([times[name] for times in rounds], axis=0)
        print(f"- {name}: {rate:.1f} frames/s, {cpu:.1f} ms of CPU for each")
    ratio = median(times["segserve"][0] / times["bare pipeline"][0] for times in rounds)
    print(f"- rate / the bare pipeline's: {ratio:.2f}")


def _peak_mb(clip: Path) -> float:
    tune_process()
    segserve.load(PORTRAIT).save(clip, clip.with_name("result.mp4"), **_BLUR)
    status = Path("/proc/self/status").read_text()
    return int(status.split("VmHWM:")[1].split()[0]) / 1024


def memory(folder: Path) -> None:
    for frames in (_FRAMES, 10 * _FRAMES):
        clip = write_clip(folder / "clip.mp4", frames)
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            print(f"- peak for {frames} frames: {process.submit(_peak_mb, clip).result():.0f} MB")


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        speed(Path(scratch))
        memory(Path(scratch))


if __name__ == "__main__":
    main()
