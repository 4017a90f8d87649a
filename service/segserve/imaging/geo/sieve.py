"""`min_area` for a result that is larger than memory: GDAL sieves it in a temporary file."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from tempfile import TemporaryDirectory

import numpy as np
import rasterio
from rasterio import features

from segserve.context import RequestContext
from segserve.geometry import Size
from segserve.imaging.arrays import Array
from segserve.imaging.geo import gdal
from segserve.imaging.postprocess.blocks import Block

# GDAL keeps a record of each pixel that continues no region above it or to its left.
_BYTES_PER_START = 48


def sieved(
    blocks: Iterator[Block],
    is_labels: Sequence[bool],
    size: Size,
    least: int,
    connectivity: int,
    context: RequestContext,
) -> Iterator[Block]:
    """The same blocks, once the last of them has been computed."""
    with TemporaryDirectory(prefix="segserve-") as folder, ExitStack() as stack:
        files: list[gdal.Dataset] = []
        windows, starts = [], 0
        for block in blocks:
            valid = np.ones(block.window.size.shape, bool) if block.valid is None else block.valid
            depths = [array.shape[:-2] for array in block.arrays]
            for index, array in enumerate([*block.arrays, valid.view(np.uint8)]):
                planes = array.reshape(-1, *array.shape[-2:])
                if index == len(files):
                    new = gdal.new_tiff(f"{folder}/{index}.tif", size, len(planes), planes.dtype)
                    files.append(stack.enter_context(new))
                files[index].write(planes, window=gdal.window_of(block.window))
            windows.append(block.window)
            starts += sum(_starts(a) for a, own in zip(block.arrays, is_labels, strict=True) if own)

        *files, mask = files
        with context.reserving(_BYTES_PER_START * starts), context.timed("postprocess"):
            for file, own in zip(files, is_labels, strict=True):
                for band in (rasterio.band(file, number) for number in file.indexes if own):
                    within = min(least, size.pixels - 1)  # GDAL refuses more.
                    _sieve_in_place(band, within, rasterio.band(mask, 1), connectivity)
        for window in windows:
            place = gdal.window_of(window)
            arrays = [
                file.read(window=place).reshape(depth + window.size.shape)
                for file, depth in zip(files, depths, strict=True)
            ]
            yield Block(window, arrays, mask.read(1, window=place).view(bool))


def _sieve_in_place(
    band: rasterio.Band, least: int, mask: rasterio.Band, connectivity: int
) -> None:
    try:
        features.sieve(band, least, band, mask, connectivity)
    except (TypeError, UnboundLocalError) as error:
        # Once GDAL has written the band, rasterio tries to copy it out as if `out` were an array.
        # Versions 1.4 and 1.5 each fail at that in their own words.
        if not any(words in str(error) for words in ("DatasetWriter to numpy.ndarray", "norm_out")):
            raise


def _starts(labels: Array) -> int:
    inner = labels[..., 1:, 1:]
    return int(np.count_nonzero((inner != labels[..., :-1, 1:]) & (inner != labels[..., 1:, :-1])))
