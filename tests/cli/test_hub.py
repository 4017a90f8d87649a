"""segserve add hf:..., against a local server that answers as the hub does."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import onnx
import pytest

from parts.graphs import many_classes
from parts.inside import loaded
from parts.instances import FIXTURES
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

    with serving(Handler) as url:
        yield url, seen


@contextmanager
def serving(handler):
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def repository(files, listed=True):
    """The answers of a hub that has these files as owner/repo."""
    paths = {f"/owner/repo/resolve/main/{name}": content for name, content in files.items()}
    if listed:
        listing = {"siblings": [{"rfilename": name} for name in files]}
        paths["/api/models/owner/repo/revision/main"] = json.dumps(listing).encode()
    return paths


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


def test_nothing_else_is_asked_for_on_a_fresh_machine(tmp_path):
    paths = repository({"model.onnx": many_classes(3).model().SerializeToString()})
    switches = ("HF_HUB_DISABLE_TELEMETRY", "DISABLE_TELEMETRY", "DO_NOT_TRACK")
    fresh = dict.fromkeys(switches, "0") | {"HF_HOME": str(tmp_path / "home")}
    with web(paths.get) as (url, seen):
        command = ("add", "hf:owner/repo", "--store", tmp_path, "--preset", "imagenet")
        cli(*command, env=fresh | {"HF_ENDPOINT": url})
    assert set(seen) == set(paths)


@pytest.mark.parametrize(
    ("kind", "listed", "words"),
    [
        ("sam", True, "segserve.tools.export_sam owner/repo"),
        ("sam2_video", False, "segserve.tools.export_sam owner/repo"),
        ("sam_hq", True, "its authors' tools"),
        ("segformer", True, "optimum-cli"),
    ],
)
def test_repository_with_no_graph_is_told_its_own_route(tmp_path, kind, listed, words):
    paths = repository({"config.json": json.dumps({"model_type": kind}).encode()}, listed)
    with web(paths.get) as (url, _):
        done = cli("add", "hf:owner/repo", "--store", tmp_path, env={"HF_ENDPOINT": url}, ok=False)
    assert words in done.stderr


@pytest.mark.parametrize(
    ("encoder", "decoder", "chosen", "listed"),
    [
        ("onnx/vision_encoder", "onnx/prompt_encoder_mask_decoder", "", False),
        ("tiny.encoder", "tiny.decoder", "", True),
        ("vision_encoder_q", "prompt_encoder_mask_decoder_q", "/vision_encoder_q.onnx", True),
    ],
)
def test_both_graphs_of_a_sam_come_with_its_processor(tmp_path, encoder, decoder, chosen, listed):
    sam = FIXTURES / "hf-sam"
    processor = {"image_processor": json.loads((sam / "preprocessor_config.json").read_text())}
    files = {
        f"{encoder}.onnx": (sam / "vision_encoder.onnx").read_bytes(),
        f"{decoder}.onnx": (sam / "prompt_encoder_mask_decoder.onnx").read_bytes(),
        "processor_config.json": json.dumps(processor).encode(),
    }
    with web(repository(files, listed).get) as (url, _):
        source = f"hf:owner/repo{chosen}"
        cli("add", source, "--name", "m", "--store", tmp_path, env={"HF_ENDPOINT": url})
    model = loaded(tmp_path / "m").describe()
    assert (model["task"], model["config"]) == ("prompted", "processor_config.json")


@pytest.mark.parametrize("resumes", [True, False])
def test_download_that_breaks_off_arrives_whole(tmp_path, resumes):
    graph, ranges = many_classes(3).model().SerializeToString(), []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            if not self.path.endswith("/main/model.onnx"):
                return self.send_error(404)
            ranges.append(self.headers["Range"])
            start = 50 if ranges[-1] and resumes else 0
            self.send_response(206 if start else 200)
            self.send_header("Content-Length", len(graph) - start)
            self.end_headers()
            return self.wfile.write(graph[start:] if ranges[-1] else graph[:50])

    with serving(Handler) as url:
        command = ("add", "hf:owner/repo", "--store", tmp_path, "--preset", "imagenet")
        cli(*command, env={"HF_ENDPOINT": url})
    assert ranges == [None, "bytes=50-"]
    assert (tmp_path / "repo/model.onnx").read_bytes() == graph
