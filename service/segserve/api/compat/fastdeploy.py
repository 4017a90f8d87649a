"""FastDeploy's simple serving."""

from itertools import chain
from typing import Any

from fastapi import APIRouter
from pydantic import BaseModel, ConfigDict
from starlette.requests import Request
from starlette.responses import Response

from segserve.api import bodies, reference
from segserve.api.exchange import answer, model_for
from segserve.api.problems import Problem
from segserve.api.protocol import Protocol
from segserve.api.service import Visit, service_of
from segserve.errors import BadOption
from segserve.formats import tensors
from segserve.formats.writer import Writer
from segserve.imaging import prediction
from segserve.imaging.arrays import Array
from segserve.imaging.prediction import Outline, Prediction
from segserve.options import Options
from segserve.pipeline import Order

router = APIRouter(tags=["FastDeploy"])


class FastDeployData(BaseModel):
    image: str


class FastDeployRequest(BaseModel):
    model_config = ConfigDict(extra="forbid")

    data: FastDeployData
    parameters: dict[str, Any] | None = None


class FastDeployReply(BaseModel):
    """`result` is itself JSON, with label_map, score_map, shape and contain_score_map."""

    result: str


class FastDeployError(BaseModel):
    detail: str | list[dict[str, Any]]


@router.post(
    "/fd/{name:path}",
    summary="Segment an image",
    responses=reference.replies(reference.ref(FastDeployReply), FastDeployError),
    openapi_extra=reference.takes(FastDeployRequest, {"data": {"image": reference.TINY_PNG}}),
)
async def predict(request: Request, name: str) -> Response:
    """A name that is no model's reaches the default model, or the only one."""
    registry = service_of(request).registry
    model = model_for(request, name if name in registry.entries else registry.default or name)

    def read(body: bytes) -> Order[bytes]:
        given = bodies.validated(FastDeployRequest, bodies.json_object(body))
        return Order(model, bodies.from_base64(given.data.image), Options(), _writer)

    return await answer(request, read)


def _writer(outline: Outline) -> Writer[bytes]:
    if len(outline.classes) > 256:
        raise BadOption("FastDeploy's result holds at most 256 classes; use /segment")

    def write(_: Prediction, mask: Array) -> bytes:
        # JSON inside a JSON string. Numbers need no escaping, so only the keys have any.
        rest = rb",\"score_map\":[],\"shape\":[%d,%d],\"contain_score_map\":false}" % mask.shape
        start = rb'{"result":"{\"label_map\":'
        return b"".join(chain([start], tensors.numbers(mask.ravel()), [rest, b'"}']))

    digits = tensors.id_characters(len(outline.classes))
    return Writer((prediction.label_map(outline),), write, reply_bytes=digits)


def _error(problem: Problem, visit: Visit) -> Response:
    return problem.reply({"detail": problem.fields or problem.detail})


PROTOCOL = Protocol(router, ("fd",), _error)
