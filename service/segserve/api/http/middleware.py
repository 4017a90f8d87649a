"""What happens around every request: its id, the API key, errors, the log line, metrics, traces."""

import asyncio
import base64
import logging
import re
import secrets
from collections.abc import Sequence
from contextlib import suppress
from urllib.parse import quote

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from segserve.api.http.stream import HttpStream, UploadThrottle
from segserve.api.problems import HttpError, HttpProblem, Protocol, as_rfc_9457, problem_of
from segserve.api.routes import health, page, stream
from segserve.dataplane.call import Call
from segserve.dataplane.plane import DataPlane
from segserve.errors import ClientGone
from segserve.tracing import Tracer

log = logging.getLogger(__name__)
_PLAIN_ID = re.compile(r"[\w.:@=+/-]{1,128}", re.ASCII)
_KEY_ADVICE = "send it as Authorization: Bearer KEY, or X-API-Key"


def _offered_keys(headers: Headers) -> list[bytes]:
    keys = [headers.get("x-api-key", "")]
    scheme, _, token = headers.get("authorization", "").partition(" ")
    if scheme.lower() == "bearer":
        keys.append(token.strip())
    return [key.encode("latin-1") for key in keys]


def _basic_password(headers: Headers) -> bytes:
    scheme, _, encoded = headers.get("authorization", "").partition(" ")
    if scheme.lower() != "basic":
        return b""
    try:
        return base64.b64decode(encoded).partition(b":")[2]
    except ValueError:
        return b""


def _route(scope: Scope) -> str | None:
    return getattr(scope.get("route"), "path_format", None)


def _span_attributes(
    scope: Scope, call: Call, status: int, problem: HttpProblem | None
) -> dict[str, str | int]:
    """Return what the log line holds, under OpenTelemetry's names."""
    attributes = {
        "http.request.method": scope["method"],
        "http.route": _route(scope),
        "http.response.status_code": status,
        "url.path": scope["path"][:200],
        "url.scheme": scope["scheme"],
        "segserve.request_id": call.id,
        "segserve.model": call.model_name,
        "segserve.model_version": call.version,
        "segserve.model_fingerprint": call.fingerprint,
        "segserve.code": problem.code if problem else None,
    }
    return {name: value for name, value in attributes.items() if value}


async def _flush_at_shutdown(tracer: Tracer, receive: Receive, send: Send) -> None:
    """Send the last spans as the server stops. A worker ends by a signal, so atexit would not do."""
    await receive()
    await send({"type": "lifespan.startup.complete"})
    with suppress(asyncio.CancelledError):  # A second Ctrl-C skips the shutdown.
        await receive()
        tracer.close()
        await send({"type": "lifespan.shutdown.complete"})


