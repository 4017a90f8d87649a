"""Cut-outs and overlays that can be published as they are."""

import io
from functools import partial
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
from PIL import Image, ImageCms

import segserve
from parts.graphs import UNSCALED, Net
from parts.pictures import BLUE, b64, clouds, decode, encode, flat
from parts.server import refused
from segserve.formats import pictures
from segserve.formats.signature import SIGNATURE
from segserve.imaging.io.reader import Photo
from segserve.imaging.resampler import Resampler1D
from segserve.imaging.scores import LazyResize, ScoreRegion
from segserve.options import Options
from segserve.predictors.semantic.graph.output_spec import Kind
from segserve.predictors.semantic.layers import LayerReader
from segserve.results import paint
from segserve.results.semantic import Layer

SUBJECT = np.zeros((48, 64), bool)
SUBJECT[16:32, 16:48] = True
# The model "one" keeps what is red.
PHOTO = np.dstack([255 * SUBJECT, clouds(64, 48, cell=2)[..., 1:]]).astype(np.uint8)
SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
SWAPPED = SRGB.replace(b"rXYZ", b"?XYZ").replace(b"gXYZ", b"rXYZ").replace(b"?XYZ", b"gXYZ")
"""A profile in which the first channel is green."""


def picture(server, file, **options):
    reply = server.segment(file, "one", **{"output": "cutout", "threshold": 0.5} | options)
    assert reply.headers["content-type"] == f"image/{options.get('format', 'png')}", reply.text
    return Image.open(io.BytesIO(reply.content))


