"""Checks of a graph's outputs: that they are numbers, and that they equal another graph's."""

from dataclasses import dataclass

import numpy as np

from segserve.errors import ModelError
from segserve.imaging.arrays import Array


@dataclass(frozen=True)
class Tolerance:
    """How far rounding may take a graph's result from another's."""

    relative: float = 5e-3
    """A score may move by this share of the largest score, or by `absolute` if that is more."""
    absolute: float = 5e-3
    agreement: float = 0.998
    """The share of labels that must stay. Rounding can flip one where two classes tie."""


def finite(values: Array) -> Array:
    """Refuse NaN, and replace an infinite score by a large one that can be blended."""
    if np.isfinite(np.vdot(values, values)):  # No other test of every value is as fast.
        return values
    if np.isnan(values).any():
        raise ModelError(
            "the network gave NaN for this image, so it has no mask; a blank image can do that to "
            "a graph that divides by the image's range, and so can float16 weights"
        )
    return np.clip(values.astype(np.float32, copy=False), -1e30, 1e30)


def require_same(
    ours: Array,
    theirs: Array,
    tolerance: Tolerance = Tolerance(),
    as_labels: bool = False,
    whose: str = "the original's",
) -> None:
    """Raise if the results differ by more than rounding. Integers are compared as labels."""
    if ours.shape != theirs.shape:
        raise ModelError(f"the result has shape {ours.shape}, and {whose} {theirs.shape}")
    if as_labels or theirs.dtype.kind != "f":
        agreement = float(np.mean(ours == theirs))
        if agreement < tolerance.agreement:
            raise ModelError(f"only {agreement:.2%} of labels equal {whose}")
        return
    gap = float(np.abs(ours.astype(np.float32, copy=False) - theirs).max())
    largest = float(np.abs(theirs).max())
    if not gap <= max(tolerance.relative * largest, tolerance.absolute):
        raise ModelError(
            f"scores differ from {whose}, which reach {largest:.3g}, by up to {gap:.3g}"
        )


def provider_difference(ours: Array, theirs: Array, exact: bool, ordered: bool) -> str | None:
    """How a provider's output differs from the CPU's by more than rounding explains, if it does."""
    if ours.shape != theirs.shape:
        return f"its shape is {list(ours.shape)}, not {list(theirs.shape)}" if ordered else None
    if not ours.size:
        return None
    if theirs.dtype.kind != "f":
        same = float(np.mean(ours == theirs))
        least = 0.99 if exact else 0.9
        if ordered and same < least:
            return f"{same:.1%} of labels agree"
        return None
    ours = np.clip(ours.astype(np.float32), -1e15, 1e15)
    theirs = np.clip(theirs.astype(np.float32), -1e15, 1e15)
    if not ordered:
        ours = np.sort(ours, axis=None)
        theirs = np.sort(theirs, axis=None)
    error = _root_mean_square(ours - theirs)
    spread = _root_mean_square(theirs - theirs.mean())
    size = _root_mean_square(theirs)
    allowed = 0.01 * spread + 1e-3 * size if exact and ordered else 0.2 * spread + 0.02 * size
    if error <= allowed + 1e-5:
        return None
    return f"scores that spread by {spread:.3g} differ by {error:.3g}"


def _root_mean_square(values: Array) -> float:
    return float(np.sqrt(np.mean(values**2)))
