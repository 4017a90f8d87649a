"""A graph loaded on its provider, ready to run from any thread."""

import hashlib
import logging
import re
import threading
from contextlib import AbstractContextManager, nullcontext
from time import perf_counter
from typing import Any

import onnxruntime as ort

from segserve.errors import ModelError, OverLimit, UnsupportedSize
from segserve.geometry import Size
from segserve.imaging.arrays import Array
from segserve.imaging.recipe import Affine
from segserve.imaging.windows import Cells
from segserve.progress import Progress
from segserve.resources import MB, trim_heap
from segserve.runtime import footprint, providers, session
from segserve.runtime.analysis import Analysis
from segserve.runtime.providers import Provider
from segserve.runtime.session import Session

log = logging.getLogger(__name__)
_WORTH_THREADS = 0.02  # seconds; a shorter run loses more in waking threads than it gains
_DEVICE_WORKSPACE = 2048 * MB


class Network:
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
        self.port, self.reader, self.provider = analysis.port, analysis.reader, provider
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
        self._narrow = self._wide = session.open_session(model, provider, self.options, 1)
        self.cpu_nodes = session.nodes_on_cpu(self._narrow) if provider.is_device else None

        seconds = min(self._warm_up(self._narrow) for _ in range(2))
        if threads > 1 and not provider.is_device and (usual is None or seconds > _WORTH_THREADS):
            # A session's thread count is fixed. Under load one thread a request is fastest, but
            # a request that is alone should have every core.
            self._wide = session.open_session(model, provider, self.options, threads)
            self._warm_up(self._wide)
        self.resident_bytes = len(model) * (3 if self._wide is not self._narrow else 2) + 8 * MB

    def _warm_up(self, on: Session) -> float:
        size = self._known_size
        tensor = self.port.tensor(self.port.test_card(size), Affine.of((), self.port.channels))
        start = perf_counter()
        try:
            on.run(None, {self.port.name: tensor})
        except Exception as error:  # onnxruntime's errors share no base
            raise ModelError(
                f"the network cannot run its {size} input on {self.provider.name} "
                f"({session.cause(error)}); check the sizes in deploy.yaml, and provider_options"
            ) from None
        return perf_counter() - start

    def run(self, tensor: Array, progress: Progress) -> Cells:
        size, options = self.port.size_of(tensor), ort.RunOptions()
        options.log_severity_level = 4
        if size != self._last_size:
            # Blocks that fitted one size only fragment the arena and the heap for the next.
            options.add_run_config_entry(*session.SHRINK)
            self._last_size = size
            self._most_pixels = max(self._most_pixels, size.pixels)
            if (
                size.pixels > 0.3 * self._most_pixels
            ):  # a trim costs time, and only these set the peak
                trim_heap()
        with self._turn:
            new = size not in self._shapes
            self._admit_shape(size)
            progress.interrupt = lambda: setattr(options, "terminate", True)
            try:
                progress.checkpoint()
                chosen = self._wide if progress.alone() else self._narrow
                outputs = chosen.run(None, {self.port.name: tensor}, options)
            except Exception as error:
                progress.checkpoint()
                if new:
                    self._shapes.discard(size)
                raise self._blame(size, session.cause(error)) from None
            finally:
                progress.interrupt = None
        self.device_error = None
        return self.reader.read(outputs)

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

    def _blame(self, size: Size, cause: str) -> Exception:
        """Tell a size that the network cannot take from a device that has stopped working."""
        if self.provider.is_device:
            try:
                self._warm_up(self._narrow)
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
