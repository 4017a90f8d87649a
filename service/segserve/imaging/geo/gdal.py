"""GDAL's settings, its share of the memory budget, and the GeoTIFFs that we write with it."""

import warnings
from typing import Any

import numpy as np
import rasterio
from rasterio.errors import NotGeoreferencedWarning

from segserve.geometry import Size, Window
from segserve.system.limits import MB
from segserve.work import Work

Dataset = Any
BLOCK = 256
_CACHE_BYTES, _LIBRARY_BYTES = 32 * MB, 48 * MB

warnings.filterwarnings("ignore", category=NotGeoreferencedWarning)
# Left alone, it takes a twentieth of the machine's memory, or what the environment allows it.
rasterio.env.set_gdal_config("GDAL_CACHEMAX", _CACHE_BYTES)


def count_in_budget(context: Work) -> None:
    context.count_once("GDAL", _CACHE_BYTES + _LIBRARY_BYTES)


def environment(sidecars: bool = False) -> Any:
    """Every call of GDAL is made inside this. Without `sidecars` it looks for no other file."""
    alone = {"GDAL_DISABLE_READDIR_ON_OPEN": "EMPTY_DIR", "GDAL_PAM_ENABLED": "NO"}
    return rasterio.Env(
        # Otherwise a JPEG block that is cut short would be filled with grey.
        GDAL_ERROR_ON_LIBJPEG_WARNING="YES",
        GDAL_NUM_THREADS="1",  # Each thread would hold blocks of its own.
        GDAL_GEOREF_SOURCES="PAM,INTERNAL,TABFILE",  # We read world files ourselves.
        **{} if sidecars else alone,
    )


def window_of(window: Window) -> Any:
    return rasterio.windows.Window(*window)


def new_tiff(path: str, size: Size, count: int, dtype: np.dtype[Any], **more: Any) -> Dataset:
    """A tiled and deflated TIFF, open for writing."""
    return rasterio.open(
        path,
        "w",
        "GTiff",
        *size,
        count,
        dtype=dtype,
        tiled=True,
        blockxsize=BLOCK,
        blockysize=BLOCK,
        interleave="band",
        compress="deflate",
        zlevel=1 if dtype.kind == "f" else 3,
        bigtiff="if_safer",
        **more,
    )
