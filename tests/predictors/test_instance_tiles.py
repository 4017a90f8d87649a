"""Instance models in tiles: each family's accuracy, the options, and rasters that are read by window."""

import json
import os
import re
import shutil
import subprocess
import sys
from collections import Counter
from itertools import product
from pathlib import Path

import cv2
import numpy as np
import onnx
import pytest
import shapely
from affine import Affine
from pycocotools import mask as coco_mask

import segserve
from parts import ROOT
from parts.graphs import Net
from parts.instances import FIXTURES, copied, iou, photo_of
from parts.pictures import encode
from parts.rasters import geotiff, opened, rasterised
from parts.scenes import NAMES, f1, scene, tally
from parts.server import cli, refused
from segserve.errors import BadOption, ModelError, OverLimit
from segserve.geometry import Size
from segserve.predictors.instances import canvas, tiling
from segserve.results import instances
from segserve.results.vectors import finding

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:pycocotools")
YOLO, RCNN = "yolo-seg", "torchvision-maskrcnn"
LABELS = f"labels: [{', '.join(NAMES)}]\n"
COLORS = np.array([(40 + 40 * a, 40 + 40 * b, 200) for a, b in product(range(6), repeat=2)])


def color_model(folder, family="rf_detr", serve=""):
    """A perfect model of 128 pixels a side, whose every query finds one of `COLORS`."""
    net, count = Net((1, 3, 128, 128)), len(COLORS)
    squares = net.node("ReduceSum", net.node("Mul", "x", "x"), [1])
    centres = COLORS / 255
    net.mix(2 * centres, (18 / 255) ** 2 - (centres**2).sum(axis=1))
    masks = net.then("Sub", squares).then("Mul", 4000.0).last
    net.then("ReduceMax", axes=[2, 3], keepdims=0).then("Reshape", [1, count, 1])
    logits = net.then("Mul", np.array([1.0, -1.0 if family != "rf_detr" else 0])).last
    folder.mkdir(exist_ok=True)
    if family == "rf_detr":
        logits = net.node("Sub", logits, np.array([0, 9.0]))
        zero = net.node("Mul", net.node("ReduceMean", "x", keepdims=0), 0.0)
        boxes = net.node("Add", np.tile([0.5, 0.5, 1, 1], (1, count, 1)), zero)
        model = net.model([boxes, logits, masks])
        about = {"task": "segment", "input_shape": [1, 3, 128, 128], "num_select": count}
        about |= {"means": [0] * 3, "stds": [1] * 3, "class_id_to_name": {"0": "disc"}}
        onnx.helper.set_model_props(model, {"rfdetr_inference": json.dumps(about)})
    else:
        model = net.model([logits, masks])
        processor = json.loads(
            (FIXTURES / "hf-mask2former-instance/preprocessor_config.json").read_text()
        )
        processor["do_normalize"] = False
        (folder / "preprocessor_config.json").write_text(json.dumps(processor))
        serve += "\ntask: instance\nlabels: [disc]"
    onnx.save(model, folder / "model.onnx")
    (folder / "serve.yaml").write_text(serve)
    return folder


