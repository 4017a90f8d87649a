"""The formats of a video's result, and which of them a request gets."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from segserve.errors import BadOption
from segserve.formats import outputs, scores
from segserve.formats.writer import Writer, for_any_result
from segserve.imaging.arrays import Array
from segserve.options import Format
from segserve.results import semantic
from segserve.results.spec import SemanticSpec, Spec


@dataclass(frozen=True)
class VideoFormat:
    """A container and its codecs, under FFmpeg's names."""

    media_type: str
    container: str = ""
    codec: str = ""
    codec_options: dict[str, str] = field(default_factory=dict)
    pixel_formats: dict[int, str] = field(default_factory=dict)
    """By a picture's number of channels."""
    sound_codecs: tuple[str, ...] = ()
    """Sound in one of these is copied. Any other is converted to the first."""
    encoder_bytes: int = 0
    """What the encoder holds for each pixel of a frame, on one thread."""
    thread_bytes: int = 0
    """What each further thread adds to that."""


_PCM = ("pcm_s16le", "pcm_s16be", "pcm_s24le", "pcm_s24be")
FORMATS: dict[Format, VideoFormat] = {
    "mp4": VideoFormat(
        "video/mp4",
        "mp4",
        "libx264",
        # Without B-frames, a frame's time is exact even in a file that is streamed.
        {"preset": "veryfast", "crf": "20", "bf": "0"},
        {3: "yuv420p"},
        ("aac", "ac3", "eac3", "alac"),
        encoder_bytes=70,
        thread_bytes=20,
    ),
    "webm": VideoFormat(
        "video/webm",
        "webm",
        "libvpx-vp9",
        {
            "deadline": "realtime",
            "cpu-used": "7",
            "crf": "24",
            "b": "0",
            "lag-in-frames": "0",
            "row-mt": "1",
        },
        {3: "yuv420p", 4: "yuva420p"},
        ("opus", "vorbis"),
        encoder_bytes=140,
        thread_bytes=4,
    ),
    "mov": VideoFormat(
        "video/quicktime",
        "mov",
        "prores_ks",
        # A fixed quantiser spares the search for one, which takes most of the encoder's time.
        {"profile": "4444", "qscale": "4", "flags": "+qscale", "global_quality": "472"},
        {3: "yuv444p10le", 4: "yuva444p10le"},
        ("aac", "alac", *_PCM),
        encoder_bytes=30,
    ),
    "mkv": VideoFormat(
        "video/x-matroska",
        "matroska",
        "ffv1",
        {"level": "3"},
        {3: "bgr0", 4: "bgra"},
        ("aac", "mp3", "ac3", "eac3", "alac", "flac", "opus", "vorbis", *_PCM),
        encoder_bytes=60,
    ),
    "jsonl": VideoFormat("application/jsonl"),
}
_PICTURES = ("overlay", "cutout")


def choose(spec: Spec, accepted: Sequence[Format] = ()) -> Format:
    """The format that was asked for, else the client's favourite, else the output's default."""
    options = spec.options
    outputs.writers_for(spec, options.output)
    offered = _offered(spec)
    if not options.format:
        return next(form for form in (*accepted, *offered) if form in offered)
    if options.format in offered:
        return options.format
    fix = f"use format={' or '.join(offered)}"
    is_lossy = options.format in ("mp4", "webm", "mov")
    if is_lossy and options.output in ("mask", "instances"):
        raise BadOption(
            f"format={options.format} is lossy, and would change the ids of output={options.output}; "
            f"{fix}, or output=overlay"
        )
    if options.format == "mp4" and options.output == "cutout":
        raise BadOption(f"an MP4 cannot be transparent; add background=blur or a colour, or {fix}")
    raise BadOption(f"output={options.output} of a video has no format={options.format}; {fix}")


def _offered(spec: Spec) -> list[Format]:
    """The formats of a video with this output, with the default first."""
    options = spec.options
    if _is_transparent(spec):
        return ["webm", "mov", "mkv"]
    if options.output in _PICTURES:
        return ["mp4", "webm", "mov", "mkv"]
    if outputs.OUTPUTS[options.output].is_listing or options.encoding == "array":
        return ["jsonl"]
    if options.output == "instances":
        return ["jsonl", "mkv"]
    return ["mkv", "jsonl"]


def _is_transparent(spec: Spec) -> bool:
    options = spec.options
    has_background = options.background or options.background_image is not None
    return options.output == "cutout" and not has_background


def channels_of(spec: Spec) -> int:
    """The number of channels in each picture of the result. Ids and scores are grey."""
    if _is_transparent(spec):
        return 4
    return 3 if spec.options.output in _PICTURES else 1


def frame_writer(spec: Spec, form: Format) -> Writer[Any]:
    """Makes each frame's JSON or its picture, just as for a photo."""
    output = spec.options.output
    writers = outputs.writers_for(spec, output)
    if form == "jsonl":
        writer: Writer[Any] = writers.files["json"](spec)
        spec.options.check_format(writer.honours)
        return writer
    spec.options.check_format(("palette",) if output in ("mask", "instances") else ())
    if output in _PICTURES:
        return writers.value(spec)
    if output == "instances":
        return Writer((), lambda result, _: result.numbers())
    return for_any_result(_grey, spec)


def _grey(spec: SemanticSpec) -> Writer[Array]:
    """The grey levels that a photo's PNG would have."""
    output = spec.options.output
    if output == "probabilities" and len(spec.classes) == 2 and not spec.multilabel:
        spec = replace(spec, chosen=spec.chosen or (1,))  # The background's is the rest.
    has_planes = output == "probabilities" or spec.multilabel
    if has_planes and len(spec.ids) > 1:
        raise BadOption(
            f"a video holds one class of output={output} for this model, not {len(spec.ids)}; name "
            "one in classes, or use format=jsonl"
        )
    if output != "mask":
        return scores.as_array(semantic.grey, spec)
    layer = semantic.labels(spec)
    if spec.chosen or spec.multilabel:
        return Writer((layer,), lambda result, _: semantic.union(result.whole(layer), spec))
    if layer.dtype.itemsize > 2:
        raise BadOption(f"a video holds 65,536 ids, not {len(spec.classes)}; use format=jsonl")
    return scores.as_array(semantic.labels, spec)
