"""A TIFF's page: what its tags say, its guards, and decoding it without GDAL."""

import io
import math
import re
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from mmap import mmap
from operator import add
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from PIL import ExifTags
from PIL.TiffImagePlugin import ImageFileDirectory_v2

from segserve.errors import BadOption, DamagedImage, UnsupportedImage
from segserve.geometry import Size, Window
from segserve.imaging.arrays import Array
from segserve.imaging.io import jpeg, print_size, tiff_meaning, webp
from segserve.imaging.io.bands import Bands
from segserve.imaging.io.decoders import (
    decoding,
    needs_gdal,
    upright,
    upright_size,
    with_opencv,
    with_pillow,
)
from segserve.imaging.io.meaning import Meaning
from segserve.imaging.io.print_size import Dpi
from segserve.imaging.io.source import Source
from segserve.imaging.io.tiff_directories import (
    MASK,
    directory,
    pages_among,
    read_directories,
    reserve_directory,
    with_tags,
)
from segserve.imaging.io.tiff_meaning import GDAL_METADATA, numbers
from segserve.system.limits import MB
from segserve.work import Work

_Tag = ExifTags.Base
_GEO_TAGS = {33922, 34264, 50844}  # These are tie points, a transform and RPCs.
_BLOCKS = ((_Tag.StripOffsets, _Tag.StripByteCounts), (_Tag.TileOffsets, _Tag.TileByteCounts))
_ERRORS_ONLY = 2  # This is a level of OpenCV's log.
_JPEG = 7
_WEBP = 50001
_USUAL_COMPRESSIONS = {1, 2, 3, 4, 5, 6, 7, 8, 32771, 32773, 32809, 32946}
_COMPRESSIONS = {
    34712: "JPEG 2000",
    34887: "LERC",
    34925: "LZMA",
    50000: "Zstandard",
    50001: "WebP",
    50002: "JPEG XL",
    52546: "JPEG XL",
}


@dataclass(frozen=True)
class TiffTags:
    """What a TIFF says of one of its pages."""

    stored: Size
    orientation: int
    meaning: Meaning
    photometric: int
    obstacle: str | None
    """What keeps OpenCV and Pillow from reading it."""
    compression: str | None
    """Its name, unless every build of libtiff has it."""
    needs_pillow: bool
    block: Size
    """A strip or a tile. A tile may be far larger than its image."""
    block_bytes: int
    """The most that a codec holds of one block, beside its pixels."""
    webp_blocks: list[tuple[int, int]]
    """The start and the length of each block, if they are WebP."""
    mask_block: Size | None
    """The block of the directory that says where there is data, if there is one."""
    georeferenced: bool
    profile: bytes | None
    dpi: Dpi | None
    offset: int | None
    """Where the page's directory lies, unless it is the file's first."""
    has_nodata_color: bool
    """Whether GDAL's metadata gives a nodata value for each band."""

    @property
    def size(self) -> Size:
        """The size once it is turned upright."""
        return upright_size(self.stored, self.orientation)

    @property
    def bands(self) -> Bands:
        """As they are stored."""
        return self.meaning.stored


class WebPTables:
    """Reserves libwebp's tables as blocks are read, since a raster has too many to look at first."""

    def __init__(self, image: bytes | Path, tags: TiffTags, context: Work) -> None:
        self._image, self._tags, self._context = image, tags, context
        self._known: dict[int, int] = {}

    def reserving(self, window: Window) -> AbstractContextManager[None]:
        blocks, block, stored = self._tags.webp_blocks, self._tags.block, self._tags.stored
        if not (blocks and block.pixels):
            return nullcontext()
        across = math.ceil(stored.width / block.width)
        down = math.ceil(stored.height / block.height)
        rows, columns = np.divmod(np.arange(len(blocks)) % (across * down), across)
        tops, lefts = rows * block.height, columns * block.width
        touched = (tops < window.bottom) & (tops + block.height > window.top)
        touched &= (lefts < window.right) & (lefts + block.width > window.left)
        sizes = map(self._of_block, np.flatnonzero(touched).tolist())
        return self._context.reserving(max(sizes, default=0))

    def _of_block(self, index: int) -> int:
        if index not in self._known:
            self._context.check_cancelled()
            start, length = self._tags.webp_blocks[index]
            image = self._image
            with io.BytesIO(image) if isinstance(image, bytes) else image.open("rb") as file:
                file.seek(start)
                # A tile of 256 by 256 stays under this, and counting its groups is slow for its size.
                self._known[index] = webp.table_bytes(file.read(length), small=84 * MB)
        return self._known[index]


