"""Two ways of serving a model, side by side on the same photos: their masks and their time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from statistics import median
from time import perf_counter

import numpy as np

from segserve.context import RequestContext
from segserve.errors import SegserveError, SetupError
from segserve.formats.writer import Writer, for_any_result
from segserve.geometry import Size
from segserve.imaging.arrays import Array
from segserve.imaging.classes import Class
from segserve.models.model import Model
from segserve.options import Options
from segserve.pipeline.task import SegmentRequest, run_request
from segserve.predictors.instances.predictor import with_background
from segserve.results import semantic
from segserve.results.spec import SemanticSpec
from segserve.scheduling.scheduler import Scheduler
from segserve.settings import Settings
from segserve.tools import metrics

# A smaller class is a few stray pixels, whose overlap is chance.
_LEAST_SHARE, _LEAST_PIXELS = 1e-4, 8
_TIMED_PHOTOS, _LEAST_ROUNDS, _LEAST_SECONDS = 8, 3, 2.0
_COMPARING_BYTES = 9  # Comparing two masks takes this much for each pixel.


Expected = Callable[[Path, Size], Array]
"""Gives a photo's class ids, with -1 for pixels that do not count. It is told the size to have."""


def mask_classes(model: Model) -> tuple[Class, ...]:
    """Every class that `output=mask` can hold."""
    return model.classes if model.predictor.task == "semantic" else with_background(model.predictor)


@dataclass(frozen=True)
class Agreement:
    """How far one model's masks are another's."""

    pixels: float
    """The share of pixels with the same label."""
    worst_class: Class
    worst_iou: float
    """The lowest IoU of a class between the two masks, among classes of more than a few pixels."""


@dataclass(frozen=True)
class Comparison:
    """Runs photos through a reference model, and through others beside it."""

    reference: Model
    settings: Settings
    scheduler: Scheduler
    options: Options = field(default_factory=Options)

    def agreement(
        self, model: Model, photos: Sequence[Path], expected: Expected | None = None
    ) -> Agreement:
        """With the reference's masks, or with those that `expected` gives."""
        classes, differing, total = mask_classes(self.reference), 0, 0
        areas = np.zeros((3, len(classes)), np.int64)
        for photo in photos:
            found = self._mask(model, photo)
            RequestContext(self.scheduler).make_resident(
                found, found.nbytes * (5 if expected else 1)
            )
            wanted = (
                expected(photo, Size(*found.shape[:-3:-1]))
                if expected
                else self._mask(self.reference, photo)
            )
            if wanted.ndim == 3:  # A multilabel model has a plane for each class.
                areas += [p.sum(axis=(1, 2), dtype=int) for p in (found & wanted, found, wanted)]
                differing = differing + int(np.count_nonzero(found != wanted))
                total = total + wanted.size
            else:
                wanted = np.where(found < len(classes), wanted, np.int32(-1))  # The rest is nodata.
                own = metrics.areas(found, wanted, len(classes), ignored=-1)
                areas = areas + own
                differing = differing + (own[2] - own[0]).sum()
                total = total + own[2].sum()
            del wanted, found
        both, either = areas[0], areas[1] + areas[2] - areas[0]
        judged = either >= max(_LEAST_PIXELS, _LEAST_SHARE * total)
        ious = np.where(judged, both / np.maximum(1, either), 1)
        share = float(1 - differing / max(1, total))
        return Agreement(share, classes[ious.argmin()], float(ious.min()))

    def seconds(self, model: Model, photos: Sequence[Path]) -> tuple[float, float]:
        """The reference's time for a photo, and the model's. They take turns, after a warm-up."""
        rounds: list[list[float]] = []
        photos, began = photos[:_TIMED_PHOTOS], perf_counter()
        while len(rounds) <= _LEAST_ROUNDS or perf_counter() - began < _LEAST_SECONDS:
            rounds.append([self._timed(each, photos) for each in (self.reference, model)])
        theirs, ours = zip(*rounds[1:], strict=True)
        return median(theirs), median(ours)

    def _timed(self, model: Model, photos: Sequence[Path]) -> float:
        began = perf_counter()
        for photo in photos:
            self._mask(model, photo)
        return (perf_counter() - began) / len(photos)

    def _mask(self, model: Model, photo: Path) -> Array:
        def labels(spec: SemanticSpec) -> Writer[Array]:
            layer = semantic.labels(spec)
            return Writer(
                (layer,), lambda result, _: result.whole(layer), scratch_bytes=_COMPARING_BYTES
            )

        writer = partial(for_any_result, labels)
        try:
            request = SegmentRequest(model.predictor, photo, self.options, writer)
            return run_request(request, self.settings, self.scheduler).value
        except SegserveError as error:
            raise SetupError(f"{photo}: {error}") from None
