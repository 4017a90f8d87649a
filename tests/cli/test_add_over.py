"""segserve add, export and quantize where something is there already: what is kept, and what wins."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
import yaml

import segserve
from parts.graphs import NORMALIZE, Net, many_classes, resize
from parts.inside import loaded
from parts.instances import FIXTURES
from parts.pictures import RED, flat
from segserve.configs.presets import Overrides
from segserve.errors import SegserveError
from segserve.models.store import location_at
from segserve.settings import Settings
from segserve.tools.install import export, staging
from segserve.tools.install.add import add
from segserve.tools.install.flags import AddRequest

OVER = pytest.mark.parametrize("how", [{"version": "next"}, {"force": True}], ids=["next", "force"])


@pytest.fixture
def road(tmp_path):
    return tmp_path / "store/road"


def put(source, model, version=None, force=False, **keys):
    request = AddRequest(str(source), model.name, version, None, force, None, Overrides(), keys)
    return add(request, Settings(store=model.parent))


def saying(answer):
    """A model that gives this class for red."""
    return Net().mix(np.roll(np.eye(3), answer, axis=0))


def red_is(model):
    result = segserve.load(model).segment(flat(RED))
    return result.classes[result.mask[0, 0]].name


def settings_of(model):
    return location_at(model, None).manifest().serve.model_dump(mode="json", exclude_defaults=True)


def from_the_hub(folder, names):
    (saying(0).save(folder) / "deploy.yaml").unlink()
    processor = {"image_processor_type": "SegformerImageProcessor", "size": 32}
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    (folder / "config.json").write_text(json.dumps({"id2label": dict(enumerate(names))}))
    return folder


@pytest.fixture
def meanwhile(monkeypatch):
    """Runs a rival at the last moment: after the trial load, before the folder is put in place."""
    check = staging.check_serves

    def arrange(rival):
        def check_then_yield(*arguments):
            check(*arguments)
            monkeypatch.setattr(staging, "check_serves", check)
            rival()

        monkeypatch.setattr(staging, "check_serves", check_then_yield)

    return arrange


def test_two_jobs_that_ask_for_the_next_version_get_one_each(tmp_path, road, meanwhile):
    meanwhile(lambda: put(saying(1).save(tmp_path / "quick"), road, "next"))
    assert put(saying(2).save(tmp_path / "slow"), road, "next") == road / "2"
    assert [red_is(f"{road}@{number}") for number in (1, 2)] == ["1", "2"]


@pytest.mark.parametrize("version", [None, "3"])
def test_job_that_loses_its_name_or_number_replaces_nothing(tmp_path, road, meanwhile, version):
    meanwhile(lambda: put(saying(1).save(tmp_path / "quick"), road, version))
    with pytest.raises(SegserveError, match="exists already"):
        put(saying(2).save(tmp_path / "slow"), road, version)
    assert red_is(road) == "1" and not list(road.parent.rglob(".new-*"))


@pytest.mark.parametrize("was_empty", [False, True])
def test_export_leaves_what_appeared_in_its_folder_meanwhile(tmp_path, meanwhile, was_empty):
    out = tmp_path / "out"
    if was_empty:
        out.mkdir()
    meanwhile(lambda: saying(1).save(out))
    source = location_at(saying(2).save(tmp_path / "m"), None)
    with pytest.raises(SegserveError, match="meanwhile"):
        export.export(source, out, export.Changes(), Settings())
    assert red_is(out) == "1"


def test_model_has_no_folder_until_its_first_version_is_whole(tmp_path, road, meanwhile):
    seen = []
    meanwhile(lambda: seen.append(road.exists()))
    put(saying(1).save(tmp_path / "a"), road, "next")
    assert seen == [False] and red_is(road) == "1"


def test_version_takes_after_the_last_version_and_not_the_first(tmp_path, road):
    saying(0).save(road, labels=list("abc"), version=1)
    saying(0).save(road / "2", [resize(8, 8), NORMALIZE], labels=list("xyz"), channel_order="bgr")
    before = (road / "serve.yaml").read_text()
    onnx.save(saying(2).model(), tmp_path / "bare.onnx")
    put(tmp_path / "bare.onnx", road, "next")
    assert red_is(f"{road}@3") == "y"  # Red is the last channel, which this net calls class 1.
    assert loaded(road / "3").describe()["transforms"][0]["target_size"] == [8, 8]
    assert red_is(road) == "a" and (road / "serve.yaml").read_text() == before


@OVER
def test_settings_that_the_source_does_not_state_are_kept(tmp_path, road, how):
    saying(0).save(road, labels=list("abc"), channel_order="bgr", tile=64, stride=48, license="MIT")
    put(saying(0).save(tmp_path / "new", tile=32), road, description="new", **how)
    kept = {"labels": list("abc"), "channel_order": "bgr", "license": "MIT"}
    assert settings_of(road) == kept | {"tile": [32, 32], "description": "new"}


@OVER
@pytest.mark.parametrize(
    ("names", "wanted"), [("xyz", "x"), ("cab", "c"), (["LABEL_0", "LABEL_1", "LABEL_2"], "a")]
)
def test_sources_own_class_names_win(tmp_path, road, how, names, wanted):
    saying(0).save(road, labels=list("abc"), colors=["red", "green", "blue"], channel_order="bgr")
    put(from_the_hub(tmp_path / "new", names), road, **how)
    assert red_is(road) == wanted
    assert ("colors" in settings_of(road)) == (wanted == "a")


@OVER
def test_model_of_another_task_keeps_only_what_applies_to_it(road, how):
    saying(0).save(road, labels=list("abc"), tile=64, license="MIT")
    put(FIXTURES / "yolo-seg/model.onnx", road, **how)
    assert settings_of(road) == {"license": "MIT"}
    assert [item.name for item in loaded(road).classes] == ["circle", "square", "triangle"]


def test_mask_former_takes_its_task_only_from_another(road):
    source = FIXTURES / "hf-mask2former-instance"
    saying(0).save(road, task="semantic")
    with pytest.raises(SegserveError, match="--task"):
        put(source, road, "next")
    put(source, road, "next", task="panoptic")
    put(source, road, "next")
    assert settings_of(road / "3") == {"task": "panoptic"}


def test_pin_stays_with_its_own_model(tmp_path, road):
    source = saying(1).save(tmp_path / "zoo", version=1, license="MIT")
    put(source, road)
    assert (road / "serve.yaml").read_text() == "license: MIT\n"
    (road / "serve.yaml").write_text("version: 1\n")
    put(source, road, force=True)
    put(saying(2).save(tmp_path / "next"), road, "next")
    assert red_is(road) == "1" and red_is(f"{road}@2") == "2"
    assert yaml.safe_load((road / "serve.yaml").read_text()) == {"version": 1, "license": "MIT"}


def test_version_of_a_source_keeps_its_metadata_over_the_shared_config(tmp_path, road):
    zoo = saying(0).save(tmp_path / "zoo")
    (zoo / "2").mkdir()
    shutil.copy(FIXTURES / "yolo-seg/model.onnx", zoo / "2")
    assert loaded(put(zoo, road)).describe()["task"] == "instance"


def test_force_deletes_the_old_models_files_and_no_others(tmp_path, road):
    from_the_hub(road, "abc")
    mine = {"photos/a.jpg": "a", "config.pbtxt": "b", "README.md": "c", "best.pdparams": "d"}
    (road / "photos").mkdir()
    for name, text in mine.items():
        (road / name).write_text(text)
    onnx.save(many_classes(4).model(), road / "backup.onnx")
    (saying(1).save(road / "retrained") / "README.md").write_text("new")
    put(road / "retrained", road, force=True)
    assert red_is(road) == "1" and red_is(road / "retrained") == "1"
    mine["README.md.old"], mine["README.md"] = mine["README.md"], "new"
    assert {name: (road / name).read_text() for name in mine} == mine
    assert (road / "backup.onnx.old").exists() and not list(road.glob("*.json*"))
    assert list(road.parent.iterdir()) == [road]


def test_force_on_a_link_leaves_the_folder_that_it_leads_to(tmp_path, road):
    road.parent.mkdir()
    road.symlink_to(saying(1).save(tmp_path / "elsewhere"))
    put(saying(2).save(tmp_path / "new"), road, force=True)
    assert (red_is(road), red_is(tmp_path / "elsewhere")) == ("2", "1")


@pytest.mark.parametrize(
    ("file", "version"), [("road", None), ("road/a.jpg", None), ("road/7/a.jpg", "7")]
)
def test_force_refuses_what_is_no_model(tmp_path, road, file, version):
    path = road.parent / file
    path.parent.mkdir(parents=True)
    path.write_text("mine")
    with pytest.raises(SegserveError, match="no model's folder"):
        put(saying(1).save(tmp_path / "new"), road, version, force=True)
    assert path.read_text() == "mine"


def test_misnamed_config_of_a_source_is_read_or_named(tmp_path, road):
    source = saying(0).save(tmp_path / "new")
    (source / "serve (1).yaml").write_text("labels: [a, b, c]")
    for given in (source, source / "model.onnx"):
        with pytest.raises(SegserveError, match=r"serve \(1\).yaml"):
            put(given, road)
    (source / "serve (1).yaml").rename(source / "Serve.yaml.txt")
    (source / "deploy.yaml").rename(source / "DEPLOY.YAML")
    put(source / "model.onnx", road)
    assert red_is(road) == "a"
    assert sorted(p.name for p in road.iterdir()) == ["deploy.yaml", "model.onnx", "serve.yaml"]


def test_damaged_old_serve_yaml_is_named_unless_the_source_has_its_own(tmp_path, road):
    (saying(0).save(road) / "serve.yaml").write_text("lables: [a, b, c]")
    with pytest.raises(SegserveError, match="lables"):
        put(saying(1).save(tmp_path / "plain"), road, force=True)
    put(saying(1).save(tmp_path / "named", labels=list("xyz")), road, force=True)
    assert red_is(road) == "y" and "lables" in (road / "serve.yaml.old").read_text()


def test_graph_of_floats_does_not_take_the_config_of_one_that_normalises_itself(tmp_path, road):
    source = saying(0).save(tmp_path / "m")
    export.export(location_at(source, None), road, export.Changes(fold_normalize=True), Settings())
    with pytest.raises(SegserveError, match="--mean and --std"):
        put(shutil.copy(source / "model.onnx", tmp_path / "bare.onnx"), road, "next")


def force_and_kill(source, model, version, renames):
    """Leave the store as it was just before one of the renames of add --force."""
    store, frozen, rename, done = model.parent, source.with_name("frozen"), Path.rename, []

    def counted(path, target):
        if len(done) == renames and not frozen.exists():
            shutil.copytree(store, frozen, symlinks=True)
        moved = rename(path, target)
        done.append(target)
        return moved

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Path, "rename", counted)
        put(source, model, version, force=True)
    shutil.rmtree(store)
    frozen.rename(store)


@pytest.mark.parametrize("version", [None, "2"])
@pytest.mark.parametrize(
    ("renames", "added", "answer"), [(1, "road", "0"), (1, "other", "0"), (2, "road", "1")]
)
def test_next_add_recovers_from_a_killed_force(tmp_path, road, version, renames, added, answer):
    folder = put(saying(0).save(tmp_path / "old"), road, version)
    (folder / "notes.txt").write_text("mine")
    new = saying(1).save(tmp_path / "new")
    force_and_kill(new, road, version, renames)
    assert not (folder / "notes.txt").exists()
    if added == "road":
        with pytest.raises(SegserveError, match="exists already"):
            put(new, road, version)
    else:
        put(new, road.with_name(added))
    assert red_is(road) == answer and (folder / "notes.txt").read_text() == "mine"
    assert not list(road.parent.rglob(".replacing-*"))


@pytest.mark.parametrize("copied", ["deploy.yaml", "model.onnx"])
def test_half_copied_version_does_not_hide_the_settings_before_it(tmp_path, road, copied):
    saying(0).save(road / "1", labels=list("abc"), channel_order="bgr")
    (road / "2").mkdir()
    shutil.copy(road / "1" / copied, road / "2")
    put(saying(1).save(tmp_path / "new"), road, "next")
    assert settings_of(road) == {"labels": list("abc"), "channel_order": "bgr"}
