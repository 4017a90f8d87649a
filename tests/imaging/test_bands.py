"""Any bands and any depth: `bands`, `range`, and files that need neither GDAL nor 8 bits."""

import io
import json
import subprocess
import sys

import cv2
import numpy as np
import pytest
import tifffile
from PIL import Image
from skimage.exposure import equalize_hist

import segserve
from parts.graphs import UNSCALED, Net, resize
from parts.inside import pixels_of
from parts.pictures import clouds, decode, encode, noise
from parts.rasters import brightest_band, geotiff
from parts.server import refused
from segserve.errors import BadOption, DamagedImage, ModelError, UnsupportedImage

PHOTO = clouds(96, 64)
WINNERS = np.random.default_rng(0).integers(0, 8, (40, 50))
EIGHT = (30_000 + 10 * np.eye(8))[WINNERS].astype(np.uint16)
CAMERA = np.tile(np.linspace(0, 4095, 64).astype(np.uint16), (8, 1))


def cv(suffix, pixels):
    return cv2.imencode(suffix, pixels[..., ::-1] if pixels.ndim == 3 else pixels)[1].tobytes()


def tiff(array, **options):
    file = io.BytesIO()
    tifffile.imwrite(file, array, **options)
    return file.getvalue()


@pytest.fixture(scope="module")
def echo(tmp_path_factory):
    """For a count of channels: a function that gives what the network is fed, from 0 to 255."""

    def of(count, transforms=(), **serve):
        folder = tmp_path_factory.mktemp("echo")
        net = Net((None, count, None, None)).mix(np.eye(count))
        model = segserve.load(
            net.save(
                folder,
                [*transforms, UNSCALED],
                **serve | {"scores": "logits" if count == 1 else "multilabel"},
            )
        )

        def fed(image, **options):
            p = (
                model.segment(image, output="probabilities", **options)
                .probabilities[-count:]
                .astype(float)
            )
            return (255 * np.log(p / (1 - p))).transpose(1, 2, 0)

        return fed

    return of


@pytest.mark.parametrize(
    "layout", [{}, {"interleave": "band"}, {"compress": "lzw", "predictor": 2}], ids=str
)
def test_eight_bands_that_differ_by_ten_counts_are_right_on_every_pixel(tmp_path, layout):
    model = segserve.load(brightest_band(tmp_path, 8))
    assert (model.segment(geotiff(EIGHT, **layout)).mask == WINNERS).all()
    assert (model.segment(EIGHT, tile=16).mask == WINNERS).all()


@pytest.mark.parametrize(
    "how", [{}, {"on_bytes": True}, {"interp": "PILLOW_BILINEAR"}, {"interp": "AREA"}], ids=str
)
def test_a_resize_does_not_round_deep_samples_to_bytes(tmp_path, how):
    model = segserve.load(brightest_band(tmp_path, 8, [resize(150, 120, **how), UNSCALED]))
    large = EIGHT.repeat(7, axis=0).repeat(7, axis=1)
    assert (model.segment(large).mask[3::7, 3::7] == WINNERS).all()


def test_a_server_loads_a_model_of_four_bands_and_names_both_counts(serve, tmp_path):
    brightest_band(tmp_path / "four", 4)
    brightest_band(tmp_path / "some", 3, bands=[8, 1, 2], range=[29_000, 31_000])
    server = serve(tmp_path)
    assert (
        server.result(geotiff(EIGHT), "four", bands="1,2,3,4") == EIGHT[..., :4].argmax(2)
    ).all()
    assert (server.result(geotiff(EIGHT), "some") == EIGHT[..., [7, 0, 1]].argmax(2)).all()
    assert server.model("some")["bands"] == [8, 1, 2]
    refused(
        server.segment(geotiff(EIGHT), "four"),
        422,
        "unsupported_image",
        "8 bands",
        "takes 4",
        "bands=",
    )
    refused(server.segment(encode(PHOTO), "four"), 422, "unsupported_image", "3 bands", "takes 4")
    refused(
        server.segment(geotiff(EIGHT), "four", bands="1,2"),
        422,
        "invalid_option",
        "2 bands",
        "takes 4",
    )
    refused(
        server.segment(geotiff(EIGHT), "four", bands="1,2,3,9"), 422, "invalid_option", "8 bands"
    )


@pytest.mark.parametrize(
    "shape", [(1, 5, 24, 32), (1, 24, 32, 5), (None, None, None, 5), (None,) * 4]
)
def test_the_channels_are_found_in_any_layout(tmp_path, shape):
    net = Net(shape).then("Transpose", perm=[0, 3, 1, 2]) if shape[3] == 5 else Net(shape)
    net.mix(np.eye(5)).save(tmp_path, [{"type": "Normalize", "mean": [0] * 5, "std": [1]}])
    image = noise(32, 24, 5, np.uint16)
    assert (segserve.load(tmp_path).segment(image).mask == image.argmax(2)).all()


