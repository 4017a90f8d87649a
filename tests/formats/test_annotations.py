"""segserve segment --annotations, read back by the tools' own code where they have some."""

import json
from xml.etree import ElementTree

import numpy as np
import pytest
import shapely
import yaml
from pycocotools.coco import COCO
from rasterio import features

from parts.commands import segment
from parts.graphs import Net
from parts.pictures import agreement, encode
from parts.rasters import painted

NAMES = ["background", 'ring <"&>', "円"]
WIDTH, HEIGHT = 240, 160


def scene():
    """A ring round a disc, a square, and a speck."""
    radius = np.hypot(*(np.indices((HEIGHT, WIDTH)) - 80))
    ids = np.select([radius < 30, radius < 70], [2, 1]).astype(np.uint8)
    ids[20:60, 180:220] = 2
    specked = ids.copy()
    specked[150:153, 200:203] = 1
    return ids, painted(specked)


IDS, IMAGE = scene()


@pytest.fixture
def annotate(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Net().mix().save(tmp_path / "model_store/parts", labels=NAMES)
    (tmp_path / "in/more").mkdir(parents=True)
    (tmp_path / "in/more/a b.png").write_bytes(encode(IMAGE))
    (tmp_path / "in/empty.png").write_bytes(encode(painted(0 * IDS)))

    def run(tool, *flags, **options):
        return segment("in", "-o", "out", "--annotations", tool, *flags, **options)

    return run


def drawn(shapes):
    """The shapes are summed, so a filled hole shows even under another shape."""
    assert all(len(points) < 80 for points, _ in shapes) and len(shapes) == 3
    return sum(features.rasterize([(shapely.Polygon(p), v)], IDS.shape) for p, v in shapes)


def coco_mask(coco, name):
    (image,) = (item for item in coco.imgs.values() if item["file_name"] == name)
    found = coco.loadAnns(coco.getAnnIds(image["id"]))
    return sum((coco.annToMask(item) * item["category_id"] for item in found), 0 * IDS)


def test_pycocotools_draws_the_mask_with_its_hole_and_without_its_speck(annotate, tmp_path):
    annotate("coco")
    coco = COCO(tmp_path / "out/annotations.json")
    assert [c["name"] for c in coco.cats.values()] == NAMES[1:]
    assert (
        agreement(mask := coco_mask(coco, "more/a b.png"), IDS) > 0.99
        and not mask[145:, 190:].any()
    )
    assert not coco_mask(coco, "empty.png").any()
    ring, _, square = coco.anns.values()
    assert (coco.annToMask(ring) == (IDS == 1)).all() and ring["area"] == (IDS == 1).sum()
    assert square["bbox"] == [180, 20, 40, 40]


def test_yolo_lines_draw_the_mask(annotate, tmp_path):
    annotate("yolo")
    rows = [line.split() for line in (tmp_path / "out/more/a b.txt").read_text().splitlines()]
    shapes = [(np.array(xy, float).reshape(-1, 2) * (WIDTH, HEIGHT), int(c) + 1) for c, *xy in rows]
    assert agreement(drawn(shapes), IDS) > 0.98 and not (tmp_path / "out/empty.txt").read_text()
    assert yaml.safe_load((tmp_path / "out/data.yaml").read_bytes())["names"] == dict(
        enumerate(NAMES[1:])
    )


def test_label_studios_tasks_fit_its_config_and_draw_the_mask(annotate, tmp_path):
    annotate("label-studio")
    _, task = json.loads((tmp_path / "out/tasks.json").read_bytes())
    assert task["data"]["image"] == "/data/local-files/?d=in/more/a%20b.png"
    control = ElementTree.parse(tmp_path / "out/labeling-config.xml").find("PolygonLabels")
    labels, results = [label.get("value") for label in control], task["predictions"][0]["result"]
    assert {(r["from_name"], r["to_name"]) for r in results} == {
        (control.get("name"), control.get("toName"))
    }
    shapes = [
        (np.multiply(v["points"], (WIDTH, HEIGHT)) / 100, 1 + labels.index(*v["polygonlabels"]))
        for v in (result["value"] for result in results)
    ]
    assert agreement(drawn(shapes), IDS) > 0.98


@pytest.mark.tools
def test_labelmes_own_reader_finds_the_image_and_draws_the_mask(annotate, tmp_path):
    import labelme

    annotate("labelme")
    file = labelme.LabelFile(str(tmp_path / "out/more/a b.json"))
    values = {name: index for index, name in enumerate(NAMES)}
    mask, _ = labelme.utils.shapes_to_label(IDS.shape, file.shapes, values)
    assert agreement(mask, IDS) > 0.98
    assert (labelme.utils.img_data_to_arr(file.image_data) == IMAGE).all()


def test_shards_share_no_id_and_a_resumed_run_lists_every_image(annotate, tmp_path):
    (tmp_path / "in/z.png").write_bytes(encode(IMAGE))
    for index in (0, 1):
        annotate("coco", "--shard", f"{index}/2")
    first, second = (COCO(tmp_path / f"out/annotations-{index}-of-2.json") for index in (0, 1))
    assert len(first.imgs | second.imgs) == 3 and len(first.anns | second.anns) == 6
    assert "0 written to out, 3 skipped" in annotate("coco", "--skip-existing")
    assert len(COCO(tmp_path / "out/annotations.json").anns) == 6


def test_roi_keeps_the_images_coordinates_and_defaults_give_way(annotate, tmp_path):
    annotate("coco", "--roi", "170,10,70,150", "--min-area", 0, "--simplify", 0)
    coco = COCO(tmp_path / "out/annotations.json")
    assert sorted(a["bbox"] for a in coco.anns.values()) == [[180, 20, 40, 40], [200, 150, 3, 3]]
    assert "leave out --output" in annotate("yolo", "--output", "overlay", ok=False)


def test_coco_categories_start_at_1_when_class_0_is_annotated(annotate, tmp_path):
    annotate("coco", "--classes", "0,2")
    coco = COCO(tmp_path / "out/annotations.json")
    assert min(coco.cats) == 1
    square = next(a for a in coco.anns.values() if a["bbox"] == [180, 20, 40, 40])
    assert coco.cats[square["category_id"]]["name"] == NAMES[2]


def test_resumed_run_does_not_reuse_what_other_options_made(annotate, tmp_path):
    annotate("coco", "--classes", "1")
    annotate("coco", "--skip-existing")
    assert agreement(coco_mask(COCO(tmp_path / "out/annotations.json"), "more/a b.png"), IDS) > 0.99


@pytest.mark.parametrize("tool, name", [("labelme", "empty.json"), ("coco", "annotations.json")])
def test_annotations_that_were_corrected_by_hand_are_not_replaced(annotate, tmp_path, tool, name):
    annotate(tool)
    (tmp_path / "out" / name).write_text("corrected")
    assert "somebody's work" in annotate(tool, ok=False)
    assert (tmp_path / "out" / name).read_text() == "corrected"