class Tiff(Source):
    """A TIFF that has no obstacle, so that OpenCV or Pillow decodes it whole."""

    is_tiff = True

    def __init__(self, data: bytes, tags: TiffTags, context: Work) -> None:
        self._tables = WebPTables(data, tags, context)
        self._data = data
        self._tags = tags
        self.stored_bytes = len(data)
        self.size = tags.size
        self.meaning = tags.meaning
        self.profile = tags.profile
        self.dpi = tags.dpi

    def decoding_bytes(self, samples: bool) -> int:
        tags = self._tags
        count, sample_bytes = tags.bands.count, tags.bands.dtype.itemsize
        # Pillow holds two images of four bytes a pixel, and OpenCV widens a block to four bands.
        pixel_bytes = 8 + 3 * count if tags.needs_pillow else 2 * count * sample_bytes
        block = 9 * sample_bytes * tags.block.pixels + tags.block_bytes
        return pixel_bytes * tags.stored.pixels + block + 2 * len(self._data)

    def stored_samples(self, indexes: tuple[int, ...], window: Window) -> Array:
        bands = self._tags.bands
        with self._tables.reserving(Window(0, 0, *self._tags.stored)):
            whole = self._decode()
        if bands.white and bands.white < 255:  # Both libraries widen packed samples to bytes.
            whole //= 255 // bands.white
        whole = upright(whole, self._tags.orientation)
        if indexes != tuple(range(bands.count)):
            whole = whole.take(indexes, axis=2)
        return whole if window.size == self.size else whole[window.slices].copy()

    def _decode(self) -> Array:
        tags, bands = self._tags, self._tags.bands
        data = _as_plain_tiff(self._data, tags)
        if tags.needs_pillow:
            return with_pillow(data, "TIFF", ("L", "LA", "RGB", "RGBA")[bands.count - 1])
        # OpenCV would warn of each tag that it does not know. OpenCV 4 has these at its top level.
        logging: Any = getattr(cv2.utils, "logging", cv2)
        logging.setLogLevel(min(logging.getLogLevel(), _ERRORS_ONLY))
        try:
            whole = np.atleast_3d(with_opencv(data, "TIFF", tags.stored, cv2.IMREAD_UNCHANGED))
        except DamagedImage:
            if tags.compression:
                raise needs_gdal(f"{tags.compression} compression") from None
            raise
        if whole.shape[2] != bands.count or whole.dtype != bands.dtype:
            raise needs_gdal("a rare layout of samples")
        if bands.count == 1:
            return whole
        swap = cv2.COLOR_BGR2RGB if bands.count == 3 else cv2.COLOR_BGRA2RGBA
        return cv2.cvtColor(whole, swap, whole)


def _as_plain_tiff(data: bytes, tags: TiffTags) -> bytes:
    """The page, labelled as upright grey or RGB, so that no library interprets its samples."""
    count = tags.bands.count
    changes: dict[int, int | None] = {
        _Tag.Orientation: None,
        _Tag.XMLPacket: None,  # Pillow also finds an orientation here.
        _Tag.ColorMap: None,
        _Tag.ExtraSamples: tiff_meaning.STRAIGHT_ALPHA if count in (2, 4) else None,
    }
    if tags.photometric not in (tiff_meaning.YCBCR, tiff_meaning.LAB):
        plain = tiff_meaning.GREY if count < 3 else tiff_meaning.RGB
        changes[_Tag.PhotometricInterpretation] = plain
    if tags.block == tags.stored:  # The file may claim far more rows, which would be allocated.
        changes[_Tag.RowsPerStrip] = None
    return with_tags(data, tags.offset, changes)


def read_tags(data: bytes | mmap, page: int | None, context: Work) -> TiffTags:
    with decoding("TIFF"):
        directories = read_directories(data, context)
        pages = pages_among(directories)
        check_page(page, len(pages))
        chosen = pages[(page or 1) - 1]
        reserve_directory(data, context, chosen.offset)
        tags = directory(data, chosen.offset)
        _check_stack(str(tags.get(_Tag.ImageDescription, "")), page, len(pages))
        if not (tags.get(_Tag.ImageWidth) and tags.get(_Tag.ImageLength)):
            raise ValueError("it gives no size")
        # OpenCV leaves the missing part of a cut file black, if its bands are stored apart.
        for offsets, counts in _BLOCKS:
            end = max(map(add, tags.get(offsets, ()), tags.get(counts, ())), default=0)
            if end > len(data):
                raise ValueError(f"it has {len(data)} of {end} bytes")
        masks = [d.block for d in directories if d.flags == MASK and d.size == chosen.size]
        orientation = tags.get(_Tag.Orientation, 1)
        profile = tags.get(_Tag.InterColorProfile)
        orientation = int(orientation) if orientation in range(1, 9) else 1
        meaning = tiff_meaning.meaning_of(tags)
        number = tags.get(_Tag.Compression, 1)
        usual = number in _USUAL_COMPRESSIONS
        compression = None if usual else _COMPRESSIONS.get(number, f"no. {number}")
        needs_pillow = _needs_pillow(tags, meaning.stored, compression)
        obstacle = _obstacle(tags, meaning.stored, compression)
        if needs_pillow and data[:4] == b"MM\0+":  # Pillow reads no big-endian BigTIFF.
            obstacle = obstacle or "a rare layout of samples"
        return TiffTags(
            chosen.size,
            orientation,
            meaning,
            tiff_meaning.photometric(tags),
            obstacle,
            compression,
            needs_pillow,
            chosen.block,
            block_bytes=_block_bytes(data, tags),
            webp_blocks=_webp_blocks(tags),
            mask_block=max(masks, key=lambda block: block.pixels, default=None),
            georeferenced=not _GEO_TAGS.isdisjoint(tags),
            profile=profile if isinstance(profile, bytes) else None,
            dpi=print_size.from_tags(tags, turned=orientation > 4),
            offset=None if chosen is directories[0] else chosen.offset,
            has_nodata_color='"NODATA_VALUES"' in str(tags.get(GDAL_METADATA, "")),
        )


