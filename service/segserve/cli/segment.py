"""Segment files and folders, with no server."""

import re
import sys
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from functools import partial
from itertools import chain
from pathlib import Path

from segserve.cli.arguments import add_options, options_from
from segserve.cli.batch import Batch
from segserve.cli.segmenting.file_list import STDIN, paths_listed_in
from segserve.cli.segmenting.inputs import Destination, Inputs, Shard
from segserve.cli.segmenting.segment_run import Product, SegmentRun
from segserve.errors import SetupError
from segserve.formats import outputs
from segserve.formats.annotations import TOOL_NAMES
from segserve.options import Options
from segserve.settings import Settings
from segserve.system.files import refuse_url
from segserve.video import formats as video_formats
from segserve.video.containers import require_extra

_OPTIONS = [name for name in Options.model_fields if name != "model"]
_SUFFIXES = {media: f".{form}" for form, media in outputs.MEDIA_TYPES.items()} | {
    outputs.GEOJSON: ".geojson",
    outputs.MEDIA_TYPES["tiff"]: ".tif",
    outputs.MEDIA_TYPES["jpeg"]: ".jpg",
}
_NO_IMAGES = "there are no images there; a folder's videos need a --format, such as mkv or mp4"
_NO_VIDEOS = "there are no videos there; for a folder's images, choose another --format"


def configure(parser: ArgumentParser) -> None:
    parser.add_argument(
        "paths",
        nargs="*",
        type=Path,
        metavar="PATH",
        help="an image or a video, or a folder of them",
    )
    text = "also take the paths in this file, one on each line; - is stdin"
    parser.add_argument("--files-from", metavar="FILE", help=text)
    parser.add_argument(
        "-o", "--out", required=True, type=Path, metavar="DIR", help="where results go"
    )
    text = "write what this labelling tool imports, in place of masks"
    parser.add_argument("--annotations", choices=TOOL_NAMES, type=str.lower, help=text)
    text = "a COCO file's boxes, or a GeoJSON's points and boxes, for a prompted model to turn into masks"
    parser.add_argument("--prompts", type=Path, metavar="FILE", help=text)
    parser.add_argument(
        "--skip-existing",
        action="store_true",
        help="keep the results that this run would make again",
    )
    parser.add_argument(
        "--overwrite",
        action="store_true",
        help="also replace files that segserve did not write, or that were edited; never an input",
    )
    text = "take every Nth image of each folder, as shard number I from 0"
    parser.add_argument("--shard", type=_shard, default=Shard(0, 1), metavar="I/N", help=text)
    add_options(parser, _OPTIONS)
    parser.set_defaults(usage_error=parser.error)


def _shard(text: str) -> Shard:
    found = re.fullmatch(r"([0-9]{1,9})/([0-9]{1,9})", text.strip())
    if not found or int(found[1]) >= int(found[2]):
        raise ArgumentTypeError("give I/N with I from 0 to N-1, such as 0/4")
    return Shard(int(found[1]), int(found[2]))


def run(arguments: Namespace, settings: Settings) -> int:
    if not arguments.paths and not arguments.files_from:
        arguments.usage_error("give a PATH, or a list of them with --files-from")
    out = arguments.out
    refuse_url(out)
    files = [path for path in (out, *out.parents) if path.exists() and not path.is_dir()]
    if files:
        raise SetupError(f"{files[0]} is a file, and results go into a folder; choose another -o")
    options = options_from(arguments, _OPTIONS)
    takes_videos = options.format in video_formats.FORMATS
    inputs = _inputs(arguments, takes_videos)
    batch: Batch
    if arguments.prompts:
        # What only some runs need is imported by them, so that the others start sooner.
        from segserve.cli.segmenting.prompted_batch import PromptedBatch

        batch = PromptedBatch(arguments.model, options, settings, arguments.prompts, inputs)
    else:
        batch = Batch(arguments.model, options, settings, inputs.is_one_image)
    job = SegmentRun(
        batch, inputs, out, arguments.shard, arguments.skip_existing, arguments.overwrite
    )
    if not inputs.images and not inputs.unlisted:
        raise SetupError(_NO_VIDEOS if takes_videos else _NO_IMAGES)
    for folder, error in inputs.unlisted:
        batch.report(folder, error)
    if arguments.annotations:
        from segserve.cli.segmenting.annotation_files import annotate

        annotate(arguments.annotations, job)
    else:
        _segment(job)
    skipped = f", {job.skipped} skipped" if arguments.skip_existing else ""
    print(f"{job.written} written to {out}{skipped}, {len(batch.failed)} failed", file=sys.stderr)
    return 1 if batch.failed else 0


def _inputs(arguments: Namespace, takes_videos: bool) -> Inputs:
    listing = arguments.files_from
    listed = () if listing is None else paths_listed_in(listing)
    inputs = Inputs(
        chain(arguments.paths, listed), arguments.out, takes_videos, listing is not None
    )
    if listing not in (None, STDIN):
        inputs.protect(Path(listing))
    return inputs


def _segment(job: SegmentRun) -> None:
    """Options that suit no input are refused here, and not once for each file."""
    batch = job.batch
    videos = job.inputs.videos
    has_images = len(videos) < len(job.inputs.images)
    suffix = _SUFFIXES[outputs.choose(batch.spec).media_type] if has_images else ""
    video_suffix = ""
    if videos:
        require_extra()
        batch.model.predictor.check_takes_frames()
        form = video_formats.choose(batch.spec)
        video_formats.frame_writer(batch.spec, form)
        video_suffix = f".{form}"
    targets = partial(job.inputs.targets, job.out, suffix, video_suffix=video_suffix)
    if has_images:
        images = (target for target in targets() if target.image not in videos)
        job.run(images, _mask, outputs.by_block(batch.options))
    if videos:
        job.run_videos(target for target in targets() if target.image in videos)


def _mask(target: Destination) -> Product:
    return Product(outputs.choose)
