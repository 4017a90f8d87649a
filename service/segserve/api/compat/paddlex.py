"""PaddleX 3's semantic segmentation pipeline."""

import uuid
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import simplejpeg
from fastapi import APIRouter
from pydantic import BaseModel, Field, ValidationError
from starlette.requests import Request
from starlette.responses import Response

from segserve.api import openapi
from segserve.api.compat import options
from segserve.api.http import bodies
from segserve.api.inference import answer, call_of, plane_of
from segserve.api.problems import HttpProblem, Protocol
from segserve.dataplane.call import Call
from segserve.errors import BadOption, NotReady
from segserve.formats import outputs, tensors
from segserve.formats.writer import Writer, encoder
from segserve.geometry import MAX_SIDE
from segserve.imaging.preprocess.transforms import Resize
from segserve.pipeline.task import SegmentRequest
from segserve.predictors.predictor import Predictor
from segserve.results import paint, semantic
from segserve.results.semantic import SemanticResult
from segserve.results.spec import SemanticSpec, Spec
from segserve.work import Work

router = APIRouter(tags=["PaddleX"])
_LONGEST_JPEG = 65_500


class PaddleXRequest(BaseModel):
    """What PaddleX's clients send. Options of /segment that decide the labels may be added."""

    image: str = Field(description="The file in base64. URLs are not fetched.")
    targetSize: int | tuple[int, int] | None = Field(None, description="-1 for no resize.")
    visualize: bool | None = Field(None, description="True unless given.")


class PaddleXStatus(BaseModel):
    """The envelope of every PaddleX reply."""

    logId: str
    errorCode: int
    errorMsg: str


class PaddleXResult(BaseModel):
    """The mask, as one flat list of ids."""

    labelMap: list[int]
    size: tuple[int, int] = Field(description="Height and width.")
    image: str | None = Field(None, description="A JPEG of the coloured mask, in base64.")


class PaddleXReply(PaddleXStatus):
    """A successful reply."""

    result: PaddleXResult


def _envelope(call: Call, message: str, code: int = 0) -> dict[str, Any]:
    return {"logId": call.client_id or str(uuid.uuid4()), "errorCode": code, "errorMsg": message}


@router.get(
    "/health",
    summary="Readiness",
    responses=openapi.replies(PaddleXStatus, PaddleXStatus),
    openapi_extra=openapi.NO_KEY,
    response_model=None,
)
async def health(request: Request) -> dict[str, Any]:
    reason = plane_of(request).why_unready
    if reason:
        raise NotReady(reason)
    return _envelope(call_of(request), "Healthy")


@router.post(
    "/semantic-segmentation",
    summary="Segment an image with the default model",
    responses=openapi.replies(PaddleXReply, PaddleXStatus, headers=openapi.RESULT_HEADERS),
    openapi_extra=openapi.takes(PaddleXRequest, {"image": openapi.TINY_PNG}),
)
async def semantic_segmentation(request: Request) -> Response:
    """The route names no model, so the server needs just one, or --default-model."""
    call = call_of(request)
    registry = plane_of(request).registry
    if registry.entries and not registry.default:
        raise BadOption("this route names no model; start the server with --default-model")
    model = await call_of(request).get_model(None)
    options.require_semantic(model)

    def read(body: bytes) -> SegmentRequest[bytes]:
        content = bodies.json_object(body)
        log_id = content.get("logId")
        if isinstance(log_id, str):
            call.client_id = log_id[:256]
        given = bodies.validated(PaddleXRequest, content)
        visualize = given.visualize is not False
        predictor = model.predictor
        if given.targetSize is not None:
            predictor = _resized(predictor, given.targetSize)
        return SegmentRequest(
            predictor,
            bodies.from_base64(given.image),
            options.read(options.given_in(request, content), model),
            lambda spec: _writer(spec, visualize, _envelope(call, "Success")),
        )

    return await answer(request, read)


def _resized(model: Predictor, target: int | tuple[int, int]) -> Predictor:
    """Return the model with a Resize to this target in place of its own, as PaddleX does."""
    steps = model.input.preprocessor.steps
    own = next((s.model_dump(exclude_unset=True) for s in steps if isinstance(s, Resize)), {})
    size = {"target_size": -1 if target == (-1, -1) else target}
    try:
        resize = Resize.model_validate({"keep_ratio": True, "size_divisor": 32} | own | size)
    except ValidationError:
        raise BadOption(f"targetSize must be -1, or sides from 1 to {MAX_SIDE}") from None
    others = (step for step in steps if not isinstance(step, Resize))
    preprocessor = replace(model.input.preprocessor, steps=(resize, *others))
    return replace(model, input=replace(model.input, preprocessor=preprocessor))


def _writer(spec: Spec, visualize: bool, envelope: dict[str, Any]) -> Writer[bytes]:
    outputs.writers_for(spec, "mask")
    if visualize and max(spec.size) > _LONGEST_JPEG:
        raise BadOption(f"a JPEG holds {_LONGEST_JPEG} pixels a side; set visualize to false")

    assert isinstance(spec, SemanticSpec)
    layer = semantic.label_map(spec)

    def write(prediction: SemanticResult, work: Work) -> Iterator[bytes]:
        mask = prediction.whole(layer)
        result = {"labelMap": tensors.numbers(mask.ravel()), "size": mask.shape}
        if visualize:
            jpeg = simplejpeg.encode_jpeg(paint.colored(mask, spec), 75, colorsubsampling="420")
            result["image"] = tensors.base64([jpeg])
        return tensors.document(envelope | {"result": result})

    digits = tensors.id_characters(len(spec.classes))
    return encoder((layer,), write, reply_bytes=digits, scratch_bytes=12 if visualize else 0)


def _error(problem: HttpProblem, call: Call) -> Response:
    listed = [field | {"loc": ".".join(map(str, field["loc"]))} for field in problem.fields]
    if problem.status == 422 and not listed:  # PaddleX's clients parse every 422's message as JSON.
        listed = [{"type": "value_error", "loc": "body", "msg": problem.detail}]
    message = tensors.dumps(listed).decode() if listed else problem.detail
    return problem.reply(_envelope(call, message, problem.status))


PROTOCOL = Protocol(router, ("semantic-segmentation", "health"), _error, ("/health",))
