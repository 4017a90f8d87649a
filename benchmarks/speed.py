"""segserve beside the bare network and the peers. Prints Markdown."""

import argparse
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path
from statistics import median

import numpy as np

from benchmarks import chart, workloads
from benchmarks.contenders import EXACT, NEAREST, OURS, contenders, form
from benchmarks.driving import Running, segserve, started
from benchmarks.workloads import Workload
from segserve.system.limits import usable_cores

BARE = "Bare network"


def compare(workload: Workload, rounds: int, seconds: float) -> dict[str, float]:
    """Print one workload's tables, and return each server's images a second."""
    cores, rates, latencies = usable_cores(), defaultdict(list), defaultdict(list)
    with ExitStack() as stack:
        field, replies = {}, {}
        for contender in contenders(workload, cores):
            try:
                server = stack.enter_context(started(contender.command, contender.ready))
                replies[contender.name] = server.ask(contender.call(workload.photo))
                field[contender.name] = contender, server
            except RuntimeError as error:
                print(
                    f"{contender.name} cannot serve {workload.folder.name}: {error}",
                    file=sys.stderr,
                )
        for _ in range(rounds):
            rates[BARE].append(workloads.bare_rate(workload, cores, seconds))
            for name, (contender, server) in field.items():
                rate, times = server.load(contender.call(workload.photo), 4, seconds)
                rates[name].append(rate)
                latencies[name, 4] += times
                latencies[name, 1] += server.load(contender.call(workload.photo), 1, seconds / 2)[1]

        def share(name: str) -> float:
            return median(a / b for a, b in zip(rates[name], rates[BARE], strict=True))

        exact = field[EXACT][0].labels(replies[EXACT])
        print(f"\n### {workload.folder.name}\n")
        print(
            "| | Images/s | Of the bare network | p50 / p99 ms, 1 client | 4 clients "
            "| Peak MB | Reply kB | Exact |"
        )
        print("|---|--:|--:|--:|--:|--:|--:|--:|")
        print(f"| {BARE} | {median(rates[BARE]):.3g} | 100% | | | | | |")
        for name, (contender, server) in field.items():
            one, four = (
                "{:.0f} / {:.0f}".format(*1000 * np.percentile(latencies[name, n], [50, 99]))
                for n in (1, 4)
            )
            agreement = (contender.labels(replies[name]) == exact).mean()
            print(
                f"| {name} | {median(rates[name]):.3g} | {share(name):.0%} | {one} | {four} "
                f"| {server.peak_mb:.0f} | {len(replies[name]) / 1000:.0f} | {agreement:.3%} |"
            )
        ours, nearest, dense = (field[name][1] for name in (OURS, NEAREST, EXACT))
        ratios = {
            "throughput / the bare network's": share(OURS),
            "p50 at 1 client / plain nearest": median(latencies[OURS, 1])
            / median(latencies[NEAREST, 1]),
            "peak memory / plain nearest": ours.peak_mb / nearest.peak_mb,
        }
        ratios |= _noisy(workload, ours, dense, seconds)
    ratios |= _fresh(workload, seconds)
    print(*(f"\n- {name}: {value:.2f}" for name, value in ratios.items()), sep="", flush=True)
    return {name: median(rates[name]) for name in field}


def _p50(server: Running, photo: bytes, seconds: float) -> float:
    return median(server.load(form(photo), 1, seconds / 2)[1])


def _noisy(workload: Workload, ours: Running, dense: Running, seconds: float) -> dict[str, float]:
    photo, before = workload.other_photo, ours.peak_mb
    ours.load(form(photo), 4, seconds / 2)
    return {
        "noisy mask: p50 / dense way": _p50(ours, photo, seconds) / _p50(dense, photo, seconds),
        "noisy mask: peak memory / usual": ours.peak_mb / before,
    }


def _fresh(workload: Workload, seconds: float) -> dict[str, float]:
    small, large = (
        workloads.resized(workload.photo, *size) for size in ((1920, 1080), (6072, 3415))
    )
    with segserve(workload.folder) as server:
        times = server.load(form(small), 1, seconds)[1]
        peak, busy = server.peak_mb, server.cpu_seconds
        time.sleep(5)
        return {
            "first request / p50": times[0] / median(times),
            "idle: % of a core": (server.cpu_seconds - busy) / 5 * 100,
            "ten times the pixels: time": _p50(server, large, seconds) / median(times),
            "ten times the pixels: peak memory": server.peak_mb / peak,
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "folder", nargs="?", type=Path, help="the workloads; else the built-in model"
    )
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=6, help="of each measurement")
    parser.add_argument("--chart", type=Path, help="write an SVG here")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        prepared = workloads.prepare(arguments.folder, Path(scratch))
        rates = {w.folder.name: compare(w, arguments.rounds, arguments.seconds) for w in prepared}
    if arguments.chart:
        arguments.chart.write_text(chart.bars(rates))


if __name__ == "__main__":
    main()
