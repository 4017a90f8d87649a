"""An instance model's run over the tiles of an image, which is in memory or is read by window."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from segserve.context import RequestContext
from segserve.geometry import Size, Window
from segserve.imaging import tiles
from segserve.imaging.arrays import Array
from segserve.imaging.io.bands import BandSelection
from segserve.imaging.io.reader import ImageReader
from segserve.imaging.tiles import Grid, Tile
from segserve.predictors import planning
from segserve.predictors.instances.canvas import Canvas, Pixels
from segserve.predictors.instances.frame import box_of
from segserve.predictors.instances.merging import Merger
from segserve.predictors.predictor import Decoded, Plan, Progress, Request
from segserve.results.instances import BLOCK, Instance, Instances
from segserve.results.semantic import Layer
from segserve.results.spec import InstanceSpec
from segserve.system.limits import MB

_BAND_PIXELS = 1 << 22  # About this many of the image's pixels are read at once.
_CHUNK_BYTES = 48 * MB


@dataclass(frozen=True)
class TiledRun:
    """The tiles of one request. Their grid lies over the window at the model's resolution."""

    spec: InstanceSpec
    window: Window
    selection: BandSelection
    grid: Grid
    find: Callable[[Array, RequestContext], Iterable[Instance]]
    """Runs the model on the pixels of one whole tile."""
    band_rows: int = 256
    """How many of the image's rows are read at once."""

    @property
    def _pixel_bytes(self) -> int:
        """For each pixel of the canvas, with its two masks."""
        resampled = self.grid.size != self.window.size
        return 2 + (4 * self.selection.channels if resampled else self.selection.pixel_bytes)

    @property
    def _chunk_width(self) -> int:
        """Tiles are read side by side, since a TIFF is often stored in rows of its whole width."""
        grid = self.grid
        by_canvas = _CHUNK_BYTES // (self._pixel_bytes * grid.tile.height)
        by_source = _BAND_PIXELS // self.band_rows * grid.size.width // self.window.width
        return min(grid.size.width, max(grid.tile.width, min(by_canvas, by_source)))

    @property
    def reading_bytes(self) -> int:
        """A chunk of tiles, one tile's copy, and a band of the image as it is resampled."""
        grid = self.grid
        across = self.window.width / grid.size.width
        down = self.window.height / grid.size.height
        width = self._chunk_width
        rows = min(self.band_rows, grid.tile.height * down) + 2 * math.ceil(down)
        band = rows * width * across * (self.selection.converting_bytes + 3)
        if grid.size != self.window.size:
            band += 12 * self.selection.channels * width * rows * max(1, 1 / down)
        return int((width + grid.tile.width) * grid.tile.height * self._pixel_bytes + band)

    def in_memory(self, image: Decoded, _: Sequence[Layer], context: RequestContext) -> Instances:
        pixels = Pixels.in_memory(image.take(), image.valid)
        instances = []
        for instance in self._instances(pixels, lambda done, total: None, context):
            context.reserve(instance.nbytes)
            instances.append(instance)
        instances.sort(key=lambda instance: -instance.score)
        return Instances(self.spec, instances, image.valid)

    def by_window(
        self, reader: ImageReader, progress: Progress, context: RequestContext
    ) -> Instances:
        """The network runs as the result's instances are read."""

        def read(window: Window) -> tuple[Array, Array | None]:
            placed = window.moved(*self.window[:2])
            if self.spec.has_nodata:
                return reader.read_with_mask(placed)
            return reader.read(placed), None

        def valid(window: Window) -> Array | None:
            return reader.valid(window.moved(*self.window[:2])) if self.spec.has_nodata else None

        items = self._instances(Pixels(read, valid), progress, context)
        return Instances(self.spec, items, read_valid=valid)

    def _instances(
        self, image: Pixels, progress: Progress, context: RequestContext
    ) -> Iterator[Instance]:
        """Each object that `classes` and `min_area` leave, from the top of the image down."""
        grid = self.grid
        canvas = Canvas(image, self.window.size, grid.size, self.band_rows)
        merger = Merger(grid, context)
        with_nodata = set[Tile]()
        ids = set(self.spec.ids)
        least = max(1, self.spec.options.min_area or 0)
        total = self.window.size.pixels
        done = 0
        progress(0, total)
        for row, next_top in enumerate([*grid.tops[1:], None]):
            for tile, pixels, data, has_nodata in self._row(row, canvas, context):
                context.yield_slot()
                if has_nodata:
                    with_nodata.add(tile)
                if data.any():
                    with context.timed("postprocess"):
                        merger.add(tile, self._found(tile, pixels, data, context))
                done += 1
                progress(total * done // len(grid), total)
            for found in merger.finish_row(next_top):
                if found.class_id not in ids:
                    continue
                with context.timed("postprocess"):
                    under = grid.tiles_over(found.mask.bounds.grown(1)) if with_nodata else []
                    instance = canvas.to_source(found, not with_nodata.isdisjoint(under), context)
                if instance.mask.pixels >= least:
                    yield instance

    def _row(
        self, row: int, canvas: Canvas, context: RequestContext
    ) -> Iterator[tuple[Tile, Array, Array, bool]]:
        """Each tile of a row, with its pixels, where it has data, and whether it has any nodata."""
        waiting = [self.grid.at(row, column) for column in range(len(self.grid.lefts))]
        while waiting:
            right = waiting[0].window.left + self._chunk_width
            chunk = [tile for tile in waiting if tile.window.right <= right]
            waiting = waiting[len(chunk) :]
            window = Window.around([tile.window for tile in chunk])
            with context.timed("decode"):
                pixels, data, nodata = canvas.read(window, context)
            for tile in chunk:
                place = tile.window.within(window)
                yield tile, pixels[place].copy(), data[place].copy(), bool(nodata[place].any())
            del pixels, data, nodata  # Otherwise two chunks would be held at once.

    def _found(
        self, tile: Tile, pixels: Array, data: Array, context: RequestContext
    ) -> Iterator[Instance]:
        """One tile's instances, in the canvas's coordinates and with no nodata in their masks."""
        seen = tile.window.size
        if seen != self.grid.tile:
            pixels, data = _padded(pixels, data, self.grid.tile)
        is_full = data.all()
        for instance in self.find(pixels, context):
            context.check_cancelled()
            found = instance if is_full else _within(instance, data, seen)
            if found.mask.pixels:
                yield found.moved(tile.window.left, tile.window.top)


def _padded(pixels: Array, data: Array, size: Size) -> tuple[Array, Array]:
    """A tile that is cut short must keep its scale. A mirror image would show objects, so it is plain."""
    place = np.s_[: pixels.shape[0], : pixels.shape[1]]
    whole = np.empty((*size.shape, pixels.shape[2]), pixels.dtype)
    whole[:] = np.median(pixels[data], axis=0)
    whole[place] = pixels
    has_data = np.zeros(size.shape, bool)
    has_data[place] = data
    return whole, has_data


def _within(instance: Instance, data: Array, seen: Size) -> Instance:
    mask = instance.mask.within(data)
    if not instance.box:
        return replace(instance, mask=mask)
    corners = np.cumsum(np.reshape(instance.box, (2, 2)), axis=0)
    return replace(instance, mask=mask, box=box_of(np.clip(corners, 0, seen)))


def plan(request: Request, run: TiledRun, run_bytes: int) -> Plan:
    """Read by window where that is possible and worth it. `run_bytes` is the memory of one tile's run."""
    source, settings, streaming = request.source, request.settings, request.streaming
    size, grid = run.window.size, run.grid
    make = partial(Plan, run.spec, run.window, run.selection)
    is_large = planning.is_large(size, settings) or planning.is_large(grid.size, settings)
    is_worth_it = is_large or len(grid) > tiles.MAX_RUNS
    if streaming and source.on_disk and not run.selection.equalized and is_worth_it:
        run = replace(run, band_rows=min(1024, max(32, source.block_height or 1)))
        writing = int(BLOCK.pixels * sum(streaming.writer_bytes(run.spec)))
        peak = run_bytes + run.reading_bytes + source.decoding_bytes(samples=True) + writing
        start = partial(run.by_window, ImageReader(source, run.selection), streaming.progress)
        return make(peak, lambda image, wanted, context: start(context), streamed=True)
    decoded = size if source.on_disk else source.size
    planning.check_size("the image is", decoded, settings, planning.BY_WINDOW)
    planning.check_size("the model's resolution makes this image", grid.size, settings)
    tiles.check_runs(len(grid))
    return make(run_bytes + run.reading_bytes, run.in_memory)
