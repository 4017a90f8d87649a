"""Starting, reloading and stopping."""

import hashlib
import json
import shutil
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from parts import graphs
from parts.graphs import NORMALIZE, Net, resize
from parts.pictures import RED, encode, flat
from parts.registry import saying
from parts.server import PROVIDER, cli, refused, wait_for

FILE = encode(flat(RED))


def test_with_no_store_the_built_in_model_serves(tmp_path, serve):
    assert serve(cwd=tmp_path).segment(FILE).headers["x-model"] == "portrait"


def test_store_that_is_one_model_takes_the_default_name(tmp_path, serve):
    server = serve(saying(0).save(tmp_path / "models"), "--default-model", "road")
    assert [model["name"] for model in server.get("/models").json()["models"]] == ["road"]


@pytest.mark.slow
def test_models_come_and_go_and_readiness_follows(tmp_path, serve):
    saying(0).save(tmp_path / ".hidden")
    graphs.bad_adaptive_pool().save(tmp_path / "broken")
    server = serve(tmp_path)
    assert server.get("/livez").status_code == 200
    refused(server.get("/readyz"), 503, "model_not_ready")
    saying(1).save(tmp_path / "road")
    wait_for(lambda: server.get("/readyz").status_code == 200)
    assert server.result(FILE, "road")[0, 0] == 1
    shutil.rmtree(tmp_path / "road")
    wait_for(lambda: server.segment(FILE, "road").status_code == 404)
    assert server.get("/readyz").status_code == 503


