"""Every output: the array that it is made from, its formats and options, and which a request gets."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, get_args

from segserve.errors import NO_SCORES, BadOption
from segserve.formats import documents, encoders, pictures, polygons, regions, tensors
from segserve.formats.encoders import Document, Draw, MakeArray
from segserve.formats.writer import Writer
from segserve.imaging.arrays import Array
from segserve.imaging.classes import Kind
from segserve.options import USES, Format, Options, Output, Task
from segserve.results import output_arrays, paint
from segserve.results.blocks import OutputArray
from segserve.results.prediction import Prediction
from segserve.results.spec import ResultSpec
from segserve.results.vectors import contours, finding

MEDIA_TYPES: dict[Format, str] = {
    "png": "image/png",
    "json": "application/json",
    "npy": "application/x-npy",
    "tiff": "image/tiff",
    "jpeg": "image/jpeg",
    "webp": "image/webp",
}
GEOJSON = "application/geo+json"
_OBJECT_BYTES = 24  # Python's lists and numbers take this much for each byte of their JSON.
_HUGE_PAGE = 2 << 20


@dataclass(frozen=True)
class OutputType:
    """All that is particular to an output, for HTTP, the command line, Python and the protocols alike."""

    writers: dict[Format, Callable[[ResultSpec], Writer[bytes]]]
    """By format, with the default first."""
    value: Callable[[ResultSpec], Writer[Any]]
    """Makes the field of Python's `Result`. Protocols that send tensors take its array."""
    tasks: tuple[Task, ...] = get_args(Task)
    lacking: tuple[Kind, ...] = ()
    """The kinds of semantic model that cannot give it."""
    has_labels: bool = True
    """Whether `threshold` and `min_area` can decide anything in it."""
    is_cutout: bool = False
    """Whether it keeps all but the background unasked, and the photo's own alpha."""
    is_listing: bool = False
    """Whether it lists regions, which can be written before the whole result is known."""
    has_ids: bool = False
    """Whether its pixels are ids, which a palette can colour."""
    media_type: str | None = None


def _array(make: MakeArray) -> Callable[[ResultSpec], Writer[Array]]:
    return lambda spec: Writer((make(spec),), lambda prediction: prediction.arrays[0])


def _scores(
    make: MakeArray, png: Callable[[ResultSpec], Writer[bytes]], *lacking: Kind
) -> OutputType:
    writers: dict[Format, Callable[[ResultSpec], Writer[bytes]]] = {
        "png": png,
        "json": partial(encoders.scores_json, make),
        "npy": partial(encoders.npy, make),
        "tiff": partial(encoders.scores_tiff, make),
    }
    return OutputType(writers, _array(make), ("semantic",), lacking, has_labels=False)


def _picture(make: MakeArray, draw: Draw) -> OutputType:
    def value(spec: ResultSpec) -> Writer[Array]:
        def write(prediction: Prediction) -> Array:
            assert prediction.photo
            return draw(prediction.photo, prediction.arrays[0], spec)

        return Writer(
            (make(spec),), write, scratch_bytes=paint.bytes_per_pixel(spec), needs_photo=True
        )

    return OutputType(
        {form: partial(encoders.picture, make, draw, form) for form in pictures.ENCODING_BYTES},
        value,
    )


def _listing(document: Document, scored: bool) -> OutputType:
    def write(prediction: Prediction) -> dict[str, Any]:
        """What a client would parse from the document's JSON."""

        def parsed(item: object) -> Any:
            text = tensors.dumps(item)
            prediction.context.reserve(_OBJECT_BYTES * len(text))
            return tensors.loads(text)

        items = document(prediction).items()
        return {k: list(map(parsed, v)) if isinstance(v, Iterator) else v for k, v in items}

    def value(spec: ResultSpec) -> Writer[dict[str, Any]]:
        return Writer(
            finding.arrays_for(spec, scored), write, scratch_bytes=contours.BYTES_PER_PIXEL
        )

    return OutputType({"json": partial(encoders.listing, document, scored)}, value, is_listing=True)


def _instance_list(prediction: Prediction) -> list[dict[str, Any]]:
    spec, listed = prediction.spec, []
    for instance in prediction.instances:
        # The rows of a new array take memory only once they are written to.
        written = instance.mask.bounds.height * spec.size.width + 2 * _HUGE_PAGE
        prediction.context.reserve(min(written, spec.size.pixels))
        mask = instance.mask.whole(spec.size).view(bool)
        listed.append(documents.instance_entry(instance, spec) | {"mask": mask})
    return listed


def _mask_or_instances(spec: ResultSpec) -> OutputArray:
    return (output_arrays.instance_ids if spec.per_instance else output_arrays.mask)(spec)


