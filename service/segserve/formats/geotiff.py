"""`format=tiff`: a result on its source's grid. This module needs the geo extra."""

import errno
import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import rasterio
from isal import isal_zlib
from rasterio.errors import RasterioIOError

from segserve.errors import printable
from segserve.formats.signature import SIGNATURE
from segserve.geometry import Window
from segserve.imaging.arrays import Array
from segserve.imaging.classes import Color
from segserve.imaging.geo import gdal
from segserve.results.semantic import Block
from segserve.results.spec import ResultSpec
from segserve.system.limits import MB
from segserve.work import Work

Blocks = Iterable[tuple[Block, Array]]
"""Each block of a result, with the pixels to write for it."""


@dataclass(frozen=True)
class GeoTiff:
    """The bands of the file that a result becomes."""

    spec: ResultSpec
    dtype: np.dtype[Any]
    names: Sequence[str]
    """One for each band."""
    colors: Sequence[Color] = ()

    def encode(self, blocks: Blocks, context: Work) -> bytes:
        with rasterio.MemoryFile() as file:
            self._write(file.name, blocks, context)
            return bytes(file.getbuffer())

    def save(self, path: Path, blocks: Blocks, context: Work) -> None:
        """GDAL only logs the writes that fail as it closes a file, so all is read back."""
        name = os.fsencode(path).decode(errors="replace")
        if name != str(path):
            raise OSError(errno.EINVAL, "GDAL needs a folder whose name is UTF-8")
        with suppress(RasterioIOError):
            written = self._write(name, blocks, context)
            with gdal.environment(), rasterio.open(name, driver="GTiff") as file:
                for window, checksum in written.items():
                    context.check_cancelled()
                    if isal_zlib.crc32(file.read(window=gdal.window_of(window)).data) != checksum:
                        break
                else:
                    return
        with path.open(
            "ab"
        ) as file:  # This meets the system's own error, which GDAL does not give.
            file.write(bytes(MB))
        raise OSError(errno.EIO, "GDAL could not write all of it; check that the disk has room")

    def _write(self, path: str, blocks: Blocks, context: Work) -> dict[Window, int]:
        """Returns a checksum of each part."""
        gdal.count_in_budget(context)
        spec, written = self.spec, {}
        nodata = np.nan if self.dtype.kind == "f" else np.iinfo(self.dtype).max
        place = spec.georeference.profile() if spec.georeference else {}
        with (
            gdal.environment(),
            gdal.new_tiff(
                path, spec.size, len(self.names), self.dtype, nodata=nodata, **place
            ) as file,
        ):
            file.update_tags(TIFFTAG_SOFTWARE=SIGNATURE)
            if spec.dpi:
                dots = dict(
                    zip(("TIFFTAG_XRESOLUTION", "TIFFTAG_YRESOLUTION"), spec.dpi, strict=True)
                )
                file.update_tags(**dots, TIFFTAG_RESOLUTIONUNIT=2)
            # XML holds no control characters.
            file.descriptions = tuple(map(printable, self.names))
            if self.colors:
                file.write_colormap(1, dict(enumerate(self.colors)))
            for block, array in blocks:
                window = block.window
                planes = array.reshape(-1, *window.size.shape)
                for top in range(0, window.height, gdal.BLOCK):
                    context.check_cancelled()
                    rows = planes[:, top : top + gdal.BLOCK].astype(self.dtype, order="C")
                    if block.valid is not None:
                        np.copyto(rows, nodata, "unsafe", ~block.valid[top : top + gdal.BLOCK])
                    part = window._replace(top=window.top + top, height=rows.shape[1])
                    file.write(rows, window=gdal.window_of(part))
                    written[part] = isal_zlib.crc32(rows.data)
        return written
