"""What a graph does with other inputs: the sizes that it takes, and the range of its output."""

from collections.abc import Callable
from contextlib import suppress

import numpy as np

from segserve.errors import ModelError
from segserve.geometry import Size, SizeRule
from segserve.imaging.arrays import Array
from segserve.runtime.graph.edit import Graph

_MULTIPLES = (1, 2, 4, 8, 14, 16, 28, 32, 56, 64)  # Vision transformers also have patches of 14.
_MOST_MULTIPLE = 128
_QUANTIZING_ERROR = 0.02


def size_rule(runs: Callable[[Size], bool], known: Size) -> SizeRule:
    """The multiple that the sides must have. `known` is a size that runs."""
    candidates = [m for m in _MULTIPLES if known.width % m == known.height % m == 0]
    for multiple in candidates:
        # A network that rounds its halves up fails just above a multiple, and one that rounds them
        # down fails just below. Each side is tried both ways.
        near, far = multiple, max(multiple, candidates[-1] - multiple)
        if all(
            runs(Size(known.width + x, known.height + y)) for x, y in {(near, far), (far, near)}
        ):
            break
    else:
        multiple = _MOST_MULTIPLE
        if not runs(SizeRule(multiple).padded(Size(known.width + 1, known.height + 1))):
            return SizeRule()

    def slack(sign: int) -> int:
        base, allowed = SizeRule(multiple).padded(known), 0
        while (trial := 2 * allowed + 1) < multiple - 1:
            if not runs(Size(base.width + sign * trial, base.height + sign * trial)):
                break
            allowed = trial
        return allowed

    return SizeRule(multiple, below=slack(-1), above=slack(1))


def is_picture(result: Size, size: Size) -> bool:
    """Whether an output has the shape of the input, scaled or trimmed."""
    scale = result.pixels**0.5 / size.pixels**0.5
    scaled = all(
        abs(ours - scale * theirs) <= 1.5 for ours, theirs in zip(result, size, strict=True)
    )
    trimmed = 0 <= size.width - result.width == size.height - result.height < min(size) / 2
    return (min(result) > 1 or min(size) == 1) and (scaled or trimmed)


def has_queries(model: Graph) -> bool:
    """Whether the outputs are a table of instances, beside the masks or prototypes that it indexes."""
    shapes = [
        [side.dim_value or side.dim_param for side in value.type.tensor_type.shape.dim]
        for value in model.graph.output
    ]
    counts = {shape[1] for shape in shapes if len(shape) == 4} - {"", 1}
    return any(len(shape) == 3 and shape[1] in counts for shape in shapes)


def within_0_and_1(values: Array) -> bool:
    return bool(values.min() >= -_QUANTIZING_ERROR and values.max() <= 1 + _QUANTIZING_ERROR)


def is_bounded(run: Callable[[Array], Array], tensor: Array) -> bool:
    """Whether the output stays within 0 and 1 for inputs far beyond a photo's, as no logit does."""
    harsh = [255 - tensor] if tensor.dtype == np.uint8 else [4 * tensor, -4 * tensor]
    for given in harsh:
        with suppress(ModelError):
            if not within_0_and_1(np.nan_to_num(run(given), posinf=0, neginf=0)):
                return False
    return True
