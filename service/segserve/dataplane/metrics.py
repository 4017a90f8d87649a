"""Prometheus metrics. No label takes a value that a client chooses."""

import multiprocessing
import os
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import prometheus_client as prometheus
import psutil
from prometheus_client import multiprocess
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from segserve.models.registry import Registry
from segserve.scheduling.scheduler import Scheduler

_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 120)
_STATES = ("idle", "loading", "ready", "failed", "missing")
_MOST_TIMED = 100  # Each model's histograms are over a hundred series, which are never dropped.
_OTHERS = "/others"  # No folder can have this name.
_GAUGES: dict[str, tuple[str, Callable[[Scheduler], float]]] = {
    "queue_depth": ("Requests waiting for a core or a device.", lambda s: s.unfinished - s.working),
    "requests_running": ("Requests on a core or a device.", lambda s: s.working),
    "workers": ("Requests that can run at once, in all processes.", lambda s: s.slots),
    "reserved_bytes": ("Memory set aside for requests and loads.", lambda s: s.memory.reserved),
}


class Metrics(Collector):
    """The server's Prometheus metrics. Among several workers, each reports the sums of them all."""

    def __init__(self, models: Registry, scheduler: Scheduler, among_workers: bool) -> None:
        self._models = models
        self._scheduler = scheduler
        self._all = prometheus.CollectorRegistry()
        self._all.register(self)
        if among_workers:
            self._all.register(_AllWorkers())
        else:
            prometheus.ProcessCollector(registry=self._all)
        own = None if among_workers else self._all
        self._requests = prometheus.Counter(
            "segserve_requests",
            "Requests answered, probes aside.",
            ["route", "model", "status"],
            registry=own,
        )
        self._durations = prometheus.Histogram(
            "segserve_request_seconds",
            "From first byte to last, for requests that gave a result.",
            ["model"],
            buckets=_BUCKETS,
            registry=own,
        )
        self._stages = prometheus.Histogram(
            "segserve_stage_seconds",
            "Time in each stage, for requests that gave a result.",
            ["model", "stage"],
            buckets=_BUCKETS,
            registry=own,
        )
        self._series: dict[str, dict[str, prometheus.Histogram]] = {}
        self._gauges = {
            prometheus.Gauge(
                f"segserve_{name}", text, registry=own, multiprocess_mode="livesum"
            ): read
            for name, (text, read) in _GAUGES.items()
        }

    def count(self, route: str, model: str, status: int) -> None:
        self._requests.labels(route, model, status).inc()

    def time(self, model: str, total: float, stages: dict[str, float]) -> None:
        """Once many models have their own series, further ones that load on demand share one."""
        if model not in self._series and len(self._series) >= _MOST_TIMED:
            entry = self._models.entries.get(model)
            model = model if entry and entry.stays else _OTHERS
        series = self._series.get(model)  # Finding a series costs more than using it.
        if not series:
            series = self._series[model] = {s: self._stages.labels(model, s) for s in stages}
        self._durations.labels(model).observe(total)
        for stage, seconds in stages.items():
            series[stage].observe(seconds)

    def update_gauges(self) -> None:
        for gauge, read in self._gauges.items():
            gauge.set(read(self._scheduler))

    def collect(self) -> Iterator[GaugeMetricFamily]:
        states = GaugeMetricFamily(
            "segserve_model_state", "1 for the state that a model is in.", labels=["model", "state"]
        )
        errors = GaugeMetricFamily(
            "segserve_model_error", "1 where the last load failed.", labels=["model"]
        )
        info = GaugeMetricFamily(
            "segserve_model_info",
            "1 for each loaded version.",
            labels=["model", "version", "fingerprint"],
        )
        current = {
            name: "missing" for name, state in self._models.unready().items() if state == "missing"
        }
        for entry in self._models.entries.values():
            current[entry.name] = entry.state
            if entry.error or current[entry.name] != "idle":
                errors.add_metric([entry.name], bool(entry.error))
        for name, now in current.items():
            # A store may hold thousands of idle models, so each has a single series.
            for state in ["idle"] if now == "idle" else _STATES:
                states.add_metric([name, state], now == state)
        for model in self._models.models:
            info.add_metric([model.name, str(model.version), model.fingerprint], 1)
        yield from (states, errors, info)

    def text(self) -> bytes:
        self.update_gauges()
        return prometheus.generate_latest(self._all)


class _AllWorkers(Collector):
    """What every worker has written to the shared folder, and the size of their processes."""

    def collect(self) -> Iterator[Metric]:
        parent = multiprocessing.parent_process()
        assert parent
        supervisor = psutil.Process(parent.pid)
        pids = [supervisor.pid, *(child.pid for child in supervisor.children())]
        for file in Path(os.environ["PROMETHEUS_MULTIPROC_DIR"]).glob("gauge_livesum_*.db"):
            pid = int(file.stem.rpartition("_")[2])
            if pid not in pids:
                multiprocess.mark_process_dead(pid)  # type: ignore[no-untyped-call]
        yield from multiprocess.MultiProcessCollector(None).collect()  # type: ignore[no-untyped-call]
        collectors = (
            prometheus.ProcessCollector(pid=partial(str, pid), registry=None) for pid in pids
        )
        each = (collector.collect() for collector in collectors)
        for first, *others in zip(*filter(None, each), strict=False):
            if first.name != "process_start_time_seconds":
                total = sum(family.samples[0].value for family in (first, *others))
                first.samples[0] = first.samples[0]._replace(value=total)
            yield first
