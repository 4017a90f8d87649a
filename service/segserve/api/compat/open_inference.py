"""The Open Inference Protocol v2 of KServe and Triton, over REST."""

from collections.abc import Iterator
from contextlib import suppress
from importlib.metadata import version as package_version
from typing import Any

from fastapi import APIRouter
from pydantic import BaseModel
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from segserve.api import openapi
from segserve.api.compat import open_inference_schemas as shapes
from segserve.api.compat import open_inference_tensors as wire
from segserve.api.compat import options
from segserve.api.http import bodies, upload
from segserve.api.inference import answer, call_of, plane_of
from segserve.api.openapi import ModelName
from segserve.api.problems import HttpProblem, Protocol
from segserve.dataplane.call import Call
from segserve.errors import Malformed, NotReady
from segserve.models.entry import ModelEntry
from segserve.models.model import Model

_STATES = {"ready": "READY", "loading": "LOADING", "failed": "UNAVAILABLE", "idle": "UNAVAILABLE"}
_IDLE = "it is idle, and is loaded at its first use"
_MODEL = "/models/{name}"
_VERSION = "/models/{name}/versions/{version}"
_LENGTH = {
    "name": wire.JSON_LENGTH,
    "in": "header",
    "description": "For a binary body: the bytes of JSON before the tensor's data, or 0 where the "
    "body is the image file alone. Leave it out for JSON.",
    "schema": {"type": "integer", "minimum": 0},
}
_INFER = openapi.takes(wire.InferRequest, wire.EXAMPLE, binary=True) | {"parameters": [_LENGTH]}
_HEADERS = openapi.RESULT_HEADERS | {wire.JSON_LENGTH: "In a binary reply, the bytes of its JSON."}
_RESULT = openapi.replies(shapes.InferReply, shapes.InferError, binary=True, headers=_HEADERS)
router = APIRouter(prefix="/v2", tags=["Open Inference Protocol"])


def _gives(shape: openapi.Json | type[BaseModel]) -> dict[int | str, openapi.Json]:
    return openapi.replies(shape, shapes.InferError)


def _yes_or_no(shape: type[BaseModel]) -> dict[int | str, openapi.Json]:
    no = {"description": "The answer is no.", "content": openapi.json_of(openapi.ref(shape))}
    return _gives(shape) | {400: no}


async def _model(request: Request, name: str) -> Model:
    return await call_of(request).get_model(name, request.path_params.get("version"))


def _state(content: dict[str, Any], good: bool) -> Response:
    # Triton's client reads the status and KServe's the body; both take a 400 for "no".
    return JSONResponse(content, 200 if good else 400)


@router.get(
    "/health/live",
    summary="Liveness",
    responses=_yes_or_no(shapes.ServerLive),
    openapi_extra=openapi.NO_KEY,
)
async def v2_live(request: Request) -> Response:
    live = not plane_of(request).why_dead
    return _state({"live": live}, live)


@router.get(
    "/health/ready",
    summary="Readiness",
    responses=_yes_or_no(shapes.ServerReady),
    openapi_extra=openapi.NO_KEY,
)
async def v2_ready(request: Request) -> Response:
    reason = plane_of(request).why_unready
    return _state({"ready": False, "reason": reason} if reason else {"ready": True}, not reason)


@router.get("", summary="Server metadata", responses=_gives(shapes.ServerMetadata))
async def server_metadata() -> Response:
    extensions = ["binary_tensor_data", "model_configuration", "model_repository"]
    return JSONResponse(
        {"name": "segserve", "version": package_version("segserve"), "extensions": extensions}
    )


@router.get("/models", summary="Model names", responses=_gives(shapes.ModelNames))
async def model_names(request: Request) -> Response:
    return JSONResponse({"models": list(plane_of(request).registry.entries)})


@router.get(_MODEL + "/ready", summary="Model readiness", responses=_yes_or_no(shapes.ModelReady))
@router.get(_VERSION + "/ready", include_in_schema=False)
async def model_ready(request: Request, name: ModelName) -> Response:
    """An idle model is not ready, and asking leaves it idle. Asking for a version loads that."""
    _, number = plane_of(request).registry.named(name, request.path_params.get("version"))
    if number is None:
        state = (await call_of(request).look_at(name)).state
        if state != "ready":
            reason = {"reason": _IDLE} if state == "idle" else {}
            return _state({"name": name, "ready": False} | reason, False)
    ready = False
    with suppress(NotReady):
        ready = not (await _model(request, name)).ambiguity
    return _state({"name": name, "ready": ready}, ready)


