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
from segserve.api.inference import answer, call_of
from segserve.api.problems import HttpProblem, Protocol
from segserve.dataplane.call import Call
from segserve.errors import BadOption
from segserve.formats import outputs, png, tensors
from segserve.formats.instances import prompt_entry
from segserve.formats.writer import Writer, encoder
from segserve.imaging.arrays import Array
from segserve.options import DECIDING
from segserve.pipeline.task import SegmentRequest
from segserve.results import semantic
from segserve.results.instances import Instances
from segserve.results.semantic import SemanticResult
from segserve.results.spec import InstanceSpec, Spec
from segserve.work import Work

router = APIRouter(tags=["Hugging Face"])
_AS_JSON = 'send {"inputs": BASE64} with Content-Type: application/json'
_HONOURED = (*DECIDING, "classes", "threshold")


class HubParameters(BaseModel):
    """The task's parameters. Options of /segment that decide the labels may be added."""

    model_config = ConfigDict(extra="allow")

    threshold: Any = Field(None, description="For an instance model, its min_score.")
    subtask: Literal["semantic", "instance", "panoptic"] | None = None
    mask_threshold: float | None = Field(None, ge=0, le=1)


class HubRequest(BaseModel):
    """What InferenceClient sends when it has parameters."""

    inputs: str
    parameters: HubParameters | None = None


class HubSegment(BaseModel):
    """One instance, or one class that the mask holds."""

    label: str
    mask: str = Field(description="A PNG of 0 and 255, in base64.")
    score: float | None
    prompt: int | None = Field(None, description="For a prompted model: the index of its box.")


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
    model = await call_of(request).get_model(name)
    bare = not request.headers.get("content-type", "").lower().startswith("application/json")

    def read(body: bytes) -> SegmentRequest[bytes]:
        if bare:
            image = bodies.image_file(body, "the body", _AS_JSON)
            asked = options.read(options.given_in(request), model, _HONOURED)
            return SegmentRequest(model.predictor, image, asked, _writer)
        given = bodies.validated(HubRequest, bodies.json_object(body))
        parameters = given.parameters or HubParameters()
        predictor = model.predictor
        is_semantic = model.predictor.task == "semantic"
        own = "semantic" if is_semantic else (model.manifest.serve.task or "instance")
        if parameters.subtask not in (None, own):
            raise BadOption(f"subtask {parameters.subtask} is not on offer; use {own}")
        # mask_threshold makes a binary mask of one score, so it cannot apply to an argmax.
        binary = predictor.thresholds_each_class
        pairs = options.given_in(request, parameters.model_extra)
        pairs += [("threshold", parameters.mask_threshold if binary else None)]
        pairs += [("min_score", None if is_semantic else parameters.threshold)]
        asked = options.read(pairs, model, _HONOURED)
        return SegmentRequest(model.predictor, bodies.from_base64(given.inputs), asked, _writer)

    return await answer(request, read, bare)


def _writer(spec: Spec) -> Writer[bytes]:
    outputs.writers_for(spec, "mask")

    def segment(name: str, plane: Array, score: float | None) -> dict[str, Any]:
        return {"label": name, "mask": tensors.base64(png.encode(plane * 255)), "score": score}

    def by_class(result: SemanticResult, work: Work) -> Iterator[bytes]:
        labels = result.whole(semantic.labels(result.spec))
        planes = semantic.class_planes(labels, result.spec, work)
        return tensors.items(segment(of.name, plane, None) for of, plane in planes)

    def by_instance(result: Instances, work: Work) -> Iterator[bytes]:
        return tensors.items(
            segment(spec.classes[item.class_id].name, item.mask.whole(spec.size), item.score)
            | prompt_entry(item)
            for item in result.items
        )

    if isinstance(spec, InstanceSpec):
        return encoder((), by_instance)
    return encoder((semantic.labels(spec),), by_class)


def _error(problem: HttpProblem, call: Call) -> Response:
    return problem.reply({"error": problem.detail})


PROTOCOL = Protocol(router, ("hf",), _error)
