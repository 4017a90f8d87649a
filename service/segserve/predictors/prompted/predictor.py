"""The predictor of prompted models. A photo is encoded once, and each further prompt only decoded."""

import threading
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from cachetools import LRUCache

from segserve.context import RequestContext
from segserve.geometry import Size
from segserve.imaging.arrays import Array
from segserve.predictors import planning
from segserve.predictors.instances.frame import positive, size_of
from segserve.predictors.instances.predictor import OneRun, as_floats
from segserve.predictors.predictor import Decoded, Plan, Predictor, Request
from segserve.predictors.prompted.decoder import Decoder, best_candidate
from segserve.predictors.prompted.prompts import Prompt, read_prompts
from segserve.results.blocks import OutputArray
from segserve.results.instances import Instance
from segserve.results.prediction import Prediction
from segserve.runtime.network import Network


class Embeddings:
    """The encoder's outputs for recent photos. Each load has its own, so a reload empties it."""

    def __init__(self, count: int, each_bytes: int) -> None:
        self.each_bytes, self.bytes = each_bytes, count * each_bytes
        self._kept, self._lock = LRUCache[Hashable, list[Array]](count), threading.Lock()

    def get(self, key: Hashable) -> list[Array] | None:
        with self._lock:
            return self._kept.get(key)

    def put(self, key: Hashable, embeddings: list[Array]) -> None:
        with self._lock:
            self._kept[key] = embeddings


@dataclass(frozen=True, kw_only=True)
class PromptedPredictor(Predictor):
    """Gives the object at some points, or one for each box. `network` is the encoder."""

    task = "prompted"
    decoder: Decoder
    decoder_network: Network
    decoder_bytes: int
    """The peak of one run of the decoder."""
    embeddings: Embeddings

    @property
    def networks(self) -> list[Network]:
        return [*super().networks, self.decoder_network]

    @property
    def resident_bytes(self) -> int:
        return super().resident_bytes + self.decoder_network.resident_bytes + self.embeddings.bytes

    def example_options(self, size: Size) -> dict[str, object]:
        return {"points": ((size.width / 2, size.height / 2),)}

    def _plan(self, request: Request) -> Plan:
        run, options = OneRun.of(self, request), request.options
        planning.check_network(run.frame.fed, request.settings, "raise that limit")
        prompts = read_prompts(options, run.window, run.frame, self.decoder.takes_boxes)
        key = request.digest(), options.page, options.bands, options.range, run.window
        cached = self.embeddings.get(key)
        peak = self.embeddings.each_bytes + max(
            0 if cached else run.network_bytes, self.decoder_bytes + run.mask_bytes
        )
        return Plan(
            run.spec,
            run.window,
            run.selection,
            peak,
            partial(self._predict, run, prompts, key, cached),
            needs_pixels=not cached,
            headers={"X-Embedding": "cached"} if cached else {},
        )

    def _predict(
        self,
        run: OneRun,
        prompts: list[Prompt],
        key: Hashable,
        embeddings: list[Array] | None,
        image: Decoded,
        wanted: Sequence[OutputArray],
        context: RequestContext,
    ) -> Prediction:
        if not embeddings:
            # A view would keep a whole region of the session's arena alive.
            embeddings = [output.copy() for output in run.run(self, image, context)]
            self.embeddings.put(key, embeddings)
        instances = run.kept(self._decoded(run, prompts, embeddings, context), image.valid, context)
        return run.prediction(instances, image.valid, wanted, context)

    def _decoded(
        self, run: OneRun, prompts: list[Prompt], embeddings: list[Array], context: RequestContext
    ) -> Iterator[Instance]:
        least, tables = run.spec.options.min_score, None
        for prompt in prompts:
            with context.timed("infer"):
                shape = f"{len(prompt.points)}-point{'' if prompt.box is None else ' and box'}"
                outputs = self.decoder_network.run(
                    self.decoder.feed(embeddings, prompt), shape, context
                )
            score, logits = best_candidate(*as_floats(outputs))
            tables = tables or run.frame.tables(size_of(logits))
            if least is None or score >= least:
                yield Instance(0, score, positive(logits, tables))
            context.yield_slot()
