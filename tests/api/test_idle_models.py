"""How each route shows a model that is loaded on demand, and uses it."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from websockets.sync.client import connect

from parts import graphs
from parts.instances import copied, photo_of
from parts.label_studio import MockStudio
from parts.pictures import RED, b64, decode, encode, flat
from parts.registry import saying
from parts.server import Server, refused, wait_for
from segserve.dataplane import metrics
from segserve.dataplane.plane import DataPlane
from segserve.models.store import Store
from segserve.runtime.providers import CPU
from segserve.settings import Settings

pytest_plugins = ["parts.browser"]
FILE = encode(flat(RED))
TENSOR = {"name": "image", "shape": [1], "datatype": "BYTES", "data": [b64(FILE)]}
BODIES = {
    "query": ("/segment?model=query", {"image": b64(FILE)}),
    "body": ("/segment", {"image": b64(FILE), "model": "body"}),
    "v2": ("/v2/models/v2/infer", {"inputs": [TENSOR]}),
    "fd": ("/fd/fd", {"data": {"image": b64(FILE)}}),
    "hf": ("/hf/hf", {"inputs": b64(FILE)}),
}
ON_DEMAND = ("--load", "on-demand", "--threads", 1, "--no-optimize")


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    store = tmp_path_factory.mktemp("fleet")
    for name in (*BODIES, "untouched", "triton", "metadata", "studio"):
        saying(1).save(store / name)
    graphs.bad_adaptive_pool().save(store / "broken")
    studio = MockStudio()
    running = Server(store, *ON_DEMAND, "--label-studio-url", studio.url)
    yield running
    running.stop()
    studio.stop()


def test_idle_shows_everywhere_and_looking_loads_nothing(fleet):
    assert fleet.get("/readyz").status_code == fleet.get("/v2/health/ready").status_code == 200
    about = fleet.model("untouched")
    assert (about["state"], about["versions"], about["error"]) == ("idle", [1], None)
    ready = fleet.get("/v2/models/untouched/ready")
    assert ready.status_code == 400 and "idle" in ready.json()["reason"]
    (row,) = [r for r in fleet.post("/v2/repository/index").json() if r["name"] == "untouched"]
    assert row["state"] == "UNAVAILABLE" and "idle" in row["reason"]
    assert fleet.get("/label-studio/untouched/health").json() == {"status": "UP", "state": "idle"}
    assert about in fleet.get("/models").json()["models"]
    assert fleet.metric("segserve_model_state", model="untouched", state="idle") == 1
    assert fleet.get("/metrics").text.count('model="untouched",state') == 1


@pytest.mark.parametrize("name", BODIES)
def test_every_protocol_loads_the_model_that_it_names(fleet, name):
    path, body = BODIES[name]
    assert fleet.model(name)["state"] == "idle"
    reply = fleet.post(path, json=body)
    assert reply.status_code == 200 and reply.headers["x-model"] == name
    assert fleet.model(name)["state"] == "ready"
    assert fleet.metric("segserve_model_state", model=name, state="ready") == 1


def test_routes_that_need_the_graph_load_it(fleet):
    assert fleet.post("/v2/repository/models/triton/load").status_code == 200
    assert fleet.get("/v2/models/triton/ready").json() == {"name": "triton", "ready": True}
    assert fleet.get("/v2/models/metadata").json()["outputs"]
    assert fleet.get("/label-studio/studio/versions").json()["versions"]
    assert fleet.get("/label-studio/studio/health").json() == {"status": "UP"}


def test_broken_model_shows_its_cause_and_leaves_the_server_ready(fleet):
    refused(fleet.segment(FILE, "broken"), 503, "model_not_ready", "pooling")
    assert fleet.model("broken")["state"] == "failed"
    assert "pooling" in fleet.get("/label-studio/broken/health").json()["error"]
    assert fleet.metric("segserve_model_error", model="broken") == 1
    assert fleet.get("/readyz").status_code == 200


def test_histograms_are_bounded_and_a_staying_model_keeps_its_own(tmp_path, monkeypatch):
    monkeypatch.setattr(metrics, "_MOST_TIMED", 2)
    for name in "abcde":
        (tmp_path / name).mkdir()
    settings = Settings.read(store=tmp_path, load="on-demand", default_model="e")
    plane = DataPlane(Store.of(settings), settings, CPU)
    for name in "abcdea":
        plane.metrics.time(name, 1, {"infer": 1})
    counts = [
        line
        for line in plane.metrics.text().decode().splitlines()
        if "request_seconds_count" in line
    ]
    assert [line.partition("=")[2] for line in counts] == [
        '"a"} 2.0',
        '"b"} 1.0',
        '"/others"} 2.0',
        '"e"} 1.0',
    ]


@pytest.mark.slow
def test_many_more_models_than_fit_each_answer_for_themselves_beside_a_stream(serve, tmp_path):
    first = graphs.heavy(16).save(tmp_path / "m0")
    for number in range(16):
        folder = shutil.copytree(first, tmp_path / f"m{number}") if number else first
        (folder / "serve.yaml").write_text(f"labels: [m{number}, green, blue]")
    copied("hf-sam", tmp_path / "sam")
    server = serve(tmp_path, *ON_DEMAND, "--max-memory-mb", 330)

    def name_of_red(number):
        return server.result(FILE, f"m{number}", format="json")["classes"][0]["name"]

    def click():
        return server.segment(photo_of("hf-sam", "small"), "sam", points="9,9")

    before = click()
    assert click().headers["x-embedding"] == "cached"
    url = f"ws://127.0.0.1:{server.port}/stream?model=m0"
    with connect(url, proxy=None) as stream, ThreadPoolExecutor(6) as clients:
        numbers = [*range(1, 16), 1, 2]
        assert list(clients.map(name_of_red, numbers)) == [f"m{number}" for number in numbers]
        stream.send(FILE)
        assert decode(stream.recv(60))[0, 0] == 0
    assert server.log.count("model m0 is ready") == 1 and "m0@1 is closed" not in server.log
    assert server.model("sam")["state"] == "idle"
    after = click()
    assert after.content == before.content and "x-embedding" not in after.headers
    assert server.metric("segserve_model_info") < 9 and server.peak_mb < 330


@pytest.mark.slow
@pytest.mark.parametrize("workers", [1, 2])
def test_draining_server_still_loads_and_an_endless_load_delays_no_exit(serve, tmp_path, workers):
    graphs.endless().save(tmp_path / "endless")
    saying(1).save(tmp_path / "road")
    server = serve(tmp_path, *ON_DEMAND, "--workers", workers, "--drain-seconds", 5)
    with server.begin("/segment?model=endless", len(FILE), FILE):
        wait_for(lambda: server.metric("segserve_reserved_bytes"))
    wait_for(lambda: server.metric("segserve_requests_total", status="499"))
    server.process.terminate()
    wait_for(lambda: "shutting down" in server.get("/readyz").text)
    assert server.result(FILE, "road")[0, 0] == 1
    assert server.process.wait(60) == 0


@pytest.mark.tools
def test_page_offers_an_idle_model_and_loads_only_the_one_that_is_chosen(page, serve, tmp_path):
    for answer, name in enumerate("ab"):
        saying(answer).save(tmp_path / "store" / name, labels=[f"{name}{i}" for i in range(3)])
    (photo := tmp_path / "red.png").write_bytes(FILE)
    server = serve(tmp_path / "store", *ON_DEMAND)
    page.open(server.url)
    page.sees("#about", "idle")
    page.segment(server, "b", photo)
    page.sees("#legend", "b1")
    assert "idle" not in page.text("#about") and server.model("a")["state"] == "idle"
