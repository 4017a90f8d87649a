"""Builds the FastAPI application from the routes."""

from importlib.metadata import version
from typing import Any

from fastapi import FastAPI
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response

from segserve.api import openapi
from segserve.api.compat import fastdeploy, huggingface, open_inference, paddlex
from segserve.api.http.middleware import RequestMiddleware
from segserve.api.problems import HttpError
from segserve.api.routes import health, models, page, segment
from segserve.api.service import Service
from segserve.errors import quoted

PROTOCOLS = (open_inference.PROTOCOL, paddlex.PROTOCOL, fastdeploy.PROTOCOL, huggingface.PROTOCOL)
_EXPOSED = ["X-Model", "X-Request-ID", "X-Tiled", "Server-Timing", "Retry-After"]


def _routes() -> FastAPI:
    app = FastAPI(
        title="segserve",
        version=version("segserve"),
        summary="A model's own mask, over HTTP",
        servers=[{"url": "."}],  # A relative URL also works under a proxy's path prefix.
        docs_url=None,
        redoc_url=None,
        redirect_slashes=False,
        telemetry={"tracing": False, "metrics": False, "logs": False},
        exception_handlers={HTTPException: _no_route},
    )
    routers = (
        segment.router,
        models.router,
        health.router,
        *(p.router for p in PROTOCOLS),
        page.router,
    )
    for router in routers:
        app.include_router(router)
    openapi.complete(app)
    return app


async def _no_route(request: Request, error: HTTPException) -> Response:
    path, headers = quoted(request.scope["path"]), dict(error.headers or {})
    if error.status_code == 405:
        raise HttpError("wrong_method", f"{path} takes {headers['Allow']}", headers)
    raise HttpError("unknown_route", f"there is no route {path}; /docs lists them")


def document() -> dict[str, Any]:
    return _routes().openapi()


def make_app(service: Service) -> FastAPI:
    app = _routes()
    app.add_middleware(RequestMiddleware, service=service, protocols=PROTOCOLS)
    if origins := service.settings.cors_origins.replace(",", " ").split():
        app.add_middleware(
            CORSMiddleware,
            allow_origins=[origin.rstrip("/") for origin in origins],
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            expose_headers=_EXPOSED,
        )
    return app
