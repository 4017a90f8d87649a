"""Sidecar files are read or refused by name, and longitudes come with their accuracy."""

import os
import time

import numpy as np
import pytest
import rasterio
import shapely
from affine import Affine
from PIL import Image
from pyproj import Transformer

import segserve
from parts.rasters import blobs, brightest_band, geotiff, opened, painted
from parts.server import refused
from segserve.errors import SegserveError
from segserve.imaging.geo.sidecars import files_of

IDS = blobs(30, 20)
IMAGE = painted(IDS)
WORLD = "2\r\n0.5\r\n0.25\r\n-2\r\n101.125\r\n199.25\r\n"
GRID = Affine(2, 0.25, 100, 0.5, -2, 200)
WKT = rasterio.CRS.from_epsg(32633).to_wkt(version="WKT1_ESRI")
PLACED = "<PAMDataset><GeoTransform>100, 2, 0.25, 200, 0.5, -2</GeoTransform>{}</PAMDataset>"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return segserve.load(brightest_band(tmp_path_factory.mktemp("model"), 3))


@pytest.fixture
def result(model, tmp_path):
    """A function that saves the image beside these files, and gives its mask and profile."""

    def of(image, sidecars, encoding="utf-8"):
        Image.fromarray(IMAGE).save(tmp_path / image)
        for name, text in sidecars.items():
            (tmp_path / name).write_bytes(text.encode(encoding))
        assert {path.name for path in files_of(tmp_path / image)} == set(sidecars)
        model.save(tmp_path / image, tmp_path / "out.tif")
        return opened((tmp_path / "out.tif").read_bytes())

    return of


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("image", "world", "projection"),
    [
        ("a.tif", "a.tfw", "a.prj"),
        ("a.tif", "A.tFw", "A.PRJ"),
        ("a.png", "a.pgw", "a.Prj"),
        ("a.png", "a.png.pgw", "a.png.prj"),
        ("a.jpeg", "a.jgw.txt", "a.prj.txt"),
        ("a.jp2", "a.j2w", "a.prj"),
        ("a.jpeg", "a.jpgw", "a.prj"),
        ("a.jpg", "a.jpegw", "a.prj"),
        ("a.tiff", "a.tifw", "a.prj"),
        ("a.jpg", "a.jgwx", "a.prj"),
    ],
)
def test_world_file_and_prj_are_read_as_people_save_them(
    result, image, world, projection, encoding
):
    _, profile = result(image, {world: WORLD.replace("0.5", "0,5"), projection: WKT}, encoding)
    assert profile["transform"] == GRID and profile["crs"].to_epsg() == 32633


@pytest.mark.parametrize("image", ["a.tif", "a.png"])
@pytest.mark.parametrize(
    "sidecars",
    [
        {"a.wld": WORLD.removesuffix("199.25\r\n")},
        {"a.wld": WORLD.replace("101.125", "east")},
        {"a.wld": "0\n" * 6},
        {"a.wld": ""},
        {"a.wld": WORLD.replace("101.125", "500 000.5")},
        {"a.wld": WORLD.replace("101.125", "500,000")},
        {"a.prj": "UTM 33", "a.wld": WORLD},
        {"a.tab": "!table"},
        {"a.RPB": "LINE_OFF"},
        {"{}.aux.xml": PLACED[:40]},
        {"{}.aux.xml": PLACED.replace(", -2", "")},
        {"{}.aux.xml": PLACED.format("<SRS>somewhere</SRS>")},
        {"{}.AUX.XML": PLACED},
        {"{}.msk": "not a TIFF"},
    ],
    ids=lambda sidecars: next(iter(sidecars)),
)
def test_a_sidecar_that_is_not_read_is_refused_by_name(result, image, sidecars):
    sidecars = {name.format(image): text for name, text in sidecars.items()}
    with pytest.raises(SegserveError, match=next(iter(sidecars))):
        result(image, sidecars)


