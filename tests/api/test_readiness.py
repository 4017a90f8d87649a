"""Probes pass only for the models that the operator named, and Prometheus can see why not."""

import re
import shutil

import httpx
import pytest

from parts import graphs
from parts.graphs import Net
from parts.server import cli, refused, wait_for


@pytest.mark.parametrize("flag", ["--default-model", "--required-models"])
def test_built_in_model_never_stands_in_for_a_named_one(tmp_path, flag):
    assert "no store" in cli("serve", flag, "road", cwd=tmp_path, ok=False).stderr


def test_commands_do_not_take_the_built_in_model_for_a_named_one(tmp_path):
    cli("inspect", "road", env={"SEGSERVE_DEFAULT_MODEL": "road"}, cwd=tmp_path, ok=False)
    cli("inspect", "portrait", "--store", tmp_path, cwd=tmp_path, ok=False)


def test_readiness_names_each_required_model_that_cannot_serve(serve, tmp_path):
    Net().mix().save(tmp_path / "good")
    graphs.bad_adaptive_pool().save(tmp_path / "bad")
    server = serve(tmp_path, "--default-model", "road", "--required-models", "good, bad")
    refused(server.get("/readyz"), 503, "model_not_ready", "road is missing", "bad is failed")
    assert "road is missing" in server.get("/v2/health/ready").json()["reason"]
    assert server.metric("segserve_model_state", model="road", state="missing") == 1
    for name in ("road", "bad"):
        Net().mix().save(tmp_path / name)
    wait_for(lambda: server.get("/readyz").status_code == 200)
    assert server.metric("segserve_model_state", state="missing") == 0


def test_all_means_the_models_of_the_first_scan(serve, tmp_path):
    for name in "ab":
        Net().mix().save(tmp_path / name)
    server = serve(tmp_path, "--required-models", "all")
    graphs.bad_adaptive_pool().save(tmp_path / "later")
    wait_for(lambda: server.model("later").get("error"))
    assert server.get("/readyz").status_code == 200
    shutil.rmtree(tmp_path / "a")
    wait_for(lambda: "a is missing" in server.get("/readyz").text)


@pytest.mark.parametrize("workers", [1, 2])
def test_metrics_port_needs_no_key_and_serves_nothing_else(serve, tmp_path, workers):
    flags = "--metrics-port", 0, "--workers", workers
    server = serve(Net().mix().save(tmp_path), *flags, env={"SEGSERVE_API_KEY": "key"})
    url = re.search(r"metrics are at (\S+)/metrics", server.log)[1]
    with httpx.Client(base_url=url, trust_env=False) as side:
        assert "segserve_model_info{" in side.get("/metrics").text
        for path in ("/models", "/readyz", "/"):
            assert side.get(path, headers={"X-API-Key": "key"}).status_code == 404
    assert server.get("/metrics").status_code == 401
