"""Implements `segserve quantize`: an int8 copy, with as few layers in float as its gate allows."""

import logging
import math
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from segserve.context import RequestContext
from segserve.errors import SegserveError, SetupError
from segserve.imaging.io.reader import ImageReader
from segserve.models.model import Model
from segserve.models.store import Store, open_model
from segserve.options import Options
from segserve.pipeline.task import open_for
from segserve.predictors.predictor import Request
from segserve.predictors.semantic.canvas import WholeCanvas
from segserve.predictors.semantic.grids import grids_for
from segserve.predictors.semantic.plan import make_plan
from segserve.predictors.semantic.predict import network_input
from segserve.predictors.semantic.predictor import SemanticPredictor
from segserve.runtime.providers import CPU
from segserve.runtime.quantization import Quantizer
from segserve.runtime.trials import Feed, Trials
from segserve.scheduling.scheduler import Scheduler
from segserve.settings import Settings
from segserve.tools.comparison import Agreement, Comparison
from segserve.tools.install import export, staging

log = logging.getLogger(__name__)
_MOST_PHOTOS = 48
# Calibration holds every tensor at once, so a photo of more pixels gives it only one tile.
_MOST_CALIBRATED = 1 << 22
_LEAST_SPEEDUP = 1.05  # A smaller gain is within the noise of a timing.
_CLASS_LOSS = 25  # Each class may lose this many times the share that all pixels together may.
_WEIGHT_COPIES, _KEPT_COPIES = 6, 3  # The quantiser holds these as it calibrates, and afterwards.


@dataclass(frozen=True)
class Report:
    """What the copy that was written achieves, on photos that calibration did not see."""

    agreement: Agreement
    speedup: float
    photos: int
    float_groups: int
    groups: int


def quantize(
    model: str, photos: Sequence[Path], target: Path, min_agreement: float, settings: Settings
) -> Report:
    staging.refuse_existing(target, "choose a new or empty folder")
    if len(photos) < 2:
        raise SetupError("give at least two photos: some calibrate the copy, and others judge it")
    photos = photos[:: math.ceil(len(photos) / _MOST_PHOTOS)]
    unseen = photos[1::3]
    seen = [photo for photo in photos if photo not in unseen]
    scheduler = Scheduler.of_process(settings)
    settings = settings.model_copy(update={"preprocess": "opencv", "precision": "float32"})
    comparison = Comparison(open_model(model, settings, CPU, scheduler), settings, scheduler)
    with (
        staging.staged(target, settings, scheduler) as folder,
        TemporaryDirectory(dir=folder.parent) as scratch,
        RequestContext(scheduler) as context,
    ):
        changes = export.Changes(op="keep", optimize=settings.optimize)
        export.write_copy(Store.of(settings).find(model), folder, changes, settings, scheduler)
        onnx = folder / "model.onnx"
        size = onnx.stat().st_size
        context.reserve(_WEIGHT_COPIES * size)
        feeds = _feeds(comparison.reference, seen, settings, context)
        quantizer = Quantizer(
            onnx, feeds, Path(scratch), Trials({}, context, settings.load_timeout)
        )
        # This thread goes on to wait for other jobs, so its own must hold nothing meanwhile.
        context.make_resident(quantizer, _KEPT_COPIES * size)
        groups = list(range(len(quantizer.groups)))

        def judged(in_float: int) -> Agreement:
            """Write the copy with this many of the groups in float, and compare it."""
            quantizer.write(groups[in_float:], onnx)
            agreement = comparison.agreement(
                open_model(str(folder), settings, CPU, scheduler), unseen
            )
            log.info("%s", _summary(agreement, in_float, len(groups)))
            return agreement

        in_float = 0
        agreement = judged(in_float)
        if not _passes(agreement, min_agreement):
            groups = quantizer.by_damage(
                next(_feeds(comparison.reference, seen, settings, context))
            )
            context.keep_only(0)
            # This finds the fewest groups in float with which the copy passes.
            in_float = bisect_left(
                range(len(groups) - 1),
                True,
                key=lambda n: n > 0 and _passes(judged(n), min_agreement),
            )
            agreement = judged(in_float)
        summary = _summary(agreement, in_float, len(groups))
        if not _passes(agreement, min_agreement):
            raise SetupError(
                f"nothing was written: even {summary}, against --min-agreement {min_agreement:g}"
            )
        exact, fast = comparison.seconds(open_model(str(folder), settings, CPU, scheduler), unseen)
        if exact / fast < _LEAST_SPEEDUP:
            raise SetupError(
                f"nothing was written: {summary}, but on this machine the copy runs at "
                f"{exact / fast:.2f} times the speed of the exact model"
            )
    return Report(agreement, exact / fast, len(unseen), in_float, len(groups))


def _passes(agreement: Agreement, least: float) -> bool:
    return agreement.pixels >= least and agreement.worst_iou >= 1 - _CLASS_LOSS * (1 - least)


def _summary(agreement: Agreement, in_float: int, groups: int) -> str:
    return (
        f"with {in_float} of {groups} groups of layers in float, {agreement.pixels:.2%} of pixels "
        f"agree, and the worst class, {agreement.worst_class.name}, has an IoU of {agreement.worst_iou:.2f}"
    )


def _feeds(
    model: Model, photos: Sequence[Path], settings: Settings, context: RequestContext
) -> Iterator[Feed]:
    """What the network is fed for each photo: of a tiled one, the middle window."""
    predictor = model.predictor
    assert isinstance(predictor, SemanticPredictor)
    preprocessor = predictor.input.preprocessor
    for photo in photos:
        try:
            source = open_for(photo, Options(), settings, context)
            request = Request(source, Options(), settings)
            grids = grids_for(predictor, request)
            in_tiles = len(grids) > 1 and not grids[0] and source.size.pixels > _MOST_CALIBRATED
            plan = make_plan(predictor, request, grids[1] if in_tiles else grids[0])
            reader = ImageReader(source, plan.selection)
            reading = reader.peak_bytes(plan.window, with_mask=False, with_photo=False)
            with context.reserving(reading + plan.memory):
                pixels = reader.read(plan.window)
                planes = preprocessor.apply(pixels, plan.ops)
                canvas = WholeCanvas(planes, preprocessor.adjustment(planes), None)
                across, down = (x.read(x.starts[len(x.starts) // 2]) for x in plan.augmentations[0])
                tensor = network_input(plan, canvas, down, across)
                assert tensor is not None
                yield {predictor.input.spec.name: tensor}
            context.mark_unused(source.stored_bytes)
        except SegserveError as error:
            raise SetupError(f"{photo}: {error}") from None
