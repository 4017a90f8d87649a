"""Probes and metrics."""

from fastapi import APIRouter
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response

from segserve.api import openapi
from segserve.api.inference import plane_of
from segserve.api.problems import HttpError
from segserve.api.schemas import Health
from segserve.errors import NotReady

PROBES = ("/livez", "/healthz", "/readyz")
router = APIRouter(tags=["operations"])
_PROBE = openapi.problems(503) | openapi.NO_KEY


@router.get("/livez", summary="Liveness", openapi_extra=_PROBE)
@router.get("/healthz", summary="Liveness, under its older name", openapi_extra=_PROBE)
async def live(request: Request) -> Health:
    """Fails only when an accelerator has stopped working, or a run on it does not return."""
    reason = plane_of(request).why_dead
    if reason:
        raise HttpError("device_failed", reason)
    return Health(status="ok")


@router.get("/readyz", summary="Readiness", openapi_extra=_PROBE)
async def ready(request: Request) -> Health:
    """Passes once a model is ready or idle, and every required one is ready. Traffic does not change it."""
    reason = plane_of(request).why_unready
    if reason:
        raise NotReady(reason)
    return Health(status="ok")


@router.get(
    "/metrics",
    summary="Prometheus metrics",
    response_class=PlainTextResponse,
    openapi_extra=openapi.problems(401),
)
async def metrics(request: Request) -> Response:
    return Response(plane_of(request).metrics.text(), media_type=CONTENT_TYPE_LATEST)
