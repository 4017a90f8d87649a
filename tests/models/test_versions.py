"""Numbered versions: rolling out, pinning and rolling back, and which weights answered."""

import json
import os
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

import segserve
from parts import graphs
from parts.graphs import Net
from parts.pictures import RED, b64, encode, flat
from parts.registry import saying
from parts.server import cli, refused, wait_for
from segserve.api.compat.open_inference_schemas import InferReply, ModelMetadata, RepositoryEntry

FILE = encode(flat(RED))
TENSOR = {"name": "image", "shape": [1], "datatype": "BYTES", "data": [b64(FILE)]}
PROTOCOLS = {
    "/segment?model={}": {"image": b64(FILE)},
    "/v2/models/{}/infer": {"inputs": [TENSOR]},
    "/fd/{}": {"data": {"image": b64(FILE)}},
    "/hf/{}": {"inputs": b64(FILE)},
    "/semantic-segmentation": {"image": b64(FILE)},
}


@pytest.fixture
def road(tmp_path):
    """Version N gives class N. Only the model's folder has a config."""
    for number in (1, 2):
        folder = saying(number).save(tmp_path / f"store/road/{number}")
        (folder / "deploy.yaml").replace(folder.parent / "deploy.yaml")
    return tmp_path / "store/road"


def test_highest_version_serves_and_any_other_by_number_over_every_protocol(serve, road):
    server = serve(road.parent)
    about = server.model("road")
    assert (about["version"], about["versions"], server.result(FILE)[0, 0]) == (2, [1, 2], 2)
    assert server.metric("segserve_model_info", version="1") == 0
    assert (
        server.post("/segment", files={"image": FILE}, data={"model": "road@1"}).headers[
            "x-model-version"
        ]
        == "1"
    )
    first = server.model("road@1")["fingerprint"]
    for path, body in list(PROTOCOLS.items())[:-1]:
        headers = server.post(path.format("road@1"), json=body).headers
        assert (headers["x-model"], headers["x-model-version"]) == ("road", "1"), path
        assert headers["x-model-fingerprint"] == first != about["fingerprint"]
        reply = server.post(path.format("road@3"), json=body)
        assert reply.status_code == 404 and "the versions are: 1, 2" in reply.text
    reply = server.post("/v2/models/road/versions/1/infer", json={"inputs": [TENSOR]}).json()
    assert (reply["model_version"], reply["outputs"][0]["data"][0]) == ("1", 1)
    assert (
        InferReply.model_validate(
            server.post("/v2/models/road/infer", json={"inputs": [TENSOR]}).json()
        ).model_version
        == "2"
    )
    assert ModelMetadata.model_validate(server.get("/v2/models/road").json()).versions == ["1", "2"]
    rows = map(RepositoryEntry.model_validate, server.post("/v2/repository/index").json())
    assert [row.version for row in rows] == ["1", "2"]
    assert server.metric("segserve_model_info", model="road", version="1", fingerprint=first) == 1
    assert f"model=road version=1 fingerprint={first}" in server.log


@pytest.mark.slow
def test_rollout_pin_and_rollback_fail_no_request(serve, road, tmp_path):
    server, done, seen = serve(road.parent), threading.Event(), {}

    def traffic(path):
        while not done.is_set():
            reply = server.post(path.format("road"), json=PROTOCOLS[path])
            assert reply.status_code == 200, reply.text
            seen[path] = reply.headers["x-model-version"]

    def reaches(version):
        wait_for(lambda: [*seen.values()] == [version] * len(PROTOCOLS))

    with ThreadPoolExecutor(len(PROTOCOLS)) as threads:
        clients = [threads.submit(traffic, path) for path in PROTOCOLS]
        try:
            reaches("2")
            second = server.model("road")["fingerprint"]
            cli(
                "add",
                saying(0).save(tmp_path / "new"),
                "--store",
                road.parent,
                "--name",
                "road",
                "--version",
                "next",
            )
            reaches("3")
            (road / "serve.yaml").write_text("version: 2")
            reaches("2")
            assert server.model("road")["fingerprint"] == second
            (road / "serve.yaml").write_text("version: 7")
            assert "1, 2, 3" in wait_for(lambda: server.model("road")["error"])
            graphs.bad_adaptive_pool().save(road / "7")
            wait_for(lambda: "pooling" in str(server.model("road")["error"]))
            assert server.model("road")["version"] == 2
            for path in (road / "7", road / "3", road / "2"):
                shutil.rmtree(path)
            (road / "serve.yaml").unlink()
            reaches("1")
        finally:
            done.set()
        assert [client.result() for client in clients]
    assert server.metric("segserve_model_info") == 1


