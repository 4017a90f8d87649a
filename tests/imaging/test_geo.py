"""Georeferenced rasters, checked by rasterio, by formulas and by GDAL's own programs."""

import json
import math
import os
import socket
import sqlite3
import subprocess

import cv2
import numpy as np
import onnx
import pytest
import rasterio
import shapely
import yaml
from affine import Affine
from PIL.TiffImagePlugin import ImageFileDirectory_v2
from rasterio import warp
from rasterio.rpc import RPC
from rasterio.transform import RPCTransformer

import segserve
from parts import PORTRAIT
from parts.graphs import UNSCALED, Net, many_classes, resize
from parts.inside import loaded
from parts.pictures import agreement, clouds, decode, encode
from parts.rasters import UTM, blobs, brightest_band, geotiff, opened, painted, rasterised
from parts.server import cli, refused
from segserve.errors import BadOption, ModelError, UnsupportedImage
from segserve.runtime.network import Network

IDS = blobs(150, 100)
IMAGE = painted(IDS)
FOOT = 1200 / 3937
_METRES_A_DEGREE = 111_229 * 78_847  # These are WGS 84's, north and east, at latitude 45.
GRIDS = {
    "utm": (UTM, 0.25),
    "south": ({"crs": "EPSG:32756", "transform": Affine(2, 0, 334_000, 0, -3, 6_252_000)}, 6),
    "turned": (UTM | {"transform": UTM["transform"] @ Affine.rotation(30)}, 0.25),
    "bottom up": (UTM | {"transform": Affine(1, 0, 500_000, 0, 1, 4_650_000)}, 1),
    "degrees": (
        {"crs": "EPSG:4326", "transform": Affine(1e-5, 0, 7, 0, -1e-5, 45)},
        1e-10 * _METRES_A_DEGREE,
    ),
    "feet": ({"crs": "EPSG:2263", "transform": Affine(2, 0, 990_000, 0, -2, 200_000)}, 4 * FOOT**2),
    # At latitude 60, Web Mercator doubles lengths.
    "mercator": ({"crs": "EPSG:3857", "transform": Affine(2, 0, 1e6, 0, -2, 8_399_738)}, 1.003),
    "no code": (
        {
            "crs": "+proj=laea +lat_0=50 +lon_0=9 +datum=WGS84",
            "transform": Affine(1, 0, 5, 0, -1, 9),
        },
        1,
    ),
}


@pytest.mark.parametrize("name", GRIDS)
def test_mask_and_polygons_lie_on_the_sources_grid(server, name):
    grid, pixel_area = GRIDS[name]
    file = geotiff(IMAGE, **grid)
    (mask,), profile = opened(server.segment(file, "rgb", format="tiff").content)
    assert (mask == IDS).all() and profile["transform"] == grid["transform"]
    assert profile["crs"] == opened(file)[1]["crs"]
    assert (profile["tiled"], profile["compress"], profile["nodata"]) == (True, "deflate", 255)
    assert profile["colors"][1] == (0, 128, 0, 255)

    placed = server.result(file, "rgb", output="polygons", crs="source")
    assert rasterio.CRS.from_user_input(placed["crs"]["properties"]["name"]) == profile["crs"]
    degrees = server.result(file, "rgb", output="polygons", crs="wgs84")
    assert "crs" not in degrees
    for feature in (*placed["features"], *degrees["features"]):
        shape, about = shapely.geometry.shape(feature["geometry"]), feature["properties"]
        assert shape.is_valid and shape.exterior.is_ccw
        assert about["area_m2"] == pytest.approx(pixel_area * about["pixels"], rel=2e-3)
    for feature in degrees["features"]:
        feature["geometry"] = warp.transform_geom("EPSG:4326", grid["crs"], feature["geometry"])
    for collection in (placed, degrees):
        assert (rasterised(collection, IDS.shape, grid["transform"]) == IDS).all()


