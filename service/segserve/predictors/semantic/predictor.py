"""The predictor of semantic models."""

from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from segserve.errors import OverLimit
from segserve.formats import outputs
from segserve.geometry import Size
from segserve.imaging.io.reader import ImageReader
from segserve.options import Output
from segserve.predictors.predictor import Plan, Predictor, Request
from segserve.predictors.semantic import filters, predict, smoothing
from segserve.predictors.semantic.graph.output_spec import OutputSpec
from segserve.predictors.semantic.grids import grids_for
from segserve.predictors.semantic.plan import SemanticPlan, make_plan
from segserve.predictors.semantic.strips import cut_into_strips
from segserve.runtime.footprint import DeviceLimits


@dataclass(frozen=True, kw_only=True)
class SemanticPredictor(Predictor):
    """Gives every pixel a class, in one run of the network or in many."""

    task = "semantic"
    memory_advice = "send a smaller image, use tile or size=model, or ask for fewer classes"

    output: OutputSpec
    device: DeviceLimits
    tile: Size | None
    stride: Size | None
    resolution: float | None
    reduces_jpegs: bool
    single_resize: bool
    min_max: bool
    median: int | None

    @property
    def outputs(self) -> tuple[Output, ...]:
        return outputs.of_semantic(self.output.has_scores, self.multilabel)

    @property
    def multilabel(self) -> bool:
        return self.output.multilabel

    @property
    def gives_ids(self) -> bool:
        return not self.output.has_scores

    @property
    def thresholds_each_class(self) -> bool:
        return self.output.has_scores and not self.output.kind.has_winner

    @property
    def options(self) -> frozenset[str]:
        return super().options - {"downsample_ratio"}

    def _why_not(self, option: str) -> str:
        if option == "downsample_ratio":
            return "this model, which is no recurrent matting network"
        return super()._why_not(option)

    def example_options(self, size: Size) -> dict[str, object]:
        return {"pixel_size": self.resolution} if self.resolution else {}

    def _plan(self, request: Request) -> Plan:
        """Choose the best tiling that fits the whole budget, whatever other requests now hold."""
        *preferred, last = grids_for(self, request)
        for grid in preferred:
            with suppress(OverLimit):
                steps = make_plan(self, request, grid)
                plan = self._for_task(steps, request)
                if self.device.allow(self.network.footprint, steps.fed) and request.fits(plan):
                    return plan
        return self._for_task(make_plan(self, request, last), request)

    def _for_task(self, plan: SemanticPlan, request: Request) -> Plan:
        """Give the task the function that runs this plan, and the memory that it needs."""
        source = request.source
        streaming = request.streaming
        spec = plan.spec
        headers = {"X-Tiled": "true"} if plan.tiled else {}
        sieving = filters.SIEVE_BYTES_PER_PIXEL if spec.filtered else 0
        make = partial(Plan, spec, plan.window, plan.selection, headers=headers)
        if not (plan.streamed and streaming):
            kind = self.output.kind
            return make(
                plan.memory + sieving * spec.size.pixels + smoothing.peak_bytes(spec, kind),
                partial(predict.in_memory, plan, request.carried),
                least_decoded=plan.least_decoded,
                state_bytes=smoothing.state_bytes(spec, kind),
            )
        fixed = plan.memory + source.decoding_bytes(samples=True)
        array_bytes, scratch_bytes = streaming.writer_bytes(spec)
        strips = cut_into_strips(
            plan,
            source.block_height or 1,
            array_bytes,
            scratch_bytes + sieving,
            streaming.capacity - fixed,
        )
        run = partial(
            predict.by_window, plan, ImageReader(source, plan.selection), strips, streaming.progress
        )
        return make(
            fixed + strips.memory, lambda _, wanted, context: run(wanted, context), streamed=True
        )
