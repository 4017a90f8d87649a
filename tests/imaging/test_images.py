"""Image files as people have them."""

import io
import struct
import zlib

import cv2
import numpy as np
import pytest
import tifffile
from PIL import Image

from parts import PORTRAIT
from parts.pictures import RED, clouds, encode, flag, flat, png_chunk
from parts.server import refused

PHOTO = clouds(96, 64)
# What a camera stores for each EXIF orientation, from the upright picture.
STORED = {
    1: lambda a: a,
    2: np.fliplr,
    3: lambda a: np.rot90(a, 2),
    4: np.flipud,
    5: lambda a: a.transpose(1, 0, 2),
    6: np.rot90,
    7: lambda a: np.rot90(a, 2).transpose(1, 0, 2),
    8: lambda a: np.rot90(a, -1),
}


def seen(server, file):
    """The pixels that reach a network. The echo model's logits are the pixels over 255."""
    p = server.result(file, "echo", output="probabilities", format="npy").astype(float)
    return np.rint(255 * np.log(p / (1 - p))).transpose(1, 2, 0)


def tiff(array, **options):
    file = io.BytesIO()
    tifffile.imwrite(file, array, **options)
    return file.getvalue()


@pytest.mark.parametrize("orientation", STORED)
@pytest.mark.parametrize("form", ["JPEG", "PNG", "WEBP", "AVIF", "TIFF"])
def test_rotated_phone_photo_gets_an_upright_mask(server, form, orientation):
    image, ids = flag()
    exif = Image.Exif()
    exif[274] = orientation
    mask = server.result(
        encode(np.ascontiguousarray(STORED[orientation](image)), form, exif=exif), "rgb"
    )
    assert mask.shape == ids.shape and (mask == ids).mean() > 0.98


@pytest.mark.parametrize(
    "options",
    [{}, {"progressive": True}, {"subsampling": 0}, {"subsampling": 1}, {"quality": 20}],
    ids=str,
)
def test_jpeg_gives_the_pixels_of_cv2_imread(server, options):
    file = encode(clouds(97, 61, cell=3), "JPEG", **options)
    assert (
        seen(server, file)
        == cv2.imdecode(np.frombuffer(file, np.uint8), cv2.IMREAD_COLOR)[..., ::-1]
    ).all()


@pytest.mark.parametrize(
    ("mode", "form", "options", "tolerance"),
    [
        ("RGBA", "PNG", {}, 0),
        ("RGBA", "TIFF", {}, 0),
        ("RGBA", "WEBP", {"lossless": True, "exact": True}, 0),
        ("LA", "PNG", {}, 0),
        ("LA", "TIFF", {}, 0),
        ("P", "PNG", {}, 0),
        ("P", "GIF", {}, 0),
        ("P", "TIFF", {}, 0),
        ("RGB", "TIFF", {"big_tiff": True}, 0),
        *(("RGB", "TIFF", {"compression": c}, 0) for c in ("tiff_lzw", "packbits", "zstd", "lzma")),
        ("1", "PNG", {}, 0),
        ("RGB", "BMP", {}, 0),
        ("L", "JPEG", {"quality": 100}, 2),
        ("CMYK", "JPEG", {"quality": 100}, 4),
        ("CMYK", "TIFF", {}, 1),
        (
            "RGB",
            "MPO",
            {
                "quality": 100,
                "subsampling": 0,
                "save_all": True,
                "append_images": [Image.new("RGB", (8, 8))],
            },
            4,
        ),
    ],
)
def test_other_modes_match_their_rgb_twins(server, mode, form, options, tolerance):
    image = Image.fromarray(PHOTO).convert(mode)
    twin = np.array(image.convert("RGB"))
    if "A" in mode:
        image.putalpha(Image.fromarray(PHOTO[..., 0]))
    assert np.abs(seen(server, encode(image, form, **options)) - twin).max() <= tolerance


@pytest.mark.parametrize("write", [encode, tiff, lambda a: encode(a, "TIFF", compression="zstd")])
def test_sixteen_bits_are_scaled_by_their_full_range(server, write):
    ramp = np.array([[0, 4095, 32768, 65535]], np.uint16)
    assert np.abs(seen(server, write(ramp))[0, :, 0] - ramp[0] / 257).max() < 1


def test_the_type_comes_from_the_bytes(server):
    reply = server.post(
        "/segment?model=rgb",
        files={"image": ("notes.txt", encode(flat(RED), "WEBP"), "image/jpeg")},
    )
    assert reply.status_code == 200


