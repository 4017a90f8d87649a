"""Hugging Face's image-segmentation task, as InferenceClient calls it."""

from typing import Literal

from fastapi import APIRouter
from pydantic import BaseModel, Field
from starlette.requests import Request
from starlette.responses import Response

from segserve.api import bodies, reference
from segserve.api.exchange import answer, model_for
from segserve.api.problems import Problem
from segserve.api.protocol import Protocol
from segserve.api.service import Visit
from segserve.errors import BadOption
from segserve.formats import png, tensors
from segserve.formats.writer import Writer
from segserve.imaging import prediction
from segserve.imaging.arrays import Array
from segserve.imaging.legend import Kind
from segserve.imaging.prediction import Outline, Prediction
from segserve.options import Options
from segserve.pipeline import Order

router = APIRouter(tags=["Hugging Face"])
_PER_CLASS = (Kind.LOGIT, Kind.PROBABILITY, Kind.MULTILABEL)


class HubParameters(BaseModel):
    """threshold and overlap_mask_area_threshold sift instances, so they change nothing here."""

    subtask: Literal["semantic", "instance", "panoptic"] | None = None
    mask_threshold: float | None = Field(None, ge=0, le=1)


class HubRequest(BaseModel):
    inputs: str
    parameters: HubParameters | None = None


class HubSegment(BaseModel):
    label: str
    mask: str = Field(description="A PNG of 0 and 255, in base64.")
    score: None


class HubError(BaseModel):
    error: str


@router.post(
    "/hf/{name}",
    summary="Segment an image",
    responses=reference.replies({"type": "array", "items": reference.ref(HubSegment)}, HubError),
    openapi_extra=reference.takes(HubRequest, {"inputs": reference.TINY_PNG}, binary=True),
)
async def image_segmentation(request: Request, name: str) -> Response:
    model = model_for(request, name)
    bare = not request.headers.get("content-type", "").lower().startswith("application/json")

    def read(body: bytes) -> Order[bytes]:
        if bare:
            return Order(model, body, Options(), _writer)
        given = bodies.validated(HubRequest, bodies.json_object(body))
        parameters = given.parameters or HubParameters()
        if parameters.subtask in ("instance", "panoptic"):
            raise BadOption(f"subtask {parameters.subtask} is not on offer; use semantic")
        # It turns a score into a binary mask, which a choice among many classes never does.
        binary = model.network.reader.kind in _PER_CLASS
        options = Options(threshold=parameters.mask_threshold if binary else None)
        return Order(model, bodies.from_base64(given.inputs), options, _writer)

    return await answer(request, read, bare)


def _writer(outline: Outline) -> Writer[bytes]:
    def write(done: Prediction, mask: Array) -> bytes:
        return tensors.document(
            [
                {"label": of.name, "mask": tensors.base64(png.encode(plane * 255)), "score": None}
                for of, plane in prediction.planes(mask, outline, done.progress)
            ]
        )

    return Writer((prediction.mask(outline),), write, scratch_bytes=3)


def _error(problem: Problem, visit: Visit) -> Response:
    return problem.reply({"error": problem.detail})


PROTOCOL = Protocol(router, ("hf",), _error)