def test_a_region_across_the_antimeridian_is_cut_there(server):
    file = geotiff(
        painted(np.zeros((20, 40), int)),
        crs="EPSG:32660",
        transform=Affine(1000, 0, 810_000, 0, -1000, 100_000),
    )
    (feature,) = server.result(file, "rgb", output="polygons", crs="wgs84")["features"]
    assert shapely.geometry.shape(feature["geometry"]).area == pytest.approx(800 / 111**2, rel=0.02)


def test_regions_are_placed_and_measured_on_the_ground(server):
    ids = np.zeros((40, 60), int)
    ids[10:14, 20:30] = 1
    options = {"output": "regions", "classes": "green", "crs": "source", "roi": "5,5,50,30"}
    (region,) = server.result(geotiff(painted(ids), **GRIDS["feet"][0]), "rgb", **options)[
        "regions"
    ]
    assert region["bbox"] == [990_040, 199_972, 20, 8] and region["centroid"] == [990_050, 199_976]
    measures = [region[key] for key in ("length", "length_m", "width_m", "area_m2")]
    assert measures == pytest.approx([10, 20 * FOOT, 8 * FOOT, 160 * FOOT**2], rel=1e-5)


VALID = np.add(*np.indices(IDS.shape)) > 60
NODATA = {
    "value": geotiff(IMAGE * VALID[..., None], nodata=0),
    "alpha": geotiff(
        np.dstack([IMAGE, 255 * VALID]).astype(np.uint8), alpha="yes", photometric="rgb"
    ),
    "mask": geotiff(IMAGE, mask=VALID),
    "palette": geotiff(
        np.where(VALID, IDS, np.uint8(9)),
        colormap=dict(enumerate(painted(np.arange(3)).tolist())),
        nodata=9,
    ),
    "nan": geotiff(np.where(VALID[..., None], IMAGE, np.nan).astype(np.float32)),
    "least float": geotiff(
        np.where(VALID[..., None], IMAGE, -3.4e38).astype(np.float32), nodata=-3.4e38
    ),
}


@pytest.mark.parametrize("kind", NODATA)
def test_nodata_is_declared_and_is_in_no_polygon_or_region(server, kind):
    def reply(**options):
        return server.segment(NODATA[kind], "rgb", range="0,255", **options)

    wanted = np.where(VALID, IDS, 255)
    assert (opened(reply(format="tiff").content)[0][0] == wanted).all()
    scores, profile = opened(reply(format="tiff", output="probabilities").content)
    assert (np.isnan(scores) == ~VALID).all() and math.isnan(profile["nodata"])
    assert profile["names"] == ("red", "green", "blue") and (scores.argmax(0) == IDS)[VALID].all()
    polygons = reply(output="polygons", crs="source").json()
    assert (rasterised(polygons, IDS.shape, UTM["transform"]) == wanted).all()
    regions = reply(output="regions", crs="wgs84", min_area=20).json()["regions"]
    assert sum(region["pixels"] for region in regions) == VALID.sum()
    assert reply(output="polygons").json() == polygons
    assert (rasterised(reply(output="polygons", crs="pixels").json(), IDS.shape) == wanted).all()
    assert (decode(reply().content) == wanted).all()
    assert sum(item["pixels"] for item in reply(format="json").json()["classes"]) == VALID.sum()
    for options in ({"opacity": 0}, {"opacity": 1}):
        overlays = decode(reply(output="overlay", **options).content)[~VALID]
        assert (overlays == decode(reply(output="overlay").content)[~VALID]).all()


def test_a_pixel_with_one_band_at_the_nodata_value_has_data(server):
    file = geotiff(IMAGE - 20, nodata=0)
    assert (opened(server.segment(file, "rgb", format="tiff").content)[0][0] == IDS).all()


def test_infrared_stored_as_alpha_is_no_mask_for_a_model_that_takes_it(tmp_path):
    file = geotiff(np.dstack([IMAGE, 0 * IDS]), alpha="yes", photometric="rgb")
    segserve.load(brightest_band(tmp_path, 4)).save(file, tmp_path / "out.tif")
    assert (opened((tmp_path / "out.tif").read_bytes())[0][0] == IDS).all()


