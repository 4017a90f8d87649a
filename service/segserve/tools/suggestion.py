"""Which of the usual preprocessings gives a user's own masks, where the model's does not."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from segserve.configs.config import Config
from segserve.configs.manifest import Manifest
from segserve.configs.presets import PRESETS, Overrides
from segserve.errors import SegserveError
from segserve.geometry import Size
from segserve.imaging.preprocess.transforms import Normalize
from segserve.models.model import Model

_OTHER_SCALINGS = (("0.5", "0.5"), ("0", "1"))
_TRIED_PHOTOS, _FINALISTS = 4, 3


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
    manifest, in_color = model.manifest, model.predictor.input.preprocessor.channels == 3
    other = "rgb" if manifest.bgr else "bgr"

    def changed(config: Config, order: str) -> Manifest:
        serve = manifest.serve.model_copy(update={"channel_order": order})
        return replace(manifest, config=replace(config, labels=manifest.config.labels), serve=serve)

    if in_color:
        yield f"channel_order: {other} in serve.yaml", changed(manifest.config, other)
    configs = list(_configs(model)) if model.predictor.task == "semantic" else []
    for own in ("rgb", "bgr") if in_color else ("rgb",):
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
