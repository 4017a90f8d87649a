"""Compare a model as it is served with its network as exported, on the CPU: masks and speed."""

import json
import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path

from segserve.cli.arguments import MODEL_HELP, add_min_agreement
from segserve.cli.batch import photos_in
from segserve.errors import printable
from segserve.models.store import SAMPLE_PHOTO, open_model
from segserve.pipeline.comparison import Comparison
from segserve.runtime.providers import CPU
from segserve.runtime.session import working_provider
from segserve.scheduling.scheduler import Scheduler
from segserve.settings import Settings


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    text = "images or folders of them; else the built-in photo"
    parser.add_argument("photos", nargs="*", type=Path, metavar="PHOTOS", help=text)
    parser.add_argument("--json", action="store_true", help="print JSON")
    add_min_agreement(parser)


def run(arguments: Namespace, settings: Settings) -> int:
    photos, provider = (
        photos_in(arguments.photos or [SAMPLE_PHOTO]),
        working_provider(settings.provider),
    )
    scheduler = Scheduler.of_process(settings, provider.is_device)
    served = open_model(arguments.model, settings, provider, scheduler)
    plain = settings.model_copy(update={"optimize": False, "preprocess": "opencv"})
    original = open_model(arguments.model, plain, CPU, scheduler, exact=True)

    comparison, about = Comparison(original, settings, scheduler), served.describe()
    agreement = comparison.agreement(served, photos)
    before, after = comparison.seconds(served, photos)
    report = {
        "model": served.name,
        **{key: about[key] for key in ("provider", "rewrites", "jpeg_decode")},
        "images": len(photos),
        "agreement": agreement.pixels,
        "worst_class": agreement.worst_class.name,
        "worst_class_iou": agreement.worst_iou,
        "original_ms": round(1000 * before, 2),
        "served_ms": round(1000 * after, 2),
        "speedup": round(before / after, 3),
    }
    if arguments.json:
        print(json.dumps(report, indent=2))
    else:
        report["rewrites"] = "; ".join(report["rewrites"]) or "none"
        for key, value in report.items():
            print(printable(f"{key:<16}{round(value, 6) if isinstance(value, float) else value}"))
    if failed := agreement.pixels < arguments.min_agreement:
        print(
            f"segserve: the agreement is under {arguments.min_agreement:g}; to find the cause, try "
            "--no-optimize, --provider cpu, --preprocess opencv, or a serve.yaml without jpeg_decode "
            "and pad_to",
            file=sys.stderr,
        )
    return int(failed)
