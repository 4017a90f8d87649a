"""The routes that Label Studio calls. They keep no state, so any replica can answer any of them."""

import asyncio
import logging
import re
from collections.abc import Callable
from typing import Any, Literal, TypeVar

from fastapi import APIRouter
from pydantic import BaseModel, Field
from starlette.requests import Request
from starlette.responses import Response

from segserve.api import openapi
from segserve.api.http import bodies, upload
from segserve.api.inference import call_of
from segserve.api.label_studio.project import model_version, read_project
from segserve.api.label_studio.tasks import parsed_bytes, read_tasks
from segserve.api.problems import HttpProblem, Protocol
from segserve.dataplane.call import Call
from segserve.errors import AmbiguousModel, BadOption, quoted
from segserve.formats import tensors
from segserve.models.model import Model
from segserve.pipeline.example import example_spec

T = TypeVar("T")
log = logging.getLogger(__name__)
router = APIRouter(tags=["Label Studio"], prefix="/label-studio/{name}")
_EXAMPLE_XML = (
    '<View><Image name="image" value="$image"/><BrushLabels name="mask" toName="image">'
    '<Label value="person"/></BrushLabels></View>'
)


class StudioStatus(BaseModel):
    """The back end is there."""

    status: str = "UP"
    state: Literal["idle"] | None = Field(None, description="Where the model is not loaded now.")


class StudioSetup(BaseModel):
    """What Label Studio sends when it connects. Its `hostname` and `access_token` are never used."""

    xml: str = Field(alias="schema", description="The project's labelling XML.")
    extra_params: Any = Field(None, description="Refused: options go in the XML.")


class StudioReady(BaseModel):
    """The model can draw in this project."""

    version: str = Field(alias="model_version", description="Changes with the fingerprint.")
    warnings: list[str]


class StudioVersions(BaseModel):
    """The one version that answers at this address."""

    versions: list[str]


class StudioTasks(BaseModel):
    """What Label Studio sends to predict."""

    tasks: list[dict[str, Any]] = Field(description="Each has an `id`, and addresses in `data`.")
    label_config: str
    params: dict[str, Any] | None = Field(None, description="Clicks are in `context.result`.")


class StudioResults(BaseModel):
    """For each task: `result`, `score` and `model_version`, or else `code` and `error`."""

    results: list[dict[str, Any]]


class StudioError(BaseModel):
    """An error, which is also logged, since Label Studio shows only its status."""

    code: str
    error: str


@router.get(
    "/health",
    summary="Whether the model is ready",
    responses=openapi.replies(StudioStatus, StudioError),
)
async def label_studio_health(request: Request, name: openapi.ModelName) -> Response:
    """An idle model is up, since Label Studio would not call it otherwise. It stays idle."""
    _require_url(request)
    call = call_of(request)
    is_bare = call.plane.registry.named(name)[1] is None
    if is_bare and (await call.look_at(name)).state == "idle":
        return _json({"status": "UP", "state": "idle"})
    await _model(request, name)
    return _json({"status": "UP"})


@router.post(
    "/setup",
    summary="Check a project's XML against the model",
    responses=openapi.replies(StudioReady, StudioError),
    openapi_extra=openapi.takes(StudioSetup, {"schema": _EXAMPLE_XML}),
)
async def label_studio_setup(request: Request, name: openapi.ModelName) -> Response:
    model = await _model(request, name)

    def check(body: bytes) -> list[str]:
        given = bodies.validated(StudioSetup, bodies.json_object(body))
        if given.extra_params and re.sub(r"\s", "", str(given.extra_params)) not in (
            "",
            "{}",
            "null",
        ):
            raise BadOption(
                "extra_params is not read, since predict does not carry it; on the control tag of "
                "the labelling XML, set model_score_threshold, or model_ and any option's name, "
                "and on a <Label>, predicted_values"
            )
        project = read_project(given.xml, model)
        for control in project.controls:  # A bad option would otherwise fail every task, later.
            example_spec(model.predictor, control.options, call_of(request).plane.settings)
        return project.unmatched

    unmatched = await _read_body(request, check)
    warnings = []
    if unmatched:
        warnings.append(
            f"these labels match no class of the model, and are left to be drawn by hand: "
            f"{', '.join(map(quoted, unmatched[:30]))}; predicted_values gives a label its classes"
        )
        log.warning("%s", warnings[0], extra={"fields": {"request_id": call_of(request).id}})
    return _json({"model_version": model_version(model), "warnings": warnings})


@router.post(
    "/predict",
    summary="Pre-label tasks, or answer clicks and boxes",
    responses=openapi.replies(StudioResults, StudioError),
    openapi_extra=openapi.takes(StudioTasks, {"tasks": [], "label_config": _EXAMPLE_XML}),
)
async def label_studio_predict(request: Request, name: openapi.ModelName) -> Response:
    model = await _model(request, name)
    # Its HTTP client would otherwise slow the start of every server.
    from segserve.api.label_studio.batch import predict_tasks

    tasks = await _read_body(request, lambda body: read_tasks(body, model))
    entries = await predict_tasks(request, model, tasks)
    return Response(b'{"results":[%b]}' % b",".join(entries), media_type="application/json")


@router.get(
    "/versions",
    summary="The model's version",
    responses=openapi.replies(StudioVersions, StudioError),
)
async def label_studio_versions(request: Request, name: openapi.ModelName) -> Response:
    return _json({"versions": [model_version(await _model(request, name))]})


@router.post(
    "/webhook",
    summary="Ignore an event, since nothing is trained here",
    responses=openapi.replies(StudioStatus, StudioError),
    openapi_extra=openapi.NO_KEY,
)
async def label_studio_webhook(request: Request, name: openapi.ModelName) -> Response:
    # Label Studio sends no key with an event, so the reply must not tell which models exist.
    _require_url(request)
    return _json({"status": "UP"})


def _require_url(request: Request) -> None:
    if not call_of(request).plane.settings.label_studio_url:
        raise BadOption(
            "label_studio_url is not set, so no image can be fetched; start the server with "
            "--label-studio-url or SEGSERVE_LABEL_STUDIO_URL, and a label_studio_token"
        )


async def _model(request: Request, name: str) -> Model:
    _require_url(request)
    model = await call_of(request).get_model(name)
    if model.ambiguity:
        raise AmbiguousModel(f"model {quoted(model.name)}: {model.ambiguity}")
    return model


async def _read_body(request: Request, read: Callable[[bytes], T]) -> T:
    """The body has a call of its own, whose place in the queue is then free for the first image."""
    whole = call_of(request)
    settings = whole.plane.settings
    with Call(whole.plane, whole.id) as call:
        call.admit(0)
        received = await upload.receive(
            request, settings.max_upload_mb, settings.timeout, call.hold_upload
        )
        body = received.getvalue()
        await call.hold_upload(await asyncio.to_thread(parsed_bytes, body))
        return await asyncio.to_thread(read, body)


def _json(content: dict[str, Any]) -> Response:
    return Response(tensors.dumps(content), media_type="application/json")


def _error(problem: HttpProblem, call: Call) -> Response:
    # Label Studio shows only the status, and sends its users to this log for the cause.
    if problem.code not in ("unknown_route", "wrong_method"):
        log.warning("%s", problem.detail, extra={"fields": {"request_id": call.id}})
    return problem.reply({"code": problem.code, "error": problem.detail})


PROTOCOL = Protocol(
    router,
    ("label-studio",),
    _error,
    basic_auth=True,
    keyless=re.compile(r"/label-studio/[^/]+/webhook"),
)