@pytest.mark.slow
def test_half_copied_model_never_interrupts_traffic(tmp_path, serve):
    file = saying(0).save(tmp_path / "store/road") / "model.onnx"
    new = saying(2).model().SerializeToString()
    server, answers, done = serve(tmp_path / "store"), [], threading.Event()

    def traffic():
        while not done.is_set():
            answers.append(server.result(FILE)[0, 0])
            assert server.get("/readyz").status_code == 200

    with ThreadPoolExecutor() as threads:
        client = threads.submit(traffic)
        try:
            file.write_bytes(new[: len(new) // 2])
            assert "copy it again" in wait_for(lambda: server.model("road")["error"])
            assert server.model("road")["state"] == "ready" and set(answers) == {0}
            file.write_bytes(new)
            wait_for(lambda: answers[-1] == 2)
        finally:
            done.set()
        client.result()
    assert (server.model("road")["error"], server.model("road")["sha256"]) == (
        None,
        hashlib.sha256(new).hexdigest(),
    )


@pytest.mark.parametrize("lines", [4, 8])
def test_half_a_deploy_yaml_that_still_parses_leaves_the_old_model(tmp_path, serve, lines):
    config = Net().mix().save(tmp_path / "road", [resize(8, 8), NORMALIZE]) / "deploy.yaml"
    server = serve(tmp_path)
    config.write_text("\n".join(config.read_text().splitlines()[:lines]))
    assert "half copied" in wait_for(lambda: server.model("road")["error"])
    assert len(server.model("road")["transforms"]) == 2


@pytest.mark.slow
def test_old_model_serves_through_a_slow_reload(tmp_path, serve):
    server = serve(saying(2).save(tmp_path / "road"))
    side = 1000 if PROVIDER == "cpu" else 128  # A software GPU is far slower.
    graphs.slow(20).save(tmp_path / "road", [resize(side, side), NORMALIZE])
    while (answer := server.result(FILE, size="model")).shape != (side, side):
        assert answer[0, 0] == 2 and server.get("/readyz").status_code == 200


def test_edit_that_would_fail_every_request_leaves_the_old_model(tmp_path, serve):
    edits = {
        "stride": (saying(1), {"tile": 512, "stride": 8}, "repeat too much work"),
        "resize": (saying(1), {"transforms": [resize(4000, 4000), NORMALIZE]}, "4000x4000"),
        "short": (
            saying(1),
            {"transforms": [{"type": "ResizeByShort", "short_size": 2048}, NORMALIZE]},
            "max_network",
        ),
        "labels": (graphs.labels_only(), {"labels": ["red", "green"]}, "list every class"),
    }
    for name in edits:
        saying(2).save(tmp_path / name)
    server = serve(tmp_path, "--max-network-megapixels", 4.2)
    for name, (net, config, _) in edits.items():
        net.save(tmp_path / name, **config)
    for name, (_, _, words) in edits.items():
        assert words in wait_for(lambda name=name: server.model(name)["error"])
        assert server.result(FILE, name)[0, 0] == 2


@pytest.mark.slow
def test_graph_that_never_returns_holds_up_no_other_model_nor_the_stop(tmp_path, serve):
    graphs.endless().save(tmp_path / "a")
    saying(1).save(tmp_path / "b")
    server = serve(tmp_path, "--threads", 1)
    assert server.get("/readyz").status_code == 200 and server.result(FILE, "b")[0, 0] == 1
    assert server.model("a")["state"] == "loading"
    server.process.terminate()
    assert server.process.wait(30) == 0


@pytest.mark.slow
def test_graph_that_never_returns_fails_at_the_timeout_and_can_be_replaced(tmp_path, serve):
    server = serve(graphs.endless().save(tmp_path / "a"), "--timeout", 1)
    assert "endless loop" in server.model("a")["error"]
    saying(1).save(tmp_path / "a")
    wait_for(lambda: server.get("/readyz").status_code == 200)


@pytest.mark.slow
def test_load_that_failed_for_lack_of_memory_is_tried_again(tmp_path, serve):
    saying(0).save(tmp_path / "store/a")
    server = serve(tmp_path / "store", "--threads", 1)
    process = psutil.Process(server.process.pid)
    process.rlimit(psutil.RLIMIT_AS, (process.memory_info().vms + (40 << 20), -1))
    saying(1).save(tmp_path / "b", [resize(2000, 2000), NORMALIZE]).rename(tmp_path / "store/b")
    wait_for(lambda: "model b failed" in server.log)
    process.rlimit(psutil.RLIMIT_AS, (-1, -1))
    wait_for(lambda: server.model("b")["state"] == "ready")


def test_emoji_as_json_escapes_it_is_a_label_and_half_of_one_fails_its_model_alone(tmp_path, serve):
    for name, label in (("whole", "cat \U0001f431"), ("half", "cat \ud83d")):
        folder = saying(0).save(tmp_path / name)
        (folder / "serve.yaml").write_text(json.dumps({"labels": ["a", "b", label]}))
    half, whole = serve(tmp_path).get("/models").json()["models"]
    assert whole["classes"][2]["name"] == "cat \U0001f431" and "escape" in half["error"]


def test_model_is_warmed_up_at_its_own_size_before_it_is_ready(tmp_path, serve):
    graphs.squares_only().save(tmp_path / "road", [resize(97, 61), NORMALIZE])
    graphs.squares_only().save(tmp_path / "tiled", tile=[640, 320])
    server = serve(tmp_path)
    assert "97x61" in server.model("road")["error"] and server.get("/readyz").status_code == 503
    assert "640x320" in server.model("tiled")["error"]


def test_misplaced_folder_and_misspelt_default_are_pointed_out(tmp_path, serve):
    (tmp_path / "pipeline.json").write_text("{}")  # Another tool's file does not make it a model.
    saying(0).save(tmp_path / "road")
    saying(0).save(tmp_path / "deep/export")
    server = serve(tmp_path, "--default-model", "raod")
    assert "too deep" in server.model("deep")["error"]
    wait_for(lambda: "default_model is raod" in server.log)


def test_kubernetes_swaps_a_volumes_link(tmp_path, serve):
    saying(0).save(tmp_path / "..v1")
    (tmp_path / "..data").symlink_to("..v1")
    for name in ("model.onnx", "deploy.yaml"):
        (tmp_path / name).symlink_to(f"..data/{name}")
    server = serve(tmp_path)
    saying(1).save(tmp_path / "..v2")
    (tmp_path / "..next").symlink_to("..v2")
    (tmp_path / "..next").replace(tmp_path / "..data")
    wait_for(lambda: server.result(FILE)[0, 0] == 1)


@pytest.mark.slow
def test_without_watch_nothing_is_reloaded(tmp_path, serve):
    fixed, watching = serve(saying(0).save(tmp_path), "--no-watch"), serve(tmp_path)
    for answer in (1, 2):
        saying(answer).save(tmp_path)
        wait_for(lambda answer=answer: watching.result(FILE)[0, 0] == answer)
    assert fixed.result(FILE)[0, 0] == 0


def test_sigterm_fails_readiness_and_serves_on_while_it_drains(tmp_path, serve):
    server = serve(saying(0).save(tmp_path), "--drain-seconds", 600)
    server.process.terminate()
    wait_for(lambda: "shutting down" in server.get("/readyz").text)
    assert server.get("/readyz").status_code == 503 and server.segment(FILE).status_code == 200
    server.process.send_signal(signal.SIGINT)
    assert server.process.wait(30) == 0


def test_sigterm_closes_the_port_and_finishes_what_was_admitted(tmp_path, serve):
    server = serve(saying(0).save(tmp_path))
    with server.begin("/segment", len(FILE), FILE[:10]) as admitted:
        wait_for(lambda: server.metric("segserve_reserved_bytes"))
        server.process.terminate()

        def closed():
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", server.port))

        wait_for(closed)
        admitted.sendall(FILE[10:])
        assert admitted.recv(100).startswith(b"HTTP/1.1 200")
    assert server.process.wait(30) == 0


def test_a_kubernetes_service_of_our_name_does_not_break_the_port(tmp_path):
    cli("inspect", "portrait", env={"SEGSERVE_PORT": "tcp://10.0.0.7:8080"}, cwd=tmp_path)
    assert (
        "SEGSERVE_PORT"
        in cli("inspect", "portrait", env={"SEGSERVE_PORT": "http"}, ok=False).stderr
    )


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--threads", "0"], "--threads"),
        (["--timeout", "nan"], "SEGSERVE_TIMEOUT"),
        (["nowhere"], "not a folder"),
    ],
)
def test_bad_setting_is_one_line(arguments, words):
    (line,) = cli("serve", *arguments, ok=False).stderr.splitlines()
    assert words in line


def test_taken_port_is_one_line(server):
    (line,) = cli("serve", "--port", server.port, ok=False).stderr.splitlines()
    assert "already in use" in line
