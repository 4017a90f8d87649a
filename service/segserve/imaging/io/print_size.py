"""An image's dots per inch, which a result must keep if it is to print at the same size."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from PIL import ExifTags

Dpi = tuple[float, float]
"""Across and down, once the image is upright."""

_Tag = ExifTags.Base
_PER_INCH = {2: 1.0, 3: 2.54}  # The units of TIFF and EXIF are 2 for inches and 3 for centimetres.


def checked(given: Any, turned: bool, factor: float = 1) -> Dpi | None:
    """The resolution that a file gives, or None if it is nonsense, which spoils no pixel."""
    with suppress(TypeError, ValueError, ArithmeticError):
        across, down = (float(value) * factor for value in given)
        if 1 < across <= 65_535 and 1 < down <= 65_535:
            return (down, across) if turned else (across, down)
    return None


def from_tags(tags: Mapping[int, Any], turned: bool) -> Dpi | None:
    factor = _PER_INCH.get(tags.get(_Tag.ResolutionUnit, 2), 0)
    return checked((tags.get(_Tag.XResolution), tags.get(_Tag.YResolution)), turned, factor)
