"""The table of outputs, and which of their writers a request gets."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from segserve.errors import NO_SCORES, BadOption
from segserve.formats import instances, masks, pictures, scores
from segserve.formats.writer import Writer, for_any_result
from segserve.options import Format, Options, Output
from segserve.results import semantic
from segserve.results.spec import InstanceSpec, SemanticSpec, Spec

if TYPE_CHECKING:
    from segserve.formats.listings import Listing

S = TypeVar("S", SemanticSpec, InstanceSpec)

MEDIA_TYPES: dict[Format, str] = {
    "png": "image/png",
    "json": "application/json",
    "npy": "application/x-npy",
    "tiff": "image/tiff",
    "jpeg": "image/jpeg",
    "webp": "image/webp",
}
GEOJSON = "application/geo+json"


@dataclass(frozen=True)
class Writers(Generic[S]):
    """An output's writers for one kind of result. Each raises BadOption for a result that it cannot hold."""

    files: dict[Format, Callable[[S], Writer[bytes]]]
    """By format, with the default first."""
    value: Callable[[S], Writer[Any]]
    """Makes the field of Python's `Result`, or a protocol's tensor."""


@dataclass(frozen=True)
class OutputType:
    """All that is particular to an output, for HTTP, the command line, Python and the protocols alike."""

    semantic: Writers[SemanticSpec] | None = None
    instances: Writers[InstanceSpec] | None = None
    needs_scores: bool = False
    """Whether a semantic graph that gives only labels cannot give it."""
    needs_winner: bool = False
    """Whether a multilabel model cannot give it."""
    is_cutout: bool = False
    """Whether it keeps all but the background unasked, and the photo's own alpha."""
    is_listing: bool = False
    """Whether it lists regions, which can be written before the whole result is known."""
    media_type: str | None = None

    @property
    def formats(self) -> list[Format]:
        writers = self.semantic or self.instances
        return list(writers.files) if writers else []


def _painted(writers: Writers[SemanticSpec]) -> Writers[InstanceSpec]:
    """The same writers, for instances that are first painted with their classes."""
    return Writers(
        {form: partial(for_any_result, make) for form, make in writers.files.items()},
        partial(for_any_result, writers.value),
    )


def _scores(
    layer_of: scores.LayerOf, png: Callable[[SemanticSpec], Writer[bytes]]
) -> Writers[SemanticSpec]:
    return Writers(
        {
            "png": png,
            "json": partial(scores.as_json, layer_of),
            "npy": partial(scores.as_npy, layer_of),
            "tiff": partial(scores.as_tiff, layer_of),
        },
        partial(scores.as_array, layer_of),
    )


def _picture(draw: Callable[[S], Writer[Any]]) -> Writers[S]:
    return Writers({form: partial(pictures.as_file, draw, form) for form in pictures.FORMATS}, draw)


def _listing(output: Output) -> Writers[Any]:
    def listing() -> "Listing":
        from segserve.formats import listings  # Only these outputs need shapely.

        return listings.POLYGONS if output == "polygons" else listings.REGIONS

    return Writers(
        {"json": lambda spec: listing().as_json(spec)}, lambda spec: listing().as_dict(spec)
    )


_MASK = Writers(
    {"png": masks.as_png, "json": masks.as_json, "npy": masks.as_npy, "tiff": masks.as_tiff},
    masks.as_array,
)
_INSTANCES = Writers(
    {
        "json": instances.as_json,
        "png": instances.as_png,
        "npy": instances.as_npy,
        "tiff": instances.as_tiff,
    },
    instances.as_list,
)
_CUTOUT = _picture(pictures.cutout)
_POLYGONS, _REGIONS = _listing("polygons"), _listing("regions")

# A model's default output is the first that it offers.
OUTPUTS: dict[Output, OutputType] = {
    "instances": OutputType(instances=_INSTANCES),
    "mask": OutputType(_MASK, _painted(_MASK)),
    "probabilities": OutputType(
        _scores(semantic.probabilities, scores.probabilities_png), needs_scores=True
    ),
    "confidence": OutputType(
        _scores(semantic.confidence, scores.confidence_png), needs_scores=True, needs_winner=True
    ),
    "overlay": OutputType(_picture(pictures.overlay), _picture(pictures.instance_overlay)),
    "cutout": OutputType(_CUTOUT, _painted(_CUTOUT), needs_scores=True, is_cutout=True),
    "polygons": OutputType(_POLYGONS, _POLYGONS, is_listing=True, media_type=GEOJSON),
    "regions": OutputType(_REGIONS, _REGIONS, is_listing=True),
}
OF_INSTANCES = tuple(name for name, row in OUTPUTS.items() if row.instances)


def of_semantic(has_scores: bool = True, multilabel: bool = False) -> tuple[Output, ...]:
    """The outputs that such a semantic model offers."""
    return tuple(
        name
        for name, row in OUTPUTS.items()
        if row.semantic and not _lack(name, has_scores, multilabel)
    )


def _lack(output: Output, has_scores: bool, multilabel: bool) -> str | None:
    if OUTPUTS[output].needs_scores and not has_scores:
        return f"output={output} {NO_SCORES}"
    if OUTPUTS[output].needs_winner and multilabel:
        return "a multilabel model has no winning class; use output=probabilities"
    return None


def by_block(options: Options) -> bool:
    """Whether the result can be written without being whole in memory."""
    return options.format == "tiff" or OUTPUTS[options.output].is_listing


def writers_for(spec: Spec, output: Output, with_mask: bool = False) -> Writers[Any]:
    """Refuses an output that the model cannot give, and options that mean nothing for it."""
    row = OUTPUTS[output]
    is_semantic = isinstance(spec, SemanticSpec)
    writers = row.semantic if is_semantic else row.instances
    if not writers:
        offered = of_semantic() if is_semantic else OF_INSTANCES
        raise BadOption(f"this model has no output={output}; use {', '.join(offered)}")
    lack = isinstance(spec, SemanticSpec) and _lack(output, spec.has_scores, spec.multilabel)
    if lack:
        raise BadOption(lack)
    spec.options.check_output(output, with_mask)
    return writers


def choose(spec: Spec, accepted: Sequence[Format] = ()) -> Writer[bytes]:
    """The writer of the format that was asked for, else of the first that can hold the result.

    `accepted` are the client's formats, most wanted first.
    """
    options = spec.options
    files = writers_for(spec, options.output).files

    def writer_of(form: Format) -> Writer[bytes]:
        if form not in files:
            raise BadOption(
                f"output={options.output} has no format={form}; use {' or '.join(files)}"
            )
        writer = files[form](spec)
        options.check_format(writer.honours)
        return replace(writer, media_type=OUTPUTS[options.output].media_type or MEDIA_TYPES[form])

    if options.format:
        return writer_of(options.format)
    # A TIFF decides how the image is read, so it is too late to choose one here.
    for form in (form for form in (*accepted, *files) if form != "tiff"):
        with suppress(BadOption):
            return writer_of(form)
    return writer_of(next(iter(files)))  # This raises the default format's refusal.
