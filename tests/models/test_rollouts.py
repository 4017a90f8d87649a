"""A version's weights, configs and labels stay one value, whatever happens to its files."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import onnx
import pytest

import segserve
from parts import PORTRAIT
from parts.registry import Polled, add_version, saying, write_serve
from segserve.errors import ModelError
from segserve.models import layout, reloading, store

OLD, NEW = ["road", "car", "person"], ["road", "person", "car"]
APART = {"save_as_external_data": True, "location": "weights", "size_threshold": 0}


@pytest.fixture
def road(tmp_path):
    """Both versions see a car, which has another id in each."""
    for number in (1, 2):
        add_version(tmp_path / "store/road", number, number)
    write_serve(tmp_path / "store/road", version=1, labels=OLD)
    return tmp_path / "store/road"


@pytest.fixture
def polled(road):
    with Polled(road.parent) as running:
        running.settle()
        yield running


def during_next_load(monkeypatch, module, change):
    """Change files after a load has read the configs, and before it reads the weights."""
    load_model = module.load_model

    def load(*arguments):
        monkeypatch.setattr(module, "load_model", load_model)
        change()
        return load_model(*arguments)

    monkeypatch.setattr(module, "load_model", load)


def test_outgoing_version_keeps_its_labels_while_the_next_fails_and_once_closed(road, polled):
    fingerprint = polled.registry.models[0].fingerprint
    (road / "2/model.onnx").write_text("cut")
    write_serve(road, version=2, labels=NEW)
    polled.settle()
    assert polled.ask("road") == (1, 1, "car") and polled.error("road")
    add_version(road, 2, 2)
    polled.settle()
    assert [model.version for model in polled.registry.models] == [2]
    assert (polled.ask("road"), polled.ask("road@1")) == ((2, 2, "car"), (1, 1, "car"))
    assert polled.registry.models[0].fingerprint == fingerprint
    write_serve(road, version=1, labels=NEW)
    polled.settle()
    assert polled.ask("road") == (1, 1, "car")


def test_version_that_was_tried_under_the_old_labels_never_serves_with_them(road, polled):
    assert polled.ask("road@2") == (2, 2, "person")
    write_serve(road, version=2, labels=NEW)
    entry = polled.registry.entries["road"]
    with polled.registry._loader.lock:
        entry.follow(layout.read_layout("road", layout.list_folder("road", road)))
        assert polled.ask("road") == (1, 1, "car")
    polled.settle()
    assert polled.ask("road") == (2, 2, "car")


@pytest.mark.parametrize("watch", [True, False])
def test_closed_version_that_is_asked_for_before_the_next_poll(road, watch):
    add_version(road, 0, 1)
    with Polled(road.parent, watch=watch) as polled:
        polled.settle()
        assert polled.ask("road@0") == (0, 1, "car")
        polled.finish_loads()
        polled.evict_all()
        write_serve(road, version=2, labels=NEW)
        assert polled.ask("road@0") == (0, 1, "car")


def test_edit_that_moves_no_version_reaches_all_that_share_it(road, polled):
    polled.ask("road@2")
    write_serve(road, version=1, labels=[*"abc"])
    polled.settle()
    assert (polled.ask("road"), polled.ask("road@2")) == ((1, 1, "b"), (2, 2, "c"))


def test_plain_folder_keeps_its_labels_when_a_second_version_comes_with_others(tmp_path):
    road = saying(1).save(tmp_path / "road", labels=OLD)
    with Polled(tmp_path) as polled:
        polled.settle()
        add_version(road, 2, 2)
        write_serve(road, labels=NEW)
        polled.settle()
        assert (polled.ask("road"), polled.ask("road@1")) == ((2, 2, "car"), (1, 1, "car"))


def test_labels_that_rsync_sends_ahead_of_a_new_version_wait_for_it(road, polled):
    (road / "3").mkdir()
    (partial := road / "3/.model.onnx.Xy12Zq").write_bytes(saying(2).model().SerializeToString())
    shutil.rmtree(road / "2")
    write_serve(road, labels=NEW)
    polled.settle()
    assert polled.ask("road") == (1, 1, "car")
    partial.replace(road / "3/model.onnx")
    polled.settle()
    assert (polled.ask("road"), polled.ask("road@1")) == ((3, 2, "car"), (1, 1, "car"))


def test_kubernetes_swaps_the_version_and_its_labels_at_once(road):
    volume = road.with_name("volume")
    shutil.copytree(road, volume / "..old")
    write_serve(shutil.copytree(road, volume / "..new"), version=2, labels=NEW)
    (volume / "..data").symlink_to("..old")
    for path in road.iterdir():
        (volume / path.name).symlink_to(f"..data/{path.name}")
    with Polled(volume) as polled:
        polled.settle()
        (volume / "..next").symlink_to("..new")
        (volume / "..next").replace(volume / "..data")
        shutil.rmtree(volume / "..old")
        for _ in range(3):
            polled.registry.refresh()
            assert polled.ask("volume")[2] == "car"
        polled.settle()
        assert (polled.ask("volume"), polled.ask("volume@1")) == ((2, 2, "car"), (1, 1, "car"))


def test_server_never_serves_files_that_changed_during_their_load(tmp_path, monkeypatch):
    road = saying(1).save(tmp_path / "road", labels=OLD)
    during_next_load(monkeypatch, reloading, lambda: saying(2).save(road, labels=NEW))
    with Polled(tmp_path) as polled:
        polled.registry.refresh()
        polled.finish_loads()
        assert not polled.registry.models and not polled.error("road")
        polled.settle()
        assert polled.ask("road") == (1, 2, "car")


def test_python_reads_again_the_files_that_changed_during_its_load(tmp_path, monkeypatch):
    saying(1).save(tmp_path, labels=OLD)
    during_next_load(monkeypatch, store, lambda: saying(2).save(tmp_path, labels=NEW))
    assert [item.name for item in segserve.load(tmp_path).classes] == NEW


def test_python_refuses_files_that_keep_changing(tmp_path, monkeypatch):
    def touch():
        saying(1).save(tmp_path).joinpath("model.onnx").touch()
        during_next_load(monkeypatch, store, touch)

    touch()
    with pytest.raises(ModelError, match="keep changing"):
        segserve.load(tmp_path)


@pytest.mark.parametrize("how", [{}, APART])
def test_weights_that_are_overwritten_in_place_leave_the_loaded_model_alone(tmp_path, how):
    folder = saying(0).save(tmp_path / "m")
    wide = saying(1).mix([[1, 0, 0], [0, 1, 0], [0, 0, 1]] * 128)
    net = wide.mix([[1, 0, 0] * 128, [0, 1, 0] * 128, [0, 0, 1] * 128])
    onnx.save(net.model(), folder / "model.onnx", **how)
    with Polled(tmp_path) as polled:
        polled.settle()
        weights = folder / how.get("location", "model.onnx")
        with weights.open("r+b") as file:
            file.write(bytes(weights.stat().st_size))
        assert polled.ask("m")[1] == 1
        os.truncate(weights, 0)
        polled.settle()
        assert polled.ask("m")[1] == 1 and polled.error("m")


def test_weights_beside_the_target_of_a_linked_graph_are_watched(tmp_path):
    for answer in (1, 2):
        release = saying(answer).save(tmp_path / f"release{answer}")
        onnx.save(saying(answer).model(), release / "model.onnx", **APART)
    graph = saying(0).save(tmp_path / "store/m") / "model.onnx"
    graph.unlink()
    graph.symlink_to(tmp_path / "release1/model.onnx")
    with Polled(tmp_path / "store") as polled:
        polled.settle()
        (tmp_path / "release2/weights").replace(tmp_path / "release1/weights")
        polled.settle()
        assert polled.ask("m")[1] == 2


def test_config_that_is_nearly_named_right_is_watched(tmp_path):
    folder = saying(1).save(tmp_path / "m")
    (folder / "serve (1).yaml").write_text("labels: [a, b, c]")
    with Polled(tmp_path) as polled:
        polled.settle()
        assert polled.registry.models[0].ambiguity
        (folder / "serve (1).yaml").unlink()
        polled.settle()
        assert not polled.registry.models[0].ambiguity
        (folder / "Serve.YAML.txt").write_text("labels: [a, b, c]")
        polled.settle()
        assert polled.ask("m")[2] == "b"


@pytest.mark.parametrize("fault", ["tag", "crash", "loop"])
def test_error_in_one_folder_fails_that_model_and_polling_goes_on(road, polled, fault, monkeypatch):
    other = saying(0).save(road.with_name("other"))
    if fault == "tag":
        (other / "serve.yaml").write_text("jpeg_decode: !!bool maybe")
    elif fault == "loop":
        (other / "model.onnx").unlink()
        (other / "model.onnx").symlink_to("model.onnx")
    else:
        find = layout.find_versions
        monkeypatch.setattr(
            layout, "find_versions", lambda name, at: find({"road": name}[name], at)
        )
    write_serve(road, version=2, labels=NEW)
    polled.settle()
    assert polled.error("other") and polled.ask("road") == (2, 2, "car")


def test_default_model_may_name_a_version_of_a_store_that_is_one_model(road):
    write_serve(road, version=2)
    with Polled(road, default_model="street@1") as polled:
        polled.settle()
        assert [polled.ask(name)[0] for name in (None, "street@1", "street")] == [1, 1, 2]


def run_the_recipe(folder):
    """Returns the versions that it pinned."""
    manual = (Path(__file__).parents[2] / "docs/recipes.md").read_text()
    recipe = re.search(r"## Roll out and roll back.*?```sh\n(.*?)```", manual, re.S)[1]
    shutil.copytree(PORTRAIT, folder / "model_store/portrait")
    (folder / "photos").mkdir()
    photo = shutil.copy(PORTRAIT / "astronaut.jpg", folder / "photos")
    segserve.load(PORTRAIT).save(photo, folder / "masks/astronaut.png")
    script = 'segserve() { "$0" -m segserve "$@"; }\n' + recipe
    command = ["sh", "-exc", script, sys.executable]
    done = subprocess.run(command, cwd=folder, check=True, capture_output=True, text=True)
    return re.findall(r"pin model_store/people (\d)", done.stderr)


@pytest.mark.slow
def test_recipe_rolls_out_a_version_that_passes_the_gate(tmp_path):
    assert run_the_recipe(tmp_path) == ["1", "2", "1"]


@pytest.mark.slow
def test_recipe_for_a_rollout_changes_the_version_and_nothing_else(tmp_path):
    people = saying(1).save(tmp_path / "model_store/people")
    (people / "serve.yaml").write_text("# Ours.\nlabels: [road, car, person]")
    assert run_the_recipe(tmp_path) == ["1", "1"]  # Version 2 has other classes, so the gate holds.
    lines = (people / "serve.yaml").read_text().splitlines()
    assert lines[:-1] == ["# Ours.", "labels: [road, car, person]"]
    assert re.fullmatch(r"version: \d", lines[-1])
    assert [item.name for item in segserve.load(f"{people}@1").classes] == OLD
