"""One picture, saved in many ways and read by every path, has the same pixels and the same nodata."""

import io
import struct
import zlib
from contextlib import nullcontext
from dataclasses import dataclass
from unittest import mock

import cv2
import numpy as np
import pytest
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import segserve
from parts.inside import pixels_of, source_of
from parts.pictures import clouds, encode, png_chunk
from parts.rasters import brightest_band, geotiff, opened
from segserve.errors import UnsupportedImage
from segserve.geometry import Window
from segserve.imaging.io import heif_plugin  # noqa: F401  Pillow then writes HEIC.
from segserve.imaging.io.bands import select_bands
from segserve.imaging.io.jpeg2000 import OPENCV_READS_JPEG2000
from segserve.imaging.io.reader import ImageReader
from segserve.options import Options
from segserve.predictors.placement import has_nodata

SHAPE = (24, 40)
HOLE = np.add(*np.indices(SHAPE)) % 11 < 3
GEO_TAGS = [(33550, "d", 3, (2, 2, 0)), (33922, "d", 6, (0, 0, 0, 100, 200, 0))]
# What a viewer does to the stored rows for each orientation.
UPRIGHT = {
    1: lambda a: a,
    2: np.fliplr,
    3: lambda a: np.rot90(a, 2),
    4: np.flipud,
    5: lambda a: a.swapaxes(0, 1),
    6: lambda a: np.rot90(a, -1),
    7: lambda a: np.rot90(a, 2).swapaxes(0, 1),
    8: np.rot90,
}
COUNTS = {"minisblack": 1, "miniswhite": 1, "palette": 1, "rgb": 3, "separated": 4}


@dataclass
class Picture:
    """Stored samples, and the colours from 0 to 1 that the format's specification gives them."""

    samples: np.ndarray
    rgb: np.ndarray
    palette: np.ndarray | None
    marker: int


