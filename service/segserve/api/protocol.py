"""A family of routes with its own shape of error."""

from collections.abc import Callable
from dataclasses import dataclass

from fastapi import APIRouter
from starlette.responses import Response

from segserve.api.problems import Problem
from segserve.api.service import Visit


@dataclass(frozen=True)
class Protocol:
    router: APIRouter
    roots: tuple[str, ...]
    """The first segments of its paths. Errors under them take its shape, a 404 included."""
    error: Callable[[Problem, Visit], Response]
    probes: tuple[str, ...] = ()
    """Paths that need no API key, and stay out of the metrics."""
