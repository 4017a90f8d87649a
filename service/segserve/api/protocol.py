"""What the application needs to know of each protocol in `compat`."""

from collections.abc import Callable
from dataclasses import dataclass

from fastapi import APIRouter
from starlette.responses import Response

from segserve.api.problems import Problem
from segserve.api.service import RequestState


@dataclass(frozen=True)
class Protocol:
    """Another server's API: its routes, and the shape of its errors."""

    router: APIRouter
    roots: tuple[str, ...]
    """The first segments of its paths. Errors under them take its shape, a 404 included."""
    error: Callable[[Problem, RequestState], Response]
    probes: tuple[str, ...] = ()
    """Paths that need no API key, and stay out of the metrics."""
