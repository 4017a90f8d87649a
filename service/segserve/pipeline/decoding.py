"""The step that decodes a request's images, and the memory that it takes."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from segserve.context import RequestContext
from segserve.errors import BadOption, DamagedImage, NotAnImage, UnsupportedImage
from segserve.formats.outputs import OUTPUTS
from segserve.geometry import Size, Window
from segserve.imaging.io.bands import select_bands
from segserve.imaging.io.opening import open_source
from segserve.imaging.io.reader import ImageReader, Photo
from segserve.imaging.io.source import Source
from segserve.options import Options
from segserve.predictors.image_input import ImageInput
from segserve.predictors.planning import check_size
from segserve.predictors.predictor import Decoded, Plan
from segserve.predictors.sample_scale import check_samples
from segserve.settings import Settings

_VIEWING_BYTES = 32  # Making a deep image fit to look at takes this much for each pixel.


@dataclass(frozen=True)
class Decoding:
    """Decodes the pixels that a plan needs, and the photo that a writer shows."""

    input: ImageInput
    plan: Plan
    source: Source
    backdrop: Source | None
    with_photo: bool

    @property
    def stored_bytes(self) -> int:
        return self.source.stored_bytes + (self.backdrop.stored_bytes if self.backdrop else 0)

    @property
    def kept_bytes(self) -> int:
        """What stays in memory once `run` is done."""
        return self._kept_per_pixel * self.plan.window.size.pixels * self._decodes

    @property
    def peak_bytes(self) -> int:
        selection, pixels = self.plan.selection, self.plan.window.size.pixels
        # Alpha, nodata and a deep or grey image's photo are each decoded beside the pixels.
        twice = self._reads_alpha or self._is_deep or self.plan.spec.has_nodata
        beside = self._kept_per_pixel if twice else int(self.with_photo)
        beside += self.source.bands.stored_bytes if twice and selection.as_picture else 0
        beside += _VIEWING_BYTES if self.with_photo and self._is_deep else 0
        peak = self.source.decoding_bytes(
            samples=self._reads_alpha or self._is_deep or not selection.as_picture
        )
        peak += (selection.converting_bytes + beside) * pixels
        if backdrop := self.backdrop:
            viewing = 8 if backdrop.bands.white == 255 else 16 + _VIEWING_BYTES
            viewing += backdrop.bands.stored_bytes
            own = backdrop.decoding_bytes(samples=True) + viewing * backdrop.size.pixels
            peak = max(peak, self.kept_bytes + own + 4 * self.plan.spec.size.pixels)
        return int(peak) * self._decodes

    @property
    def _decodes(self) -> bool:
        return self.plan.needs_pixels or self.with_photo or self.plan.spec.has_nodata

    @property
    def _is_deep(self) -> bool:
        return self.source.bands.white != 255

    @property
    def _reads_alpha(self) -> bool:
        return self.source.bands.alpha is not None and (
            self.plan.spec.has_nodata or self.with_photo
        )

    @property
    def _kept_per_pixel(self) -> int:
        valid, photo = 2 * self.plan.spec.has_nodata, 4 * (self.with_photo and self._is_deep)
        return max(4, self.plan.selection.pixel_bytes) + valid + photo + self._reads_alpha

    def run(self, context: RequestContext) -> tuple[Decoded, Photo | None]:
        plan, spec = self.plan, self.plan.spec
        reader = ImageReader(self.source, plan.selection)
        if self._decodes:
            check_samples(self.input, plan, self.source, reader, context)
        if plan.streamed or not self._decodes:
            return Decoded(), None
        if spec.has_nodata:
            pixels, valid = reader.read_with_mask(plan.window)
        else:
            pixels = reader.read(plan.window, None if self.with_photo else plan.least_decoded)
            valid = None
        photo = None
        if self.with_photo:
            photo = reader.photo(
                pixels, plan.window, spec.size, OUTPUTS[spec.options.output].is_cutout
            )
        if photo and self.backdrop:
            with _about_backdrop():
                photo = replace(photo, background=_covering(self.backdrop, spec.size))
        return Decoded(pixels, valid), photo


def open_backdrop(options: Options, settings: Settings, context: RequestContext) -> Source | None:
    if options.background_image is None:
        return None
    with _about_backdrop():
        source = open_source(options.background_image, context)
    check_size("background_image is", source.size, settings)
    return source


def _covering(source: Source, size: Size) -> Photo:
    """The middle of a picture, at the least scale that fills this size."""
    scale = min(own / side for own, side in zip(source.size, size, strict=True))
    width, height = size.scaled(scale)
    window = Window(
        (source.size.width - width) // 2, (source.size.height - height) // 2, width, height
    )
    reader = ImageReader(source, select_bands(source.bands, 3, False, None, None))
    return reader.photo(reader.read(window), window, size, is_cutout=True)


@contextmanager
def _about_backdrop() -> Iterator[None]:
    try:
        yield
    except (BadOption, DamagedImage, NotAnImage, UnsupportedImage) as error:
        cause = str(error).partition("; ")[0]  # The usual fixes are options for the other image.
        raise type(error)(f"background_image: {cause}; send a whole JPEG or PNG") from None