def check_page(page: int | None, count: int) -> None:
    if count > 1 and not page:
        raise UnsupportedImage(
            f"the TIFF has {count} pages; choose one with page, from page=1 to page={count}. If "
            "they are the channels of one picture, save them as the bands of one page"
        )
    if page and page > count:
        raise BadOption(f"page={page} is not there, since the image has {count}")


def _check_stack(description: str, page: int | None, count: int) -> None:
    """ImageJ writes a very large stack with one directory for all its slices."""
    stated = re.match(r"ImageJ=.*?\bimages=(\d{1,9})", description, re.DOTALL)
    if stated and int(stated[1]) > 1 and count == 1 and not page:
        raise UnsupportedImage(
            f"the TIFF is an ImageJ stack of {stated[1]} slices, and only page=1 can be read; save "
            "the slices as files"
        )


def _webp_blocks(tags: ImageFileDirectory_v2) -> list[tuple[int, int]]:
    if tags.get(_Tag.Compression) != _WEBP:
        return []
    starts = tags.get(_Tag.TileOffsets) or tags.get(_Tag.StripOffsets, ())
    lengths = tags.get(_Tag.TileByteCounts) or tags.get(_Tag.StripByteCounts, ())
    return list(zip(starts, lengths, strict=False))


def _block_bytes(data: bytes | mmap, tags: ImageFileDirectory_v2) -> int:
    stored = max(max(numbers(tags, counts, 0)) for _, counts in _BLOCKS)
    if tags.get(_Tag.Compression) != _JPEG:
        return stored
    # libtiff lets the last strip of each band hold a JPEG of any height.
    starts, sizes = numbers(tags, _Tag.StripOffsets, 0), numbers(tags, _Tag.StripByteCounts, 0)
    planes = tags.get(_Tag.SamplesPerPixel, 1) if tags.get(_Tag.PlanarConfiguration) == 2 else 1
    strips_per_plane = max(1, len(starts) // planes)
    last = list(zip(starts, sizes, strict=False))[::-strips_per_plane]
    return stored + max(jpeg.coefficient_bytes(data, at, at + size) for at, size in last)


def _needs_pillow(tags: ImageFileDirectory_v2, bands: Bands, compression: str | None) -> bool:
    """OpenCV multiplies bytes by a fourth band, and lacks the rarer depths and compressions."""
    if bands.white == 65535:
        return False
    tile_pixels = int(tags.get(_Tag.TileWidth, 0)) * int(tags.get(_Tag.TileLength, 0))
    odd_raw_tiles = tags.get(_Tag.Compression, 1) == 1 and tile_pixels % 1024 > 0
    rare = bands.white in (3, 15) or compression in ("LZMA", "Zstandard")
    return bands.count in (2, 4) or rare or odd_raw_tiles


def _obstacle(tags: ImageFileDirectory_v2, bands: Bands, compression: str | None) -> str | None:
    """What keeps OpenCV and Pillow from giving the stored samples."""
    bits = set(numbers(tags, _Tag.BitsPerSample, 1))
    by_band = bands.count > 1 and tags.get(_Tag.PlanarConfiguration) == 2
    if bands.white is None or bits not in ({1}, {2}, {4}, {8}, {16}):
        kind = {"f": "floating-point", "i": "signed", "u": "unsigned"}[bands.dtype.kind]
        return f"{max(bits)}-bit {kind} samples"
    if bands.count > 4 or not bands.colors:
        return f"{bands.count} bands that are not RGB or grey"
    if by_band and (bits == {16} or bands.count == 2):  # OpenCV and Pillow misread these.
        return "samples that are stored band by band"
    if compression not in (None, "LZMA", "Zstandard", "WebP"):
        return f"{compression} compression"
    if bands.count > 1 and (max(bits) < 8 or tags.get(_Tag.FillOrder) == 2):
        return "a rare layout of samples"
    if bands.count == 2 and bits == {16}:
        return "16-bit grey with alpha"
    return None
