"""POST /segment in the OpenAPI document: its options, its bodies and its replies."""

from typing import get_args

from segserve.api import schemas
from segserve.api.openapi import (
    FILE,
    RESULT_HEADERS,
    TINY_PNG,
    Json,
    described,
    json_of,
    problems,
    ref,
)
from segserve.formats.outputs import GEOJSON, MEDIA_TYPES
from segserve.options import USES, Options, Task
from segserve.video import formats as video_formats

_PROMPTS = ("points", "negative_points", "boxes")
_VIDEO_TYPES = [row.media_type for name, row in video_formats.FORMATS.items() if name != "mov"]
_REPLY = """The output, in the format asked for.

- **A semantic model** gives `mask` by default: a PNG whose palette indices are class ids.
- **An instance or prompted model** gives `instances`, in JSON unless `format` or Accept says
otherwise. In png, npy or tiff, a pixel is 0, or 1 + the index in that JSON of its best instance.
`output=mask` gives class ids.
- **A video** gives a video, with its sound: mp4 for an overlay or an opaque cut-out, webm for a
transparent one, and mkv for a mask, whose grey levels are the ids. JSON outputs give jsonl: a line
for each frame, with `frame` and `time`. The reply streams as it is made, and a failure after its
start breaks the connection. Prompted models take no video.

GET /models lists each model's `task`, `outputs` and `options`."""


def _description(name: str, text: str) -> str:
    """An option's own text, with its unit and the models that take it."""
    if name in _PROMPTS:
        text += " In pixels of the upright image, from its top left corner."
    tasks = USES[name].tasks
    if tasks != get_args(Task):
        text += f" Only for {' and '.join(tasks)} models."
    return text


def _options() -> dict[str, Json]:
    """The schema of each option as a query or a form gives it: text, and never null."""
    found = {}
    for name, field in Options.model_json_schema()["properties"].items():
        given = field.get("anyOf", [field])[0]
        schema = {key: given[key] for key in ("type", "enum", "minimum", "maximum") if key in given}
        schema = schema if schema.get("type", "array") != "array" else {"type": "string"}
        default = field.get("default")
        if default is not None:
            listed = isinstance(default, list)
            schema["default"] = ",".join(f"{item:g}" for item in default) if listed else default
        found[name] = schema | {"description": _description(name, field["description"])}
    return found


def _body(image: Json, options: dict[str, Json]) -> Json:
    return {"type": "object", "required": ["image"], "properties": {"image": image, **options}}


_OPTIONS = _options()
del _OPTIONS["output"]["default"]  # It depends on the model.
_BACKDROP = _OPTIONS.pop("background_image") | FILE
_ITEMS = [{"type": "string"}, {"type": "number"}]
_ROW = {"type": "array", "items": {"type": "number"}}
_LISTED = {"anyOf": [*_ITEMS, {"type": "array", "items": {"anyOf": [*_ITEMS, _ROW]}}]}
_IN_JSON = _OPTIONS | {
    name: _LISTED | {"description": _OPTIONS[name]["description"]}
    for name, use in USES.items()
    if use.is_list or name in ("tile", "stride", "background")
}
_IN_JSON["background_image"] = {
    "type": "string",
    "description": f"{_BACKDROP['description']} In base64.",
}
_SIZE = {"model": "portrait", "width": 3, "height": 2}
_PERSON = {"id": 1, "name": "person", "color": [0, 128, 0], "pixels": 3}
_RLE = {"size": [2, 3], "counts": "021O1"}
_RING = [[0, 0], [1, 0], [1, 1], [2, 1], [2, 2], [0, 2], [0, 0]]
_FEATURE = {
    "type": "Feature",
    "id": 1,
    "geometry": {"type": "Polygon", "coordinates": [_RING]},
    "properties": {"class_id": 1, "name": "person", "color": [0, 128, 0], "pixels": 3},
}
_REGION = {
    "class_id": 1,
    "name": "person",
    "pixels": 3,
    "bbox": [0, 0, 2, 2],
    "centroid": [1 / 3, 2 / 3],
    "length": 2,
    "width": 2,
    "score": 0.8,
}
_INSTANCE = {"class_id": 0, "name": "person", "score": 0.91, "bbox": [0, 0, 2, 2], "pixels": 3}
_CLICKED = _INSTANCE | {"class_id": 1, "name": "object", "prompt": 0}
_SHAPES = [
    ref(schemas.Mask),
    ref(schemas.Scores),
    ref(schemas.Regions),
    ref(schemas.Polygons),
    ref(schemas.Instances),
]
_RESULT = {
    "description": _REPLY,
    "headers": described(
        RESULT_HEADERS | {"Content-Disposition": "A file name, for npy and TIFF."}
    ),
    "content": {
        # PNG is listed first, so that /docs asks for it and shows the picture.
        MEDIA_TYPES["png"]: {"schema": FILE},
        MEDIA_TYPES["json"]: {
            # Generators read one media type of a reply, so this one lists every shape.
            "schema": {"anyOf": [*_SHAPES, FILE]},
            "examples": {
                "mask": {
                    "value": _SIZE | {"classes": [_PERSON | {"bbox": [0, 0, 2, 2], "rle": _RLE}]}
                },
                "instances": {
                    "value": _SIZE | {"model": "yolo", "instances": [_INSTANCE | {"rle": _RLE}]}
                },
                "instances of a prompted model": {
                    "value": _SIZE | {"model": "sam", "instances": [_CLICKED | {"rle": _RLE}]}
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
                "regions": {"value": _SIZE | {"regions": [_REGION]}},
            },
        },
        **{MEDIA_TYPES[form]: {"schema": FILE} for form in ("npy", "tiff", "jpeg", "webp")},
        **{media_type: {"schema": FILE} for media_type in _VIDEO_TYPES},
        GEOJSON: {
            "schema": ref(schemas.Polygons),
            "example": {
                "type": "FeatureCollection",
                **_SIZE,
                "units": "pixels, from the top left corner",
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
            "multipart/form-data": {
                "schema": _body(
                    FILE | {"description": "An image or a video."}, {"background_image": _BACKDROP}
                )
            },
            "application/octet-stream": {"schema": FILE},
            **json_of(
                _body(
                    {"type": "string", "description": "The file in base64, or a data URL."},
                    _IN_JSON,
                ),
                {"image": TINY_PNG},
            ),
        },
    },
    "responses": {"200": _RESULT}
    | problems(400, 401, 404, 408, 413, 415, 422, 500, 503, 504)["responses"],
}
