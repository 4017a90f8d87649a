"""Write an int8 copy of a model, if it keeps the masks and is faster on this machine."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from segserve.cli.arguments import MODEL_HELP, add_min_agreement
from segserve.cli.batch import photos_in
from segserve.errors import printable
from segserve.settings import Settings
from segserve.tools.quantize import quantize


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    parser.add_argument(
        "photos", nargs="+", type=Path, metavar="PHOTOS", help="like those to be served"
    )
    parser.add_argument("-o", "--out", required=True, type=Path, metavar="DIR", help="a new folder")
    add_min_agreement(parser)


def run(arguments: Namespace, settings: Settings) -> int:
    photos = photos_in(arguments.photos)
    report = quantize(arguments.model, photos, arguments.out, arguments.min_agreement, settings)
    agreement = report.agreement
    print(
        f"wrote {arguments.out}: agreement {agreement.pixels:.4f}, speedup {report.speedup:.2f}, on "
        f"{report.photos} unseen photos; worst class {printable(agreement.worst_class.name)}, IoU "
        f"{agreement.worst_iou:.2f}; {report.float_groups} of {report.groups} groups of layers stay in float"
    )
    return 0
