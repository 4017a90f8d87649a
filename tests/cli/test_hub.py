"""segserve add hf:..., against a local server that answers as the hub does."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import onnx
import pytest

from parts.graphs import many_classes
from parts.inside import loaded
from parts.server import cli

TOKEN = "hf_secret"


@contextmanager
def web(answer):
    """`answer` gives a path's bytes, an address to redirect to, or None."""
    seen = {}

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            seen[self.path], content = self.headers["Authorization"], answer(self.path)
            self.send_response({bytes: 200, str: 307}.get(type(content), 404))
            if isinstance(content, str):
                self.send_header("Location", content)
            self.end_headers()
            self.wfile.write(content if isinstance(content, bytes) else b"")

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        yield f"http://127.0.0.1:{server.server_port}", seen
        server.shutdown()


@pytest.fixture
def hub(tmp_path):
    """Small files are redirected within the hub, and weights to another host."""
    path = tmp_path / "model.onnx"
    onnx.save(
        many_classes(400).model(), path, save_as_external_data=True, location="model.onnx_data"
    )
    files = {
        "onnx/model.onnx": path.read_bytes(),
        "onnx/model.onnx_data": (tmp_path / "model.onnx_data").read_bytes(),
        "onnx/model_fp16.onnx": b"not this one",
        "preprocessor_config.json": b'{"image_processor_type": "DPTImageProcessor", "size": 32}',
        "config.json": json.dumps({"id2label": {i: f"c{i}" for i in range(400)}}).encode(),
    }
    with web(lambda path: files[path[1:]]) as (storage, at_storage):

        def answer(path):
            if path == "/api/models/owner/repo/revision/v1":
                return json.dumps({"siblings": [{"rfilename": name} for name in files]}).encode()
            if (name := path.removeprefix("/owner/repo/resolve/v1/")) in files:
                return f"{storage}/{name}" if "onnx" in name else f"/cache/{name}"
            return files.get(path.removeprefix("/cache/"))

        with web(answer) as (url, at_hub):
            yield url, at_hub, at_storage


@pytest.mark.parametrize("source", ["hf:owner/repo@v1", "hf:owner/repo@v1/onnx/model.onnx"])
def test_repository_brings_its_configs_and_the_token_stays_on_the_hub(tmp_path, hub, source):
    url, at_hub, at_storage = hub
    env = {"HF_ENDPOINT": url, "HF_TOKEN": f"{TOKEN}\n"}
    assert TOKEN not in cli("add", source, "--store", tmp_path, env=env).stderr
    model = loaded(tmp_path / "repo").describe()
    assert (model["config"], model["classes"][399]["name"]) == ("preprocessor_config.json", "c399")
    assert "/cache/config.json" in at_hub and set(at_hub.values()) == {f"Bearer {TOKEN}"}
    assert at_storage == {"/onnx/model.onnx": None, "/onnx/model.onnx_data": None}


@pytest.mark.parametrize(("token", "words"), [(TOKEN, "404"), (f"{TOKEN}\nmore", "HF_TOKEN")])
def test_failure_never_prints_the_token(tmp_path, hub, token, words):
    env = {"HF_ENDPOINT": hub[0], "HF_TOKEN": token}
    message = cli("add", "hf:owner/repo", "--store", tmp_path, env=env, ok=False).stderr
    assert words in message and TOKEN not in message


def test_missing_repository_is_named_as_such(tmp_path, hub):
    env = {"HF_ENDPOINT": hub[0]}
    message = cli("add", "hf:owner/typo", "--store", tmp_path, env=env, ok=False).stderr
    assert "repository owner/typo is missing" in message and "model.onnx" not in message


def test_config_that_is_listed_must_arrive(tmp_path):
    listing = {"siblings": [{"rfilename": name} for name in ("model.onnx", "serve.yaml")]}
    files = {
        "/api/models/owner/repo/revision/main": json.dumps(listing).encode(),
        "/owner/repo/resolve/main/model.onnx": many_classes(3).model().SerializeToString(),
    }
    with web(files.get) as (url, _):
        command = ("add", "hf:owner/repo", "--store", tmp_path, "--preset", "imagenet")
        assert "serve.yaml" in cli(*command, env={"HF_ENDPOINT": url}, ok=False).stderr
    assert not (tmp_path / "repo").exists()
