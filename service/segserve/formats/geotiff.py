"""`format=tiff`: a result on its source's grid. This module needs the geo extra."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import rasterio

from segserve.context import RequestContext
from segserve.formats.signature import SIGNATURE
from segserve.imaging.classes import Color
from segserve.imaging.geo import gdal
from segserve.imaging.postprocess.blocks import Block
from segserve.imaging.postprocess.prediction import ResultSpec


@dataclass(frozen=True)
class GeoTiff:
    """The bands of the file that a result becomes."""

    spec: ResultSpec
    dtype: np.dtype[Any]
    names: Sequence[str]
    """One for each band."""
    colors: Sequence[Color] = ()

    def encode(self, blocks: Iterable[Block], context: RequestContext) -> bytes:
        with rasterio.MemoryFile() as file:
            self.save(file.name, blocks, context)
            return bytes(file.getbuffer())

    def save(self, path: str, blocks: Iterable[Block], context: RequestContext) -> None:
        gdal.count_in_budget(context.scheduler)
        grid = self.spec.georeference
        nodata = np.nan if self.dtype.kind == "f" else np.iinfo(self.dtype).max
        place = {"crs": grid.crs, "transform": grid.transform} if grid else {}
        with gdal.new_tiff(
            path, self.spec.size, len(self.names), self.dtype, nodata=nodata, **place
        ) as file:
            file.update_tags(TIFFTAG_SOFTWARE=SIGNATURE)
            file.descriptions = tuple(self.names)
            if self.colors:
                file.write_colormap(1, dict(enumerate(self.colors)))
            for block in blocks:
                (array,), window = block.arrays, block.window
                planes = array.reshape(-1, *window.size.shape)
                for top in range(0, window.height, gdal.BLOCK):
                    context.check_cancelled()
                    rows = planes[:, top : top + gdal.BLOCK].astype(self.dtype)
                    if block.valid is not None:
                        np.copyto(rows, nodata, "unsafe", ~block.valid[top : top + gdal.BLOCK])
                    part = window._replace(top=window.top + top, height=rows.shape[1])
                    file.write(rows, window=gdal.window_of(part))