def test_starting_server_does_not_fall_back_on_an_older_version(serve, road):
    (road / "2/model.onnx").write_text("damaged")
    server = serve(road.parent)
    assert server.model("road")["state"] == "failed"
    refused(server.segment(FILE), 503, "model_not_ready")
    assert server.result(FILE, "road@1")[0, 0] == 1


def test_folder_with_an_at_sign_wins_and_versions_may_have_their_own_configs(serve, road):
    saying(0).save(road.parent / "road@1")
    (road / "serve.yaml").write_text("labels: [a, b, c]")
    saying(1).save(road / "3", [graphs.resize(8, 8), graphs.NORMALIZE], labels=["x", "y", "z"])
    server = serve(road.parent)
    assert server.result(FILE, "road@1")[0, 0] == 0
    described = (server.model(name) for name in ("road@2", "road"))
    assert [(m["classes"][0]["name"], len(m["transforms"])) for m in described] == [
        ("a", 1),
        ("x", 2),
    ]


def test_one_models_folder_of_versions_is_a_store(serve, road):
    assert serve(road, "--default-model", "street").result(FILE, "street@1")[0, 0] == 1


def test_python_and_commands_take_versions(road):
    (road / "serve.yaml").write_text("version: 1")
    names = {road: 1, f"{road}@2": 2, road / "2": 2, "road": 1, "road@2": 2}
    for name, wanted in names.items():
        assert segserve.load(name, store=road.parent).segment(FILE).mask[0, 0] == wanted
    cli("export", road, "-o", road.parent / "copy")
    assert segserve.load(road.parent / "copy").segment(FILE).mask[0, 0] == 1


def test_add_writes_versions_beside_a_plain_folder_and_never_over_them(tmp_path):
    def add(source, *flags, ok=True):
        return cli("add", source, "--name", "road", *flags, cwd=tmp_path, ok=ok).stderr

    add(saying(1).save(tmp_path / "a", labels=["r", "g", "b"]))
    onnx.save(saying(2).model(), tmp_path / "b.onnx")
    add("b.onnx", "--version", "next")
    assert "--force" in add("b.onnx", "--version", 2, ok=False)
    assert "--version" in add("a", "--force", ok=False)
    add(graphs.many_classes(5).save(tmp_path / "five"), "--version", 5)
    road = tmp_path / "model_store/road"
    assert [path.name for path in (road / "2").iterdir()] == ["model.onnx"]
    first, second, fifth = (segserve.load(f"{road}@{n}").segment(FILE) for n in (1, 2, 5))
    assert [r.classes[r.mask[0, 0]].name for r in (first, second)] == ["g", "b"]
    assert len(fifth.classes) == 5


@pytest.mark.slow
def test_idle_versions_are_closed_when_memory_is_short(serve, tmp_path):
    first = graphs.heavy(50).save(tmp_path / "m/1")
    for number in range(2, 10):
        shutil.copytree(first, first.with_name(str(number)))
    server = serve(tmp_path, "--max-memory-mb", 450, "--threads", 1, "--no-optimize")
    for number in (*range(1, 10), 1):
        assert server.segment(FILE, f"m@{number}").status_code == 200
    assert 2 <= server.metric("segserve_model_info") < 9 and server.peak_mb < 450


