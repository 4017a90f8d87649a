"""What a TIFF's tags say that its samples mean."""

import math
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from PIL import ExifTags

from segserve.errors import UnsupportedImage
from segserve.imaging.arrays import Array
from segserve.imaging.io.bands import Bands
from segserve.imaging.io.meaning import Meaning

Tags = Mapping[int, Any]
WHITE_IS_ZERO, GREY, RGB, PALETTE, CMYK, YCBCR, LAB = 0, 1, 2, 3, 5, 6, 8
PREMULTIPLIED_ALPHA, STRAIGHT_ALPHA = 1, 2
GDAL_METADATA, _GDAL_NODATA = 42112, 42113

_Tag = ExifTags.Base
_COLOR_COUNTS = {RGB: 3, CMYK: 4, YCBCR: 3, LAB: 3}
_KINDS = {1: "u", 2: "i", 3: "f", 4: "u"}  # The keys are values of SampleFormat.
_FAX_COMPRESSIONS = (2, 3, 4)
_ROLE = re.compile(r'sample="(\d{1,5})" role="colorinterp">(\w+)<')
_MOST_BANDS = 4096


def numbers(tags: Tags, tag: int, default: int) -> tuple[int, ...]:
    value = tags.get(tag, default)
    return value if isinstance(value, tuple) else (value,)


def photometric(tags: Tags) -> int:
    """The tag's value, or the usual one where a file leaves it out."""
    if _Tag.PhotometricInterpretation in tags:
        return int(tags[_Tag.PhotometricInterpretation])
    if tags.get(_Tag.Compression) in _FAX_COMPRESSIONS:
        return WHITE_IS_ZERO
    return RGB if tags.get(_Tag.SamplesPerPixel) in (3, 4) else GREY


def meaning_of(tags: Tags) -> Meaning:
    """YCbCr and Lab count as RGB, since libtiff converts them for every decoder."""
    kind, count = photometric(tags), int(tags.get(_Tag.SamplesPerPixel, 1))
    dtype, white = _sample_type(tags, count)
    color_count = _COLOR_COUNTS.get(kind, 1)
    if count < color_count or (kind in (YCBCR, LAB) and white != 255):
        raise UnsupportedImage(
            f"the TIFF has {count} {dtype} bands of photometric kind {kind}; save it as RGB or grey"
        )
    if kind in (WHITE_IS_ZERO, PALETTE, CMYK) and white is None:
        raise UnsupportedImage(
            "the TIFF says that its lowest sample is white, or that its samples index a palette, "
            "which floats and signed samples leave open to doubt; save it with the lowest as black"
        )
    # OpenCV writes RGBA without saying that the last band is alpha.
    unstated = STRAIGHT_ALPHA if (kind, count) in ((RGB, 4), (GREY, 2)) else 0
    extras = dict(enumerate(numbers(tags, _Tag.ExtraSamples, unstated), color_count))
    if len(extras) < count - color_count:  # Those that are described are the last.
        extras = dict(enumerate(extras.values(), count - len(extras)))
    alphas = [i for i in range(count) if extras.get(i) in (PREMULTIPLIED_ALPHA, STRAIGHT_ALPHA)]
    alpha = alphas[0] if alphas else None
    nodata = float(tags.get(_GDAL_NODATA, math.nan))
    is_straight = numbers(tags, _Tag.ExtraSamples, 0) == (STRAIGHT_ALPHA,)
    stored = Bands(
        count,
        dtype,
        white,
        (0, 1, 2) if color_count >= 3 else _grey_band(count, alpha),
        alpha,
        nodata=None if math.isnan(nodata) else nodata,
        unassociated_alpha=is_straight and (kind, count, white) == (RGB, 4, 255),
    )
    meaning = Meaning(
        stored,
        white_is_zero=kind == WHITE_IS_ZERO,
        cmyk=kind == CMYK,
        premultiplied=alpha is not None and extras[alpha] == PREMULTIPLIED_ALPHA,
        palette=_palette(tags) if kind == PALETTE else None,
    )
    roles = _ROLE.findall(str(tags.get(GDAL_METADATA, "")))
    return with_roles(meaning, {int(index): role for index, role in roles})


def with_roles(meaning: Meaning, roles: Mapping[int, str]) -> Meaning:
    """GDAL may say of any band, counted from 0, that it is red, green, blue or alpha."""
    stored = meaning.stored
    if not roles or meaning.cmyk or meaning.palette is not None:
        return meaning
    names = [""] * stored.count
    if len(stored.colors) == 3:
        for index, name in zip(stored.colors, ("red", "green", "blue"), strict=True):
            names[index] = name
    if stored.alpha is not None:
        names[stored.alpha] = "alpha"
    names = [roles.get(index, name).lower() for index, name in enumerate(names)]
    alpha = names.index("alpha", 1) if "alpha" in names[1:] else None
    if {"red", "green", "blue"} <= set(names):
        colors: tuple[int, ...] = (names.index("red"), names.index("green"), names.index("blue"))
    else:
        colors = _grey_band(stored.count, alpha)
    return replace(meaning, stored=replace(stored, colors=colors, alpha=alpha))


def _grey_band(count: int, alpha: int | None) -> tuple[int, ...]:
    return (0,) if count == (1 if alpha is None else 2) else ()


def _sample_type(tags: Tags, count: int) -> tuple[np.dtype[Any], int | None]:
    """The type that holds a sample, and the greatest sample if it is unsigned."""
    bits = max(numbers(tags, _Tag.BitsPerSample, 1))
    kind = _KINDS.get(max(numbers(tags, _Tag.SampleFormat, 1)))
    if not kind or not 0 < count <= _MOST_BANDS or not 0 < bits <= 64:
        raise UnsupportedImage(
            f"the TIFF has {count} bands of {bits}-bit {'' if kind else 'complex '}samples; send at "
            f"most {_MOST_BANDS} bands of real numbers"
        )
    sizes = (4, 8) if kind == "f" else (1, 2, 4, 8)
    size = next(size for size in sizes if bits <= 8 * size)
    return np.dtype(f"{kind}{size}"), 2**bits - 1 if kind == "u" else None


def _palette(tags: Tags) -> Array:
    if _Tag.ColorMap not in tags:
        raise ValueError("it lacks its palette")
    table = np.reshape(tags[_Tag.ColorMap], (3, -1)).T
    # The entries should have 16 bits, but some writers give bytes.
    return np.ascontiguousarray(table >> 8 if table.max() > 255 else table, np.uint8)
