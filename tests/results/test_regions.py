"""`output=regions`, `min_area`, `connectivity`, `simplify` and `roi`."""

import numpy as np
import pytest
import shapely
from hypothesis import given, settings
from hypothesis import strategies as st
from rasterio import features
from skimage.measure import label, regionprops

import segserve
from parts.graphs import Net
from parts.pictures import clouds, encode
from parts.rasters import blobs, painted, rasterised
from parts.server import refused
from segserve.results.vectors import keyhole

MASKS = st.builds(
    blobs, st.integers(1, 40), st.integers(1, 40), cell=st.integers(1, 8), seed=st.integers(0, 999)
)
CONNECTIVITY = st.sampled_from([4, 8])


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return segserve.load(Net().mix().save(tmp_path_factory.mktemp("rgb")))


def shapes_of(result):
    return np.array([shapely.geometry.shape(f["geometry"]) for f in result.polygons["features"]])


@settings(max_examples=25)
@given(MASKS, CONNECTIVITY)
def test_regions_equal_scikit_images(model, ids, connectivity):
    image = painted(ids) + np.random.default_rng(0).integers(0, 30, (*ids.shape, 3), np.uint8)
    ours = model.segment(image, output="regions", connectivity=connectivity).regions["regions"]
    scores = model.segment(image, output="confidence").confidence
    theirs = regionprops(label(ids + 1, connectivity=connectivity // 4), scores)
    theirs.sort(key=lambda region: ids[tuple(region.coords[0])])
    for found, wanted in zip(ours, theirs, strict=True):
        top, left, bottom, right = wanted.bbox
        assert (found["class_id"], found["pixels"]) == (ids[tuple(wanted.coords[0])], wanted.area)
        assert found["bbox"] == [left, top, right - left, bottom - top]
        assert found["centroid"] == pytest.approx(wanted.centroid[::-1])
        assert found["score"] == pytest.approx(wanted.intensity_mean, abs=2e-5)
        corners = (wanted.coords[:, None] + [[0, 0], [0, 1], [1, 0], [1, 1]]).reshape(-1, 2)
        box = shapely.oriented_envelope(shapely.multipoints(corners))
        assert found["length"] * found["width"] == pytest.approx(box.area, rel=2e-3)
        assert found["length"] >= found["width"]


def test_a_diagonal_scratch_is_one_defect(server):
    file, options = (
        encode(painted(np.eye(181, dtype=int))),
        {"output": "regions", "classes": "green"},
    )
    assert len(server.result(file, "rgb", **options)["regions"]) == 181
    (scratch,) = server.result(file, "rgb", connectivity=8, min_area=100, **options)["regions"]
    assert (scratch["length"], scratch["width"]) == pytest.approx((181 * 2**0.5, 2**0.5), abs=1e-2)
    assert server.result(file, "rgb", min_area=2, **options)["regions"] == []


@settings(max_examples=25)
@given(MASKS, CONNECTIVITY)
def test_polygons_of_either_connectivity_are_valid_and_draw_back(model, ids, connectivity):
    result = model.segment(painted(ids), output="polygons", connectivity=connectivity)
    assert shapely.is_valid(shapes_of(result)).all()
    assert len(shapes_of(result)) == label(ids + 1, connectivity=connectivity // 4).max()
    assert (rasterised(result.polygons, ids.shape) == ids).all()


@settings(max_examples=40)
@given(MASKS, CONNECTIVITY, st.sampled_from([0.5, 1, 2, 5, 100]))
def test_simplified_polygons_are_valid_and_stray_no_further_than_asked(
    model, ids, connectivity, most
):
    exact, fewer = (
        shapes_of(
            model.segment(painted(ids), output="polygons", connectivity=connectivity, simplify=s)
        )
        for s in (0, most)
    )
    assert shapely.is_valid(fewer).all() and not shapely.is_empty(fewer).any()
    strayed = shapely.hausdorff_distance(shapely.boundary(exact), shapely.boundary(fewer))
    assert strayed.max() <= most + 1e-9


def test_simplify_takes_most_corners_off_a_disc(model):
    disc = np.hypot(*(np.indices((200, 200)) - 100)) < 80
    result = model.segment(painted(disc.astype(int)), output="polygons", classes="1", simplify=1)
    assert shapely.get_num_coordinates(shapes_of(result)) < 50
    assert ((rasterised(result.polygons, disc.shape) == 1) != disc).sum() < 0.02 * disc.sum()


@settings(max_examples=25)
@given(MASKS, CONNECTIVITY, st.integers(2, 60))
def test_min_area_leaves_no_small_region_and_changes_no_large_one(model, ids, connectivity, least):
    mask = model.segment(painted(ids), min_area=least, connectivity=connectivity).mask
    before, after = (label(m + 1, connectivity=connectivity // 4) for m in (ids, mask))
    assert after.max() == 1 or np.bincount(after.ravel())[1:].min() >= least
    assert (mask == ids)[np.bincount(before.ravel())[before] >= least].all()


@pytest.mark.parametrize("connectivity", [4, 8])
def test_a_small_region_takes_its_largest_neighbours_class_as_in_gdal(model, connectivity):
    ids = blobs(300, 200, cell=14)
    ids[::17, ::13] = (ids[::17, ::13] + 1) % 3
    mask = model.segment(painted(ids), min_area=12, connectivity=connectivity).mask
    assert (mask != ids).sum() > 200 and (
        mask == features.sieve(ids, 12, connectivity=connectivity)
    ).all()


def test_min_area_holds_in_every_output_that_has_labels(server):
    clean = np.zeros((30, 40), int)
    clean[5:25, 10:30] = 1
    specked = clean.copy()
    specked[1, 1], specked[10:12, 15:17] = 1, 2
    images = [painted(ids) for ids in (specked, clean)]
    for model, options in [
        ("rgb", {"format": "npy"}),
        ("rgb", {"classes": "green"}),
        ("rgb", {"format": "json"}),
        ("rgb", {"output": "overlay", "opacity": 1}),
        ("rgb", {"output": "polygons"}),
        ("labels", {}),
        ("multi", {"format": "npy"}),
    ]:
        assert np.array_equal(
            server.result(encode(images[0]), model, min_area=5, **options),
            server.result(encode(images[1]), model, **options),
        )
    cutout = server.result(encode(images[0]), "rgb", output="cutout", threshold=0.5, min_area=5)
    assert (cutout[..., 3] == 255 * clean).all()


def test_score_is_the_mean_probability_of_the_class_even_after_min_area(tmp_path):
    model, image = segserve.load(Net().mix([[3, 0, 0]]).save(tmp_path)), clouds(60, 40, cell=4)
    result = model.segment(image, output="regions", min_area=30, threshold=0.6)
    scores = model.segment(image, output="probabilities").probabilities
    wanted = [
        r.intensity_mean
        for i in (0, 1)
        for r in regionprops(label(result.mask == i, connectivity=1), scores[i])
    ]
    assert [r["score"] for r in result.regions["regions"]] == pytest.approx(wanted, abs=2e-5)


def test_only_a_graph_with_scores_gives_a_score(server):
    file = encode(painted(blobs(20, 20)))
    assert "score" not in server.result(file, "labels", output="regions")["regions"][0]
    for region in server.result(file, "multi", output="regions")["regions"]:
        assert region["score"] == pytest.approx(1 / (1 + np.exp(-4 * (220 / 127.5 - 1))), abs=1e-4)


def test_roi_crops_arrays_and_keeps_the_sources_coordinates(server):
    ids = np.zeros((60, 80), int)
    ids[30:40, 20:50] = 1
    file, roi = encode(painted(ids)), {"roi": "10,25,30,20"}
    assert (server.result(file, "rgb", **roi) == ids[25:45, 10:40]).all()
    assert (
        server.result(file, "rgb", output="overlay", opacity=0, **roi) == painted(ids)[25:45, 10:40]
    ).all()
    green = roi | {"classes": "green"}
    assert server.result(file, "rgb", format="json", **green)["classes"][0]["bbox"] == [
        20,
        30,
        20,
        10,
    ]
    (region,) = server.result(file, "rgb", output="regions", **green)["regions"]
    assert (region["bbox"], region["centroid"]) == ([20, 30, 20, 10], [29.5, 34.5])
    (feature,) = server.result(file, "rgb", output="polygons", **green)["features"]
    assert shapely.geometry.shape(feature["geometry"]).bounds == (20, 30, 40, 40)
    cropped = server.result(
        encode(clouds(300, 200)[50:150, 20:220]), "portrait", output="confidence"
    )
    assert (
        server.result(
            encode(clouds(300, 200)), "portrait", output="confidence", roi="20,50,200,100"
        )
        == cropped
    ).all()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"roi": "0,0,33,8"}, "32x24"),
        ({"roi": "0,0,0,8"}, "at least 1"),
        ({"roi": "-1,0,8,8"}, "x,y,width,height"),
        ({"roi": "0,0,8,8", "size": "model"}, "size=model"),
        ({"min_area": 5, "output": "probabilities"}, "has none"),
        ({"min_area": 5, "output": "cutout"}, "threshold"),
        ({"connectivity": 8}, "min_area"),
        ({"connectivity": 6}, "4 or 8"),
        ({"simplify": 1, "output": "regions"}, "output=polygons"),
        ({"crs": "wgs84", "output": "polygons"}, "crs=pixels"),
        ({"background": "white"}, "output=cutout"),
        ({"background": "whit", "output": "cutout"}, "CSS"),
        ({"background": "#fff8", "output": "cutout"}, "opaque"),
        ({"opacity": 0.5, "output": "cutout"}, "output=overlay"),
        ({"format": "jpeg"}, "png or json"),
        ({"format": "jpeg", "output": "cutout"}, "background"),
        ({"format": "tiff", "output": "overlay"}, "png or jpeg"),
        ({"encoding": "array", "output": "regions"}, "encoding"),
    ],
    ids=str,
)
def test_an_option_that_cannot_apply_is_refused_with_the_reason(server, options, words):
    refused(server.segment(encode(clouds(32, 24)), "rgb", **options), 422, "invalid_option", words)


def test_parts_that_are_joined_into_one_ring_keep_their_area():
    squares = [shapely.box(0, 0, 4, 4), shapely.box(9, 1, 11, 3), shapely.box(2, 8, 5, 11)]
    ring = keyhole.joined([np.array(square.exterior.coords) for square in squares])
    assert np.array_equal(ring[0], ring[-1])
    filled = shapely.make_valid(shapely.Polygon(ring)).buffer(0)
    assert filled.symmetric_difference(shapely.union_all(squares)).area == 0
