"""Segment files and folders, with no server."""

import os
import sys
from argparse import ArgumentParser, Namespace
from collections import Counter
from pathlib import Path

from segserve.cli.arguments import add_options, options_from
from segserve.cli.batch import Batch, images_in
from segserve.errors import SetupError
from segserve.formats import outputs
from segserve.formats.writer import Writer
from segserve.imaging.postprocess.prediction import ResultSpec
from segserve.options import Options
from segserve.settings import Settings
from segserve.system.files import whole_file

_OPTIONS = [name for name in Options.model_fields if name != "model"]
_SUFFIXES = {media: f".{form}" for form, media in outputs.MEDIA_TYPES.items()} | {
    outputs.GEOJSON: ".geojson"
}


def configure(parser: ArgumentParser) -> None:
    parser.add_argument(
        "paths", nargs="+", type=Path, metavar="PATH", help="an image, or a folder of them"
    )
    parser.add_argument(
        "-o", "--out", required=True, type=Path, metavar="DIR", help="where results go"
    )
    add_options(parser, _OPTIONS)


def run(arguments: Namespace, settings: Settings) -> int:
    options = options_from(arguments, _OPTIONS)
    batch = Batch(arguments.model, options, settings)
    suffix = _SUFFIXES[outputs.choose(batch.spec, options).media_type]
    targets = _targets(arguments.paths, arguments.out, suffix)
    inputs = {_identity(path) for path in targets if path.exists()}

    def to_file(path: Path, spec: ResultSpec) -> Writer[None]:
        target, encoder = targets[path], outputs.choose(spec, options)
        if target.exists() and _identity(target) in inputs:
            raise SetupError(f"its result would overwrite the input {target}; choose another -o")

        def save(content: bytes) -> None:
            with whole_file(target) as partial:
                partial.write_bytes(content)

        return encoder.then(save)

    written = sum(1 for _ in batch.each(list(targets), to_file))
    print(f"{written} written to {arguments.out}, {batch.failures} failed", file=sys.stderr)
    return 1 if batch.failures else 0


def _identity(path: Path) -> tuple[int, int]:
    info = path.stat()
    return info.st_dev, info.st_ino


def _targets(paths: list[Path], out: Path, suffix: str) -> dict[Path, Path]:
    """Each image's result: the shortest of three names that no other image wants."""
    places: dict[Path, Path] = {}
    several, results = sum(path.is_dir() for path in paths) > 1, Path(os.path.abspath(out))
    for path in (Path(os.path.abspath(path)) for path in paths):
        base = path if path.is_dir() and not several else path.parent
        for image in images_in(path):
            # An earlier run's results are not inputs.
            if not (path in results.parents and results in image.parents):
                places.setdefault(image, image.relative_to(base))
    shared = os.path.commonpath([image.parent for image in places] or [results])
    names = {
        image: [
            p.with_suffix(suffix),
            Path(f"{p}{suffix}"),
            Path(f"{image.relative_to(shared)}{suffix}"),
        ]
        for image, p in places.items()
    }
    wanted = Counter(str(name).lower() for own in names.values() for name in set(own))
    return {
        image: out / next((name for name in own if wanted[str(name).lower()] == 1), own[-1])
        for image, own in names.items()
    }
