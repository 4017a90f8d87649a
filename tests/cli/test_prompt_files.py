"""`segment --prompts`: a COCO file's boxes, and a GeoJSON's points and boxes, become masks."""

import json
import re
import shlex

import cv2
import numpy as np
import pytest
import yaml
from PIL import Image
from pycocotools.coco import COCO
from rasterio import features, warp

import segserve
from parts import ROOT, sam
from parts.commands import segment
from parts.instances import iou
from parts.rasters import UTM, geotiff, opened
from segserve.geometry import Size
from segserve.predictors.prompted.listed import Listed, shared_windows

# The model's object has the colour under a prompt's first point, so each box starts on its disc.
RED, GREEN = [270, 170, 60, 60], [100, 80, 40, 40]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("store") / "sam2"
    sam.encoder(folder)
    sam.colour_decoder(folder)
    (folder / "serve.yaml").write_text("preset: sam2")
    return folder


@pytest.fixture
def run(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "photos").mkdir()
    for name in ("a.png", "b.png"):
        Image.fromarray(sam.two_discs()[0]).save(tmp_path / "photos" / name)

    def run(content, *arguments, path="photos", out="out", ok=True, encoding="utf-8"):
        text = content if isinstance(content, str) else json.dumps(content, ensure_ascii=False)
        (tmp_path / "p.json").write_bytes(text.encode(encoding))
        given = (path, "-o", out, "--model", model, "--prompts", "p.json", *arguments)
        return segment(*given, ok=ok)

    return run


def read(path):
    with open(path, encoding="utf-8") as file:
        return json.load(file)


def coco(apple=3, name="a.png", **changes):
    size = {"width": 400, "height": 300}
    return {
        "images": [{"id": 40, "file_name": name, **size}, {"id": 41, "file_name": "b.png"}],
        "categories": [{"id": apple, "name": "äpple"}, {"id": 7, "name": "lime"}],
        "annotations": [
            {"id": 900, "image_id": 40, "category_id": apple, "bbox": RED} | changes,
            {"id": 12, "image_id": 40, "category_id": 7, "bbox": GREEN},
        ],
    }


def recipe(word):
    """The arguments of the manual's `segment` command that has this word."""
    page = (ROOT / "docs/instances.md").read_text(encoding="utf-8")
    (line,) = (line for line in re.findall(r"^segserve segment (.*)", page, re.M) if word in line)
    return shlex.split(line)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_boxes_give_what_the_boxes_option_gives_under_their_own_names(run, model, encoding):
    run(coco(), encoding=encoding)
    found = read("out/a.json")["instances"]
    about = [(i["class_id"], i["name"], i["prompt"], i["prompt_id"]) for i in found]
    assert about == [(3, "äpple", 0, 900), (7, "lime", 1, 12)]
    expected = segserve.load(model).segment("photos/a.png", boxes=[RED, GREEN]).instances
    assert [(i["bbox"], i["pixels"]) for i in found] == [(i["bbox"], i["pixels"]) for i in expected]
    assert read("out/b.json")["instances"] == []


@pytest.mark.parametrize(("apple", "expected"), [(3, [3, 7, 0]), (0, [0, 7, 8]), ("x", [1, 2, 0])])
def test_mask_has_the_categories_ids(run, apple, expected):
    run(coco(apple), "--output", "mask")
    mask = np.array(Image.open("out/a.png"))
    assert [mask[200, 300], mask[100, 120], mask[0, 0]] == expected


@pytest.mark.parametrize("apple", [3, 0])
def test_recipe_for_a_coco_set_keeps_every_id(run, model, tmp_path, apple):
    (tmp_path / "boxes.json").write_text(json.dumps(coco(apple)))
    segment(*recipe("boxes.json"), "--store", model.parent)
    made = COCO("labelled/annotations.json")
    assert {i: c["name"] for i, c in made.cats.items()} == {apple: "äpple", 7: "lime"}
    assert {i: image["file_name"] for i, image in made.imgs.items()} == {40: "a.png", 41: "b.png"}
    about = {i: (a["image_id"], a["category_id"]) for i, a in made.anns.items()}
    assert about == {900: (40, apple), 12: (40, 7)}
    assert iou(made.annToMask(made.anns[900]) > 0, sam.two_discs()[1]) > 0.8


