"""The committed OpenAPI file, against the app and against generated requests."""

import json
import subprocess
import sys

import pytest
import schemathesis

from parts import PORTRAIT, ROOT
from parts.pictures import clouds, encode

FILE = ROOT / "openapi/openapi.json"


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
    ],
    ids=str,
)
def test_real_replies_fit_the_schema(server, options):
    reply = server.segment(encode(clouds(20, 12)), "rgb", **options)
    assert reply.status_code == 200
    schemathesis.openapi.from_path(FILE)["/segment"]["POST"].validate_response(reply)


def test_examples_work(serve):
    server, tried = serve(PORTRAIT), 0
    for path, methods in json.loads(FILE.read_text())["paths"].items():
        if body := methods.get("post", {}).get("requestBody"):
            example = body["content"]["application/json"]["example"]
            assert server.post(path.replace("{name}", "portrait"), json=example).status_code == 200
            tried += 1
    assert tried == 5
