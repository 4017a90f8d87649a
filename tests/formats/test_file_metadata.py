"""What a file says of its pages, its place and its print size is used, or the request is refused."""

import io

import numpy as np
import pytest
import rasterio
import tifffile
from PIL import Image
from rasterio.control import GroundControlPoint

import segserve
from parts.graphs import Net
from parts.pictures import encode
from parts.rasters import UTM, blobs, geotiff, painted
from parts.server import refused
from segserve.errors import BadOption
from segserve.imaging.io.jpeg2000 import OPENCV_READS_JPEG2000

PAGES = [blobs(60, 40, seed=seed) for seed in range(3)]
IMAGE = painted(PAGES[0])


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return segserve.load(Net().mix().save(tmp_path_factory.mktemp("m")))


def stack(*pages, **tags):
    with tifffile.TiffWriter(file := io.BytesIO()) as writer:
        for index, page in enumerate(pages):
            writer.write(page, photometric="rgb", metadata=None, **tags if index else {})
    return file.getvalue()


def test_a_stack_needs_page(server):
    file = stack(*map(painted, PAGES))
    reply = server.segment(file, "rgb")
    assert reply.status_code == 422 and "page=3" in reply.text
    for number, ids in enumerate(PAGES, 1):
        assert (server.result(file, "rgb", page=number) == ids).all()
    refused(server.segment(file, "rgb", page=4), 422, "invalid_option", "page")


@pytest.mark.parametrize("tags", [{"subfiletype": 1}, {}], ids=["overview", "thumbnail"])
def test_overviews_and_thumbnails_are_not_pages(model, tags):
    assert (model.segment(stack(IMAGE, IMAGE[::4, ::4], **tags)).mask == PAGES[0]).all()


@pytest.mark.parametrize("small", [[IMAGE[:9, :20]], [IMAGE[::4, ::4]] * 2], ids=["shape", "twice"])
def test_small_pages_that_are_no_copies_are_pages(model, small):
    with pytest.raises(segserve.SegserveError, match="page="):
        model.segment(stack(*small, IMAGE))


@pytest.mark.parametrize(
    ("name", "world"), [("a.png", "a.pgw"), ("a.jpg", "a.wld"), ("a.tif", "a.tfw")]
)
def test_world_file_places_the_result(model, tmp_path, name, world):
    Image.fromarray(IMAGE).save(tmp_path / name)
    # A world file gives the centre of the first pixel.
    (tmp_path / world).write_text("0.5\n0\n0\n-0.5\n500000.25\n4649999.75\n")
    (tmp_path / "a.prj").write_text(rasterio.CRS.from_epsg(32633).to_wkt())
    model.save(tmp_path / name, tmp_path / "out.tif")
    with rasterio.open(tmp_path / "out.tif") as result:
        assert (result.transform, result.crs) == (UTM["transform"], UTM["crs"])


def test_control_points_reach_a_tiff_and_refuse_polygons_on_a_map(model, tmp_path):
    corners = [(0, 0), (0, 60), (40, 0)]
    points = [GroundControlPoint(row, col, 10 + col / 1e3, 50 - row / 1e3) for row, col in corners]
    file = geotiff(IMAGE, gcps=points, crs="EPSG:4326", transform=None)
    model.save(file, tmp_path / "out.tif", roi="10,5,30,30")
    with rasterio.open(tmp_path / "out.tif") as result:
        assert [(p.row + 5, p.col + 10, p.x) for p in result.gcps[0]] == [
            (p.row, p.col, p.x) for p in points
        ]
    with pytest.raises(BadOption, match="gdalwarp"):
        model.save(file, tmp_path / "out.geojson")


@pytest.mark.parametrize("form", ["PNG", "JPEG", "TIFF"])
@pytest.mark.parametrize("options", [{}, {"output": "cutout"}, {"format": "tiff"}], ids=str)
def test_print_size_is_kept(server, form, options):
    reply = server.segment(encode(IMAGE, form, dpi=(300, 150)), "rgb", **options)
    assert Image.open(io.BytesIO(reply.content)).info["dpi"] == pytest.approx((300, 150), abs=0.1)


def test_white_is_zero_is_shown_to_the_model_as_a_viewer_shows_it(model):
    samples = np.tile(np.arange(0, 256, 4, dtype=np.uint8), (8, 1))
    tifffile.imwrite(file := io.BytesIO(), samples, photometric="miniswhite")
    shown = model.segment(file.getvalue(), output="overlay", opacity=0).overlay
    assert (shown[..., 0] == 255 - samples).all()


def test_pages_that_each_have_a_thumbnail_are_counted_without_them(model):
    file = stack(*(painted(ids)[::step, ::step] for ids in PAGES[:2] for step in (1, 4)))
    assert (model.segment(file, page=2).mask == PAGES[1]).all()


def by_gdal(path, driver, pixels, then=lambda dataset: None, **profile):
    height, width, count = pixels.shape
    with rasterio.open(
        path, "w", driver, width, height, count, dtype=pixels.dtype, **profile
    ) as out:
        out.write(pixels.transpose(2, 0, 1))
        then(out)
    return path


@pytest.mark.parametrize("scale", [np.uint8(1), np.uint16(257)], ids=["8 bits", "16 bits"])
def test_jpeg_2000_whose_bands_gdal_did_not_call_colours_is_read_whole(model, tmp_path, scale):
    pixels, lossless = IMAGE.astype(scale.dtype) * scale, {"reversible": "YES", "quality": 100}
    file = by_gdal(tmp_path / "a.jp2", "JP2OpenJPEG", pixels, **UTM, **lossless)
    if scale == 1 or OPENCV_READS_JPEG2000:
        assert (model.segment(file).mask == PAGES[0]).all()
    else:
        with pytest.raises(segserve.SegserveError, match="needs OpenCV"):
            model.segment(file)
    by_gdal(file, "JP2OpenJPEG", np.dstack([pixels, pixels[..., 0]]), **UTM, **lossless)
    with pytest.raises(segserve.SegserveError, match="convert it to a TIFF"):
        model.segment(file)


@pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")
def test_every_way_of_declaring_nodata_is_followed_or_refused(model, tmp_path):
    pixels = np.maximum(IMAGE, 1)
    pixels[:9] = 0
    for file in (
        by_gdal(
            tmp_path / "a.tif",
            "GTiff",
            pixels,
            lambda out: out.update_tags(NODATA_VALUES="0 0 0"),
            **UTM,
        ),
        by_gdal(tmp_path / "b.png", "PNG", pixels.astype(np.uint16) * 257, nodata=0, **UTM),
        by_gdal(tmp_path / "b8.png", "PNG", pixels, nodata=0, **UTM),
    ):
        assert (model.segment(file).mask == np.where(pixels[..., 0], PAGES[0], 255)).all()
    file = by_gdal(
        tmp_path / "c.jpg", "JPEG", pixels, lambda out: out.write_mask(pixels[..., 0] > 0), **UTM
    )
    with pytest.raises(segserve.SegserveError, match="gdal_translate"):
        model.segment(file)


@pytest.mark.parametrize("image, world", [("a.jpg", "a.jpw"), ("a.tif", "a.Tfw")])
def test_world_file_is_found_under_the_names_that_gdal_takes(model, tmp_path, image, world):
    Image.fromarray(IMAGE).save(tmp_path / image)
    (tmp_path / world).write_text("2\n0\n0\n-2\n101\n199\n")
    model.save(tmp_path / image, tmp_path / "out.tif")
    with rasterio.open(tmp_path / "out.tif") as result:
        assert result.transform[:6] == (2, 0, 100, 0, -2, 200)
