"""POST /segment."""

from dataclasses import replace
from functools import partial
from typing import Any

from fastapi import APIRouter
from python_multipart.multipart import parse_options_header
from starlette.requests import Request
from starlette.responses import Response

from segserve.api.http import bodies
from segserve.api.http.accept import preferred_formats, with_accepted_tiff
from segserve.api.inference import answer, call_of, plane_of
from segserve.api.routes.segment_reference import SEGMENT
from segserve.api.video import IsVideo, VideoResponse
from segserve.context import RequestContext
from segserve.dataplane.call import Deferred
from segserve.errors import BadOption, Malformed
from segserve.formats import outputs
from segserve.formats.writer import Writer
from segserve.models.model import Model
from segserve.options import Format, Options
from segserve.pipeline.task import SegmentRequest
from segserve.results.spec import Spec
from segserve.video.containers import is_video

router = APIRouter(tags=["segserve"])
_FORM = b"multipart/form-data"
_JSON = b"application/json"
_BACKDROP = "background_image"
_LONGEST_OPTION = 1 << 16
_AS_JSON = 'send {"image": BASE64} with Content-Type: application/json'
# Browsers cannot show these types, and /docs would spoil them by reading them as text.
_ATTACHED = {"application/x-npy": "npy", "image/tiff": "tif"}
Fields = list[tuple[str, Any]]


@router.post(
    "/segment",
    summary="Segment an image or a video",
    response_class=Response,
    openapi_extra=SEGMENT,
)
async def segment(request: Request) -> Response:
    """Send a multipart form, the file itself, or JSON. Options go in the query or beside the image."""
    query = request.query_params.multi_items()
    kind, parameters = parse_options_header(request.headers.get("content-type", ""))
    kind = kind.lower()
    bare = kind not in (_FORM, _JSON)
    # A bad query is refused before the upload is read. A missing model is not, since the body may
    # be JSON that names one under the wrong Content-Type.
    early = Options.read(query)
    if early.model or (bare and plane_of(request).registry.default):
        await call_of(request).get_model(early.model)
    accept = ",".join(request.headers.getlist("accept"))
    accepted = preferred_formats(accept)

    def read(body: bytes) -> SegmentRequest[bytes] | Deferred[bytes]:
        if bare:
            image = bodies.image_file(body, "the body", _AS_JSON)
            options = early
        else:
            boundary = parameters.get(b"boundary")
            context = call_of(request).context
            image, fields = _json(body) if kind == _JSON else _form(body, boundary, context)
            options = Options.read([*query, *fields]) if fields else early

        def make(model: Model) -> SegmentRequest[bytes]:
            if is_video(image):
                raise IsVideo(model.predictor, image, options, accept)
            writer = partial(_writer, accepted=accepted)
            return SegmentRequest(
                model.predictor, image, with_accepted_tiff(options, accepted), writer
            )

        return call_of(request).request_for(options.model, len(body), make)

    try:
        return await answer(request, read, bare)
    except IsVideo as found:
        found.__traceback__ = None  # Its frames hold the copies of the upload.
        return VideoResponse(call_of(request), found.request)


def _writer(spec: Spec, accepted: list[Format]) -> Writer[bytes]:
    writer = outputs.choose(spec, accepted)
    ending = _ATTACHED.get(writer.media_type)
    if ending:
        named = {"Content-Disposition": f'attachment; filename="{spec.options.output}.{ending}"'}
        return replace(writer, headers=lambda: named)
    return writer


def _form(body: bytes, boundary: bytes | None, context: RequestContext) -> tuple[bytes, Fields]:
    parts = bodies.form_parts(body, boundary, context)
    images = [value for name, value in parts if name in ("image", "file")]
    if len(images) != 1:
        raise Malformed(
            f"the form has {len(images)} complete fields named image or file; send exactly one, "
            "as in curl -F image=@photo.jpg"
        )
    fields = [(name, value) for name, value in parts if name not in ("image", "file", _BACKDROP)]
    backdrops = [(name, value) for name, value in parts if name == _BACKDROP]
    image = bodies.image_file(images[0], "the form's image", _AS_JSON)
    texts = [(name, value.decode(errors="replace")) for name, value in fields]
    return image, _short(texts) + backdrops


def _json(body: bytes) -> tuple[bytes, Fields]:
    content = bodies.json_object(body)
    image = content.pop("image", None)
    if not isinstance(image, str):
        raise Malformed('the JSON body needs "image": the file in base64, or as a data URL')
    backdrop = content.pop(_BACKDROP) if isinstance(content.get(_BACKDROP), str) else None
    backdrops = [(_BACKDROP, bodies.from_base64(backdrop, _BACKDROP))] if backdrop else []
    return bodies.from_base64(image), _short(list(content.items())) + backdrops


def _short(fields: Fields) -> Fields:
    if sum(len(name) + len(str(value)) for name, value in fields) > _LONGEST_OPTION:
        raise BadOption("the fields beside the image are too long to be options; send one image")
    return fields