def discs(width, height):
    """The pixels and the numbers of discs, many of which touch. No tile shows a colour twice."""
    rng = np.random.default_rng(0)
    pixels, numbers = np.full((height, width, 3), 9, np.uint8), np.zeros((height, width), np.int32)
    cells = product(range(height // 32), range(width // 32))
    for number, (row, column) in enumerate(cells, 1):
        centre = (32 * np.array([column, row]) + rng.integers(12, 21, 2)).tolist()
        radius = int(rng.integers(9, 18))
        cv2.circle(pixels, centre, radius, COLORS[row % 6 * 6 + column % 6].tolist(), -1)
        cv2.circle(numbers, centre, radius, number, -1)
    return pixels, numbers


PIXELS, NUMBERS = discs(420, 300)
COUNT = NUMBERS.max()


def same_objects(found, true):
    """Whether two images of numbers differ only in the numbering."""
    pairs = np.unique(np.stack([found.ravel(), true.ravel()]), axis=1)
    return pairs.shape[1] == len(np.unique(found)) == len(np.unique(true))


@pytest.fixture(scope="module")
def perfect(tmp_path_factory):
    return segserve.load(color_model(tmp_path_factory.mktemp("perfect")))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fixture", "tile", "radii"),
    [
        (YOLO, 256, (13, 26)),
        ("yolo-seg-nms", 256, (13, 26)),
        ("yolo-seg-e2e", 256, (13, 26)),
        (RCNN, 160, (11, 22)),
    ],
)
def test_scene_of_many_tiles_keeps_the_f1_of_single_tiles(tmp_path, fixture, tile, radii):
    model = segserve.load(copied(fixture, tmp_path / "model", LABELS), optimize=False)
    singles = (scene(tile, tile, 6, radii, seed) for seed in range(25))
    alone = f1(sum(tally(model.segment(pixels).instances, *truth) for pixels, *truth in singles))
    pixels, *truth = scene(6 * tile, 5 * tile, 180, radii)
    tiled = f1(tally(model.segment(pixels, tile=tile).instances, *truth))
    assert alone > 0.85 and tiled >= alone - 0.02


@pytest.mark.parametrize("family", ["rf_detr", "mask_former"])
def test_perfect_model_of_queries_gives_each_object_once_and_whole(tmp_path, family):
    found = segserve.load(color_model(tmp_path, family, "tile: 128")).segment(PIXELS).instances
    assert tally(found, NUMBERS, ["disc"] * COUNT).tolist() == [COUNT] * 3
    for item in found:
        assert iou(item["mask"], np.bincount(NUMBERS[item["mask"]]).argmax() == NUMBERS) > 0.85


def test_image_that_fits_one_tile_gets_its_frameworks_result():
    model = segserve.load(FIXTURES / YOLO, optimize=False)
    tiled, whole = (model.segment(photo_of(YOLO), tile=tile) for tile in (1024, "none"))
    assert [item["bbox"] for item in tiled.instances] == [item["bbox"] for item in whole.instances]


def test_image_narrower_than_a_tile_keeps_its_scale(perfect):
    found = perfect.segment(PIXELS[:64], tile=128).instances
    numbers = sum(number * item["mask"] for number, item in enumerate(found, 1))
    assert same_objects(numbers, NUMBERS[:64])
    assert all(item["bbox"][1] + item["bbox"][3] <= 64 for item in found)


def test_min_area_counts_the_whole_object(perfect):
    areas = np.bincount(NUMBERS.ravel())[1:]
    found = perfect.segment(PIXELS, tile=128, stride=120, min_area=600).instances
    assert sorted(item["pixels"] for item in found) == sorted(areas[areas >= 600])


def test_classes_chooses_among_the_same_objects():
    model, pixels = segserve.load(FIXTURES / YOLO, optimize=False), scene(640, 640, 40)[0]
    every, squares = (model.segment(pixels, tile=256, classes=c) for c in (None, "square"))
    wanted = [item["bbox"] for item in every.instances if item["name"] == "square"]
    assert len(wanted) > 5 and [item["bbox"] for item in squares.instances] == wanted


@pytest.mark.parametrize(
    ("fixture", "radii", "factor"),
    [(YOLO, (13, 26), 0.75), pytest.param(RCNN, (11, 22), 3, marks=pytest.mark.slow)],
)
def test_resolution_alone_brings_objects_to_the_size_of_training(tmp_path, fixture, radii, factor):
    folder = copied(fixture, tmp_path / "model", f"{LABELS}resolution: {0.5 * factor}")
    model = segserve.load(folder, optimize=False)
    pixels, numbers, names = scene(440, 400, 14, radii)
    pixels = cv2.resize(pixels, None, fx=factor, fy=factor)
    numbers = cv2.resize(numbers, pixels.shape[1::-1], interpolation=cv2.INTER_NEAREST_EXACT)
    found = model.segment(geotiff(pixels)).instances
    assert f1(tally(found, numbers, names)) > 0.85
    for item in found:
        bounds = cv2.boundingRect(item["mask"].view(np.uint8))
        np.testing.assert_allclose(item["bbox"], bounds, atol=14 * factor)
    with pytest.raises(BadOption, match="give pixel_size"):
        model.segment(pixels)
    assert len(model.segment(pixels, pixel_size=0.5).instances) == len(found)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"stride": 64}, "only with tile"),
        ({"tile": 64, "stride": 65}, "would skip pixels"),
        ({"pixel_size": 1}, "only to a model with a resolution"),
        ({"tile": 128, "blend": "smooth"}, "blend does not apply"),
        ({"tile": 8, "stride": 1}, "runs of the network"),
    ],
)
def test_options_that_cannot_work_are_refused(perfect, options, words):
    with pytest.raises(BadOption, match=words):
        perfect.segment(PIXELS, **options)


