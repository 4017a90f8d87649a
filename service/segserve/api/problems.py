"""Errors as HTTP sees them: the status of each code, and the shape of each protocol's replies."""

import errno
import logging
import re
from collections.abc import Callable
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any

from fastapi import APIRouter
from pydantic import ValidationError
from starlette.responses import Response

from segserve.dataplane.call import Call
from segserve.errors import (
    BadOption,
    Busy,
    SegserveError,
    Unauthorized,
    is_out_of_memory,
    printable,
    quoted,
)
from segserve.formats import tensors

log = logging.getLogger(__name__)
PROBLEM_JSON = "application/problem+json"
CODES = {
    400: ("malformed_request",),
    401: ("unauthorized",),
    403: ("forbidden_origin",),
    404: ("unknown_model", "unknown_route"),
    405: ("wrong_method",),
    408: ("stalled_upload",),
    413: (
        "upload_too_large",
        "image_too_large",
        "network_too_large",
        "reply_too_large",
        "too_many_frames",
        "memory_limit",
    ),
    415: ("not_an_image",),
    422: (
        "invalid_option",
        "damaged_image",
        "unsupported_image",
        "unsupported_size",
        "ambiguous_model",
    ),
    429: ("frame_dropped",),
    499: ("client_gone",),  # As in nginx, this is only for logs and metrics.
    500: ("internal_error", "model_failed"),
    502: ("fetch_failed",),
    503: ("busy", "model_not_ready", "device_failed"),
    504: ("deadline_exceeded",),
}
_STATUS = {code: status for status, codes in CODES.items() for code in codes}


class HttpError(SegserveError):
    """An error that only HTTP can have."""

    def __init__(self, code: str, message: str, headers: dict[str, str] | None = None) -> None:
        super().__init__(message)
        self.code = code
        self.headers = headers or {}


class InvalidBody(BadOption):
    """JSON of the wrong shape. Some protocols list the problems one by one."""

    def __init__(self, error: ValidationError) -> None:
        self.fields = [
            {"type": item["type"], "loc": ["body", *item["loc"]], "msg": item["msg"]}
            for item in error.errors()[:10]
        ]
        first = error.errors()[0]
        super().__init__(f"{quoted('.'.join(map(str, first['loc'])))}: {first['msg']}")


@dataclass(frozen=True)
class HttpProblem:
    """An error with its HTTP status and headers, before a protocol gives it a body."""

    status: int
    code: str
    detail: str
    headers: dict[str, str]
    fields: list[dict[str, Any]]

    @staticmethod
    def of(error: SegserveError) -> "HttpProblem":
        status = _STATUS[error.code]
        headers = dict(error.headers) if isinstance(error, HttpError) else {}
        if isinstance(error, Unauthorized):
            headers["WWW-Authenticate"] = "Bearer"
        if status == 503:
            headers["Retry-After"] = str(error.retry_after if isinstance(error, Busy) else 2)
        fields = error.fields if isinstance(error, InvalidBody) else []
        return HttpProblem(status, error.code, printable(str(error)), headers, fields)

    def reply(self, content: Any, media_type: str = "application/json") -> Response:
        return Response(tensors.dumps(content), self.status, self.headers, media_type)


@dataclass(frozen=True)
class Protocol:
    """Another server's API: its routes, and the shape of its errors."""

    router: APIRouter
    roots: tuple[str, ...]
    """The first segments of its paths. Errors under them take its shape, a 404 included."""
    error: Callable[[HttpProblem, Call], Response]
    probes: tuple[str, ...] = ()
    """Paths that need no API key, and stay out of the metrics."""
    basic_auth: bool = False
    """Whether the password of Basic authentication is taken as the API key."""
    keyless: re.Pattern[str] | None = None
    """Paths that do nothing, and that its client calls without the key."""


def problem_of(error: Exception, request_id: str) -> HttpProblem:
    """What a client is told of any exception. One that segserve did not mean to raise is logged."""
    if isinstance(error, SegserveError):
        # Its traceback holds the upload and the arrays, in a cycle with the future.
        error.__traceback__ = error.__context__ = None
        return HttpProblem.of(error)
    if _is_shortage(error):
        log.warning("the system is short of resources: %r", error)
        return HttpProblem.of(Busy("the system is short of memory, threads or files"))
    log.error("unexpected error", exc_info=error, extra={"fields": {"request_id": request_id}})
    return HttpProblem.of(SegserveError(f"a fault in segserve; its log has request {request_id}"))


def _is_shortage(error: Exception) -> bool:
    if isinstance(error, OSError):
        return error.errno in (errno.EMFILE, errno.ENFILE, errno.ENOMEM)
    return is_out_of_memory(error) or "can't start new thread" in str(error)


def as_rfc_9457(problem: HttpProblem, request_id: str) -> Response:
    content = {
        "type": "about:blank",
        "title": HTTPStatus(problem.status).phrase,
        "status": problem.status,
        "code": problem.code,
        "detail": problem.detail,
        "request_id": request_id,
    }
    return problem.reply(content, PROBLEM_JSON)
