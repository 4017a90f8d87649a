"""Traces, as an OTLP receiver gets them from a real server."""

import json
import re
import secrets
import socket

import pytest
from opentelemetry.proto.trace.v1.trace_pb2 import Span, Status

from parts import graphs
from parts.collector import Collector, attributes
from parts.graphs import Net
from parts.pictures import RED, encode, flat
from parts.server import Server, cli, refused, wait_for

pytestmark = pytest.mark.slow
FILE, CALLER = encode(flat(RED)), "00f067aa0ba902b7"
STAGES = {"queue", "decode", "preprocess", "infer", "postprocess", "encode"}
ENDPOINT, SOON = "OTEL_EXPORTER_OTLP_ENDPOINT", {"OTEL_BSP_SCHEDULE_DELAY": "20"}


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    root = tmp_path_factory.mktemp("store")
    Net().mix().save(root / "rgb")
    graphs.slow().save(root / "slow")
    return root


@pytest.fixture(scope="module")
def collector():
    with Collector() as running:
        yield running


@pytest.fixture(scope="module")
def traced(store, collector):
    env = {ENDPOINT: collector.url, "OTEL_EXPORTER_OTLP_HEADERS": "x-tenant=maps"} | SOON
    server = Server(store, "--log-format", "json", "--timeout", 3, "--threads", 1, env=env)
    yield server
    server.stop()


def caller(flags="01"):
    trace_id = secrets.token_hex(16)
    return trace_id, {"traceparent": f"00-{trace_id}-{CALLER}-{flags}"}


def trace_of(collector, trace_id):
    """The server's span, which is sent last, and the others in order."""
    (request,) = wait_for(
        lambda: [s for s in collector.spans(trace_id) if s.kind == Span.SPAN_KIND_SERVER]
    )
    stages = [span for span in collector.spans(trace_id) if span != request]
    return request, sorted(stages, key=lambda span: span.start_time_unix_nano)


def logged(server, request_id):
    return json.loads(wait_for(lambda: re.search(f".*{request_id}.*", server.log))[0])


def test_request_joins_the_callers_trace_with_a_span_for_each_stage(traced, collector):
    trace_id, headers = caller()
    reply = traced.segment(FILE, "rgb", headers | {"tracestate": "vendor=7"})
    request, stages = trace_of(collector, trace_id)
    assert (request.name, request.parent_span_id.hex()) == ("POST /segment", CALLER)
    assert (request.trace_state, request.status.code) == ("vendor=7", Status.STATUS_CODE_UNSET)
    assert attributes(request) == {
        "http.request.method": "POST",
        "http.route": "/segment",
        "http.response.status_code": 200,
        "url.path": "/segment",
        "url.scheme": "http",
        "segserve.model": "rgb",
        "segserve.model_version": 1,
        "segserve.model_fingerprint": reply.headers["x-model-fingerprint"],
        "segserve.request_id": reply.headers["x-request-id"],
    }
    assert {span.name for span in stages} == STAGES
    assert {span.parent_span_id for span in stages} == {request.span_id}
    times = [t for span in stages for t in (span.start_time_unix_nano, span.end_time_unix_nano)]
    times = [request.start_time_unix_nano, *times, request.end_time_unix_nano]
    assert times == sorted(times)
    line = logged(traced, reply.headers["x-request-id"])
    assert (line["trace_id"], line["span_id"]) == (trace_id, request.span_id.hex())
    path, sent, _ = collector.exports[-1]
    assert (path, sent["x-tenant"]) == ("/v1/traces", "maps")
    assert attributes(collector.batches[-1].resource)["service.name"] == "segserve"


@pytest.mark.parametrize("headers", [{}, {"traceparent": "00-nonsense", "tracestate": "=<b>"}])
def test_request_with_no_usable_parent_starts_a_trace(traced, collector, headers):
    line = logged(traced, traced.segment(FILE, "rgb", headers).headers["x-request-id"])
    request, stages = trace_of(collector, line["trace_id"])
    assert request.parent_span_id == b"" and stages and "<b>" not in traced.log


def test_probes_and_unsampled_requests_send_nothing(traced, collector):
    (probe, probing), (unsampled, quiet), (last, loud) = caller(), caller("00"), caller()
    for path in ("/readyz", "/metrics"):
        assert traced.get(path, headers=probing).status_code == 200
    reply = traced.segment(FILE, "rgb", quiet)
    traced.get("/models/rgb", headers=loud)
    assert trace_of(collector, last)[0].name == "GET /models/{name}"
    assert collector.spans(probe) == collector.spans(unsampled) == []
    assert logged(traced, reply.headers["x-request-id"])["trace_id"] == unsampled


