"""The predictor of prompted models. A photo is encoded once, and each further prompt only decoded."""

import threading
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
from cachetools import LRUCache

from segserve.context import RequestContext
from segserve.errors import BadOption
from segserve.geometry import Size
from segserve.imaging.arrays import Array
from segserve.options import Options
from segserve.predictors import planning
from segserve.predictors.instances.frame import Frame, positive, size_of
from segserve.predictors.instances.predictor import OneRun, as_floats, run_network
from segserve.predictors.predictor import Decoded, Plan, Predictor, Request
from segserve.predictors.prompted import grid
from segserve.predictors.prompted.prompts import OBJECT, Prompt, read_prompts
from segserve.predictors.prompted.sam_decoder import Decoder, best
from segserve.results.instances import Instance, Instances
from segserve.results.semantic import Layer
from segserve.runtime.network import Network
from segserve.scheduling.fifo_lock import FifoLock


@dataclass
class _Run:
    """The request that runs the encoder holds the lock. The result stays None if it fails."""

    lock: FifoLock = field(default_factory=FifoLock)
    result: list[Array] | None = None


class Embeddings:
    """A cache of embeddings. Each load has its own, so a reload empties it."""

    def __init__(self, count: int, each_bytes: int) -> None:
        self.each_bytes = each_bytes
        self.bytes = count * each_bytes
        self._kept = LRUCache[Hashable, list[Array]](count)
        self._under_way: dict[Hashable, _Run] = {}
        self._lock = threading.Lock()

    def get(self, key: Hashable) -> list[Array] | None:
        with self._lock:
            return self._kept.get(key)

    def share(
        self,
        key: Hashable,
        encode: Callable[[], list[Array]],
        encoding_bytes: int,
        context: RequestContext,
    ) -> tuple[list[Array], bool]:
        """A photo's embeddings, and whether another request computed them.

        `encoding_bytes` is the part of the request's memory that only `encode` needs. A request
        begins a run only while it has those bytes and its core, so a run never waits for a waiter.
        """
        while True:
            with ExitStack() as stack:
                with self._lock:
                    if key in self._kept:
                        return self._kept[key], True
                    other = self._under_way.get(key)
                    if not other:
                        own = self._under_way[key] = _Run()
                        stack.enter_context(own.lock.queued())
                if not other:
                    return self._run(key, own, encode), False
            context.keep_only(max(0, context.job.held - encoding_bytes))
            with context.without_slot(), context.holding(other.lock):
                pass
            if other.result:
                return other.result, True
            context.reserve(encoding_bytes)

    def _run(self, key: Hashable, run: _Run, encode: Callable[[], list[Array]]) -> list[Array]:
        try:
            run.result = encode()
            return run.result
        finally:
            with self._lock:
                del self._under_way[key]
                if run.result:
                    self._kept[key] = run.result


_GRID_OPTIONS = ("min_stability", "iou")
_CACHED = {"X-Embedding": "cached"}


