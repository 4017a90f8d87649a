"""Every output: the array that it is made from, its formats and options, and which a request gets."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from segserve.errors import NO_SCORES, BadOption
from segserve.formats import pictures, polygons, regions, writers
from segserve.formats.writer import Writer
from segserve.formats.writers import Document, Draw
from segserve.imaging.classes import Kind
from segserve.imaging.postprocess import paint, prediction
from segserve.imaging.postprocess.blocks import OutputArray
from segserve.imaging.postprocess.prediction import ResultSpec
from segserve.options import Format, Options, Output

MEDIA_TYPES: dict[Format, str] = {
    "png": "image/png",
    "json": "application/json",
    "npy": "application/x-npy",
    "tiff": "image/tiff",
    "jpeg": "image/jpeg",
    "webp": "image/webp",
}
GEOJSON = "application/geo+json"
_OWN_OUTPUTS = {
    "simplify": ("polygons",),
    "crs": ("polygons", "regions"),
    "background": ("cutout",),
    "opacity": ("overlay",),
}


@dataclass(frozen=True)
class OutputType:
    """How an output is made, for HTTP, the command line, Python and the protocols alike."""

    array: Callable[[ResultSpec], OutputArray]
    writers: dict[Format, Callable[[ResultSpec], Writer[bytes]]]
    """By format, with the default first."""
    draw: Draw | None = None
    """For a picture: makes it from the photo and the array."""
    document: Document | None = None
    """For a list of regions: makes it from the result's blocks."""


def _scores(array: Callable[[ResultSpec], OutputArray]) -> OutputType:
    return OutputType(
        array,
        {
            "png": writers.scores_png,
            "json": partial(writers.scores_json, array),
            "npy": partial(writers.npy, array),
            "tiff": partial(writers.scores_tiff, array),
        },
    )


def _picture(array: Callable[[ResultSpec], OutputArray], draw: Draw) -> OutputType:
    by_format = {
        form: partial(writers.picture, array, draw, form) for form in pictures.ENCODING_BYTES
    }
    return OutputType(array, dict(by_format), draw=draw)


def _listing(document: Document) -> OutputType:
    return OutputType(
        prediction.mask, {"json": partial(writers.listing, document)}, document=document
    )


OUTPUTS: dict[Output, OutputType] = {
    "mask": OutputType(
        prediction.chosen_mask,
        {
            "png": writers.mask_png,
            "json": writers.mask_json,
            "npy": partial(writers.npy, prediction.chosen_mask),
            "tiff": writers.mask_tiff,
        },
    ),
    "probabilities": _scores(prediction.probabilities),
    "confidence": _scores(prediction.confidence),
    "overlay": _picture(prediction.mask, paint.overlay),
    "cutout": _picture(prediction.alpha, paint.cutout),
    "polygons": _listing(polygons.document),
    "regions": _listing(regions.document),
}


def on_offer(kind: Kind) -> list[Output]:
    if kind is Kind.LABELS:
        return ["mask", "overlay", "polygons", "regions"]
    return [name for name in OUTPUTS if (name, kind) != ("confidence", Kind.MULTILABEL)]


def by_block(options: Options) -> bool:
    """Whether the result can be written without being whole in memory."""
    return options.format == "tiff" or bool(OUTPUTS[options.output].document)


def check(spec: ResultSpec, output: Output, with_mask: bool = False) -> None:
    """Refuse what makes no sense in any format."""
    options = spec.options
    if output not in on_offer(spec.kind):
        if spec.kind is Kind.LABELS:
            raise BadOption(f"output={output} {NO_SCORES}")
        raise BadOption("a multilabel model has no winning class; use output=probabilities")
    for name in ("threshold", "min_area") if not with_mask else ():
        if getattr(options, name) is not None and output in ("probabilities", "confidence"):
            raise BadOption(f"{name} decides a mask, and output={output} has none; leave it out")
    if spec.sieved and output == "cutout" and options.threshold is None:
        raise BadOption("min_area needs labels, and a soft cut-out has none; add threshold=0.5")
    if options.connectivity != 4 and not (OUTPUTS[output].document or options.min_area is not None):
        raise BadOption("connectivity applies only to polygons, regions and min_area; leave it out")
    for name, own in _OWN_OUTPUTS.items():
        given = getattr(options, name)
        implied = name == "crs" and (
            given == "pixels" or (given, options.format) == ("source", "tiff")
        )
        if output not in own and given != Options.model_fields[name].default and not implied:
            raise BadOption(f"{name} applies only to output={' or '.join(own)}; leave it out")


def choose(spec: ResultSpec, options: Options, accepted: Sequence[Format] = ()) -> Writer[bytes]:
    """`accepted` are the client's formats, most wanted first. The first that suits is used."""
    check(spec, options.output)
    formats = OUTPUTS[options.output].writers
    # A TIFF decides how the image is read, so it is too late to choose one here.
    usable = [form for form in formats if form != "tiff" and not _why_unusable(spec, form)]
    form = options.format or [*(f for f in accepted if f in usable), *usable, *formats][0]
    if form not in formats:
        raise BadOption(f"output={options.output} has no format={form}; use {' or '.join(formats)}")
    if reason := _why_unusable(spec, form):
        raise BadOption(reason)
    media_type = GEOJSON if options.output == "polygons" else MEDIA_TYPES[form]
    return replace(formats[form](spec), media_type=media_type)


def _why_unusable(spec: ResultSpec, form: Format) -> str | None:
    options, multilabel = spec.options, spec.kind is Kind.MULTILABEL
    output = options.output
    if not options.palette and (output != "mask" or form not in ("png", "tiff")):
        return "palette applies only to output=mask with format=png or tiff; leave it out"
    if options.encoding == "array" and (form != "json" or OUTPUTS[output].document):
        return "encoding applies only to masks, probabilities and confidence with format=json"
    if (output, form) == ("cutout", "jpeg") and not options.background:
        return "a JPEG cannot be transparent; add background=white, or use format=png or webp"
    if max(spec.size) > (longest := pictures.LONGEST_SIDES.get(form, max(spec.size))):
        return f"format={form} holds at most {longest} pixels a side, not {spec.size}; use png"
    plane_each = output == "probabilities" or (output == "mask" and multilabel)
    foreground_of_two = len(spec.classes) == 2 and not spec.chosen and not multilabel
    if form == "png" and plane_each and len(spec.ids) > 1 and not foreground_of_two:
        return (
            f"a PNG holds one class of output={output} for this model, not {len(spec.ids)}; "
            "name one in classes, or use format=json or npy"
        )
    return None
