"""Put a model into a store, converting it if need be."""

from argparse import ArgumentParser, Namespace

from segserve.cli.arguments import add_preprocessing, listed, normalize_from, size_from
from segserve.models.configs.presets import PRESETS, Overrides
from segserve.models.install.add import AddRequest, add
from segserve.settings import Settings


def configure(parser: ArgumentParser) -> None:
    text = "a folder, a zip or tar archive, an .onnx file, an http(s) URL, or hf:OWNER/REPO[@REVISION][/FILE]"
    parser.add_argument("source", metavar="SOURCE", help=text)
    parser.add_argument("--name", help="else taken from the source")
    parser.add_argument("--sha256", help="what the file or download must hash to")
    parser.add_argument("--force", action="store_true", help="replace a model of that name")
    parser.add_argument("--labels", nargs="+", metavar="NAME", help="class names, by id")
    parser.add_argument(
        "--preset",
        choices=PRESETS,
        type=str.lower,
        help="preprocessing for a file that carries none",
    )
    add_preprocessing(parser)


def run(arguments: Namespace, settings: Settings) -> int:
    one_side = "".join(arguments.size or ()).isdigit() and len(arguments.size) == 1
    request = AddRequest(
        arguments.source,
        arguments.name,
        arguments.sha256,
        arguments.force,
        arguments.preset,
        Overrides(size_from(arguments), one_side, normalize_from(arguments)),
        labels=tuple(listed(arguments.labels or [])),
    )
    print(f"added {add(request, settings)}")
    return 0