@router.get(_MODEL, summary="Model metadata", responses=_gives(shapes.ModelMetadata))
@router.get(_VERSION, include_in_schema=False)
async def model_metadata(request: Request, name: ModelName) -> Response:
    model = await _model(request, name)
    inputs, outputs = wire.signature(model)
    versions = plane_of(request).registry.find(model.name)[0].versions
    about = {"name": name, "versions": list(map(str, versions)), "platform": "segserve"}
    return JSONResponse(about | {"inputs": inputs, "outputs": outputs})


@router.get(
    _MODEL + "/config",
    summary="Model configuration, as Triton gives it",
    responses=_gives(shapes.ModelConfig),
)
@router.get(_VERSION + "/config", include_in_schema=False)
async def model_config(request: Request, name: ModelName) -> Response:
    model = await _model(request, name)
    inputs, outputs = (
        [
            {
                "name": t["name"],
                "data_type": "TYPE_" + t["datatype"].replace("BYTES", "STRING"),
                "dims": t["shape"],
            }
            for t in side
        ]
        for side in wire.signature(model)
    )
    about = {"name": name, "platform": "segserve", "max_batch_size": 0}
    return JSONResponse(about | {"input": inputs, "output": outputs})


@router.post(_MODEL + "/infer", summary="Segment an image", responses=_RESULT, openapi_extra=_INFER)
@router.post(_VERSION + "/infer", include_in_schema=False)
async def infer(request: Request, name: ModelName) -> Response:
    """The options of /segment go in `parameters`. The binary tensor extension works both ways."""
    model = await _model(request, name)
    length = request.headers.get(wire.JSON_LENGTH)
    query = options.given_in(request)
    return await answer(request, lambda body: wire.read_request(model, body, length, query))


@router.post(
    "/repository/index",
    summary="Every model and its state",
    responses=_gives(openapi.list_of(shapes.RepositoryEntry)),
)
async def repository_index(request: Request) -> Response:
    plane = plane_of(request)

    async def short(size: int) -> None:
        if size > 4096:
            raise Malformed('the body is too long; send none, or {"ready": true}')

    received = await upload.receive(
        request, plane.settings.max_upload_mb, plane.settings.timeout, short
    )
    body = received.getvalue()
    asked = bodies.json_object(body) if body.strip() else {}
    only_ready = asked.get("ready") is True
    return JSONResponse(
        [
            row
            for entry in plane.registry.entries.values()
            for row in _index_rows(entry)
            if row["state"] == "READY" or not only_ready
        ]
    )


def _index_rows(entry: ModelEntry) -> Iterator[dict[str, str]]:
    if not entry.versions:
        about = _index_state(entry.state, entry.error)
        # As in Triton, a model whose folder has not been read has no version.
        yield {"name": entry.name, "version": "" if entry.state == "idle" else "1"} | about
    for number, version in entry.versions.items():
        if version.model or not entry.folder_error:
            about = _index_state(entry.state_of(version), version.error)
        else:
            about = _index_state(entry.state, entry.error)
        yield {"name": entry.name, "version": str(number)} | about


def _index_state(state: str, error: str | None) -> dict[str, str]:
    return {"state": _STATES[state], "reason": _IDLE if state == "idle" else error or ""}


@router.post("/repository/models/{name}/load", include_in_schema=False)
async def load(request: Request, name: ModelName) -> Response:
    """Triton's clients call this for a model that is not ready."""
    if not plane_of(request).settings.on_demand:
        return await unload()
    await _model(request, name)
    return Response()


@router.post("/repository/models/{name}/unload", include_in_schema=False)
async def unload() -> Response:
    fix = "models follow the store: copy a folder in to load it, and remove it to unload it"
    return JSONResponse({"error": fix}, 400)


def _error(problem: HttpProblem, call: Call) -> Response:
    return problem.reply({"error": problem.detail})


PROTOCOL = Protocol(router, ("v2",), _error, ("/v2/health/live", "/v2/health/ready"))
