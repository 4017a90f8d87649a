"""Builds the FastAPI application from the routes."""

from importlib.metadata import version
from typing import Any

from fastapi import APIRouter, FastAPI
from fastapi.routing import APIRoute
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response

from segserve import tracing
from segserve.api import openapi
from segserve.api.compat import fastdeploy, huggingface, open_inference, paddlex
from segserve.api.compat.open_inference_tensors import JSON_LENGTH
from segserve.api.http.middleware import RequestMiddleware
from segserve.api.label_studio import routes as label_studio
from segserve.api.problems import HttpError
from segserve.api.routes import health, models, page, segment, stream
from segserve.dataplane.plane import DataPlane
from segserve.errors import quoted

PROTOCOLS = (
    open_inference.PROTOCOL,
    paddlex.PROTOCOL,
    fastdeploy.PROTOCOL,
    huggingface.PROTOCOL,
    label_studio.PROTOCOL,
)
_EXPOSED = [*openapi.RESULT_HEADERS, JSON_LENGTH, "Content-Disposition", "Retry-After"]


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
        stream.router,
        models.router,
        health.router,
        *(p.router for p in PROTOCOLS),
        page.router,
    )
    for router in routers:
        app.include_router(router)
        _add_head_routes(app, router)
    openapi.complete(app)
    return app


def _add_head_routes(app: FastAPI, router: APIRouter) -> None:
    """FastAPI does not answer HEAD on a GET route, and would list a route's HEAD in the reference."""
    for route in router.routes:
        if isinstance(route, APIRoute) and route.methods == {"GET"}:
            app.add_api_route(
                route.path,
                route.endpoint,
                methods=["HEAD"],
                response_model=route.response_model,
                include_in_schema=False,
            )


async def _no_route(request: Request, error: HTTPException) -> Response:
    path = quoted(request.scope["path"])
    if error.status_code == 405:
        # The router names the methods of the first route with the path, which leaves HEAD out.
        allowed = (error.headers or {})["Allow"]
        allowed = "GET, HEAD" if "GET" in allowed else allowed
        raise HttpError("wrong_method", f"{path} takes {allowed}", {"Allow": allowed})
    raise HttpError("unknown_route", f"there is no route {path}; /docs lists them")


def document() -> dict[str, Any]:
    return _routes().openapi()


def make_app(plane: DataPlane) -> FastAPI:
    tracer = tracing.Tracer() if tracing.wanted() else None
    app = _routes()
    app.add_middleware(RequestMiddleware, plane=plane, tracer=tracer, protocols=PROTOCOLS)
    origins = stream.allowed_origins(plane.settings)
    if origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=origins,
            allow_methods=["GET", "HEAD", "POST"],
            allow_headers=["*"],
            expose_headers=_EXPOSED,
        )
    return app
