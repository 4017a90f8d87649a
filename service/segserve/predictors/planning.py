"""The parts of a plan that every predictor needs: the window, the limits and the result's spec."""

from segserve.errors import BadOption, OverLimit
from segserve.formats.outputs import OUTPUTS
from segserve.geometry import MAX_SIDE, Size, Window
from segserve.imaging.classes import Class, select
from segserve.options import Options
from segserve.predictors import placement
from segserve.predictors.predictor import Request
from segserve.results.spec import ResultSpec
from segserve.settings import Settings

STREAMED_PIXELS = 1 << 24  # A larger raster is read by window wherever that can be done.
BY_WINDOW = (
    "send a smaller one. With the geo extra, segserve segment takes a TIFF of any size, given a "
    "tile and format=tiff, output=polygons or output=regions"
)


def is_large(size: Size, settings: Settings) -> bool:
    return size.pixels > STREAMED_PIXELS or over_limit(size, settings)


def over_limit(size: Size, settings: Settings) -> bool:
    return size.pixels > settings.max_megapixels * 1e6 or max(size) > MAX_SIDE


def check_size(
    subject: str, size: Size, settings: Settings, fix: str = "send a smaller one"
) -> None:
    if over_limit(size, settings):
        raise OverLimit(
            "image_too_large",
            f"{subject} {size}, over the limit of {settings.max_megapixels:g} megapixels "
            f"(max_megapixels) and {MAX_SIDE} pixels a side; {fix}",
        )


def check_network(fed: Size, settings: Settings, fix: str) -> None:
    limit = settings.max_network_megapixels
    if fed.pixels > limit * 1e6:
        raise OverLimit(
            "network_too_large",
            f"the network's input would be {fed}, over the limit of {limit:g} megapixels "
            f"(max_network_megapixels); {fix}",
        )


def window_of(size: Size, options: Options) -> Window:
    roi = options.roi
    if not roi:
        return Window.whole(size)
    if options.size == "model":
        raise BadOption("roi keeps the image's coordinates, and size=model has others; use one")
    if roi.right > size.width or roi.bottom > size.height:
        raise BadOption(
            f"roi reaches to x={roi.right}, y={roi.bottom}, but the image is {size} when upright; "
            "give x,y,width,height inside it"
        )
    return roi


def result_spec(
    name: str,
    request: Request,
    window: Window,
    size: Size,
    classes: tuple[Class, ...],
    foreground: range,
) -> ResultSpec:
    """`foreground` are the classes that a cut-out keeps unasked."""
    source, options = request.source, request.options
    chosen = select(classes, options.classes) if options.classes else None
    if OUTPUTS[options.output].is_cutout and not chosen:
        chosen = tuple(foreground)
    across, down = size.width / window.width, size.height / window.height
    return ResultSpec(
        model=name,
        size=size,
        classes=classes,
        chosen=chosen,
        options=options,
        source=source.size,
        georeference=source.georeference and source.georeference.part(window, size),
        has_nodata=placement.has_nodata(source, options),
        dpi=source.dpi and (source.dpi[0] * across, source.dpi[1] * down),
    )