def test_no_class_is_taken_for_nodata(server, tmp_path):
    (union,), _ = opened(
        server.segment(NODATA["mask"], "rgb", format="tiff", classes="green,blue").content
    )
    assert (union == np.where(VALID, IDS > 0, 255)).all()
    planes, _ = opened(server.segment(NODATA["mask"], "multi", format="tiff").content)
    assert (planes == np.where(VALID, IMAGE.transpose(2, 0, 1) > 127, 255)).all()
    segserve.load(many_classes(256).save(tmp_path)).save(NODATA["mask"], tmp_path / "out.tif")
    (wide,), profile = opened((tmp_path / "out.tif").read_bytes())
    assert profile["nodata"] == 65_535 and ((wide == 65_535) == ~VALID).all()


def test_windows_that_hold_only_nodata_are_not_run(tmp_path, monkeypatch):
    model, runs, run = segserve.load(brightest_band(tmp_path, 3)), [], Network.run
    monkeypatch.setattr(
        Network, "run", lambda *given, **named: runs.append(1) or run(*given, **named)
    )
    valid = np.zeros(IDS.shape, bool)
    valid[:10, :30] = True
    model.save(geotiff(IMAGE, mask=valid), tmp_path / "out.tif", tile=25, stride=25)
    assert len(runs) == 2
    assert (opened((tmp_path / "out.tif").read_bytes())[0][0] == np.where(valid, IDS, 255)).all()


def test_roi_and_size_move_and_scale_the_transform(server):
    file = geotiff(IMAGE)
    (mask,), profile = opened(server.segment(file, "rgb", format="tiff", roi="10,20,50,40").content)
    assert (mask == IDS[20:60, 10:60]).all()
    assert profile["transform"] == Affine(0.5, 0, 500_005, 0, -0.5, 4_649_990)
    _, small = opened(server.segment(file, "portrait", format="tiff", size="model").content)
    assert small["transform"] @ (small["width"], small["height"]) == pytest.approx(
        (500_075, 4_649_950)
    )


def test_a_photo_gets_a_plain_tiff_and_no_crs(server):
    (mask,), profile = opened(server.segment(encode(IMAGE), "rgb", format="tiff").content)
    assert (mask == IDS).all() and profile["crs"] is None
    for file in (
        encode(IMAGE),
        encode(IMAGE, "TIFF"),
        geotiff(IMAGE, crs=None),
        geotiff(IMAGE, transform=None),
    ):
        refused(
            server.segment(file, "rgb", output="polygons", crs="source"),
            422,
            "invalid_option",
            "crs=pixels",
        )


def edges():
    """Class 1 is where red rises by over 10 from one pixel to the next, so scale matters."""
    weights = np.zeros((2, 3, 1, 3))
    weights[1, 0, 0] = [-0.5, 0, 0.5]
    return Net().then("Conv", weights, [10 / 255, 0], pads=[0, 1, 0, 1])


