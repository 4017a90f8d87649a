"""Everything that a user's program may depend on, as one line of text for each thing."""

import dataclasses
import inspect
import json
from argparse import _SubParsersAction

from prometheus_client.parser import text_string_to_metric_families

import segserve
from parts import PORTRAIT
from parts.pictures import b64
from segserve.cli import make_parser
from segserve.settings import Settings, variable

PHOTO = (PORTRAIT / "astronaut.jpg").read_bytes()
_INFER = {"inputs": [{"name": "image", "shape": [1], "datatype": "BYTES", "data": [b64(PHOTO)]}]}
_V2 = "/v2/models/portrait"
_GETS = [
    *("/", "/docs", "/livez", "/healthz", "/readyz", "/health", "/models", "/models/portrait"),
    *("/v2", "/v2/health/live", "/v2/health/ready", "/v2/models"),
    *(
        f"{_V2}{version}{end}"
        for version in ("", "/versions/1")
        for end in ("", "/ready", "/config")
    ),
    *("/models/absent", "/v2/models/absent", "/nowhere", "/segment"),
]
_QUERIES = [
    *("format=png", "format=npy", "format=json", "format=json&encoding=array", "tile=256"),
    *(f"output={name}" for name in ("overlay", "cutout", "polygons", "regions", "unknown")),
    *("format=tiff", "output=overlay&format=jpeg", "output=cutout&format=webp"),
    *(f"output={name}&format=json" for name in ("probabilities", "confidence")),
]
_POSTS = {
    "/segment": {"image": b64(PHOTO)},
    f"{_V2}/infer": _INFER,
    f"{_V2}/versions/1/infer": _INFER,
    "/v2/repository/index": {},
    "/v2/repository/models/portrait/load": {},
    "/v2/repository/models/portrait/unload": {},
    "/semantic-segmentation": {"image": b64(PHOTO)},
    "/fd/portrait": {"data": {"image": b64(PHOTO)}},
    "/hf/portrait": {"inputs": b64(PHOTO)},
}


def surface(server, reports):
    """`server` serves the built-in model alone. `reports` is the JSON that commands print, by name."""
    lines = {*_replies(server), *_reference(server), *_metrics(server), *_commands(), *_python()}
    return lines | _report_lines(reports)


def task_surface(server, photo, queries, reports):
    """The same for instance and prompted models. `queries` has each model's options, by its name."""
    replies = {}
    for name, options in queries.items():
        replies[f"GET /models/{name}"] = server.get(f"/models/{name}")
        for output in ("instances", "mask", "polygons", "regions", "overlay", "cutout"):
            reply = server.segment(photo, name, output=output, **options)
            replies[f"POST /segment?model={name}&output={output}"] = reply
        for form in ("png", "npy", "tiff"):
            reply = server.segment(photo, name, format=form, **options)
            replies[f"POST /segment?model={name}&format={form}"] = reply
        replies[f"POST /hf/{name}"] = server.post(f"/hf/{name}", content=photo, params=options)
    return {*_reply_lines(replies), *_report_lines(reports)}


def _report_lines(reports):
    return {f"report {name} {key}" for name, report in reports.items() for key in _keys(report)}


def _keys(value, path=""):
    """Each path into some JSON, with the type at its end."""
    if isinstance(value, dict):
        return {key for name, item in value.items() for key in _keys(item, f"{path}.{name}")}
    if isinstance(value, list) and value:
        return {key for item in value[:20] for key in _keys(item, f"{path}[]")} | {path}
    return {path} if value in (None, []) else {path, f"{path}: {type(value).__name__}"}


def _replies(server):
    replies = {f"GET {path}": server.get(path) for path in _GETS}
    replies |= {f"HEAD {p}": server.http.head(p) for p in ("/", "/livez", "/healthz", "/readyz")}
    replies |= {f"POST /segment?{q}": server.post(f"/segment?{q}", content=PHOTO) for q in _QUERIES}
    for path, body in _POSTS.items():
        replies[f"POST {path}"] = server.post(path, json=body)
        replies[f"POST {path} (a bad body)"] = server.post(path, json={"image": 1})
    for field in ("image", "file"):
        replies[f"POST /segment (form {field})"] = server.post("/segment", files={field: PHOTO})
    yield from _reply_lines(replies)
    for timing in replies["POST /segment"].headers["server-timing"].split(", "):
        yield f"stage {timing.partition(';')[0]}"


def _reply_lines(replies):
    for request, reply in replies.items():
        kind = reply.headers["content-type"].partition(";")[0]
        yield f"reply {request}: {reply.status_code} {kind}"
        for name in reply.headers:
            if name.startswith(("x-", "server-timing", "retry-after")):
                yield f"reply {request} header {name}"
        if kind == "application/problem+json":
            yield f"error {reply.status_code} {reply.json()['code']}"
        if "json" in kind and reply.content:
            yield from (f"reply {request} key {key}" for key in _keys(reply.json()) if key)


def _reference(server):
    paths = server.get("/openapi.json").json()["paths"]
    for path, methods in paths.items():
        for method, operation in methods.items():
            yield f"route {method.upper()} {path}"
            for status, response in operation["responses"].items():
                if "application/problem+json" in response.get("content", {}):
                    yield from (f"error {status} {c}" for c in response["description"].split(", "))
    for option in paths["/segment"]["post"]["parameters"]:
        yield f"option {option['name']}"
        yield from (f"option {option['name']}={v}" for v in option["schema"].get("enum", ()))


def _metrics(server):
    for family in text_string_to_metric_families(server.get("/metrics").text):
        for sample in family.samples:
            yield f"metric {family.type} {sample.name} {','.join(sorted(sample.labels))}".strip()


def _commands():
    (commands,) = (a for a in make_parser()._actions if isinstance(a, _SubParsersAction))
    for command, parser in commands.choices.items():
        for action in parser._actions:
            for flag in action.option_strings:
                yield f"flag {command} {flag}"
                yield from (f"flag {command} {flag}={choice}" for choice in action.choices or ())
    for name, schema in Settings.model_json_schema()["properties"].items():
        yield f"setting {name} {variable(name)} {json.dumps(schema.get('default'))}"
        yield from (f"setting {name}={value}" for value in schema.get("enum", ()))


def _python():
    model = segserve.load(PORTRAIT)
    result = model.segment(PHOTO)
    yield from (f"python segserve.{name}" for name in segserve.__all__)
    yield from (f"python Segmenter.{name}" for name in dir(model) if not name.startswith("_"))
    for owner, value in (("Result", result), ("Result.classes[]", result.classes[0])):
        for index, field in enumerate(dataclasses.fields(value)):
            yield f"python {owner}.{field.name} (field {index})"
    for function in (segserve.load, model.segment, model.save):
        for index, name in enumerate(inspect.signature(function).parameters):
            yield f"python {function.__name__}({name}) (argument {index})"
    yield f"python SegserveError.code {segserve.SegserveError.code}"
