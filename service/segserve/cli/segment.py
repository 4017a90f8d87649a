"""Segment files and folders, with no server."""

import re
import sys
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from pathlib import Path

from segserve.cli.arguments import add_options, options_from
from segserve.cli.batch import Batch
from segserve.cli.segmenting.annotation_files import annotate
from segserve.cli.segmenting.inputs import Destination, Inputs, Shard
from segserve.cli.segmenting.segment_run import Product, SegmentRun
from segserve.errors import SetupError
from segserve.formats import outputs
from segserve.formats.annotations.labelling_tools import TOOLS
from segserve.options import Options
from segserve.settings import Settings
from segserve.system.files import refuse_url

_OPTIONS = [name for name in Options.model_fields if name != "model"]
_SUFFIXES = {media: f".{form}" for form, media in outputs.MEDIA_TYPES.items()} | {
    outputs.GEOJSON: ".geojson",
    outputs.MEDIA_TYPES["tiff"]: ".tif",
    outputs.MEDIA_TYPES["jpeg"]: ".jpg",
}


def configure(parser: ArgumentParser) -> None:
    parser.add_argument(
        "paths", nargs="+", type=Path, metavar="PATH", help="an image, or a folder of them"
    )
    parser.add_argument(
        "-o", "--out", required=True, type=Path, metavar="DIR", help="where results go"
    )
    text = "write what this labelling tool imports, in place of masks"
    parser.add_argument("--annotations", choices=TOOLS, type=str.lower, help=text)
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


def _shard(text: str) -> Shard:
    found = re.fullmatch(r"([0-9]{1,9})/([0-9]{1,9})", text.strip())
    if not found or int(found[1]) >= int(found[2]):
        raise ArgumentTypeError("give I/N with I from 0 to N-1, such as 0/4")
    return Shard(int(found[1]), int(found[2]))


def run(arguments: Namespace, settings: Settings) -> int:
    out = arguments.out
    refuse_url(out)
    files = [path for path in (out, *out.parents) if path.exists() and not path.is_dir()]
    if files:
        raise SetupError(f"{files[0]} is a file, and results go into a folder; choose another -o")
    batch = Batch(arguments.model, options_from(arguments, _OPTIONS), settings)
    inputs = Inputs(arguments.paths, out)
    job = SegmentRun(
        batch, inputs, out, arguments.shard, arguments.skip_existing, arguments.overwrite
    )
    if not inputs.images and not inputs.unlisted:
        raise SetupError("there are no images there")
    for folder, error in inputs.unlisted.items():
        batch.report(folder, error)
    if arguments.annotations:
        annotate(arguments.annotations, job)
    else:
        suffix = _SUFFIXES[outputs.choose(batch.spec).media_type]
        job.run(inputs.targets(out, suffix), _mask, outputs.by_block(batch.options))
    skipped = f", {job.skipped} skipped" if arguments.skip_existing else ""
    print(f"{job.written} written to {out}{skipped}, {len(batch.failed)} failed", file=sys.stderr)
    return 1 if batch.failed else 0


def _mask(target: Destination) -> Product:
    return Product(outputs.choose)
