"""What a semantic model is, beside its network."""

from dataclasses import dataclass

from segserve.geometry import Size
from segserve.predictors.predictor import Predictor
from segserve.runtime.output_spec import OutputSpec


@dataclass(frozen=True, kw_only=True)
class DenseModel(Predictor):
    """The values from a folder's configs that planning and prediction read."""

    output: OutputSpec
    tile: Size | None
    stride: Size | None
    resolution: float | None
    reduces_jpegs: bool
    single_resize: bool
    min_max: bool
    median: int | None
    may_be_of_instances: bool
    """Whether its scores are sums over queries, and nothing says that it was trained for those."""
