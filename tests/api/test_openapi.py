"""The committed OpenAPI file, against the app and against generated requests."""

import json
import subprocess
import sys

import jsonschema_rs
import pytest

from parts import PORTRAIT, ROOT
from parts.pictures import clouds, encode

FILE = ROOT / "openapi/openapi.json"
STUDIO = "--label-studio-url", "http://127.0.0.1"  # No example has a task, so nothing is fetched.


def check_strictly(reply, operation, document):
    """A key that the schema does not name is a failure too."""
    assert reply.status_code == 200, reply.text
    shapes = document["components"]["schemas"]
    closed = {name: shape | {"additionalProperties": False} for name, shape in shapes.items()}
    schema = operation["responses"]["200"]["content"][reply.headers["content-type"]]["schema"]
    assert "$ref" in str(schema)
    jsonschema_rs.validate(schema | {"components": {"schemas": closed}}, reply.json())


def test_committed_file_is_the_apps(server):
    assert server.get("/openapi.json").json() == json.loads(FILE.read_text()), "run make openapi"


@pytest.mark.slow
def test_generated_requests_get_no_500_and_no_reply_outside_the_schema(serve, tmp_path):
    server = serve(PORTRAIT)
    # The model's name is given, or nearly every request would stop at a 404.
    (tmp_path / "schemathesis.toml").write_text(
        '[parameters]\n"path.name" = "portrait"\n"query.model" = "portrait"\n'
    )
    checks = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
    arguments = [
        "run",
        FILE,
        "--url",
        server.url,
        "--checks",
        checks,
        "--seed",
        "1",
        "--max-examples",
        "20",
    ]
    command = [
        sys.executable,
        "-c",
        "from schemathesis.cli import schemathesis; schemathesis()",
        *arguments,
    ]
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert done.returncode == 0, done.stdout[-4000:]
    assert server.metric("segserve_requests_total", route="/segment") > 50


@pytest.mark.parametrize(
    "options",
    [
        {"format": "json"},
        {"format": "json", "encoding": "array"},
        {"output": "probabilities"},
        {"output": "confidence", "encoding": "array"},
        {"output": "polygons"},
        {"output": "polygons", "connectivity": 8, "simplify": 1},
        {"output": "regions"},
    ],
    ids=str,
)
def test_real_replies_fit_the_schema(server, options):
    reply = server.segment(encode(clouds(20, 12)), "rgb", **options)
    document = json.loads(FILE.read_text())
    check_strictly(reply, document["paths"]["/segment"]["post"], document)


def test_examples_work(serve):
    server, tried = serve(PORTRAIT, *STUDIO), 0
    for path, methods in json.loads(FILE.read_text())["paths"].items():
        if body := methods.get("post", {}).get("requestBody"):
            example = body["content"]["application/json"]["example"]
            assert server.post(path.replace("{name}", "portrait"), json=example).status_code == 200
            tried += 1
    assert tried == 7


def test_every_reply_has_a_schema_that_names_its_keys(serve):
    server, document = serve(PORTRAIT, *STUDIO), json.loads(FILE.read_text())
    for path, methods in document["paths"].items():
        ((method, operation),) = methods.items()
        if path in ("/metrics", "/segment"):
            continue
        body = operation.get("requestBody", {}).get("content", {}).get("application/json", {})
        url = path.replace("{name}", "portrait")
        reply = server.http.request(method, url, json=body.get("example"))
        check_strictly(reply, operation, document)


def test_defaults_that_a_generated_client_sends_change_nothing(server):
    listed = json.loads(FILE.read_text())["paths"]["/segment"]["post"]["parameters"]
    defaults = {p["name"]: p["schema"]["default"] for p in listed if "default" in p["schema"]}
    assert defaults["opacity"] == 0.4 and defaults["scales"] == "1"
    image = encode(clouds(20, 12))
    for output in server.model("道路 1")["outputs"]:
        reply = server.segment(image, "道路 1", **defaults | {"output": output})
        assert reply.status_code == 200, reply.text
        assert reply.content == server.segment(image, "道路 1", output=output).content
