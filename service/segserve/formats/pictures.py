"""Overlays and cut-outs as PNG, JPEG or WebP, with the photo's colour profile and print size."""

import io
from collections.abc import Iterator

from PIL import ExifTags, Image

from segserve.formats import png
from segserve.formats.signature import SIGNATURE
from segserve.formats.writer import Part
from segserve.imaging.arrays import Array
from segserve.imaging.io.print_size import Dpi
from segserve.options import Format

LONGEST_SIDES: dict[Format, int] = {"jpeg": 65_500, "webp": 16_383}
ENCODING_BYTES: dict[Format, int] = {"png": 0, "jpeg": 5, "webp": 40}
"""What the encoder holds for each pixel."""
_QUALITY = 90
_Tag = ExifTags.Base
_XMP = f'<x:xmpmeta xmlns:x="adobe:ns:meta/" x:xmptk="{SIGNATURE}"/>'.encode()


def encode(image: Array, form: Format, profile: bytes | None, dpi: Dpi | None) -> Iterator[Part]:
    if form == "png":
        yield from png.encode(image, profile=profile, dpi=dpi)
        return
    file, picture = io.BytesIO(), Image.fromarray(image)
    if form == "jpeg":
        picture.save(file, "JPEG", quality=_QUALITY, icc_profile=profile, dpi=dpi or (0, 0))
        comment = SIGNATURE.encode()
        # Pillow would put the comment behind the profile. JFIF's own 20 bytes must come first.
        yield bytes(file.getbuffer()[:20]) + b"\xff\xfe" + (len(comment) + 2).to_bytes(2) + comment
        yield file.getbuffer()[20:]
    else:
        exif = Image.Exif()
        if dpi:
            exif.update(
                {_Tag.XResolution: dpi[0], _Tag.YResolution: dpi[1], _Tag.ResolutionUnit: 2}
            )
        about = {"icc_profile": profile, "xmp": _XMP, "exif": exif.tobytes() if dpi else b""}
        picture.save(file, "WEBP", quality=_QUALITY, method=2, **about)
        yield file.getbuffer()
