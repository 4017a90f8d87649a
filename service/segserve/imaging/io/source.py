"""An image to segment: its size and its cost first, and its pixels when there is room for them."""

from typing import TYPE_CHECKING, Protocol

from segserve.geometry import Size, Window
from segserve.imaging.arrays import Array
from segserve.imaging.io.bands import Bands
from segserve.imaging.io.meaning import Meaning
from segserve.imaging.io.print_size import Dpi

if TYPE_CHECKING:
    from segserve.imaging.geo.georeference import Georeference


class Source(Protocol):
    """What the pipeline needs of an image. The defaults are those of a photo."""

    size: Size
    meaning: Meaning
    stored_bytes: int = 0
    """The memory that the source holds by itself."""
    profile: bytes | None = None
    """The ICC profile."""
    dpi: Dpi | None = None
    is_tiff: bool = False
    georeference: "Georeference | None" = None
    """Where the image lies on a map, if it says so and that can be read."""
    unread_georeference: str | None = None
    """Otherwise, if it says so: why it cannot be read, and the fix."""
    block_height: int | None = None
    """For a source that reads a window without the rest: the rows that it decodes at once."""
    on_disk: bool = False
    """Whether it reads those windows from a file, which may be larger than memory."""

    @property
    def bands(self) -> Bands:
        return self.meaning.bands

    @property
    def has_mask(self) -> bool:
        """Whether `mask` may give one."""
        return self.meaning.has_mask

    @property
    def is_placed(self) -> bool:
        return bool(self.georeference or self.unread_georeference)

    def decoding_bytes(self, samples: bool) -> int:
        """The most memory that `picture` or `samples` holds at once, beside a raster's window."""

    def picture(self, grey: bool, least: Size | None = None) -> Array:
        """Upright bytes, as (height, width, 3) in RGB or (height, width, 1), if `bands.picture`.

        Given `least`, they may be shrunk towards that size, where that saves time.
        """
        raise TypeError("this source gives only samples")

    def stored_samples(self, indexes: tuple[int, ...], window: Window) -> Array:
        """These of `meaning.stored`, upright but otherwise as the file holds them."""

    def samples(self, indexes: tuple[int, ...], window: Window) -> Array:
        """These of `bands` at their own depth, as (height, width, bands)."""
        return self.meaning.samples(lambda stored: self.stored_samples(stored, window), indexes)

    def mask(self, window: Window) -> Array | None:
        """Where there is data, for a file that says so apart from its bands."""
        return self.meaning.mask(lambda stored: self.stored_samples(stored, window))