def test_repeated_ids_are_not_written_as_cocos_own(run):
    run(coco(id=12), "--annotations", "coco")
    made = read("out/annotations.json")["annotations"]
    assert [(each["id"], each["prompt_id"]) for each in made] == [(1, 12), (2, 12)]


def test_other_tools_get_the_names_and_ids(run, tmp_path):
    run(coco(), "--annotations", "labelme")
    shapes = read("out/a.json")["shapes"]
    assert {(s["label"], s["prompt_id"]) for s in shapes} == {("äpple", 900), ("lime", 12)}
    run(coco(), "--annotations", "yolo", out="yolo")
    names = yaml.safe_load((tmp_path / "yolo/data.yaml").read_bytes())["names"]
    assert names == {0: "äpple", 1: "lime"}
    assert [line[0] for line in (tmp_path / "yolo/a.txt").read_text().splitlines()] == ["0", "1"]


def test_only_the_photos_whose_prompts_changed_are_made_again(run):
    run(coco())
    assert "0 written to out, 2 skipped" in run(coco(), "--skip-existing")
    assert "1 written to out, 1 skipped" in run(coco(bbox=GREEN), "--skip-existing")
    first, second = read("out/a.json")["instances"]
    assert first["rle"] == second["rle"]


@pytest.mark.parametrize("name", ["photos/a.png", "C:\\old\\images\\a.png"])
def test_file_name_may_start_elsewhere(run, name):
    run(coco(name=name))
    assert len(read("out/a.json")["instances"]) == 2


def test_namesake_does_not_get_another_photos_boxes(run, tmp_path):
    for folder in ("train", "photos/deeper"):
        (tmp_path / folder).mkdir()
        Image.new("RGB", (400, 300)).save(tmp_path / folder / "a.png")
    said = run(coco(), ok=False)
    assert re.search(r"deeper.a\.png: no file_name", said)
    assert len(read("out/a.json")["instances"]) == 2
    assert re.search(r"photos.a\.png: no file_name", run(coco(name="train/a.png"), ok=False))


def resized(width, height):
    content = coco()
    content["images"][0] |= {"width": width, "height": height}
    return content


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (coco(bbox=[400, 10, 20, 20]), 'id "900" lies outside its 400x300'),
        (coco(bbox=[10, 10, 0, 20]), 'id "900" has no area'),
        (resized(300, 400), "EXIF"),
        (coco(name="c.png"), "no file_name in p.json names it"),
    ],
)
def test_photo_with_wrong_prompts_fails_alone(run, content, message):
    said = run(content, ok=False)
    assert message in said
    assert "1 written to out, 1 failed" in said


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"images": [', "is not JSON"),
        ([{"image_id": 1, "bbox": RED}], "neither a COCO data set"),
        (coco(bbox=[1, 2, 3]), "annotations[0].bbox[3] is missing"),
        (coco(bbox=[1, 2, 3, "wide"]), 'annotations[0].bbox[3] cannot be "wide"'),
        (coco(category_id=5), "no category has the category_id of annotations[0]"),
        ({"type": "Feature", "geometry": {"type": "LineString"}}, 'cannot be "LineString"'),
        ({"type": "Feature", "geometry": {"type": "Point", "coordinates": [1]}}, "of a Point"),
        ({"type": "Feature", "geometry": {"type": "Point", "coordinates": [1, 2]}}, "no grid"),
    ],
)
def test_malformed_file_is_refused_with_its_cause(run, content, message):
    assert message in run(content, ok=False)