def test_a_mean_of_another_length_names_both_counts(tmp_path):
    with pytest.raises(ModelError, match="3 values, but the graph takes 4"):
        segserve.load(brightest_band(tmp_path, 4, [{"type": "Normalize", "mean": [0.4, 0.5, 0.6]}]))


@pytest.mark.parametrize(
    "write", [lambda a: cv(".png", a), lambda a: cv(".pgm", a), tiff, geotiff, np.asarray]
)
@pytest.mark.parametrize("channels", [1, 3])
def test_range_scales_and_clips_a_twelve_bit_camera(echo, write, channels):
    wanted = np.clip((CAMERA - 100.0) * 255 / 3900, 0, 255)[..., None]
    assert np.abs(echo(channels)(write(CAMERA), range="100,4000") - wanted).max() < 0.01


@pytest.mark.parametrize("write", [lambda a: cv(".png", a), lambda a: cv(".ppm", a), tiff, geotiff])
def test_bands_are_in_the_models_order_whatever_its_channel_order(echo, write):
    image = noise(9, 7, 3, np.uint16)
    for order in ("rgb", "bgr"):
        assert (
            np.abs(
                echo(3, channel_order=order)(write(image), bands="2,3,1")
                - image[..., [1, 2, 0]] / 257
            ).max()
            < 0.01
        )
    assert (
        np.abs(
            echo(3, channel_order="bgr")(write(image), range="0,65535") - image[..., ::-1] / 257
        ).max()
        < 0.01
    )


def test_alpha_is_a_band_like_any_other(echo):
    image = noise(9, 7, 4)
    for file in (
        encode(image),
        encode(image, "TIFF"),
        geotiff(image),
        cv2.imencode(".png", image[..., [2, 1, 0, 3]] * np.uint16(257))[1].tobytes(),
    ):
        assert np.abs(echo(4)(file) - image).max() < 0.01


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int16])
def test_floats_and_signed_samples_need_a_range(echo, dtype):
    image, fed = (PHOTO.astype(dtype) - 100), echo(3)
    with pytest.raises(UnsupportedImage, match="range=LOW,HIGH"):
        fed(geotiff(image))
    assert np.abs(fed(geotiff(image), range=(-100, 155)) - PHOTO).max() < 0.01


@pytest.mark.parametrize(
    "write",
    [lambda a: cv(".png", a), lambda a: cv(".pgm", a), tiff, lambda a: geotiff(np.dstack([a] * 3))],
)
def test_twelve_bits_in_sixteen_are_refused_until_range_is_given(server, write):
    refused(server.segment(write(CAMERA), "rgb"), 422, "unsupported_image", "range=0,4095")
    assert server.segment(write(CAMERA + 1), "rgb").status_code == 200
    overlay = server.result(write(CAMERA), "rgb", output="overlay", opacity=0, range="0,4095")
    assert np.abs(overlay[..., 1] - CAMERA / 4095 * 255).max() < 0.51


def test_python_refuses_too_and_nodata_hides_nothing(echo):
    image = np.dstack([CAMERA] * 3)
    image[0] = 65_535
    with pytest.raises(UnsupportedImage, match="range=0,4095"):
        echo(3)(geotiff(image, nodata=65_535))


def test_a_file_that_states_twelve_bits_is_scaled_by_them(echo):
    pgm = b"P5\n# a camera\n64 8\n4095\n" + CAMERA.astype(">u2").tobytes()
    for file in (pgm, geotiff(CAMERA, nbits=12)):
        assert np.abs(echo(1)(file)[..., 0] - CAMERA / 4095 * 255).max() < 0.01


