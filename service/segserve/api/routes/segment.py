"""POST /segment."""

from typing import Any

from fastapi import APIRouter
from python_multipart.multipart import parse_options_header
from starlette.requests import Request
from starlette.responses import Response

from segserve.api import openapi
from segserve.api.http import bodies
from segserve.api.inference import answer, model_for
from segserve.api.service import state_of
from segserve.context import RequestContext
from segserve.errors import BadOption, Malformed
from segserve.formats import outputs
from segserve.options import Format, Options
from segserve.pipeline.task import SegmentRequest

router = APIRouter(tags=["segserve"])
_FORM, _JSON = b"multipart/form-data", b"application/json"
_LONGEST_OPTION = 1 << 16
_FORMATS: dict[str, Format] = {media: form for form, media in outputs.MEDIA_TYPES.items()}
_FORMATS[outputs.GEOJSON] = "json"
Fields = list[tuple[str, Any]]


@router.post(
    "/segment", summary="Segment an image", response_class=Response, openapi_extra=openapi.SEGMENT
)
async def segment(request: Request) -> Response:
    """Send a multipart form, the file itself, or JSON. Options go in the query or beside the image."""
    query = request.query_params.multi_items()
    kind, parameters = parse_options_header(request.headers.get("content-type", ""))
    kind = kind.lower()
    bare = kind not in (_FORM, _JSON)
    # A bad query is refused before the upload is read.
    early = Options.read(query)
    if early.model or bare:
        model_for(request, early.model)
    accepted = _only_type(request.headers.get("accept", ""))

    def read(body: bytes) -> SegmentRequest[bytes]:
        image, options = body, early
        if not bare:
            boundary, context = parameters.get(b"boundary"), state_of(request).context
            image, fields = _json(body) if kind == _JSON else _form(body, boundary, context)
            options = Options.read([*query, *fields])
        model = model_for(request, options.model)
        return SegmentRequest(
            model, image, options, lambda spec: outputs.choose(spec, options, accepted)
        )

    return await answer(request, read, bare)


def _only_type(accept: str) -> Format | None:
    types = {item.partition(";")[0].strip().lower() for item in accept.split(",")}
    return _FORMATS.get(types.pop()) if len(types) == 1 else None


def _form(body: bytes, boundary: bytes | None, context: RequestContext) -> tuple[bytes, Fields]:
    parts = bodies.form_parts(body, boundary, context)
    images = [value for name, value in parts if name in ("image", "file")]
    if len(images) != 1:
        raise Malformed(
            f"the form has {len(images)} complete fields named image or file; send exactly one, "
            "as in curl -F image=@photo.jpg"
        )
    fields = [(name, value) for name, value in parts if name not in ("image", "file")]
    return images[0], _short([(name, value.decode(errors="replace")) for name, value in fields])


def _json(body: bytes) -> tuple[bytes, Fields]:
    content = bodies.json_object(body)
    if not isinstance(image := content.pop("image", None), str):
        raise Malformed('the JSON body needs "image": the file in base64, or as a data URL')
    return bodies.from_base64(image), _short(list(content.items()))


def _short(fields: Fields) -> Fields:
    if sum(len(name) + len(str(value)) for name, value in fields) > _LONGEST_OPTION:
        raise BadOption("the fields beside the image are too long to be options; send one image")
    return fields
