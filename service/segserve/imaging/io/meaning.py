"""What a file's stored samples mean. Decoders only give the samples, so they cannot disagree."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from segserve.imaging.arrays import Array
from segserve.imaging.io.bands import Bands

ReadStored = Callable[[tuple[int, ...]], Array]
"""Gives these bands as the file stores them, as (height, width, bands)."""
_PACKED_WHITES = (1, 3, 15)
_SAMPLES_AT_ONCE = 1 << 16


@dataclass(frozen=True)
class Meaning:
    """How stored samples become an image's: black is 0, colours are RGB, and alpha is a band."""

    stored: Bands
    white_is_zero: bool = False
    cmyk: bool = False
    premultiplied: bool = False
    palette: Array | None = field(default=None, compare=False)
    """Red, green and blue bytes for each stored number."""
    transparent: tuple[int, ...] | None = None
    """The one stored colour that is clear, in a file with no alpha band."""

    @cached_property
    def bands(self) -> Bands:
        """The image's bands. Where they are not the stored ones, `mask` gives the nodata."""
        stored = self.stored
        if self._is_as_stored:
            return stored
        white = 255 if self._becomes_bytes else stored.white
        dtype = np.dtype(np.uint8) if self._becomes_bytes else stored.dtype
        count, colors, alpha = stored.count, stored.colors, stored.alpha
        if self.cmyk or self.palette is not None:
            colors = (0, 1, 2)
            count, alpha = (3, None) if alpha is None else (4, 3)
        if self.transparent:
            count, alpha = count + 1, count
        held = stored.count * stored.dtype.itemsize
        return Bands(count, dtype, white, colors, alpha, stored.picture, stored_bytes=held)

    @property
    def has_mask(self) -> bool:
        return self.stored.nodata is not None and not self._is_as_stored

    def with_nodata(self, nodata: float | None) -> "Meaning":
        if nodata is None:
            return self
        return replace(self, stored=replace(self.stored, nodata=nodata))

    def samples(self, read: ReadStored, indexes: tuple[int, ...]) -> Array:
        """These of the image's bands."""
        if self._is_as_stored:
            return read(indexes)
        stored = read(tuple(range(self.stored.count)))
        samples = np.empty((*stored.shape[:2], len(indexes)), self.bands.dtype)
        step = max(1, _SAMPLES_AT_ONCE // stored[0].size)
        for top in range(0, len(stored), step):
            rows = slice(top, top + step)
            samples[rows] = self._interpreted(stored[rows])[..., list(indexes)]
        return samples

    def mask(self, read: ReadStored) -> Array | None:
        """Where there is data. A nodata value is a stored number, and not the colour that it shows."""
        if not self.has_mask:
            return None
        valid: Array = (read(tuple(self._not_alpha)) != self.stored.nodata).any(axis=2)
        return valid

    @property
    def _is_as_stored(self) -> bool:
        changes = (self.white_is_zero, self.cmyk, self.premultiplied, self.transparent)
        return not any(changes) and not self._becomes_bytes

    @property
    def _becomes_bytes(self) -> bool:
        """A picture of 1, 2 or 4 bits runs to 255, as it does from the decoders of PNG and BMP."""
        packed = self.stored.white in _PACKED_WHITES and bool(self.stored.colors)
        return packed or self.palette is not None

    @property
    def _not_alpha(self) -> list[int]:
        return [index for index in range(self.stored.count) if index != self.stored.alpha]

    def _interpreted(self, stored: Array) -> Array:
        """All of the image's bands, for a few rows."""
        white, alpha, colors = self.stored.white or 1, self.stored.alpha, self._not_alpha
        if self.palette is not None:
            rgb: Array = self.palette.take(stored[..., 0], axis=0, mode="clip")
            return rgb if alpha is None else np.dstack([rgb, stored[..., alpha] * (255 / white)])
        samples = stored.astype(np.float64)
        if self.premultiplied and alpha is not None:
            opacity = samples[..., [alpha]] / white
            straight = samples[..., colors] / np.where(opacity > 0, opacity, np.inf)
            if self.stored.white:
                straight = np.minimum(np.rint(straight), white)
            samples[..., colors] = straight
        if self.white_is_zero or self.cmyk:
            samples[..., colors] = white - samples[..., colors]
        if self.cmyk:
            # It is rounded down, as cv2.imread rounds it.
            rgb = np.floor(samples[..., :3] * samples[..., 3:4] / white)
            samples = rgb if alpha is None else np.dstack([rgb, samples[..., alpha]])
        if self.transparent:
            samples = np.dstack([samples, white * (stored != self.transparent).any(axis=2)])
        return samples * (255 // white) if self._becomes_bytes else samples
