"""The parts of the OpenAPI document that FastAPI cannot see, since routes read their own bodies."""

from typing import Any

from fastapi import FastAPI
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from segserve.api import schemas
from segserve.api.problems import CODES, PROBLEM_JSON
from segserve.formats.outputs import GEOJSON, MEDIA_TYPES
from segserve.options import Options

Json = dict[str, Any]
_REF = "#/components/schemas/{model}"
_shapes: list[type[BaseModel]] = []
NO_KEY: Json = {"security": []}
FILE: Json = {"type": "string", "format": "binary"}
TINY_PNG = (
    "iVBORw0KGgoAAAANSUhEUgAAAAIAAAACCAIAAAD91JpzAAAAFklEQVR4nGP8z8DAwMDAxMDAwMDAAAANHQEDasKb6Q"
    "AAAABJRU5ErkJggg=="
)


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
    result: Json, error: Json | type[BaseModel], binary: bool = False
) -> dict[int | str, Json]:
    """The responses of a route whose errors all have one shape."""
    failure = error if isinstance(error, dict) else ref(error)
    return {
        200: {"description": "The result.", "content": json_of(result) | _binary(binary)},
        "default": {
            "description": "An error, with the status of /segment's.",
            "content": json_of(failure),
        },
    }


def _binary(offered: bool) -> Json:
    return {"application/octet-stream": {"schema": FILE}} if offered else {}


def _options() -> dict[str, Json]:
    """The schema of each option as a query or a form gives it: text, and never null."""
    found = {}
    for name, field in Options.model_json_schema()["properties"].items():
        given = field.get("anyOf", [field])[0]
        schema = {key: given[key] for key in ("type", "enum", "minimum", "maximum") if key in given}
        schema = schema if schema.get("type", "array") != "array" else {"type": "string"}
        found[name] = schema | {"description": field["description"]}
    return found


def _body(image: Json, options: dict[str, Json]) -> Json:
    return {"type": "object", "required": ["image"], "properties": {"image": image, **options}}


_OPTIONS = _options()
_LISTED = {"type": ["string", "number", "array"]}
_IN_JSON = _OPTIONS | {
    name: _OPTIONS[name] | _LISTED for name in ("classes", "scales", "tile", "stride")
}
_SIZE = {"model": "portrait", "width": 3, "height": 2}
_PERSON = {"id": 1, "name": "person", "color": [0, 128, 0], "pixels": 3}
_RLE = {"size": [2, 3], "counts": "021O1"}
_RING = [[0, 0], [1, 0], [1, 1], [2, 1], [2, 2], [0, 2], [0, 0]]
_FEATURE = {
    "type": "Feature",
    "geometry": {"type": "Polygon", "coordinates": [_RING]},
    "properties": _PERSON,
}
_HEADERS = {
    "X-Model": "The model's name, percent-encoded.",
    "X-Request-ID": "Yours, if you sent a plain one.",
    "X-Tiled": "true where sliding windows were used.",
    "Server-Timing": "Milliseconds in queue, decode, preprocess, infer, postprocess and encode.",
}
_RESULT = {
    "description": "The output, in the format asked for.",
    "headers": {
        name: {"description": text, "schema": {"type": "string"}} for name, text in _HEADERS.items()
    },
    "content": {
        # PNG is listed first, so that /docs asks for it and shows the picture.
        MEDIA_TYPES["png"]: {"schema": FILE},
        MEDIA_TYPES["json"]: {
            "schema": {"anyOf": [ref(schemas.Mask), ref(schemas.Scores)]},
            "examples": {
                "mask": {
                    "value": _SIZE | {"classes": [_PERSON | {"bbox": [0, 0, 2, 2], "rle": _RLE}]}
                },
                "probabilities": {
                    "value": _SIZE
                    | {
                        "classes": [{"id": 1, "name": "person"}],
                        "shape": [1, 2, 3],
                        "dtype": "float32",
                    }
                    | {"data": [[[0.9, 0.2, 0.1], [0.8, 0.7, 0.3]]]}
                },
            },
        },
        MEDIA_TYPES["npy"]: {"schema": FILE},
        GEOJSON: {
            "schema": ref(schemas.Polygons),
            "example": {
                "type": "FeatureCollection",
                **_SIZE,
                "units": "pixels",
                "features": [_FEATURE],
            },
        },
    },
}
SEGMENT: Json = {
    "parameters": [
        {"name": name, "in": "query", "description": schema["description"], "schema": schema}
        for name, schema in _OPTIONS.items()
    ],
    "requestBody": {
        "required": True,
        "content": {
            # /docs would fill each form field with a made-up value, so only the image is listed.
            "multipart/form-data": {"schema": _body(FILE, {})},
            "application/octet-stream": {"schema": FILE},
            **json_of(
                _body(
                    {"type": "string", "description": "The file in base64, or a data URL."},
                    _IN_JSON,
                ),
                {"image": TINY_PNG, "format": "json"},
            ),
        },
    },
    "responses": {"200": _RESULT}
    | problems(400, 401, 404, 408, 413, 415, 422, 500, 503, 504)["responses"],
}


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
