"""What the optimiser gains on each network: python -m benchmarks.networks MODEL.onnx..."""

import argparse
import time
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort

from segserve.context import RequestContext
from segserve.geometry import Size, parse_size
from segserve.predictors.semantic.graph.semantic_graph import try_semantic_graph
from segserve.runtime.graph import files
from segserve.runtime.graph.image_graph import InputHints
from segserve.runtime.graph.weights import embed
from segserve.runtime.optimize import optimize
from segserve.runtime.trials import Trials
from segserve.scheduling.memory import MemoryBudget
from segserve.scheduling.scheduler import Scheduler


def _session(model: onnx.ModelProto, threads: int) -> ort.InferenceSession:
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.enable_mem_pattern = threads, False
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return ort.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])


def _row(path: Path, size: Size, threads: int, seconds: float) -> str:
    context = RequestContext(Scheduler(1, MemoryBudget(2**40, 0)))
    trials = Trials({}, context, timeout=600)
    analysis = try_semantic_graph(files.read(path), InputHints(sizes=[size]), trials)
    spec, size = analysis.input, analysis.input.fitted(size)
    result = optimize(analysis, size, provider="cpu")
    embed(result.model, result.weights)
    sessions = [_session(model, threads) for model in (analysis.model, result.model)]
    image = spec.test_image(size)[None]
    image = image if spec.layout == "NCHW" else image.transpose(0, 2, 3, 1)
    feed = {spec.name: (image if spec.takes_pixels else image / 127.5 - 1).astype(spec.dtype)}
    theirs, ours = (session.run(None, feed)[0].astype(float) for session in sessions)

    # The two take turns, and each keeps its best time, so that other load affects them alike.
    clock = time.thread_time if threads == 1 else time.perf_counter
    best, rounds, end = [np.inf, np.inf], 0, time.monotonic() + seconds
    while rounds < 3 or time.monotonic() < end:
        rounds += 1
        for index, session in enumerate(sessions):
            start = clock()
            session.run(None, feed)
            best[index] = min(best[index], 1000 * (clock() - start))
    cells = (
        path.parent.name,
        size,
        *(f"{milliseconds:.1f}" for milliseconds in best),
        f"{best[0] / best[1]:.2f}",
        f"{np.abs(ours - theirs).max() / np.abs(theirs).max():.0e}",
        "; ".join((*result.rewrites, *result.notes)),
    )
    return f"| {' | '.join(map(str, cells))} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--size", type=parse_size, default="512", help="for a dynamic graph")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--seconds", type=float, default=3, help="for each network")
    args = parser.parse_args()
    print("| Network | Input | Exported, ms | Optimised, ms | Gain | Difference | Rewrites |")
    print("|---|---|--:|--:|--:|--:|---|")
    for path in args.models:
        print(_row(path, args.size, args.threads, args.seconds), flush=True)


if __name__ == "__main__":
    main()