def test_a_broken_world_file_stops_only_the_results_that_it_would_place(model, tmp_path):
    Image.fromarray(IMAGE).save(tmp_path / "a.png")
    (tmp_path / "a.pgw").symlink_to("gone")
    assert (model.segment(tmp_path / "a.png").mask == IDS).all()
    with pytest.raises(SegserveError, match=r"a\.pgw"):
        model.save(tmp_path / "a.png", tmp_path / "out.tif")


@pytest.mark.parametrize("image", ["a.tif", "a.jpg"])
def test_aux_xml_gives_the_place_before_a_world_file(result, image):
    sidecars = {f"{image}.aux.xml": PLACED.format(""), "a.wld": "1\n0\n0\n-1\n5\n5\n"}
    _, profile = result(image, sidecars)
    assert profile["transform"] == GRID


@pytest.mark.parametrize("image", ["a.tif", "a.png", "a.bmp"])
def test_aux_xml_alone_declares_nodata(model, tmp_path, image):
    Image.fromarray(IMAGE * (IDS > 0)[..., None]).save(tmp_path / image)
    band = '<PAMRasterBand band="1"><NoDataValue>0.0E+00</NoDataValue></PAMRasterBand>'
    (tmp_path / f"{image}.aux.xml").write_text(f"<PAMDataset>{band}</PAMDataset>")
    assert (model.segment(tmp_path / image).mask == np.where(IDS, IDS, 255)).all()


def test_images_whose_names_differ_in_case_keep_their_own_sidecars(tmp_path):
    for name in ("a.png", "A.png", "a.pgw"):
        (tmp_path / name).touch()
    assert files_of(tmp_path / "a.png") == [tmp_path / "a.pgw"]
    assert files_of(tmp_path / "A.png") == []


@pytest.mark.parametrize("quiet_seconds", [0, 2.1])
def test_a_large_folder_shows_a_new_or_removed_world_file_at_once(tmp_path, quiet_seconds):
    for name in ("a.png", *map(str, range(1100))):
        (tmp_path / name).touch()
    assert files_of(tmp_path / "a.png") == []
    time.sleep(quiet_seconds)  # The listing of a folder that has been quiet is kept.
    assert files_of(tmp_path / "a.png") == []
    for name in ("a.Pgw", "A.wLd", "a.PGW", "a.png.Aux.xml"):
        (tmp_path / name).touch()
        assert files_of(tmp_path / "a.png") == [tmp_path / name]
        (tmp_path / name).unlink()
        assert files_of(tmp_path / "a.png") == []


def test_a_huge_folder_that_results_go_into_is_not_listed_for_each_image(tmp_path, monkeypatch):
    (tmp_path / "IMG7.Pgw").touch()
    for number in range(5000):
        os.link(tmp_path / "IMG7.Pgw", tmp_path / f"img{number}.png")
    listed, scandir = [], os.scandir
    monkeypatch.setattr(os, "scandir", lambda path: listed.append(path) or scandir(path))
    monkeypatch.setattr(time, "monotonic", lambda: 1e9)
    for number in range(100):
        (tmp_path / f"img{number}.json").touch()
        wanted = [tmp_path / "IMG7.Pgw"] if number == 7 else []
        assert files_of(tmp_path / f"img{number}.png") == wanted
    assert len(listed) < 10
    (tmp_path / "img3.PGW").touch()
    assert files_of(tmp_path / "img3.png") == [tmp_path / "img3.PGW"]


AIRY = "+proj=tmerc +lat_0=49 +lon_0=-2 +k=0.9996012717 +x_0=400000 +y_0=-100000 +ellps=airy"
# The Ordnance Survey's worked example, on the National Grid and in degrees.
CAISTER = (651409.804, 313177.450)
CAISTER_DEGREES = (1 + 42 / 60 + 57.8663 / 3600, 52 + 39 / 60 + 28.8282 / 3600)


def in_degrees(server, crs, corner, output="regions"):
    grid = Affine(0.001, 0, corner[0], 0, -0.001, corner[1])
    file = geotiff(painted(np.zeros((2, 2), int)), crs=crs, transform=grid)
    return server.segment(file, "rgb", output=output, crs="wgs84")


