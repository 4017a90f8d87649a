"""Write a copy of a model with another head or tail. It needs no Paddle."""

import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path

from segserve.cli.arguments import MODEL_HELP
from segserve.errors import SetupError
from segserve.geometry import Size
from segserve.models.store import Store
from segserve.predictors.semantic.graph.export import OutputOp
from segserve.settings import Settings
from segserve.tools.install.export import Changes, export

_OLD_FLAGS: dict[tuple[bool, bool], tuple[OutputOp, str]] = {
    (True, False): ("none", "--without-argmax gives logits"),
    (True, True): ("softmax", "--without-argmax with --with-softmax gives probabilities"),
    (False, True): (
        "softmax_argmax",
        "--with-softmax alone is taken as in PaddleSeg 2.6: softmax, then argmax, so labels. "
        "From 2.7 it means probabilities; for those, use --output-op softmax",
    ),
}


def configure(parser: ArgumentParser) -> None:
    def spellings(name: str) -> tuple[str, str]:
        return f"--{name}", f"--{name.replace('-', '_')}"

    parser.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    parser.add_argument(
        "-o",
        "--out",
        *spellings("save-dir"),
        required=True,
        type=Path,
        metavar="DIR",
        help="a new folder",
    )
    parser.add_argument(
        *spellings("output-op"),
        choices=("argmax", "softmax", "none"),
        type=str.lower,
        help="the tail (default: argmax; none for alpha and multilabel models)",
    )
    parser.add_argument(
        *spellings("input-shape"), nargs=4, type=int, metavar=tuple("NCHW"), help="-1 is any"
    )
    parser.add_argument(
        *spellings("without-argmax"), action="store_true", help="as in PaddleSeg 2.6"
    )
    parser.add_argument(*spellings("with-softmax"), action="store_true", help="as in PaddleSeg 2.6")
    parser.add_argument(
        *spellings("fold-normalize"), action="store_true", help="take uint8 NHWC pixels"
    )


def run(arguments: Namespace, settings: Settings) -> int:
    op = arguments.output_op
    shape = tuple(arguments.input_shape) if arguments.input_shape else None
    old_flags = arguments.without_argmax, arguments.with_softmax
    if old_flags in _OLD_FLAGS:
        meant, explanation = _OLD_FLAGS[old_flags]
        if op and op != meant:
            raise SetupError(
                f"{explanation}, which --output-op {op} contradicts; give one or the other"
            )
        op = meant
        print(explanation, file=sys.stderr)
    if shape and (min(shape) < -1 or 0 in shape):
        raise SetupError("--input-shape takes positive numbers, or -1 for any")
    if shape and max(1, shape[0]) * Size(*shape[2:]).pixels > settings.max_network_megapixels * 1e6:
        raise SetupError(
            "--input-shape is over --max-network-megapixels; raise that, or use a smaller shape"
        )
    source = Store.of(settings).find(arguments.model)
    changes = Changes(
        op, shape, arguments.fold_normalize, bool(arguments.optimize and settings.optimize)
    )
    facts = export(source, arguments.out, changes, settings)
    print(f"wrote {arguments.out}:", ", ".join(f"{key} {value}" for key, value in facts.items()))
    return 0
