"""A graph loaded on its provider, ready to run from any thread."""

import hashlib
import logging
import threading
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from time import monotonic, perf_counter
from typing import Any

from segserve.context import RequestContext
from segserve.errors import ModelError, OverLimit, UnsupportedSize
from segserve.geometry import Size
from segserve.imaging.arrays import Array
from segserve.imaging.preprocess.preprocessor import Affine
from segserve.imaging.tiling import RawOutput
from segserve.runtime import footprint, providers, session
from segserve.runtime.graph import edit
from segserve.runtime.graph.analysis import Analysis
from segserve.runtime.providers import Provider
from segserve.runtime.session import Session
from segserve.system.allocator import trim_heap
from segserve.system.limits import MB

log = logging.getLogger(__name__)
_WORTH_THREADS = 0.004  # A run of fewer seconds loses more in waking threads than it gains.
_TIDY_SECONDS = 0.5
_DEVICE_WORKSPACE = 2048 * MB
_SESSION_BYTES, _NODE_BYTES = MB, 6 << 10  # A session keeps this much beside its weights.


class Network:
    """A graph's onnxruntime sessions, with the specs of its input and output."""

    def __init__(
        self,
        analysis: Analysis,
        provider: Provider,
        overrides: dict[str, dict[str, Any]],
        threads: int,
        expected: Sequence[Size],
        largest: Size,
    ) -> None:
        """`expected` lists the input sizes that the config fixes; `largest` is the most allowed."""
        self.input, self.output, self.provider = analysis.input, analysis.output, provider
        self.footprint, trials = footprint.measure(analysis), analysis.trials
        context = trials.context
        # Requests of a size that does not fit will be refused, but those with smaller tiles may run.
        expected = [size for size in expected if self.footprint.peak(size) <= context.reservable]
        usual = expected[0] if expected else None
        self.device_error: str | None = None
        """Set once the device fails even at the input that it ran at load."""
        self.known_size = self._last_size = usual or analysis.probe
        """An input size that has been seen to run."""
        self._shapes, self._tidied = {self.known_size}, 0.0
        # A device runs one request at a time, while other threads decode and encode.
        self._device_lock: AbstractContextManager[Any] = (
            threading.Lock() if provider.is_device else nullcontext()
        )

        if provider.max_shapes:
            # Compiled graphs are cached under the graph's name and a hash that ignores weights.
            digest = hashlib.sha256(analysis.model.SerializeToString())
            for data in trials.weights.values():
                digest.update(data)
            analysis.model.graph.name = digest.hexdigest()[:32]
        model, weight_bytes = analysis.model.SerializeToString(), edit.weight_bytes(analysis.model)
        arena = _DEVICE_WORKSPACE + 2 * (weight_bytes + self.footprint.peak(largest))
        self.options = providers.options_for(provider, overrides, arena)
        nodes = len(analysis.model.graph.node)
        self.resident_bytes = int(1.1 * weight_bytes) + _SESSION_BYTES + _NODE_BYTES * nodes

        def warmed_session(threads: int) -> tuple[Session, float]:
            opened = session.open_session(model, trials.weights, provider, self.options, threads)
            # A device may compile for minutes, and the trials have shown that the graph returns.
            timeout = None if provider.is_device else trials.timeout
            with context.reserving(self.footprint.peak(self.known_size)):
                warm_up = partial(self._warm_up, opened, context)
                return opened, min(context.call_within(timeout, warm_up) for _ in range(2))

        self._one_thread, seconds = warmed_session(1)
        self._all_threads = self._one_thread
        self.cpu_nodes = session.nodes_on_cpu(self._one_thread) if provider.is_device else None
        # A session's thread count is fixed. Under load one thread a request is fastest, but a
        # request that is alone should have every core, if there is memory for a second session.
        slow = (
            threads > 1 and not provider.is_device and (usual is None or seconds > _WORTH_THREADS)
        )
        if (
            slow
            and 2 * self.resident_bytes + self.footprint.peak(self.known_size) < context.reservable
        ):
            context.reserve(self.resident_bytes)
            self._all_threads, _ = warmed_session(threads)
            self.resident_bytes *= 2

    def _warm_up(self, on: Session, context: RequestContext) -> float:
        size = self.known_size
        tensor = self.input.tensor(self.input.test_image(size), Affine.of((), self.input.channels))
        start = perf_counter()
        try:
            session.run(on, {self.input.name: tensor}, context)
        except ModelError as error:
            raise ModelError(
                f"the network cannot run its {size} input on {self.provider.name} "
                f"({error}); check the sizes in deploy.yaml, and provider_options"
            ) from None
        return perf_counter() - start

    def run(self, tensor: Array, context: RequestContext) -> RawOutput:
        size = self.input.size_of(tensor)
        # Blocks that fitted one size only fragment the arena and the heap for the next. Giving them
        # back at every change of size would cost mixed traffic a third of its throughput.
        if tidy := size != self._last_size and monotonic() > self._tidied + _TIDY_SECONDS:
            self._tidied = monotonic()
            trim_heap()
        self._last_size = size
        with self._device_lock:
            new = size not in self._shapes
            self._admit_shape(size)
            chosen = self._all_threads if context.alone else self._one_thread
            try:
                outputs = session.run(chosen, {self.input.name: tensor}, context, shrink=tidy)
            except (ModelError, OverLimit) as error:
                if new:
                    self._shapes.discard(size)
                raise self._classify_error(size, error, context) from None
        self.device_error = None
        return self.output.read(outputs)

    def _admit_shape(self, size: Size) -> None:
        most = self.provider.max_shapes
        if most and size not in self._shapes:
            if len(self._shapes) >= most:
                raise UnsupportedSize(
                    f"{self.provider.name} compiles and keeps every input size, and this model has "
                    f"its {most}: {', '.join(map(str, sorted(self._shapes)))}. For {size}, use "
                    "tile with one of those, or fix the size with segserve export --input-shape"
                )
            log.info("%s compiles input size %s", self.provider.name, size)
            self._shapes.add(size)

    def _classify_error(self, size: Size, cause: Exception, context: RequestContext) -> Exception:
        """Tell a size that the network cannot take from a device that has stopped working."""
        if self.provider.is_device:
            try:
                self._warm_up(self._one_thread, context)
            except (ModelError, OverLimit):
                self.device_error = f"the {self.provider.name} device has failed: {cause}"
                return ModelError(self.device_error)
        if isinstance(cause, OverLimit):
            return OverLimit(
                "memory_limit",
                f"{self.provider.name} ran out of memory at {size}; use a smaller tile",
            )
        if size == self.known_size:
            return ModelError(f"the network failed: {cause}")
        return UnsupportedSize(
            f"the network cannot run an input of {size} ({cause}); it runs {self.known_size}, so "
            "resize the image, use tile, or add a Resize with size_divisor to deploy.yaml"
        )