@pytest.mark.parametrize(
    ("crs", "accuracy"),
    [
        ("EPSG:27700", 2),
        (f"{AIRY} +towgs84=446.4,-125.2,542.1,0.15,0.247,0.842,-20.49", None),
    ],
)
def test_longitudes_are_shifted_and_state_the_shifts_accuracy(server, crs, accuracy):
    reply = in_degrees(server, crs, CAISTER).json()
    assert reply["regions"][0]["centroid"] == pytest.approx(CAISTER_DEGREES, abs=6e-5)
    assert reply["accuracy"] == accuracy
    assert in_degrees(server, crs, CAISTER, "polygons").json()["accuracy"] == accuracy


@pytest.mark.parametrize(
    ("crs", "corner"),
    [
        ("EPSG:32633", (500_000, 5e6)),
        ("EPSG:32633", (1_200_000, -1000)),
        ("EPSG:32633+5773", (500_000, 5e6)),
        ("EPSG:3857", (1e6, 5e6)),
        ("EPSG:4326", (200, 10)),
    ],
)
def test_a_crs_on_wgs84_needs_no_shift(server, crs, corner):
    assert in_degrees(server, crs, corner).json()["accuracy"] == 0


@pytest.mark.parametrize(
    ("crs", "corner"), [(AIRY, CAISTER), ("EPSG:4277", (100, 10))], ids=["unnamed", "far from home"]
)
def test_a_datum_with_no_known_shift_is_refused(server, crs, corner):
    refused(in_degrees(server, crs, corner), 422, "invalid_option", "datum", "crs=source")


def polygons_in_degrees(server, ids, crs, grid):
    file = geotiff(painted(ids), crs=crs, transform=grid)
    features = server.result(file, "rgb", output="polygons", crs="wgs84")["features"]
    return [shapely.geometry.shape(feature["geometry"]) for feature in features]


@pytest.mark.parametrize(
    ("crs", "degrees"),
    [
        ("EPSG:26940", (180, 54)),  # GDAL changes to another shift in a part of this image.
        ("EPSG:28430", (180, 67)),
        ("EPSG:3460", (180, -16.8)),
        ("EPSG:3413", (180, 75)),
    ],
)
def test_a_region_that_is_cut_at_the_antimeridian_fits_its_neighbours(server, crs, degrees):
    x, y = Transformer.from_crs("EPSG:4326", crs, always_xy=True).transform(*degrees)
    ids = np.zeros((20, 40), int)
    ids[2:5, 1:4] = ids[16:19, 36:39] = ids[12:15, 10:30] = 1
    grid = Affine(50_000, 0, x - 1e6, 0, -50_000, y + 5e5)
    around, *islands = sorted(polygons_in_degrees(server, ids, crs, grid), key=lambda g: -g.area)
    assert around.is_valid and around.bounds[::2] == (-180, 180) and len(islands) == 3
    for island in islands:
        corners = shapely.points(shapely.get_coordinates(island))
        assert shapely.distance(corners, around.boundary).max() < 1e-9


@pytest.mark.parametrize(("crs", "pole"), [("EPSG:3413", 90), ("EPSG:3031", -90)])
def test_regions_round_a_pole_cover_each_longitude(server, crs, pole):
    ids = np.zeros((40, 40), int)
    ids[15:25, 15:25] = 1
    grid = Affine(10_000, 0, -200_000, 0, -10_000, 200_000)
    cap, band = sorted(polygons_in_degrees(server, ids, crs, grid), key=lambda g: g.area)
    longitudes = np.arange(-179.5, 180)
    for latitude, inside, outside in ((pole * 0.998, cap, band), (pole * 0.985, band, cap)):
        assert inside.is_valid and inside.geom_type == "Polygon"
        assert shapely.contains_xy(inside, longitudes, latitude).all()
        assert not shapely.contains_xy(outside, longitudes, latitude).any()
