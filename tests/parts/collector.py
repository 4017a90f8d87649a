"""An OTLP/HTTP receiver on loopback, which parses OpenTelemetry's own protobuf messages."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest


def attributes(item):
    return {a.key: getattr(a.value, a.value.WhichOneof("value")) for a in item.attributes}


class Collector(ThreadingHTTPServer):
    """Keeps each export, with its path and headers."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.exports, self.url = [], f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=(0.02,)).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    @property
    def batches(self):
        return [batch for _, _, export in list(self.exports) for batch in export.resource_spans]

    def spans(self, trace_id=None):
        spans = (s for batch in self.batches for scope in batch.scope_spans for s in scope.spans)
        return [span for span in spans if trace_id in (None, span.trace_id.hex())]


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["content-length"]))
        export = ExportTraceServiceRequest.FromString(body)
        self.server.exports.append((self.path, self.headers, export))
        self.send_response(200)
        self.send_header("content-type", "application/x-protobuf")
        self.send_header("content-length", "0")
        self.end_headers()

    def log_message(self, *_):
        pass