# A model's default output is the first that it offers.
OUTPUTS: dict[Output, OutputType] = {
    "instances": OutputType(
        {
            "json": encoders.instances_json,
            "png": encoders.instances_png,
            "npy": partial(encoders.npy, output_arrays.instance_ids),
            "tiff": encoders.instances_tiff,
        },
        lambda spec: Writer((), _instance_list, scratch_bytes=1),
        tasks=("instance", "prompted"),
        has_ids=True,
    ),
    "mask": OutputType(
        {
            "png": encoders.mask_png,
            "json": encoders.mask_json,
            "npy": partial(encoders.npy, output_arrays.chosen_mask),
            "tiff": encoders.mask_tiff,
        },
        _array(output_arrays.chosen_mask),
        has_ids=True,
    ),
    "probabilities": _scores(output_arrays.probabilities, encoders.probabilities_png, Kind.LABELS),
    "confidence": _scores(
        output_arrays.confidence, encoders.scores_png, Kind.LABELS, Kind.MULTILABEL
    ),
    "overlay": _picture(_mask_or_instances, paint.overlay),
    "cutout": replace(
        _picture(output_arrays.alpha, paint.cutout), lacking=(Kind.LABELS,), is_cutout=True
    ),
    "polygons": replace(_listing(polygons.document, scored=False), media_type=GEOJSON),
    "regions": _listing(regions.document, scored=True),
}


def on_offer(task: Task, kind: Kind | None = None) -> tuple[Output, ...]:
    return tuple(
        name for name, row in OUTPUTS.items() if task in row.tasks and kind not in row.lacking
    )


def by_block(options: Options) -> bool:
    """Whether the result can be written without being whole in memory."""
    return options.format == "tiff" or OUTPUTS[options.output].is_listing


def check(spec: ResultSpec, output: Output, with_mask: bool = False) -> None:
    """Refuse what makes no sense in any format."""
    options, row = spec.options, OUTPUTS[output]
    if output not in (offered := on_offer("instance" if spec.per_instance else "semantic")):
        raise BadOption(f"this model has no output={output}; use {', '.join(offered)}")
    if spec.kind in row.lacking and not spec.per_instance:
        if spec.kind is Kind.LABELS:
            raise BadOption(f"output={output} {NO_SCORES}")
        raise BadOption("a multilabel model has no winning class; use output=probabilities")
    for name in () if row.has_labels or with_mask else ("threshold", "min_area"):
        if getattr(options, name) is not None:
            raise BadOption(f"{name} decides a mask, and output={output} has none; leave it out")
    if spec.sieved and row.is_cutout and options.threshold is None:
        raise BadOption("min_area needs labels, and a soft cut-out has none; add threshold=0.5")
    if options.connectivity != 4 and not (row.is_listing or options.min_area is not None):
        raise BadOption("connectivity applies only to polygons, regions and min_area; leave it out")
    if options.background and options.background_image is not None:
        raise BadOption("give background or background_image, not both")
    implied = options.crs == "pixels" or (options.crs, options.format) == ("source", "tiff")
    for name in options.changed:
        if output not in (own := USES[name].outputs) and not (name == "crs" and implied):
            raise BadOption(f"{name} applies only to output={' or '.join(own)}; leave it out")


def choose(spec: ResultSpec, accepted: Sequence[Format] = ()) -> Writer[bytes]:
    """`accepted` are the client's formats, most wanted first. The first that suits is used."""
    options, row = spec.options, OUTPUTS[spec.options.output]
    check(spec, options.output)
    # A TIFF decides how the image is read, so it is too late to choose one here.
    usable = [form for form in row.writers if form != "tiff" and not _why_unusable(spec, form)]
    form = options.format or [*(f for f in accepted if f in usable), *usable, *row.writers][0]
    if form not in row.writers:
        raise BadOption(
            f"output={options.output} has no format={form}; use {' or '.join(row.writers)}"
        )
    if reason := _why_unusable(spec, form):
        raise BadOption(reason)
    return replace(row.writers[form](spec), media_type=row.media_type or MEDIA_TYPES[form])


def _why_unusable(spec: ResultSpec, form: Format) -> str | None:
    options, multilabel = spec.options, spec.kind is Kind.MULTILABEL
    output, row = options.output, OUTPUTS[options.output]
    if not options.palette and not (row.has_ids and form in ("png", "tiff")):
        return "palette applies only to output=mask with format=png or tiff; leave it out"
    if options.encoding == "array" and (
        form != "json" or row.is_listing or "semantic" not in row.tasks
    ):
        return "encoding applies only to masks, probabilities and confidence with format=json"
    if (
        row.is_cutout
        and form == "jpeg"
        and not options.background
        and options.background_image is None
    ):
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
