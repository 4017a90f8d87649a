"""A Segmenter goes to other processes, as a pool or Dask sends it."""

import multiprocessing
import os
import pickle
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest
from threadpoolctl import threadpool_info, threadpool_limits

import segserve
from parts import ROOT
from parts.graphs import Net
from parts.pictures import BLUE, GREEN, RED, decode, encode, flat, put
from segserve import library
from segserve.models import in_process

TURNED = np.roll(np.eye(3), 1, axis=0)
RECIPES = (ROOT / "docs/recipes.md").read_text(encoding="utf-8").partition("## A million files")[2]


@pytest.fixture(autouse=True)
def road(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Net().mix().save(tmp_path / "model_store/road/1").parent


def class_of(model, color=GREEN):
    return model.segment(flat(color)).mask[0, 0]


@pytest.mark.parametrize("name", ["road", "road@1", "model_store/road", "model_store/road/1"])
def test_copy_is_the_same_version_after_a_rollout_and_from_another_folder(road, name, monkeypatch):
    pickled = pickle.dumps(segserve.load(name, store="model_store", api_key="secret"))
    assert len(pickled) < 1000 and b"secret" not in pickled
    Net().mix(TURNED).save(road / "2")
    monkeypatch.chdir(road)
    assert class_of(pickle.loads(pickle.dumps(pickle.loads(pickled)))) == 1


def test_settings_go_along():
    copy = pickle.loads(pickle.dumps(segserve.load("road", max_megapixels=0.01)))
    with pytest.raises(segserve.SegserveError, match="max_megapixels"):
        copy.segment(flat(GREEN, 200, 200))


def test_threads_that_unpickle_at_once_share_one_load(monkeypatch):
    pickled, loads, load = pickle.dumps(segserve.load("road")), [], in_process.open_model
    monkeypatch.setattr(in_process, "open_model", lambda *given: loads.append(1) or load(*given))
    with ThreadPoolExecutor(4) as threads:
        assert set(threads.map(lambda _: class_of(pickle.loads(pickled)), range(12))) == {1}
    assert len(loads) == 1


def test_other_files_are_refused_and_a_pool_reports_it(road):
    old = segserve.load("road")
    Net().mix(TURNED).save(road / "1")
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        with pytest.raises(segserve.SegserveError, match="fingerprint"):
            pool.apply(old.segment, [flat(GREEN)])
        assert pool.apply(segserve.load("road").segment, [flat(GREEN)]).mask[0, 0] == 2


def test_other_files_are_loaded_once_and_the_right_ones_are_taken_when_they_come(road, monkeypatch):
    pickled, loads, load = pickle.dumps(segserve.load("road")), [], in_process.open_model
    monkeypatch.setattr(in_process, "open_model", lambda *given: loads.append(1) or load(*given))
    shutil.move(road, "away")
    with pytest.raises(segserve.SegserveError, match="same files at that path"):
        class_of(pickle.loads(pickled))
    Net().mix(TURNED).save(road / "1")
    for _ in range(3):
        with pytest.raises(segserve.SegserveError, match="fingerprint"):
            class_of(pickle.loads(pickled))
    assert len(loads) == 1
    shutil.copytree("away", road, dirs_exist_ok=True)
    assert class_of(pickle.loads(pickled)) == 1


def test_threads_hold_for_blas_during_a_call_and_not_after_it(monkeypatch):
    def blas():
        return {each["num_threads"] for each in threadpool_info() if "numpy" in each["filepath"]}

    model, during, run = segserve.load("road", threads=1), [], library.run_request
    monkeypatch.setattr(library, "run_request", lambda *given: during.append(blas()) or run(*given))
    with threadpool_limits(2):
        before = blas()
        with ThreadPoolExecutor(3) as threads:
            list(threads.map(class_of, [model] * 6))
        assert max(before) == 2 and blas() == before
    assert all(threads == {1} for threads in during) and len(during) == 6


@pytest.fixture
def photos(road):
    shutil.copytree(road / "1", "model_store/portrait")
    for number in range(12):
        put(Path(f"photos/{number:02}.jpg"), encode(flat((RED, GREEN, BLUE)[number % 3]), "JPEG"))


def classes_in_results():
    return {path.name: decode(path.read_bytes())[0, 0] for path in Path("results").glob("*.png")}


def test_recipe_for_a_list(photos):
    script = (
        'segserve() { "$0" -m segserve "$@"; }\n' + re.search(r"```sh\n(.*?)```", RECIPES, re.S)[1]
    )
    subprocess.run(["sh", "-ec", script, sys.executable], check=True)
    assert classes_in_results() == {"00.png": 0, "08.png": 2}


@pytest.mark.tools
def test_recipe_for_dask(photos, monkeypatch):
    from distributed import Client, LocalCluster

    put(Path("photos/bad.jpg"), b"junk")
    # Without a dashboard, the scheduler still serves its health over HTTP.
    quiet = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    # Other tests in this process may have left sockets open.
    earlier = {each.laddr for each in psutil.net_connections()}
    with LocalCluster(
        n_workers=2,
        threads_per_worker=2,
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs=quiet,
    ) as cluster:
        monkeypatch.setenv("DASK_SCHEDULER_ADDRESS", cluster.scheduler_address)
        program = re.search(r"```python\n(.*?)```", RECIPES, re.S)[1]
        printed = subprocess.check_output([sys.executable, "-c", program], text=True)
        with Client(cluster) as client:
            loaded = client.run(lambda: len(in_process._slots))
        family = {os.getpid(), *(child.pid for child in psutil.Process().children(recursive=True))}
        sockets = {each.laddr for each in psutil.net_connections() if each.pid in family}
    assert {address.ip for address in sockets - earlier} == {"127.0.0.1"}, sockets
    assert list(loaded.values()) == [1, 1]
    assert classes_in_results() == {f"{number:02}.jpg.png": number % 3 for number in range(12)}
    assert re.fullmatch(r"bad\.jpg: the file is not an image.*\n", printed)
