"""A mean and std that are not on Normalize's scale of 0 to 1, in a config or in flags."""

from collections.abc import Iterable

import numpy as np

from segserve.errors import SetupError
from segserve.imaging.io.bands import SampleRange
from segserve.imaging.preprocess.transforms import Normalize

_WHITE = 255
_DEEPEST = 65_535


def scale_doubt(step: Normalize, samples: SampleRange | None) -> str | None:
    """Why a config's Normalize may not mean what it says, with the fix for each reading."""
    largest = max(map(abs, (*step.mean, *step.std)))
    # Raw samples run past 255, and so their mean rightly runs past 1.
    deep = samples == "raw" and largest * _WHITE <= _DEEPEST
    if step.divisor or not step.beyond_unit_scale or deep:
        return None
    if isinstance(samples, tuple) and largest > _WHITE:
        fix = f"write {_keys(_within(step, *samples))}"
    else:
        fix = f"divide both by 255, to {_keys(_within(step, 0, _WHITE))}"
        if largest > _WHITE:
            fix += ", and put range: raw in serve.yaml"
    return (
        f"Normalize has {_keys(step)}, but its scale is 0 to 1. If they are in the units of the "
        f"samples, {fix}. If training really applied them to pixels from 0 to 1, give Normalize "
        "divisor: 255 in deploy.yaml"
    )


def from_flags(
    given: Normalize | None, samples: SampleRange | None
) -> tuple[Normalize | None, SampleRange | None]:
    """What --mean, --std and --range mean, as a Normalize on the scale of 0 to 1 and a range."""
    if not given:
        return None, samples
    if not given.beyond_unit_scale:
        if samples == "raw":
            raise SetupError(
                "with --range raw, --mean and --std are in the samples' own units. For samples "
                "from 0 to 1, give --range 0,1; for no scaling, --preset unscaled"
            )
        return given, samples
    if len(given.model_fields_set) < 2:
        raise SetupError("--mean and --std are on one scale, and this is not 0 to 1; give both")
    mean, std = np.abs(given.mean), np.abs(given.std)
    if samples is None and (0 < mean.max() <= 1 or std.min() < 1):
        raise SetupError(
            "one of --mean and --std is on a scale of 0 to 1, and the other is not; give both on "
            "one scale. If both are in the samples' own units, add --range raw"
        )
    if not isinstance(samples, tuple):
        return _within(given, 0, _WHITE), "raw"
    if samples != (0, _WHITE) and min(given.mean) >= 0 and max(*mean, *std) <= _WHITE:
        raise SetupError(
            "--mean and --std may be in the samples' own units, or on a scale of 0 to 255. For the "
            f"first, give {_flags(_within(given, *samples))}; for the second, "
            f"{_flags(_within(given, 0, _WHITE))}"
        )
    return _within(given, *samples), samples


def _within(step: Normalize, low: float, high: float) -> Normalize:
    """The same statistics, on a scale where `low` is 0 and `high` is 1."""
    span = high - low
    return Normalize(
        mean=tuple((value - low) / span for value in step.mean),
        std=tuple(value / span for value in step.std),
    )


def _keys(step: Normalize) -> str:
    return f"mean: [{_listed(step.mean, ', ')}] and std: [{_listed(step.std, ', ')}]"


def _flags(step: Normalize) -> str:
    return f"--mean {_listed(step.mean, ',')} --std {_listed(step.std, ',')}"


def _listed(values: Iterable[float], separator: str) -> str:
    return separator.join(
        np.format_float_positional(v, 7, fractional=False, trim="-") for v in values
    )
