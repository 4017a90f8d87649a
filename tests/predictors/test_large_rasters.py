"""Rasters that are read and written by window give what one pass in memory gives."""

import json
import subprocess
import sys

import numpy as np
import pytest
import rasterio
import shapely
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from skimage.measure import label

import segserve
from parts.graphs import UNSCALED, Net
from parts.pictures import clouds
from parts.rasters import UTM, blobs, brightest_band, geotiff, opened, painted, rasterised
from parts.server import refused
from segserve.errors import OverLimit
from segserve.predictors.semantic import predict, strips

WIDTH, HEIGHT = 700, 330
VALID = np.add(*np.indices((HEIGHT, WIDTH))) > 200
IDS = blobs(WIDTH, HEIGHT, cell=20)


@pytest.fixture(autouse=True)
def narrow_strips(monkeypatch):
    """A small raster then has three strips of four blocks."""
    monkeypatch.setattr(strips, "_USUAL_BYTES", 0)
    monkeypatch.setattr(strips, "_LEAST_WINDOWS", 1)
    monkeypatch.setattr(predict, "BLOCK_HEIGHT", 100)


def both_ways(folder, file, name, **options):
    """The result with a limit that only reading by window passes, and with the usual one."""
    (source := folder / "source.tif").write_bytes(file)

    def saved(**settings):
        model, steps = segserve.load(folder, **settings), []
        model.save(source, folder / name, lambda *step: steps.append(step), **options)
        return (folder / name).read_bytes(), steps

    (by_window, steps), (whole, at_once) = saved(max_megapixels=0.001), saved()
    assert steps == sorted(steps) and len(steps) > 4 and steps[-1][0] == steps[-1][1]
    assert at_once == steps[-1:]
    return by_window, whole


@pytest.mark.parametrize(
    ("serve", "options"),
    [
        ({}, {"tile": 96}),
        (
            {},
            {
                "tile": "128x80",
                "stride": 64,
                "blend": "smooth",
                "flip": "horizontal",
                "roi": "13,7,650,300",
            },
        ),
        ({}, {"tile": 128, "scales": "0.5,1"}),
        ({"resolution": 1.3, "tile": 48}, {}),
        ({"resolution": 0.4, "tile": 160}, {"range": "10,200"}),
    ],
    ids=str,
)
def test_scores_by_window_are_those_of_one_pass(tmp_path, serve, options):
    weights = np.random.default_rng(0).normal(size=(3, 3, 5, 5))
    Net().then("Conv", weights, pads=[2] * 4, strides=[2, 2]).enlarge().save(
        tmp_path, [UNSCALED], **serve
    )
    file = geotiff(clouds(WIDTH, HEIGHT), mask=VALID)
    (ours, profile), (theirs, whole) = map(
        opened, both_ways(tmp_path, file, "out.tif", output="probabilities", **options)
    )
    assert (
        np.allclose(ours, theirs, atol=1e-4, equal_nan=True)
        and profile["transform"] == whole["transform"]
    )


