"""What happens around every request: its id, the API key, errors, the log line, metrics, traces."""

import asyncio
import errno
import hmac
import logging
import re
import secrets
from collections.abc import Sequence
from contextlib import suppress
from time import perf_counter
from urllib.parse import quote

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from segserve.api.http.stream import HttpStream, UploadThrottle
from segserve.api.problems import HttpError, Problem, as_rfc_9457
from segserve.api.protocol import Protocol
from segserve.api.routes import health, page
from segserve.api.service import RequestState, Service
from segserve.errors import Busy, ClientGone, SegserveError
from segserve.tracing import Tracer

log = logging.getLogger(__name__)
_PLAIN_ID = re.compile(r"[\w.:@=+/-]{1,128}", re.ASCII)


def _is_shortage(error: Exception) -> bool:
    if isinstance(error, OSError):
        return error.errno in (errno.EMFILE, errno.ENFILE, errno.ENOMEM)
    return isinstance(error, MemoryError) or "can't start new thread" in str(error)


def _route(scope: Scope) -> str | None:
    return getattr(scope.get("route"), "path_format", None)


def _span_attributes(
    scope: Scope, state: RequestState, status: int, problem: Problem | None
) -> dict[str, str | int]:
    """What the log line holds, under OpenTelemetry's names."""
    attributes = {
        "http.request.method": scope["method"],
        "http.route": _route(scope),
        "http.response.status_code": status,
        "url.path": scope["path"][:200],
        "url.scheme": scope["scheme"],
        "segserve.request_id": state.id,
        "segserve.model": state.model,
        "segserve.model_version": state.version,
        "segserve.model_fingerprint": state.fingerprint,
        "segserve.code": problem and problem.code,
    }
    return {name: value for name, value in attributes.items() if value}


async def _flush_at_shutdown(tracer: Tracer, receive: Receive, send: Send) -> None:
    """ASGI's lifespan. A worker process ends by a signal, so atexit would never be called."""
    await receive()
    await send({"type": "lifespan.startup.complete"})
    with suppress(asyncio.CancelledError):  # A second Ctrl-C skips the shutdown.
        await receive()
        tracer.close()
        await send({"type": "lifespan.shutdown.complete"})


class RequestMiddleware:
    """Wraps every request: its id, the API key, error replies, the log line, metrics and its trace."""

    def __init__(self, app: ASGIApp, service: Service, protocols: Sequence[Protocol]) -> None:
        self._app, self._service = app, service
        self._throttle = UploadThrottle()
        self._by_root = {root: protocol for protocol in protocols for root in protocol.roots}
        self._probes = {*health.PROBES, *(path for p in protocols for path in p.probes)}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        tracer = self._service.tracer
        if tracer and scope["type"] == "lifespan":
            await _flush_at_shutdown(tracer, receive, send)
            return
        headers = Headers(scope=scope)
        given = headers.get("x-request-id", "")
        state = RequestState(
            self._service, given if _PLAIN_ID.fullmatch(given) else secrets.token_hex(16)
        )
        scope["segserve"] = state
        if not tracer or self._is_routine(scope["path"]):
            await self._handle(scope, receive, send, headers, state)
            return
        with tracer.request(scope["method"], headers) as span:
            state.timeline.keeps_visits = span.is_recording()
            status, problem = await self._handle(scope, receive, send, headers, state)
            if span.is_recording():
                span.update_name(f"{scope['method']} {_route(scope) or ''}".strip())
                span.set_attributes(_span_attributes(scope, state, status, problem))
                if problem and status >= 500:
                    tracer.mark_failed(span, problem.code)
                tracer.add_stages(span, state.timeline)

    def _is_routine(self, path: str) -> bool:
        return path in self._probes or path == "/metrics"

    async def _handle(
        self, scope: Scope, receive: Receive, send: Send, headers: Headers, state: RequestState
    ) -> tuple[int, Problem | None]:
        start = perf_counter()
        stream = HttpStream(
            headers, receive, send, state.id, self._service.settings.timeout, self._throttle
        )
        problem = await self._answer(scope, stream, headers, state)
        if problem and stream.status is None and problem.code != ClientGone.code:
            with suppress(ClientGone):
                await self._render(problem, scope, state)(scope, stream.receive, stream.send)
        status = problem.status if problem else stream.status or 0
        self._record(scope, state, problem, status, perf_counter() - start)
        return status, problem

    async def _answer(
        self, scope: Scope, stream: HttpStream, headers: Headers, state: RequestState
    ) -> Problem | None:
        try:
            self._check_access(scope, headers)
            await self._app(scope, stream.receive, stream.send)
        except SegserveError as error:
            # Its traceback holds the upload and the arrays, in a cycle with the future.
            error.__traceback__ = error.__context__ = None
            return Problem.of(error)
        except Exception as error:
            if _is_shortage(error):
                log.warning("the system is short of resources: %r", error)
                return Problem.of(Busy("the system is short of memory, threads or files"))
            log.exception("unexpected error", extra={"fields": {"request_id": state.id}})
            return Problem.of(SegserveError(f"a fault in segserve; its log has request {state.id}"))
        finally:
            state.end()
        return None

    def _check_access(self, scope: Scope, headers: Headers) -> None:
        path, metrics_port = scope["path"], self._service.settings.metrics_port
        if metrics_port and scope["server"][1] == metrics_port:
            if path != "/metrics":
                raise HttpError("unknown_route", "this port serves only /metrics")
        elif path not in self._probes and path not in page.PATHS:
            self._check_key(headers)

    def _check_key(self, headers: Headers) -> None:
        if not (key := self._service.settings.api_key):
            return
        scheme, _, token = headers.get("authorization", "").partition(" ")
        offered = (
            token.strip() if scheme.lower() == "bearer" else "",
            headers.get("x-api-key", ""),
        )
        wanted = key.get_secret_value().encode()
        if not any(hmac.compare_digest(text.encode("latin-1"), wanted) for text in offered):
            raise HttpError(
                "unauthorized",
                "the API key is missing or wrong; send it as Authorization: Bearer KEY, or X-API-Key",
                {"WWW-Authenticate": "Bearer"},
            )

    def _render(self, problem: Problem, scope: Scope, state: RequestState) -> Response:
        protocol = self._by_root.get(scope["path"].lstrip("/").partition("/")[0])
        return protocol.error(problem, state) if protocol else as_rfc_9457(problem, state.id)

    def _record(
        self,
        scope: Scope,
        state: RequestState,
        problem: Problem | None,
        status: int,
        seconds: float,
    ) -> None:
        path = scope["path"]
        if not (routine := self._is_routine(path)):
            self._service.metrics.count(_route(scope) or "other", state.model, status)
        if state.seconds and not problem:
            self._service.metrics.time(state.model, seconds, state.seconds)
        level = logging.DEBUG if routine else logging.ERROR if status == 500 else logging.INFO
        if log.isEnabledFor(level):
            # The query and a 4xx's detail are left out, since they can quote what a client sent.
            fields = {"status": status, "ms": round(seconds * 1000, 1), "request_id": state.id}
            fields |= {"model": state.model} if state.model else {}
            if state.fingerprint:
                fields |= {"version": state.version, "fingerprint": state.fingerprint}
            fields |= {"code": problem.code} if problem else {}
            fields |= {"detail": problem.detail} if problem and status == 500 else {}
            as_text = self._service.settings.log_format == "text"
            shown = quote(path[:200], "/@:,") if as_text else path[:200]
            log.log(level, "%s %s", scope["method"], shown, extra={"fields": fields})
