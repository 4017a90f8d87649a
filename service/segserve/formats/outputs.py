"""Every output: the array that it is made from, its formats and options, and its writer."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from segserve.errors import NO_SCORES, BadOption
from segserve.formats import documents, png, polygons, tensors
from segserve.formats.writer import Writer, encoder
from segserve.imaging.arrays import Array
from segserve.imaging.classes import Kind
from segserve.imaging.postprocess import paint, prediction
from segserve.imaging.postprocess.prediction import OutputArray, ResultSpec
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
_PNG = MEDIA_TYPES["png"]


@dataclass(frozen=True)
class OutputType:
    """How an output is made, for HTTP, the command line, Python and the protocols alike."""

    array: Callable[[ResultSpec], OutputArray]
    writers: dict[Format, Callable[[ResultSpec, Options], Writer[bytes]]]
    """By format, with the default first."""
    draw: Callable[[Array, Array, ResultSpec], Array] | None = None
    """For a picture: makes it from the photo and the array."""
    channels: int = 0
    """The picture's channels."""


def _npy(spec: ResultSpec, options: Options) -> Writer[bytes]:
    array = OUTPUTS[options.output].array(spec)
    return encoder(
        (array,),
        lambda _, values: tensors.npy(values),
        media_type=MEDIA_TYPES["npy"],
        reply_bytes=array.pixel_bytes,
    )


def _mask_png(spec: ResultSpec, options: Options) -> Writer[bytes]:
    joined = spec.chosen or spec.kind is Kind.MULTILABEL
    array = prediction.union_mask(spec) if joined else prediction.mask(spec)
    indexed = options.palette and not joined and array.pixel_bytes == 1
    palette = [c.color for c in spec.classes] if indexed else []
    return encoder((array,), lambda _, mask: png.encode(mask, palette), media_type=_PNG)


def _mask_json(spec: ResultSpec, options: Options) -> Writer[bytes]:
    array, as_array = prediction.mask(spec), options.encoding == "array"
    digits = array.planes * tensors.id_characters(2 if array.depth else len(spec.classes))
    return encoder(
        (array,),
        lambda done, mask: documents.mask_document(mask, spec, as_array, done.context),
        reply_bytes=digits if as_array else 0,
        scratch_bytes=3,
    )


def _scores_png(spec: ResultSpec, options: Options) -> Writer[bytes]:
    if options.output == "probabilities" and len(spec.ids) == 2:
        spec = replace(spec, chosen=(1,))
    return encoder((prediction.grey(spec),), lambda _, grey: png.encode(grey), media_type=_PNG)


def _scores_json(spec: ResultSpec, options: Options) -> Writer[bytes]:
    array, as_array = OUTPUTS[options.output].array(spec), options.encoding == "array"
    return encoder(
        (array,),
        lambda _, values: documents.scores_document(values, spec, as_array),
        reply_bytes=array.planes * (tensors.FLOAT_CHARACTERS if as_array else 16 / 3),
    )


def _picture(spec: ResultSpec, options: Options) -> Writer[bytes]:
    output = OUTPUTS[options.output]
    draw = output.draw
    assert draw
    return encoder(
        (output.array(spec),),
        lambda done, values: png.encode(draw(done.photo, values, spec)),
        media_type=_PNG,
        reply_bytes=output.channels / 2,  # Deflate leaves about half of a photograph.
        scratch_bytes=output.channels,
        needs_photo=True,
    )


def _polygons(spec: ResultSpec, options: Options) -> Writer[bytes]:
    return encoder(
        (OUTPUTS[options.output].array(spec),),
        lambda done, mask: polygons.geojson(mask, spec, done.context),
        media_type=GEOJSON,
        scratch_bytes=polygons.BYTES_PER_PIXEL,
    )


OUTPUTS: dict[Output, OutputType] = {
    "mask": OutputType(prediction.chosen_mask, {"png": _mask_png, "json": _mask_json, "npy": _npy}),
    "probabilities": OutputType(
        prediction.probabilities, {"png": _scores_png, "json": _scores_json, "npy": _npy}
    ),
    "confidence": OutputType(
        prediction.confidence, {"png": _scores_png, "json": _scores_json, "npy": _npy}
    ),
    "overlay": OutputType(prediction.mask, {"png": _picture}, paint.overlay, channels=3),
    "cutout": OutputType(prediction.alpha, {"png": _picture}, paint.cutout, channels=4),
    "polygons": OutputType(prediction.mask, {"json": _polygons}),
}


def on_offer(kind: Kind) -> list[Output]:
    if kind is Kind.LABELS:
        return ["mask", "overlay", "polygons"]
    return [name for name in OUTPUTS if (name, kind) != ("confidence", Kind.MULTILABEL)]


def check(spec: ResultSpec, output: str, with_mask: bool = False) -> None:
    """Refuse what makes no sense in any format."""
    if output not in on_offer(spec.kind):
        if spec.kind is Kind.LABELS:
            raise BadOption(f"output={output} {NO_SCORES}")
        raise BadOption("a multilabel model has no winning class; use output=probabilities")
    if spec.threshold is not None and output in ("probabilities", "confidence") and not with_mask:
        raise BadOption(f"threshold decides a mask, and output={output} has none; leave it out")


def choose(
    spec: ResultSpec, options: Options, accepted: Sequence[Format] | Format | None = ()
) -> Writer[bytes]:
    """`accepted` are the client's formats, most wanted first. The first that suits is used."""
    check(spec, options.output)
    accepted = [accepted] if isinstance(accepted, str) else accepted or ()  # type: ignore[list-item]
    formats = OUTPUTS[options.output].writers
    usable = [form for form in formats if not _why_unusable(spec, options, form)]
    form = options.format or [*(f for f in accepted if f in usable), *usable, *formats][0]
    if form not in formats:
        raise BadOption(f"output={options.output} has no format={form}; use {' or '.join(formats)}")
    if reason := _why_unusable(spec, options, form):
        raise BadOption(reason)
    return formats[form](spec, options)


def _why_unusable(spec: ResultSpec, options: Options, form: Format) -> str | None:
    output, multilabel = options.output, spec.kind is Kind.MULTILABEL
    if not options.palette and (output, form) != ("mask", "png"):
        return "palette applies only to output=mask with format=png; leave it out"
    if options.encoding == "array" and (form != "json" or output == "polygons"):
        return "encoding applies only to masks, probabilities and confidence with format=json"
    plane_each = output == "probabilities" or (output == "mask" and multilabel)
    foreground_of_two = len(spec.classes) == 2 and not spec.chosen and not multilabel
    if form == "png" and plane_each and len(spec.ids) > 1 and not foreground_of_two:
        return (
            f"a PNG holds one class of output={output} for this model, not {len(spec.ids)}; "
            "name one in classes, or use format=json or npy"
        )
    return None