def test_hundreds_of_tiles_make_a_bounded_trace(traced, collector):
    trace_id, headers = caller()
    image = encode(flat(RED, 160, 160))
    assert traced.segment(image, "rgb", headers, tile=8, stride=8).status_code == 200
    _, stages = trace_of(collector, trace_id)
    runs = [attributes(s).get("segserve.visits", 1) for s in stages if s.name == "infer"]
    assert sum(runs) == 20 * 20 and len(stages) <= 106 and {s.name for s in stages} == STAGES


def test_timeout_is_an_error_that_shows_its_stage_and_a_refusal_is_none(traced, collector):
    (late, first), (wrong, second) = caller(), caller()
    refused(traced.segment(encode(flat(RED, 2000, 2000)), "slow", first), 504, "deadline_exceeded")
    request, stages = trace_of(collector, late)
    assert request.status.code == Status.STATUS_CODE_ERROR and stages[-1].name == "infer"
    assert attributes(request)["error.type"] == "deadline_exceeded"
    refused(traced.segment(FILE, "rgb", second, classes="s3cret"), 422, "invalid_option")
    request, _ = trace_of(collector, wrong)
    assert request.status.code == Status.STATUS_CODE_UNSET and "s3cret" not in str(request)


@pytest.mark.parametrize("workers", [1, 2])
def test_spans_that_are_queued_at_sigterm_are_sent(store, serve, collector, workers):
    env = {"OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": f"{collector.url}/own"}
    env |= {"OTEL_BSP_SCHEDULE_DELAY": "600000", "OTEL_SERVICE_NAME": "roads"}
    server, (trace_id, headers) = serve(store / "rgb", "--workers", workers, env=env), caller()
    assert server.segment(FILE, headers=headers).status_code == 200
    server.stop()
    assert {span.name for span in collector.spans(trace_id)} == STAGES | {"POST /segment"}
    assert collector.exports[-1][0] == "/own"
    assert attributes(collector.batches[-1].resource)["service.name"] == "roads"


@pytest.mark.parametrize("listens", [False, True], ids=["refuses", "never answers"])
def test_dead_collector_harms_no_request_nor_the_stop(store, serve, listens):
    with socket.socket() as dead:
        dead.bind(("127.0.0.1", 0))
        if listens:
            dead.listen()
        env = {ENDPOINT: f"http://127.0.0.1:{dead.getsockname()[1]}"} | SOON
        env |= {"OTEL_EXPORTER_OTLP_TIMEOUT": "600", "OTEL_BSP_MAX_QUEUE_SIZE": "512"}
        server = serve(store / "rgb", env=env)
        assert {server.segment(FILE).status_code for _ in range(100)} == {200}
        server.process.terminate()
        assert server.process.wait(20) == 0


@pytest.mark.parametrize("off", [None, "OTEL_SDK_DISABLED=true", "OTEL_TRACES_EXPORTER=none"])
def test_when_off_the_sdk_is_not_even_imported(store, serve, collector, off):
    env = dict([off.split("=")]) | {ENDPOINT: collector.url} if off else {}
    server = serve(store / "rgb", env=env | {"PYTHONPROFILEIMPORTTIME": "1"})
    logged_id = server.segment(FILE, headers=caller()[1]).headers["x-request-id"]
    wait_for(lambda: logged_id in server.log)
    assert "segserve.tracing" in server.log
    assert "opentelemetry.sdk" not in server.log and "trace_id" not in server.log


@pytest.mark.parametrize(
    ("env", "words"),
    [
        ({"OTEL_EXPORTER_OTLP_PROTOCOL": "grpc"}, "http/protobuf"),
        ({"OTEL_TRACES_EXPORTER": "zipkin"}, "otlp or none"),
        ({ENDPOINT: "localhost:4318"}, "not an HTTP URL"),
        ({"OTEL_BSP_MAX_QUEUE_SIZE": "-1"}, "OTEL_*"),
    ],
)
def test_variables_that_cannot_work_are_one_line(collector, env, words):
    done = cli("serve", "--port", 0, env={ENDPOINT: collector.url} | env, ok=False)
    (line,) = done.stderr.splitlines()
    assert words in line


def test_without_the_extra_an_endpoint_is_refused_with_the_install_command(collector, tmp_path):
    (tmp_path / "opentelemetry").mkdir()
    (tmp_path / "opentelemetry/sdk.py").write_text("raise ModuleNotFoundError")
    done = cli("serve", "--port", 0, env={ENDPOINT: collector.url}, cwd=tmp_path, ok=False)
    assert "pip install '.[tracing]'" in done.stderr
