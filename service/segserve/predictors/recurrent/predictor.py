"""The predictor of recurrent matting models. Its results are those of a semantic model of two classes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import cv2
import numpy as np

from segserve.context import RequestContext
from segserve.errors import UnsupportedSize
from segserve.formats import outputs
from segserve.geometry import Size
from segserve.imaging.arrays import Array
from segserve.imaging.resampler import Resampler1D
from segserve.imaging.scores import LazyResize, ScoreRegion
from segserve.options import Options, Output
from segserve.predictors.frame_state import Carried
from segserve.predictors.planning import check_network, check_size, result_spec, window_of
from segserve.predictors.predictor import Decoded, Plan, Predictor, Request
from segserve.predictors.recurrent.network import STATES, RecurrentNetwork
from segserve.predictors.semantic import filters, smoothing
from segserve.predictors.semantic.graph.output_spec import Kind
from segserve.predictors.semantic.layers import LayerReader
from segserve.predictors.semantic.predict import whole_result
from segserve.results.semantic import Layer, SemanticResult
from segserve.results.spec import SemanticSpec

_USUAL_SIDE = 512
_NOT_OFFERED = {"size", "tile", "stride", "blend", "flip", "scales", "pixel_size"}
_PIXEL_BYTES = 48  # These hold the input's two copies, and the outputs as floats and as bytes.


@dataclass(frozen=True, kw_only=True)
class RecurrentPredictor(Predictor):
    """Gives a frame's alpha and its subject's colours. A still image is a first frame."""

    task = "semantic"
    memory_advice = "send a smaller image, or use a lower downsample_ratio"

    network: RecurrentNetwork  # type: ignore[assignment]
    downsample_ratio: float | None

    @property
    def outputs(self) -> tuple[Output, ...]:
        return outputs.of_semantic(True, False)

    @property
    def thresholds_each_class(self) -> bool:
        return True

    @property
    def options(self) -> frozenset[str]:
        return super().options - _NOT_OFFERED

    def needs_order(self, options: Options) -> bool:
        return True

    def example_options(self, size: Size) -> dict[str, object]:
        return {"downsample_ratio": 1.0}  # A low one would leave nothing of a small photo.

    def _why_not(self, option: str) -> str:
        return "a recurrent matting model"

    def _plan(self, request: Request) -> Plan:
        source, options, settings = request.source, request.options, request.settings
        window = window_of(source.size, options)
        size = window.size
        check_size("the image is", size if source.on_disk else source.size, settings)
        check_network(size, settings, "send a smaller image")
        ratio = options.downsample_ratio or self.downsample_ratio or min(1, _USUAL_SIDE / max(size))
        if np.float32(ratio) * np.float32(min(size)) < 1:
            raise UnsupportedSize(
                f"a downsample_ratio of {ratio:g} leaves no pixel of a {size} image; use a higher one"
            )
        common = result_spec(self.name, request, window, size, self.classes, range(1, 2))
        spec = SemanticSpec(
            **common.common_fields(), has_scores=True, min_area=options.min_area or 0
        )
        state_bytes = self.network.state_bytes(size, ratio)
        state_bytes += smoothing.state_bytes(spec, Kind.PROBABILITY)
        pixel_bytes = _PIXEL_BYTES + (filters.SIEVE_BYTES_PER_PIXEL if spec.filtered else 0)
        return Plan(
            spec,
            window,
            self.input.select(source, options),
            self.network.peak_bytes(size, ratio) + state_bytes + pixel_bytes * size.pixels,
            partial(self._predict, spec, ratio, request.carried),
            state_bytes=state_bytes,
        )

    def _predict(
        self,
        spec: SemanticSpec,
        ratio: float,
        carried: Carried | None,
        image: Decoded,
        wanted: Sequence[Layer],
        context: RequestContext,
    ) -> SemanticResult:
        arrays = carried.arrays if carried else {}
        states = {name: arrays[name] for name in STATES if name in arrays}
        matte = self.network.run(image.take().transpose(2, 0, 1), ratio, states, context)
        arrays.update(matte.states)

        rows, columns = map(Resampler1D.identity, spec.size.shape)
        regions = [ScoreRegion((LazyResize(matte.alpha, rows, columns),))]
        reader = LayerReader(Kind.PROBABILITY, spec.options.threshold, 0.5)
        result = whole_result(spec, regions, reader, image.valid, carried, wanted, context)
        if not outputs.OUTPUTS[spec.options.output].is_cutout:
            return result
        with context.timed("postprocess"):
            return replace(result, foreground=_as_rgb(matte.foreground))


def _as_rgb(planes: Array) -> Array:
    """From (3, height, width) between 0 and 1, to bytes."""
    rgb: Array = cv2.merge([cv2.convertScaleAbs(each.clip(0, 1), alpha=255) for each in planes])
    return rgb
