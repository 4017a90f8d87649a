"""The outputs of /segment: which formats and options each takes, and its writer."""

from collections.abc import Callable
from dataclasses import replace

from segserve.errors import NO_SCORES, BadOption
from segserve.formats import documents, png, polygons, tensors
from segserve.formats.writer import Writer
from segserve.imaging.arrays import Array
from segserve.imaging.classes import Kind
from segserve.imaging.postprocess import paint, prediction
from segserve.imaging.postprocess.prediction import OutputArray, ResultSpec
from segserve.options import Format, Options, Output

MEDIA_TYPES: dict[Format, str] = {
    "png": "image/png",
    "json": "application/json",
    "npy": "application/x-npy",
}
GEOJSON = "application/geo+json"


def _mask(spec: ResultSpec, options: Options, form: Format) -> Writer[bytes]:
    layer, as_array = prediction.mask(spec), options.encoding == "array"
    planes = layer.depth[0] if layer.depth else 1
    if form == "json":
        digits = tensors.id_characters(2 if layer.depth else len(spec.classes))
        return Writer(
            (layer,),
            lambda p, mask: documents.mask_document(mask, spec, as_array, p.context),
            reply_bytes=planes * digits if as_array else 0,
            scratch_bytes=3,
        )
    if form == "npy":
        layer = prediction.chosen_mask(spec)
        return Writer(
            (layer,), lambda _, mask: tensors.npy(mask), MEDIA_TYPES[form], layer.pixel_bytes
        )
    joined = spec.chosen or layer.depth
    layer = prediction.union_mask(spec) if joined else layer
    indexed = options.palette and not joined and layer.pixel_bytes == 1
    palette = [c.color for c in spec.classes] if indexed else []
    return Writer(
        (layer,), lambda _, mask: png.encode(mask, palette), MEDIA_TYPES[form], 0, layer.pixel_bytes
    )


def _scores(spec: ResultSpec, options: Options, form: Format) -> Writer[bytes]:
    every_class = options.output == "probabilities"
    if form == "png":
        if every_class and len(spec.ids) == 2:
            spec = replace(spec, chosen=(1,))
        grey = prediction.grey(spec)
        return Writer((grey,), lambda _, values: png.encode(values), MEDIA_TYPES[form], 0, 2)
    layer = prediction.probabilities(spec) if every_class else prediction.confidence(spec)
    planes = len(spec.ids) if every_class else 1
    if form == "npy":
        return Writer(
            (layer,), lambda _, values: tensors.npy(values), MEDIA_TYPES[form], 4 * planes
        )
    as_array = options.encoding == "array"
    return Writer(
        (layer,),
        lambda _, values: documents.scores_document(values, spec, as_array),
        reply_bytes=planes * (tensors.FLOAT_CHARACTERS if as_array else 16 / 3),
    )


def _picture(
    layer: OutputArray, channels: int, draw: Callable[[Array, Array], Array]
) -> Writer[bytes]:
    return Writer(
        (layer,),
        lambda p, values: png.encode(draw(p.photo, values)),
        MEDIA_TYPES["png"],
        reply_bytes=channels / 2,  # Deflate leaves about half of a photograph.
        scratch_bytes=2 * channels,
        needs_photo=True,
    )


def _overlay(spec: ResultSpec, options: Options, form: Format) -> Writer[bytes]:
    return _picture(prediction.mask(spec), 3, lambda photo, ids: paint.overlay(photo, ids, spec))


def _cutout(spec: ResultSpec, options: Options, form: Format) -> Writer[bytes]:
    return _picture(prediction.alpha(spec), 4, paint.cutout)


def _polygons(spec: ResultSpec, options: Options, form: Format) -> Writer[bytes]:
    return Writer(
        (prediction.mask(spec),),
        lambda p, mask: polygons.feature_collection(mask, spec, p.context),
        GEOJSON,
        scratch_bytes=10,
    )


_OUTPUTS: dict[
    Output, tuple[Callable[[ResultSpec, Options, Format], Writer[bytes]], list[Format]]
] = {
    "mask": (_mask, ["png", "json", "npy"]),
    "probabilities": (_scores, ["png", "json", "npy"]),
    "confidence": (_scores, ["png", "json", "npy"]),
    "overlay": (_overlay, ["png"]),
    "cutout": (_cutout, ["png"]),
    "polygons": (_polygons, ["json"]),
}


def on_offer(kind: Kind) -> list[Output]:
    if kind is Kind.LABELS:
        return ["mask", "overlay", "polygons"]
    return [name for name in _OUTPUTS if (name, kind) != ("confidence", Kind.MULTILABEL)]


def check(spec: ResultSpec, output: str, with_mask: bool = False) -> None:
    """Refuse what makes no sense in any format."""
    if output not in on_offer(spec.kind):
        if spec.kind is Kind.LABELS:
            raise BadOption(f"output={output} {NO_SCORES}")
        raise BadOption("a multilabel model has no winning class; use output=probabilities")
    if spec.threshold is not None and output in ("probabilities", "confidence") and not with_mask:
        raise BadOption(f"threshold decides a mask, and output={output} has none; leave it out")


def choose(spec: ResultSpec, options: Options, accepted: Format | None = None) -> Writer[bytes]:
    """`accepted` is the format that the client prefers; it is used if it can hold the result."""
    check(spec, options.output)
    build, formats = _OUTPUTS[options.output]
    usable = [form for form in formats if not _why_unusable(spec, options, form)]
    form = options.format or (accepted if accepted in usable else [*usable, *formats][0])
    assert form
    if form not in formats:
        raise BadOption(f"output={options.output} has no format={form}; use {' or '.join(formats)}")
    if reason := _why_unusable(spec, options, form):
        raise BadOption(reason)
    return build(spec, options, form)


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