def test_prompted_model_takes_no_tile(tmp_path):
    with pytest.raises(ModelError, match=r"tile in serve\.yaml applies only"):
        segserve.load(copied("hf-sam", tmp_path / "sam", "tile: 256"))


@pytest.fixture
def small_blocks(monkeypatch):
    """A small raster then has many blocks and chunks, and each object several pieces."""
    monkeypatch.setattr(instances, "BLOCK", Size(256, 100))
    monkeypatch.setattr(finding, "BLOCK", Size(24, 24))
    monkeypatch.setattr(canvas, "PIECE", Size(50, 50))
    monkeypatch.setattr(tiling, "_BAND_PIXELS", 32 * 250)


def by_window(folder, file, name, **options):
    """The result under a limit that only reading by window passes."""
    (source := folder / "source.tif").write_bytes(file)
    model, steps = segserve.load(folder, max_megapixels=0.02), []
    model.save(source, folder / name, lambda *step: steps.append(step), **options)
    assert steps == sorted(steps) and len(steps) > 4 and steps[-1][0] == steps[-1][1]
    return (folder / name).read_bytes()


@pytest.mark.parametrize("roi", [pytest.param(None, marks=pytest.mark.slow), (30, 40, 350, 230)])
def test_raster_by_window_has_each_object_in_every_output(tmp_path, small_blocks, roi):
    folder = color_model(tmp_path, serve="tile: 128")
    valid = np.add(*np.indices(NUMBERS.shape)) > 270
    file = geotiff(PIXELS * valid[..., None], nodata=0)
    left, top, width, height = roi or (0, 0, 420, 300)
    place = np.s_[top : top + height, left : left + width]
    true, valid = (NUMBERS * valid)[place], valid[place]
    grid = Affine(0.5, 0, 500_000 + left / 2, 0, -0.5, 4_650_000 - top / 2)

    [numbers], profile = opened(by_window(folder, file, "numbers.tif", roi=roi))
    assert profile["transform"] == grid and (numbers[~valid] == 65_535).all()
    assert same_objects(numbers[valid], true[valid])
    [mask], _ = opened(by_window(folder, file, "mask.tif", output="mask", roi=roi))
    np.testing.assert_array_equal(mask, np.where(valid, np.where(true, 0, 2), 255))

    layer = json.loads(by_window(folder, file, "layer.geojson", roi=roi))
    for feature in layer["features"]:
        assert shapely.geometry.shape(feature["geometry"]).is_valid
        drawn = rasterised({"features": [feature]}, true.shape, grid) == 0
        np.testing.assert_array_equal(drawn, numbers == feature["id"])
    regions = json.loads(by_window(folder, file, "r.json", output="regions", roi=roi))["regions"]
    areas = np.unique(true[true > 0], return_counts=True)[1]
    assert sorted(region["pixels"] for region in regions) == sorted(areas)
    assert len(layer["features"]) == len(areas)


def test_resampled_raster_by_window_is_as_in_memory_and_spares_nodata(tmp_path, small_blocks):
    folder = color_model(tmp_path, serve="resolution: 1")
    pixels = PIXELS.repeat(2, axis=0).repeat(2, axis=1)
    valid = np.add(*np.indices(pixels.shape[:2])) % 301 > 0
    file = geotiff(pixels, mask=valid)
    layer = json.loads(by_window(folder, file, "layer.geojson", crs="pixels"))
    whole = segserve.load(folder).segment(file, output="mask").mask
    drawn = rasterised(layer, valid.shape) == 0
    assert len(layer["features"]) == COUNT and not drawn[~valid].any()
    np.testing.assert_array_equal(drawn, whole == 0)
    assert iou(drawn, NUMBERS.repeat(2, axis=0).repeat(2, axis=1) > 0) > 0.85


