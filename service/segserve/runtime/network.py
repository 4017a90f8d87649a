"""A graph loaded on its provider, ready to run from any thread."""

import hashlib
import logging
import re
import threading
from contextlib import AbstractContextManager, nullcontext
from time import perf_counter
from typing import Any

import onnxruntime as ort

from segserve.context import RequestContext
from segserve.errors import ModelError, OverLimit, UnsupportedSize
from segserve.geometry import Size
from segserve.imaging.arrays import Array
from segserve.imaging.preprocess.preprocessor import Affine
from segserve.imaging.tiling import RawOutput
from segserve.runtime import footprint, providers, session
from segserve.runtime.graph.analysis import Analysis
from segserve.runtime.providers import Provider
from segserve.runtime.session import Session
from segserve.system.allocator import trim_heap
from segserve.system.limits import MB

log = logging.getLogger(__name__)
_WORTH_THREADS = 0.02  # A run of fewer seconds loses more in waking threads than it gains.
_DEVICE_WORKSPACE = 2048 * MB


class Network:
    """A graph's onnxruntime sessions, with the specs of its input and output."""

    def __init__(
        self,
        analysis: Analysis,
        provider: Provider,
        overrides: dict[str, dict[str, Any]],
        threads: int,
        usual: Size | None,
        largest: Size,
    ) -> None:
        """`usual` is the input size where it never changes; `largest` the most that is allowed."""
        self.input, self.output, self.provider = analysis.input, analysis.output, provider
        self.footprint = footprint.measure(analysis)
        self.device_error: str | None = None
        """Set once the device fails even at the input that it ran at load."""
        self._known_size = self._last_size = usual or analysis.probe
        self._shapes, self._most_pixels = {self._known_size}, 0
        # A device runs one request at a time, while other threads decode and encode.
        self._turn: AbstractContextManager[Any] = (
            threading.Lock() if provider.is_device else nullcontext()
        )

        model = analysis.model.SerializeToString()
        if provider.max_shapes:
            # Compiled graphs are cached under the graph's name and a hash that ignores weights.
            analysis.model.graph.name = hashlib.sha256(model).hexdigest()[:32]
            model = analysis.model.SerializeToString()
        arena = _DEVICE_WORKSPACE + 2 * (len(model) + self.footprint.peak(largest))
        self.options = providers.options_for(provider, overrides, arena)
        self._one_thread = self._all_threads = session.open_session(
            model, provider, self.options, 1
        )
        self.cpu_nodes = session.nodes_on_cpu(self._one_thread) if provider.is_device else None

        seconds = min(self._warm_up(self._one_thread) for _ in range(2))
        if threads > 1 and not provider.is_device and (usual is None or seconds > _WORTH_THREADS):
            # A session's thread count is fixed. Under load one thread a request is fastest, but
            # a request that is alone should have every core.
            self._all_threads = session.open_session(model, provider, self.options, threads)
            self._warm_up(self._all_threads)
        self.resident_bytes = (
            len(model) * (3 if self._all_threads is not self._one_thread else 2) + 8 * MB
        )

    def _warm_up(self, on: Session) -> float:
        size = self._known_size
        tensor = self.input.tensor(self.input.test_image(size), Affine.of((), self.input.channels))
        start = perf_counter()
        try:
            on.run(None, {self.input.name: tensor})
        except Exception as error:  # onnxruntime's errors share no base class.
            raise ModelError(
                f"the network cannot run its {size} input on {self.provider.name} "
                f"({session.cause(error)}); check the sizes in deploy.yaml, and provider_options"
            ) from None
        return perf_counter() - start

    def run(self, tensor: Array, context: RequestContext) -> RawOutput:
        size, options = self.input.size_of(tensor), ort.RunOptions()
        options.log_severity_level = 4
        if size != self._last_size:
            # Blocks that fitted one size only fragment the arena and the heap for the next.
            options.add_run_config_entry(*session.SHRINK)
            self._last_size = size
            self._most_pixels = max(self._most_pixels, size.pixels)
            if (
                size.pixels > 0.3 * self._most_pixels
            ):  # A trim costs time, and only large inputs set the peak.
                trim_heap()
        with self._turn:
            new = size not in self._shapes
            self._admit_shape(size)
            context.interrupt = lambda: setattr(options, "terminate", True)
            try:
                context.check_cancelled()
                chosen = self._all_threads if context.alone() else self._one_thread
                outputs = chosen.run(None, {self.input.name: tensor}, options)
            except Exception as error:
                context.check_cancelled()
                if new:
                    self._shapes.discard(size)
                raise self._classify_error(size, session.cause(error)) from None
            finally:
                context.interrupt = None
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

    def _classify_error(self, size: Size, cause: str) -> Exception:
        """Tell a size that the network cannot take from a device that has stopped working."""
        if self.provider.is_device:
            try:
                self._warm_up(self._one_thread)
            except ModelError:
                self.device_error = f"the {self.provider.name} device has failed: {cause}"
                return ModelError(self.device_error)
        if re.search(
            "allocate memory|available memory|bad_alloc|out of memory", cause, re.IGNORECASE
        ):
            return OverLimit(
                "memory_limit",
                f"{self.provider.name} ran out of memory at {size}; use a smaller tile",
            )
        if size == self._known_size:
            return ModelError(f"the network failed: {cause}")
        return UnsupportedSize(
            f"the network cannot run an input of {size} ({cause}); it runs {self._known_size}, so "
            "resize the image, use tile, or add a Resize with size_divisor to deploy.yaml"
        )