@pytest.mark.parametrize(("name", "tool"), [("annotations.json", "coco"), ("a.json", "labelme")])
def test_file_of_prompts_is_never_replaced(run, model, tmp_path, name, tool):
    (tmp_path / name).write_text(json.dumps(coco()))
    given = ("--prompts", name, "--annotations", tool, "--overwrite")
    assert "replace the input" in segment("photos", "-o", ".", "--model", model, *given, ok=False)
    assert read(name) == coco()


def test_other_prompts_are_refused(run):
    assert "grid does not apply to a run with --prompts" in run(coco(), "--grid", 2, ok=False)


# Each disc's x, y and radius. The last is wider than the model's input.
DISCS = [(100, 100, 22), (150, 110, 22), (880, 620, 20), (600, 300, 150)]
COLOURS = [(220, 30, 30), (30, 220, 30), (220, 220, 30), (220, 220, 220)]


def disc(index):
    x, y, radius = DISCS[index]
    return cv2.circle(np.zeros((640, 900), np.uint8), (x, y), radius, 1, -1) > 0


@pytest.fixture
def ortho(tmp_path):
    pixels = np.full((640, 900, 3), (30, 30, 160), np.uint8)
    for index, colour in enumerate(COLOURS):
        pixels[disc(index)] = colour
    (tmp_path / "ortho.tif").write_bytes(geotiff(pixels))
    return "ortho.tif"


def layer(crs, named=True, places=DISCS):
    """The second feature is a box, and the others are points."""
    entries = []
    for index, (x, y, _) in enumerate(places):
        geometry = {"type": "Point", "coordinates": UTM["transform"] @ (x, y)}
        if index == 1:
            corners = [(x - 9, y - 9), (x + 9, y - 9), (x + 9, y + 9), (x - 9, y + 9)]
            ring = [UTM["transform"] @ corner for corner in corners + corners[:1]]
            geometry = {"type": "Polygon", "coordinates": [ring]}
        geometry = dict(warp.transform_geom(UTM["crs"], crs, geometry))
        properties = {"CLASS": "pond" if index == 3 else "oak", "name": "n", "id": f"t{index}"}
        entries.append({"type": "Feature", "geometry": geometry, "properties": properties})
    stated = {"crs": {"type": "name", "properties": {"name": crs}}} if named else {}
    return {"type": "FeatureCollection", "features": entries, **stated}


@pytest.mark.parametrize(
    ("crs", "named"),
    [("EPSG:4326", False), ("EPSG:4326", True), ("EPSG:3035", True), (UTM["crs"], False)],
)
def test_recipe_for_a_map_gives_each_object_whole(run, model, ortho, tmp_path, crs, named):
    (tmp_path / "trees.geojson").write_text(json.dumps(layer(crs, named)))
    segment(*recipe("trees.geojson"), "--store", model.parent)
    found = read("crowns/ortho.geojson")["features"]
    about = [(f["properties"]["name"], f["properties"]["prompt_id"]) for f in found]
    assert about == [("oak", "t0"), ("oak", "t1"), ("oak", "t2"), ("pond", "t3")]
    for index, feature in enumerate(found):
        drawn = features.rasterize([feature["geometry"]], (640, 900), transform=UTM["transform"])
        # Seen whole, the raster would have cells of 28 pixels, wider than a small disc's radius.
        assert iou(drawn > 0, disc(index)) > 0.75


def test_raster_over_the_limit_is_read_by_window(run, ortho):
    arguments = (layer("EPSG:4326"), "--output", "mask", "--format", "tiff")
    run(*arguments, out="whole", path=ortho)
    run(*arguments, "--max-megapixels", 0.3, path=ortho)
    with open("whole/ortho.tif", "rb") as whole, open("out/ortho.tif", "rb") as by_window:
        mask = opened(by_window.read())[0][0]
        np.testing.assert_array_equal(mask, opened(whole.read())[0][0])
    assert [mask[y, x] for x, y, _ in DISCS] == [1, 1, 1, 2]
    run(layer("EPSG:4326"), "--annotations", "coco", "--max-megapixels", 0.3, path=ortho)
    assert len(read("out/annotations.json")["annotations"]) == 4
    said = run(*arguments, "--max-megapixels", 0.1, path=ortho, ok=False)
    assert 'the id "t3" needs a window of 512x512' in said


