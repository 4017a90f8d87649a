"""PaddleX 3's semantic segmentation pipeline."""

import uuid
from dataclasses import replace
from typing import Any

import orjson
import simplejpeg
from fastapi import APIRouter
from pydantic import BaseModel, Field, ValidationError
from starlette.requests import Request
from starlette.responses import Response

from segserve.api import bodies, reference
from segserve.api.exchange import answer, model_for
from segserve.api.problems import Problem
from segserve.api.protocol import Protocol
from segserve.api.service import Visit, service_of, visit_of
from segserve.errors import BadOption, NotReady
from segserve.formats import tensors
from segserve.formats.writer import Writer
from segserve.geometry import MAX_SIDE
from segserve.imaging import paint, prediction
from segserve.imaging.arrays import Array
from segserve.imaging.prediction import Outline, Prediction
from segserve.imaging.transforms import Resize
from segserve.models.model import Model
from segserve.options import Options
from segserve.pipeline import Order

router = APIRouter(tags=["PaddleX"])
_LONGEST_JPEG = 65_500


class PaddleXRequest(BaseModel):
    image: str = Field(description="The file in base64. URLs are not fetched.")
    targetSize: int | tuple[int, int] | None = Field(None, description="-1 for no resize.")
    visualize: bool | None = Field(None, description="True unless given.")


class PaddleXStatus(BaseModel):
    logId: str
    errorCode: int
    errorMsg: str


class PaddleXResult(BaseModel):
    labelMap: list[int]
    size: tuple[int, int] = Field(description="Height and width.")
    image: str | None = Field(None, description="A JPEG of the coloured mask, in base64.")


class PaddleXReply(PaddleXStatus):
    result: PaddleXResult


def _envelope(visit: Visit, message: str, code: int = 0) -> dict[str, Any]:
    return {"logId": visit.log_id or str(uuid.uuid4()), "errorCode": code, "errorMsg": message}


@router.get(
    "/health",
    summary="Readiness",
    responses=reference.replies(reference.ref(PaddleXStatus), PaddleXStatus),
    openapi_extra=reference.NO_KEY,
    response_model=None,
)
async def health(request: Request) -> dict[str, Any]:
    if reason := service_of(request).why_unready:
        raise NotReady(reason)
    return _envelope(visit_of(request), "Healthy")


@router.post(
    "/semantic-segmentation",
    summary="Segment an image with the default model",
    responses=reference.replies(reference.ref(PaddleXReply), PaddleXStatus),
    openapi_extra=reference.takes(PaddleXRequest, {"image": reference.TINY_PNG}),
)
async def semantic_segmentation(request: Request) -> Response:
    visit, registry = visit_of(request), service_of(request).registry
    if registry.entries and not registry.default:
        raise BadOption("this route names no model; start the server with --default-model")
    model = model_for(request, None)

    def read(body: bytes) -> Order[bytes]:
        content = bodies.json_object(body)
        if isinstance(log_id := content.get("logId"), str):
            visit.log_id = log_id[:256]
        given = bodies.validated(PaddleXRequest, content)
        visualize = given.visualize is not False
        return Order(
            model if given.targetSize is None else _resized(model, given.targetSize),
            bodies.from_base64(given.image),
            Options(),
            lambda outline: _writer(outline, visualize, _envelope(visit, "Success")),
        )

    return await answer(request, read)


def _resized(model: Model, target: int | tuple[int, int]) -> Model:
    """The model with this Resize for its own, under PaddleX's defaults."""
    steps = model.recipe.steps
    own = next((s.model_dump(exclude_unset=True) for s in steps if isinstance(s, Resize)), {})
    size = {"target_size": -1 if target == (-1, -1) else target}
    try:
        resize = Resize.model_validate({"keep_ratio": True, "size_divisor": 32} | own | size)
    except ValidationError:
        raise BadOption(f"targetSize must be -1, or sides from 1 to {MAX_SIDE}") from None
    others = (step for step in steps if not isinstance(step, Resize))
    return replace(model, recipe=replace(model.recipe, steps=(resize, *others)))


def _writer(outline: Outline, visualize: bool, envelope: dict[str, Any]) -> Writer[bytes]:
    if visualize and max(outline.size) > _LONGEST_JPEG:
        raise BadOption(f"a JPEG holds {_LONGEST_JPEG} pixels a side; set visualize to false")

    def write(_: Prediction, mask: Array) -> bytes:
        result = {"labelMap": tensors.numbers(mask.ravel()), "size": mask.shape}
        if visualize:
            jpeg = simplejpeg.encode_jpeg(paint.colored(mask, outline), 75, colorsubsampling="420")
            result["image"] = tensors.base64(jpeg)
        return tensors.document(envelope | {"result": result})

    digits = tensors.id_characters(len(outline.classes))
    return Writer(
        (prediction.label_map(outline),), write, reply_bytes=digits, scratch_bytes=5 * visualize
    )


def _error(problem: Problem, visit: Visit) -> Response:
    listed = [field | {"loc": ".".join(map(str, field["loc"]))} for field in problem.fields]
    if problem.status == 422 and not listed:  # its clients parse the message of every 422
        listed = [{"type": "value_error", "loc": "body", "msg": problem.detail}]
    message = orjson.dumps(listed).decode() if listed else problem.detail
    return problem.reply(_envelope(visit, message, problem.status))


PROTOCOL = Protocol(router, ("semantic-segmentation", "health"), _error, ("/health",))
