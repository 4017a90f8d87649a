"""What a raster changes for instance and prompted models: its scale, its nodata and its layers."""

import json

import numpy as np
import pytest

import segserve
from parts import sam
from parts.commands import segment
from parts.instances import FIXTURES
from parts.rasters import UTM, geotiff, opened
from segserve.errors import BadOption


def prompted(folder, decoder):
    sam.encoder(folder)
    decoder(folder)
    (folder / "serve.yaml").write_text("preset: sam2")
    return folder


@pytest.mark.parametrize("fixture", ["yolo-seg", "torchvision-maskrcnn"])
def test_raster_that_one_pass_would_shrink_many_times_needs_a_tile(fixture):
    model = segserve.load(FIXTURES / fixture, optimize=False)
    pixels = np.full((64, 6000, 3), 128, np.uint8)
    raster = geotiff(pixels)
    with pytest.raises(BadOption, match=r"give tile, .* or tile=none"):
        model.segment(raster)
    assert model.segment(raster, tile="none").mask.shape == (64, 6000)
    assert model.segment(raster, roi=(0, 0, 600, 64)).instances is not None
    assert model.segment(pixels).mask.shape == (64, 6000)


def test_grid_does_not_click_nodata(tmp_path):
    model = segserve.load(prompted(tmp_path, lambda folder: sam.cone_decoder(folder, "b")))
    pixels = np.full((200, 200, 3), 99, np.uint8)
    pixels[:, :55] = 0  # The left cells' centres are at x = 50, and their discs reach the data.
    options = {"grid": 2, "min_score": 0, "min_stability": 0}
    found = model.segment(geotiff(pixels, nodata=0), **options).instances
    assert {each["prompt"] for each in found} == {1, 3}
    assert model.segment(geotiff(0 * pixels, nodata=0), **options).instances == []


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Segments the two discs, from a point on each."""
    monkeypatch.chdir(tmp_path)
    model = prompted(tmp_path, sam.colour_decoder)
    (tmp_path / "ortho.tif").write_bytes(geotiff(sam.two_discs()[0]))

    def run(red, green, ok=True):
        features = []
        for place, own in (((300, 200), red), ((120, 100), green)):
            point = {"type": "Point", "coordinates": UTM["transform"] @ place}
            features.append({"type": "Feature", "geometry": point} | own)
        layer = {"type": "FeatureCollection", "features": features}
        (tmp_path / "p.geojson").write_text(json.dumps(layer))
        options = ("--prompts", "p.geojson", "--output", "mask", "--format", "tiff")
        return segment("ortho.tif", "-o", "out", "--model", model, *options, ok=ok)

    return run


@pytest.mark.parametrize(
    ("red", "green"),
    [
        ({"class_id": 7}, {"class_id": 12}),
        ({"class": 7}, {"class": 12}),
        ({"class": "oak", "class_id": 7.0}, {"class": "elm", "class_id": 12.0}),
        ({"class": "oak", "category_id": "7"}, {"class": "elm", "category_id": "12"}),
    ],
)
def test_layer_keeps_its_class_ids_however_they_are_written(run, tmp_path, red, green):
    run({"properties": red}, {"properties": green})
    mask = opened((tmp_path / "out/ortho.tif").read_bytes())[0][0]
    assert (mask[200, 300], mask[100, 120]) == (7, 12)


def test_feature_with_no_geometry_is_named(run):
    assert "features[1] has no geometry" in run({}, {"geometry": None}, ok=False)


def test_point_whose_object_outgrows_the_limit_is_not_told_to_shrink_a_box(tmp_path):
    model = prompted(tmp_path, sam.colour_decoder)
    raster, layer = tmp_path / "field.tif", tmp_path / "p.geojson"
    raster.write_bytes(geotiff(np.full((600, 600, 3), 99, np.uint8)))
    point = {"type": "Point", "coordinates": UTM["transform"] @ (300, 300)}
    layer.write_text(json.dumps({"type": "Feature", "geometry": point}))
    options = ("--prompts", layer, "--output", "polygons", "--max-megapixels", 0.1)
    said = segment(raster, "-o", tmp_path / "out", "--model", model, *options, ok=False)
    assert "move its point, or give a box instead" in said
