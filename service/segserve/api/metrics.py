"""Prometheus metrics. No label takes a value that a client chooses."""

from collections.abc import Iterator

import prometheus_client as prometheus
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from segserve.models.registry import Registry
from segserve.scheduling.scheduler import Scheduler

_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 120)


class Metrics(Collector):
    """The server's Prometheus counters, and gauges that are read at each scrape."""

    def __init__(self, models: Registry, scheduler: Scheduler) -> None:
        self._models, self._scheduler = models, scheduler
        self._all = prometheus.CollectorRegistry()
        self._all.register(self)
        prometheus.ProcessCollector(registry=self._all)
        self._requests = prometheus.Counter(
            "segserve_requests",
            "Requests answered, probes aside.",
            ["route", "model", "status"],
            registry=self._all,
        )
        self._durations = prometheus.Histogram(
            "segserve_request_seconds",
            "From first byte to last, for requests that gave a result.",
            ["model"],
            buckets=_BUCKETS,
            registry=self._all,
        )
        self._stages = prometheus.Histogram(
            "segserve_stage_seconds",
            "Time in each stage, for requests that gave a result.",
            ["model", "stage"],
            buckets=_BUCKETS,
            registry=self._all,
        )

    def count(self, route: str, model: str, status: int) -> None:
        self._requests.labels(route, model, status).inc()

    def time(self, model: str, total: float, stages: dict[str, float]) -> None:
        self._durations.labels(model).observe(total)
        for stage, seconds in stages.items():
            self._stages.labels(model, stage).observe(seconds)

    def collect(self) -> Iterator[GaugeMetricFamily]:
        scheduler = self._scheduler
        for name, meaning, value in (
            (
                "queue_depth",
                "Requests waiting for a core.",
                scheduler.unfinished - scheduler.running,
            ),
            ("requests_running", "Requests on a core.", scheduler.running),
            ("workers", "Requests that can be on a core at once.", scheduler.slots),
            (
                "reserved_bytes",
                "Memory set aside for requests and loads.",
                scheduler.memory.reserved,
            ),
        ):
            yield GaugeMetricFamily(f"segserve_{name}", meaning, value)
        states = GaugeMetricFamily(
            "segserve_model_state", "1 for the state that a model is in.", labels=["model", "state"]
        )
        errors = GaugeMetricFamily(
            "segserve_model_error", "1 where the last load failed.", labels=["model"]
        )
        for entry in self._models.entries.values():
            errors.add_metric([entry.name], bool(entry.error))
            for state in ("loading", "ready", "failed"):
                states.add_metric([entry.name, state], entry.state == state)
        yield from (states, errors)

    def text(self) -> bytes:
        return prometheus.generate_latest(self._all)
