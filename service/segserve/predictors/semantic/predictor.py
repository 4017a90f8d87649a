"""The predictor of semantic models."""

from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from segserve.errors import OverLimit
from segserve.formats import outputs
from segserve.geometry import Size
from segserve.imaging.classes import Kind
from segserve.imaging.io.reader import ImageReader
from segserve.options import Output
from segserve.predictors.predictor import Plan, Request
from segserve.predictors.semantic import predict, sieve
from segserve.predictors.semantic.grids import grids_for
from segserve.predictors.semantic.model import SemanticModel
from segserve.predictors.semantic.plan import SemanticPlan, make_plan
from segserve.predictors.semantic.strips import cut_into_strips


@dataclass(frozen=True, kw_only=True)
class SemanticPredictor(SemanticModel):
    """Gives every pixel a class, in one run of the network or in many."""

    task = "semantic"
    memory_advice = "send a smaller image, use tile or size=model, or ask for fewer classes"

    @property
    def outputs(self) -> tuple[Output, ...]:
        return outputs.of_semantic(self.output.kind is not Kind.LABELS, self.multilabel)

    @property
    def multilabel(self) -> bool:
        return self.output.kind is Kind.MULTILABEL

    @property
    def thresholds_each_class(self) -> bool:
        return self.output.kind is not Kind.LABELS and not self.output.kind.has_winner

    def example_options(self, size: Size) -> dict[str, object]:
        return {"pixel_size": self.resolution} if self.resolution else {}

    def _plan(self, request: Request) -> Plan:
        """Take the best way to cover the image that could ever fit. Other work plays no part in that."""
        *preferred, last = grids_for(self, request)
        for grid in preferred:
            with suppress(OverLimit):
                dense = make_plan(self, request, grid)
                plan = self._for_task(dense, request)
                if self.device.allow(self.network.footprint, dense.fed) and request.fits(plan):
                    return plan
        return self._for_task(make_plan(self, request, last), request)

    def _for_task(self, plan: SemanticPlan, request: Request) -> Plan:
        source, streaming = request.source, request.streaming
        spec, headers = plan.spec, {"X-Tiled": "true"} if plan.tiled else {}
        sieving = sieve.BYTES_PER_PIXEL * spec.filtered
        make = partial(Plan, spec, plan.window, plan.selection, headers=headers)
        if not (plan.streamed and streaming):
            peak = plan.memory + sieving * spec.size.pixels
            return make(peak, partial(predict.in_memory, plan), least_decoded=plan.least_decoded)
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