@pytest.mark.parametrize("connectivity", [4, 8])
@pytest.mark.parametrize("noisy", [False, True])
def test_polygons_that_cross_windows_come_out_whole(tmp_path, connectivity, noisy):
    ids = IDS.copy()
    if noisy:  # These lie on the borders of blocks.
        for part in (np.s_[96:104], np.s_[:, 252:260]):
            ids[part] = np.random.default_rng(0).integers(0, 3, ids[part].shape)
    brightest_band(tmp_path, 3)
    file, options = (
        geotiff(painted(ids) * VALID[..., None], nodata=0),
        {"tile": 128, "crs": "source", "connectivity": connectivity},
    )
    ours, theirs = map(json.loads, both_ways(tmp_path, file, "out.geojson", **options))
    wanted = np.where(VALID, ids, 255)
    assert (rasterised(ours, ids.shape, UTM["transform"]) == wanted).all()
    assert len(ours["features"]) == label(wanted, 255, connectivity=connectivity // 4).max()
    shapes = [
        [shapely.geometry.shape(f["geometry"]) for f in c["features"]] for c in (ours, theirs)
    ]
    assert shapely.is_valid(shapes[0]).all()
    assert sorted(shapely.to_wkt(shapely.normalize(shapes[0]))) == sorted(
        shapely.to_wkt(shapely.normalize(shapes[1]))
    )


def test_regions_and_min_area_span_windows(tmp_path):
    ids = np.zeros((HEIGHT, WIDTH), int)
    ids[50:250, 200:600], ids[98:102, 254:258], ids[90:110, 505:520], ids[298:302, 510:514] = (
        1,
        2,
        2,
        1,
    )
    brightest_band(tmp_path, 3)
    options = {"tile": 128, "min_area": 17}
    ours, theirs = (
        sorted(json.loads(text)["regions"], key=lambda region: region["pixels"])
        for text in both_ways(
            tmp_path, geotiff(painted(ids)), "out.json", output="regions", **options
        )
    )
    assert [r["pixels"] for r in ours] == [300, 79_700, 151_000] and ours == theirs
    ours, theirs = (
        opened(data)[0]
        for data in both_ways(tmp_path, geotiff(painted(ids)), "out.tif", classes="2", **options)
    )
    assert (ours == theirs).all() and ours.sum() == 300


def test_other_ways_keep_their_limits_and_name_this_one(serve, tmp_path):
    (source := tmp_path / "source.tif").write_bytes(geotiff(painted(IDS)))
    folder = brightest_band(tmp_path / "model", 3)
    reply = serve(folder, "--max-megapixels", 0.1).segment(
        source.read_bytes(), format="tiff", tile=128
    )
    refused(reply, 413, "image_too_large", "segserve segment")
    model = segserve.load(folder, max_megapixels=0.1)
    with pytest.raises(OverLimit, match="format=tiff"):
        model.save(source, tmp_path / "out.png", tile=128)
    assert (model.segment(source, roi="600,300,100,30").mask == IDS[300:, 600:]).all()


@pytest.mark.slow
def test_a_raster_wider_than_any_photo_needs_little_memory(tmp_path):
    width, height, patch = 70_000, 4000, painted(IDS).transpose(2, 0, 1)
    layout = {"tiled": True, "sparse_ok": True, "compress": "deflate", "nodata": 0}
    with rasterio.open(
        tmp_path / "a.tif", "w", "GTiff", width, height, 3, dtype="uint8", **UTM | layout
    ) as out:
        out.write(patch, window=((3000, 3000 + HEIGHT), (69_000, 69_000 + WIDTH)))
    command = [
        sys.executable,
        "-m",
        "segserve",
        "segment",
        "a.tif",
        "-o",
        "out",
        "--format",
        "tiff",
    ]
    command += ["--model", brightest_band(tmp_path / "model", 3)]
    # A child's peak starts at its parent's, so a small process stands between it and pytest.
    measure = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True);"
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    done = subprocess.run(
        [sys.executable, "-c", measure, *command], cwd=tmp_path, capture_output=True
    )
    assert done.returncode == 0 and b"100% done" in done.stderr and b"\r" not in done.stderr
    assert int(done.stdout.split()[-1]) < 700 << 10  # The samples alone are 840 MB.
    with rasterio.open(tmp_path / "out/a.tif") as result:
        part = result.read(1, window=((2999, 3000 + HEIGHT), (69_000, 69_000 + WIDTH)))
    assert (part[0] == 255).all() and (part[1:] == IDS).all()


@settings(max_examples=40, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    cell=st.sampled_from([2, 5, 20]),
    median=st.sampled_from([None, 5]),
    holes=st.booleans(),
    options=st.fixed_dictionaries(
        {"min_area": st.sampled_from([0, 9, 400]), "connectivity": st.sampled_from([4, 8])},
        optional={
            "classes": st.just("1,2"),
            "threshold": st.just(0.5),
            "roi": st.just("13,7,650,300"),
            "output": st.just("confidence"),
        },
    ),
)
def test_options_mean_by_window_what_they_mean_in_one_pass(tmp_path, cell, median, holes, options):
    brightest_band(tmp_path, 3)
    with (tmp_path / "deploy.yaml").open("a") as config:
        config.write(f"Segserve: {{postprocess: {{median: {median}}}}}" if median else "")
    if options.get("output"):
        options = {key: options[key] for key in options if key in ("output", "roi")}
    file = geotiff(clouds(WIDTH, HEIGHT, cell=cell), mask=VALID if holes else None)
    ours, theirs = both_ways(tmp_path, file, "out.tif", tile=128, **options)
    np.testing.assert_array_equal(opened(ours)[0], opened(theirs)[0])


def test_simplified_polygons_by_window_are_those_of_one_pass(tmp_path):
    brightest_band(tmp_path, 3)
    texts = both_ways(tmp_path, geotiff(painted(IDS)), "out.geojson", tile=128, simplify=2)
    ours, theirs = (
        sorted(shapely.to_wkt(shapely.normalize(shapely.from_geojson(t).geoms))) for t in texts
    )
    assert ours == theirs
