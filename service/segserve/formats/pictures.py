"""Overlays and cut-outs as PNG, JPEG or WebP, with the photo's colour profile and print size."""

import io
import struct
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TypeVar

import cv2
from PIL import ExifTags, Image

from segserve.errors import BadOption
from segserve.formats import png
from segserve.formats.signature import SIGNATURE
from segserve.formats.writer import Part, Writer, encoder
from segserve.imaging.arrays import Array
from segserve.imaging.io.print_size import Dpi
from segserve.options import Format
from segserve.results import Prediction, paint, semantic
from segserve.results.instances import NUMBER_DTYPE, Instances
from segserve.results.semantic import SemanticResult
from segserve.results.spec import InstanceSpec, ResultSpec, SemanticSpec
from segserve.work import Work

S = TypeVar("S", bound=ResultSpec)

FORMATS: tuple[Format, ...] = ("png", "jpeg", "webp")
_LONGEST_SIDES: dict[Format, int] = {"jpeg": 65_500, "webp": 16_383}
_ENCODING_BYTES: dict[Format, int] = {"png": 0, "jpeg": 5, "webp": 40}
"""What the encoder holds for each pixel."""
_QUALITY = 90
_JFIF_END = 20  # A JPEG starts with its marker and its JFIF segment, which take this many bytes.
_PROFILE_PART = 65_519  # A JPEG's segment holds this much of a profile.
_Tag = ExifTags.Base
_XMP = f'<x:xmpmeta xmlns:x="adobe:ns:meta/" x:xmptk="{SIGNATURE}"/>'.encode()


def overlay(spec: SemanticSpec) -> Writer[Array]:
    layer = semantic.labels(spec)

    def draw(result: SemanticResult, work: Work) -> Array:
        assert result.photo
        return paint.overlay(result.photo, result.whole(layer), spec)

    return Writer((layer,), draw, scratch_bytes=paint.bytes_per_pixel(spec), needs_photo=True)


def instance_overlay(spec: InstanceSpec) -> Writer[Array]:
    def draw(result: Instances, work: Work) -> Array:
        return paint.instance_overlay(result, spec.options.opacity)

    scratch_bytes = paint.bytes_per_pixel(spec) + NUMBER_DTYPE.itemsize
    return Writer((), draw, scratch_bytes=scratch_bytes, needs_photo=True)


def cutout(spec: SemanticSpec) -> Writer[Array]:
    """Its alpha is the chosen classes' probability; with a threshold or no scores, their mask."""
    options = spec.options
    is_soft = spec.has_scores and options.threshold is None
    if is_soft and spec.sieved:
        raise BadOption("min_area needs labels, and a soft cut-out has none; add threshold=0.5")
    if options.background and options.background_image is not None:
        raise BadOption("give background or background_image, not both")
    layer = semantic.alpha(spec) if is_soft else semantic.labels(spec)

    def draw(result: SemanticResult, work: Work) -> Array:
        assert result.photo
        alpha = result.whole(layer) if is_soft else semantic.union(result.whole(layer), spec)
        return paint.cutout(result.photo, alpha, spec, result.foreground)

    scratch_bytes = paint.bytes_per_pixel(spec) + (0 if is_soft else 1)
    return Writer((layer,), draw, scratch_bytes=scratch_bytes, needs_photo=True)


def as_file(draw: Callable[[S], Writer[Array]], form: Format, spec: S) -> Writer[bytes]:
    picture, options = draw(spec), spec.options
    has_background = options.background or options.background_image is not None
    is_transparent = options.output == "cutout" and not has_background
    if is_transparent and form == "jpeg":
        raise BadOption(
            "a JPEG cannot be transparent; add background=white, or use format=png or webp"
        )
    longest = _LONGEST_SIDES.get(form)
    if longest and max(spec.size) > longest:
        raise BadOption(
            f"format={form} holds at most {longest} pixels a side, not {spec.size}; use png"
        )

    def parts(prediction: Prediction, work: Work) -> Iterator[Part]:
        assert prediction.photo
        return encode(picture.write(prediction, work), form, prediction.photo.profile, spec.dpi)

    channels = 4 if is_transparent else 3
    # Deflate leaves about half of a photograph, and the others far less.
    reply_bytes = channels / (2 if form == "png" else 8)
    scratch_bytes = picture.scratch_bytes + _ENCODING_BYTES[form]
    return replace(encoder(picture.layers, parts, reply_bytes, scratch_bytes), needs_photo=True)


def encode(image: Array, form: Format, profile: bytes | None, dpi: Dpi | None) -> Iterator[Part]:
    if form == "png":
        return png.encode(image, profile=profile, dpi=dpi)
    return (_jpeg if form == "jpeg" else _webp)(image, profile, dpi)


def _jpeg(rgb: Array, profile: bytes | None, dpi: Dpi | None) -> Iterator[Part]:
    """OpenCV gives Pillow's bytes, and unlike Pillow it lets other threads run meanwhile."""
    bgr = cv2.cvtColor(rgb, cv2.COLOR_RGB2BGR)
    is_done, file = cv2.imencode(".jpg", bgr, [cv2.IMWRITE_JPEG_QUALITY, _QUALITY])
    assert is_done
    del bgr
    yield b"\xff\xd8" + _segment(0xE0, _jfif(dpi)) + _segment(0xFE, SIGNATURE.encode())
    if profile:
        starts = range(0, len(profile), _PROFILE_PART)
        if len(starts) > 255:
            raise BadOption("the image's colour profile is too large for a JPEG; use format=png")
        for number, start in enumerate(starts, 1):
            header = b"ICC_PROFILE\0" + bytes([number, len(starts)])
            yield _segment(0xE2, header + profile[start : start + _PROFILE_PART])
    yield file.data[_JFIF_END:]


def _jfif(dpi: Dpi | None) -> bytes:
    """Unit 1 is dots in an inch. Unit 0 states only the shape of a pixel."""
    across, down = map(round, dpi or (0, 0))
    density = (1, across, down) if across and down else (0, 1, 1)
    return b"JFIF\0\1\1" + struct.pack(">BHHxx", *density)


def _segment(marker: int, body: bytes) -> bytes:
    return struct.pack(">BBH", 0xFF, marker, len(body) + 2) + body


def _webp(image: Array, profile: bytes | None, dpi: Dpi | None) -> Iterator[Part]:
    exif = Image.Exif()
    if dpi:
        exif.update({_Tag.XResolution: dpi[0], _Tag.YResolution: dpi[1], _Tag.ResolutionUnit: 2})
    about = {"icc_profile": profile, "xmp": _XMP, "exif": exif.tobytes() if dpi else b""}
    file = io.BytesIO()
    Image.fromarray(image).save(file, "WEBP", quality=_QUALITY, method=2, **about)
    yield file.getbuffer()