def test_watcher_and_fingerprint_cover_the_files_that_a_load_reads(serve, tmp_path):
    def save(folder, answer):
        (saying(answer).save(folder) / ".w").mkdir()
        how = {"save_as_external_data": True, "location": ".w/weights", "size_threshold": 0}
        onnx.save(saying(answer).model(), folder / "model.onnx", **how)
        return folder

    folder = save(tmp_path / "store/m", 1)
    server = serve(folder.parent)
    before = server.model("m")["fingerprint"]
    (save(tmp_path / "next", 2) / ".w/weights").replace(folder / ".w/weights")

    def changed():
        (folder / "access.log").write_text(str(time.time()))  # This must not hold the reload up.
        return server.result(FILE)[0, 0] == 2

    wait_for(changed)
    assert server.model("m")["fingerprint"] != before and server.log.count("is ready") == 2


@pytest.mark.slow
def test_new_config_waits_for_the_weights_that_are_being_synced(serve, tmp_path):
    folder = saying(1).save(tmp_path / "m", labels=["a", "car", "c"])
    server, partial = serve(tmp_path), folder / ".model.onnx.Xy12Zq"

    def found():
        return server.result(FILE, format="json")["classes"][0]

    partial.write_bytes(b"stalled")
    (folder / "serve.yaml").write_text("labels: [a, b, car]")
    for _ in range(40):
        assert found()["name"] == "car"
        time.sleep(0.1)
    partial.write_bytes(saying(2).model().SerializeToString())
    partial.replace(folder / "model.onnx")
    assert wait_for(lambda: (item := found())["id"] == 2 and item)["name"] == "car"


def test_folders_whose_names_are_not_utf8_are_refused_each(serve, tmp_path):
    for name in (b"a\xfe", b"a\xff"):
        saying(0).save(tmp_path / os.fsdecode(name))
    errors = [model["error"] for model in serve(tmp_path).get("/models").json()["models"]]
    assert len(errors) == 2 and all("not UTF-8" in error for error in errors)


def test_fastdeploy_never_answers_a_removed_model_with_another(serve, tmp_path):
    for number, name in enumerate(("road", "water")):
        saying(number).save(tmp_path / name)
    server, body = serve(tmp_path), PROTOCOLS["/fd/{}"]
    assert json.loads(server.post("/fd/water", json=body).json()["result"])["label_map"][0] == 1
    shutil.rmtree(tmp_path / "water")
    wait_for(lambda: server.get("/models/water").status_code == 404)
    assert server.post("/fd/water", json=body).status_code == 404


def test_export_that_becomes_a_version_does_not_inherit_what_was_said_of_the_old_graph(tmp_path):
    road = Net().mix([[4, 0, -2]]).save(tmp_path / "road", scores="logits")
    cli("export", road, "-o", road / "2", "--output-op", "softmax")
    old, new = (segserve.load(f"{road}@{n}").segment(FILE, output="probabilities") for n in (1, 2))
    np.testing.assert_allclose(new.probabilities, old.probabilities, atol=1e-5)


def test_version_whose_class_names_would_be_passed_over_is_refused(tmp_path):
    (version := tmp_path / "2").mkdir()
    onnx.save(Net().mix().model(), version / "model.onnx")
    (tmp_path / "preprocessor_config.json").write_text(
        '{"image_processor_type": "SegformerImageProcessor"}'
    )
    (version / "config.json").write_text(json.dumps({"id2label": dict(enumerate("xyz"))}))
    with pytest.raises(segserve.SegserveError, match="copy that file into it"):
        segserve.load(tmp_path)
    shutil.copy(tmp_path / "preprocessor_config.json", version)
    assert [item.name for item in segserve.load(tmp_path).classes] == [*"xyz"]
