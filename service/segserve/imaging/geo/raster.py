"""A TIFF as GDAL reads it: any bands, any depth, a window at a time, and with its georeference."""

import math
import re
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
import rasterio
from rasterio.enums import ColorInterp, MaskFlags

from segserve.errors import DamagedImage, UnsupportedImage
from segserve.geometry import Size, Window
from segserve.imaging.arrays import Array
from segserve.imaging.geo import gdal, sidecars
from segserve.imaging.geo.georeference import Georeference
from segserve.imaging.io.bands import Bands
from segserve.imaging.io.metered import decoding
from segserve.imaging.io.source import Source
from segserve.imaging.io.tiff_tags import TiffTags, crs_text
from segserve.work import Work

_RGB = (ColorInterp.red, ColorInterp.green, ColorInterp.blue)
_GRID_FILE = re.compile(
    r'grids\s*=(?!@null[\s"|])|PARAMETERFILE|_GRIDS|\binit\s*=(?!epsg:)|\bfile\s*=', re.IGNORECASE
)
_OTHER_FILE = (
    "the TIFF names another file, for its overviews or for a grid of its CRS, and an upload may "
    "not; remove that from its metadata, or use segserve segment"
)
_BLOCK_COPIES = 3  # A block is held as stored, as decoded, and split into bands.
_MOST_BANDS = 4096


class Raster(Source):
    """The GTiff driver alone opens it. Only a local file may have others beside it, such as a .tfw."""

    def __init__(self, image: bytes | Path, tags: TiffTags, context: Work) -> None:
        gdal.count_in_budget(context)
        self.on_disk, self._tags, opened = isinstance(image, Path), tags, ExitStack()
        weakref.finalize(self, opened.close)
        with self._reading():
            if isinstance(image, Path):
                path = str(image.absolute())
            elif _GRID_FILE.search(crs_text(image, tags.offset)):
                # PROJ would open it along with the TIFF.
                raise UnsupportedImage(_OTHER_FILE)
            else:
                self.stored_bytes, file = len(image), rasterio.MemoryFile(image)
                opened.callback(file.close)
                path = file.name
            if tags.offset:
                path = f"GTIFF_DIR:off:{tags.offset}:{path}"
            self._dataset = dataset = rasterio.open(path, driver="GTiff", sharing=False)
            opened.callback(dataset.close)
            if not self.on_disk and _names_other_files(dataset):
                raise UnsupportedImage(_OTHER_FILE)
            self.size, self.profile = Size(dataset.width, dataset.height), tags.profile
            self.bands, self._palette = _bands(dataset, tags)
            self.georeference = Georeference.of(dataset, image if isinstance(image, Path) else None)
            self.dpi, self.is_tiff = tags.dpi, True
            self._block = Size(*dataset.block_shapes[0][::-1])
            self.block_height = self._block.height
            self.has_mask = _has_mask(dataset) or (
                self._palette is not None and dataset.nodata is not None
            )

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            with decoding("TIFF"), gdal.environment(sidecars=self.on_disk):
                yield
        except DamagedImage as error:
            if "missing codec" in str(error).lower() or "not configured" in str(error):
                raise UnsupportedImage(
                    f"the TIFF has {self._tags.compression} compression, which this GDAL lacks; save "
                    "it with deflate"
                ) from None
            raise DamagedImage(
                re.sub(r"'?(/vsimem/)?[\w/-]{36,}\.tif'?[:,]? ?", "", str(error))
            ) from None

    def decoding_bytes(self, samples: bool) -> int:
        pixel_bytes = self._dataset.count * np.dtype(self._dataset.dtypes[0]).itemsize
        return int(_BLOCK_COPIES * self._block.pixels * pixel_bytes)

    def picture(self, grey: bool, least: Size | None = None) -> Array:
        raise TypeError("a raster gives only samples")

    def samples(self, indexes: tuple[int, ...], window: Window) -> Array:
        if self._palette is not None:
            colors: Array = self._palette[:, list(indexes)][self._read([1], window)[0]]
            return colors
        return self._read([index + 1 for index in indexes], window).transpose(1, 2, 0)

    def mask(self, window: Window) -> Array | None:
        if not self.has_mask:
            return None
        with self._reading():
            valid: Array = self._dataset.read_masks(1, window=gdal.window_of(window)) > 0
        return valid

    def _read(self, numbers: list[int], window: Window) -> Array:
        with self._reading():
            samples: Array = self._dataset.read(numbers, window=gdal.window_of(window))
        return samples


def read_sidecars(
    path: Path, format: str, context: Work
) -> tuple[Georeference | None, float | None]:
    """The georeference and the nodata value of a local file whose pixels another decoder reads."""
    gdal.count_in_budget(context)
    with (
        decoding(format),
        gdal.environment(sidecars=True),
        rasterio.open(path.absolute(), driver=sidecars.DRIVERS[format]) as dataset,
    ):
        if _has_mask(dataset) and dataset.nodata is None:
            raise UnsupportedImage(
                f"the {format} file has a mask of where its data is, which is read only in a TIFF; "
                "convert it, as with gdal_translate"
            )
        by_value = dataset.colorinterp[0] is not ColorInterp.palette
        return Georeference.of(dataset, path), dataset.nodata if by_value else None


def _has_mask(dataset: gdal.Dataset) -> bool:
    """Whether anything but an alpha band or a nodata value for each band says where there is data."""
    flags = dataset.mask_flag_enums[0]
    return MaskFlags.per_dataset in flags and MaskFlags.alpha not in flags


def _names_other_files(dataset: gdal.Dataset) -> bool:
    """GDAL follows these names as soon as it is asked for a mask, and PROJ when it transforms."""
    wkt = dataset.crs.to_wkt() if dataset.crs else ""
    return bool(dataset.tags(ns="OVERVIEWS") or _GRID_FILE.search(wkt))


def _bands(dataset: gdal.Dataset, tags: TiffTags) -> tuple[Bands, Array | None]:
    """The bands, and the table of colours if they come from one."""
    kinds = dataset.colorinterp
    if "complex" in dataset.dtypes[0] or dataset.count > _MOST_BANDS:
        raise UnsupportedImage(
            f"the TIFF has {dataset.count} bands of {dataset.dtypes[0]}; send at most {_MOST_BANDS} "
            "bands of real numbers"
        )
    if kinds[0] is ColorInterp.palette and not tags.bands.inverted:
        table = np.array([color[:3] for color in dataset.colormap(1).values()], np.uint8)
        grey = len(tags.bands.colors) == 1  # GDAL also gives a palette to some grey images.
        return replace(Bands.of_picture(grey, alpha=False), picture=False), table
    dtype = np.dtype(dataset.dtypes[0])
    bits = int(dataset.tags(1, ns="IMAGE_STRUCTURE").get("NBITS", 8 * dtype.itemsize))
    alpha = kinds.index(ColorInterp.alpha) if ColorInterp.alpha in kinds[1:] else None
    colors: tuple[int, ...] = ()
    if set(_RGB) <= set(kinds):
        colors = tuple(map(kinds.index, _RGB))
    elif dataset.count == 1 + bool(alpha):
        colors = (0,)
    white = 2**bits - 1 if dtype.kind == "u" else None
    nodata = None if dataset.nodata is None or math.isnan(dataset.nodata) else dataset.nodata
    return Bands(
        dataset.count, dtype, white, colors, alpha, False, nodata, tags.bands.inverted
    ), None