@pytest.mark.parametrize(
    "file",
    [
        encode(PHOTO, "PPM"),
        encode(PHOTO, "JPEG2000"),
        encode(PHOTO, "JPEG2000", no_jp2=True),
        b"P3 96 64 255 " + " ".join(map(str, PHOTO.ravel())).encode() + b"\n",
        tiff(PHOTO, bigtiff=True, byteorder=">"),
        tiff(
            np.dstack([PHOTO, PHOTO[..., 0]]).transpose(2, 0, 1),
            photometric="rgb",
            planarconfig="separate",
            extrasamples=[0],
        ),
        tiff(np.dstack([PHOTO, PHOTO[..., 0]]), bigtiff=True, byteorder=">", extrasamples=[2]),
        geotiff(PHOTO, compress="lerc"),
        geotiff(PHOTO, compress="webp", webp_lossless=True),
        geotiff(PHOTO * np.uint16(257)),
        geotiff(PHOTO[..., ::-1] * np.uint16(257), colorinterp=["blue", "green", "red"]),
        geotiff(np.dstack([PHOTO] * 2), photometric="rgb"),
    ],
    ids=range(12),
)
def test_intact_files_are_read_and_cut_ones_are_damaged(file):
    assert np.abs(pixels_of(file) - PHOTO.astype(int)).max() < 0.01
    with pytest.raises(DamagedImage) as refusal:
        pixels_of(file[: len(file) // 2])
    assert "vsimem" not in str(refusal.value) and ".tif" not in str(refusal.value)


@pytest.mark.parametrize(
    "options", [{}, {"progressive": True}, {"restart_marker_rows": 1}], ids=str
)
@pytest.mark.parametrize("mode", ["RGB", "L", "CMYK"])
@pytest.mark.parametrize("padding", [0, 1, 600])
def test_jpeg_without_its_end_marker_is_read_only_if_its_scans_are_whole(options, mode, padding):
    whole = encode(Image.fromarray(PHOTO).convert(mode), "JPEG", **options)
    assert (pixels_of(whole[:-2] + bytes(padding)) == pixels_of(whole)).all()
    between = max(whole.rfind(marker) for marker in (b"\xff\xda", b"\xff\xc4", b"\xff\xd1"))
    for end in (len(whole) - 30, between, whole.rindex(b"\xff\xc4")):
        with pytest.raises(DamagedImage):
            pixels_of(whole[:end] + bytes(padding))


@pytest.mark.parametrize("form", ["PPM", "JPEG2000", "GeoTIFF"])
def test_corrupted_bytes_of_the_other_formats_never_get_a_500(server, form):
    image = clouds(40, 30)
    whole = (
        geotiff(image, compress="deflate", nodata=0) if form == "GeoTIFF" else encode(image, form)
    )
    rng, options = np.random.default_rng(0), {"format": "tiff"} if form == "GeoTIFF" else {}
    for _ in range(40):
        file = np.frombuffer(whole, np.uint8).copy()
        file[rng.integers(2, 20 if form == "PPM" else 400, 2)] = rng.integers(0, 256, 2)
        assert server.segment(file.tobytes(), "rgb", **options).status_code in (200, 413, 415, 422)


@pytest.mark.slow
def test_without_the_extra_photos_are_read_and_the_rest_names_the_install_command(tmp_path):
    brightest_band(tmp_path / "model", 3)
    files = {
        "plain.tif": geotiff(PHOTO),
        "deep.png": cv(".png", PHOTO.astype(np.uint16) * 16),
        "deep.tif": tiff(PHOTO.astype(np.uint16) * 16),
        "lerc.tif": geotiff(PHOTO, compress="lerc"),
    }
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)

    def segment(*arguments):
        program = "import sys; sys.modules['rasterio'] = None; import segserve.__main__"
        command = [
            sys.executable,
            "-c",
            program,
            "segment",
            "--model",
            "model",
            "-o",
            "out",
            *arguments,
        ]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stderr

    said = segment("plain.tif", "lerc.tif") + segment("deep.png", "deep.tif", "--range", "-1,4095")
    for name in ("plain", "deep.png", "deep.tif"):
        assert (decode((tmp_path / f"out/{name}.png").read_bytes()) == PHOTO.argmax(2)).all()
    assert "LERC" in said and ".[geo]" in said and "damaged" not in said
    for options in (["--format", "tiff"], ["--output", "polygons", "--crs", "source"]):
        assert "pip install '.[geo]'" in segment("plain.tif", *options)


@pytest.mark.parametrize(
    "options",
    [{"range": "5,5"}, {"range": "1"}, {"range": "0,inf"}, {"bands": "0,1,2"}, {"bands": "a"}],
    ids=str,
)
def test_senseless_bands_and_ranges_are_refused(echo, options):
    with pytest.raises(BadOption, match=next(iter(options))):
        echo(3)(PHOTO, **options)


@pytest.mark.parametrize("dtype", [np.uint16, np.float32])
def test_paddlers_equalises_each_deep_band_as_scikit_image_does(tmp_path, dtype):
    folder = Net().mix(np.eye(3)).save(tmp_path / "m")
    (folder / "deploy.yaml").unlink()
    alike = {"mean": [0.5] * 3, "std": [0.5] * 3}
    config = {
        "Model": "UNet",
        "Transforms": [{"DecodeImg": {"to_rgb": True, "to_uint8": True}}, {"Normalize": alike}],
        "_Attributes": {"model_type": "segmenter", "labels": ["a", "b", "c"], "in_channels": 3},
        "status": "Infer",
        "version": "1.0",
    }
    (folder / "model.yml").write_text(json.dumps(config))
    # Without equalising, the last band would win nearly everywhere.
    bands = (np.random.default_rng(0).random((40, 50, 3)) * [300, 3000, 30_000]).astype(dtype)
    ranks = np.dstack([(255 * equalize_hist(bands[..., i])).astype(np.uint8) for i in range(3)])
    ordered = np.sort(ranks, axis=2)
    decided = ordered[..., 2] > ordered[..., 1]
    mask = segserve.load(folder).segment(geotiff(bands)).mask
    assert decided.mean() > 0.9 and np.array_equal(mask[decided], ranks.argmax(axis=2)[decided])
