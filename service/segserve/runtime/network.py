"""A graph loaded on its provider, ready to run from any thread."""

import hashlib
import logging
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from operator import sub
from time import monotonic, perf_counter
from typing import Any

from segserve.context import RequestContext
from segserve.errors import Busy, ModelError, OverLimit, SegserveError, UnsupportedSize
from segserve.geometry import Size
from segserve.imaging.arrays import Array
from segserve.imaging.preprocess.preprocessor import Affine
from segserve.imaging.tiling import RawOutput
from segserve.runtime import footprint, providers, session
from segserve.runtime.device import DeviceSession
from segserve.runtime.graph import edit
from segserve.runtime.graph.analysis import Analysis
from segserve.runtime.providers import Provider
from segserve.runtime.session import Feed, Session
from segserve.scheduling.scheduler import Scheduler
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
        self.footprint = footprint.measure(analysis)
        weight_bytes, nodes = edit.weight_bytes(analysis.model), len(analysis.model.graph.node)
        self.resident_bytes = int(1.1 * weight_bytes) + _SESSION_BYTES + _NODE_BYTES * nodes
        # An arena that cannot be shrunk may keep regions for each of its shapes.
        runs = provider.max_shapes or 2
        arena = _DEVICE_WORKSPACE + 2 * weight_bytes + runs * self.footprint.peak(largest)
        self.options = providers.options_for(provider, overrides, arena)
        self._largest_tensor = providers.largest_tensor(self.options)

        # Requests of a size that does not fit will be refused, but those with smaller tiles may run.
        room = analysis.trials.context.reservable
        expected = [s for s in expected if self.footprint.peak(s) <= room and self._addressable(s)]
        self.known_size = self._last_size = expected[0] if expected else analysis.probe
        """An input size that has been seen to run."""
        self.device_error: str | None = None
        """Set once the device fails even at the input that it ran at load."""
        self.cpu_nodes: int | None = None
        self._device: DeviceSession | None = None
        self._tidied = 0.0
        if provider.is_device:
            self._open_on_device(analysis, expected)
        else:
            self._open_on_cpu(analysis, threads, bool(expected))

    def _open_on_cpu(self, analysis: Analysis, threads: int, usual: bool) -> None:
        model, trials, size = analysis.model.SerializeToString(), analysis.trials, self.known_size
        context, peak = trials.context, self.footprint.peak(size)

        def seconds_on(opened: Session) -> float:
            feed, start = self._test_feed(size), perf_counter()
            try:
                session.run(opened, feed, context)
            except ModelError as error:
                raise self._bad_size(size, error) from None
            return perf_counter() - start

        def warmed_session(threads: int) -> tuple[Session, float]:
            opened = session.open_session(
                model, trials.weights, self.provider, self.options, threads
            )
            with context.reserving(peak):
                warm_up = partial(seconds_on, opened)
                return opened, min(context.call_within(trials.timeout, warm_up) for _ in range(2))

        self._one_thread, seconds = warmed_session(1)
        self._all_threads = self._one_thread
        # A session's thread count is fixed. Under load one thread a request is fastest, but a
        # request that is alone should have every core, if there is memory for a second session.
        slow = threads > 1 and (not usual or seconds > _WORTH_THREADS)
        if slow and 2 * self.resident_bytes + peak < context.reservable:
            context.reserve(self.resident_bytes)
            self._all_threads, _ = warmed_session(threads)
            self.resident_bytes *= 2

    def _open_on_device(self, analysis: Analysis, expected: Sequence[Size]) -> None:
        weights, context = analysis.trials.weights, analysis.trials.context
        if self.provider.max_shapes:
            # Compiled graphs are cached under the graph's name and a hash that ignores weights.
            digest = hashlib.sha256(analysis.model.SerializeToString())
            for data in weights.values():
                digest.update(data)
            analysis.model.graph.name = digest.hexdigest()[:32]
        self._device = device = DeviceSession(self.provider, self.options, expected, context)

        def warm_up(size: Size) -> None:
            # A device may compile for minutes, and the trials have shown that the graph returns.
            context.call_within(None, partial(self._run, self._test_feed(size), size, context))

        size, sizes = self.known_size, [self.known_size, *expected[1:]]
        try:
            with context.reserving(max(map(self.footprint.peak, sizes))):
                with device.starting(context):
                    device.open(analysis.model.SerializeToString(), weights, context)
                    warm_up(size)
                for size in sizes[1:]:
                    warm_up(size)
        except session.RunError as error:
            raise self._explain_warm_up(analysis, size, error) from None
        except UnsupportedSize as error:
            raise ModelError(str(error)) from None
        self.cpu_nodes = len(device.cpu_operators)
        if device.cpu_operators:
            counts = ", ".join(f"{n} {op}" for op, n in Counter(device.cpu_operators).items())
            log.info("%s leaves these nodes to the CPU: %s", self.provider.name, counts)

    def _explain_warm_up(self, analysis: Analysis, size: Size, error: Exception) -> ModelError:
        """Only where the CPU fails too is the size at fault."""
        name = self.provider.name
        if fault := self.provider.fault_in(str(error)):
            return ModelError(f"{fault.cause} ({error}); {fault.cure}")
        try:
            analysis.trials.open(analysis.model)(self._test_feed(size))
        except ModelError:
            return self._bad_size(size, error)
        return ModelError(
            f"the network runs its {size} input on the CPU, but not on {name} ({error}); check "
            "the device and provider_options, or pass --provider cpu"
        )

    def _bad_size(self, size: Size, error: Exception) -> ModelError:
        return ModelError(
            f"the network cannot run its {size} input on {self.provider.name} ({error}); check "
            "the sizes in deploy.yaml and serve.yaml, and provider_options"
        )

    def _test_feed(self, size: Size) -> Feed:
        image, unchanged = self.input.test_image(size), Affine.of((), self.input.channels)
        return {self.input.name: self.input.tensor(image, unchanged)}

    def _addressable(self, size: Size) -> bool:
        return not self._largest_tensor or self.footprint.largest(size) <= self._largest_tensor

    def run(self, tensor: Array, context: RequestContext) -> RawOutput:
        size = self.input.size_of(tensor)
        # Blocks that fitted one size only fragment the arena and the heap for the next. Giving them
        # back at every change of size would cost mixed traffic a third of its throughput.
        if tidy := size != self._last_size and monotonic() > self._tidied + _TIDY_SECONDS:
            self._tidied = monotonic()
            trim_heap()
        self._last_size = size
        if not self._addressable(size):
            raise OverLimit(
                "network_too_large",
                f"at {size} the network has a tensor of {self.footprint.largest(size) / MB:.0f} MB, "
                f"and {self.provider.name} is exact on this GPU only up to "
                f"{self._largest_tensor / MB:.0f} MB; use a smaller tile or image",
            )
        try:
            outputs = self._run({self.input.name: tensor}, size, context, tidy)
        except (ModelError, OverLimit) as error:
            raise self._classify_error(size, error, context) from None
        self.device_error = None
        output, rule = self.output.read(outputs), self.input.sizes
        if rule.pixel_for_pixel and tuple(map(sub, size, output.size)) != rule.trim:
            raise UnsupportedSize(
                f"for an input of {size} the network rounds its output to {output.size}, which "
                f"would not line up; use tile={self.known_size}, or add a Resize to deploy.yaml"
            )
        return output

    def _run(
        self, feed: Feed, size: Size, context: RequestContext, shrink: bool = False
    ) -> list[Array]:
        if self._device:
            return self._device.run(feed, size, context, shrink)
        chosen = self._all_threads if context.alone else self._one_thread
        return session.run(chosen, feed, context, shrink)

    def recheck_device(self, scheduler: Scheduler) -> None:
        """An unready server gets no request that would show that its device has recovered."""
        if self.device_error:
            with suppress(SegserveError), RequestContext(scheduler) as context:
                self._run(self._test_feed(self.known_size), self.known_size, context)
                self.device_error = None

    def _classify_error(self, size: Size, cause: Exception, context: RequestContext) -> Exception:
        """Tell a size that the network cannot take from a device that has stopped working."""
        if self._device:
            full = Busy(f"the memory of the {self.provider.name} device is full now; try again")
            try:
                self._run(self._test_feed(self.known_size), self.known_size, context)
            except OverLimit:  # It ran this at load, so something else now holds the memory.
                return full
            except ModelError:
                self.device_error = f"the {self.provider.name} device has failed: {cause}"
                return ModelError(self.device_error)
            if isinstance(cause, OverLimit) and size == self.known_size:
                return full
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