class RequestMiddleware:
    """Wraps every request: its id, the API key, error replies, the log line, metrics and its trace."""

    def __init__(
        self, app: ASGIApp, plane: DataPlane, tracer: Tracer | None, protocols: Sequence[Protocol]
    ) -> None:
        self._app = app
        self._plane = plane
        self._tracer = tracer
        self._throttle = UploadThrottle()
        self._by_root = {root: protocol for protocol in protocols for root in protocol.roots}
        self._probes = {*health.PROBES, *(path for p in protocols for path in p.probes)}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        tracer = self._tracer
        if tracer and scope["type"] == "lifespan":
            await _flush_at_shutdown(tracer, receive, send)
            return
        headers = Headers(scope=scope)
        given = headers.get("x-request-id", "")
        call = Call(self._plane, given if _PLAIN_ID.fullmatch(given) else secrets.token_hex(16))
        scope["segserve"] = call
        if scope["type"] == "websocket":
            await self._stream(scope, receive, send, call)
            return
        if not tracer or self._is_routine(scope["path"]):
            await self._handle(scope, receive, send, headers, call)
            return
        with tracer.request(scope["method"], headers) as span:
            call.timeline.keeps_visits = span.is_recording()
            status, problem = await self._handle(scope, receive, send, headers, call)
            if span.is_recording():
                span.update_name(f"{scope['method']} {_route(scope) or ''}".strip())
                span.set_attributes(_span_attributes(scope, call, status, problem))
                if problem and status >= 500:
                    tracer.mark_failed(span, problem.code)
                tracer.add_stages(span, call.timeline)

    def _is_routine(self, path: str) -> bool:
        return path in self._probes or path == "/metrics"

    async def _handle(
        self, scope: Scope, receive: Receive, send: Send, headers: Headers, call: Call
    ) -> tuple[int, HttpProblem | None]:
        http = HttpStream(
            headers, receive, send, call.id, self._plane.settings.timeout, self._throttle
        )
        problem = await self._answer(scope, http, headers, call)
        if problem and http.status is None and problem.code != ClientGone.code:
            with suppress(ClientGone):
                await self._render(problem, scope, call)(scope, http.receive, http.send)
        status = problem.status if problem else (http.status or 0)
        routine = self._is_routine(scope["path"])
        if not routine:
            call.count(_route(scope) or "other", status)
        self._log(scope["method"], scope["path"], call, problem, status, routine)
        return status, problem

    async def _answer(
        self, scope: Scope, http: HttpStream, headers: Headers, call: Call
    ) -> HttpProblem | None:
        try:
            with call:
                self._check_access(scope, headers)
                await self._app(scope, http.receive, http.send)
        except Exception as error:
            return problem_of(error, call.id)
        return None

    async def _stream(self, scope: Scope, receive: Receive, send: Send, call: Call) -> None:
        """A stream's frames are counted one by one. Those that go as planned are logged as routine."""

        def report(frame: Call, problem: HttpProblem | None) -> None:
            status = problem.status if problem else 200
            frame.count(stream.PATH, status)
            self._log("FRAME", stream.PATH, frame, problem, status, status in (200, 429, 499))

        socket = stream.Socket(scope, receive, send, report)
        problem = None
        try:
            with call:
                self._check_access(scope, Headers(scope=scope))
                await socket.serve(call)
        except Exception as error:
            problem = problem_of(error, call.id)
            call.count(stream.PATH, problem.status)
        self._log("GET", stream.PATH, call, problem, problem.status if problem else 101, False)
        await socket.close(problem, call.id)

    def _check_access(self, scope: Scope, headers: Headers) -> None:
        path = scope["path"]
        metrics_port = self._plane.settings.metrics_port
        if metrics_port and scope["server"][1] == metrics_port:
            if path != "/metrics":
                raise HttpError("unknown_route", "this port serves only /metrics")
            return
        if path in self._probes or path in page.PATHS:
            return
        protocol = self._protocol(path)
        if protocol and protocol.keyless and protocol.keyless.fullmatch(path):
            return
        keys = _offered_keys(headers)
        advice = _KEY_ADVICE
        if path == stream.PATH:
            keys += stream.offered_keys(headers)
            advice += stream.KEY_ADVICE
        elif protocol and protocol.basic_auth:
            keys.append(_basic_password(headers))
            advice = "send it as the password of Basic authentication"
        self._plane.check_key(keys, advice)

    def _protocol(self, path: str) -> Protocol | None:
        return self._by_root.get(path.lstrip("/").partition("/")[0])

    def _render(self, problem: HttpProblem, scope: Scope, call: Call) -> Response:
        protocol = self._protocol(scope["path"])
        return protocol.error(problem, call) if protocol else as_rfc_9457(problem, call.id)

    def _log(
        self,
        method: str,
        path: str,
        call: Call,
        problem: HttpProblem | None,
        status: int,
        routine: bool,
    ) -> None:
        if routine:
            level = logging.DEBUG
        elif status == 500:
            level = logging.ERROR
        else:
            level = logging.INFO
        if not log.isEnabledFor(level):
            return
        # The query and a 4xx's detail are left out, since they can quote what a client sent.
        fields = {"status": status, "ms": round(call.seconds * 1000, 1), "request_id": call.id}
        if call.model_name:
            fields["model"] = call.model_name
        if call.fingerprint:
            fields["version"] = call.version
            fields["fingerprint"] = call.fingerprint
        if problem:
            fields["code"] = problem.code
            if status == 500:
                fields["detail"] = problem.detail
        as_text = self._plane.settings.log_format == "text"
        shown = quote(path[:200], "/@:,") if as_text else path[:200]
        log.log(level, "%s %s", method, shown, extra={"fields": fields})
