"""FastDeploy's simple serving."""

from collections.abc import Iterator
from itertools import chain
from typing import Any

from fastapi import APIRouter
from pydantic import BaseModel, ConfigDict, Field
from starlette.requests import Request
from starlette.responses import Response

from segserve.api import openapi
from segserve.api.compat import options
from segserve.api.http import bodies
from segserve.api.inference import answer, call_of
from segserve.api.problems import HttpProblem, Protocol
from segserve.dataplane.call import Call
from segserve.errors import BadOption, UnknownModel
from segserve.formats import outputs, tensors
from segserve.formats.writer import Writer, encoder
from segserve.pipeline.task import SegmentRequest
from segserve.results import semantic
from segserve.results.semantic import SemanticResult
from segserve.results.spec import SemanticSpec, Spec
from segserve.work import Work

router = APIRouter(tags=["FastDeploy"])


class FastDeployData(BaseModel):
    """The image file, in base64."""

    image: str


class FastDeployRequest(BaseModel):
    """What FastDeploy's client sends."""

    model_config = ConfigDict(extra="forbid")

    data: FastDeployData
    parameters: dict[str, Any] | None = Field(None, description=options.DESCRIPTION)


class FastDeployReply(BaseModel):
    """`result` is itself JSON, with label_map, score_map, shape and contain_score_map."""

    result: str


class FastDeployError(BaseModel):
    """An error as FastDeploy's server gives it."""

    detail: str | list[dict[str, Any]]


@router.post(
    "/fd/{name:path}",
    summary="Segment an image",
    responses=openapi.replies(FastDeployReply, FastDeployError, headers=openapi.RESULT_HEADERS),
    openapi_extra=openapi.takes(FastDeployRequest, {"data": {"image": openapi.TINY_PNG}}),
)
async def predict(request: Request, name: openapi.ModelName) -> Response:
    """The name is that of a model in the store, with or without @VERSION."""
    if not name:
        raise UnknownModel("the path names no model; post to /fd/NAME")
    model = await call_of(request).get_model(name)
    options.require_semantic(model)

    def read(body: bytes) -> SegmentRequest[bytes]:
        given = bodies.validated(FastDeployRequest, bodies.json_object(body))
        asked = options.read(options.given_in(request, given.parameters), model)
        return SegmentRequest(model.predictor, bodies.from_base64(given.data.image), asked, _writer)

    return await answer(request, read)


def _writer(spec: Spec) -> Writer[bytes]:
    outputs.writers_for(spec, "mask")
    if len(spec.classes) > 256:
        raise BadOption("FastDeploy's result holds at most 256 classes; use /segment")

    assert isinstance(spec, SemanticSpec)
    layer = semantic.label_map(spec)

    def write(prediction: SemanticResult, work: Work) -> Iterator[bytes]:
        mask = prediction.whole(layer)
        # The result is JSON inside a JSON string. Only its keys need escaping.
        rest = rb",\"score_map\":[],\"shape\":[%d,%d],\"contain_score_map\":false}" % mask.shape
        start = rb'{"result":"{\"label_map\":'
        return chain([start], tensors.numbers(mask.ravel()), [rest, b'"}'])

    digits = tensors.id_characters(len(spec.classes))
    return encoder((layer,), write, reply_bytes=digits)


def _error(problem: HttpProblem, call: Call) -> Response:
    return problem.reply({"detail": problem.fields or problem.detail})


PROTOCOL = Protocol(router, ("fd",), _error)