@pytest.mark.parametrize("form", ["JPEG", "PNG", "WEBP", "AVIF", "TIFF", "BMP", "GIF"])
@pytest.mark.parametrize("keep", [0.5, 0.9])
def test_cut_file_is_refused(server, form, keep):
    file = encode(clouds(200, 200, cell=3), form)
    refused(server.segment(file[: int(len(file) * keep)], "rgb"), 422, "damaged_image")


@pytest.mark.parametrize(
    "file",
    [
        b"",
        b"hello",
        b"%PDF-1.7",
        b"<svg/>",
        b"BMW cars",
        b"P1 is the first priority",
        encode(PHOTO, "ICO"),
    ],
    ids=lambda f: str(f[:6]),
)
def test_what_is_no_listed_image_is_a_415(server, file):
    refused(server.segment(file, "rgb"), 415, "not_an_image")


@pytest.mark.parametrize(
    ("array", "options", "words"),
    [
        (np.ones((8, 8), np.float32), {}, "floating-point"),
        (np.ones((8, 8), np.int16), {}, "signed"),
        (
            np.ones((8, 8, 4), np.uint16),
            {"photometric": "minisblack", "planarconfig": "contig"},
            "4 bands",
        ),
        (
            np.ones((8, 8, 8), np.uint8),
            {"photometric": "minisblack", "planarconfig": "contig"},
            "8 bands",
        ),
    ],
)
def test_samples_that_a_model_cannot_take_are_named(server, array, options, words):
    refused(server.segment(tiff(array, **options), "rgb"), 422, "unsupported_image", words)


def test_png_that_claims_1600_megapixels_is_refused_from_its_header(serve):
    server = serve(PORTRAIT)
    file = bytearray(encode(flat(RED)))
    file[16:24] = struct.pack(">II", 40_000, 40_000)
    file[29:33] = struct.pack(">I", zlib.crc32(file[12:29]))
    before = server.reset_peak()
    refused(server.segment(bytes(file), "portrait"), 413, "image_too_large", "40000x40000", "128")
    assert server.peak_mb - before < 20


@pytest.mark.parametrize("form", ["JPEG", "GIF", "PNG"])
def test_header_followed_by_zeros_is_refused_without_reading_them_all(server, form):
    # This is what a download leaves that was given its full size and then stopped.
    file = encode(flat(RED), form)[: 33 if form == "PNG" else 20] + bytes(20 << 20)
    refused(server.segment(file, "rgb"), 422, "damaged_image", "no ")


def test_jpeg_with_endless_scans_is_refused(server):
    file = encode(flat(RED), "JPEG", progressive=True)
    last_scan = file[file.rindex(b"\xff\xda") : -2]
    endless = file[:-2] + b"\xff\xfe\0\4\xff\xd9" + 1000 * last_scan + file[-2:]
    refused(server.segment(endless, "rgb"), 422, "unsupported_image", "scans")


@pytest.mark.parametrize("kind", ["eXIf", "ImageMagick", "XMP"])
def test_png_is_turned_by_metadata_behind_its_pixels(server, kind):
    (image, ids), exif = flag(), Image.Exif()
    exif[274] = 6
    text = f"\nexif\n{len(exif.tobytes())}\n{exif.tobytes().hex()}\n".encode()
    late = {
        "eXIf": png_chunk(b"eXIf", exif.tobytes()[6:]),
        "ImageMagick": png_chunk(b"zTXt", b"Raw profile type exif\0\0" + zlib.compress(text)),
        "XMP": png_chunk(b"iTXt", b'XML:com.adobe.xmp\0\0\0\0\0<x tiff:Orientation="6"/>'),
    }
    file = encode(np.ascontiguousarray(STORED[6](image)))
    assert np.array_equal(server.result(file[:-12] + late[kind] + file[-12:], "rgb"), ids)


@pytest.mark.parametrize(("width", "height"), [(1, 1), (1, 5000), (5000, 1)])
def test_odd_shapes_get_a_mask_of_their_size(server, width, height):
    assert server.result(encode(flat(RED, width, height)), "portrait").shape == (height, width)


@pytest.mark.parametrize("form", ["JPEG", "PNG", "WEBP", "AVIF", "TIFF", "BMP", "GIF"])
def test_corrupted_bytes_never_get_a_500(server, form):
    rng, file = np.random.default_rng(0), np.frombuffer(encode(clouds(40, 30), form), np.uint8)
    for _ in range(60):
        damaged = file.copy()
        damaged[rng.integers(4, min(len(file), 200), 2)] = rng.integers(0, 256, 2)
        assert server.segment(damaged.tobytes(), "portrait", size="model").status_code in (
            200,
            413,
            415,
            422,
        )
