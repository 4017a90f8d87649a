"""What happens around every request: its id, the API key, errors, the log line and metrics."""

import errno
import hmac
import logging
import re
import secrets
from collections.abc import Sequence
from contextlib import suppress
from time import perf_counter

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from segserve.api.http.stream import HttpStream, UploadThrottle
from segserve.api.problems import HttpError, Problem, as_rfc_9457
from segserve.api.protocol import Protocol
from segserve.api.routes import health, page
from segserve.api.service import RequestState, Service
from segserve.errors import Busy, ClientGone, SegserveError

log = logging.getLogger(__name__)
_PLAIN_ID = re.compile(r"[\w.:@=+/-]{1,128}", re.ASCII)


def _is_shortage(error: Exception) -> bool:
    if isinstance(error, OSError):
        return error.errno in (errno.EMFILE, errno.ENFILE, errno.ENOMEM)
    return isinstance(error, MemoryError) or "can't start new thread" in str(error)


class RequestMiddleware:
    """Wraps every request: its id, the API key, error replies, the log line and metrics."""

    def __init__(self, app: ASGIApp, service: Service, protocols: Sequence[Protocol]) -> None:
        self._app, self._service = app, service
        self._throttle = UploadThrottle()
        self._by_root = {root: protocol for protocol in protocols for root in protocol.roots}
        self._probes = {*health.PROBES, *(path for p in protocols for path in p.probes)}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        start, headers = perf_counter(), Headers(scope=scope)
        given = headers.get("x-request-id", "")
        state = RequestState(
            self._service, given if _PLAIN_ID.fullmatch(given) else secrets.token_hex(16)
        )
        scope["segserve"] = state
        stream = HttpStream(
            headers, receive, send, state.id, self._service.settings.timeout, self._throttle
        )
        problem = await self._answer(scope, stream, headers, state)
        if problem and stream.status is None and problem.code != ClientGone.code:
            with suppress(ClientGone):
                await self._render(problem, scope, state)(scope, stream.receive, stream.send)
        self._record(scope, state, problem, stream.status or 0, perf_counter() - start)

    async def _answer(
        self, scope: Scope, stream: HttpStream, headers: Headers, state: RequestState
    ) -> Problem | None:
        try:
            with state.held:
                if scope["path"] not in self._probes and scope["path"] not in page.PATHS:
                    self._check_key(headers)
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
        return None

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
        self, scope: Scope, state: RequestState, problem: Problem | None, sent: int, seconds: float
    ) -> None:
        status, path = problem.status if problem else sent, scope["path"]
        routine = path in self._probes or path == "/metrics"
        if not routine:
            route = getattr(scope.get("route"), "path_format", "other")
            self._service.metrics.count(route, state.model, status)
        if state.seconds and not problem:
            self._service.metrics.time(state.model, seconds, state.seconds)
        level = logging.DEBUG if routine else logging.ERROR if status == 500 else logging.INFO
        if log.isEnabledFor(level):
            # The query and a 4xx's detail are left out, since they can quote what a client sent.
            fields = {"status": status, "ms": round(seconds * 1000, 1), "request_id": state.id}
            fields |= {"model": state.model} if state.model else {}
            fields |= {"code": problem.code} if problem else {}
            fields |= {"detail": problem.detail} if problem and status == 500 else {}
            log.log(level, "%s %s", scope["method"], path[:200], extra={"fields": fields})