def test_prompts_outside_every_raster_fail_and_the_rest_get_their_masks(run, ortho):
    content = layer("EPSG:4326", places=[*DISCS[:2], (2000, 50, 0)])
    for _ in range(2):
        said = run(content, "--skip-existing", path=ortho, ok=False)
        assert re.search(r'1 of its prompts lie outside.*"t2"', said) and ", 1 failed" in said
        assert len(read("out/ortho.json")["instances"]) == 2
    said = run(layer("EPSG:4326", places=[(-9, 5, 0)]), path=ortho, ok=False)
    assert "all its prompts lie outside" in said


@pytest.mark.parametrize("flags", [(), ("--max-megapixels", 0.3)], ids=["whole", "by window"])
def test_prompt_on_nodata_fails_unless_another_raster_has_data_there(run, ortho, tmp_path, flags):
    pixels = np.array(Image.open(ortho))
    pixels[:200, :200] = 0  # The first click and the box lie here.
    (tmp_path / "tiles").mkdir()
    (tmp_path / "tiles/collar.tif").write_bytes(geotiff(pixels, nodata=0))
    given = (layer("EPSG:4326", places=DISCS[:3]), "--output", "polygons", *flags)

    def ids(name):
        return [f["properties"]["prompt_id"] for f in read(f"out/{name}.geojson")["features"]]

    assert re.search(r'2 of its .* on nodata.*"t0".*"t1"', run(*given, path="tiles", ok=False))
    assert ids("collar") == ["t2"]
    (tmp_path / ortho).rename(tmp_path / "tiles/full.tif")
    run(*given, path="tiles")
    assert (ids("collar"), ids("full")) == (["t2"], ["t0", "t1", "t2"])


def test_coco_box_on_nodata_fails_its_photo(run, tmp_path):
    pixels = sam.two_discs()[0].copy()
    pixels[160:240, 260:340] = 0
    (tmp_path / "photos/a.png").unlink()
    (tmp_path / "photos/a.tif").write_bytes(geotiff(pixels, nodata=0))
    said = run(coco(name="a.tif"), ok=False)
    assert 'id "900" lies on nodata' in said and "1 written to out, 1 failed" in said


def test_near_prompts_share_a_window_and_each_has_room():
    size = Size(20_000, 9000)
    rng = np.random.default_rng(0)
    groups = [(0, 0), (19_700, 8700), (5000, 4000)]
    places = [tuple(rng.uniform(0, 300, 2) + corner) for corner in groups * 50]
    prompts = [Listed(index, None, 1, (place,), False) for index, place in enumerate(places)]
    windows, too_large = shared_windows(prompts, 1024, size)
    assert ([len(members) for _, members in windows], too_large) == ([50, 50, 50], [])
    for window, members in windows:
        points = np.array([listed.points[0] for listed in members])
        assert (np.maximum(points - 255, 0) >= window[:2]).all()
        assert (np.minimum(points + 255, size) <= (window.right, window.bottom)).all()


def test_recipe_for_everything(run, model):
    sam.encoder(model.parent / "cones/sam2")
    sam.cone_decoder(model.parent / "cones/sam2", "b")
    (model.parent / "cones/sam2/serve.yaml").write_text("preset: sam2")
    segment(*recipe("--grid"), "--store", model.parent / "cones")
    found = read("everything/a.json")["instances"]
    assert len(found) > 1
    assert all(each["score"] > 0.88 and 0 <= each["prompt"] < 256 for each in found)
