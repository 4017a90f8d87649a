"""Hugging Face's image-segmentation task, as InferenceClient calls it."""

from collections.abc import Iterator
from typing import Any, Literal

from fastapi import APIRouter
from pydantic import BaseModel, ConfigDict, Field
from starlette.requests import Request
from starlette.responses import Response

from segserve.api import openapi
from segserve.api.compat import options
from segserve.api.http import bodies
from segserve.api.inference import answer, model_for
from segserve.api.problems import Problem
from segserve.api.protocol import Protocol
from segserve.api.service import RequestState
from segserve.errors import BadOption
from segserve.formats import outputs, png, tensors
from segserve.formats.writer import Writer, encoder
from segserve.imaging.arrays import Array
from segserve.imaging.classes import Kind
from segserve.imaging.postprocess import prediction
from segserve.imaging.postprocess.prediction import Prediction, ResultSpec
from segserve.pipeline.task import SegmentRequest

router = APIRouter(tags=["Hugging Face"])
_AS_JSON = 'send {"inputs": BASE64} with Content-Type: application/json'
_PER_CLASS = (Kind.BINARY_LOGIT, Kind.PROBABILITY, Kind.MULTILABEL)
_HONOURED = (*options.FOR_LABELS, "classes", "threshold")


class HubParameters(BaseModel):
    """The task's parameters. Options of /segment that decide the labels may be added."""

    model_config = ConfigDict(extra="allow")

    threshold: Any = Field(None, description="It sifts instances, so it changes nothing here.")
    subtask: Literal["semantic", "instance", "panoptic"] | None = None
    mask_threshold: float | None = Field(None, ge=0, le=1)


class HubRequest(BaseModel):
    """What InferenceClient sends when it has parameters."""

    inputs: str
    parameters: HubParameters | None = None


class HubSegment(BaseModel):
    """One class that the mask holds."""

    label: str
    mask: str = Field(description="A PNG of 0 and 255, in base64.")
    score: None


class HubError(BaseModel):
    """An error as the Inference API gives it."""

    error: str


@router.post(
    "/hf/{name}",
    summary="Segment an image",
    responses=openapi.replies(
        openapi.list_of(HubSegment), HubError, headers=openapi.RESULT_HEADERS
    ),
    openapi_extra=openapi.takes(HubRequest, {"inputs": openapi.TINY_PNG}, binary=True),
)
async def image_segmentation(request: Request, name: openapi.ModelName) -> Response:
    model = await model_for(request, name)
    bare = not request.headers.get("content-type", "").lower().startswith("application/json")

    def read(body: bytes) -> SegmentRequest[bytes]:
        if bare:
            image = bodies.image_file(body, "the body", _AS_JSON)
            asked = options.read(options.given_in(request), model, _HONOURED)
            return SegmentRequest(model, image, asked, _writer)
        given = bodies.validated(HubRequest, bodies.json_object(body))
        parameters = given.parameters or HubParameters()
        if parameters.subtask in ("instance", "panoptic"):
            raise BadOption(f"subtask {parameters.subtask} is not on offer; use semantic")
        # mask_threshold makes a binary mask of one score, so it cannot apply to an argmax.
        binary = model.network.output.kind in _PER_CLASS
        pairs = options.given_in(request, parameters.model_extra)
        pairs += [("threshold", parameters.mask_threshold if binary else None)]
        asked = options.read(pairs, model, _HONOURED)
        return SegmentRequest(model, bodies.from_base64(given.inputs), asked, _writer)

    return await answer(request, read, bare)


def _writer(spec: ResultSpec) -> Writer[bytes]:
    outputs.check(spec, "mask")

    def write(done: Prediction, mask: Array) -> Iterator[bytes]:
        return tensors.items(
            {"label": of.name, "mask": tensors.base64(png.encode(plane * 255)), "score": None}
            for of, plane in prediction.planes(mask, spec, done.context)
        )

    return encoder((prediction.mask(spec),), write, scratch_bytes=3)


def _error(problem: Problem, state: RequestState) -> Response:
    return problem.reply({"error": problem.detail})


PROTOCOL = Protocol(router, ("hf",), _error)