@pytest.mark.parametrize("name", ["utm", "turned", "feet", "mercator", "degrees"])
@pytest.mark.parametrize("factor", [0.5, 3])
def test_resolution_shows_the_network_its_own_scale(tmp_path, name, factor):
    grid, pixel_area = GRIDS[name]
    width = 0.78847 if name == "degrees" else pixel_area**0.5
    model = segserve.load(edges().save(tmp_path, [UNSCALED], resolution=factor * width))
    for step, wanted in ((9, 0), (11, 1)):
        ramp = np.broadcast_to(
            np.arange(0, 600, dtype=np.float32)[:, None] * step / factor, (30, 600, 3)
        )
        options = {"range": (0, 255), "roi": (0, 0, int(21 * factor + 0.5), 30)}
        mask = model.segment(geotiff(ramp, **grid), **options).mask
        assert mask.shape == (30, options["roi"][2]) and mask[15, mask.shape[1] // 2] == wanted


def test_shrinking_averages_the_pixels_and_is_not_undone_by_a_resize(tmp_path):
    image = clouds(240, 160, cell=2)
    model = segserve.load(brightest_band(tmp_path, 3, [resize(16, 16), UNSCALED], resolution=2))
    small = cv2.resize(image.astype(np.float32), (60, 40), interpolation=cv2.INTER_AREA)
    assert (
        agreement(model.segment(geotiff(image)).mask, cv2.resize(small, (240, 160)).argmax(2))
        > 0.999
    )
    with pytest.raises(BadOption, match="pixel_size=2"):
        model.segment(image)
    assert (model.segment(image, pixel_size=0.5).mask == model.segment(geotiff(image)).mask).all()
    with pytest.raises(BadOption, match="which is in metres"):
        model.segment(geotiff(image, transform=Affine(300, 0, 500_000, 0, -300, 4_000_000)))


def deepness(folder, net, **metadata):
    model = net.model()
    onnx.helper.set_model_props(
        model, {k: json.dumps(v) for k, v in ({"model_type": "Segmentor"} | metadata).items()}
    )
    folder.mkdir(exist_ok=True)
    onnx.save(model, folder / "model.onnx")
    return folder


@pytest.mark.slow
def test_deepness_metadata_gives_the_whole_config_and_export_spells_it(tmp_path):
    mean, std = [0.1, 0.5, 0.2], [0.5, 1, 2]
    names = {"0": "field", "1": "roof", "2": "road"}
    folder = deepness(
        tmp_path / "a",
        Net((1, 3, 64, 64)).mix(),
        class_names=names,
        standardization_mean=mean,
        standardization_std=std,
        resolution=50,
        tiles_size=64,
        tiles_overlap=25,
    )
    cli("export", folder, "-o", tmp_path / "b", "--output-op", "none")
    cli("add", folder / "model.onnx", "--store", tmp_path, "--name", "c")
    for name in "abc":
        about = json.loads(cli("inspect", tmp_path / name, "--json").stdout)["serving"]
        assert (about["tile"], about["resolution"], about["classes"][1]["name"]) == (
            [64, 64],
            0.5,
            "roof",
        )
        for image in (clouds(150, 100), clouds(40, 30)):  # The second is smaller than a tile.
            wanted = ((image / 255 - mean) / std).argmax(2)
            assert (
                agreement(segserve.load(tmp_path / name).segment(geotiff(image)).mask, wanted)
                > 0.999
            )
    assert yaml.safe_load((tmp_path / "b/serve.yaml").read_text())["stride"] == [48, 48]


@pytest.mark.parametrize("classes", [1, 2, 3])
@pytest.mark.parametrize("activated", [False, True])
def test_deepness_threshold_zeroes_the_graphs_own_output(tmp_path, classes, activated):
    image = clouds(60, 40)
    net, raw = (
        Net().mix(4 * np.eye(3)[:classes], [-1.5] * classes),
        image[..., :classes] / 255 * 4 - 1.5,
    )
    if activated and classes == 1:
        net, raw = net.then("Sigmoid"), 1 / (1 + np.exp(-raw))
    elif activated:
        net, raw = net.softmax(), np.exp(raw) / np.exp(raw).sum(2, keepdims=True)
    kept = np.where(raw < 0.7, 0, raw)
    wanted = kept[..., 0] > 0 if classes == 1 else kept.argmax(2)
    assert (
        segserve.load(deepness(tmp_path, net, seg_thresh=0.7)).segment(image).mask == wanted
    ).all()


def test_deepness_divides_any_depth_by_255_and_only_segments(tmp_path):
    net = Net((1, 4, None, None)).mix([[0] * 4, [0, 0, 0, 1]], [3000 / 255, 0])
    image = np.random.default_rng(0).integers(2000, 4000, (20, 30, 4), np.uint16) | 1
    assert (
        segserve.load(deepness(tmp_path, net)).segment(geotiff(image)).mask
        == (image[..., 3] > 3000)
    ).all()
    with pytest.raises(UnsupportedImage, match="range=0,4095"):
        segserve.load(deepness(tmp_path, Net().mix())).segment(image[..., :3])
    with pytest.raises(ModelError, match="Detector"):
        segserve.load(deepness(tmp_path, net, model_type="Detector"))


def test_an_upload_makes_gdal_open_nothing_else(server, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"/vsicurl/http://127.0.0.1:{listener.getsockname()[1]}/a.tif"
        (secret := tmp_path / "secret.tif").write_bytes(geotiff(IMAGE))
        for name in (url, secret):
            vrt = (
                '<VRTDataset rasterXSize="9" rasterYSize="9"><VRTRasterBand band="1"><SimpleSource>'
                f"<SourceFilename>{name}</SourceFilename></SimpleSource></VRTRasterBand></VRTDataset>"
            )
            refused(server.segment(vrt.encode(), "rgb", format="tiff"), 415, "not_an_image")
            refused(
                server.segment(b"II*\0" + vrt.encode(), "rgb", format="tiff"), 422, "damaged_image"
            )
            overviews = geotiff(IMAGE, tags={"ns": "OVERVIEWS", "OVERVIEW_FILE": str(name)})
            refused(
                server.segment(overviews, "rgb", format="tiff"),
                422,
                "unsupported_image",
                "another file",
            )
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


def with_wkt(wkt, kind):
    """ESRI's way to give any CRS, as a citation whose characters have this TIFF type."""
    text, tags = f"ESRI PE String = {wkt}|", ImageFileDirectory_v2()
    tags.tagtype.update({33550: 12, 33922: 12, 34735: 3, 34737: kind})
    tags[33550], tags[33922] = (1.0, 1.0, 0.0), (0.0, 0.0, 0.0, 5e5, 4e6, 0.0)
    tags[34735] = (1, 1, 0, 3, 1024, 0, 1, 32767, 1025, 0, 1, 1, 3073, 34737, len(text), 0)
    tags[34737] = text if kind == 2 else tuple(text.encode())
    return encode(IMAGE, "TIFF", tiffinfo=tags)


@pytest.mark.parametrize("kind", [2, 3], ids=["ascii", "short"])
def test_a_grid_that_an_uploads_crs_names_is_never_opened(serve, tmp_path, kind):
    server = serve(brightest_band(tmp_path / "road", 3))
    os.mkfifo(pipe := tmp_path / "grid")  # Whoever opens it waits for ever.
    plain = rasterio.CRS.from_epsg(26715).to_wkt(version="WKT1_ESRI")
    assert server.segment(with_wkt(plain, kind), output="polygons", crs="wgs84").status_code == 200
    for wkt in (
        plain.replace("]],PRIMEM", f'],EXTENSION["PROJ4_GRIDS","{pipe}"]],PRIMEM'),
        f'{plain[:-1]},EXTENSION["PROJ4","+proj=utm +zone=15 +nadgrids = {pipe} +wktext"]]',
        f'{plain[:-1]},EXTENSION["PROJ4","+init={pipe}:1 +wktext"]]',
    ):
        reply = server.segment(with_wkt(wkt, kind), output="polygons", crs="wgs84")
        refused(reply, 422, "unsupported_image", "another file")


def test_a_local_tiff_may_have_a_world_file(tmp_path):
    (tmp_path / "a.tif").write_bytes(encode(IMAGE, "TIFF"))
    (tmp_path / "a.tfw").write_text("2\n0\n0\n-2\n101\n199\n")
    segserve.load(brightest_band(tmp_path, 3)).save(tmp_path / "a.tif", tmp_path / "out.tif")
    assert opened((tmp_path / "out.tif").read_bytes())[1]["transform"] == Affine(
        2, 0, 100, 0, -2, 200
    )


@pytest.mark.tools
@pytest.mark.parametrize("name", ["south", "degrees", "no code"])
def test_ogr2ogr_keeps_each_features_class_and_place(server, tmp_path, name):
    grid = GRIDS[name][0]
    reply = server.segment(geotiff(IMAGE, **grid), "rgb", output="polygons", crs="source")
    (tmp_path / "a.geojson").write_bytes(reply.content)
    for command in (["a.gpkg", "a.geojson"], ["-t_srs", "EPSG:4326", "b.geojson", "a.gpkg"]):
        done = subprocess.run(["ogr2ogr", *command], cwd=tmp_path, capture_output=True, check=True)
        # A GeoPackage has no lists, so it keeps the colour as text.
        assert all(b"field color" in line for line in done.stderr.splitlines())
    rows = sqlite3.connect(tmp_path / "a.gpkg").execute("select class_id, pixels from a").fetchall()
    ours = [f["properties"] for f in reply.json()["features"]]
    assert rows == [(p["class_id"], p["pixels"]) for p in ours]
    theirs = shapely.from_geojson((tmp_path / "b.geojson").read_text())
    bounds = warp.transform_bounds(
        grid["crs"], "EPSG:4326", *rasterio.transform.array_bounds(*IDS.shape, grid["transform"])
    )
    assert theirs.bounds == pytest.approx(bounds, abs=1e-6)


@pytest.mark.outside
def test_real_architecture_with_deepness_metadata_is_served_untouched(outside):
    folder = outside / "exporters/meta-deepness"
    model = segserve.load(folder)
    mask = model.segment(
        PORTRAIT / "astronaut.jpg", pixel_size=loaded(folder).manifest.serve.resolution
    ).mask
    assert agreement(mask, decode((folder / "expected.png").read_bytes())) >= 0.9995


@pytest.mark.outside
def test_other_peoples_rasters_keep_their_grid(server, outside):
    files = sorted((outside / "rasters").glob("*.tif"))
    assert len(files) >= 7
    for file in files:
        with rasterio.open(file) as source:
            (mask,), profile = opened(
                server.segment(file.read_bytes(), "rgb", format="tiff").content
            )
            assert (profile["crs"], profile["transform"]) == (source.crs, source.transform)
            assert ((mask != 255) == source.read_masks()[:3].any(axis=0)).all(), file
            options = {} if source.crs else {"crs": "pixels"}
            polygons = server.result(file.read_bytes(), "rgb", output="polygons", **options)
            assert (
                rasterised(polygons, mask.shape, source.crs and source.transform) == mask
            ).all(), file


def test_server_downloads_no_datum_grid(serve, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        endpoint = f"http://127.0.0.1:{listener.getsockname()[1]}"
        network = {"PROJ_NETWORK": "ON", "PROJ_NETWORK_ENDPOINT": endpoint}
        server = serve(brightest_band(tmp_path, 3), env=network)
        nad27 = geotiff(IMAGE, crs="EPSG:26715")
        reply = server.segment(nad27, output="polygons", crs="wgs84")
        with pytest.raises(BlockingIOError):
            listener.accept()
    longitude, latitude = shapely.geometry.shape(reply.json()["features"][0]["geometry"]).bounds[:2]
    assert (longitude, latitude) == pytest.approx((-93, 42), abs=0.01)


@pytest.mark.parametrize(
    ("options", "rows", "columns"),
    [({"roi": "8,12,40,30"}, [12, 42], [8, 48]), ({"size": "model"}, [0, 60], [0, 80])],
)
def test_a_satellite_images_result_keeps_its_place_on_the_ground(tmp_path, options, rows, columns):
    one, none = [1.0] + [0.0] * 19, [0.0] * 20
    camera = RPC(
        height_off=0,
        height_scale=1,
        lat_off=48,
        lat_scale=0.01,
        long_off=11,
        long_scale=0.01,
        line_off=30,
        line_scale=30,
        samp_off=40,
        samp_scale=40,
        line_den_coeff=one,
        samp_den_coeff=one,
        line_num_coeff=[0, 0, -1, *none[3:]],
        samp_num_coeff=[0, 1, *none[2:]],
    )
    image = geotiff(clouds(80, 60), crs=None, transform=None, rpcs=camera)
    model = segserve.load(Net().mix().save(tmp_path / "m", [resize(20, 10), UNSCALED]))
    model.save(image, tmp_path / "a.tif", **options)
    with rasterio.open(tmp_path / "a.tif") as result, RPCTransformer(result.rpcs) as ours:
        assert result.shape != (60, 80)
        corners = ours.xy([0, result.height], [0, result.width], offset="ul")
    with RPCTransformer(camera) as theirs:
        assert np.allclose(corners, theirs.xy(rows, columns, offset="ul"), rtol=0, atol=1e-7)
