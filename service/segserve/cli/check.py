"""Compare a model as it is served with its network as exported, or with your framework's masks."""

import json
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from segserve.cli.arguments import MODEL_HELP, add_min_agreement, add_options, options_from
from segserve.cli.batch import photos_in
from segserve.cli.mask_flags import add_mask_flags, truth_from
from segserve.configs.manifest import Manifest
from segserve.errors import SetupError, printable
from segserve.geometry import Size
from segserve.imaging.arrays import Array
from segserve.models.model import Model
from segserve.models.store import open_model, provider_for
from segserve.runtime.providers import CPU
from segserve.scheduling.scheduler import Scheduler
from segserve.settings import Settings
from segserve.system.built_in import SAMPLE_PHOTO
from segserve.tools.comparison import Comparison, Expected, best_preprocessing, mask_classes

_OPTIONS = ("page", "bands", "range", "pixel_size", "points", "negative_points", "boxes")


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    text = "images or folders of them; else the built-in photo"
    parser.add_argument("photos", nargs="*", type=Path, metavar="PHOTOS", help=text)
    parser.add_argument("--json", action="store_true", help="print JSON")
    add_min_agreement(parser)
    text = "the masks that your own framework made of the photos, paired with them as by eval"
    parser.add_argument("--expected", type=Path, metavar="MASKS", help=text)
    add_mask_flags(parser)
    add_options(parser, _OPTIONS, with_model=False)


def run(arguments: Namespace, settings: Settings) -> int:
    provider = provider_for(settings, arguments.model)
    scheduler = Scheduler.of_process(settings, provider.is_device)
    served = open_model(arguments.model, settings, provider, scheduler)
    plain = settings.model_copy(
        update={"optimize": False, "preprocess": "opencv", "precision": "float32"}
    )

    def as_exported(manifest: Manifest) -> Model:
        """Without the keys of serve.yaml that trade agreement for speed."""
        serve = manifest.serve.model_copy(
            update={"jpeg_decode": "exact", "pad_to": (), "precision": None}
        )
        return open_model(
            arguments.model, plain, CPU, scheduler, lambda _: replace(manifest, serve=serve)
        )

    photos, expected = _photos(arguments, served)
    options = options_from(arguments, _OPTIONS)
    if not arguments.photos:  # The built-in photo stands in for an image of any scale.
        options = options.model_copy(update={"pixel_size": served.manifest.serve.resolution})
    if served.predictor.task == "prompted" and not (options.points or options.boxes):
        options = options.model_copy(update=served.predictor.example_options(Size(64, 64)))
    comparison = Comparison(as_exported(served.manifest), settings, scheduler, options)
    agreement = comparison.agreement(served, photos, expected)
    about = served.describe()
    before, after = comparison.seconds(served, photos)
    report = {
        "model": served.name,
        "version": served.version,
        "fingerprint": served.fingerprint,
        **{key: about[key] for key in ("provider", "precision", "rewrites", "jpeg_decode")},
        "images": len(photos),
        "preprocessing": "checked" if expected else "not checked; give --expected MASKS",
        "agreement": agreement.pixels,
        "worst_class": agreement.worst_class.name,
        "worst_class_iou": agreement.worst_iou,
        "original_ms": round(1000 * before, 2),
        "served_ms": round(1000 * after, 2),
        "speedup": round(before / after, 3),
    }
    fix = (
        "to find the cause, try --no-optimize, --provider cpu, --precision float32, --preprocess opencv, "
        "or a serve.yaml without jpeg_decode and pad_to"
    )
    if expected:
        report |= {"suggestion": None, "suggestion_agreement": None}
    failed = agreement.pixels < arguments.min_agreement
    if failed and expected:

        def share(model: Model, some: Sequence[Path]) -> float:
            return comparison.agreement(model, some, expected).pixels

        as_it_is = share(comparison.reference, photos)
        if as_it_is < arguments.min_agreement:
            fix = "no preset does better, so compare the transforms in segserve inspect with training's"
            least = max(as_it_is, agreement.pixels)
            best = best_preprocessing(served, as_exported, share, photos, least)
            if best:
                report["suggestion"], report["suggestion_agreement"] = best
                fix = f"the best match, at {best[1]:.4f}, is with {best[0]}"
    _print(report, arguments.json)
    if failed:
        print(
            f"segserve: the agreement is under {arguments.min_agreement:g}; {fix}", file=sys.stderr
        )
    return 1 if failed else 0


def _photos(arguments: Namespace, model: Model) -> tuple[list[Path], Expected | None]:
    if not arguments.expected:
        return photos_in(arguments.photos or [SAMPLE_PHOTO]), None
    if len(arguments.photos) != 1:
        raise SetupError("with --expected, give one folder of photos, or one photo")
    if model.predictor.multilabel:
        raise SetupError(
            "this model's classes overlap, which a mask cannot hold; leave --expected out"
        )
    truth = truth_from(arguments, arguments.photos[0], arguments.expected, mask_classes(model))

    def expected(photo: Path, size: Size) -> Array:
        truth.check_size(photo, size)
        return truth.read(photo)

    return list(truth.pairs), expected


def _print(report: dict[str, Any], as_json: bool) -> None:
    if as_json:
        print(json.dumps(report, indent=2))
        return
    for key, value in (report | {"rewrites": "; ".join(report["rewrites"]) or "none"}).items():
        if value is not None:
            print(printable(f"{key:<15} {round(value, 6) if isinstance(value, float) else value}"))
