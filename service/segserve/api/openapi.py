"""The parts of the OpenAPI document that FastAPI cannot see, since routes read their own bodies."""

from typing import Annotated, Any

from fastapi import FastAPI, Path
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from segserve.api import schemas
from segserve.api.problems import CODES, PROBLEM_JSON

Json = dict[str, Any]
_REF = "#/components/schemas/{model}"
_shapes: list[type[BaseModel]] = []
NO_KEY: Json = {"security": []}
FILE: Json = {"type": "string", "format": "binary"}
TINY_PNG = (
    "iVBORw0KGgoAAAANSUhEUgAAAAIAAAACCAIAAAD91JpzAAAAFklEQVR4nGP8z8DAwMDAxMDAwMDAAAANHQEDasKb6Q"
    "AAAABJRU5ErkJggg=="
)
EXAMPLE_MODEL = "portrait"
ModelName = Annotated[
    str,
    Path(
        description="A model's name, as GET /models lists it, or NAME@VERSION.",
        json_schema_extra={"example": EXAMPLE_MODEL},
    ),
]
RESULT_HEADERS = {
    "X-Model": "The model's name, percent-encoded.",
    "X-Model-Version": "The number of the version that answered.",
    "X-Model-Fingerprint": "A hash of that version's graph, weights and configs.",
    "X-Request-ID": "Yours, if you sent a plain one.",
    "X-Tiled": "true where sliding windows were used.",
    "X-Embedding": "cached where a prompted model had encoded this image before.",
    "Server-Timing": "Milliseconds in queue, decode, preprocess, infer, postprocess and encode.",
}


def ref(shape: type[BaseModel]) -> Json:
    """Refer to a shape, which `complete` then adds to the document."""
    if shape not in _shapes:
        _shapes.append(shape)
    return {"$ref": _REF.format(model=shape.__name__)}


def json_of(schema: Json, example: Any = None) -> Json:
    return {"application/json": {"schema": schema} | ({"example": example} if example else {})}


def problems(*statuses: int) -> Json:
    content = {PROBLEM_JSON: {"schema": ref(schemas.Problem)}}
    return {
        "responses": {
            str(s): {"description": ", ".join(CODES[s]), "content": content} for s in statuses
        }
    }


def takes(shape: type[BaseModel], example: Json, binary: bool = False) -> Json:
    return {
        "requestBody": {"required": True, "content": json_of(ref(shape), example) | _binary(binary)}
    }


def replies(
    result: Json | type[BaseModel],
    error: type[BaseModel],
    binary: bool = False,
    headers: dict[str, str] | None = None,
) -> dict[int | str, Json]:
    """The responses of a route whose errors all have one shape."""
    content = json_of(result if isinstance(result, dict) else ref(result)) | _binary(binary)
    return {
        200: {"description": "The result.", "content": content}
        | ({"headers": described(headers)} if headers else {}),
        "default": {
            "description": "An error, with the status of /segment's.",
            "content": json_of(ref(error)),
        },
    }


def list_of(shape: type[BaseModel]) -> Json:
    return {"type": "array", "items": ref(shape)}


def described(headers: dict[str, str]) -> Json:
    return {
        name: {"description": text, "schema": {"type": "string"}} for name, text in headers.items()
    }


def _binary(offered: bool) -> Json:
    return {"application/octet-stream": {"schema": FILE}} if offered else {}


def complete(app: FastAPI) -> None:
    document = app.openapi()  # FastAPI caches this dict, so changes to it are served.
    _, shapes = models_json_schema([(shape, "validation") for shape in _shapes], ref_template=_REF)
    components = document["components"]
    components["schemas"] = dict(sorted((shapes["$defs"] | components["schemas"]).items()))
    components["securitySchemes"] = {
        "bearer": {"type": "http", "scheme": "bearer"},
        "header": {"type": "apiKey", "in": "header", "name": "X-API-Key"},
    }
    document["security"] = [{}, {"bearer": []}, {"header": []}]
