"""What a semantic model is, beside its network."""

from dataclasses import dataclass

from segserve.geometry import Size
from segserve.predictors.predictor import Predictor
from segserve.predictors.semantic.graph.output_spec import OutputSpec
from segserve.runtime.device_limits import DeviceLimits


@dataclass(frozen=True, kw_only=True)
class SemanticModel(Predictor):
    """The values from a folder's configs that planning and prediction read."""

    output: OutputSpec
    device: DeviceLimits
    tile: Size | None
    stride: Size | None
    resolution: float | None
    reduces_jpegs: bool
    single_resize: bool
    min_max: bool
    median: int | None
