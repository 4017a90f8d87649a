"""Segment files and folders, with no server."""

import re
import sys
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from pathlib import Path

from segserve.cli.annotate import Annotator
from segserve.cli.arguments import add_options, options_from
from segserve.cli.batch import Batch
from segserve.cli.stamps import Stamps, refuse_to_lose
from segserve.cli.targets import Shard, Target, find_targets
from segserve.errors import SetupError
from segserve.formats import outputs
from segserve.formats.annotations.tools import TOOLS
from segserve.formats.writer import Writer
from segserve.options import Options
from segserve.results.spec import ResultSpec
from segserve.settings import Settings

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
        help="keep results that are there, unless they are known to be another run's",
    )
    text = "take every Nth image, starting with number I from 0"
    parser.add_argument("--shard", type=_shard, default=Shard(0, 1), metavar="I/N", help=text)
    add_options(parser, _OPTIONS)


def _shard(text: str) -> Shard:
    found = re.fullmatch(r"([0-9]{1,9})/([0-9]{1,9})", text.strip())
    if not found or int(found[1]) >= int(found[2]):
        raise ArgumentTypeError("give I/N with I from 0 to N-1, such as 0/4")
    return Shard(int(found[1]), int(found[2]))


def run(arguments: Namespace, settings: Settings) -> int:
    options, out, shard = options_from(arguments, _OPTIONS), arguments.out, arguments.shard
    batch = Batch(arguments.model, options, settings)
    annotator = arguments.annotations and Annotator(
        arguments.annotations, batch, arguments.paths, out
    )
    if annotator:
        every = find_targets(arguments.paths, out, annotator.folder, annotator.suffix)
    else:
        suffix = _SUFFIXES[outputs.choose(batch.spec).media_type]
        every = find_targets(arguments.paths, out, out, suffix)
    if not every:
        raise SetupError("there are no images there")
    inputs = {
        _identity(path) for path in (*every, options.background_image) if path and path.exists()
    }
    own = {path: target for path, target in every.items() if shard.holds(target)}

    def is_input(target: Target) -> bool:
        return target.result.exists() and _identity(target.result) in inputs

    def to_file(path: Path, spec: ResultSpec) -> Writer[None]:
        if is_input(target := own[path]):
            raise SetupError(
                f"its result would overwrite the input {target.result}; choose another -o"
            )
        writer = annotator.writer(path, target, spec) if annotator else outputs.choose(spec)

        def finish(written: Path) -> None:
            if annotator and annotator.folder == out:
                refuse_to_lose(target.result, written)
            stamps.write(path, written)

        return writer.to_file(target.result, finish)

    def is_kept(path: Path, target: Target) -> bool:
        if not (arguments.skip_existing and target.result.is_file()) or is_input(target):
            return False
        # A file with no stamp may be somebody's work, unless it is one of our own hidden parts.
        current = stamps.is_current(path, target.result)
        return not (annotator and annotator.folder != out) if current is None else current

    stamps = Stamps(batch.model, batch.spec.options, arguments.annotations)
    todo = [path for path, target in own.items() if not is_kept(path, target)]
    may_stream = outputs.by_block(options) and not annotator
    written = sum(1 for _ in batch.each(todo, to_file, may_stream)) if todo else 0
    if annotator:
        annotator.finish([t for path, t in own.items() if path not in batch.failed], shard)
    skipped = f", {len(own) - len(todo)} skipped" if arguments.skip_existing else ""
    print(f"{written} written to {out}{skipped}, {len(batch.failed)} failed", file=sys.stderr)
    return 1 if batch.failed else 0


def _identity(path: Path) -> tuple[int, int]:
    info = path.stat()
    return info.st_dev, info.st_ino