def test_raster_over_the_limit_with_no_tile_is_told_of_tile(tmp_path):
    with pytest.raises(OverLimit, match="given a tile"):
        by_window(color_model(tmp_path), geotiff(PIXELS), "layer.geojson")


@pytest.mark.full
def test_numbers_have_32_bits_past_65534(tmp_path, perfect, monkeypatch):
    """Every pixel is an object, which no small model finds, so the tiles' results are made up."""
    dot = instances.Instance(0, 0.9, instances.Mask.of(np.ones((1, 1), np.uint8)))
    dots = [dot.moved(x, y) for y in range(257) for x in range(255)]
    monkeypatch.setattr(tiling.TiledRun, "_instances", lambda *_: iter(dots))
    (source := tmp_path / "source.tif").write_bytes(geotiff(PIXELS[:257, :255]))
    model = segserve.load(color_model(tmp_path), max_megapixels=0.02)
    model.save(source, tmp_path / "numbers.tif", tile=128)
    [numbers], profile = opened((tmp_path / "numbers.tif").read_bytes())
    assert profile["nodata"] == 2**32 - 1
    np.testing.assert_array_equal(numbers.ravel(), np.arange(1, 65_536))
    with pytest.raises(BadOption, match="more than a PNG can number"):
        perfect.save(source, tmp_path / "numbers.png", tile=128)


@pytest.mark.full
def test_recipe_of_the_manual_counts_the_yard(tmp_path):
    section = (ROOT / "docs/rasters.md").read_text().partition("## Counting objects")[2]
    recipe = section.split("```")[1].removeprefix("sh")
    (tmp_path / "scripts").mkdir()
    shutil.copy(ROOT / "scripts/make_orthophoto.py", tmp_path / "scripts")
    (tmp_path / "tests").symlink_to(ROOT / "tests")
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    printed = subprocess.check_output(
        ["sh", "-ec", recipe], cwd=tmp_path, env=os.environ | {"PATH": path}, text=True
    )
    counted = {name: int(count) for name, count in re.findall(r"'(\w+)': (\d+)", printed)}
    assert counted == pytest.approx(dict(Counter(scene(2400, 1500, 300)[2])), rel=0.05)


@pytest.mark.full
def test_server_and_eval_use_the_models_tile(tmp_path, serve):
    store = tmp_path / "store"
    store.mkdir()
    folder = color_model(store / "discs", serve="tile: 128\nstride: 112")
    server = serve(store)
    reply = server.segment(encode(PIXELS), "discs")
    assert reply.headers["X-Tiled"] == "true" and len(reply.json()["instances"]) == COUNT
    assert "X-Tiled" not in server.segment(encode(PIXELS), "discs", tile="none").headers
    refused(server.segment(encode(PIXELS), "discs", stride=200), 422, "invalid_option")

    (tmp_path / "discs.png").write_bytes(encode(PIXELS))
    truth = {
        "images": [{"id": 1, "file_name": "discs.png", "width": 420, "height": 300}],
        "categories": [{"id": 1, "name": "disc"}],
        "annotations": [],
    }
    for number in range(1, COUNT + 1):
        runs = coco_mask.encode(np.asfortranarray(number == NUMBERS, np.uint8))
        runs["counts"] = runs["counts"].decode()
        entry = {"id": number, "image_id": 1, "category_id": 1, "segmentation": runs}
        truth["annotations"].append(entry)
    (tmp_path / "truth.json").write_text(json.dumps(truth))
    (folder / "serve.yaml").unlink()
    said = cli(
        "eval", tmp_path, tmp_path / "truth.json", "--model", folder, "--tile", 128, "--json"
    )
    assert json.loads(said.stdout)["ap"] > 0.98
