"""Put a model into a store, converting it if need be."""

from argparse import ArgumentParser, Namespace
from typing import get_args
from unicodedata import category

from segserve.cli.arguments import add_preprocessing, listed, normalize_from, size_from, utf8
from segserve.configs import scale
from segserve.configs.config import Scores
from segserve.configs.presets import PRESETS, PROMPTED_PRESETS, Overrides
from segserve.errors import SetupError
from segserve.options import Options
from segserve.settings import Settings
from segserve.tools.install.add import add
from segserve.tools.install.flags import AddRequest


def configure(parser: ArgumentParser) -> None:
    text = "a folder, a zip or tar archive, an .onnx file, an http(s) URL, or hf:OWNER/REPO[@REVISION][/FILE]"
    parser.add_argument("source", metavar="SOURCE", help=text)
    parser.add_argument("--name", help="else taken from the source")
    text = "write this version beside the model's others; next counts on"
    parser.add_argument("--version", metavar="N|next", help=text)
    parser.add_argument("--sha256", help="what the file or download must hash to")
    parser.add_argument("--force", action="store_true", help="replace a model of that name")
    parser.add_argument("--labels", nargs="+", type=utf8, metavar="NAME", help="class names, by id")
    parser.add_argument(
        "--preset",
        choices=[*PRESETS, *PROMPTED_PRESETS],
        type=str.lower,
        help="preprocessing for a file that carries none",
    )
    add_preprocessing(parser)
    text = "the samples that training took for black and white; or raw, for samples as they are"
    parser.add_argument("--range", metavar="LOW,HIGH", help=text)
    text = "what the graph's output holds, where the graph does not show it"
    parser.add_argument("--scores", choices=get_args(Scores), type=str.lower, help=text)
    text = "what a MaskFormer or Mask2Former was trained for, which its graph does not show"
    parser.add_argument(
        "--task", choices=("semantic", "instance", "panoptic"), type=str.lower, help=text
    )


def run(arguments: Namespace, settings: Settings) -> int:
    one_side = "".join(arguments.size or ()).isdigit() and len(arguments.size) == 1
    samples = Options.read([("range", arguments.range)]).range
    normalize, samples = scale.from_flags(normalize_from(arguments), samples)
    keys = {
        "labels": listed(arguments.labels or []),
        "range": samples,
        "scores": arguments.scores,
        "task": arguments.task,
    }
    if any(category(c) in ("Cc", "Cs") for c in "".join(arguments.labels or [])):
        raise SetupError("--labels holds a control character, or bytes that are not UTF-8")
    request = AddRequest(
        arguments.source,
        arguments.name,
        arguments.version,
        arguments.sha256,
        arguments.force,
        arguments.preset,
        Overrides(size_from(arguments), one_side, normalize),
        {key: value for key, value in keys.items() if value},
    )
    print(f"added {add(request, settings)}")
    return 0
