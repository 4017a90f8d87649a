"""GET /models."""

from contextlib import suppress
from typing import Any

from fastapi import APIRouter
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request

from segserve.api import openapi
from segserve.api.inference import call_of, plane_of
from segserve.api.schemas import ModelInfo, ModelList
from segserve.errors import NotReady

router = APIRouter(tags=["segserve"])


# This is not async, since describing thousands of classes would block the event loop.
@router.get(
    "/models",
    summary="List the models",
    response_model=ModelList,
    openapi_extra=openapi.problems(401),
)
def list_models(request: Request) -> dict[str, Any]:
    registry = plane_of(request).registry
    models = [entry.describe() for entry in registry.entries.values()]
    return {"models": models, "default": registry.default}


@router.get(
    "/models/{name:path}",
    summary="Describe a model",
    response_model=ModelInfo,
    responses=openapi.problems(401, 404, 422)["responses"],
)
async def describe_model(request: Request, name: openapi.ModelName) -> dict[str, Any]:
    """NAME leaves an idle model idle. NAME@VERSION describes that version, and loads it."""
    registry = plane_of(request).registry
    call = call_of(request)
    if registry.named(name)[1] is None:
        await call.look_at(name)
    else:
        with suppress(NotReady):
            await call.get_model(name)
    entry, version = registry.find(name)
    return await run_in_threadpool(entry.describe, version)
