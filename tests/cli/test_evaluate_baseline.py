"""`eval --baseline` and `--max-drop`: a gate that never passes by accident."""

import csv
import json
import shutil
import weakref
from pathlib import Path

import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import segserve
from parts.graphs import Net
from parts.instances import FIXTURES, copied
from parts.pictures import decode, encode, put
from parts.rasters import geotiff
from segserve.cli import batch, evaluate, make_parser
from segserve.cli.arguments import settings_from
from segserve.errors import SegserveError

NAMES = ["sky", "road", "car"]
# Each image's pixels have the colour of their true class. Version 2 takes every car for road.
TRUTH = {"plain": [0, 0, 1, 1], "street": [0, 0, 1, 2]}
BLIND = [[4, 0, 0], [0, 4, 4], [-4, -4, -4]], [0, 4, -99]
CHANGE = (1 + 3 / 4 + 0) / 3 - 1
GATE = ("--model", "m@2", "--baseline", "m@1")


@pytest.fixture(autouse=True)
def data_set(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Net().mix().save(tmp_path / "model_store/m/1", labels=NAMES)
    Net().mix(*BLIND).save(tmp_path / "model_store/m/2", labels=NAMES)
    for name, columns in TRUTH.items():
        ids = np.repeat([np.repeat(columns, 8)], 24, axis=0).astype(np.uint8)
        put(Path(f"images/{name}.png"), encode(np.eye(3, dtype=np.uint8)[ids] * 255))
        put(Path(f"masks/{name}.png"), encode(ids))


@pytest.fixture
def run(capsys):
    parser = make_parser(["eval"])

    def run(*flags, given=("images", "masks")):
        """The exit code, stdout and stderr."""
        try:
            arguments = parser.parse_args(list(map(str, ["eval", *given, "--no-optimize", *flags])))
            status = evaluate.run(arguments, settings_from(arguments))
        except SegserveError as error:
            return 1, capsys.readouterr().out, str(error)
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return run


@pytest.fixture
def no_image_runs(monkeypatch):
    monkeypatch.setattr(batch.Batch, "each", lambda *_: pytest.fail("the network ran first"))


def rows(path="scores.csv"):
    with open(path, newline="") as file:
        return {Path(row["image"]).stem: row for row in csv.DictReader(file)}


def test_report_has_the_baselines_own_and_the_change(run):
    status, out, said = run(*GATE, "--json", "--per-image", "scores.csv")
    report = json.loads(out)
    assert status == 0 and report.pop("change") == pytest.approx(CHANGE)
    earlier = report.pop("baseline")
    assert (report["version"], earlier["version"]) == (2, 1)
    assert report["fingerprint"] != earlier["fingerprint"]
    assert [report, earlier] == [json.loads(run("--model", m, "--json")[1]) for m in ("m@2", "m@1")]
    assert "street.png" in said and "plain.png" not in said
    street = rows()["street"]
    wanted = {"miou": 1.5 / 3, "baseline_miou": 1, "accuracy": 0.75, "baseline_iou_car": 1}
    assert {key: float(street[key]) for key in wanted} == pytest.approx(wanted)
    assert run("--model", "m@1", "--per-image", "scores.csv")[0] == 0


@pytest.mark.parametrize(("most", "status"), [(0, 1), (0.416, 1), (5 / 12, 0), (0.42, 0)])
def test_gate_fails_only_beyond_the_drop(run, most, status):
    found, out, _ = run(*GATE, "--max-drop", most, "--per-image", "scores.csv")
    assert found == status and "1 of 2 images got worse" in out and len(rows()) == 2


def test_drop_in_points_that_would_allow_any_fall_fails(run):
    Net().mix(np.zeros((3, 3)), [1, 0, 0]).save(Path("blank"), labels=NAMES)
    status, _, said = run("--model", "blank", "--baseline", "m@2", "--max-drop", 0.6)
    assert status == 1 and "0.6 points are 0.006" in said


def test_gate_between_two_models_that_score_nothing_fails(run):
    for gain in (4, 8):
        Net().mix(gain * np.roll(np.eye(3), 1, axis=0)).save(Path(f"wrong{gain}"), labels=NAMES)
    gate = ("--baseline", "wrong4", "--max-drop", 0.01, "--label-map", "0=0,1=1,2=2")
    status, _, said = run("--model", "wrong8", *gate)
    assert status == 1 and "both models score 0" in said
    assert run("--model", "m@1", *gate)[0] == 0


def test_better_model_passes(run):
    status, out, _ = run("--model", "m@1", "--baseline", "m@2", "--max-drop", 0)
    assert status == 0 and "0 of 2 images" in out and f"change {-CHANGE:+.4f}" in out


@pytest.mark.parametrize(
    "flags",
    [
        *((*GATE, "--max-drop", most) for most in ("1", "5", "nan", "inf", "-0.1", "1%", "")),
        ("--max-drop", "0"),
        ("--baseline", ""),
        ("--model", "", "--baseline", "m@1", "--max-drop", "0"),
    ],
    ids=str,
)
def test_gate_that_could_not_work_is_a_wrong_flag(run, flags):
    assert run(*flags)[0] == 2


@pytest.mark.parametrize(
    ("model", "baseline"),
    [("m", "m@2"), ("m@2", "m"), ("model_store/m/1", "m@1"), ("export", "m")],
)
def test_gate_against_the_same_model_is_refused(run, no_image_runs, model, baseline):
    shutil.copytree("model_store/m/2", "export")
    status, _, said = run("--model", model, "--baseline", baseline, "--max-drop", 0.1)
    assert status == 1 and "the very model" in said


def test_new_version_with_the_same_files_passes(run, caplog):
    shutil.copytree("model_store/m/2", "model_store/m/3")
    assert run("--model", "m@3", "--baseline", "m@2", "--max-drop", 0)[0] == 0
    assert "same files" in caplog.text


@pytest.mark.parametrize(
    ("weights", "labels", "cause"),
    [
        (np.eye(3)[[0, 2, 1]], ["sky", "car", "road"], "--label-map"),
        (np.eye(3), ["sky", "road", "bus"], '"car" matches no one class'),
        (np.eye(4, 3), [*NAMES, "bus"], "3 classes and its baseline has 4"),
    ],
)
def test_other_classes_are_refused(run, no_image_runs, weights, labels, cause):
    Net().mix(weights).save(Path("old"), labels=labels)
    status, out, said = run("--model", "m@2", "--baseline", "old")
    assert status == 1 and cause in said and not out


def test_classes_are_compared_by_name_or_where_there_are_none_by_id(run):
    Net().mix(np.eye(3)[[0, 2, 1]]).save(Path("turned"), labels=["sky", "car", "road"])
    Net().mix().save(Path("bare"))
    for flags in (("turned", "--label-map", "0=sky,1=road,2=car"), ("bare",)):
        out = run("--model", "m@2", "--json", "--baseline", *flags)[1]
        assert json.loads(out)["change"] == pytest.approx(CHANGE)


@pytest.mark.parametrize("models", [("infrared", "m@1"), ("m@1", "infrared")])
def test_image_that_fails_for_one_model_fails_the_gate(run, models):
    Net().mix().save(Path("infrared"), labels=NAMES, bands=[1, 2, 4])
    flags = ("--model", models[0], "--baseline", models[1], "--per-image", "scores.csv")
    status, out, said = run(*flags, "--max-drop", 0.9)
    assert status == 1 and "no score for infrared@1" in said
    assert not out and not Path("scores.csv").exists()


def test_models_that_see_other_nodata_are_refused(run):
    street = Path("images/street.png")
    put(street.with_suffix(".tif"), geotiff(decode(street.read_bytes()), nodata=0))
    street.unlink()
    Net().mix(*BLIND).save(Path("no_blue"), labels=NAMES, bands=[1, 2, 2])
    status, _, said = run("--model", "no_blue", "--baseline", "m@1", "--max-drop", 0.5)
    assert status == 1 and "different pixels" in said


def test_one_model_is_in_memory_at_a_time(run, monkeypatch):
    networks, open_model = [], batch.open_model

    def watched(*arguments, **named):
        assert not any(network() for network in networks)
        model = open_model(*arguments, **named)
        networks.append(weakref.ref(model.predictor.network))
        return model

    monkeypatch.setattr(batch, "open_model", watched)
    assert run(*GATE)[0] == 0 and len(networks) > 1


def test_baseline_that_changes_during_the_run_is_refused(run, monkeypatch):
    each = batch.Batch.each

    def replacing(*arguments):
        Net().mix(*BLIND).save(Path("model_store/m/1"), labels=NAMES)
        return each(*arguments)

    monkeypatch.setattr(batch.Batch, "each", replacing)
    assert "changed during the run" in run(*GATE, "--max-drop", 0)[2]


def coco_ap(model, content, image_ids):
    """pycocotools' AP for what the model finds in some images."""
    truth, results = COCO(), []
    truth.dataset = json.loads(json.dumps(content))
    truth.createIndex()
    categories = {category["name"]: category["id"] for category in content["categories"]}
    for image in content["images"]:
        model.save(YOLO / "photos" / image["file_name"], "found.json", min_score=0.25)
        for item in json.loads(Path("found.json").read_text())["instances"]:
            about = {"image_id": image["id"], "category_id": categories[item["name"]]}
            results.append(about | {"score": item["score"], "segmentation": item["rle"]})
    scoring = COCOeval(truth, truth.loadRes(results), "segm")
    scoring.params.imgIds = image_ids
    scoring.evaluate()
    scoring.accumulate()
    scoring.summarize()
    return scoring.stats[0]


YOLO = FIXTURES / "yolo-seg"


@pytest.mark.filterwarnings("ignore::DeprecationWarning:pycocotools")
def test_instance_models_are_compared_as_pycocotools_scores_them(run):
    mixed_up = copied("yolo-seg", Path("new"), "labels: [square, circle, triangle]")
    flags = ("--model", mixed_up, "--baseline", YOLO, "--min-score", 0.25, "--max-drop", 0.05)
    given = (YOLO / "photos", YOLO / "truth.json")
    status, out, said = run(*flags, "--json", "--per-image", "scores.csv", given=given)
    content = json.loads(given[1].read_text())
    new, old = (segserve.load(folder, optimize=False) for folder in (mixed_up, YOLO))
    ids = [image["id"] for image in content["images"]]
    change = coco_ap(new, content, ids) - coco_ap(old, content, ids)
    assert status == 1 and json.loads(out)["change"] == pytest.approx(change)
    for image in content["images"]:
        row = rows()[Path(image["file_name"]).stem]
        wanted = [coco_ap(model, content, [image["id"]]) for model in (new, old)]
        assert [float(row["ap"]), float(row["baseline_ap"])] == pytest.approx(wanted)
        assert (image["file_name"] in said) == (wanted[0] < wanted[1])
    assert "one task" in run("--model", "m@1", "--baseline", YOLO, given=given)[2]
