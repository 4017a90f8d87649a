"""A TIFF as GDAL reads it: any bands, any depth, a window at a time, and with its georeference."""

import re
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import rasterio
from rasterio.enums import MaskFlags

from segserve.errors import DamagedImage, UnsupportedImage
from segserve.geometry import Size, Window
from segserve.imaging.arrays import Array
from segserve.imaging.geo import gdal, sidecars
from segserve.imaging.geo.georeference import Georeference
from segserve.imaging.geo.sidecars import Sidecars, UnreadSidecar
from segserve.imaging.io.decoders import decoding
from segserve.imaging.io.source import Source
from segserve.imaging.io.tiff_directories import crs_text
from segserve.imaging.io.tiff_tags import TiffTags, WebPTables
from segserve.work import Work

_GRID_FILE = re.compile(
    r'grids\s*=(?!@null[\s"|])|PARAMETERFILE|_GRIDS|\binit\s*=(?!epsg:)|\bfile\s*=', re.IGNORECASE
)
_OTHER_FILE = (
    "the TIFF names another file, for its overviews or for a grid of its CRS, and an upload may "
    "not; remove that from its metadata, or use segserve segment"
)
_BLOCK_COPIES = 3  # A block is held as stored, as decoded, and split into bands.


class Raster(Source):
    """The GTiff driver alone opens it. Only a local file may have others beside it, such as a .tfw."""

    def __init__(
        self, image: bytes | Path, tags: TiffTags, beside: Sidecars, context: Work
    ) -> None:
        gdal.count_in_budget(context)
        self.on_disk = isinstance(image, Path)
        self._tags = tags
        self._tables = WebPTables(image, tags, context)
        self.meaning = tags.meaning
        self.profile = tags.profile
        self.dpi = tags.dpi
        self.is_tiff = True
        opened = ExitStack()
        weakref.finalize(self, opened.close)
        with self._reading():
            if isinstance(image, Path):
                path = str(image.absolute())
            elif _GRID_FILE.search(crs_text(image, tags.offset)):
                # PROJ would open it along with the TIFF.
                raise UnsupportedImage(_OTHER_FILE)
            else:
                self.stored_bytes = len(image)
                file = rasterio.MemoryFile(image)
                opened.callback(file.close)
                path = file.name
            if tags.offset:
                path = f"GTIFF_DIR:off:{tags.offset}:{path}"
            if tags.meaning.cmyk:  # Otherwise GDAL would convert the samples.
                path = f"GTIFF_RAW:{path}"
            self._dataset = dataset = rasterio.open(path, driver="GTiff", sharing=False)
            opened.callback(dataset.close)
            if not self.on_disk and _names_other_files(dataset):
                raise UnsupportedImage(_OTHER_FILE)
            self.size = Size(dataset.width, dataset.height)
            self.georeference, self.unread_georeference = _place(dataset, beside)
            self.block_height = dataset.block_shapes[0][0]
            self._has_own_mask = _has_mask(dataset)
        if beside.mask and not self._has_own_mask:
            raise UnsupportedImage(
                f"{beside.mask.name}, beside the image, cannot be read as its mask; mend or remove "
                "it. Its name must be the image's, with .msk added"
            )

    @property
    def has_mask(self) -> bool:
        return self._has_own_mask or self.meaning.has_mask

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
        tags = self._tags
        # GDAL shows one long strip as many rows, but may still load all that the strip stores.
        rows, columns = self._dataset.block_shapes[0]
        pixels = rows * columns * self._dataset.count * tags.bands.dtype.itemsize
        mask = tags.mask_block.pixels if tags.mask_block else 0
        return int(_BLOCK_COPIES * (pixels + mask) + tags.block_bytes)

    def stored_samples(self, indexes: tuple[int, ...], window: Window) -> Array:
        numbers = [index + 1 for index in indexes]
        dtype = self.meaning.stored.dtype
        with self._tables.reserving(window), self._reading():
            planes: Array = self._dataset.read(
                numbers, window=gdal.window_of(window), out_dtype=dtype
            )
        return planes.transpose(1, 2, 0)

    def mask(self, window: Window) -> Array | None:
        by_value = super().mask(window)
        if not self._has_own_mask:
            return by_value
        with self._tables.reserving(window), self._reading():
            valid: Array = self._dataset.read_masks(1, window=gdal.window_of(window)) > 0
        return valid if by_value is None else valid & by_value


def read_place(
    path: Path, format: str, beside: Sidecars, context: Work
) -> tuple[Georeference | None, str | None]:
    """The georeference of a local file whose pixels another decoder reads, or why it is unread."""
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
        return _place(dataset, beside)


def _place(dataset: gdal.Dataset, beside: Sidecars) -> tuple[Georeference | None, str | None]:
    try:
        return Georeference.of(dataset, beside), None
    except UnreadSidecar as error:
        return None, str(error)


def _has_mask(dataset: gdal.Dataset) -> bool:
    """Whether anything but an alpha band or a nodata value for each band says where there is data."""
    flags = dataset.mask_flag_enums[0]
    return MaskFlags.per_dataset in flags and MaskFlags.alpha not in flags


def _names_other_files(dataset: gdal.Dataset) -> bool:
    """GDAL follows these names as soon as it is asked for a mask, and PROJ when it transforms."""
    wkt = dataset.crs.to_wkt() if dataset.crs else ""
    return bool(dataset.tags(ns="OVERVIEWS") or _GRID_FILE.search(wkt))
