"""OpenTelemetry traces of requests. Its SDK is imported only where an endpoint is set."""

import os
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from importlib.metadata import version
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from segserve.errors import SetupError, quoted
from segserve.scheduling.timeline import Timeline

if TYPE_CHECKING:
    from opentelemetry.trace import Span

log_fields: ContextVar[dict[str, str] | None] = ContextVar("log_fields", default=None)
"""The ids of the request that is being traced, for every line that it logs."""
_FLUSH_SECONDS = 3  # A dead collector delays the exit by no more than this.
_OFF = "or set OTEL_SDK_DISABLED=true"


def _exporter_setting(name: str) -> str:
    names = (f"OTEL_EXPORTER_OTLP_TRACES_{name}", f"OTEL_EXPORTER_OTLP_{name}")
    return next(filter(None, (os.environ.get(each, "").strip() for each in names)), "")


def wanted() -> bool:
    """Whether the environment asks for traces. Raises if it asks in a way that cannot work."""
    endpoint = _exporter_setting("ENDPOINT")
    protocol = _exporter_setting("PROTOCOL")
    exporter = os.environ.get("OTEL_TRACES_EXPORTER", "").strip().lower()
    disabled = os.environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true"
    if not endpoint or disabled or exporter == "none":
        return False
    if exporter not in ("", "otlp"):
        raise SetupError(f"OTEL_TRACES_EXPORTER is {quoted(exporter)}; use otlp or none")
    if protocol not in ("", "http/protobuf"):
        raise SetupError(
            f"the OTLP protocol is {quoted(protocol)}, and segserve sends only http/protobuf; set "
            f"OTEL_EXPORTER_OTLP_PROTOCOL to that, with the collector's HTTP port (4318), {_OFF}"
        )
    if not _is_http_url(endpoint):  # It may hold a password, so the message does not quote it.
        raise SetupError(
            "the OTLP endpoint is not an HTTP URL; set OTEL_EXPORTER_OTLP_ENDPOINT to one such as "
            f"http://localhost:4318, {_OFF}"
        )
    return True


def _is_http_url(text: str) -> bool:
    try:
        url = urlsplit(text)
        return url.scheme in ("http", "https") and bool(url.hostname) and url.port != 0
    except ValueError:
        return False


class Tracer:
    """Makes each request's spans, which a thread of the SDK exports in batches."""

    def __init__(self) -> None:
        try:
            from opentelemetry import propagate, trace
            from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
            from opentelemetry.sdk.resources import OTELResourceDetector, Resource
            from opentelemetry.sdk.trace import TracerProvider
            from opentelemetry.sdk.trace.export import BatchSpanProcessor

            ours = {"service.name": "segserve", "service.version": version("segserve")}
            resource = Resource.create(ours).merge(OTELResourceDetector().detect())
            self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
            self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
        except ImportError:
            raise SetupError(
                "an OTLP endpoint is set, and tracing needs its extra; in segserve's checkout run "
                f"pip install '.[tracing]', {_OFF}"
            ) from None
        except (ValueError, RuntimeError) as error:
            raise SetupError(
                f"tracing cannot start ({error}); check the OTEL_* variables, {_OFF}"
            ) from None
        self._api = trace
        self._extract = propagate.extract
        self._tracer = self._provider.get_tracer("segserve", ours["service.version"])

    @contextmanager
    def request(self, method: str, headers: Mapping[str, str]) -> Iterator["Span"]:
        """Open a server span in the caller's trace, or in a new one."""
        span = self._tracer.start_span(method, self._extract(headers), self._api.SpanKind.SERVER)
        ids = span.get_span_context()
        token = log_fields.set(
            {"trace_id": f"{ids.trace_id:032x}", "span_id": f"{ids.span_id:016x}"}
        )
        try:
            yield span
        finally:
            log_fields.reset(token)
            span.end()

    def add_stages(self, request: "Span", timeline: Timeline) -> None:
        parent = self._api.set_span_in_context(request)
        for visit in timeline.finish():
            merged = {"segserve.visits": visit.count} if visit.count > 1 else None
            span = self._tracer.start_span(
                visit.stage, parent, attributes=merged, start_time=visit.start
            )
            span.end(visit.end)

    def mark_failed(self, request: "Span", code: str) -> None:
        request.set_attribute("error.type", code)
        request.set_status(self._api.StatusCode.ERROR)

    def close(self) -> None:
        """Send the spans that are still queued, if the collector takes them soon."""
        flush = threading.Thread(target=self._provider.shutdown, name="flush", daemon=True)
        flush.start()
        flush.join(_FLUSH_SECONDS)