@dataclass(frozen=True, kw_only=True)
class PromptedPredictor(Predictor):
    """Gives the object at some points, one for each box, or all that a grid of clicks finds.

    `network` is the encoder.
    """

    task = "prompted"
    decoder: Decoder
    decoder_network: Network
    decoder_bytes: int
    """The peak of the decoder, for one prompt."""
    batch_size: int
    """How many prompts can be decoded at once."""
    prompt_frame: Size | None
    """The size of the encoder's input in the decoder's coordinates. None leaves it as it is."""
    embeddings: Embeddings

    @property
    def networks(self) -> list[Network]:
        return [*super().networks, self.decoder_network]

    @property
    def resident_bytes(self) -> int:
        return super().resident_bytes + self.decoder_network.resident_bytes + self.embeddings.bytes

    @property
    def options(self) -> frozenset[str]:
        offered = super().options
        if not self.decoder.takes_boxes:
            offered -= {"boxes"}
        if self.decoder.points_needed not in (None, 1):
            offered -= {"grid", *_GRID_OPTIONS}
        return offered

    def example_options(self, size: Size) -> dict[str, object]:
        """One click, in place of any grid. A decoder that was exported for more gets that many."""
        count = self.decoder.points_needed or 1
        points = ((size.width / 2, size.height / 2),) * count
        return {"points": points} | dict.fromkeys(("grid", *_GRID_OPTIONS))

    def plan(self, request: Request) -> Plan:
        options = request.options
        if options.boxes is not None and not self.decoder.takes_boxes:
            if options.boxes or not options.points:
                raise BadOption(
                    "this model's decoder takes no boxes; send points=x,y on the object"
                )
            request = replace(request, options=options.model_copy(update={"boxes": None}))
        return super().plan(request)

    def _plan(self, request: Request) -> Plan:
        run = OneRun.of(self, request)
        options = request.options
        planning.check_network(run.frame.fed, request.settings, "raise that limit")
        if options.grid:
            prompts = _clicks(options, run.frame)
        else:
            _refuse_grid_options(options)
            prompts = read_prompts(options, run.window, run.frame, self.decoder.takes_boxes)
        if not prompts:
            predict = partial(_no_instances, run)
            return Plan(
                run.spec, run.window, run.selection, run.mask_bytes, predict, needs_pixels=False
            )
        self.decoder.check(prompts[0])

        key = request.digest(), options.page, options.bands, options.range, run.window
        cached = self.embeddings.get(key)
        decoding_bytes = self._batch_for(prompts) * self.decoder_bytes + run.mask_bytes
        encoding_bytes = 0 if cached else max(0, run.network_bytes - decoding_bytes)
        # Only the run shows whether another request has encoded the photo meanwhile.
        headers: dict[str, str] = {}

        def embed(image: Decoded, context: RequestContext) -> list[Array]:
            if cached:
                headers.update(_CACHED)
                return cached
            encode = partial(self._encode, run, image, context)
            embeddings, is_shared = self.embeddings.share(key, encode, encoding_bytes, context)
            if is_shared:
                headers.update(_CACHED)
            return embeddings

        return Plan(
            run.spec,
            run.window,
            run.selection,
            self.embeddings.each_bytes + decoding_bytes + encoding_bytes,
            partial(self._predict, run, prompts, embed),
            needs_pixels=not cached,
            headers=headers,
        )

    def _encode(self, run: OneRun, image: Decoded, context: RequestContext) -> list[Array]:
        # A view would keep a whole region of the session's arena alive.
        return [output.copy() for output in run_network(self, image.take, run.frame, context)]

    def _predict(
        self,
        run: OneRun,
        prompts: list[Prompt],
        embed: Callable[[Decoded, RequestContext], list[Array]],
        image: Decoded,
        wanted: Sequence[Layer],
        context: RequestContext,
    ) -> Instances:
        options = run.spec.options
        embeddings = embed(image, context)
        if options.grid:
            cells = grid.cells_with_data(options.grid, run.frame.size, image.valid)
            answers = self.decode([prompts[cell] for cell in cells], run.frame, embeddings, context)
            found = grid.everything(zip(cells, answers, strict=True), run.frame, options, context)
        else:
            answers = self.decode(prompts, run.frame, embeddings, context)
            found = best_of_each(answers, run.frame, options.min_score)
        return Instances(run.spec, run.kept(found, image.valid, context), image.valid)

    def _batch_for(self, prompts: list[Prompt]) -> int:
        """Batches were tried with clicks. That covers boxes only where they are given as points."""
        if len(prompts) < self.batch_size or len({prompt.kind for prompt in prompts}) > 1:
            return 1
        if prompts[0].box is not None and not self.decoder.spec.is_official:
            return 1
        return self.batch_size

    def decode(
        self,
        prompts: list[Prompt],
        frame: Frame,
        embeddings: list[Array],
        context: RequestContext,
    ) -> Iterator[tuple[Array, Array]]:
        """The scores and the logits of each prompt's candidates."""
        factors = np.divide(self.prompt_frame or frame.fed, frame.fed)
        batch_size = self._batch_for(prompts)
        for start in range(0, len(prompts), batch_size):
            own = [prompt.scaled(factors) for prompt in prompts[start : start + batch_size]]
            batch = own
            if self.decoder_network.provider.is_device:  # It would compile for a short last batch.
                batch = own + own[-1:] * (batch_size - len(own))
            shape = own[0].kind if len(batch) == 1 else f"{len(batch)} x {own[0].kind}"
            with context.timed("infer"):
                feed = self.decoder.feed(embeddings, *batch)
                scores, masks = as_floats(self.decoder_network.run(feed, shape, context))
            yield from self.decoder.candidates(scores, masks, len(batch))[: len(own)]
            context.yield_slot()


def best_of_each(
    answers: Iterable[tuple[Array, Array]], frame: Frame, min_score: float | None
) -> Iterator[Instance]:
    tables = None
    for index, answer in enumerate(answers):
        score, logits = best(*answer)
        tables = tables or frame.tables(size_of(logits))
        if min_score is None or score >= min_score:
            yield Instance(OBJECT, score, positive(logits, tables), prompt=index)


def _clicks(options: Options, frame: Frame) -> list[Prompt]:
    assert options.grid
    if options.points or options.negative_points or options.boxes:
        raise BadOption("grid clicks all over the photo; leave out points and boxes, or grid")
    centres = frame.to_input(grid.cell_centres(options.grid, frame.size))
    return [Prompt(centre[None], np.ones(1), None) for centre in centres]


def _refuse_grid_options(options: Options) -> None:
    for name in _GRID_OPTIONS:
        if getattr(options, name) is not None:
            raise BadOption(f"with a prompted model, {name} applies only to grid; leave it out")


def _no_instances(
    run: OneRun, image: Decoded, wanted: Sequence[Layer], context: RequestContext
) -> Instances:
    return Instances(run.spec, [], image.valid)
