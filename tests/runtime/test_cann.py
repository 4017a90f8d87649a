"""The real onnxruntime-cann wheel, over a stand-in for Huawei's libraries."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from parts import GOLDEN, PORTRAIT, ascend, graphs
from parts.graphs import NORMALIZE, Net, resize
from parts.instances import copied
from parts.pictures import RED, agreement, clouds, decode, encode, flag, flat
from parts.server import cli, refused, wait_for

pytestmark = pytest.mark.devices
FILE, SIZED = encode(flat(RED)), [resize(32, 24), NORMALIZE]
FP16 = {"cann": {"precision_mode": "force_fp16"}}


@pytest.fixture(scope="module")
def libraries(tmp_path_factory):
    return ascend.build(tmp_path_factory.mktemp("libraries"))


@pytest.fixture
def npu(libraries, tmp_path_factory):
    return ascend.Npu(libraries, tmp_path_factory.mktemp("npu"))


@pytest.fixture
def on_npu(serve, npu):
    return lambda *arguments, **options: serve(*arguments, env=npu.env, **options)


def settled(server, name):
    wait_for(lambda: server.model(name).get("state") in ("ready", "failed"))
    return server.model(name)


def with_lacking_operator():
    """Einsum is not among the operators that the provider lists."""
    return Net().mix().then("Einsum", np.roll(np.eye(3), 1, 0), equation="nchw,kc->nkhw").mix()


def test_masks_are_the_ones_from_predict_py(on_npu, npu, tmp_path):
    server = on_npu(GOLDEN / "models", cwd=tmp_path)
    expected = sorted((GOLDEN / "expected").glob("*/*.predict.png"))
    for path in expected:
        photo = (GOLDEN / f"images/{path.name.split('.')[0]}.png").read_bytes()
        mask = server.result(photo, path.parent.name)
        assert agreement(mask, decode(path.read_bytes())) >= 0.9998, path
    assert len(npu.events("execute")) > len(expected) > 0
    assert {m["provider"] for m in server.get("/models").json()["models"]} == {"cann"}
    assert [event["ge.exec.precision_mode"] for event in npu.events("start")] == ["force_fp32"]
    assert not list(tmp_path.iterdir())


def test_auto_takes_the_npu_and_a_real_network_agrees_with_the_cpu(npu):
    done = cli("check", PORTRAIT, "--json", env=npu.env | {"SEGSERVE_PROVIDER": "auto"})
    assert json.loads(done.stdout)["agreement"] >= 0.9998 and npu.events("execute")


def test_normalising_in_the_graph_happens_on_the_npu(on_npu, npu, tmp_path):
    server, (image, ids) = on_npu(Net().mix().save(tmp_path), "--preprocess", "graph"), flag()
    assert (server.result(encode(image)) == ids).all()
    assert npu.events("build")[-1]["shapes"] == [[1, 64, 96, 3]]


def test_plain_mask_sends_bytes_in_and_gets_labels_back(on_npu, npu, tmp_path):
    server, (image, ids) = on_npu(Net().mix().save(tmp_path)), flag()

    def largest_copies(**options):
        """The most bytes for each pixel in one copy to the device, and in one from it."""
        before = len(npu.events("copy"))
        result = server.result(encode(image), **options)
        copies = npu.events("copy")[before:]
        sizes = (max(c["bytes"] for c in copies if c["kind"] == kind) for kind in (1, 2))
        return result, [size / ids.size for size in sizes]

    largest_copies()  # This compiles the size, which copies the weights.
    mask, sizes = largest_copies()
    assert (mask == ids).all()
    assert sizes == [3, 1]
    assert largest_copies(output="confidence")[1] == [3, 3 * 4]


def test_labels_that_the_device_gets_wrong_fail_the_load(on_npu, npu, tmp_path):
    with npu.breaking("labels"):
        server = on_npu(Net().mix().save(tmp_path / "road"))
        assert "not those of its own scores" in settled(server, "road")["error"]


def test_new_weights_are_served_and_the_old_ones_while_they_compile(on_npu, npu, tmp_path):
    server = on_npu(Net().mix().save(tmp_path / "road", SIZED))
    with npu.holding("build"):
        Net().mix(np.roll(np.eye(3), 2, axis=0)).save(tmp_path / "road", SIZED)
        wait_for(lambda: len(npu.compiled()) == 2)
        assert server.result(FILE)[0, 0] == 0
    wait_for(lambda: server.result(FILE)[0, 0] == 2)


@pytest.mark.parametrize(
    "transforms", [[NORMALIZE], [{"type": "LimitLong", "max_long": 100}, NORMALIZE]]
)
def test_requests_get_all_16_shapes_and_then_advice(on_npu, npu, tmp_path, transforms):
    server = on_npu(Net().mix().save(tmp_path, transforms))
    at_load = len(npu.compiled())
    for width in [*range(40, 56), 40]:
        image, ids = flag(width, 30)
        assert (server.result(encode(image)) == ids).all()
    reply = server.segment(encode(flat(RED, 80, 60)))
    refused(reply, 422, "unsupported_size", "its 16: 40x30", "55x30", "pad_to")
    assert server.segment(encode(flat(RED, 80, 60)), tile="40x30").status_code == 200
    assert npu.compiled()[at_load:] == [(width, 30) for width in range(40, 56)]


def test_prompt_beyond_the_16_shapes_gets_advice_that_a_prompted_model_takes(on_npu, tmp_path):
    server = on_npu(copied("hf-sam", tmp_path / "sam"))
    replies = [server.segment(FILE, points=["5,5"] * n) for n in range(1, 18)]
    assert {reply.status_code for reply in replies[:16]} == {200}
    refused(replies[16], 422, "unsupported_size", "17-point", "send one of those")
    assert "tile" not in replies[16].text and "pad_to" not in replies[16].text


def test_photos_of_many_sizes_use_only_the_sizes_of_pad_to(on_npu, npu, tmp_path):
    server = on_npu(Net().mix().save(tmp_path, pad_to=[[64, 64], [128, 96]]))
    assert npu.compiled() == [(64, 64), (128, 96)]
    for width in range(30, 300, 9):
        image, ids = flag(width, width // 2)
        assert (server.result(encode(image)) == ids).all()
    assert len(npu.compiled()) == 2


def test_tiled_model_compiles_its_tile_at_load_and_nothing_else(on_npu, npu, tmp_path):
    server, (image, ids) = on_npu(Net().mix().save(tmp_path, tile=[320, 256])), flag(700, 500)
    assert npu.compiled() == [(320, 256)]
    assert (server.result(encode(image)) == ids).all() and npu.compiled() == [(320, 256)]


def test_dead_device_fails_liveness_and_a_size_that_fails_does_not(on_npu, npu, tmp_path):
    server = on_npu(Net().mix().save(tmp_path))
    with npu.breaking("build"):
        refused(server.segment(FILE), 422, "unsupported_size")
    assert server.segment(FILE).status_code == server.get("/livez").status_code == 200
    with npu.breaking("execute"):
        refused(server.segment(FILE), 500, "model_failed", "cann device has failed")
        refused(server.get("/livez"), 503, "device_failed")
        assert server.get("/readyz").status_code == 503
    assert server.segment(FILE).status_code == server.get("/livez").status_code == 200


def test_operator_with_no_kernel_runs_on_the_cpu(on_npu, npu, tmp_path):
    image, ids = flag(60, 40)
    with npu.lacking("Einsum"):
        server = on_npu(with_lacking_operator().save(tmp_path / "road"))
        assert (server.result(encode(image)) == (ids + 1) % 3).all()
    assert server.model("road")["cpu_nodes"] == 1 and "to the CPU: 1 Einsum" in server.log


def test_each_failure_at_load_gets_its_own_advice(on_npu, npu, tmp_path):
    server = on_npu(tmp_path)

    def error_of(name, net, transforms=SIZED):
        net.save(tmp_path / name, transforms)
        return settled(server, name)["error"]

    with npu.breaking("start"):
        start = error_of("start", Net().mix())
    with npu.lacking("Tanh"):
        operator = error_of("operator", Net().mix().then("Tanh"))
    with npu.breaking("build"):
        build = error_of("build", Net().mix())
    assert "compiler cannot start" in start and "pip install attrs decorator scipy" in start
    assert "an operator" in operator and "enable_cann_graph" in operator
    assert "on the CPU, but not on cann" in build
    assert "deploy.yaml" not in start + operator + build
    assert "deploy.yaml" in error_of("size", graphs.squares_only())
    wait_for(lambda: server.model("start")["state"] == "ready")


def test_model_that_never_loaded_does_not_fix_the_precision(on_npu, npu, tmp_path):
    misspelt = {"cann": FP16["cann"] | {"enable_grahp": 1}}
    Net().mix().save(tmp_path / "misspelt", provider_options=misspelt)
    Net().mix().then("Tanh").save(tmp_path / "unread", provider_options=FP16)
    with npu.lacking("Tanh"):
        server = on_npu(tmp_path)
        assert "enable_grahp" in server.model("misspelt")["error"]
        assert "an operator" in server.model("unread")["error"]
        Net().mix().save(tmp_path / "exact")
        assert settled(server, "exact")["state"] == "ready"
    Net().mix().save(tmp_path / "fast", provider_options=FP16)
    assert "precision_mode is force_fp32 for this whole" in settled(server, "fast")["error"]
    assert [event["ge.exec.precision_mode"] for event in npu.events("start")] == ["force_fp32"]


@pytest.mark.parametrize("fault", ["build", "second part"])
def test_compiler_that_started_in_fp16_never_serves_a_model_that_wants_fp32(
    on_npu, npu, tmp_path, fault
):
    with_lacking_operator().then("Tanh").save(tmp_path / "fast", provider_options=FP16)
    with npu.breaking("build") if fault == "build" else npu.lacking("Tanh"):
        server = on_npu(tmp_path)
        assert server.model("fast")["state"] == "failed"
    assert [event["ge.exec.precision_mode"] for event in npu.events("start")] == ["force_fp16"]
    Net().mix().save(tmp_path / "exact")
    assert "precision_mode is force_fp16 for this whole" in settled(server, "exact")["error"]


def test_one_core_decodes_ahead_while_the_device_is_busy(on_npu, npu, tmp_path):
    for name in "ab":
        Net().mix().save(tmp_path / name, SIZED)
    server, whole = on_npu(tmp_path, "--threads", 1), encode(clouds(300, 200))
    runs = len(npu.events("execute"))
    with ThreadPoolExecutor(6) as clients:
        with npu.holding("execute"):
            replies = [clients.submit(server.segment, FILE, name) for name in "ababab"]
            wait_for(lambda: server.metric("segserve_queue_depth") == 5)
            # Only the decoder can tell that this file is cut short, and it needs the one core.
            damaged = whole[: len(whole) // 2] + bytes(64) + whole[len(whole) // 2 + 64 :]
            refused(server.segment(damaged, "a"), 422, "damaged_image")
            assert len(npu.events("execute")) == runs + 1
            assert server.metric("segserve_requests_running") == 1
        assert [reply.result().status_code for reply in replies] == [200] * 6


def test_two_devices_run_at_once(on_npu, npu, tmp_path):
    for device in (0, 1):
        options = {"cann": {"device_id": device}}
        Net().mix().save(tmp_path / str(device), SIZED, provider_options=options)
    server = on_npu(tmp_path, "--threads", 1)
    runs = len(npu.events("execute"))
    with ThreadPoolExecutor(2) as clients:
        with npu.holding("execute"):
            replies = [clients.submit(server.segment, FILE, name) for name in "01"]
            wait_for(lambda: {run["device"] for run in npu.events("execute")[runs:]} == {0, 1})
        assert [reply.result().status_code for reply in replies] == [200] * 2


def test_client_that_leaves_the_devices_queue_never_runs(on_npu, npu, tmp_path):
    server = on_npu(Net().mix().save(tmp_path, SIZED))
    runs = len(npu.events("execute"))
    with ThreadPoolExecutor(1) as client:
        with npu.holding("execute"):
            first = client.submit(server.segment, FILE)
            wait_for(lambda: len(npu.events("execute")) > runs)
            with server.begin("/segment", len(FILE), FILE):
                wait_for(lambda: server.metric("segserve_queue_depth") == 1)
            wait_for(lambda: server.metric("segserve_requests_total", status="499"))
            wait_for(lambda: not server.metric("segserve_queue_depth"))
        assert first.result().status_code == 200
    assert server.segment(FILE).status_code == 200 and len(npu.events("execute")) == runs + 2


def test_run_that_never_returns_fails_liveness(on_npu, npu, tmp_path):
    server = on_npu(Net().mix().save(tmp_path, SIZED), "--timeout", 2)
    with npu.holding("execute"):
        refused(server.segment(FILE), 504, "deadline_exceeded")
        assert "has not returned" in wait_for(lambda: server.get("/livez").json().get("detail"))
    wait_for(lambda: server.get("/livez").status_code == 200)


def test_device_that_recovers_is_noticed_without_a_request(on_npu, npu, tmp_path):
    server = on_npu(Net().mix().save(tmp_path, SIZED))
    with npu.breaking("execute"):
        refused(server.segment(FILE), 500, "model_failed")
    wait_for(lambda: server.get("/readyz").status_code == 200)