@pytest.mark.parametrize("form", ["png", "webp"])
def test_the_removed_background_cannot_be_recovered(server, form):
    other = np.where(SUBJECT[..., None], PHOTO, PHOTO[::-1, ::-1] // 2)
    ours, theirs = (
        np.array(picture(server, encode(image), format=form)) for image in (PHOTO, other)
    )
    assert (ours == theirs).all() and (ours[..., 3] == 255 * SUBJECT).all()


ALPHA = np.tile(np.arange(0, 256, 4, dtype=np.uint8), (48, 1))
RGBA = np.dstack([PHOTO, ALPHA])


@pytest.mark.parametrize(
    "file",
    [
        encode(RGBA),
        encode(RGBA, "WEBP", lossless=True, exact=True),
        encode(RGBA, "TIFF"),
        encode(np.dstack([PHOTO[..., 0], ALPHA])),
        cv2.imencode(".png", RGBA[..., [2, 1, 0, 3]] * np.uint16(257))[1].tobytes(),
    ],
    ids=["png", "webp", "tiff", "grey", "deep"],
)
def test_a_cutout_is_never_more_opaque_than_its_source(server, file):
    assert (np.array(picture(server, file))[..., 3] == ALPHA * SUBJECT).all()


@pytest.mark.parametrize("background", ["transparent", "blue", "blur"])
def test_what_was_erased_from_a_photo_does_not_show_again(server, background):
    alpha = np.zeros((48, 64), np.uint8)
    alpha[:, :25] = 255
    other = np.where(alpha[..., None], PHOTO, ~PHOTO)
    ours, theirs = (
        np.array(picture(server, encode(np.dstack([image, alpha])), background=background))
        for image in (PHOTO, other)
    )
    assert (ours == theirs).all()
    assert background != "blur" or (ours[:, 48:] == 255).all()


@pytest.mark.parametrize("form", ["PNG", "GIF"])
def test_a_transparent_colour_stays_transparent(server, form):
    image = Image.fromarray(SUBJECT.astype(np.uint8)).convert("P")
    image.putpalette([250, 0, 0, 255, 0, 0])
    assert (
        np.array(picture(server, encode(image, form, transparency=0)))[..., 3] == 255 * SUBJECT
    ).all()


@pytest.mark.parametrize(
    "color", ["#0080ff", "0080FF", "rgb(0, 128, 255)", "rgb(0 128 255)", "hsl(210,100%,50%)"]
)
def test_background_takes_css_colours(server, color):
    wanted = np.where(SUBJECT[..., None], PHOTO, (0, 128, 255))
    assert np.abs(np.array(picture(server, encode(PHOTO), background=color)) - wanted).max() <= 1


def test_a_soft_edge_mixes_with_the_background(server):
    image = clouds(64, 48)
    alpha = server.result(encode(image), "one", output="cutout")[..., 3:] / 255
    mixed = server.result(encode(image), "one", output="cutout", background="white")
    assert np.abs(mixed - (alpha * image + (1 - alpha) * 255)).max() < 0.51


def test_blur_keeps_the_subject_sharp_and_leaves_no_halo(server):
    result = np.array(picture(server, encode(PHOTO), background="blur"))
    assert (result == PHOTO)[SUBJECT].all() and result[~SUBJECT, 0].max() == 0
    assert result[~SUBJECT, 1].std() < PHOTO[~SUBJECT, 1].std() / 3


@pytest.mark.parametrize("source", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF"])
def test_pictures_carry_the_sources_colour_profile(server, source):
    file = encode(PHOTO, source, icc_profile=SWAPPED)
    for options in (
        {},
        {"format": "webp"},
        {"output": "overlay"},
        {"output": "overlay", "format": "jpeg"},
    ):
        assert picture(server, file, **options).info["icc_profile"] == SWAPPED


def test_a_background_colour_looks_the_same_under_any_profile(server):
    result = picture(server, encode(PHOTO, icc_profile=SWAPPED), background="red", format="jpeg")
    shown = ImageCms.profileToProfile(result, io.BytesIO(SWAPPED), io.BytesIO(SRGB))
    assert np.abs(np.array(shown)[0, 0] - (255, 0, 0)).max() < 20


def test_a_profile_that_is_not_for_rgb_is_left_out(server):
    file = encode(PHOTO[..., 0], icc_profile=SRGB[:16] + b"GRAY" + SRGB[20:])
    assert "icc_profile" not in picture(server, file).info


@pytest.mark.parametrize(("form", "tolerance"), [("png", 0.5), ("jpeg", 4), ("webp", 4)])
@pytest.mark.parametrize("opacity", [0, 0.75])
def test_opacity_is_the_colours_share(server, form, tolerance, opacity):
    result = picture(
        server, encode(flat((200, 90, 40))), output="overlay", opacity=opacity, format=form
    )
    wanted = (1 - opacity) * np.array([200, 90, 40]) + opacity * np.array([0, 128, 0])
    assert np.abs(np.array(result) - wanted).max() <= tolerance


def test_an_image_too_long_for_webp_is_refused_before_it_runs(server):
    reply = server.segment(
        encode(flat((0, 0, 0), 16_384, 1)), "one", output="overlay", format="webp"
    )
    refused(reply, 422, "invalid_option", "16383")


def on_a_green_wall():
    """A red disc with a soft edge. The model's alpha is the photo's red, which is the true one."""
    alpha = np.clip((150 - np.hypot(*(np.indices((480, 640)) - 240))) / 12, 0, 1)[..., None]
    return np.rint(alpha * [255, 20, 30] + (1 - alpha) * [0, 230, 20]).astype(np.uint8), alpha


def test_defringe_takes_the_old_background_out_of_the_edge(tmp_path):
    model = segserve.load(Net().mix([[1, 0, 0]]).save(tmp_path, [UNSCALED], scores="probabilities"))
    photo, alpha = on_a_green_wall()
    wanted = alpha * [255, 20, 30] + (1 - alpha) * 255
    plain, clean = (
        np.abs(
            model.segment(photo, output="cutout", background="white", defringe=on).cutout - wanted
        ).max()
        for on in (False, True)
    )
    assert plain > 50 and clean < 8


def test_background_image_covers_the_cutout_and_is_never_a_path_over_http(server, tmp_path):
    backdrop = np.zeros((10, 40, 3), np.uint8)
    backdrop[:, 12:28] = BLUE  # Only this middle part fits a square.
    photo, file = encode(flat((0, 0, 0), 50, 50)), encode(backdrop)
    options = {"model": "one", "output": "cutout", "threshold": 0.5}
    by_form = server.post(
        "/segment", files={"image": photo, "background_image": file}, data=options
    )
    by_json = server.post(
        "/segment", json={"image": b64(photo), "background_image": b64(file), **options}
    )
    assert (decode(by_form.content) == BLUE).all() and by_json.content == by_form.content
    (path := tmp_path / "b.png").write_bytes(file)
    refused(
        server.segment(photo, background_image=path, **options), 422, "invalid_option", "base64"
    )
    reply = server.post(
        "/segment", files={"image": photo, "background_image": str(path).encode()}, data=options
    )
    refused(reply, 415, "not_an_image", "background_image")


@pytest.mark.parametrize("size", [(1, 1), (31, 1), (64, 48), (77, 53), (701, 403)])
def test_blending_is_the_rounded_mean_at_any_size(size):
    rng = np.random.default_rng(0)
    width, height = size
    front, back = rng.integers(0, 256, (2, height, width, 3), np.uint8)
    alpha = np.clip(clouds(width, height)[..., 0] * 8.0 - 900, 0, 255).astype(np.uint8)
    alpha[-1, -1] = alpha[height // 2, width // 2] = 100
    share = alpha[..., None] / 255
    wanted = np.rint(share * front + (1 - share) * back)
    spec = SimpleNamespace(options=Options(output="cutout"))
    assert (paint.cutout(Photo(front, background=Photo(back)), alpha, spec) == wanted).all()


@pytest.mark.parametrize("dpi", [None, (300.4, 71.6)])
@pytest.mark.parametrize("profile", [None, SRGB, SRGB * 300], ids=["none", "short", "long"])
def test_a_jpeg_holds_what_pillow_would_write(profile, dpi):
    ours = Image.open(io.BytesIO(b"".join(pictures.encode(PHOTO, "jpeg", profile, dpi))))
    file = io.BytesIO()
    Image.fromarray(PHOTO).save(file, "JPEG", quality=90, icc_profile=profile, dpi=dpi or (0, 0))
    theirs = Image.open(file)
    assert ours.info.pop("comment").decode() == SIGNATURE
    assert ours.info == theirs.info
    assert np.abs(np.array(ours, int) - np.array(theirs)).mean() < 0.5


@pytest.mark.parametrize("kind", [Kind.PROBABILITY, Kind.BINARY_LOGIT])
@pytest.mark.parametrize("alignment", ["half_pixel", "align_corners"])
@pytest.mark.parametrize("ends", [(0, 1), (-3, 1), (0, 4)])
def test_a_matte_is_the_bilinear_resize_of_its_cells(kind, alignment, ends):
    cells = np.random.default_rng(0).normal(0.5, 1, (9, 14)).clip(*ends).astype(np.float32)
    scores, tables = cells, []
    for axis, pixels in enumerate((50, 131)):
        count = cells.shape[axis]
        places = np.linspace(0, count - 1, pixels)
        if alignment == "half_pixel":
            places = (np.arange(pixels) + 0.5) * count / pixels - 0.5
        scores = np.apply_along_axis(partial(np.interp, places, range(count)), axis, scores)
        tables.append(Resampler1D.linear(count, pixels, alignment))
    wanted = scores.clip(0, 1) if kind is Kind.PROBABILITY else 1 / (1 + np.exp(-scores))
    region = ScoreRegion((LazyResize(cells[None], *tables),))
    alpha = LayerReader(kind, None, 0.5).read(Layer("alpha", np.dtype("u1"), (), (1,)), region)
    assert np.abs(alpha - 255 * wanted).max() < 0.51


def test_the_blur_has_no_crease_behind_a_sheer_subject():
    photo = np.zeros((8, 256, 3), np.uint8)
    photo[:, :100] = 255
    alpha = np.zeros((8, 256), np.uint8)
    alpha[:, 100:] = 230
    spec = SimpleNamespace(options=Options(output="cutout", background="blur"))
    row = paint.cutout(Photo(photo), alpha, spec)[4, 100:, 0].astype(int)
    # The white wall fades out of the tenth that shows through, by a Gaussian with no end.
    gaussian = np.exp(-(np.subtract.outer(np.arange(100, 256), np.arange(256)) ** 2) / 32)
    weights = gaussian * (1 - alpha[0] / 255) ** 4
    assert np.abs(row - 25 * weights[:, :100].sum(axis=1) / weights.sum(axis=1)).max() < 8