def picture(kind, bits, hole):
    """`hole` is how the file marks HOLE. No other pixel has the stored value `marker`."""
    rng, white = np.random.default_rng(bits), 2**bits - 1
    marker = white // 3
    samples = rng.integers(0, white, (*SHAPE, COUNTS[kind]), endpoint=True)
    if hole in ("nodata", "transparent"):
        samples[(samples == marker).all(axis=2)] = white
        samples[HOLE] = marker
    shares, palette = samples / white, None
    if hole in ("unassalpha", "assocalpha"):
        alpha = np.where(HOLE, 0, rng.integers(white // 2 + 1, white, SHAPE, endpoint=True))
        if hole == "assocalpha":
            samples = np.rint(shares * alpha[..., None])
            shares = samples / np.maximum(alpha, 1)[..., None]
        samples = np.dstack([samples, alpha])
    if kind == "palette":
        palette = rng.integers(0, 256, (white + 1, 3))
        shares = palette[samples[..., 0]] / 255
    elif kind == "miniswhite":
        shares = 1 - shares
    elif kind == "separated":
        shares = (1 - shares[..., :3]) * (1 - shares[..., 3:])
    samples = samples.astype(np.uint16 if bits == 16 else np.uint8)
    return Picture(samples, np.broadcast_to(shares, (*SHAPE, 3)), palette, marker)


def as_tiff(image, kind, bits, hole, orientation, placed, planar, **storage):
    samples, tags = image.samples, [(274, "H", 1, orientation), *(GEO_TAGS if placed else [])]
    if hole == "nodata":
        tags.append((42113, "s", 0, str(image.marker)))
    elif hole:
        storage["extrasamples"] = [hole]
    if image.palette is not None:
        storage["colormap"] = (257 * image.palette.T).astype(np.uint16)
    if samples.shape[2] == 1:
        samples = samples[..., 0].astype(bool if bits == 1 else samples.dtype)
    else:
        samples = samples.transpose(2, 0, 1) if planar else samples
        storage["planarconfig"] = "separate" if planar else "contig"
    tifffile.imwrite(file := io.BytesIO(), samples, photometric=kind, extratags=tags, **storage)
    return file.getvalue()


def as_png(image, kind, bits, hole, orientation):
    color_type = {"minisblack": 0, "rgb": 2, "palette": 3}[kind] + (
        4 if hole == "unassalpha" else 0
    )
    exif = Image.Exif()
    exif[274] = orientation
    chunks = {b"IHDR": struct.pack(">IIBBxxx", *SHAPE[::-1], bits, color_type)}
    if image.palette is not None:
        chunks[b"PLTE"] = image.palette.astype(np.uint8).tobytes()
    if hole == "transparent" and image.palette is not None:
        chunks[b"tRNS"] = b"\xff" * image.marker + b"\0"
    elif hole == "transparent":
        chunks[b"tRNS"] = image.marker.to_bytes(2) * COUNTS[kind]
    each_bit = image.samples[..., None] >> np.arange(bits)[::-1] & 1
    rows = np.packbits(each_bit.reshape(SHAPE[0], -1), axis=1)
    chunks[b"eXIf"] = exif.tobytes()[6:]
    chunks[b"IDAT"] = zlib.compress(np.pad(rows, ((0, 0), (1, 0))).tobytes())
    chunks[b"IEND"] = b""
    return b"\x89PNG\r\n\x1a\n" + b"".join(png_chunk(*chunk) for chunk in chunks.items())


def without_geo():
    return mock.patch("segserve.imaging.io.opening.has_geo", lambda: False)


PATHS = st.fixed_dictionaries(
    {
        "geo": st.booleans(),
        "on_disk": st.booleans(),
        "by_window": st.booleans(),
        "roi": st.booleans(),
        "grey": st.booleans(),
        "bands": st.booleans(),
        "range": st.booleans(),
        "format": st.sampled_from(["png", "tiff"]),
    }
)


def check(file, folder, path, image, hole, orientation, placed):
    if path["on_disk"]:
        (folder / "picture").write_bytes(file)
        file = folder / "picture"
    with nullcontext() if path["geo"] else without_geo():
        source = source_of(file, path["by_window"])
    rgb, valid = UPRIGHT[orientation](image.rgb), UPRIGHT[orientation](~HOLE)
    numbers, sample_range = None, None
    if path["range"]:
        sample_range = (0.2 * source.bands.white, 0.9 * source.bands.white)
        rgb = np.clip((rgb - 0.2) / 0.7, 0, 1)
    if path["grey"]:
        rgb = rgb @ [[0.299], [0.587], [0.114]]
    elif path["bands"] and len(source.bands.colors) == 3:
        numbers, rgb = (3, 1, 2), rgb[..., [2, 0, 1]]
    window = Window(3, 2, 17, 19) if path["roi"] else Window.whole(source.size)
    selection = select_bands(source.bands, rgb.shape[2], False, numbers, sample_range)
    pixels, found = ImageReader(source, selection).read_with_mask(window)
    assert source.size.shape == rgb.shape[:2]
    assert np.abs(pixels - 255 * rgb[window.slices]).max() < 2.5
    np.testing.assert_array_equal(found, valid[window.slices] if hole else None)
    # Transparency is nodata only in a raster, or for a result that is one.
    counts = hole == "nodata" or (bool(hole) and (placed or path["format"] == "tiff"))
    assert has_nodata(source, Options.model_construct(format=path["format"])) == counts


@pytest.mark.parametrize(
    ("kind", "bits", "hole"),
    [
        *((kind, bits, hole) for kind in COUNTS for bits in (8, 16) for hole in (None, "nodata")),
        *(
            (kind, bits, hole)
            for kind in ("minisblack", "miniswhite", "rgb", "separated")
            for bits in (8, 16)
            for hole in ("unassalpha", "assocalpha")
        ),
        *((kind, 1, hole) for kind in ("minisblack", "miniswhite") for hole in (None, "nodata")),
    ],
)
@settings(max_examples=12)
@given(
    path=PATHS,
    orientation=st.sampled_from([1, 1, 1, *UPRIGHT]),
    placed=st.booleans(),
    storage=st.fixed_dictionaries(
        {
            "planar": st.booleans(),
            "byteorder": st.sampled_from("<>"),
            "bigtiff": st.booleans(),
            "compression": st.sampled_from([None, "zlib"]),
            "tile": st.sampled_from([None, (16, 16)]),
        }
    ),
)
def test_a_tiff_means_what_its_tags_say(
    tmp_path_factory, kind, bits, hole, path, orientation, placed, storage
):
    image = picture(kind, bits, hole)
    file = as_tiff(image, kind, bits, hole, orientation, placed, **storage)
    turn = 1 if placed else orientation  # A GIS turns nothing.
    try:
        check(file, tmp_path_factory.getbasetemp(), path, image, hole, turn, placed)
    except UnsupportedImage as refusal:
        count, big_endian = image.samples.shape[2], storage["byteorder"] == ">"
        rare = storage["planar"] or (storage["bigtiff"] and big_endian)
        assert rare or count == 5 or (count, bits) == (2, 16), refusal
        assert "upright" in str(refusal) if path["geo"] else "geo extra" in str(refusal)
        assert turn != 1 or not path["geo"]


@pytest.mark.parametrize(
    ("kind", "bits", "hole"),
    [
        *(
            (kind, bits, hole)
            for kind, depths in {
                "minisblack": (1, 2, 4, 8, 16),
                "palette": (2, 8),
                "rgb": (8, 16),
            }.items()
            for bits in depths
            for hole in (None, "transparent")
        ),
        *((kind, bits, "unassalpha") for kind in ("minisblack", "rgb") for bits in (8, 16)),
    ],
)
@settings(max_examples=8)
@given(path=PATHS, orientation=st.sampled_from(list(UPRIGHT)))
def test_a_png_means_what_its_chunks_say(tmp_path_factory, kind, bits, hole, path, orientation):
    image = picture(kind, bits, hole)
    file = as_png(image, kind, bits, hole, orientation)
    check(file, tmp_path_factory.getbasetemp(), path, image, hole, orientation, placed=False)


GREY, GREY_ALPHA = ("minisblack", 8, None), ("minisblack", 8, "unassalpha")
RGB, RGBA = ("rgb", 8, None), ("rgb", 8, "unassalpha")
DEEP_GREY, CLEAR_INDEX = ("minisblack", 16, None), ("palette", 8, "transparent")
LOSSLESS = [
    ("JPEG2000", {}, (GREY, GREY_ALPHA, DEEP_GREY, RGB, RGBA)),
    ("JPEG2000", {"no_jp2": True}, (GREY, GREY_ALPHA, DEEP_GREY, RGB, RGBA)),
    ("WEBP", {"lossless": True, "exact": True}, (RGB, RGBA)),
    ("HEIF", {"quality": -1, "chroma": 444, "matrix_coefficients": 0}, (GREY, RGB, RGBA)),
    ("AVIF", {"quality": 100}, (GREY,)),
    ("BMP", {}, (GREY, RGB, ("palette", 8, None))),
    ("GIF", {"optimize": False}, (GREY, CLEAR_INDEX)),
    ("PPM", {}, (GREY, DEEP_GREY, RGB)),
]


@pytest.mark.parametrize(
    ("form", "options", "layout"),
    [(form, options, layout) for form, options, layouts in LOSSLESS for layout in layouts],
    ids=str,
)
@settings(max_examples=6)
@given(path=PATHS)
def test_the_other_formats_mean_the_same(tmp_path_factory, form, options, layout, path):
    image = picture(*layout)
    saved = Image.fromarray(image.samples.squeeze())
    if image.palette is not None:
        saved.putpalette(image.palette.astype(np.uint8).tobytes())
    if layout == CLEAR_INDEX:
        saved.info["transparency"] = image.marker
    file = encode(saved, form, **options)
    if form == "JPEG2000" and layout == DEEP_GREY and not OPENCV_READS_JPEG2000:
        pytest.skip("with this OpenCV, such a file is refused unless GDAL reads it")
    check(file, tmp_path_factory.getbasetemp(), path, image, layout[2], 1, placed=False)


@pytest.mark.parametrize("kind", ["minisblack", "miniswhite", "palette"])
@pytest.mark.parametrize("bits", [1, 2, 4])
@pytest.mark.parametrize("geo", [True, False])
def test_packed_samples_of_a_geotiff_run_to_255(tmp_path, kind, bits, geo):
    image = picture(kind, bits, "nodata")
    colors = dict(enumerate(image.palette.tolist())) if kind == "palette" else None
    file = geotiff(
        image.samples, colormap=colors, photometric=kind, nbits=bits, nodata=image.marker
    )
    path = dict.fromkeys(("on_disk", "by_window", "roi", "grey", "bands"), False)
    path |= {"geo": geo, "range": True, "format": "png"}
    check(file, tmp_path, path, image, "nodata", 1, placed=True)


@pytest.mark.parametrize(
    ("mode", "compression"),
    [("YCbCr", "raw"), ("YCbCr", "tiff_lzw"), ("YCbCr", "jpeg"), ("CMYK", "jpeg"), ("1", "group4")],
)
@pytest.mark.parametrize("by_window", [False, True])
def test_colours_that_a_codec_converts_come_out_as_rgb(mode, compression, by_window):
    image = Image.fromarray(clouds(96, 64, cell=48)).convert(mode)
    quality = {"quality": 100} if compression == "jpeg" else {}
    file = encode(image, "TIFF", compression=compression, **quality)
    assert (
        np.abs(pixels_of(file, by_window=by_window) - np.array(image.convert("RGB"), int)).max() < 5
    )


@pytest.mark.parametrize("geo", [True, False])
def test_bands_have_the_colours_that_gdal_gave_them(geo):
    image = clouds(40, 24)
    items = "".join(
        f'<Item name="COLORINTERP" sample="{index}" role="colorinterp">{name}</Item>'
        for index, name in enumerate(["Blue", "Green", "Red"])
    )
    tags = [(42112, "s", 0, f"<GDALMetadata>{items}</GDALMetadata>"), *GEO_TAGS]
    tifffile.imwrite(file := io.BytesIO(), image[..., ::-1], extratags=tags)
    with nullcontext() if geo else without_geo():
        assert (pixels_of(file.getvalue()) == image).all()


@pytest.mark.parametrize("bits", [8, 16])
def test_a_transparent_colour_is_nodata_only_in_a_tiff_result(tmp_path, bits):
    model, image = segserve.load(brightest_band(tmp_path, 3)), picture("rgb", bits, "transparent")
    file = as_png(image, "rgb", bits, "transparent", 1)
    assert (model.segment(file).mask < 3).all()
    model.save(file, tmp_path / "out.tif")
    assert ((opened((tmp_path / "out.tif").read_bytes())[0][0] == 255) == HOLE).all()


@pytest.mark.parametrize("suffix", [".png", ".tif", ".ppm"])
@pytest.mark.parametrize("options", [{}, {"range": "raw"}], ids=str)
def test_dark_deep_pictures_keep_their_colours_in_a_cutout(tmp_path, suffix, options):
    def deep(color):
        return cv2.imencode(suffix, np.full((8, 8, 3), color[::-1], np.uint16) * 257)[1].tobytes()

    model, navy, brown = segserve.load(brightest_band(tmp_path, 3)), (10, 20, 40), (40, 30, 20)
    for kept, wanted in (("2", navy), ("0", brown)):
        more = {"classes": kept, "threshold": 0.34, "background_image": deep(brown)}
        model.save(deep(navy), tmp_path / f"{kept}.png", output="cutout", **more, **options)
        assert Image.open(tmp_path / f"{kept}.png").getpixel((4, 4)) == wanted


def test_a_cutout_keeps_its_colours_in_whatever_order_the_model_takes_them(tmp_path):
    model, red = segserve.load(brightest_band(tmp_path, 3)), np.full((8, 8, 3), (200, 90, 10), "u1")
    options = {"bands": "3,2,1", "classes": "2", "threshold": 0.34, "background": "white"}
    model.save(encode(red), tmp_path / "out.png", output="cutout", **options)
    assert Image.open(tmp_path / "out.png").getpixel((4, 4)) == (200, 90, 10)
