"""Whether the geo extra is installed."""

from functools import cache
from importlib.util import find_spec

from segserve.errors import BadOption

INSTALL = "pip install '.[geo]' (in segserve's checkout)"


@cache
def has_geo() -> bool:
    return find_spec("rasterio") is not None


def require_geo(feature: str) -> None:
    if not has_geo():
        raise BadOption(f"{feature} needs the geo extra; install it: {INSTALL}")
