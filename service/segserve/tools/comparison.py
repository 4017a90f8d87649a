"""Compares two ways of serving a model, and finds the preprocessing that gives a user's masks."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from statistics import median
from time import perf_counter

import numpy as np

from segserve.configs.config import Config
from segserve.configs.manifest import Manifest
from segserve.configs.presets import PRESETS, Overrides
from segserve.context import RequestContext
from segserve.errors import SegserveError, SetupError
from segserve.formats.writer import Writer, for_any_result
from segserve.geometry import Size
from segserve.imaging.arrays import Array
from segserve.imaging.classes import Class
from segserve.imaging.preprocess.transforms import Normalize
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
_LEAST_SHARE = 1e-4
_LEAST_PIXELS = 8
_TIMED_PHOTOS = 8
_LEAST_ROUNDS = 3
_LEAST_SECONDS = 2.0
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
        classes = mask_classes(self.reference)
        differing = total = 0
        areas = np.zeros((3, len(classes)), np.int64)
        for photo in photos:
            found = self._mask(model, photo)
            RequestContext(self.scheduler).make_resident(
                found, found.nbytes * (5 if expected else 1)
            )
            if expected:
                height, width = found.shape[-2:]
                wanted = expected(photo, Size(width, height))
            else:
                wanted = self._mask(self.reference, photo)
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
        photos = photos[:_TIMED_PHOTOS]
        began = perf_counter()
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


_OTHER_SCALINGS = (("0.5", "0.5"), ("0", "1"))
_TRIED_PHOTOS = 4
_FINALISTS = 3


def best_preprocessing(
    model: Model,
    load: Callable[[Manifest], Model],
    agreement: Callable[[Model, Sequence[Path]], float],
    photos: Sequence[Path],
    least: float,
) -> tuple[str, float] | None:
    """The change that agrees most on all the photos, and its agreement, if that is over `least`.

    Every change is tried on a few of the photos, and the best of them on all.
    """
    few = photos[:: math.ceil(len(photos) / _TRIED_PHOTOS)]
    tried: list[tuple[float, str, Manifest]] = []
    for words, manifest in _candidates(model):
        with suppress(SegserveError):  # Not every preset suits every graph.
            share = agreement(load(manifest), few)
            if share == 1 and agreement(load(manifest), photos) == 1:
                return words, share
            tried.append((share, words, manifest))
    best = None
    for _, words, manifest in sorted(tried, key=lambda entry: -entry[0])[:_FINALISTS]:
        with suppress(SegserveError):
            share = agreement(load(manifest), photos)
            if share > least:
                best, least = (words, share), share
    return best


def _candidates(model: Model) -> Iterator[tuple[str, Manifest]]:
    """The plainest changes come first, since they win ties."""
    manifest = model.manifest
    in_color = model.predictor.input.preprocessor.channels == 3
    other = "rgb" if manifest.bgr else "bgr"

    def changed(config: Config, order: str) -> Manifest:
        serve = manifest.serve.model_copy(update={"channel_order": order})
        return replace(manifest, config=replace(config, labels=manifest.config.labels), serve=serve)

    if in_color:
        yield f"channel_order: {other} in serve.yaml", changed(manifest.config, other)
    configs = list(_configs(model)) if model.predictor.task == "semantic" else []
    orders = ("rgb", "bgr") if in_color else ("rgb",)
    for own in orders:
        # Flags give RGB, unless something that the folder or its source says is kept.
        stated = f", and channel_order: {own} in serve.yaml" if manifest.bgr or own == "bgr" else ""
        yield from ((flags + stated, changed(config, own)) for flags, config in configs)


def _configs(model: Model) -> Iterator[tuple[str, Config]]:
    """Each preset as it is and at the model's own size, with the flags that give it."""
    usual = model.predictor.input.preprocessor.usual_size
    fixed = all(model.predictor.input.preprocessor.fixed)
    sizes: list[Size | None] = [usual] if fixed else list(dict.fromkeys((usual, None)))
    for size in sizes:
        flag = f" --size {size}" if size and not fixed else ""
        for name, preset in PRESETS.items():
            yield f"--preset {name}{flag}", Overrides(size).apply(preset)
        for mean, std in _OTHER_SCALINGS:
            overrides = Overrides(size, normalize=Normalize(mean=(float(mean),), std=(float(std),)))
            yield (
                f"--mean {mean} --std {std}{f' --size {size}' if size else ''}",
                overrides.apply(Config("", ())),
            )
