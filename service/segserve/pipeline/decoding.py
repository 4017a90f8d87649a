"""The step that decodes a request's images, and the memory that it takes."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from segserve.context import RequestContext
from segserve.errors import BadOption, DamagedImage, NotAnImage, UnsupportedImage
from segserve.formats.outputs import OUTPUTS
from segserve.imaging.io.opening import open_source
from segserve.imaging.io.reader import ImageReader, Photo, covering, covering_bytes
from segserve.imaging.io.source import Source
from segserve.options import Options
from segserve.predictors.image_input import ImageInput
from segserve.predictors.planning import check_size
from segserve.predictors.predictor import Decoded, Plan
from segserve.predictors.sample_scale import check_samples
from segserve.settings import Settings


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
        if not self._decodes:
            return 0
        return self._reader.kept_bytes(self.plan.window, self.plan.spec.has_nodata, self.with_photo)

    @property
    def peak_bytes(self) -> int:
        """The most that `run` holds at once."""
        if not self._decodes:
            return 0
        peak = self._reader.peak_bytes(self.plan.window, self.plan.spec.has_nodata, self.with_photo)
        if self.backdrop:
            peak = max(peak, self.kept_bytes + covering_bytes(self.backdrop, self.plan.spec.size))
        return peak

    @property
    def _decodes(self) -> bool:
        return self.plan.needs_pixels or self.with_photo or self.plan.spec.has_nodata

    @property
    def _reader(self) -> ImageReader:
        return ImageReader(self.source, self.plan.selection)

    def run(self, context: RequestContext) -> tuple[Decoded, Photo | None]:
        if not self._decodes:
            return Decoded(), None
        plan, spec = self.plan, self.plan.spec
        reader = self._reader
        check_samples(self.input, plan, self.source, reader, context)
        if plan.streamed:
            return Decoded(), None

        if spec.has_nodata:
            pixels, valid = reader.read_with_mask(plan.window)
        else:
            pixels = reader.read(plan.window, None if self.with_photo else plan.least_decoded)
            valid = None
        if not self.with_photo:
            return Decoded(pixels, valid), None

        is_cutout = OUTPUTS[spec.options.output].is_cutout
        photo = reader.photo(pixels, plan.window, spec.size, is_cutout)
        if self.backdrop:
            with _about_backdrop():
                photo = replace(photo, background=covering(self.backdrop, spec.size))
        return Decoded(pixels, valid), photo


def open_backdrop(options: Options, settings: Settings, context: RequestContext) -> Source | None:
    if options.background_image is None:
        return None
    with _about_backdrop():
        source = open_source(options.background_image, context)
    check_size("background_image is", source.size, settings)
    return source


@contextmanager
def _about_backdrop() -> Iterator[None]:
    try:
        yield
    except (BadOption, DamagedImage, NotAnImage, UnsupportedImage) as error:
        cause = str(error).partition("; ")[0]  # The usual fixes are options for the other image.
        raise type(error)(f"background_image: {cause}; send a whole JPEG or PNG") from None
